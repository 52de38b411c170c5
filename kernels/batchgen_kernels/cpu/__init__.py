"""The CPU back end. Its kernels are vector code in Python, which Numba compiles for the host's processor.

A kernel is a function of a task's number, much as a Triton kernel is a function of its program id. Start with
norms.py. docs/cpu.md lists what the other files hold.
"""

from batchgen_kernels.cpu.activations import activate
from batchgen_kernels.cpu.attention import attend, span_shape
from batchgen_kernels.cpu.block_copy import copy_blocks
from batchgen_kernels.cpu.convolution import convolve
from batchgen_kernels.cpu.gates import gate, gated_norm
from batchgen_kernels.cpu.linear_attention import linear_attention
from batchgen_kernels.cpu.logits_processors import process_logits
from batchgen_kernels.cpu.matmul import linear, packed_linear
from batchgen_kernels.cpu.moe import experts, packed_experts
from batchgen_kernels.cpu.norms import normalize
from batchgen_kernels.cpu.rope import rope_store, rope_store_latent
from batchgen_kernels.cpu.routing import route
from batchgen_kernels.cpu.sampling import sample
from batchgen_kernels.cpu.topk import top_k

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
