"""The GPU back end. Its kernels are written in Triton, and dense matrix products are left to cuBLAS.

Sizes that the model fixes are compile-time constants. No kernel is specialized on a size that varies from
step to step, so nothing compiles in mid-run. Offsets that can exceed 2**31 are computed in 64 bits.
"""

import os

from batchgen_kernels.gpu.activations import activate
from batchgen_kernels.gpu.attention import attend, span_shape
from batchgen_kernels.gpu.block_copy import copy_blocks
from batchgen_kernels.gpu.convolution import convolve
from batchgen_kernels.gpu.gates import gate, gated_norm
from batchgen_kernels.gpu.linear_attention import linear_attention
from batchgen_kernels.gpu.logits_processors import process_logits
from batchgen_kernels.gpu.moe import experts
from batchgen_kernels.gpu.norms import normalize
from batchgen_kernels.gpu.packed import packed_experts, packed_linear
from batchgen_kernels.gpu.rope import rope_store, rope_store_latent
from batchgen_kernels.gpu.routing import route
from batchgen_kernels.gpu.sampling import sample
from batchgen_kernels.gpu.topk import top_k
from batchgen_kernels.reference.matmul import linear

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

# Fused multiply-adds are the default up to Triton 3.9, which warns that they will not stay so.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
