"""Each check of the self-check passes the CPU's kernels, and fails a kernel with a seeded fault."""

import copy
import inspect
import json
import random
import threading
from dataclasses import replace
from functools import cache
from subprocess import CalledProcessError
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import tiny
from batchgen.device.checks.inputs import CheckInputs, Comparison
from batchgen.device.checks.results import CheckResult, ResultStore, run_check
from batchgen.device.checks.self_check import CHECKED_WITH, CHECKS, check_kernel
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import read_spec
from batchgen_kernels import cpu, reference
from batchgen_kernels.interface import Kernels, PagedKV, SpanShape
from batchgen_kernels.reference import fp8
from batchgen_kernels.reference.fake_quant import FakeQuantLinear

CPU = torch.device("cpu")
BFLOAT16 = Precision(torch.bfloat16)
INT4 = Precision(torch.bfloat16, int4=True)
FP8_CACHE = Precision(torch.bfloat16, fp8_cache=True, has_fp8=True)
FP8_PRODUCTS = Precision(torch.bfloat16, fp8.FP8, imitated=True)
# Windows and soft caps of a real size, which short sequences of random numbers would never reach.
CHANGES = {
    "gemma2": {"sliding_window": 4096, "max_position_embeddings": 8192, "attn_logit_softcapping": 50.0}
}


@cache
def spec_of(variant):
    family, settings = tiny.VARIANTS[variant]
    return read_spec(
        transformers.AutoConfig.for_model(family, **copy.deepcopy(settings) | CHANGES.get(variant, {}))
    )


def inputs_for(variant, precision=BFLOAT16, block_size=16, **changes):
    spec = replace(spec_of(variant), **changes)
    return CheckInputs(spec, precision, (tiny.EOS,), block_size, -(-spec.max_length // block_size), CPU, 2)


def kernels_with(**operations):
    """The reference, with spans as small as a GPU's."""
    own = {name: getattr(reference, name) for name in reference.__all__}
    return SimpleNamespace(**own | {"span_shape": lambda group: SpanShape(16, 4, 192)} | operations)


def test_every_operation_has_a_check_that_calls_it():
    operations = {name for name in vars(Kernels) if not name.startswith("_")}
    assert operations == set(reference.__all__)
    for name in operations:

        def broken(*_):
            raise ZeroDivisionError

        inputs = inputs_for("deepseek-v3" if name == "rope_store_latent" else "qwen3-next")
        inputs = replace(inputs, precision=INT4) if name.startswith("packed") else inputs
        result = check_kernel(CHECKED_WITH.get(name, name), kernels_with(**{name: broken}), inputs)
        assert result == CheckResult("failed", "ZeroDivisionError"), name


@pytest.mark.parametrize(
    "variant",
    [
        "gemma2",
        "olmo2",
        "phi3",
        "qwen3-moe",
        "glm4-moe-lite",
        "gemma4-e",
        "opt-350m",
        "qwen3.5-moe",
        "lfm2",
        "nemotron-h-moe",
        "gpt-oss",
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpus_kernels_pass(variant, dtype):
    inputs = inputs_for(variant, Precision(dtype))
    unused = {"quantized_linear", "packed_linear", "packed_experts"} | (
        set() if "moe" in variant else {"route", "experts"}
    )
    if variant == "gpt-oss":  # It has only experts, whose biases need the kernel of packed ones.
        unused ^= {"route", "packed_experts", "activate"}
    recurrent = {"gate", "gated_norm", "convolve", "linear_attention"}
    used = {"qwen3.5-moe": recurrent, "lfm2": {"gate", "convolve"}, "nemotron-h-moe": recurrent - {"gate"}}
    unused |= recurrent - used.get(variant, set())
    outcomes = {name: check_kernel(name, cpu, inputs).outcome for name in CHECKS}
    assert outcomes == {name: "unused" if name in unused else "passed" for name in CHECKS}


@pytest.mark.parametrize(
    "changes", [{"block_size": 1}, {"block_size": 1024}, {"max_length": 2}, {"vocab": 3}]
)
def test_extreme_shapes_can_be_checked(changes):
    inputs = inputs_for("qwen3", **changes)
    assert [each for name in CHECKS if not (each := check_kernel(name, kernels_with(), inputs)).is_good] == []


def given(operation, **changes):
    """The reference, with some arguments changed: each is a function of the argument."""
    function = getattr(reference, operation)

    def faulty(*arguments):
        named = inspect.signature(function).bind(*arguments).arguments
        return function(**named | {name: change(named[name]) for name, change in changes.items()})

    return faulty


def fields(**changes):
    return lambda record: replace(record, **{k: change(getattr(record, k)) for k, change in changes.items()})


def spans(column, change, launch):
    def changed(batch):
        launches = list(batch.launches)
        values = launches[launch].spans.clone()
        values[:, column] = change(values[:, column])
        launches[launch] = replace(launches[launch], spans=values)
        return replace(batch, launches=tuple(launches))

    return changed


def last_column_lost(operation):
    def faulty(*arguments):
        result = getattr(reference, operation)(*arguments)
        result[:, -1] = 0
        return result

    return faulty


def then(operation, spoil):
    """The reference, after which `spoil` gets the same arguments."""
    return lambda *arguments: (getattr(reference, operation)(*arguments), spoil(*arguments))[0]


def reads_unwritten_slots(queries, cache, *others):
    return reference.attend(queries, cache, *others) + 0 * cache.values[1:].float().sum()


def only_within_the_pool(source, target, *copies):
    if source is target:
        reference.copy_blocks(source, target, *copies)


def experts_without_shares(*weights):
    return lambda x, chosen, shares: reference.experts(*weights)(x, chosen, shares * 0 + shares.mean())


def experts_of_one_tile(*weights):
    return lambda x, *routing: (
        reference.experts(*weights)(x, *routing) * (torch.arange(len(x)) < 128)[:, None]
    )


def forgets_the_residual(weight, bias):
    product = reference.linear(weight, bias)
    return type("Faulty", (), {"__call__": lambda _, x: product(x), "add_to": lambda _, __, x: product(x)})()


zero, one = torch.zeros_like, torch.ones_like
# name -> the model, the operation, and a faulty kernel for it
FAULTS = {
    "no bias": ("opt", "linear", given("linear", bias=lambda bias: None)),
    "no residual": ("llama", "linear", forgets_the_residual),
    "no mean": ("opt", "normalize", given("normalize", norm=fields(centered=lambda _: False))),
    "no epsilon": ("llama", "normalize", given("normalize", norm=fields(eps=lambda _: 0))),
    "3% too large": ("llama", "normalize", given("normalize", norm=fields(weight=lambda x: x * 1.03))),
    "no stride": (
        "olmo2",
        "normalize",
        given("normalize", x=lambda x: x.as_strided(x.shape, (x.shape[1], 1))),
    ),
    "the wrong curve": ("gemma2", "activate", given("activate", activation=lambda _: "silu")),
    "a short mask": ("llama", "activate", last_column_lost("activate")),
    **{
        f"routing without {name}": ("glm4-moe", "route", given("route", routing=fields(**{name: neutral})))
        for name, neutral in {
            **dict.fromkeys(["renormalize", "sigmoid"], lambda _: False),
            "scales": one,
            "bias": zero,
            "groups": lambda _: 1,
        }.items()
    },
    "equal shares": ("mixtral", "experts", experts_without_shares),
    "one tile of tokens": ("mixtral", "experts", experts_of_one_tile),
    "the wrong expert": ("qwen3-moe", "experts", given("experts", down=lambda down: down.roll(1, 0))),
    "no head norms": ("qwen3", "rope_store", given("rope_store", head_norms=lambda _: None)),
    "no value norm": (
        "gemma4-e",
        "rope_store",
        given("rope_store", head_norms=lambda x: x._replace(values=None)),
    ),
    "no sinks": ("gpt-oss", "attend", given("attend", sinks=lambda _: None)),
    "sinks counted twice": ("gpt-oss", "attend", given("attend", sinks=lambda x: x + np.log(2))),
    "another head's sink": ("gpt-oss", "attend", given("attend", sinks=lambda x: x.roll(1))),
    "no clamp": (
        "gpt-oss",
        "packed_experts",
        given("packed_experts", activation=fields(limit=lambda x: 9 * x)),
    ),
    "no down bias": (
        "gpt-oss",
        "packed_experts",
        given("packed_experts", experts=lambda x: [each._replace(down_bias=None) for each in x]),
    ),
    "no latent norm": (
        "deepseek-v3",
        "rope_store_latent",
        given("rope_store_latent", norm=fields(weight=one)),
    ),
    "an unrotated latent": (
        "deepseek-v3",
        "rope_store_latent",
        given("rope_store_latent", batch=fields(positions=zero)),
    ),
    "values from the wrong end": (
        "deepseek-v3",
        "attend",
        given("attend", cache=lambda kv: PagedKV(kv.keys, kv.keys[..., -kv.values.shape[3] :])),
    ),
    "one position": ("phi3", "rope_store", given("rope_store", batch=fields(positions=zero))),
    "no offset": ("opt", "rope_store", given("rope_store", batch=fields(slots=lambda x: x // 16 * 16))),
    "a stray write": (
        "llama",
        "rope_store",
        then("rope_store", lambda _, cache, *__: cache.values[2].zero_()),
    ),
    "no window": ("gemma2", "attend", given("attend", window=lambda _: 0)),
    "a window too wide by one": ("gemma2", "attend", given("attend", window=lambda x: x and x + 1)),
    "no soft cap": ("gemma2", "attend", given("attend", softcap=lambda _: 0)),
    "a scale 10% off": ("llama", "attend", given("attend", scale=lambda x: x * 1.1)),
    "a look ahead": ("llama", "attend", given("attend", batch=fields(last_keys=lambda x: x + 1))),
    "the wrong KV head": (
        "llama",
        "attend",
        given("attend", cache=lambda kv: PagedKV(*(x.flip(1) for x in kv))),
    ),
    "common keys lost": ("llama", "attend", given("attend", batch=spans(5, lambda x: x * 0 - 1, 1))),
    "pieces not merged": ("llama", "attend", given("attend", batch=spans(7, zero, 2))),
    "a last key lost": ("llama", "attend", given("attend", batch=spans(4, lambda x: x - 1, 0))),
    "unwritten slots read": ("llama", "attend", reads_unwritten_slots),
    "a cursor left": ("llama", "attend", then("attend", lambda _, __, b, *___: b.launches[2].cursor.add_(1))),
    "no sigmoid": ("qwen3-next", "gate", given("gate", sigmoid=lambda _: False)),
    "a gate without its stride": (
        "lfm2",
        "gate",
        given("gate", gate=lambda x: x.as_strided(x.shape, (x.shape[1], 1))),
    ),
    "the gate first": ("qwen3-next", "gated_norm", given("gated_norm", norm_first=lambda _: False)),
    "one group": ("nemotron-h", "gated_norm", given("gated_norm", group=lambda x: 2 * x)),
    "taps reversed": ("lfm2", "convolve", given("convolve", convolution=fields(weight=lambda x: x.flip(0)))),
    "no step bias": (
        "nemotron-h",
        "linear_attention",
        given("linear_attention", recurrence=fields(step_bias=zero)),
    ),
    "no skip": ("nemotron-h", "linear_attention", given("linear_attention", recurrence=fields(skip=zero))),
    **{
        f"{fault} in {operation}": ("qwen3-next", operation, given(operation, **change))
        for operation in ("convolve", "linear_attention")
        for fault, change in {
            "states not written": {"states": torch.clone},
            "a run too few": {"batch": fields(count=lambda x: x - 1)},
            "a run too many": {"batch": fields(count=lambda x: x + 1)},
            "a chain cut": {"batch": fields(runs=lambda x: x.clamp(min=-1))},
        }.items()
    },
    "a slot too few": ("llama", "copy_blocks", given("copy_blocks", filled=lambda x: x - 1)),
    "no swapping": ("llama", "copy_blocks", only_within_the_pool),
    **{
        f"no {name}": (
            "llama",
            "process_logits",
            given("process_logits", processors=fields(**{name: neutral})),
        )
        for name, neutral in {
            **dict.fromkeys(["log_softmax", "rules", "table", "prompt_length", "no_eos"], zero),
            **dict.fromkeys(["presence_penalty", "frequency_penalty"], zero),
            **dict.fromkeys(["mask", "forced"], lambda x: -one(x)),
            "repetition_penalty": one,
        }.items()
    },
    **{
        f"no {name}": (
            "llama",
            "process_logits",
            given("process_logits", tables=fields(rules=fields(**{name: zero}))),
        )
        for name in ("biases", "stop_tokens", "word_tokens")
    },
    "ranks unedited": ("llama", "top_k", given("top_k", logits=fields(processed=lambda _: None))),
    "tokens off by one": ("llama", "top_k", then("top_k", lambda _, out: out.tokens.sub_(1))),
    "a tie taken twice": (
        "llama",
        "top_k",
        then("top_k", lambda _, out: out.tokens[0, 1].fill_(out.tokens[0, 0])),
    ),
    "ranks' logprobs": ("llama", "top_k", then("top_k", lambda _, out: out.logprobs.add_(0.01))),
    **{
        f"no {name}": ("llama", "sample", given("sample", params=fields(**{name: neutral})))
        for name, neutral in {
            "noise": zero,
            "temperature": lambda x: x.where(x == 0, 1),
            "top_k": zero,
            "top_p": one,
            "min_p": zero,
            "target": lambda x: -one(x),
        }.items()
    },
    "never stuck": ("llama", "sample", then("sample", lambda *given: given[-1].stuck.zero_())),
    "draws' logprobs": ("llama", "sample", then("sample", lambda *given: given[-1].logprobs.add_(0.01))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_fails_its_check_at_the_tolerances_of_bfloat16(fault):
    variant, operation, kernel = FAULTS[fault]
    check = CHECKED_WITH.get(operation, operation)
    assert check_kernel(check, kernels_with(), inputs_for(variant)).outcome == "passed"
    result = check_kernel(check, kernels_with(**{operation: kernel}), inputs_for(variant))
    assert result.outcome == "failed" and "differs from the reference" in result.detail


@pytest.mark.parametrize(
    ("precision", "check", "operation", "kernel"),
    [
        (FP8_CACHE, "rope_store", "rope_store", given("rope_store", head_norms=lambda _: None)),
        (FP8_CACHE, "attend", "attend", given("attend", scale=lambda x: x * 1.1)),
        (
            FP8_PRODUCTS,
            "quantized_linear",
            "linear",
            given("linear", weight=lambda x: x / x.amax(1, True) / 3),
        ),
    ],
)
def test_fp8_passes_with_its_rounding_and_fails_with_a_fault(precision, check, operation, kernel):
    inputs = inputs_for("qwen3", precision)
    assert check_kernel(check, kernels_with(), inputs).outcome == "passed"
    assert check_kernel(check, kernels_with(**{operation: kernel}), inputs).outcome == "failed"


def wrong_for_many_tokens(weight, bias):
    product = reference.packed_linear(weight, bias)
    return FakeQuantLinear(product, lambda x: x * (1.2 if len(x) > 512 else 1))


@pytest.mark.parametrize(
    ("operation", "kernel"),
    [
        ("packed_linear", given("packed_linear", weight=fields(zeros=lambda _: None))),
        ("packed_linear", given("packed_linear", weight=fields(codes=lambda x: x << 4 | x >> 4))),
        ("packed_linear", given("packed_linear", weight=fields(scales=lambda x: x.flip(1)))),
        ("packed_linear", wrong_for_many_tokens),
        ("packed_experts", given("packed_experts", experts=lambda each: each[1:] + each[:1])),
    ],
)
def test_packed_products_pass_and_fail_with_a_fault(operation, kernel):
    inputs = inputs_for("qwen3-moe", INT4)
    assert check_kernel(operation, cpu, inputs).outcome == "passed"
    result = check_kernel(operation, kernels_with(**{operation: kernel}), inputs)
    assert result.outcome == "failed" and "differs from the reference" in result.detail


@pytest.mark.parametrize(("changed", "outcome"), [([5], "passed"), ([5, 9], "failed"), ([0], "failed")])
def test_one_sampled_token_may_be_a_near_tie(changed, outcome):
    def spoil(logits, filters, best, out):
        out.tokens[changed] = 300
        out.logprobs[changed] = logits.raw[logits.rows[changed]].float().log_softmax(1)[:, 300]

    assert (
        check_kernel("sample", kernels_with(sample=then("sample", spoil)), inputs_for("llama")).outcome
        == outcome
    )


def test_the_checks_leave_the_users_random_state_alone():
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    assert all(check_kernel(name, kernels_with(), inputs_for("qwen3-moe")).is_good for name in CHECKS)
    assert state() == before


@pytest.mark.parametrize(
    ("actual", "expected"), [(torch.nan, 1), (1, torch.nan), (torch.inf, -torch.inf), (1, 0)]
)
def test_a_mismatch_of_kind_is_never_within_tolerance(actual, expected):
    assert Comparison("", torch.tensor([actual]), torch.tensor([expected])).error() == float("inf")


def caused_by(cause):
    error = RuntimeError("it could not be compiled")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (torch.OutOfMemoryError("no room"), "unchecked"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "unchecked"),
        (caused_by(OSError(28, "full")), "unchecked"),
        (caused_by(CalledProcessError(-9, "ptxas")), "unchecked"),
        (caused_by(CalledProcessError(255, "ptxas")), "failed"),
        (RuntimeError("out of resource: shared memory\nadvice"), "failed"),
    ],
)
def test_only_a_lasting_trouble_is_stored(error, outcome, tmp_path):
    def check():
        raise error

    result, store = run_check(check, CPU), ResultStore(tmp_path)
    store.write("attend", result)
    assert result.outcome == outcome and "\n" not in result.detail
    assert store.read("attend") == (result if outcome == "failed" else None)


@pytest.mark.parametrize(
    "contents", [b"", b"\xff\xfe{", b"[1]", b"null", b'{"outcome": "fine"}', b'{"outcome": "passed", "x": 1}']
)
def test_a_corrupt_result_is_no_result(contents, tmp_path):
    (tmp_path / "sample.json").write_bytes(contents)
    store = ResultStore(tmp_path)
    assert store.read("sample") is None
    assert store.write("sample", CheckResult("passed")) and store.read("sample") == CheckResult("passed")


def test_workers_may_store_results_at_once(tmp_path):
    folder, result, seen = tmp_path / "new", CheckResult("failed", "x" * 20_000), []

    def work():
        for _ in range(20):
            seen.append((ResultStore(folder).write("sample", result), ResultStore(folder).read("sample")))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [(True, result)] * 80
    assert [json.loads(each.read_text()) for each in folder.iterdir()] == [vars(result)]
