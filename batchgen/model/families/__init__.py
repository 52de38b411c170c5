"""The model families. Each is a function from a config to a `Spec`, listed here under its `model_type`."""

from collections.abc import Callable

from batchgen.model.config import ConfigReader
from batchgen.model.families import deepseek, gemma, gpt, gpt_oss, hybrid, llama, mistral, qwen
from batchgen.model.spec import Spec

FAMILIES: dict[str, Callable[[ConfigReader], Spec]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.deepseek_v3,
    "gpt2": gpt.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": llama.granite,
    "granitemoehybrid": hybrid.granitemoehybrid,
    "lfm2": hybrid.lfm2,
    "llama": llama.llama,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "nemotron_h": hybrid.nemotron_h,
    "olmo2": llama.olmo2,
    "olmo3": llama.olmo3,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl_text": qwen.qwen2,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": hybrid.qwen3_next,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe,
    "qwen3_vl_text": qwen.qwen3,
    "smollm3": llama.smollm3,
}

# Multimodal checkpoints hold a text model of one of the families above. Each has a pattern for the tensors of
# its other parts, which the decoder does not load.
MULTIMODAL = {
    "gemma3": r"(vision_tower|multi_modal_projector)\..*",
    "gemma4": r"(vision_tower|audio_tower|embed_vision|embed_audio)\..*",
    "gemma4_unified": r"(vision_embedder|embed_vision|embed_audio)\..*",
    "idefics3": r"(vision_model|connector)\..*",
    "mistral3": r"(vision_tower|multi_modal_projector)\..*",
    "qwen2_5_vl": r"visual\..*",
    "qwen3_5": r"visual\..*",
    "qwen3_5_moe": r"visual\..*",
    "qwen3_vl": r"visual\..*",
    "qwen3_vl_moe": r"visual\..*",
    "smolvlm": r"(vision_model|connector)\..*",
}
