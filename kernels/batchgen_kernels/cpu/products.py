from batchgen_kernels.reference.products import linear

__all__ = ["linear"]
