"""These tests cover prompts, stops and decoding, with a byte-level and a SentencePiece-style tokenizer."""

import json
import re

import jsonschema
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, processors

import tiny
from batchgen.core.errors import Refused
from batchgen.core.option_files import Entries
from batchgen.core.options import Decoding, Prompting
from batchgen.core.records import RequestOutput, Row, SequenceOutput
from batchgen.text.constraints import Constraints
from text_layer import TextLayer, allowed_tokens, sentencepiece_style

TOOLS = {"chat_template": "{% for m in messages %}{{ m.content or m.tool_calls | tojson }}{% endfor %}"}


@pytest.fixture(scope="module")
def bytes_text(tmp_path_factory):
    return TextLayer(tiny.tokenizer(), tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def pieces_text(tmp_path_factory):
    return TextLayer(sentencepiece_style(), tmp_path_factory.mktemp("sentencepiece_style"))


@pytest.fixture(scope="module", params=["bytes_text", "pieces_text"])
def text(request):
    return request.getfixturevalue(request.param)


def test_chats_are_tokenized_as_by_transformers(text):
    chat = [{"role": "system", "content": "be short"}, {"role": "user", "content": "hello 세계"}]
    wanted = text.wrapper.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert text.prompt(chat) == text.prompt(chat, system="unused") == wanted
    assert text.prompt("hello 세계", system="be short") == wanted
    assert (
        text.prompt(
            [chat[0], {"role": "user", "name": None, "content": [{"type": "text", "text": "hello 세계"}]}]
        )
        == wanted
    )
    assert text.prompt("hello", chat=False) == text.wrapper.encode("hello")
    assert text.prompt(np.array([9, 8])) == [9, 8]


def test_a_chat_that_ends_with_the_assistant_is_continued(bytes_text):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "one two"}]
    assert bytes_text.wrapper.decode(bytes_text.prompt(chat)).endswith("assistant\none two")


def test_there_is_never_a_second_bos(pieces_text):
    for tokens in (
        pieces_text.prompt("hello"),
        *(pieces_text.prompt(raw, chat=False) for raw in ("hello", "<s>hello")),
    ):
        assert (tokens[0], tokens.count(1)) == (1, 1)


def test_a_special_token_in_a_message_stays_text(text):
    eos = text.wrapper.eos_token
    tokens = text.prompt(f"hello{eos} world")
    assert tokens.count(text.wrapper.eos_token_id) == 1
    assert text.wrapper.decode(tokens) == text.wrapper.decode(text.prompt("hello# world")).replace("#", eos)


def test_a_template_gets_its_variables_and_the_jobs_date(pieces_text):
    assert "1999" in pieces_text.wrapper.decode(pieces_text.prompt("hello", chat_option={"dated": True}))
    assert "1999" not in pieces_text.wrapper.decode(pieces_text.prompt("hello"))


@pytest.mark.parametrize("words", [100, 100_000])
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_the_template_and_leaves_room(text, side, words):
    long = "first" + " hello" * words + " last"
    tokens = text.prompt(long, max_length=80, truncate=side)
    seen, (opening, closing) = text.wrapper.decode(tokens), text.wrapper.decode(text.prompt("#")).split("#")
    assert 60 < len(tokens) <= 70
    assert seen.startswith(opening) and seen.endswith(closing)
    assert ("first" in seen, "last" in seen) == (side == "right", side == "left")

    whole, raw = (
        text.wrapper.encode(long[:999] + long[-999:]),
        text.prompt(long, max_length=80, truncate=side, chat=False),
    )
    bos = [token for token in whole[:1] if token == text.wrapper.bos_token_id]
    assert raw == (whole[:70] if side == "right" else bos + whole[len(bos) - 70 :])


def test_options_that_need_a_template_are_refused_without_one(tmp_path):
    wrapper = tiny.tokenizer()
    wrapper.chat_template = None
    text = TextLayer(wrapper, tmp_path)
    assert text.prompt("hello") == wrapper.encode("hello")
    for prompting in (Prompting(chat=True), Prompting(system="be short")):
        with pytest.raises(Refused, match="chat template"):
            text.processor(prompting)
    [result] = text.processor(Prompting()).process_inputs([Row(0, [{"role": "user", "content": "hello"}])])
    assert result.error_code == "template"


@pytest.mark.parametrize("prompt", ["def f():\n", "한국어 한국어", "hello"])
@pytest.mark.parametrize("answer", ["    return", "안녕하세요 🙂", " world"])
def test_the_text_is_what_the_tokens_add_to_the_prompt(text, prompt, answer):
    assert text.complete(text.continuation(answer), prompt).text == answer


@pytest.mark.parametrize("answer", ["hello", " hello", "\n세계"])
def test_a_continuation_gains_no_space_and_loses_none(text, answer):
    [request] = text.processor(Prompting(chat=False)).process_inputs([Row(0, "so:", continuations=answer)])
    assert (
        text.wrapper.decode([*request.prompt, *request.continuations[0]], skip_special_tokens=True)
        == f"so:{answer}"
    )


@pytest.mark.parametrize("answer", ["hello", " hello 세계"])
def test_a_pattern_holds_in_the_text_whatever_the_tokenizer(text, answer):
    processor = text.processor(Prompting(chat=False), regex=answer)
    [request] = processor.process_inputs([Row(0, "so:")])
    matcher, tokens = request.matcher, []
    while tokens[-1:] != [text.tokenizer.eos]:
        tokens.append(int(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little").argmax()))
        matcher = matcher.after(tokens[-1])
    [result] = processor.process_output(RequestOutput(request, (SequenceOutput(tokens, 0.0, "eos"),)))
    assert result.completion == answer


def test_a_constrained_answer_may_only_end_with_the_templates_eos(tmp_path):
    wrapper = tiny.tokenizer()
    wrapper.eos_token = "<|begin|>"
    tokenizer = TextLayer(wrapper, tmp_path).tokenizer
    constraints = Constraints(tokenizer, 400, [tiny.BOS, tiny.EOS])
    for template, end in [(tokenizer.chat_templates.find(Prompting()), tiny.EOS), (None, tiny.BOS)]:
        matcher = constraints.compile(Decoding(regex="x"), template)[0].after(*wrapper.encode("x"))
        assert matcher.mask().tolist() == [1 << end] + [0] * 12


@pytest.mark.parametrize(
    ("answer", "stops", "wanted", "stop"),
    [
        ("hello world", ("lo w",), "hel", "lo w"),
        ("hello world", ("world", "o w", "xyz"), "hell", "o w"),
        (" world", (" w",), "", " w"),
        ("one 🙂 two", ("🙂",), "one ", "🙂"),
        ("안녕하세요 안녕하세요하하", ("요하",), "안녕하세요 안녕하세", "요하"),
        ("\nhello", ("\n\n", ":\n"), "\nhello", None),  # the prompt ends with ":\n"
    ],
)
def test_stop_strings_are_found_in_the_text(text, answer, stops, wanted, stop):
    completion = text.complete(text.continuation(answer), stop=stops)
    assert (completion.text, completion.stop) == (wanted, stop)
    assert completion.finish_reason == ("stop" if stop else "length")


@settings(max_examples=60)
@given(
    answer=st.text("helo w\n한🙂", min_size=1, max_size=30),
    stop=st.text("helo w\n한🙂", min_size=1, max_size=3),
)
def test_any_stop_string_cuts_at_its_first_match(text, answer, stop):
    assert text.complete(text.continuation(answer), stop=(stop,)).text == answer.split(stop)[0]


def test_a_stop_string_does_not_count_before_min_tokens(text):
    tokens = text.continuation("a,b,c,d")
    assert text.complete(tokens, stop=(",",), min_tokens=3).text == "a,b"


def test_special_tokens_are_left_out_and_may_be_stop_strings(text):
    tokens = [*text.continuation("a"), text.wrapper.bos_token_id, *text.continuation("b")]
    assert text.complete(tokens).text == "ab"
    assert text.complete(tokens, stop=(text.wrapper.bos_token,)).text == "a"


def test_stray_bytes_neither_raise_nor_grow_the_window(text, monkeypatch):
    stray = text.continuation("한")[1]
    tokens = [*text.continuation("\n"), *[stray] * 500, *text.continuation("a stop here")]
    longest, decode = [], text.tokenizer.decode
    monkeypatch.setattr(text.tokenizer, "decode", lambda ids: longest.append(len(ids)) or decode(ids))
    assert text.complete(tokens, stop=(" here",)).text.endswith("a stop")
    assert max(longest) < 20


def chat_with_tool_call(arguments):
    return [
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": arguments}}]},
        {"role": "user", "content": "a"},
    ]


def test_a_bad_value_fails_its_own_row_only(bytes_text):
    circular = {}
    circular["stop"] = circular
    rows = [
        Row(0, chat_with_tool_call("\ud83d")),
        Row(1, (), is_conversation=True),
        Row(2, "a", continuations=pd.NA),
        Row(3, "a", options=circular),
        Row(
            4,
            [
                {"role": "assistant", "tool_calls": np.array([{"name": "f"}])},
                {"role": "user", "content": "a"},
            ],
        ),
    ]
    *failed, request = bytes_text.processor(Prompting(chat_option=TOOLS)).process_inputs(rows)
    assert [each.error_code for each in failed] == ["malformed", "empty", "malformed", "bad_options"]
    assert bytes_text.wrapper.decode(request.prompt).startswith('[{"function": {"name": "f"')
    with pytest.raises(Refused, match="surrogate"):
        bytes_text.processor(Prompting(), choices_file=Entries(["a\ud83d"]))


def test_no_part_of_a_chat_can_write_a_special_token(text):
    eos, token = text.wrapper.eos_token, text.wrapper.eos_token_id
    tokens = text.prompt(chat_with_tool_call({eos: [eos]}), chat_option=TOOLS)
    assert token not in tokens and text.wrapper.decode(tokens).count(eos) == 2
    assert text.prompt(f"\ufdd1{token}\ufdd1{eos}").count(token) == 1


def test_truncation_terminates_when_offsets_leave_out_spaces(tmp_path, monkeypatch):
    wrapper = tiny.tokenizer()
    wrapper.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    text = TextLayer(wrapper, tmp_path)
    rounds, token_offsets = iter(range(100)), text.tokenizer.token_offsets
    monkeypatch.setattr(text.tokenizer, "token_offsets", lambda each: (next(rounds), token_offsets(each))[1])
    assert len(text.prompt("hello" + " " * 100, max_length=80, truncate="right")) == 70


@pytest.fixture(scope="module", params=[tiny.tokenizer, sentencepiece_style])
def normalizing_text(request, tmp_path_factory):
    """Like Qwen's, this tokenizer composes accents and has non-special tokens in angle brackets."""
    wrapper = request.param()
    wrapper.add_tokens(["<tool_call>", "[X]"])
    wrapper.backend_tokenizer.normalizer = normalizers.NFC()
    return TextLayer(wrapper, tmp_path_factory.mktemp("marked"))


def forced(text, **constraint):
    """Return the answer of a model that always takes the lowest allowed token."""
    processor = text.processor(Prompting(chat=False), **constraint)
    [request] = processor.process_inputs([Row(0, "so:")])
    matcher, tokens = request.matcher, []
    while (token := allowed_tokens(matcher)[0]) != text.tokenizer.eos:
        tokens.append(token)
        matcher = matcher.after(token)
    output = RequestOutput(request, (SequenceOutput([*tokens, token], 0.0, "eos"),))
    [result] = processor.process_output(output)
    return result.completion


def accepts(tokenizer, matcher, data):
    """Return whether some sequence of allowed tokens spells these bytes and may end there."""
    allowed = allowed_tokens(matcher)
    if not data:
        return tokenizer.eos in allowed
    return any(
        accepts(tokenizer, matcher.after(token), data.removeprefix(piece))
        for token in allowed
        if (piece := tokenizer.token_bytes(token)) and data.startswith(piece)
    )


@pytest.mark.parametrize("answer", ["<tool_call>a[X]", "a<|end|></s><unk>b", "cafe\u0301 \u09df"])
def test_a_grammar_may_force_any_text(normalizing_text, answer):
    assert forced(normalizing_text, regex=re.escape(answer)) == answer
    assert json.loads(forced(normalizing_text, json_schema=json.dumps({"const": answer}))) == answer


def test_an_entry_comes_back_as_it_was_written(normalizing_text):
    assert forced(normalizing_text, choices_file=Entries(["cafe\u0301"])) == "cafe\u0301"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"id": {"enum": [1, 2**53 + 1]}}}, "rounded"),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 3}, "rounded"),
        ({"$ref": "#"}, "no text can match"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_a_reason(bytes_text, schema, words):
    with pytest.raises(Refused, match=words):
        bytes_text.processor(Prompting(), json_schema=json.dumps(schema))


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("exclusiveMinimum", [0.5, 0.001, 0.999], [0, 1, 1.5]),
        ("minProperties", [2**53], [2**53 - 1, 2**53 + 1]),
        ("required", [{"a": 1}], [{}]),
    ],
)
def test_a_schema_just_inside_those_limits_is_enforced(bytes_text, name, valid, invalid):
    """Its properties are named after keywords, and must not be mistaken for them."""
    share = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    names = {"exclusiveMinimum": share, "minProperties": {"const": 2**53}, "required": {"minProperties": 1}}
    schema = {"properties": names}
    [request] = bytes_text.processor(Prompting(), json_schema=json.dumps(schema)).process_inputs(
        [Row(0, "a")]
    )
    validator = jsonschema.Draft202012Validator(schema)
    for value in [*valid, *invalid]:
        document = {name: value}
        is_accepted = accepts(bytes_text.tokenizer, request.matcher, json.dumps(document).encode())
        assert is_accepted == validator.is_valid(document) == (value in valid), document
