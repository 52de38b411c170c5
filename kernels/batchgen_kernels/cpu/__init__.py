"""The operations for a CPU: vector code in Python, which Numba compiles for the processor at hand."""

from batchgen_kernels.cpu.activations import activate
from batchgen_kernels.cpu.attention import attend, span_shape
from batchgen_kernels.cpu.copies import copy_blocks
from batchgen_kernels.cpu.edits import edit
from batchgen_kernels.cpu.mixture import experts
from batchgen_kernels.cpu.norms import normalize
from batchgen_kernels.cpu.products import linear
from batchgen_kernels.cpu.ranking import top_k
from batchgen_kernels.cpu.rope import rope_store
from batchgen_kernels.cpu.sampling import draw

__all__ = [
    "activate",
    "attend",
    "copy_blocks",
    "draw",
    "edit",
    "experts",
    "linear",
    "normalize",
    "rope_store",
    "span_shape",
    "top_k",
]
