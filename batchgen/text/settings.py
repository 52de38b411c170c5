"""This module resolves the settings of a job, and of rows that override some of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from batchgen.core.errors import Refused, RowError
from batchgen.core.json_schemas import is_model_class, schema_of_class
from batchgen.core.matcher import Matcher
from batchgen.core.option_files import is_inline
from batchgen.core.option_parsing import default_of, flag, parse
from batchgen.core.options import (
    BEAMS_ONLY,
    CONSTRAINTS,
    ENDINGS,
    PROCESSORS,
    SAMPLING_ONLY,
    Decoding,
    Prompting,
    check_forced_call,
)
from batchgen.core.prompt_files import are_inline_tools, tools_as_text
from batchgen.core.records import Row
from batchgen.core.token_rules import TokenRules
from batchgen.text.chat_template import ChatTemplate
from batchgen.text.constraints import Constraints
from batchgen.text.labels import Labels
from batchgen.text.limits import check_row_options, check_sizes
from batchgen.text.stops import StopStrings
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.tool_calls import ToolCallParser
from batchgen.text.tool_grammars import CallRule, call_form

if TYPE_CHECKING:
    from batchgen.text.answer_checks import AnswerChecks

# --chat-option may not set these. They control `apply_chat_template` itself, and are not template variables.
RESERVED_CHAT_OPTIONS = {"tokenize", "conversation", "messages"}
# The options of `Prompting` that a row may set.
ROW_PROMPTING = ("chat", "chat_option", "reasoning_effort", "tools", "tool_choice", "prefill")
_CHAT_ONLY = ("system", "reasoning_effort", "chat_option", "chat_template", "tools")


@dataclass(frozen=True)
class RowSettings:
    """These are the resolved options of a row, with its stop strings, constraint and labels compiled."""

    prompting: Prompting
    decoding: Decoding
    stops: StopStrings | None
    constraint: Matcher | None
    labels: Labels | None
    template: ChatTemplate | None  # None if text prompts are sent as they are
    checks: "AnswerChecks | None"  # for the rules of a schema that the constraint does not enforce
    calls: ToolCallParser | None  # None if the row has no tools
    token_rules: TokenRules | None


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
        parse_calls: bool = True,
    ) -> None:
        self._tokenizer, self._model_defaults, self._given = tokenizer, model_defaults, given
        self._constraints, self.reasoning = constraints, constraints.reasoning(prompting)
        self._stops = lru_cache(256)(lambda strings: StopStrings(tokenizer, strings) if strings else None)
        self._overridden = lru_cache(4096)(self._override)
        # Programs that pass tools as a variable of the template look for the calls in the text.
        self._parse_calls = parse_calls and "tools" not in prompting.chat_option
        if "tools" in prompting.chat_option:
            variables = dict(prompting.chat_option)
            [tools] = parse({"tools": variables.pop("tools")}, Prompting)
            prompting = replace(prompting, chat_option=variables, **tools)
        prompting = replace(
            prompting, chat_option=_with_effort(prompting.chat_option, prompting.reasoning_effort)
        )
        self.job = self._resolve(prompting, given)
        if template := self.job.template:
            self._check_template(template, self.job.prompting)

    def for_row(self, row: Row) -> RowSettings:
        """Return the settings for a row. Its options may be None, a mapping or JSON text."""
        settings, options, tools = self.job, row.options, tools_as_text(row.tools)
        if options is not None or tools:
            try:
                if not isinstance(options, str):
                    options = json.dumps(options, default=_to_json_value)
                check_row_options(options)
                settings = self._overridden(options, tools)
            except (ValueError, TypeError, RecursionError) as reason:
                raise RowError("bad_options", f"the row's options cannot be used: {reason}") from None
        if row.prefill is None or settings.prompting.prefill != self.job.prompting.prefill:
            return settings
        return replace(settings, prompting=replace(settings.prompting, prefill=row.prefill))

    def _override(self, text: str, tools: str | None) -> RowSettings:
        """Return the job's settings with a row's tools and the options in a JSON object applied on top."""
        try:
            options = json.loads(text.strip() or "null")
        except (ValueError, RecursionError):
            raise Refused(f"{text!r:.40} is not JSON") from None
        if not isinstance(options, dict | None):
            raise Refused(f"{text:.40} is not an object")
        options = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        prompting = self._row_prompting({name: options.pop(name, None) for name in ROW_PROMPTING}, tools)
        for name, value in options.items():  # a row is data, and must not cause a file to be read
            if value is not None and (
                name == "choices_file" or (name == "json_schema" and not is_inline(value))
            ):
                raise Refused(f"{flag(name)} cannot name a file in a row")
        if not isinstance(parallel := options.pop("parallel_tool_calls", None), bool | None):
            raise Refused("parallel_tool_calls must be true or false")
        [own] = parse(options, Decoding)

        # A row does not inherit options that conflict with its own, such as sampling options under beams.
        beam = own.get("beam", self._given.get("beam", 1))
        conflicting: tuple[str, ...] = SAMPLING_ONLY if beam > 1 else BEAMS_ONLY
        if prompting.forces_call or any(own.get(name) for name in CONSTRAINTS):
            conflicting += (*CONSTRAINTS, *ENDINGS)
        inherited = {name: value for name, value in self._given.items() if name not in conflicting}
        return self._resolve(prompting, inherited | own, parallel is not False)

    def _row_prompting(self, options: dict[str, Any], tools: str | None) -> Prompting:
        if options["tools"] is None:
            options["tools"] = tools
        elif not are_inline_tools(options["tools"]):
            raise Refused("--tools cannot name a file in a row")
        own = {name: value for name, value in parse(options, Prompting)[0].items() if value is not None}
        if barred := {"chat_template", "tools"} & own.get("chat_option", {}).keys():
            raise Refused(f"a row cannot pass {min(barred)} as a variable of the chat template")
        prompting = self.job.prompting
        if own.get("chat") is False:
            unset = {name: default_of(Prompting, name) for name in (*_CHAT_ONLY, "tool_choice")}
            prompting = replace(prompting, **unset)
        variables = _with_effort(own.get("chat_option", {}), own.get("reasoning_effort"))
        own["chat_option"] = {**prompting.chat_option, **variables}
        return replace(prompting, **own)

    def _chat_template(self, prompting: Prompting) -> ChatTemplate | None:
        """Return the template for text prompts, or None if they are sent as they are."""
        templates = self._tokenizer.chat_templates
        if reserved := RESERVED_CHAT_OPTIONS & prompting.chat_option.keys():
            raise Refused(f"--chat-option cannot set {min(reserved)}")
        if prompting.chat is not False and (template := templates.find(prompting)):
            if prompting.reasoning_effort and "reasoning_effort" not in template.source:
                raise Refused(
                    "--reasoning-effort cannot be used, as the chat template has no such setting; "
                    "many models have --chat-option enable_thinking=false"
                )
            return template
        if prompting.chat is not False and templates.sources:
            names = ", ".join(templates.sources)
            raise Refused(
                f"the model has no default chat template: pass --chat-template ({names}) or --no-chat"
            )
        if prompting.chat:
            raise Refused("--chat needs a chat template, and the model has none; see --chat-template")
        for name in _CHAT_ONLY:
            if getattr(prompting, name):
                reason = "cannot be used with --no-chat" if templates.sources else "needs a chat template"
                raise Refused(f"{flag(name)} {reason}")
        return None

    def _check_template(self, template: ChatTemplate, prompting: Prompting) -> None:
        """Refuse options with which the template would fail every row."""
        if prompting.chat_template:
            template.check_syntax()
        if prompting.offered_tools:
            try:
                template.render([{"role": "user", "content": "a"}], prompting.tools, prompting.chat_option)
            except RowError as error:
                raise Refused(f"--tools cannot be used: {error}") from None

    def _resolve(
        self, prompting: Prompting, given: Mapping[str, Any], parallel_calls: bool = True
    ) -> RowSettings:
        """Check the options against the model, fill in its defaults and compile what they need."""
        template = self._chat_template(prompting)
        try:
            [defaults] = parse(
                {name: value for name, value in self._model_defaults.items() if name not in given}, Decoding
            )
        except Refused as reason:
            raise Refused(f"the model's generation_config.json needs overriding: {reason}") from None
        decoding = Decoding.resolve(given, defaults)
        check_sizes(decoding)
        tools, rule = prompting.offered_tools, None
        if prompting.forces_call:
            check_forced_call(given)
        if tools and template and (prompting.forces_call or (decoding.json_schema and self._parse_calls)):
            name = None if prompting.tool_choice in ("auto", "required") else prompting.tool_choice
            form = call_form(template.source)
            rule = CallRule(tools, name, parallel_calls and name is None, form, decoding.json_schema)
        constraint, checks = self._constraints.compile(decoding, template, rule)
        return RowSettings(
            replace(prompting, chat=template is not None),
            decoding,
            self._stops(decoding.stop),
            constraint,
            self._labels(decoding.choice, given) if decoding.choice else None,
            template,
            checks,
            ToolCallParser(self._tokenizer, tools, parallel_calls) if tools and self._parse_calls else None,
            self._constraints.token_rules(decoding, template),
        )

    def _labels(self, texts: tuple[str, ...], given: Mapping[str, Any]) -> Labels:
        if self.reasoning is None:  # a reasoning model uses these options for its reasoning
            for name in (*SAMPLING_ONLY, *PROCESSORS):
                if name in given and given[name] != default_of(Decoding, name):
                    raise Refused(
                        f"{flag(name)} cannot be used with --choice, which takes the likeliest label"
                    )
        return Labels(texts, self._constraints.encode_choices(texts, "--choice"))


def _with_effort(variables: Mapping[str, Any], effort: str | None) -> Mapping[str, Any]:
    """Return the template's variables with the one that `--reasoning-effort` sets."""
    if effort is None:
        return variables
    if variables.get("reasoning_effort", effort) != effort:
        raise Refused("--reasoning-effort and --chat-option reasoning_effort differ")
    return {**variables, "reasoning_effort": effort}


def _to_json_value(value: Any) -> Any:
    """Convert the arrays and mappings of table libraries, and Pydantic classes, into what `json` writes."""
    if is_model_class(value):
        return schema_of_class(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{value!r:.40} is not a value for an option")
