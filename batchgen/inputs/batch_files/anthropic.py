"""Translates a request to Anthropic's Messages API into an OpenAI chat request."""

from typing import Any

from batchgen.inputs.batch_files.chat_builder import (
    ChatBuilder,
    data_url,
    function_tool,
    named_choice,
    schema_format,
)
from batchgen.inputs.batch_files.fields import Fields

_RENAMED = {
    "stop_sequences": "stop",
    **{name: name for name in ("max_tokens", "temperature", "top_p", "top_k", "stream")},
}
_IGNORED = (
    *("model", "metadata", "service_tier", "cache_control", "inference_geo", "speed"),
    *("anthropic_version", "anthropic_beta"),
)


def to_chat_request(request: Fields) -> dict[str, Any]:
    request.ignore(*_IGNORED)
    chat = ChatBuilder()
    if request.peek("system"):
        _add_content(chat, "system", request, "system")
    request.ignore("system")
    request.require("messages")
    for message in request.children("messages"):  # Anthropic too joins consecutive messages of one role
        _add_content(chat, message.need("role", str), message, "content")
    body = {"messages": chat.chat(), **request.renamed(_RENAMED), **_tools(request)}

    thinking = request.child("thinking")
    thinking.ignore("budget_tokens", "display")  # `max_tokens` counts the reasoning too
    if kind := thinking.only("type", "enabled", "adaptive", "disabled"):
        body["chat_template_kwargs"] = {"enable_thinking": kind != "disabled"}
    config = request.child("output_config")
    body["reasoning_effort"] = config.take("effort", str)
    for holder, name in ((config, "format"), (request, "output_format")):
        if name in holder:
            asked = holder.child(name)
            asked.only("type", "json_schema")
            body["response_format"] = schema_format(asked.need("schema", dict))
    return body


def _add_content(chat: ChatBuilder, role: str, holder: Fields, name: str) -> None:
    """Add a field that holds either text or a list of content blocks."""
    if not isinstance(holder.peek(name), list):
        chat.add_text(role, holder.need(name, str))
    for block in holder.children(name):
        block.ignore("cache_control", "citations", "signature", "caller")
        kind = block.only("type", "text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result")
        if kind == "thinking":
            chat.add_thought(block.need("thinking", str))
        elif kind == "redacted_thinking":
            block.ignore("data")  # only Anthropic can decrypt it
        elif kind == "image":
            source = block.child("source")
            source.ignore("media_type")
            is_url = source.only("type", "base64", "url") == "url"
            chat.add_image(role, source.need("url", str) if is_url else data_url(source.need("data", str)))
        elif kind == "tool_use":
            chat.add_call(block.need("name", str), block.take("input", dict), block.take("id", str))
        elif kind == "tool_result":
            block.ignore("is_error")  # chat templates have no place for it
            chat.add_result(_result_text(block), block.take("tool_use_id", str))
        else:
            chat.add_text(role, block.need("text", str))


def _result_text(block: Fields) -> str:
    if not isinstance(block.peek("content"), list):
        return block.take("content", str) or ""
    parts = block.children("content")
    for part in parts:
        part.only("type", "text")
        part.ignore("cache_control", "citations")
    return "\n".join(part.need("text", str) for part in parts)


def _tools(request: Fields) -> dict[str, Any]:
    tools = []
    for tool in request.children("tools"):
        tool.only("type", "custom")  # the others run on Anthropic's servers, or have a hidden schema
        tool.ignore("cache_control", "strict", "eager_input_streaming")
        name, description = tool.need("name", str), tool.take("description", str)
        tools.append(function_tool(name, description, tool.take("input_schema", dict)))
    choice = request.child("tool_choice")
    kind = choice.only("type", "auto", "none", "any", "tool")
    return {
        "tools": tools,
        "tool_choice": named_choice(choice.need("name", str))
        if kind == "tool"
        else {"any": "required"}.get(kind, kind),
        "parallel_tool_calls": False if choice.take("disable_parallel_tool_use", bool) else None,
    }
