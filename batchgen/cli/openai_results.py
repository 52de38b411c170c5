"""Writes the rows of a job on a batch file as the lines of OpenAI's results file."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from batchgen.inputs.batch_files.openai import CHAT, RESPONSES, endpoint_of
from batchgen.job.identity import Vocabulary
from batchgen.text.reasoning_markers import SPELLINGS

Json = dict[str, Any]
Values = Mapping[str, Any]
RESULT_COLUMNS = ("row_index", "prompt_tokens", "completions", "error", "error_code")
_MIN_LOGPROB = -9999.0  # OpenAI writes this for an impossible token, as JSON has no infinity
_HARMONY_ANSWER = re.compile(r"<\|channel\|>(final|commentary)[^<]*(<\|constrain\|>\w*)?<\|message\|>\Z")


class OpenAIResults:
    """`OpenAIResults` gives a row the shape of its request's endpoint. Other providers' rows are chats."""

    def __init__(self, model: str, created: int, vocabulary: Vocabulary) -> None:
        self._model, self._created, self._vocabulary = model, created, vocabulary

    def line(self, row: Values, request_id: Any, url: Any, request: Any) -> Json:
        """Return the line for a row with `RESULT_COLUMNS`. `request` is its body, if the output has that."""
        index = row["row_index"]
        line = {"id": f"batch_req_{index}", "custom_id": request_id}
        if row["error"] is not None:
            return {**line, "response": None, "error": {"code": row["error_code"], "message": row["error"]}}
        if (endpoint := endpoint_of(url)) == RESPONSES:
            body = self._response(row, request if isinstance(request, dict) else {})
        else:
            body = self._completion(row, is_chat=endpoint == CHAT)
        response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
        return {**line, "response": response, "error": None}

    def _completion(self, row: Values, is_chat: bool) -> Json:
        generated = sum(len(each["token_ids"]) for each in row["completions"])
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row['row_index']}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": [self._choice(row, index, is_chat) for index in range(len(row["completions"]))],
            "usage": {
                "prompt_tokens": row["prompt_tokens"],
                "completion_tokens": generated,
                "total_tokens": row["prompt_tokens"] + generated,
            },
        }

    def _choice(self, row: Values, index: int, is_chat: bool) -> Json:
        completion = row["completions"][index]
        text, reason, tokens = completion["text"], completion["finish_reason"], self._logprobs(completion)
        thought = {} if completion.get("reasoning") is None else {"reasoning": completion["reasoning"]}
        if not is_chat:
            logprobs = None if tokens is None else _as_lists(tokens)
            return {"index": index, "text": text, **thought, "finish_reason": reason, "logprobs": logprobs}
        message = {"role": "assistant", "content": text, **thought}
        if calls := _calls(row, index):
            message["content"] = text or None
            message["tool_calls"] = [{"id": id_, "type": "function", "function": call} for id_, call in calls]
            reason = "tool_calls" if reason == "stop" else reason
        logprobs = None if tokens is None else {"content": tokens}
        return {"index": index, "message": message, "finish_reason": reason, "logprobs": logprobs}

    def _response(self, row: Values, request: Values) -> Json:
        """A response has no choices, so it holds the row's first completion."""
        index, completion = row["row_index"], row["completions"][0]
        status = "incomplete" if completion["finish_reason"] == "length" else "completed"
        calls, output = _calls(row, 0), []
        if (reasoning := completion.get("reasoning")) is not None:
            content = [{"type": "reasoning_text", "text": reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{index}", "summary": [], "content": content})
        if completion["text"] or not calls:
            part = {"type": "output_text", "text": completion["text"], "annotations": []}
            content = [part | {"logprobs": self._logprobs(completion) or []}]
            message = {"type": "message", "id": f"msg_{index}", "role": "assistant", "status": status}
            output.append(message | {"content": content})
        for call_id, call in calls:
            item = {"type": "function_call", "id": call_id.replace("call", "fc"), "status": "completed"}
            output.append(item | {"call_id": call_id, **call})
        generated = len(completion["token_ids"])
        echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "instructions": None}
        return {
            "id": f"resp_{index}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": output,
            **{
                name: default if request.get(name) is None else request[name]
                for name, default in echoed.items()
            },
            "usage": {
                "input_tokens": row["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # neither is billed
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(completion)},
                "total_tokens": row["prompt_tokens"] + generated,
            },
        }

    def _reasoning_tokens(self, completion: Values) -> int:
        """Return how many of a completion's first tokens are its reasoning, with `</think>`."""
        if completion.get("reasoning") is None:
            return 0
        recent = ""  # a marker may span tokens
        for count, token in enumerate(completion["token_ids"], 1):
            recent = recent[-200:] + self._vocabulary.text(token)
            if recent.endswith("<|message|>") and _HARMONY_ANSWER.search(recent):
                return count
            if any(each.end in recent for each in SPELLINGS):
                # The answer may begin in the same token.
                return count - (not recent.rstrip().endswith(tuple(each.end for each in SPELLINGS)))
        return len(completion["token_ids"])

    def _logprobs(self, completion: Values) -> list[Json] | None:
        """Return an entry for each generated token, or None if the request asked for none."""
        if (own := completion["token_logprobs"]) is None:
            return None
        tokens, top = completion["token_ids"], completion["top_logprobs"] or [[] for _ in own]
        # The shards hold the text of the top tokens, so the tokenizer may not be needed at all.
        stored = {each["token_id"]: each["text"] for step in top for each in step}

        def spelling(token: int) -> bytes:
            if token in stored and "\ufffd" not in stored[token]:
                return stored[token].encode()
            return self._vocabulary.bytes(token) or self._vocabulary.text(token).encode()

        def entry(token: int, logprob: float) -> Json:
            text = (data := spelling(token)).decode(errors="backslashreplace")
            return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

        first = self._reasoning_tokens(completion)
        written = _within_text(completion, list(map(spelling, tokens[first:])))
        if written is None:  # the text lacks some special tokens, or the bytes are not valid UTF-8
            pieces = list(map(self._vocabulary.bytes, tokens[first:]))
            written = _within_text(completion, pieces) or pieces
        return [
            entry(token, logprob)
            | {
                "bytes": list(data),
                "top_logprobs": [entry(each["token_id"], each["logprob"]) for each in step],
            }
            for token, logprob, data, step in zip(tokens, own, [b""] * first + written, top, strict=True)
        ]


def _within_text(completion: Values, pieces: list[bytes]) -> list[bytes] | None:
    """Return the part of each token's bytes that is in the text, or None if they do not spell the text.

    What is cut off is the EOS token or a stop string. The tokens of tool calls are never cut.
    """
    text = completion["text"].encode()
    if completion.get("tool_calls") or (start := b"".join(pieces).find(text)) < 0:
        return None
    offsets = accumulate(map(len, pieces), initial=-start)
    return [piece[max(-at, 0) : max(len(text) - at, 0)] for piece, at in zip(pieces, offsets, strict=False)]


def _calls(row: Values, index: int) -> list[tuple[str, Json]]:
    """Return each tool call of a completion, after an id that is unique in the job."""
    calls = row["completions"][index].get("tool_calls") or ()
    return [(f"call_{row['row_index']}_{index}_{number}", call) for number, call in enumerate(calls)]


def _as_lists(entries: list[Json]) -> Json:
    """Return log-probabilities in the form of `/v1/completions`."""
    # A character that spans tokens is counted at its first byte.
    lengths = (sum(byte & 0xC0 != 0x80 for byte in each["bytes"]) for each in entries)
    return {
        "tokens": [each["token"] for each in entries],
        "token_logprobs": [each["logprob"] for each in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in entries],
        "text_offset": list(accumulate(lengths, initial=0))[:-1],
    }
