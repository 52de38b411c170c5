"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from batchgen.model.config import ConfigReader
from batchgen.model.families.common import rotary, with_attention_bias, with_experts
from batchgen.model.spec import MoeSpec, Spec, TensorNames
from batchgen_kernels.interface import ClampedSwiglu


def gpt_oss(config: ConfigReader) -> Spec:
    config.require_if_stated(hidden_act=["silu"])
    spec = replace(
        with_attention_bias(rotary(config, "listed"), config),
        activation=ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit),
        overflows_float16=True,
        names=TensorNames(sinks="self_attn.sinks", router="mlp.router", interleaved_gate=True),
    )
    experts, top_k = config.num_local_experts, config.num_experts_per_tok
    return with_experts(spec, MoeSpec(experts, top_k, config.intermediate_size, renormalize=True, bias=True))
