"""Loads a model whose layers are transformers'. Everything after that is as for our own decoder."""

from collections.abc import Iterable
from typing import cast

import torch

from batchgen.core.errors import Refused
from batchgen.device.config import DeviceConfig
from batchgen.device.loader import ModelLoader
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.decoder import Decoder
from batchgen.model.transformers_impl.check import check_paged
from batchgen.model.transformers_impl.decoder import as_decoder, move_to_kernels
from batchgen.model.transformers_impl.loading import load_model
from batchgen.model.transformers_impl.spec import TransformersSpec, Unsupported
from batchgen.model.weights import StoredWeights, Weights
from batchgen_kernels.interface import Kernels


class TransformersLoader(ModelLoader):
    def __init__(self, checkpoint: Checkpoint, config: DeviceConfig, eos: Iterable[int] = ()) -> None:
        super().__init__(checkpoint.spec, config, eos)
        self._checkpoint = checkpoint

    def build_decoder(
        self, weights: Weights, kernels: Kernels, precision: Precision, with_head: bool = True
    ) -> Decoder:
        """Return the model on the device, once it has given its own logits over a paged KV cache."""
        checkpoint, spec = self._checkpoint, cast(TransformersSpec, self.spec)
        kernels, device = precision.adapt(kernels), self.config.platform.device
        with self._refusing_out_of_memory(), torch.inference_mode(False), torch.no_grad():
            try:
                model = load_model(
                    checkpoint.config, cast(StoredWeights, weights).take_all(), precision.dtype
                )
                check_paged(model, spec, device)
            except Unsupported as reason:
                name = checkpoint.files.name
                raise Refused(f"{name} cannot be run: {reason}; {checkpoint.alternative}") from None
            move_to_kernels(model, spec, kernels, precision.layer_linear(kernels), device)
            return as_decoder(model, spec, kernels, precision.dtype)
