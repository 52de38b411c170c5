"""Gemma, whose layers have a norm both before and after each sublayer."""

from dataclasses import replace

from batchgen.model.config import ConfigReader
from batchgen.model.families.common import NORMS_OUT, QK_NORMS, rotary, with_attention_bias
from batchgen.model.spec import Spec, TensorNames

NAMES = TensorNames(norms_in=("input_layernorm", "pre_feedforward_layernorm"), norms_out=NORMS_OUT)


def gemma2(config: ConfigReader) -> Spec:
    spec = with_attention_bias(rotary(config, "listed", "hidden_activation"), config)
    return replace(
        spec.with_attention(lambda *_: {"scale": config.query_pre_attn_scalar**-0.5}),
        norm="rms_plus_one",
        embedding_scale=spec.hidden**0.5,
        attention_softcap=config.attn_logit_softcapping or 0.0,
        logit_softcap=config.final_logit_softcapping or 0.0,
        overflows_float16=True,
        names=NAMES,
    )


def gemma3(config: ConfigReader) -> Spec:
    """Its config has `attn_logit_softcapping`, but transformers does not apply it."""
    return replace(gemma2(config), attention_softcap=0.0, names=replace(NAMES, qk_norms=QK_NORMS))
