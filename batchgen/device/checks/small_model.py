"""Builds a small copy of a model with random weights, on which `batchgen doctor` checks a replay."""

from dataclasses import fields, replace

from batchgen.device.checks.inputs import CheckInputs
from batchgen.device.checks.random_packed import is_packed, random_packed
from batchgen.device.checks.replay import TOKENS
from batchgen.device.config import DeviceConfig
from batchgen.device.kv_layout import kv_layout
from batchgen.device.loader import ModelLoader
from batchgen.device.precision import Precision
from batchgen.device.runner import ModelRunner
from batchgen.device.state_budget import MIN_SLOTS
from batchgen.model.spec import AttentionSpec, Spec
from batchgen.model.weights import Shape
from batchgen_kernels.interface import Kernels
from batchgen_kernels.packed import Matrix

VOCAB = 128  # the head is outside the graph


class RandomWeights:
    def __init__(self, inputs: CheckInputs) -> None:
        self._inputs = inputs

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, shape: Shape) -> Matrix:
        spec = self._inputs.spec
        sizes = [size or spec.position_offset + spec.max_length for size in shape]
        if spec.packing and is_packed(name, shape, spec):
            outputs, inputs = sizes[::-1] if spec.names.transposed else sizes
            return random_packed(
                spec.packing.formats[0], outputs, inputs, inputs**-0.5, self._inputs.generator
            )
        if len(sizes) == 2:
            return self._inputs.weight(*sizes)
        return self._inputs.randn(*sizes, scale=0.1) + name.endswith("weight")

    def refuse_unused(self, ignored: str) -> None:
        pass


def small_spec(spec: Spec) -> Spec:
    """Return the spec with one layer of each kind, but at least two: a CPU graph omits most of the last."""
    spec = Spec(**{each.name: getattr(spec, each.name) for each in fields(Spec)})  # It is for our decoder.
    # The scale of the scores is not part of a layer's kind, since in GPT-2 every layer may have its own.
    spec = spec.with_attention(lambda _, each: {"scale": each.head_dim**-0.5})
    layers = tuple(dict.fromkeys(spec.layers))
    small = replace(spec, vocab=VOCAB, layers=layers * 2 if len(layers) == 1 else layers)

    def same_source(depth: int, each: AttentionSpec) -> dict[str, int]:
        if each.kv_source is None:
            return {}
        return {"kv_source": small.attention_layers.index(spec.attention_layers[each.kv_source])}

    return small.with_attention(same_source)


def small_runner(
    kernels: Kernels, inputs: CheckInputs, config: DeviceConfig, precision: Precision, tokens: int = TOKENS
) -> ModelRunner:
    """Return a runner for a few tokens. Its block tables are as wide as a job's, for the same kernels."""
    spec = small_spec(inputs.spec)
    layout = kv_layout(spec)
    blocks = max(inputs.table_width, layout.groups)
    kv_cache = blocks * inputs.block_size * layout.token_elements * precision.cache_dtype.itemsize
    kv_cache += MIN_SLOTS * precision.state_bytes(spec)
    # The spec of `inputs` is already one rank's shard.
    options = replace(config.options, kv_cache=kv_cache, swap_space=0, tensor_parallel=1)
    loader = ModelLoader(spec, replace(config, options=options))
    decoder = loader.build_decoder(RandomWeights(inputs), kernels, precision, with_head=False)
    limits = replace(
        loader.scheduler_config(decoder),
        blocks=blocks,
        max_seqs=TOKENS,
        token_budget=tokens,
        saved_states=0,
    )
    return ModelRunner(decoder, limits, config.platform, precision.cache_dtype)
