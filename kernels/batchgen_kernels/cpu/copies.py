from batchgen_kernels.reference.copies import copy_blocks

__all__ = ["copy_blocks"]
