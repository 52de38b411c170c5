"""Converts between OpenAI's batch format and ours: requests to rows, and output rows to results."""

from collections.abc import Callable, Mapping
from typing import Any

from batchgen.core.chats import read_messages
from batchgen.core.errors import RowError

TextOf = Callable[[int], str]
COLUMNS = ("custom_id", "url", "body")
ECHOED = ("custom_id", "url")  # the request's columns that are needed to write its result
RESULT_COLUMNS = ("row_index", "prompt_tokens", "completions", "error", "error_code")
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"

# Fields of a request that have the same name and meaning as one of our options.
_SAME_NAME = (
    *("n", "seed", "stop", "temperature", "top_p", "max_tokens", "presence_penalty", "frequency_penalty"),
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "ignore_eos", "length_penalty"),
)
# Fields that are ignored. They do not affect the text, except `model`, for which the job's model is used.
_IGNORED = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Unsupported fields, with the values that are accepted because they have no effect.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "logit_bias": ({},),
    "tool_choice": ("auto",),
    "stop_token_ids": ([],),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
}


def request(line: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the prompt and the options of one request line."""
    url, body = line["url"], _without_nulls(line["body"])
    if url not in (_CHAT, _TEXT):
        raise RowError("unsupported", f"the url must be {_CHAT} or {_TEXT}, not {url!r:.80}")
    if line.get("method") not in (None, "POST"):
        raise RowError("unsupported", f"the method must be POST, not {line['method']!r:.80}")
    needed = "messages" if url == _CHAT else "prompt"
    if not isinstance(body, dict) or needed not in body:
        raise RowError("malformed", f"the body of a request to {url} needs {needed!r}")
    prompt = read_messages(body.pop(needed)) if url == _CHAT else _prompt(body.pop(needed))
    options = {name: body.pop(name) for name in _SAME_NAME if name in body}
    options["chat"] = url == _CHAT
    options |= _chat_options(body) if url == _CHAT else {}
    if "max_completion_tokens" in body:
        options["max_tokens"] = body.pop("max_completion_tokens")
    if "response_format" in body:
        options |= _format(body.pop("response_format"))
    if body.pop("use_beam_search", False):
        options["beam"] = options.get("n", 1)
    logprobs = body.pop("logprobs", False)
    if logprobs is not False:
        options["logprobs"] = body.pop("top_logprobs", 0) if logprobs is True else logprobs
    for name, value in body.items():
        if name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
            raise RowError("unsupported", f"the request's {name!r:.80} is not supported")
    return prompt, options


def _chat_options(body: dict[str, Any]) -> dict[str, Any]:
    """Remove from a request the fields that go to the chat template, and return them as a row's options."""
    variables = body.pop("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise RowError("malformed", "the request's 'chat_template_kwargs' must be an object")
    names = ("add_generation_prompt", "continue_final_message", "reasoning_effort", "documents")
    variables = {name: body.pop(name) for name in names if name in body} | variables
    if variables.get("continue_final_message") is False:
        variables.setdefault("add_generation_prompt", True)
    tools = body.pop("tools", None)
    if not tools and body.get("tool_choice") == "none":
        del body["tool_choice"]
    return {name: value for name, value in (("chat_option", variables), ("tools", tools)) if value}


def _format(asked: Any) -> dict[str, Any]:
    """Return the options that enforce a request's `response_format`."""
    kind = asked.get("type") if isinstance(asked, dict) else None
    if kind == "text":
        return {}
    if kind == "json_object":
        return {"json_schema": {"type": "object"}}
    if kind != "json_schema":
        raise RowError("unsupported", f"the request's 'response_format' {asked!r:.80} is not supported")
    if not isinstance(named := asked.get("json_schema"), dict) or not isinstance(named.get("schema"), dict):
        raise RowError("malformed", "the request's 'response_format' needs an object at json_schema.schema")
    return {"json_schema": named["schema"]}


def _without_nulls(body: Any) -> Any:
    """Drop a request's null fields, which mean the same as absent ones."""
    return {key: each for key, each in body.items() if each is not None} if isinstance(body, dict) else body


def _prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise RowError("unsupported", "a request with several prompts is not supported: give each a line")
        return prompt[0]
    return prompt


def result(row: Mapping[str, Any], model: str, created: int, text_of: TextOf) -> dict[str, Any]:
    """Return the result line for an output row. The row must have the columns in `ECHOED`."""
    line = {"id": f"batch_req_{row['row_index']}", "custom_id": row["custom_id"]}
    if row["error"] is not None:
        return {**line, "response": None, "error": {"code": row["error_code"], "message": row["error"]}}
    is_chat = row["url"] == _CHAT
    generated = sum(len(each["token_ids"]) for each in row["completions"])
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row['row_index']}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": created,
        "model": model,
        "choices": [_choice(index, each, is_chat, text_of) for index, each in enumerate(row["completions"])],
        "usage": {
            "prompt_tokens": row["prompt_tokens"],
            "completion_tokens": generated,
            "total_tokens": row["prompt_tokens"] + generated,
        },
    }
    response = {"status_code": 200, "request_id": f"req_{row['row_index']}", "body": body}
    return {**line, "response": response, "error": None}


def _choice(index: int, completion: Mapping[str, Any], is_chat: bool, text_of: TextOf) -> dict[str, Any]:
    text = completion["text"]
    thought = {} if completion.get("reasoning") is None else {"reasoning": completion["reasoning"]}
    answer = (
        {"message": {"role": "assistant", "content": text, **thought}}
        if is_chat
        else {"text": text, **thought}
    )
    logprobs = None if completion["token_logprobs"] is None else _logprobs(completion, is_chat, text_of)
    return {"index": index, **answer, "finish_reason": completion["finish_reason"], "logprobs": logprobs}


def _logprobs(completion: Mapping[str, Any], is_chat: bool, text_of: TextOf) -> dict[str, Any]:
    own = completion["token_logprobs"]
    top_logprobs = completion["top_logprobs"] or [[] for _ in own]
    # Shards store a token's text only if it is in `top_logprobs`. Other tokens need the tokenizer.
    known = {each["token_id"]: each["text"] for step in top_logprobs for each in step}
    texts = [known[token] if token in known else text_of(token) for token in completion["token_ids"]]
    if not is_chat:
        top = [{each["text"]: each["logprob"] for each in step} for step in top_logprobs]
        return {"tokens": texts, "token_logprobs": own, "top_logprobs": top}
    content = [
        {**_token(text, logprob), "top_logprobs": [_token(each["text"], each["logprob"]) for each in step]}
        for text, logprob, step in zip(texts, own, top_logprobs, strict=True)
    ]
    return {"content": content}


def _token(text: str, logprob: float) -> dict[str, Any]:
    # A token that holds part of a character has no text of its own to take bytes from.
    return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}
