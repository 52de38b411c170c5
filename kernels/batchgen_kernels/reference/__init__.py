"""Every operation in plain torch, on any device."""

from batchgen_kernels.reference.activations import activate
from batchgen_kernels.reference.attention import attend, span_shape
from batchgen_kernels.reference.copies import copy_blocks
from batchgen_kernels.reference.edits import edit
from batchgen_kernels.reference.mixture import experts
from batchgen_kernels.reference.norms import normalize
from batchgen_kernels.reference.products import linear
from batchgen_kernels.reference.ranking import top_k
from batchgen_kernels.reference.rope import rope_store
from batchgen_kernels.reference.sampling import draw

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
