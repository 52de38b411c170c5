"""`batchgen doctor`: what this machine would run, with each kernel checked on it."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from platform import platform as system_name
from platform import python_version
from typing import Any

import psutil
import torch

from batchgen import __version__
from batchgen.core.errors import BatchgenError, Refused
from batchgen.core.option_parsing import parse
from batchgen.core.options import EngineOptions
from batchgen.core.resources import usable_cores
from batchgen.device.checks.inputs import CheckInputs
from batchgen.device.checks.invariance import INVARIANCE, INVARIANCE_TOKENS, check_invariance
from batchgen.device.checks.replay import TOKENS, replay
from batchgen.device.checks.results import CheckResult, run_check
from batchgen.device.checks.self_check import (
    CHECKS,
    GRAPHS,
    SelfCheck,
    check_kernel,
    driver_version,
    store_for,
)
from batchgen.device.checks.small_model import small_runner, small_spec
from batchgen.device.config import DeviceConfig, find_platform
from batchgen.device.cuda import CudaPlatform
from batchgen.device.cuda_graphs import CudaGraphs, bucket_sizes
from batchgen.device.loader import ModelLoader, format_size
from batchgen.device.platform import Platform
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.recurrent_spec import LinearAttentionSpec
from batchgen.model.rope import read_rope
from batchgen.model.spec import AttentionSpec, LatentAttentionSpec, LayerSpec, MoeSpec, Spec, TensorNames
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import Kernels

LIBRARIES = ("torch", "triton", "transformers", "numpy", "numba", "llguidance")
BUILT_IN = "built-in shapes; --model checks a model's own"
LABELS = {
    "passed": "ok",
    "unused": "unused",
    "failed": "FAILED",
    "faulted": "CRASHED",
    "unchecked": "NOT CHECKED",
}

Say = Callable[[str], None]


def examine(given: Mapping[str, Any], say: Say) -> None:
    """Say the report line by line, so that a crash leaves what came before. Raise unless all checks pass."""
    options = EngineOptions(**parse(given, EngineOptions)[0])
    _section(say, "Versions", _versions())
    try:
        platform = find_platform(options.device)
    except Refused as refusal:
        if options.device.startswith("cuda") and not torch.cuda.is_available():
            raise Refused(f"--device {options.device} is not there: {why_no_gpu()}") from None
        raise refusal
    _section(say, "Device", _device(platform))

    name, whole, stored, eos = BUILT_IN, _built_in(options), torch.bfloat16, {0}
    if "model" in given or os.environ.get("BATCHGEN_MODEL"):
        checkpoint = Checkpoint(options.model, options.revision, options.max_length, options.model_impl)
        name, whole, stored, eos = options.model, checkpoint.spec, checkpoint.dtype, checkpoint.eos
    config = DeviceConfig.choose(whole, stored, platform, options)
    loader, kernels = ModelLoader(whole, config, eos), config.kernels()
    _section(say, "Model", _model(name, loader.spec, config))
    if (needed := _check_bytes(loader.spec, config.precision)) > (free := platform.free_bytes()):
        raise Refused(
            f"the checks need {format_size(needed)}, but {platform.device} has {format_size(free)} free"
        )

    on_gpu = isinstance(platform, CudaPlatform)
    results = (_check_gpu if on_gpu else _check_cpu)(kernels, loader.check_inputs(), config, say)
    if bad := [name for name, result in results.items() if not result.is_good]:
        outlook = "jobs take the slower routes above" if on_gpu else "jobs on this CPU may give wrong tokens"
        raise BatchgenError(f"not all checks passed ({', '.join(bad)}), so {outlook}")
    say("All checks passed.")


def _check_gpu(
    kernels: Kernels, inputs: CheckInputs, config: DeviceConfig, say: Say
) -> dict[str, CheckResult]:
    platform = config.platform
    check = SelfCheck(kernels, inputs, store_for(inputs), recheck=True)
    try:
        check.check_kernels()
        runner = small_runner(check.kernels, inputs, config, check.precision)
        check.install_graphs(runner, lambda: CudaGraphs.capture(runner.run_model, [TOKENS]))
        if config.precision.deterministic:
            check.results[INVARIANCE] = _invariance(check.kernels, inputs, config, check.precision)
    finally:
        _section(say, "Checks", _checks(config, check.results))
    kept = f"cannot be written to {check.store.folder}" if check.store_failed else str(check.store.folder)
    steps = f"CUDA graphs, for {len(bucket_sizes(platform.token_budget))} sizes" if runner.graphs else "eager"
    replaced = f", but the reference for {', '.join(check.replaced)}" if check.replaced else ""
    routes = _routes(f"Triton{replaced}", steps, check.kernels, inputs, check.precision, platform)
    _section(say, "Routes", iter([*routes, ("results", kept)]))
    return check.results


def _check_cpu(
    kernels: Kernels, inputs: CheckInputs, config: DeviceConfig, say: Say
) -> dict[str, CheckResult]:
    from batchgen_kernels.cpu import processor

    platform = config.platform
    results, steps = {name: check_kernel(name, kernels, inputs) for name in CHECKS}, "unknown"
    if all(result.is_good for result in results.values()):  # no reference stands in on a CPU
        runner = small_runner(kernels, inputs, config, inputs.precision)
        platform.prepare(runner)
        with torch.inference_mode():
            results[GRAPHS] = run_check(partial(replay, runner), platform.device)
        steps = (
            "CPU graphs"
            if runner.cpu_graphs and runner.cpu_graphs.capturable
            else "eager: this model has no CPU graphs"
        )
        if steps != "CPU graphs" and results[GRAPHS].is_good:
            results[GRAPHS] = CheckResult("unused")
        if config.precision.deterministic:
            results[INVARIANCE] = _invariance(kernels, inputs, config, inputs.precision)
    _section(say, "Checks", _checks(config, results))
    compiled = f"Numba, for {processor.NAME} with {processor.LANES} floats to a vector"
    _section(say, "Routes", _routes(compiled, steps, kernels, inputs, inputs.precision, platform))
    return results


def _invariance(
    kernels: Kernels, inputs: CheckInputs, config: DeviceConfig, precision: Precision
) -> CheckResult:
    return check_invariance(small_runner(kernels, inputs, config, precision, INVARIANCE_TOKENS))


def _section(say: Say, title: str, facts: Iterator[tuple[str, str]]) -> None:
    say(title)
    for name, value in facts:
        say(f"  {name:<18}{value}".rstrip())
    say("")


def _versions() -> Iterator[tuple[str, str]]:
    yield "batchgen", __version__
    yield "python", f"{python_version()} on {system_name()}"
    for library in LIBRARIES:
        try:
            yield library, torch.__version__ if library == "torch" else metadata.version(library)
        except metadata.PackageNotFoundError:
            yield library, "not installed"
    yield "CUDA", torch.version.cuda or "none in this build of torch"
    yield "NVIDIA driver", driver_version() or "not found"


def why_no_gpu() -> str:
    """Why torch sees no GPU, by the first of the usual causes that applies."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # it says whether the driver is missing or too old
        return f"CUDA cannot start ({' '.join(str(error).split()).split('. ')[0]:.200})"
    return "the NVIDIA driver reports no GPU"


def _device(platform: Platform) -> Iterator[tuple[str, str]]:
    if isinstance(platform, CudaPlatform):
        card = torch.cuda.get_device_properties(platform.device)
        major, minor = torch.cuda.get_device_capability(platform.device)
        yield str(platform.device), f"{card.name}, sm_{major}{minor}, {card.multi_processor_count} SMs"
        total = card.total_memory
    else:
        yield "cpu", f"{system_name()}, {torch.backends.cpu.get_cpu_capability()}"
        total = psutil.virtual_memory().total
    yield "memory", f"{format_size(platform.free_bytes())} free of {format_size(total)}"
    yield "usable cores", str(usable_cores())
    yield "GPUs", str(torch.cuda.device_count()) if torch.cuda.is_available() else f"none: {why_no_gpu()}"


def _built_in(options: EngineOptions) -> Spec:
    """A small model with something for every kernel. It lacks what the options would refuse."""
    length = options.max_length or 2048
    rope = read_rope({"rope_theta": 10_000.0}, 64, length)
    mixture = MoeSpec(experts=8, top_k=2, intermediate=128, renormalize=True)
    has_experts = options.quantize in (None, "int4")
    attention = AttentionSpec(heads=8, kv_heads=2, head_dim=64, scale=0.125, rope=rope)
    layers = [
        LayerSpec(attention, 512),
        LayerSpec(replace(attention, window=128), 512, mixture if has_experts else None),
    ]
    if options.tensor_parallel == 1 and not options.speculate:
        delta_net = LinearAttentionSpec("delta", heads=4, key_heads=2, key_dim=64, value_dim=64, taps=4)
        layers += LayerSpec(delta_net, 512), LayerSpec(replace(attention, gated=True), 512)
    latent = LatentAttentionSpec(8, 1, 192, 0.125, rope, rank=128, query_rank=0, plain_dim=32, value_dim=32)
    layers.append(LayerSpec(latent, 512))
    names = TensorNames(qk_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return Spec(
        vocab=6000, hidden=256, max_length=length, layers=tuple(layers), tied=True, eps=1e-6, names=names
    )


def _model(name: str, spec: Spec, config: DeviceConfig) -> Iterator[tuple[str, str]]:
    platform, precision, options = config.platform, config.precision, config.options
    yield "name", name
    if isinstance(spec, TransformersSpec):
        yield "layers", "transformers', which a job checks at loading; only the kernels are checked here"
    if options.tensor_parallel > 1:
        yield "share", f"one rank's of {options.tensor_parallel}; the sums between ranks are not checked"
    yield "shape", f"{len(spec.layers)} layers of {spec.hidden}, vocabulary {spec.vocab}"
    shapes = [
        f"{each.heads} heads over a latent of {each.rank} and a rotary key of {each.rotary_dim}"
        if isinstance(each, LatentAttentionSpec)
        else f"{each.heads} heads and {each.kv_heads} KV heads of {each.head_dim}"
        for each in spec.attentions
    ]
    yield "attention", "; ".join(dict.fromkeys(shapes))
    weights = precision.weight_bytes(spec)
    yield (
        "weights",
        format_size(weights) + (", which does not fit" if weights > platform.free_bytes() else ""),
    )
    yield "KV cache", f"{precision.token_bytes(spec):,} bytes a token, in blocks of {options.block_size}"
    if spec.recurrent_layers:
        yield (
            "recurrent state",
            f"{precision.state_bytes(spec):,} bytes a sequence, in {len(spec.recurrent_layers)} layers",
        )


def _check_bytes(spec: Spec, precision: Precision) -> int:
    """About what the checks take at once: the head or the small model, and a packed copy of it."""
    return 2 * max(
        precision.weight_bytes(small_spec(spec)), spec.vocab * spec.hidden * precision.dtype.itemsize
    )


def _checks(config: DeviceConfig, results: dict[str, CheckResult]) -> Iterator[tuple[str, str]]:
    for name in [*CHECKS, GRAPHS, *[INVARIANCE] * config.precision.deterministic]:
        result = results.get(name)
        yield name, f"{LABELS[result.outcome]:<12}{result.detail}" if result else "not run"


def _routes(
    compiled: str, steps: str, kernels: Kernels, inputs: CheckInputs, precision: Precision, platform: Platform
) -> Iterator[tuple[str, str]]:
    def name(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    if isinstance(inputs.spec, TransformersSpec) and not (
        inputs.spec.capturable and inputs.device.type == "cuda"
    ):
        steps = "eager: transformers' layers cannot be captured here"
    yield "type", precision.name + (f" ({precision.notice})" if precision.notice else "")
    is_imitated = precision.fp8_cache and not precision.has_fp8
    yield "KV cache type", name(precision.cache_dtype) + (", imitating FP8's rounding" if is_imitated else "")
    yield "kernels", compiled
    with torch.inference_mode():
        route = type(precision.layer_linear(kernels)(inputs.weight(128, 128), None)).__name__
    imitated = ", imitated" if precision.imitated else ""
    yield "products", f"{name(precision.quant_dtype or precision.product_dtype)}{imitated}, by {route}"
    if packing := precision.packing(inputs.spec):
        yield "packed weights", "; ".join(map(str, packing.formats))
    yield "steps", f"{steps}; at most {platform.token_budget} tokens and {platform.max_seqs} sequences"
    yield (
        "optimizations",
        ", ".join(each for each, is_on in asdict(platform.optimizations).items() if is_on) or "none",
    )
