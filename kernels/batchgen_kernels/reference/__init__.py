"""The reference back end implements every operation in plain torch, and runs on any device."""

from batchgen_kernels.reference.activations import activate
from batchgen_kernels.reference.attention import attend, span_shape
from batchgen_kernels.reference.block_copy import copy_blocks
from batchgen_kernels.reference.convolution import convolve
from batchgen_kernels.reference.gates import gate, gated_norm
from batchgen_kernels.reference.linear_attention import linear_attention
from batchgen_kernels.reference.logits_processors import process_logits
from batchgen_kernels.reference.matmul import linear
from batchgen_kernels.reference.moe import experts
from batchgen_kernels.reference.norms import normalize
from batchgen_kernels.reference.packed import packed_experts, packed_linear
from batchgen_kernels.reference.rope import rope_store, rope_store_latent
from batchgen_kernels.reference.routing import route
from batchgen_kernels.reference.sampling import sample
from batchgen_kernels.reference.topk import top_k

__all__ = [
    "activate",
    "attend",
    "convolve",
    "copy_blocks",
    "experts",
    "gate",
    "gated_norm",
    "linear",
    "linear_attention",
    "normalize",
    "packed_experts",
    "packed_linear",
    "process_logits",
    "rope_store",
    "rope_store_latent",
    "route",
    "sample",
    "span_shape",
    "top_k",
]
