"""Builds the parts of an OpenAI chat request from those of another provider's request."""

from typing import Any

from batchgen.core.chats import Message, Tool


class ChatBuilder:
    """A `ChatBuilder` groups a sequence of blocks (texts, images, thoughts, calls and results) into messages.

    Consecutive blocks of one role make one message, unless `end_message` comes between them.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._is_open = False

    def end_message(self) -> None:
        self._is_open = False

    def add_text(self, role: str, text: str) -> None:
        self._message(role).setdefault("content", []).append({"type": "text", "text": text})

    def add_image(self, role: str, image: str) -> None:
        """Add an image, given as a `data:` URL, a path, or an address that will fail the row."""
        self._message(role).setdefault("content", []).append({"type": "image", "image": image})

    def add_thought(self, text: str) -> None:
        message = self._message("assistant")
        message["reasoning_content"] = message.get("reasoning_content", "") + text

    def add_call(self, name: str, arguments: Any, call_id: str | None) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, content: Any, call_id: str | None, name: str | None = None) -> None:
        self.messages.append({"role": "tool", "content": content, "tool_call_id": call_id, "name": name})
        self.end_message()

    def chat(self) -> list[Message]:
        """Return the messages. A content of one text is written as that text, and not as a list of parts."""
        for message in self.messages:
            if (
                message["role"] != "tool"
                and len(parts := message.get("content", ())) == 1
                and "text" in parts[0]
            ):
                message["content"] = parts[0]["text"]
            elif "content" not in message and "tool_calls" not in message:
                message["content"] = ""
        return self.messages

    def _message(self, role: str) -> Message:
        if not (self._is_open and self.messages[-1]["role"] == role):
            self.messages.append({"role": role})
            self._is_open = True
        return self.messages[-1]


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> Tool:
    """Return the definition of a tool."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: each for key, each in function.items() if each is not None}}


def named_choice(name: str) -> dict[str, Any]:
    """Return the `tool_choice` that forces a call of this tool."""
    return {"type": "function", "function": {"name": name}}


def allowed_choice(mode: Any, names: list[Any]) -> dict[str, Any]:
    """Return the `tool_choice` that allows only these tools. `mode` is "auto" or "required"."""
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named_choice, names))}}


def schema_format(schema: Any) -> dict[str, Any]:
    """Return the `response_format` that enforces a JSON Schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def data_url(base64: str) -> str:
    """Return an image's URL. Its media type is left out, since the format is told from the bytes."""
    return f"data:;base64,{base64}"
