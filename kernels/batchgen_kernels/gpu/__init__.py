"""Every operation in Triton. Matrix products are left to cuBLAS.

Shapes that a model fixes are compile-time constants, and none that varies from step to step is an
argument, so nothing compiles in mid-run. Offsets that can pass 2**31 are made in 64 bits.
"""

import os

from batchgen_kernels.gpu.activations import activate
from batchgen_kernels.gpu.attention import attend, span_shape
from batchgen_kernels.gpu.copies import copy_blocks
from batchgen_kernels.gpu.edits import edit
from batchgen_kernels.gpu.mixture import experts
from batchgen_kernels.gpu.norms import normalize
from batchgen_kernels.gpu.ranking import top_k
from batchgen_kernels.gpu.rope import rope_store
from batchgen_kernels.gpu.sampling import draw
from batchgen_kernels.reference.products import linear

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

# Fused multiply-adds are the default up to Triton 3.9, which warns that they will not stay so.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
