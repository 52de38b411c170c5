"""Translates a request to OpenAI's `/v1/responses` into one to `/v1/chat/completions`."""

from typing import Any

from batchgen.inputs.batch_files.chat_builder import (
    ChatBuilder,
    allowed_choice,
    function_tool,
    named_choice,
    schema_format,
)
from batchgen.inputs.batch_files.fields import Fields

_RENAMED = {
    "max_output_tokens": "max_tokens",
    **{name: name for name in ("temperature", "top_p", "top_logprobs", "parallel_tool_calls", "stream")},
    # vLLM takes these too.
    **{name: name for name in ("top_k", "seed", "stop", "logit_bias", "chat_template_kwargs")},
}
_LOGPROBS = "message.output_text.logprobs"


def to_chat_request(request: Fields) -> dict[str, Any]:
    body = {"messages": _messages(request), **request.renamed(_RENAMED)}
    body["tools"] = [_tool(each) for each in request.children("tools")]
    body["tool_choice"] = _tool_choice(request)
    # Everything else that `include` can name comes from built-in tools, or is encrypted reasoning.
    if _LOGPROBS in (request.take("include", list) or ()) or body.get("top_logprobs"):
        body["logprobs"] = True

    text = request.child("text")
    text.only("verbosity", "medium")
    asked = text.take("format", dict) or {"type": "text"}
    body["response_format"] = (
        schema_format(asked.get("schema")) if asked.get("type") == "json_schema" else asked
    )

    reasoning = request.child("reasoning")
    body["reasoning_effort"] = reasoning.take("effort", str)
    reasoning.ignore("summary", "generate_summary")  # the whole reasoning is returned
    request.only("truncation", "disabled")
    request.only("background", False)
    return body


def _messages(request: Fields) -> list[dict[str, Any]]:
    chat = ChatBuilder()
    if instructions := request.take("instructions", str):
        chat.add_text("system", instructions)
    if isinstance(request.peek("input"), str | None):
        chat.add_text("user", request.need("input"))
    for item in request.children("input"):
        item.ignore("id", "status", "phase")
        kind = item.only("type", "message", "function_call", "function_call_output", "reasoning")
        if kind == "function_call":
            chat.add_call(item.need("name", str), item.take("arguments"), item.take("call_id", str))
        elif kind == "function_call_output":
            chat.add_result("\n".join(_texts(item, "output")), item.take("call_id", str))
        elif kind == "reasoning":
            item.ignore("summary", "encrypted_content")
            for part in item.children("content"):
                part.only("type", "reasoning_text")
                chat.add_thought(part.need("text", str))
        else:
            # One turn of the assistant is several items: its reasoning, its message and its calls.
            if (role := item.need("role", str)) != "assistant":
                chat.end_message()
            _add_content(chat, role, item)
    return chat.chat()


def _texts(item: Fields, name: str) -> list[str]:
    if isinstance(item.peek(name), str | None):
        return [item.need(name)]
    return list(map(_text, item.children(name)))


def _text(part: Fields) -> str:
    part.only("type", "input_text", "output_text", "text")
    part.ignore("annotations", "logprobs")
    return part.need("text", str)


def _add_content(chat: ChatBuilder, role: str, item: Fields) -> None:
    if isinstance(item.peek("content"), str | None):
        return chat.add_text(role, item.need("content"))
    if not (parts := item.children("content")):
        chat.add_text(role, "")
    for part in parts:
        if part.peek("type") == "input_image":
            part.ignore("type", "detail")
            part.only("file_id")  # such a file is on OpenAI's servers
            chat.add_image(role, part.need("image_url", str))
        else:
            chat.add_text(role, _text(part))


def _tool(tool: Fields) -> dict[str, Any]:
    tool.only("type", "function")
    tool.ignore("strict")
    return function_tool(tool.need("name", str), tool.take("description", str), tool.take("parameters", dict))


def _tool_choice(request: Fields) -> Any:
    if not isinstance(request.peek("tool_choice"), dict):
        return request.take("tool_choice")
    choice = request.child("tool_choice")
    if choice.only("type", "function", "allowed_tools") != "allowed_tools":
        return named_choice(choice.need("name", str))
    tools = choice.children("tools")
    for tool in tools:
        tool.only("type", "function")
    return allowed_choice(choice.take("mode"), [tool.need("name", str) for tool in tools])
