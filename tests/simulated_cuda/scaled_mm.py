"""`torch._scaled_mm` as CUDA has it. The CPU's own takes layouts and sizes that a card refuses."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def broken_rule(
    card, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
):
    """The first rule that these arguments break, if any."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        return "it takes two matrices that can be multiplied"
    by_tensor = scale_a.numel() == scale_b.numel() == 1
    by_row = scale_a.shape == (len(a), 1) and scale_b.shape == (1, b.shape[1])
    rules = {
        "it needs sm_89 or later": card.capability >= (8, 9),
        "both matrices must be in FP8, and not both in e5m2": {a.dtype, b.dtype} in ({E4M3}, {E4M3, E5M2}),
        "the first matrix must be row-major": a.stride(1) == 1,
        "the second matrix must be column-major": b.stride(0) == 1,
        "the second matrix's sizes must be multiples of 16": b.shape[0] % 16 == b.shape[1] % 16 == 0,
        "the scales must be float32": scale_a.dtype == scale_b.dtype == torch.float32,
        "the scales must be single numbers, or [rows, 1] and [1, columns]": by_tensor or by_row,
        "the scales must be contiguous": scale_a.is_contiguous() and scale_b.is_contiguous(),
        "scales by row need a result in bfloat16": by_tensor or out_dtype == torch.bfloat16,
        "the bias needs one number for each column, in the result's type of 16 bits": bias is None
        or (bias.numel() == b.shape[1] and bias.dtype == out_dtype and bias.itemsize == 2),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    product = a.float() @ b.float() * scale_a * scale_b
    return (product if bias is None else product + bias.float()).to(out_dtype or a.dtype)
