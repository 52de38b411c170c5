"""An adapter either gives what PEFT gives, or is refused."""

import pytest
import torch

import batchgen
import oracle
import tiny
from batchgen.core.errors import Refused
from batchgen.model.lora import check_adapter

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on training

PROMPT = list(range(10, 50))


def trained_adapter(variant, folder, **options):
    """Save a base in `folder`, and return a model on it whose trainable weights are disturbed."""
    base = tiny.build(variant)
    tiny.save(base, folder / "base")
    base.name_or_path = str(folder / "base")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"], **options})
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder / "untrained")
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder / "adapter")
    return model


def assert_runs_like(folder, model):
    with batchgen.Generator(folder, device="cpu") as generator:
        [result] = generator.generate([PROMPT], max_tokens=4, logprobs=0, ignore_eos=True)
    [completion] = result.completions
    wanted = oracle.own_logprobs(model, PROMPT, completion.token_ids)
    assert completion.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        (
            "llama",
            {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"k_proj": 3}},
        ),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "use_rslora": True}),
        ("llama", {"layers_to_transform": [1], "alpha_pattern": {r"^model\.layers\.1\.mlp.*": 20}}),
        *(
            ("llama", {"init_lora_weights": each})
            for each in (False, "gaussian", "orthogonal", "mica", "nora")
        ),
        ("qwen3.5", {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]}),
        ("nemotron-h", {"target_modules": ["in_proj", "up_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        # These have tied embeddings.
        ("llama-3", {"target_modules": ["embed_tokens", "up_proj"], "bias": "lora_only"}),
        ("llama-3", {"target_modules": ["lm_head"]}),
        ("llama-3", {"modules_to_save": ["embed_tokens"]}),
        ("llama-3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma2", {"target_modules": ["embed_tokens"]}),  # It scales its embeddings.
        # The rows of these layers' matrices are reordered or split at loading.
        ("gemma4-moe", {"target_modules": ["q_proj", "k_proj", "v_proj"]}),
        ("deepseek-v3", {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    ],
)
def test_a_plain_adapter_gives_what_peft_does(variant, options, tmp_path):
    model = trained_adapter(variant, tmp_path, **options)
    assert_runs_like(tmp_path / "adapter", model)


@pytest.mark.parametrize("initialization", ["OLoRA", "pissa"])
def test_one_that_changed_its_base_runs_only_after_pefts_conversion(initialization, tmp_path):
    model = trained_adapter("llama", tmp_path, init_lora_weights=initialization)
    with pytest.raises(Refused, match=f"init_lora_weights='{initialization}'"):
        batchgen.Generator(tmp_path / "adapter")
    untrained = peft.LoraConfig.from_pretrained(tmp_path / "untrained")
    untrained.init_lora_weights = True
    untrained.save_pretrained(tmp_path / "untrained")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=tmp_path / "untrained")
    assert_runs_like(tmp_path / "plain", model)


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"init_lora_weights": each}
            for each in ("lora_ga", "astra", "corda", "loftq", "pissa_niter_4", "new")
        ),
        {"use_dora": True},
        {"lora_bias": True},
        {"kasa_config": {}},
        {"use_bdlora": {"nblocks": 2}},
        {"alora_invocation_tokens": [0]},
        {"layer_replication": [[0, 1], [0, 2]]},
        {"a_future_variant": True},
    ],
    ids=str,
)
def test_any_other_setting_is_refused(change):
    usual = peft.LoraConfig(base_model_name_or_path="base").to_dict()
    check_adapter(usual | {"a_future_variant": None})
    with pytest.raises(Refused, match=f"{next(iter(change))}=.*merge it"):
        check_adapter(usual | change)
