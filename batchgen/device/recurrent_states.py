"""The tensors that hold recurrent states on the device, and their swap space in host memory."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from batchgen.core.step import Move, SchedulerConfig
from batchgen.device.kv_cache import host_stores, move_blocks
from batchgen.device.transfer import upload_into
from batchgen.model.decoder import Decoder, RecurrentContext
from batchgen_kernels.interface import RUN_FIELDS, StateRuns


class RecurrentStates:
    """A slot holds one sequence's state in every recurrent layer. All those layers have the same shape."""

    def __init__(self, decoder: Decoder, config: SchedulerConfig, device: torch.device) -> None:
        layers, slots = decoder.spec.recurrent_layers, config.max_seqs + config.saved_states
        # A run writes a slot before any reads it, so none is cleared. On a CPU, unused pages cost nothing.
        self.history, self.matrices = (
            torch.empty(len(layers), slots, *shape, dtype=dtype, device=device)
            for shape, dtype in [
                (layers[0].history_shape, decoder.dtype),
                (layers[0].matrix_shape, torch.float32),
            ]
        )
        # The first row holds the number of runs, so that one copy uploads everything.
        self._runs = torch.zeros(1 + config.max_state_runs, len(RUN_FIELDS), dtype=torch.int32, device=device)
        batch = StateRuns(self._runs[1:], self._runs[0, :1])
        self.layers = [RecurrentContext(batch, *own) for own in zip(self.history, self.matrices, strict=True)]
        # To `copy_blocks`, a slot is a block that holds one token.
        self._stores = [
            store.view(len(layers), slots, 1, 1, -1)
            for store in (self.history, self.matrices)
            if store.numel()
        ]
        self._kernels, self._swap_slots = decoder.kernels, config.swap_states

    def upload_runs(self, runs: np.ndarray) -> None:
        upload_into(self._runs, np.concatenate([np.full((1, len(RUN_FIELDS)), len(runs)), runs]))

    def move(self, move: Move) -> None:
        others = self._stores if move.kind == "copy" else self._host
        move_blocks(self._kernels, move, np.ones(len(move.pairs)), self._stores, others)

    @cached_property
    def _host(self) -> list[Tensor]:
        """The swap space. It is allocated when first used, since pinning is slow and few jobs swap."""
        return host_stores(self._stores, self._swap_slots)
