"""Reads a request to OpenAI, or to a server that extends its interface, such as Azure's or vLLM's."""

import re
from collections.abc import Mapping
from typing import Any

from batchgen.core.chats import Tool, function_of, read_messages, read_tools
from batchgen.core.errors import RowError
from batchgen.inputs.batch_files import openai_responses
from batchgen.inputs.batch_files.fields import Fields

Request = tuple[Any, dict[str, Any]]  # a row's prompt and its options

CHAT, COMPLETIONS, RESPONSES = "chat/completions", "completions", "responses"
_URL = re.compile(f"(?:/?(?:openai/)?v[0-9]+)?/?({CHAT}|{COMPLETIONS}|{RESPONSES})/?")

_SAME_NAME = (
    *("n", "seed", "stop", "temperature", "top_p", "max_tokens", "presence_penalty", "frequency_penalty"),
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "ignore_eos", "length_penalty"),
)
_TOKEN_RULES = {"logit_bias": "logit_bias", "bad_words": "bad_word", "stop_token_ids": "stop_token_id"}
# These fields do not affect the generated text. `model` is ignored because a job runs one model.
_IGNORED = (
    *(
        "model",
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "stream_options",
        "prediction",
    ),
    *(
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "request_id",
        "priority",
        "cache_salt",
    ),
)
# These fields are not supported, so a request may only give them a value that has no effect.
_NEUTRAL: dict[str, Any] = {
    "stream": False,
    "echo": False,
    "suffix": "",
    "best_of": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}
_TEMPLATE_VARIABLES = ("add_generation_prompt", "continue_final_message", "reasoning_effort", "documents")
_TOOL_MODES = ("auto", "none", "required")


def endpoint_of(url: Any) -> str | None:
    """Return CHAT, COMPLETIONS or RESPONSES, or None for any other url. A line with no url is a chat."""
    found = _URL.fullmatch(str(CHAT if url is None else url))
    return found[1] if found else None


def read_request(request: Fields, line: Mapping[str, Any]) -> Request:
    """Read the body of a line as its `url` says."""
    if (endpoint := endpoint_of(line.get("url"))) is None:
        known = f"/v1/{CHAT}, /v1/{COMPLETIONS} or /v1/{RESPONSES}"
        raise RowError("unsupported", f"the url must be {known}, not {line['url']!r:.80}")
    if line.get("method") not in (None, "POST"):
        raise RowError("unsupported", f"the method must be POST, not {line['method']!r:.80}")
    if endpoint == RESPONSES:
        request.ignore(*_IGNORED)
        return read_translated(openai_responses.to_chat_request(request))
    return read_chat(request) if endpoint == CHAT else read_completion(request)


def read_translated(body: dict[str, Any]) -> Request:
    """Read a chat request, or one with a `prompt`, that was translated from another kind."""
    fields = Fields(body)
    request = read_completion(fields) if "prompt" in fields else read_chat(fields)
    fields.finish()
    return request


def read_chat(request: Fields) -> Request:
    messages = read_messages(request.need("messages"))
    options = {"chat": True, **_decoding(request), **_tools(request)}
    if options.get("tool_choice", "auto") not in ("auto", "none"):
        options.pop("json_schema", None)  # it is the format of the content, and a forced call has none

    variables = request.renamed({name: name for name in _TEMPLATE_VARIABLES})
    if "reasoning_effort" in variables:  # most templates know only this switch
        variables["enable_thinking"] = variables["reasoning_effort"] != "none"
    variables |= request.take("chat_template_kwargs", dict) or {}
    if variables.get("continue_final_message") is False:
        variables.setdefault("add_generation_prompt", True)
    return messages, options | ({"chat_option": variables} if variables else {})


def read_completion(request: Fields) -> Request:
    prompt = request.need("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise RowError("unsupported", "a request with several prompts is not supported: give each a line")
        [prompt] = prompt
    request.only("tools", [])
    request.only("tool_choice", "none")
    return prompt, {"chat": False, **_decoding(request)}


def _decoding(request: Fields) -> dict[str, Any]:
    """Return the decoding options of a request, and deal with the other fields that all endpoints have."""
    request.ignore(*_IGNORED)
    for name, neutral in _NEUTRAL.items():
        request.only(name, neutral)
    options = request.renamed({name: name for name in _SAME_NAME} | {"max_completion_tokens": "max_tokens"})
    # Clients send these empty by default, which is no reason to drop the job's own.
    options |= {name: value for name, value in request.renamed(_TOKEN_RULES).items() if value not in ({}, [])}
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if options.get("stop") == "":
        options["stop"] = []
    if request.take("use_beam_search"):
        options["beam"] = options.get("n", 1)
    elif options.get("top_p") == 0:  # the likeliest token is always kept
        options |= {"top_p": 1.0, "top_k": 1}
    if "beam" not in options and options.get("temperature") == 0 and options.get("n", 1) != 1:
        options |= {"temperature": 1.0, "top_k": 1}  # the request expects n equal choices

    logprobs, top_logprobs = request.take("logprobs"), request.take("top_logprobs")
    if top_logprobs and logprobs is not True:
        raise request.malformed("top_logprobs", "needs 'logprobs' to be true")
    if logprobs is not None and logprobs is not False:
        options["logprobs"] = (top_logprobs or 0) if logprobs is True else logprobs
    return options | _constraints(request)


def _constraints(request: Fields) -> dict[str, Any]:
    """Return the options that enforce `response_format`, or vLLM's `structured_outputs` and `guided_*`."""
    options: dict[str, Any] = {}
    if (asked := request.take("response_format")) is not None:
        kind = asked.get("type") if isinstance(asked, dict) else None
        if kind == "json_object":
            options["json_schema"] = {"type": "object"}
        elif kind == "json_schema":
            named = asked.get("json_schema")
            if not isinstance(named, dict) or not isinstance(named.get("schema"), dict):
                raise request.malformed("response_format", "needs an object at json_schema.schema")
            options["json_schema"] = named["schema"]
        elif kind != "text":
            raise request.unsupported("response_format", asked)
    for holder, prefix in ((request.child("structured_outputs"), ""), (request, "guided_")):
        options |= holder.renamed({f"{prefix}json": "json_schema", f"{prefix}regex": "regex"})
        if (labels := holder.take(f"{prefix}choice", list)) is not None:
            options["regex"] = "|".join(
                re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", str(each)) for each in labels
            )
    return options


def _tools(request: Fields) -> dict[str, Any]:
    """Return the options `tools`, `tool_choice` and `parallel_tool_calls`, where a request sets them."""
    tools, choice = read_tools(request.take("tools")), request.take("tool_choice")
    options: dict[str, Any] = {}
    if request.take("parallel_tool_calls", bool) is False:
        options["parallel_tool_calls"] = False
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = Fields(choice.get("allowed_tools"), "tool_choice.allowed_tools")
        tools = _only(tools, [each.child("function").need("name", str) for each in allowed.children("tools")])
        choice = allowed.only("mode", "auto", "required") or "auto"
    elif isinstance(choice, dict) and choice.get("type") in ("function", None):
        choice = Fields(choice, "tool_choice").child("function").need("name", str)
        if choice in _TOOL_MODES:  # as a row's option, this name would mean something else
            tools, choice, options["parallel_tool_calls"] = _only(tools, [choice]), "required", False
    elif choice == "any":  # Mistral's word
        choice = "required"
    elif choice is not None and choice not in _TOOL_MODES:
        raise request.unsupported("tool_choice", choice)
    return options | {name: value for name, value in (("tools", tools), ("tool_choice", choice)) if value}


def _only(tools: list[Tool] | None, names: list[str]) -> list[Tool]:
    by_name = {function_of(each)["name"]: each for each in tools or ()}
    if not names or not by_name.keys() >= set(names):
        raise RowError(
            "malformed", f"the request's 'tool_choice' must name some of its tools, not {names!r:.80}"
        )
    return [each for name, each in by_name.items() if name in names]
