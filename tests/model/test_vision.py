"""Each family of vision-language models against transformers' own model and processor."""

import pytest
import torch
import transformers

import batchgen
import tiny_vision
from batchgen.device.cpu import CpuPlatform
from batchgen.model.checkpoint import Checkpoint
from tiny_vision import chat, picture

A, B, TALL = picture(1), picture(2), picture(3, 14, 40)
CHATS = [
    chat("No image here."),
    chat(A, "What is this?"),
    chat(B, "What is this?"),  # the same tokens as the row before
    chat(A, "What is that?"),
    chat("Compare ", TALL, " with ", B, " please."),
]


@pytest.fixture(scope="module", params=tiny_vision.VARIANTS)
def model(request, tmp_path_factory):
    return tiny_vision.Tiny(request.param, tmp_path_factory.mktemp("vision"))


@pytest.fixture
def small_steps(monkeypatch):
    """Steps that end inside images, and cannot hold two of the largest."""
    init = CpuPlatform.__init__

    def small(self):
        init(self)
        self.token_budget, self.max_seqs = 77, 16

    monkeypatch.setattr(CpuPlatform, "__init__", small)


def test_greedy_tokens_and_beams_equal_transformers(model, small_steps):
    with batchgen.Generator(model.folder, device="cpu", block_size=4) as generator:
        greedy = generator.generate(CHATS, max_tokens=6)
        assert generator._engine.counters.images_encoded == 3
        [beams] = generator.generate(CHATS[-1:], max_tokens=6, beam=3, n=3)
    eos = model.tokenizer.eos_token_id
    for given, result in zip(map(model.inputs, CHATS), greedy, strict=True):
        [tokens], [logprob] = tiny_vision.generate(model.model, given, eos, 6)
        assert (result.error, result.prompt_tokens) == (None, given["input_ids"].shape[1])
        assert result.completions[0].token_ids == tokens
        assert result.completions[0].logprob == pytest.approx(logprob, abs=2e-4)
    assert (
        abs(greedy[1].completions[0].logprob - greedy[2].completions[0].logprob) > 2e-3
    )  # the image matters
    tokens, scores = tiny_vision.generate(model.model, given, eos, 6, num_beams=3, num_return_sequences=3)
    assert [each.token_ids for each in beams.completions] == tokens
    assert [each.score for each in beams.completions] == pytest.approx(scores, abs=2e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_the_defaults_of_a_16_bit_checkpoint_stay_close(dtype, tmp_path):
    """With AMX, the tower is in bfloat16 and the decoder's activations are not."""
    model = tiny_vision.Tiny(next(iter(tiny_vision.VARIANTS)), tmp_path)
    with batchgen.Generator(model.folder, device="cpu", dtype=dtype) as generator:
        [result] = generator.generate(CHATS[-1:], max_tokens=1)
    _, [logprob] = tiny_vision.generate(model.model, model.inputs(CHATS[-1]), model.tokenizer.eos_token_id, 1)
    assert result.completions[0].logprob == pytest.approx(logprob, abs=0.05)


def test_the_tokens_that_a_header_implies_are_those_of_the_processor(model):
    tokenizer = model.tokenizer

    def spell(name, token):
        return tokenizer.convert_ids_to_tokens(token)

    processor = Checkpoint(str(model.folder)).vision.image_processor(spell, print)
    for width, height in [(1, 1), (16, 16), (17, 33), (90, 7), (31, 32), (200, 150)]:
        given = picture(0, width, height)
        whole, small = (processor.open(given, "it", limit) for limit in (None, 100))
        expected = model.processor(text=[processor.marker], images=[[given]], add_special_tokens=False)
        assert tokenizer.encode(whole.placeholder, add_special_tokens=False) == list(expected["input_ids"][0])
        assert whole.load().num_tokens >= small.load().num_tokens
    # Gemma has one size, or here its smallest budget already.
    assert (small.num_tokens < whole.num_tokens) != model.model.config.model_type.startswith("gemma")


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_equals_transformers():
    """Each image is one tile here. `make bench-images` compares them at their full size."""
    name, one_tile = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}
    chats = [chat("Name a colour."), chat(A, "Describe this."), chat(A, B, "Are these two alike?")]
    with batchgen.Generator(name, device="cpu", dtype="float32") as generator:
        results = generator.generate(chats, max_tokens=6, image_pixels=512 * 512)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    for each, result in zip(chats, results, strict=True):
        given = tiny_vision.inputs(processor, processor, each, **one_tile)
        [tokens], [logprob] = tiny_vision.generate(model, given, processor.tokenizer.eos_token_id, 6)
        assert (result.prompt_tokens, result.completions[0].token_ids) == (
            given["input_ids"].shape[1],
            tokens,
        )
        assert result.completions[0].logprob == pytest.approx(logprob, abs=1e-3)
