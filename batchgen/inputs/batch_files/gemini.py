"""Translates a request to Gemini's `generateContent`, from its own API or Vertex AI, into an OpenAI one."""

import json
import re
from contextlib import suppress
from typing import Any

from batchgen.inputs.batch_files.chat_builder import (
    ChatBuilder,
    allowed_choice,
    data_url,
    function_tool,
    schema_format,
)
from batchgen.inputs.batch_files.fields import Fields

_RENAMED = {
    "maxOutputTokens": "max_tokens",
    "candidateCount": "n",
    "stopSequences": "stop",
    "responseLogprobs": "logprobs",
    "logprobs": "top_logprobs",
    **{
        name: name
        for name in ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")
    },
}
_MODES = {"AUTO": "auto", "VALIDATED": "auto", "ANY": "required", "NONE": "none"}
_COUNTS = re.compile("(min|max)(Items|Length|Properties)")


def to_chat_request(request: Fields) -> dict[str, Any]:
    request.ignore("model", "safetySettings", "labels")
    config = request.child("generationConfig")
    config.only("responseModalities", ["TEXT"])
    body = {"messages": _messages(request), **config.renamed(_RENAMED), **_tools(request), **_format(config)}

    thinking = config.child("thinkingConfig")
    thinking.ignore("includeThoughts")
    if (budget := thinking.take("thinkingBudget", int)) is not None:
        body["chat_template_kwargs"] = {"enable_thinking": budget != 0}
    if level := thinking.take("thinkingLevel", str):
        body["reasoning_effort"] = level.lower()
    return body


def _messages(request: Fields) -> list[dict[str, Any]]:
    request.require("contents")
    chat = ChatBuilder()
    for name, role in (("systemInstruction", "system"), ("contents", "user")):
        if isinstance(request.peek(name), str):
            chat.add_text(role, request.need(name))
        for content in request.children(name):
            chat.end_message()
            speaker = content.take("role", str)
            for part in content.children("parts"):
                _add_part(chat, "system" if role == "system" else speaker or "user", part)
    return chat.chat()


def _add_part(chat: ChatBuilder, role: str, part: Fields) -> None:
    part.ignore("thoughtSignature")
    if part.take("thought", bool):
        chat.add_thought(part.take("text", str) or "")
    if "text" in part:
        chat.add_text("assistant" if role.lower() == "model" else role, part.take("text", str))
    for name in ("inlineData", "fileData"):
        if name in part:
            file = part.child(name)
            file.ignore("displayName")
            if not (kind := file.take("mimeType", str) or "image/").startswith("image/"):
                raise file.unsupported("mimeType", kind)
            image = file.need("fileUri", str) if name == "fileData" else data_url(file.need("data", str))
            chat.add_image("assistant" if role.lower() == "model" else role, image)
    if "functionCall" in part:
        call = part.child("functionCall")
        chat.add_call(call.need("name", str), call.take("args", dict), call.take("id", str))
    if "functionResponse" in part:
        result = part.child("functionResponse")
        text = json.dumps(result.take("response") or {}, ensure_ascii=False, default=str)
        chat.add_result(text, result.take("id", str), result.take("name", str))


def _tools(request: Fields) -> dict[str, Any]:
    tools = []
    for group in request.children("tools"):
        for function in group.children("functionDeclarations"):
            function.ignore("response", "responseJsonSchema")
            parameters = function.take("parametersJsonSchema", dict)
            if "parameters" in function:
                parameters = _json_schema(function.take("parameters", dict), closed=False)
            tools.append(
                function_tool(function.need("name", str), function.take("description", str), parameters)
            )
    config = request.child("toolConfig").child("functionCallingConfig")
    mode = (config.take("mode", str) or "").upper()
    if mode and mode not in _MODES:
        raise config.unsupported("mode", mode)
    choice: Any = _MODES.get(mode)
    if (names := config.take("allowedFunctionNames", list)) and choice != "none":
        choice = allowed_choice(choice or "auto", names)
    return {"tools": tools, "tool_choice": choice}


def _format(config: Fields) -> dict[str, Any]:
    kind = config.only("responseMimeType", "text/plain", "application/json", "text/x.enum")
    schema = config.take("responseJsonSchema", dict)
    if "responseSchema" in config:
        schema = _json_schema(config.take("responseSchema", dict), closed=True)
    if kind == "text/x.enum":
        return {"structured_outputs": {"choice": (schema or {}).get("enum", [])}}
    if schema is None and kind != "application/json":
        return {}
    return {"response_format": schema_format({"type": ["object", "array"]} if schema is None else schema)}


def _json_schema(given: Any, closed: bool) -> Any:
    """Convert Gemini's dialect of OpenAPI. If `closed`, an object may have only its listed keys."""
    if isinstance(given, list):
        return [_json_schema(each, closed) for each in given]
    if not isinstance(given, dict):
        return given
    schema: dict[str, Any] = {}
    for name, value in given.items():
        name = re.sub("_([a-z])", lambda found: found[1].upper(), name)
        name = f"${name}" if name in ("ref", "defs") else name
        if name in ("properties", "$defs") and isinstance(value, dict):
            value = {key: _json_schema(each, closed) for key, each in value.items() if each is not None}
        elif name in ("items", "anyOf", "additionalProperties"):
            value = _json_schema(value, closed)
        elif isinstance(value, str) and name in ("type", "$ref"):
            value = value.lower() if name == "type" else value.replace("#/defs/", "#/$defs/")
        elif isinstance(value, str) and _COUNTS.fullmatch(name):  # protobuf writes 64-bit integers as text
            value = _number(value)
        if value is not None and (name, value) != ("format", "enum"):
            schema[name] = value

    order = schema.pop("propertyOrdering", None)
    if isinstance(properties := schema.get("properties"), dict):
        first = [key for key in map(str, order) if key in properties] if isinstance(order, list) else []
        schema["properties"] = {key: properties[key] for key in (*first, *properties)}
        if closed:
            schema.setdefault("additionalProperties", False)
    if schema.get("type") in ("integer", "number") and isinstance(schema.get("enum"), list):
        schema["enum"] = list(map(_number, schema["enum"]))  # Gemini's enums are always text
    return {"anyOf": [schema, {"type": "null"}]} if schema.pop("nullable", False) else schema


def _number(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value
