"""Sequences share matcher states and masks. These tests check that each gets what it would get alone."""

import json
import os
from datetime import date

import numpy as np
import pytest
import transformers
from llguidance import LLMatcher
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

from batchgen.core.errors import Refused
from batchgen.schedule.automaton import Automaton
from batchgen.schedule.matchers import Matchers
from batchgen.text.grammars import GrammarCompiler
from batchgen.text.llmatcher_cache import LLMatcherCache
from batchgen.text.stops import StopStrings
from batchgen.text.tokenizer import Tokenizer
from text_layer import sentencepiece_style

SEEDS = int(os.environ.get("BATCHGEN_TEST_SEEDS", "8"))  # raise it for a longer search
WORDS = ["a", "b", "ab", "ba", "abc", " ", ".", "é", "한국", "🙂", '"', "\\", "\n", "\x01", "1", ", ", "}"]
KEYS = ["a", "b", "ab", "é", 'q"']


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def short(most, **more):
    return {"type": "string", "maxLength": most, **more}


def array(items, **more):
    return {"type": "array", "items": items, **more}


NULL, BOOLEAN = {"type": "null"}, {"type": "boolean"}
# In most of these, something that was written earlier decides what may be written later.
SCHEMAS = [
    closed(a=short(6), b={"type": "integer", "minimum": 0, "maximum": 120}, ab=short(9, minLength=3)),
    closed(a=short(2), ab=short(1), é=short(3)),
    {"anyOf": [closed(a=short(2), b=NULL), closed(a=short(5, minLength=2), ab=BOOLEAN)]},
    {"anyOf": [closed(a={"const": "a"}, b=NULL), closed(a={"enum": ["b", "ab"]}, b=BOOLEAN)]},
    {"anyOf": [closed(a=closed(b={"const": 1}), b=NULL), closed(a=closed(b={"const": 2}), b=BOOLEAN)]},
    {"anyOf": [array({"type": "integer"}), array({"type": "number"}, maxItems=2), array(short(1))]},
    {"enum": [[1, "a"], [2, "b"], {"a": "a", "b": 1}, {"a": "b", "b": 2}]},
    array(array(short(2), minItems=2), maxItems=3),
    array(BOOLEAN, prefixItems=[short(2), {"enum": ["ab", "ba"]}, NULL], minItems=5),
    array(
        {"enum": ["aa", "bb"]},
        prefixItems=[short(2)],
        **{"$schema": "http://json-schema.org/draft-07/schema#"},
    ),
    {"type": "array", "items": [{"enum": ["aa", "bb"]}, short(2)], "additionalItems": NULL},
    {"type": "object", "additionalProperties": short(1), "maxProperties": 2},
    {"type": "object", "properties": {"a": NULL, "b": short(1)}, "additionalProperties": short(2)},
    {"type": "object", "patternProperties": {"^a.?$": NULL, "^b$": short(2)}, "additionalProperties": False},
    closed(a=NULL, b=NULL, ab=NULL) | {"required": [], "maxProperties": 1},
    {"type": "object"},
    closed(a=short(3), b=array({"$ref": "#"}, maxItems=1)),
    closed(a={"$ref": "#/$defs/it", "maxLength": 4}) | {"$defs": {"it": {"pattern": "^(ab|bé)+$"}}},
    closed(a={"$id": "urn:inner", "$ref": "#/$defs/it", "$defs": {"it": {"enum": ["aab", "bba"]}}})
    | {"$defs": {"it": short(3)}},
    closed(a={"type": "string", "format": "date"}, b={"type": "number", "multipleOf": 3}),
    array(short(2)) | {"x-guidance": {"item_separator": '"(a1|b2)'}},
    {"anyOf": [array(NULL, minItems=1), array(BOOLEAN, minItems=1)]},
    closed(a=short(3), b={})
    | {"anyOf": [{"properties": {"a": short(1), "b": NULL}}, closed(a={}, b=BOOLEAN)]},
    {"oneOf": [closed(a={"const": "a"}, b=short(1)), closed(a={"const": "b"}, b=short(3))]},
    {"allOf": [array(short(4), maxItems=3), {"prefixItems": [{"minLength": 2}, {"pattern": "^a+$"}]}]},
    {
        "$ref": "#/$defs/it",
        "required": ["b"],
        "$defs": {"it": {"type": "object", "properties": {"a": short(1)}}},
    },
    {"anyOf": [array({"$ref": "#"}, maxItems=2), array(short(1), minItems=3), NULL]},
    {"anyOf": [closed(a=short(1), b=NULL), {"type": "object", "allOf": [True]}]},
    {
        "type": "object",
        "properties": {"a": False, "b": True},
        "required": ["ab"],
        "additionalProperties": NULL,
    },
    closed(ab=short(1)) | {"patternProperties": {"^a": {"type": "string", "minLength": 1}}, "required": []},
    closed(
        a={"anyOf": [{"const": {"a": "ab"}}, closed(a=short(1), b=NULL)]}, b={"type": ["integer", "null"]}
    ),
    array({"type": ["string", "number"], "maxLength": 2, "multipleOf": 0.5, "nullable": True}, maxItems=3),
    array(False, prefixItems=[True, short(2)]),
]
PATTERNS = [r"[ab]{1,4}-(ab|é|한국){2}", r'("[^"]{0,3}",)+', r"(a+b|b+a)\.abc"]


def random_schema(rng, depth=0):
    def one(*choices):
        return choices[rng.integers(len(choices))]

    def inner():
        return random_schema(rng, depth + 1)

    match one("array", "object", "object", "union") if depth < one(1, 2, 3) else "scalar":
        case "array":
            bounds = one({}, {"minItems": 2}, {"maxItems": 3}, {"prefixItems": [inner()]})
            return array(inner(), **bounds)
        case "object":
            keys = [KEYS[at] for at in sorted(rng.choice(len(KEYS), one(1, 2, 3), replace=False))]
            rest = {"required": keys[: one(0, 1, 3)], "additionalProperties": one(False, False, short(2))}
            return closed(**{key: inner() for key in keys}) | rest
        case "union":
            return {"anyOf": [random_schema(rng, depth) if depth < 2 else inner(), inner(), NULL]}
    return one(
        *(short(int(rng.integers(1, 9))), short(7, minLength=4), {"type": "string"}, {"minLength": 2}),
        *(short(5, pattern="^[ab]+é?$"), {"enum": ["ab", "abc", "한국", 'a"\n', 1]}, BOOLEAN),
        *({"type": "number"}, {"type": "integer"}, {"type": "integer", "minimum": -5, "maximum": 17}),
    )


def crossing_bpe():
    """Return a byte-level BPE whose tokens span quotes, punctuation, escapes and parts of characters."""
    rng = np.random.default_rng(0)

    def text():
        return "".join(rng.choice(WORDS, rng.integers(4)))

    values = [{str(rng.choice(KEYS)): [text(), {"b": text()}, int(rng.integers(30))]} for _ in range(300)]
    values += [{"a": text(), "ab": text(), "b": None, "é": True} for _ in range(300)]
    backend = Backend(models.BPE())
    # Text is cut by counting characters, so how forced text is spelled depends on the token before it.
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(".{1,6}"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["</s>"],
        initial_alphabet=alphabet,
        max_token_length=7,
        show_progress=False,
    )
    backend.train_from_iterator([json.dumps(each, ensure_ascii=False) for each in values], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(scope="module", params=[crossing_bpe, sentencepiece_style])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    return Tokenizer(folder, date(1999, 1, 2))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.size, [tokenizer.eos])


def as_flags(bits, size):
    return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")[:size].astype(bool)


def walk(tokenizer, starts, seed, steps=30, seqs=16):
    """Generate random allowed tokens, with forks, and return how many masks were checked.

    Each sequence's shared mask is compared with that of an `LLMatcher` that follows this sequence alone.
    """
    rng, size, at = np.random.default_rng(seed), tokenizer.size, np.arange(seqs)
    texts = [tokenizer.token_bytes(token) for token in range(size)]
    favoured = b'"\\abu0d,]}\xe0\xed\xf0\xf4'  # bytes that end values, or begin escapes and long characters
    weights = np.array([1 + 12 * any(byte in favoured for byte in text) for text in texts], float)
    matchers, ll_matchers, written = Matchers(seqs), {}, {}

    def begin(seq):
        start = starts[rng.integers(len(starts))]
        matchers.open(at[seq : seq + 1], start, at[seq : seq + 1])
        ll_matchers[seq], written[seq] = (
            LLMatcher(start.grammar.backend.tokenizer, start.history.grammar),
            [],
        )

    for seq in at:
        begin(seq)
    for _ in range(steps):
        masks, tokens = matchers.masks(at, at), np.zeros(seqs, int)
        for seq, row in zip(at, masks.rows, strict=True):
            allowed = as_flags(masks.bits[row], size) if row >= 0 else np.arange(size) == ~row
            wanted = as_flags(ll_matchers[seq].compute_bitmask(), size)
            assert np.array_equal(allowed, wanted), (
                b"|".join(written[seq]),
                matchers.save(seq).history.grammar,
            )
            assert (row < 0) == (wanted.sum() == 1)
            odds = (weights * wanted).cumsum()
            tokens[seq] = token = int(odds.searchsorted(rng.random() * odds[-1], side="right"))
            assert ll_matchers[seq].consume_token(token)
            written[seq].append(texts[token])
        going = tokens != tokenizer.eos
        assert not matchers.push(at[going], tokens[going]).any()
        for seq in at[~going]:
            begin(seq)
        parent, child = rng.integers(seqs, size=2)
        matchers.restore(child, matchers.save(parent))
        ll_matchers[child], written[child] = ll_matchers[parent].deep_copy(), written[parent].copy()
    return steps * seqs


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_masks_under_a_schema_equal_those_of_llguidance(tokenizer, grammars, schema):
    walk(tokenizer, [grammars.for_schema(json.dumps(schema), tokenizer.eos)[0]], 0, steps=3 * SEEDS)


def test_masks_under_random_schemas_equal_those_of_llguidance(tokenizer, grammars):
    compared = 0
    for seed in range(SEEDS):
        try:
            start = grammars.for_schema(
                json.dumps(random_schema(np.random.default_rng(seed))), tokenizer.eos
            )[0]
        except Refused:
            continue
        compared += walk(tokenizer, [start], seed)
    assert compared > 400 * SEEDS


@pytest.mark.parametrize("always_evict", [False, True])
def test_masks_of_mixed_grammars_equal_those_of_llguidance(tokenizer, grammars, always_evict, monkeypatch):
    if always_evict:
        monkeypatch.setattr(Automaton, "is_full", True)
    starts = [grammars.for_regex(pattern, tokenizer.eos) for pattern in PATTERNS]
    walk(
        tokenizer,
        starts + [grammars.for_schema(json.dumps(each), tokenizer.eos)[0] for each in SCHEMAS[:3]],
        0,
    )


def test_few_masks_are_computed_for_sequences_that_differ_in_their_strings(tokenizer, monkeypatch):
    computed, masks = [], LLMatcherCache.masks
    monkeypatch.setattr(
        LLMatcherCache, "masks", lambda self, some: computed.extend(some) or masks(self, some)
    )
    schema = json.dumps(closed(a={"type": "string"}, b=array({"type": "string", "minLength": 3})))
    start = GrammarCompiler(tokenizer, tokenizer.size, [tokenizer.eos]).for_schema(schema, tokenizer.eos)[0]
    compared = walk(tokenizer, [start], 0, steps=150, seqs=24)
    assert 0 < len(computed) < compared / 8


def test_memory_is_bounded_when_every_row_has_a_grammar_of_its_own(tokenizer, monkeypatch):
    monkeypatch.setattr("batchgen.schedule.automaton.SPARE", 2)
    monkeypatch.setattr("batchgen.text.llmatcher_cache.SPARE_MATCHERS", 2)
    grammars, matchers, at = (
        GrammarCompiler(tokenizer, tokenizer.size, [tokenizer.eos]),
        Matchers(8),
        np.arange(8),
    )
    [[letter]] = tokenizer.encode_following(["a"])
    for wave in range(6):
        for seq in at:
            start = grammars.for_regex(f"[ab]{{30}}{wave}-{seq}", tokenizer.eos)
            matchers.open(at[seq : seq + 1], start, at[seq : seq + 1])
        for _ in range(20):
            assert len(matchers.masks(at, at).bits) == 1
            assert len(matchers._automaton._matchers) <= 16 * (8 + 2)
            assert len(start.grammar.backend._ll_matchers._cached) <= 8 + 2
            matchers.push(at, np.full(8, letter))


def test_sequences_may_nest_deeper_than_python_recurses(tokenizer, grammars):
    """The two matchers are built separately, so comparing them cannot take the shortcut of identity."""
    start = grammars.for_schema(json.dumps(array({"$ref": "#"})), tokenizer.eos)[0]
    [[bracket]] = tokenizer.encode_following(["["])
    first = second = start
    for _ in range(12000):
        first, second = first.after(int(bracket)), second.after(int(bracket))
    assert len({first, second}) == 2
    assert first.position is None


def test_masks_stay_exact_after_a_position_has_grown_too_large(tokenizer, grammars, monkeypatch):
    monkeypatch.setattr("batchgen.text.json_position.MAX_TEXT", 5)
    walk(tokenizer, [grammars.for_schema(json.dumps(each), tokenizer.eos)[0] for each in SCHEMAS[:4]], 0)


def test_the_bytes_of_tokens_add_up_to_their_text(tokenizer):
    text = "".join(map(chr, range(1, 0x250))) + " hello 한국어 🙂"
    [tokens] = tokenizer.encode_following([text])
    assert b"".join(map(tokenizer.token_bytes, tokens.tolist())) == text.encode()


STOPS = [("a b", "\n\n"), ("aab", "abab", ", "), ("한국a", "é🙂", "국 "), ("\ufffda", "\ufffdb", "\ufffd ")]


@pytest.mark.parametrize("min_tokens", [0, 5])
@pytest.mark.parametrize("strings", [*STOPS, ("\ufffd",), ("a\ufffd", "é\ufffd", "\n\ufffd", "국\ufffd")])
def test_a_sequence_stops_where_decoding_all_of_it_finds_a_stop_string(tokenizer, strings, min_tokens):
    """The sequences are made of words, some of them cut short so that incomplete characters occur."""
    rng, stops, at = np.random.default_rng(0), StopStrings(tokenizer, strings), np.arange(60)
    words = [
        each.tolist()
        for each in tokenizer.encode_following([*WORDS, "한", "국", "a b", "aa", "국a", "字", "語"])
    ]
    picks = rng.integers(len(words), size=(len(at), 40))
    scripts = [
        [token for pick in row for token in words[pick][: rng.choice([9] * 4 + [1])]][:40] for row in picks
    ]
    [prompt], matchers = tokenizer.encode(["so"]), Matchers(len(at))
    matchers.open(at, stops.matcher(prompt, min_tokens), at)
    for count, tokens in enumerate(np.array(scripts).T, 1):
        wanted = [
            count >= min_tokens and bool(stops.find(prompt.tolist(), scripts[seq][:count])) for seq in at
        ]
        assert matchers.push(at, tokens[at]).tolist() == wanted
        at = at[~np.array(wanted, bool)]
    assert len(at) < 58


SPACES = decoders.Replace("▁", " ")
DECODERS = {
    "byte level": decoders.ByteLevel(),
    "metaspace": decoders.Metaspace(),
    "byte fallback": decoders.Sequence([SPACES, decoders.ByteFallback(), decoders.Fuse()]),
    "strips the end": decoders.Sequence(
        [SPACES, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 0, 1)]
    ),
    "replaces across tokens": decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", " ")]),
    "word piece": decoders.WordPiece(),
    "word suffix": decoders.BPEDecoder(),
    "none": None,
}


@pytest.mark.parametrize("kind", DECODERS)
def test_stop_strings_are_found_under_any_decoder(kind, tmp_path):
    """Among the tokens are an added one, a special one, and an id that the tokenizer does not have."""
    words = ["<unk>", "a", "b", ".", "▁a", "a▁", "Ġb", "##b", "a</w>", "Ã", "©", "<0x0A>", "<0xC3>", "<0xA9>"]
    backend = Backend(models.WordLevel({word: token for token, word in enumerate(words)}, "<unk>"))
    if DECODERS[kind]:
        backend.decoder = DECODERS[kind]
    backend.add_tokens(["<b> x"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    tokenizer, rng, stopped = Tokenizer(tmp_path, date(1999, 1, 2)), np.random.default_rng(0), 0
    for strings in [("a b", " a", "b."), ("\n", "é"), ("a ", "ab"), ("s>a", "x<", "> b")]:
        stops, matchers, at = StopStrings(tokenizer, strings), Matchers(80), np.arange(80)
        scripts = rng.integers(1, tokenizer.size + 1, size=(len(at), 14))
        scripts[:, 0] = 1  # each prompt is this letter and one more token
        for seq in at:
            matchers.open(at[seq : seq + 1], stops.matcher(scripts[seq, :2], 0), at[seq : seq + 1])
        for end in range(3, scripts.shape[1] + 1):
            wanted = np.array([bool(stops.find(row[:2], row[2:end])) for row in scripts[at].tolist()], bool)
            is_wrong = matchers.push(at, scripts[at, end - 1]) != wanted
            assert not is_wrong.any(), (strings, scripts[at[is_wrong], :end])
            at, stopped = at[~wanted], stopped + wanted.sum()
    assert stopped > 20


def test_a_stop_string_within_min_tokens_is_not_found_later(tokenizer):
    """A run of fallback bytes is decoded again whenever one of its characters is completed."""
    [prompt], [tokens] = tokenizer.encode(["so"]), tokenizer.encode_following(["\n字語"])
    matcher = StopStrings(tokenizer, ("\n",)).matcher(prompt, 2)
    for token in tokens.tolist():
        assert not (matcher := matcher.after(token)).ended
