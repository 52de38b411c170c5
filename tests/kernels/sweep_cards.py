"""Every case on every card. It takes minutes, so pytest collects this file only when it is named."""

import pytest
from test_compile import CARDS, PACKED, check, compile_cases

MODELS = (
    "llama",
    "gemma",
    "gemma_full",
    "gemma4_full",
    "deepseek",
    "gpt_oss",
    "odd",
    "gpt2",
    "experts",
    "delta_net",
    "mamba2",
    "nemotron",
    "short_conv",
    "others",
)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("card", CARDS)
def test_kernels_compile_and_fit(card, dtype):
    target = CARDS[card]
    # The two 16-bit types share their tiles, so the one that `auto` does not choose there gets fewer cases.
    seldom = dtype == ("float16" if target.product else "bfloat16")
    models = ["llama", "experts", "awq"] if seldom else [*MODELS, *PACKED]
    if dtype == "bfloat16" and target.capability >= 89:
        models.append("fp8")
    found = compile_cases(target, [f"{model}-{dtype}" for model in models])
    for case, kernels in found.items():
        for kernel in kernels:
            print(card, case, *(f"{name}={value}" for name, value in kernel.items()))
    for case, kernels in found.items():
        check(target, case, kernels)
