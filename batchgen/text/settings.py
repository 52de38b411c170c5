"""This module resolves the settings of a job, and of rows that override some of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from batchgen.core.errors import Refused, RowError
from batchgen.core.matcher import Matcher
from batchgen.core.option_files import is_inline
from batchgen.core.option_parsing import flag, parse
from batchgen.core.options import (
    BEAMS_ONLY,
    CONSTRAINTS,
    ENDINGS,
    PENALTIES,
    SAMPLING_ONLY,
    Decoding,
    Prompting,
)
from batchgen.text.constraints import Constraints
from batchgen.text.labels import Labels
from batchgen.text.stops import StopStrings
from batchgen.text.tokenizer import Tokenizer

# --chat-option may not set these. They control `apply_chat_template` itself, and are not template variables.
RESERVED_CHAT_OPTIONS = {
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "conversation",
    "messages",
}


@dataclass(frozen=True)
class RowSettings:
    """These are the resolved options of a row, with its stop strings, constraint and labels compiled."""

    prompting: Prompting
    decoding: Decoding
    stops: StopStrings | None
    constraint: Matcher | None
    labels: Labels | None


class JobSettings:
    """`JobSettings` holds the job's settings in `job`, and derives those of rows that have their own options.

    A row's options take precedence over the job's (`given`), and the job's over the defaults in the model's
    generation_config.json.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        constraints: Constraints,
        model_defaults: Mapping[str, Any],
        prompting: Prompting,
        given: Mapping[str, Any],
    ) -> None:
        self._tokenizer, self._model_defaults, self._given = tokenizer, model_defaults, given
        self._constraints, self.reasoning = constraints, constraints.reasoning
        self._stops = lru_cache(256)(lambda strings: StopStrings(tokenizer, strings) if strings else None)
        self._overridden = lru_cache(4096)(self._override)
        self.job = self._resolve(prompting, given)

    def for_row(self, options: Any) -> RowSettings:
        """Return the settings for a row's options, which may be None, a mapping or JSON text."""
        if options is None:
            return self.job
        try:
            if not isinstance(options, str):
                options = json.dumps(options, default=_to_json_value)
            return self._overridden(options)
        except (ValueError, TypeError, RecursionError) as reason:
            raise RowError("bad_options", f"the row's options cannot be used: {reason}") from None

    def _override(self, text: str) -> RowSettings:
        """Return the job's settings with the options in a JSON object applied on top."""
        try:
            options = json.loads(text.strip() or "null")
        except (ValueError, RecursionError):
            raise Refused(f"{text!r:.40} is not JSON") from None
        if options is None:
            return self.job
        if not isinstance(options, dict):
            raise Refused(f"{text:.40} is not an object")
        prompting = self.job.prompting
        [chat_override] = parse({"chat": options.pop("chat", None)}, Prompting)
        if chat_override.get("chat") is False:
            prompting = replace(prompting, system=None, chat_option={})
        for spelling, value in options.items():  # a row is data, and must not cause a file to be read
            name = spelling.replace("-", "_")
            if value is not None and (
                name == "choices_file" or (name == "json_schema" and not is_inline(value))
            ):
                raise Refused(f"{flag(name)} cannot name a file in a row")
        [own] = parse(options, Decoding)

        # A row does not inherit options that conflict with its own, such as sampling options under beams.
        beam = own.get("beam", self._given.get("beam", 1))
        conflicting: tuple[str, ...] = SAMPLING_ONLY if beam > 1 else BEAMS_ONLY
        if any(own.get(name) for name in CONSTRAINTS):
            conflicting += (*CONSTRAINTS, *ENDINGS)
        inherited = {name: value for name, value in self._given.items() if name not in conflicting}
        return self._resolve(replace(prompting, **chat_override), inherited | own)

    def _resolve(self, prompting: Prompting, given: Mapping[str, Any]) -> RowSettings:
        """Check the options against the model, fill in its defaults and compile what they need."""
        has_template = self._tokenizer.has_chat_template
        chat = has_template if prompting.chat is None else prompting.chat
        if chat and not has_template:
            raise Refused("--chat needs a model with a chat template, and this one has none")
        for name in ("system", "chat_option"):
            if getattr(prompting, name) and not chat:
                reason = (
                    "cannot be used with --no-chat" if has_template else "needs a model with a chat template"
                )
                raise Refused(f"{flag(name)} {reason}")
        if reserved := RESERVED_CHAT_OPTIONS & prompting.chat_option.keys():
            raise Refused(f"--chat-option cannot set {min(reserved)}")
        try:
            [defaults] = parse(
                {name: value for name, value in self._model_defaults.items() if name not in given}, Decoding
            )
        except Refused as reason:
            raise Refused(f"the model's generation_config.json needs overriding: {reason}") from None
        decoding = Decoding.resolve(given, defaults)
        return RowSettings(
            replace(prompting, chat=chat),
            decoding,
            self._stops(decoding.stop),
            self._constraints.matcher(decoding, chat),
            self._labels(decoding.choice, given) if decoding.choice else None,
        )

    def _labels(self, texts: tuple[str, ...], given: Mapping[str, Any]) -> Labels:
        if self.reasoning is None:  # a reasoning model uses these options for its reasoning
            for name in (*SAMPLING_ONLY, *PENALTIES):
                if name in given and given[name] != getattr(Decoding, name):
                    raise Refused(
                        f"{flag(name)} cannot be used with --choice, which takes the likeliest label"
                    )
        return Labels(texts, self._constraints.encode_choices(texts, "--choice"))


def _to_json_value(value: Any) -> Any:
    """Convert the array and mapping types that table libraries use into ones that `json` can write."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{value!r:.40} is not a value for an option")
