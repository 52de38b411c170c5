"""Quantized checkpoints.

settings.py reads their configs, and readers.py turns their tensors into a `PackedWeight`. rounding.py makes
one from an ordinary matrix, and packing.py counts how much of a model is packed.
"""

# The advice for a format that cannot be run.
INSTEAD = (
    "use an AWQ, GPTQ, compressed-tensors or FP8 checkpoint of the same model, "
    "or the original one with --quantize int4"
)
