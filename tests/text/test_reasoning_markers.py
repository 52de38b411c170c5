"""Reasoning under markers other than a single `<think>` token. The tests supply the generated tokens."""

import itertools

import pytest

import tiny
from batchgen.core.options import Prompting
from batchgen.core.records import RequestOutput, Row, SequenceOutput
from text_layer import TextLayer, allowed_tokens

# For each family: its start and end, its special tokens, and other tokens, which here straddle the markers.
FAMILIES = {
    "text": ("<think>", "</think>", [], ["<th", ".</", ">\n\n", ">on", "ink"]),
    "mistral": ("[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"], []),
    "gemma": ("<|channel>thought\n", "<channel|>", ["<|channel>", "<channel|>"], []),
}


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    layers = {}
    for name, (start, end, special, ordinary) in FAMILIES.items():
        wrapper = tiny.tokenizer()
        wrapper.add_tokens(special, special_tokens=True)
        wrapper.add_tokens(ordinary)
        wrapper.chat_template += f"{{{{ {start!r} if opened }}}}{{{{ {start + end!r} if closed }}}}"
        layers[name] = TextLayer(wrapper, tmp_path_factory.mktemp(name))
    return layers


def generate(layer, written, prompting=None, **decoding):
    """Return the completion of a model that tries to write this text, or None if a mask forbids it."""
    processor = layer.processor(Prompting(**prompting or {}), **decoding)
    [request] = processor.process_inputs([Row(0, "what are <think> and [THINK]?")])
    pieces = [written] if isinstance(written, str) else written
    tokens, matcher = [*itertools.chain(*map(layer.wrapper.encode, pieces)), tiny.EOS], request.matcher
    ended_by = "eos"
    for count, token in enumerate(tokens if matcher else (), 1):
        if matcher.mask() is not None and token not in allowed_tokens(matcher):
            return None
        matcher = matcher.after_class(
            matcher.classifier(token) if matcher.classifier else 0
        ) or matcher.after(token)
        if matcher.ended and token != tiny.EOS:
            tokens, ended_by = tokens[:count], "matcher"
            break
    [result] = processor.process_output(RequestOutput(request, (SequenceOutput(tokens, 0.0, ended_by),)))
    return result.completions[0].reasoning, result.completion


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("decoding", [{}, {"stop": (",",)}, {"regex": "ten"}])
def test_the_reasoning_is_found(layers, name, decoding):
    layer, (start, end, *_) = layers[name], FAMILIES[name]
    thought = "a < b, so </ [/ no."
    assert generate(layer, f"{start}{thought}{end}\n\nten", **decoding) == (thought, "ten")
    assert generate(layer, f"{thought}{end}ten", {"chat_option": {"opened": True}}, **decoding) == (
        thought,
        "ten",
    )
    assert generate(layer, "ten", **decoding) == (None, "ten")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_constraint_holds_once_the_reasoning_is_over(layers, name):
    layer, (start, end, *_) = layers[name], FAMILIES[name]
    assert generate(layer, f"{start}a{end}six", regex="ten") is None
    assert generate(layer, f"{start}a", regex="ten") is None
    assert generate(layer, f"{start}a{end}ten,", stop=(",",)) == ("a", "ten")
    for prompting in ({"chat_option": {"closed": True}}, {"prefill": "It is"}):
        assert generate(layer, f"{start}a{end}ten", prompting, regex="ten") is None
        assert generate(layer, "ten", prompting, regex="ten") == (None, "ten")


def test_a_marker_is_found_however_it_is_split(layers):
    assert generate(layers["text"], [*"<think>a<</think>", "ten"], regex="ten") == ("a<", "ten")


def test_an_answer_may_begin_like_a_marker(layers):
    layer = layers["text"]
    assert generate(layer, "<then>", regex="<then>") == (None, "<then>")
    assert generate(layer, "<think>a</think><then>", regex="<then>") == ("a", "<then>")
    assert generate(layer, "<the, end", stop=("he,",)) == (None, "<t")
    assert generate(layer, "<thten", regex="ten") is None


def test_an_answer_may_share_a_token_with_the_end_marker(layers):
    layer = layers["text"]
    assert generate(layer, "<think>a</think>one") == ("a", "one")
    assert generate(layer, "<think>a</think>one", regex="e") is None
    assert generate(layer, ["<think>a</think>", "one"], regex="one") == ("a", "one")


@pytest.mark.parametrize(
    ("name", "written", "ended_by", "closing"),
    [
        ("text", "<think>a", "length", "</think>\n\n"),
        ("text", "<think>a</think>", "matcher", "\n\n"),
        ("text", "<think>a</think>\n\n", "matcher", ""),
        ("mistral", "[THINK]a", "length", "[/THINK]"),
        ("gemma", "<|channel>thought\na<channel|>", "matcher", ""),
    ],
)
def test_labels_are_scored_after_the_closed_reasoning(layers, name, written, ended_by, closing):
    layer = layers[name]
    processor = layer.processor(Prompting(), choice=("x", "y"))
    [first] = processor.process_inputs([Row(0, "hello")])
    output = SequenceOutput(layer.wrapper.encode(written), -1.0, ended_by)
    [second] = processor.process_output(RequestOutput(first, (output,)))
    assert [layer.wrapper.decode(each) for each in second.continuations] == [f"{closing}x", f"{closing}y"]
    scores = tuple(
        SequenceOutput(each.tolist(), -1.0 - at, "matcher") for at, each in enumerate(second.continuations)
    )
    [result] = processor.process_output(RequestOutput(second, scores))
    assert (result.completions[0].reasoning, result.completion) == ("a", "x")


def test_text_is_only_a_marker_if_a_template_or_the_prefill_spells_it(tmp_path):
    layer = TextLayer(tiny.tokenizer(), tmp_path)
    assert generate(layer, "<think>a</think>b") == (None, "<think>a</think>b")
    assert generate(layer, "a</think>b", {"prefill": "<think>"}) == ("a", "b")
