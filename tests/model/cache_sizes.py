import torch

from batchgen.device.precision import Precision
from batchgen.device.state_budget import MIN_SLOTS
from batchgen.model.checkpoint import Checkpoint


def cache_for(tokens, folder, dtype=torch.float32):
    """The `kv_cache` that leaves blocks for about so many tokens of a type, beside any recurrent states."""
    spec, precision = Checkpoint(str(folder)).spec, Precision(dtype)
    blocks, state = tokens * precision.token_bytes(spec), precision.state_bytes(spec)
    return blocks + (max(MIN_SLOTS * state, blocks) if state else 0)
