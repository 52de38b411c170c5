"""Published checkpoints against transformers, from text to text."""

import pytest
import torch
import transformers

import batchgen
import oracle
from batchgen.core.options import EngineOptions, Options
from batchgen.core.records import Row
from batchgen.engine.text_engine import TextEngine

pytestmark = pytest.mark.hub
PROMPTS = [
    "The capital of France is",
    "Translate to French: good morning",
    "Count to five in Korean: 하나, 둘,",
]


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("openai-community/gpt2", marks=pytest.mark.slow)],
)
def test_greedy_and_beams_equal_transformers(name):
    with batchgen.Generator(name, device="cpu", dtype="float32") as generator:
        greedy = generator.generate(PROMPTS, max_tokens=12)
        beams = generator.generate(PROMPTS[:2], max_tokens=12, beam=4, n=4)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(text):
        if not tokenizer.chat_template:
            return tokenizer.encode(text)
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    eos = tokenizer.eos_token_id
    for text, result in zip(PROMPTS, greedy, strict=True):
        prompt, [completion] = encode(text), result.completions
        tokens = oracle.greedy(model, prompt, eos, 12)
        assert (result.prompt_tokens, completion.token_ids) == (len(prompt), tokens)
        assert completion.text == tokenizer.decode(tokens, skip_special_tokens=True)
        assert completion.finish_reason == ("stop" if tokens[-1] == eos else "length")
        assert completion.logprob == pytest.approx(
            oracle.own_logprobs(model, prompt, tokens).sum().item(), abs=1e-3
        )
    for text, result in zip(PROMPTS[:2], beams, strict=True):
        tokens, scores = oracle.beams(model, encode(text), eos, 12, 4, 4)
        assert [each.token_ids for each in result.completions] == tokens
        assert [each.score for each in result.completions] == pytest.approx(scores, abs=1e-3)


def test_smollm2_is_given_the_ids_of_its_tokenizer_file():
    """AutoTokenizer gives 198 twice for the blank line, which the model never saw in training."""
    engine = TextEngine(EngineOptions("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"))
    [tokens] = engine.preview([Row(0, "Steps:\n\n1. Boil")], Options.parse({"chat": False}))
    assert tokens == [21831, 42, 1116, 33, 30, 4499, 301]


def test_an_unknown_model_is_refused():
    with pytest.raises(batchgen.BatchgenError, match="HuggingFaceTB/no-such-model"):
        batchgen.Generator("HuggingFaceTB/no-such-model")
