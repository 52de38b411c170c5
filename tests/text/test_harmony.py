"""gpt-oss's channels. The tests supply the generated tokens."""

import json

import pytest

import tiny
import tiny_harmony
from batchgen.core.errors import Refused
from batchgen.core.options import Prompting
from batchgen.core.records import RequestOutput, Row, SequenceOutput
from text_layer import TextLayer, allowed_tokens

NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}one, two{NEXT}"
CALL = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}<|call|>".format
NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = json.dumps(
    [{"name": name, "description": "", "parameters": each} for name, each in (("f", NUMBER), ("f 2", {}))]
)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    return TextLayer(tiny_harmony.tokenizer(), tmp_path_factory.mktemp("harmony"))


def follow(layer, request, written):
    """Return the output of a model that tries to write this text, or None if a mask forbids it."""
    tokens, matcher = layer.wrapper.encode(written), request.matcher
    for count, token in enumerate(tokens if matcher else (), 1):
        if matcher.mask() is not None and token not in allowed_tokens(matcher):
            return None
        by_class = matcher.after_class(matcher.classifier(token) if matcher.classifier else 0)
        matcher = matcher.after(token)
        assert by_class in (None, matcher)
        if matcher.ended:
            return RequestOutput(request, (SequenceOutput(tokens[:count], 0.0, "matcher"),))
    ended_by = "eos" if written.endswith(("<|return|>", "<|call|>")) else "length"
    return RequestOutput(request, (SequenceOutput(tokens, 0.0, ended_by),))


def generate(layer, written, prompting=None, prompt="what is <|channel|>final<|message|>?", **decoding):
    """Return the reasoning, the text and any calls, or None if a mask forbids what is written."""
    processor = layer.processor(Prompting(**prompting or {}), **decoding)
    [request] = processor.process_inputs([Row(0, prompt)])
    if (output := follow(layer, request, written)) is None:
        return None
    [completion] = processor.process_output(output)[0].completions
    calls = [(each.name, each.arguments) for each in completion.tool_calls or ()]
    return completion.reasoning, completion.text, *calls


@pytest.mark.parametrize("decoding", [{}, {"stop": (",", "assistant")}])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"{THOUGHT}{FINAL} ten\n<|return|>", ("one, two", " ten\n")),
        (f"{FINAL}ten<|return|>", (None, "ten")),
        (f"{THOUGHT}{THOUGHT}{FINAL}é<|return|>", ("one, two\none, two", "é")),
        (f"{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>ten<|return|>", ("one, two", "ten")),
        (f"<|channel|>commentary<|message|>six{NEXT}{FINAL}ten<|return|>", (None, "six\nten")),
        (f"{ANALYSIS}one{FINAL}ten<|return|>", ("one", "ten")),
        (f"{THOUGHT}<|channel|>final ten<|return|>", ("one, two", " ten")),
        (f"{THOUGHT}<|message|>ten<|return|>", ("one, two", "ten")),
        ("ten<|return|>", (None, "ten")),
        (f"{FINAL}go to=town<|return|>", (None, "go to=town")),
    ],
)
def test_channels_become_reasoning_and_text(layer, written, expected, decoding):
    assert generate(layer, written, **decoding) == expected


def test_no_header_gets_into_a_turn_that_is_cut_off(layer):
    tokens = layer.wrapper.encode(f"{THOUGHT}{FINAL}ten")
    for count in range(1, len(tokens) + 1):
        reasoning, text = generate(layer, layer.wrapper.decode(tokens[:count]))
        assert "one, two".startswith(reasoning or "")
        assert "ten".startswith(text)
    assert (reasoning, text) == ("one, two", "ten")


def test_stop_strings_apply_to_the_final_channel(layer):
    assert generate(layer, f"{THOUGHT}{FINAL}ten, six", stop=(",",)) == ("one, two", "ten")
    assert generate(layer, f"{ANALYSIS}one{FINAL}ten, six", stop=(",",)) == ("one", "ten")
    assert generate(layer, "ten, six", stop=(",",)) == (None, "ten")
    assert generate(layer, "ten, six", {"prefill": "It is"}, stop=(",",)) == (None, "ten")
    call = CALL("f", '{"a": 1, "b": 2}')
    assert generate(layer, call, {"tools": TOOLS}, stop=(",",)) == (None, "", ("f", '{"a": 1, "b": 2}'))


def test_a_constraint_applies_to_the_final_channel(layer):
    assert generate(layer, f"{THOUGHT}{FINAL}ten<|return|>", regex="ten") == ("one, two", "ten")
    assert generate(layer, f"{FINAL}ten<|return|>", regex="ten") == (None, "ten")
    assert generate(layer, "ten<|return|>", {"prefill": "It is"}, regex="ten") == (None, "ten")
    for written in (
        f"{THOUGHT}{FINAL}six",
        f"{ANALYSIS}one<|return|>",
        f"{ANALYSIS}one<|call|>",
        f"{ANALYSIS}one{FINAL}",
        f"{THOUGHT}<|channel|>commentary",
        f"{FINAL}ten<|end|>",
        "ten",
    ):
        assert generate(layer, written, regex="ten") is None


@pytest.mark.parametrize("decoding", [{}, {"stop": (",",)}, {"regex": "ten"}])
def test_a_prompt_may_end_anywhere_in_a_turn(layer, decoding):
    question, turn = (
        "<|start|>user<|message|>hello<|end|>",
        f"<|start|>assistant{THOUGHT}{FINAL}ten<|return|>",
    )
    for split in ("<|start|>", "<|channel|>", "<|message|>", " two", FINAL, "ten"):
        begun, written = turn[: turn.index(split)], turn[turn.index(split) :]
        reasoning = {" two": "two", FINAL: None, "ten": None}.get(split, "one, two")
        assert generate(layer, written, {"chat": False}, question + begun, **decoding) == (reasoning, "ten")
    assert generate(layer, "ten<|return|>", {"chat": False}, "nine ", **decoding) == (None, "ten")


def test_calls_are_found(layer):
    tools, expected = {"tools": TOOLS}, ("f", '{"a": 1.50}')
    assert generate(layer, THOUGHT + CALL("f", '{"a":1.50}'), tools) == ("one, two", "", expected)
    in_role = ' to=functions.f<|channel|>commentary json<|message|>{"a": 1.50}<|call|>'
    assert generate(layer, f"<|channel|>commentary<|message|>wait{NEXT}{in_role}", tools) == (
        None,
        "wait",
        expected,
    )
    answer = '{"name": "f", "arguments": {}}'
    assert generate(layer, f"{FINAL}{answer}<|return|>", tools) == (None, answer)


def test_a_call_that_cannot_be_read_stays_in_the_text(layer):
    assert generate(layer, CALL("f", '{"a": '), {"tools": TOOLS}) == (None, 'to=functions.f {"a": ')
    assert generate(layer, CALL("f", "{}")) == (None, "to=functions.f {}")
    code = "<|channel|>analysis to=python code<|message|>print(1)<|call|>"
    assert generate(layer, code, {"tools": TOOLS}) == (None, "to=python print(1)")


def test_a_forced_call_is_written_in_harmony(layer):
    required, named = ({"tools": TOOLS, "tool_choice": each} for each in ("required", "f"))
    call, expected = CALL("f", '{"a": 1}'), ("f", '{"a": 1}')
    assert generate(layer, THOUGHT + call, named) == ("one, two", "", expected)
    assert generate(layer, CALL("f 2", "{}"), required) == (None, "", ("f 2", "{}"))
    assert generate(layer, NEXT + call, named | {"prefill": "Wait."}) == (None, "", expected)
    assert generate(layer, CALL("f 2", "{}"), named) is None
    assert generate(layer, CALL("f", '{"a": "1"}'), required) is None
    assert generate(layer, THOUGHT + FINAL, required) is None


def test_with_tools_and_a_schema_there_is_a_call_or_an_answer(layer):
    tools, schema = {"tools": TOOLS}, json.dumps({"const": 7})
    assert generate(layer, f"{THOUGHT}{FINAL}7<|return|>", tools, json_schema=schema) == ("one, two", "7")
    assert generate(layer, CALL("f 2", "{}"), tools, json_schema=schema) == (None, "", ("f 2", "{}"))
    assert generate(layer, f"{FINAL}8", tools, json_schema=schema) is None


def test_labels_are_scored_in_the_final_channel_wherever_the_reasoning_ends(layer):
    processor = layer.processor(Prompting(), choice=("six", "ten"))
    tokens = layer.wrapper.encode(f"{THOUGHT}{FINAL}")
    for written in (FINAL, *(layer.wrapper.decode(tokens[:count]) for count in range(1, len(tokens) + 1))):
        [request] = processor.process_inputs([Row(0, "hello")])
        [scoring] = processor.process_output(follow(layer, request, written))
        thought = written.removeprefix(ANALYSIS).partition("<|end|>")[0]
        begun = f"{ANALYSIS}{thought}{NEXT}" if written.startswith(ANALYSIS) else ""
        whole = [*scoring.prompt[len(request.prompt) :], *scoring.continuations[1]]
        assert layer.wrapper.decode(whole) == f"{begun}{FINAL}ten"
        scores = (
            SequenceOutput(each.tolist(), at - 1.0, "length") for at, each in enumerate(scoring.continuations)
        )
        [result] = processor.process_output(RequestOutput(scoring, tuple(scores)))
        assert (result.completions[0].reasoning, result.completion) == (
            thought.strip() if begun else None,
            "ten",
        )


def test_the_reasoning_effort_reaches_the_template(layer, tmp_path):
    def effort(options=None, **prompting):
        [request] = layer.processor(Prompting(**prompting)).process_inputs([Row(0, "a", options=options)])
        return layer.wrapper.decode(request.prompt).partition("Reasoning: ")[2].partition("<")[0]

    assert (effort(), effort(reasoning_effort="low")) == ("medium", "low")
    assert effort({"reasoning_effort": "high"}, chat_option={"reasoning_effort": "low"}) == "high"
    assert effort({"chat_option": {"reasoning_effort": "high"}}, reasoning_effort="low") == "high"
    assert effort({"chat": False}, reasoning_effort="low") == ""
    with pytest.raises(Refused, match="differ"):
        effort(reasoning_effort="low", chat_option={"reasoning_effort": "high"})
    with pytest.raises(Refused, match="--reasoning-effort cannot be used with --no-chat"):
        effort(reasoning_effort="low", chat=False)
    with pytest.raises(Refused, match="no such setting"):
        TextLayer(tiny.tokenizer(), tmp_path).processor(Prompting(reasoning_effort="low"))


def test_earlier_calls_are_all_written_with_their_reasoning(layer):
    calls = [{"id": name, "function": {"name": name, "arguments": {"a": 1}}} for name in "fg"]
    chat = [
        {"role": "user", "content": "hello"},
        {"role": "assistant", "reasoning_content": "one", "content": "two", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"),
    ]
    first, second = (
        f' to=functions.{name}<|channel|>commentary json<|message|>{{"a": 1}}<|call|>'
        f"<|start|>tool<|message|>{name.upper()}{NEXT}"
        for name in "fg"
    )
    assert layer.wrapper.decode(layer.prompt(chat)).endswith(
        f"hello{NEXT}{ANALYSIS}one\ntwo{NEXT}{first}{second}"
    )
