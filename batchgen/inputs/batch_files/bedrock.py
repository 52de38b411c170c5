"""Translates the `modelInput` of an Amazon Bedrock record into an OpenAI request.

Bedrock has no single format. A record is in that of its Converse API, or in the one of the model's maker.
"""

import json
from typing import Any

from batchgen.inputs.batch_files import anthropic, openai
from batchgen.inputs.batch_files.chat_builder import (
    ChatBuilder,
    data_url,
    function_tool,
    named_choice,
    schema_format,
)
from batchgen.inputs.batch_files.fields import Fields

_RENAMED = {
    **dict.fromkeys(
        ("maxTokens", "maxNewTokens", "maxTokenCount", "max_gen_len", "max_tokens_to_sample"), "max_tokens"
    ),
    **dict.fromkeys(("stopSequences", "stop"), "stop"),
    **dict.fromkeys(("topP", "p"), "top_p"),
    **dict.fromkeys(("topK", "k"), "top_k"),
    **{name: name for name in ("temperature", "stream")},
}


def read_request(request: Fields) -> openai.Request:
    if "inputText" in request:  # Titan, which takes a plain instruction
        config = request.child("textGenerationConfig").renamed(_RENAMED)
        text, options = openai.read_translated({"prompt": request.need("inputText", str), **config})
        del options["chat"]  # so the job decides whether to apply the chat template
        return text, options
    if "prompt" in request:  # Llama, Mistral and others, whose prompts are sent as they are
        request.ignore("anthropic_version")
        return openai.read_translated({"prompt": request.need("prompt"), **request.renamed(_RENAMED)})
    if "anthropic_version" not in request and _is_converse(request):
        return openai.read_translated(_from_converse(request))
    if any(name in request for name in ("anthropic_version", "system", "stop_sequences")):
        return openai.read_translated(anthropic.to_chat_request(request))
    return openai.read_chat(request)


def _is_converse(request: Fields) -> bool:
    """In the Converse API, and in Nova's format, a block of content has no `type`."""
    messages = request.peek("messages")
    first = messages[0] if isinstance(messages, list) and messages else None
    blocks = first.get("content") if isinstance(first, dict) else None
    block = blocks[0] if isinstance(blocks, list) and blocks else None
    is_untyped = isinstance(block, dict) and block.get("type") is None
    return is_untyped or "inferenceConfig" in request or "schemaVersion" in request


def _from_converse(request: Fields) -> dict[str, Any]:
    request.ignore("schemaVersion", "modelId", "requestMetadata", "performanceConfig", "serviceTier")
    chat = ChatBuilder()
    for block in request.children("system"):
        _add_block(chat, "system", block)
    request.require("messages")
    for message in request.children("messages"):
        role = message.need("role", str)
        for block in message.children("content"):
            _add_block(chat, role, block)
    more = request.child("additionalModelRequestFields")
    body = {"messages": chat.chat(), **_tools(request.child("toolConfig"))}
    for config in (request.child("inferenceConfig"), more.child("inferenceConfig"), more):
        body |= config.renamed(_RENAMED)
    output = request.child("outputConfig")
    body["reasoning_effort"] = output.take("effort", str)
    if "textFormat" in output:
        asked = output.child("textFormat")
        asked.only("type", "json_schema")
        definition = asked.child("structure").child("jsonSchema")
        definition.ignore("name", "description")
        try:
            body["response_format"] = schema_format(json.loads(definition.need("schema", str)))
        except ValueError:
            raise definition.malformed("schema", "is not valid JSON") from None
    return body


def _add_block(chat: ChatBuilder, role: str, block: Fields) -> None:
    block.ignore("cachePoint")
    if "text" in block:
        chat.add_text(role, block.take("text", str))
    if "image" in block:
        image = block.child("image")
        image.ignore("format")
        source = image.child("source")
        if "s3Location" in source:
            location = source.child("s3Location")
            location.ignore("bucketOwner")
            chat.add_image(role, location.need("uri", str))
        else:
            chat.add_image(role, data_url(source.need("bytes", str)))
    if "reasoningContent" in block:
        thought = block.child("reasoningContent").child("reasoningText")
        thought.ignore("signature")
        chat.add_thought(thought.take("text", str) or "")
    if "toolUse" in block:
        call = block.child("toolUse")
        chat.add_call(call.need("name", str), call.take("input"), call.take("toolUseId", str))
    if "toolResult" in block:
        result = block.child("toolResult")
        result.ignore("status")  # chat templates have no place for it
        texts = [
            json.dumps(part.take("json"), ensure_ascii=False, default=str)
            if "json" in part
            else part.take("text", str) or ""
            for part in result.children("content")
        ]
        chat.add_result("\n".join(texts), result.take("toolUseId", str))


def _tools(config: Fields) -> dict[str, Any]:
    tools = []
    for tool in config.children("tools"):
        tool.ignore("cachePoint")
        if "toolSpec" in tool:
            spec = tool.child("toolSpec")
            spec.ignore("strict")
            parameters = spec.child("inputSchema").take("json", dict)
            tools.append(function_tool(spec.need("name", str), spec.take("description", str), parameters))
    choice = config.child("toolChoice")
    if "tool" in choice:
        return {"tools": tools, "tool_choice": named_choice(choice.child("tool").need("name", str))}
    if choice.take("any", dict) is not None:
        return {"tools": tools, "tool_choice": "required"}
    return {"tools": tools, "tool_choice": None if choice.take("auto", dict) is None else "auto"}
