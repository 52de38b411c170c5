"""This module renders chats with a model's chat template, through transformers' `apply_chat_template`."""

import json
import string
from collections.abc import Mapping
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateSyntaxError

from batchgen.core.chats import Message, Tool, texts_of
from batchgen.core.errors import Refused, RowError
from batchgen.core.option_files import read_text
from batchgen.core.options import Prompting
from batchgen.core.prompt_files import is_jinja, template_in_json
from batchgen.text.chat_dialects import UNCHANGED, ChatShape, Dialect, MessageShape, Probe, dialects
from batchgen.text.control_tokens import ESCAPE_MARK, ControlTokens

# This macro takes the place of transformers' `strftime_now`. DATE maps each directive to its text.
_STRFTIME = (
    "{% macro strftime_now(format) %}{% set date = DATE %}"
    "{% for piece in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for part in piece.split('%') %}{% set size = 2 if part[:1] in '-_^' else 1 %}"
    "{{ part if loop.first else date.get(part[:size], '%' + part[:size]) + part[size:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)


class ChatTemplates:
    """`ChatTemplates` holds a checkpoint's templates, and chooses one for a row."""

    def __init__(self, folder: Path, hf_tokenizer: Any, backend: Any, today: date, legacy: bool) -> None:
        sources, file = hf_tokenizer.chat_template, folder / "chat_template.json"
        if not sources and file.is_file() and not legacy:  # in transformers, only processors read this file
            sources = template_in_json(read_text(file, "the chat template"), str(file))
        self.sources: dict[str, str] = {"default": sources} if isinstance(sources, str) else sources or {}
        # transformers renders a chat with images through the processor, whose template may be another one.
        self._processor_file = (
            file if file.is_file() and not (folder / "chat_template.jinja").is_file() else None
        )
        self._compiled = lru_cache(8)(lambda source: ChatTemplate(source, hf_tokenizer, backend, today))

    @cached_property
    def _processor_source(self) -> str | None:
        file = self._processor_file
        return template_in_json(read_text(file, "the chat template"), str(file)) if file else None

    def find(self, prompting: Prompting, for_images: bool = False) -> "ChatTemplate | None":
        """Return the template that the options ask for, or the model's default, or None if it has none."""
        name = prompting.chat_option.get("chat_template", prompting.chat_template)
        if name is None and for_images:
            name = self._processor_source
        if name is None:
            name = "tool_use" if prompting.offered_tools and "tool_use" in self.sources else "default"
            if name not in self.sources:
                return None
        if isinstance(name, str) and (name in self.sources or is_jinja(name)):
            return self._compiled(self.sources.get(name, name))
        names = ", ".join(map(repr, self.sources)) or "none"
        raise Refused(f"--chat-template {name!r:.80} is not a file or one of the model's templates ({names})")


class ChatTemplate:
    """A `ChatTemplate` turns messages and tools into the text of a prompt, and that text into token ids.

    Only the template may write special tokens. If a message spells one, it stays text. Tools, their calls and
    their results are kept from writing the template's other added tokens too, such as `</tool_response>`.
    People do write those on purpose in other messages, as in "answer after `</think>`".
    """

    def __init__(self, source: str, hf_tokenizer: Any, backend: Any, today: date) -> None:
        self.source, self._hf_tokenizer = source, hf_tokenizer
        self._dated_source = _with_date(source, today)
        self._takes_thinking = "<|channel|>" in source and "message.thinking" in source
        added = backend.get_added_tokens_decoder().items()
        self._special = ControlTokens(backend, {token: each for token, each in added if each.special})
        self._markup = ControlTokens(
            backend,
            {token: each for token, each in added if each.special or _is_markup(each.content, source)},
        )
        self._dialect = lru_cache(256)(self._find_dialect)
        self._tools = lru_cache(16)(lambda text: self._markup.escape(json.loads(text)))

    def render(self, messages: list[Message], tools: str | None, variables: Mapping[str, Any]) -> str:
        """Return the text up to where the model starts to write, for `encode`. `tools` is JSON text.

        If the last message is the assistant's, it is left open so that the model continues it, unless
        `variables` say otherwise. Raise RowError if the template fails or would leave out part of the chat.
        """
        escaped_tools = self._tools(tools) if tools else None
        escaped = [self._escape(each) for each in messages]
        if self._takes_thinking:
            escaped = [_with_thinking(each) for each in escaped]
        arguments = {
            name: value if name.endswith("_token") else self._special.escape(value)
            for name, value in variables.items()
            if name != "chat_template"
        } | _ending(messages[-1], variables)
        dialect, missing = self._dialect(
            ChatShape.of(escaped, escaped_tools), json.dumps(arguments, default=str)
        )
        try:
            text = self._apply(dialect.messages(escaped), dialect.tools(escaped_tools), arguments)
        except Exception as error:  # a template can raise any exception
            reason = " ".join(str(error)[:400].split())
            raise RowError("template", f"the chat template failed: {reason}") from None
        if missing:
            raise RowError("template", f"the chat template leaves out {missing}; see --chat-template")
        # A template that writes JSON in ASCII spells the mark out.
        return (
            text.replace(json.dumps(ESCAPE_MARK)[1:-1], ESCAPE_MARK)
            if "ensure_ascii" in self.source
            else text
        )

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Encode the results of `render`."""
        return self._markup.encode(texts)

    def end_of_turn_tokens(self) -> list[int]:
        """Return the tokens that the template writes after an assistant's message."""
        return self.encode([self._around(("user", "assistant"))[1]])[0].tolist()

    def check_syntax(self) -> None:
        """Refuse a template that is not valid Jinja, and so would fail every row."""
        try:
            self._hf_tokenizer.apply_chat_template([{}], chat_template=self.source, tokenize=False)
        except TemplateSyntaxError as error:
            raise Refused(f"--chat-template has an error on line {error.lineno}: {error.message}") from None
        except Exception:  # a valid template may well reject this empty message
            return

    def is_rendered(self, text: str) -> bool:
        """Return whether a text begins as the template's own output does."""
        return self._without_bos(text[:1000]).startswith(self._openings)

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """How the output begins after any BOS: with a control token, or else with a line of text."""
        heads = (self._without_bos(self._around(roles)[0]) for roles in (("user",), ("system", "user")))
        return tuple(
            token[0] if (token := self._markup.pattern.match(head)) else head.partition("\n")[0]
            for head in (each.partition("@@")[0].strip() for each in heads)
            if head
        )

    def _without_bos(self, text: str) -> str:
        """A BOS is kept if the template also starts each message with it, as SmolLM2's does."""
        bos = self._hf_tokenizer.bos_token or ""
        return text.lstrip().removeprefix(bos).lstrip() if "bos_token" in self.source else text.lstrip()

    def _around(self, roles: tuple[str, ...]) -> tuple[str, str]:
        """Return the text before and after the last message's content, in a chat with these roles."""
        shape = ChatShape(tuple(MessageShape(role, "text", 0, 0) for role in roles), None)
        messages = Probe(shape).messages
        try:
            text = self._apply(self._dialect(shape, "{}")[0].messages(messages), None, {})
        except Exception:  # a broken template is reported for each row, by `render`
            return "", ""
        before, marker, after = text.partition(messages[-1]["content"])
        return (before, after) if marker else ("", "")

    def _find_dialect(self, shape: ChatShape, arguments: str) -> tuple[Dialect, str | None]:
        """Return the dialect in which the template writes most of a chat, and the first thing it omits."""
        probe = Probe(shape)
        outcomes: list[tuple[Dialect, list[str]]] = []
        for dialect in dialects(shape):
            try:
                text = self._apply(
                    dialect.messages(probe.messages), dialect.tools(probe.tools), json.loads(arguments)
                )
            except Exception:  # if it fails in every dialect, the real chat shows why
                continue
            if not probe.is_misprinted(text):
                if not (missing := probe.missing(text)):
                    return dialect, None
                outcomes.append((dialect, missing))
        if not outcomes:
            return UNCHANGED, None
        dialect, missing = min(outcomes, key=lambda outcome: len(outcome[1]))
        return dialect, probe.first_omitted(missing)

    def _apply(self, messages: list[Message], tools: list[Tool] | None, arguments: Mapping[str, Any]) -> str:
        return str(
            self._hf_tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._dated_source, tokenize=False, **arguments
            )
        )

    def _escape(self, message: Message) -> Message:
        is_result = message["role"] in ("tool", "ipython")
        return {
            key: (self._markup if is_result or key == "tool_calls" else self._special).escape(value)
            for key, value in message.items()
        }


def _ending(last: Message, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the two arguments of `apply_chat_template` that say what follows the last message."""
    starts_turn, continues = variables.get("add_generation_prompt"), variables.get("continue_final_message")
    if continues is None:
        continues = last["role"] == "assistant" and "tool_calls" not in last and not starts_turn
    return {
        "add_generation_prompt": not continues if starts_turn is None else starts_turn,
        "continue_final_message": continues,
    }


def _with_thinking(message: Message) -> Message:
    """Return a message with its reasoning under the name that gpt-oss's template reads.

    That template writes the text beside a call as reasoning too, and rejects a message that has both. So
    the two are joined.
    """
    thoughts = [message.get(name) for name in ("thinking", "reasoning_content", "reasoning")]
    if (thought := next((each for each in thoughts if isinstance(each, str)), None)) is None:
        return message
    if "tool_calls" not in message:
        return message | {"thinking": thought}
    return message | {"thinking": "\n".join(filter(None, [thought, *texts_of(message)])), "content": ""}


def _is_markup(spelling: str, source: str) -> bool:
    """Return whether an added token is one of a template's tags. Others are whitespace or ordinary words."""
    return len(spelling) > 2 and spelling[0] in "<[" and spelling in source


def _with_date(source: str, today: date) -> str:
    """Fix the date in a template that reads the clock, so that a job's prompts do not change at midnight."""
    if "strftime_now" not in source:
        return source
    directives = (flag + letter for flag in ("", *"-_^") for letter in string.ascii_letters)
    table = {directive: today.strftime(f"%{directive}") for directive in directives}
    return _STRFTIME.replace("DATE", json.dumps(table)) + source
