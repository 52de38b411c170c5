"""Rotary position embeddings (RoPE): the frequencies under each kind of scaling, and the table of angles."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.config import DAMAGED, IF_HARMLESS, TRY_TRANSFORMERS

Parameters = Mapping[str, Any]

# The keys that are read, or that cannot change the angles of text. M-RoPE gives an image token three
# positions, but a text token the same one three times, which is ordinary RoPE.
COMMON_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", "llama_4_scaling_beta"),
    *("max_position_embeddings", "original_max_position_embeddings", "finetuned"),
    *("mrope_section", "mrope_interleaved"),
}
SCALING_KEYS = {
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor", "attention_factor"},
    # Some engines apply `attn_factor`. transformers does not, and `Checkpoint.notices` tells the user.
    "yarn": {
        "beta_fast",
        "beta_slow",
        "truncate",
        "mscale",
        "mscale_all_dim",
        "attention_factor",
        "attn_factor",
    },
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of rotated dimensions
    magnitude: float = 1.0  # multiplies the cosines and sines
    # LongRoPE has other frequencies for a sequence that is longer than `short_length`.
    long_frequencies: tuple[float, ...] = ()
    short_length: int = 0
    # Ministral 3 scales its queries up a little more after every `query_scale_length` positions.
    query_scale_beta: float = 0.0
    query_scale_length: int = 0
    # Where a checkpoint's heads have the pairs that are rotated together: as two halves of their first
    # dimensions, which is what the kernels expect; as neighbours; or at the start of each half of the head.
    pairs: Literal["halves", "interleaved", "head_halves"] = "halves"

    def head_order(self, head_dim: int) -> Tensor | None:
        """Return the order of a head's dimensions that suits the kernels, or None if it is the stored one."""
        if self.pairs == "halves":
            return None
        first = torch.arange(len(self.frequencies)) * (2 if self.pairs == "interleaved" else 1)
        rotated = torch.cat([first, first + (1 if self.pairs == "interleaved" else head_dim // 2)])
        every = torch.arange(head_dim)
        return torch.cat([rotated, every[~torch.isin(every, rotated)]])

    def angles(self, length: int) -> Tensor:
        """Return each position's cosines and then its sines, [length, rotated] float32.

        Under LongRoPE, another `length` rows follow for long sequences.
        """
        positions = torch.arange(length, dtype=torch.float32)
        tables = [each for each in (self.frequencies, self.long_frequencies) if each]
        turns = torch.cat([torch.outer(positions, positions.new_tensor(each)) for each in tables])
        return torch.cat([turns.cos(), turns.sin()], dim=1) * self.magnitude

    def query_scales(self, length: int) -> Tensor:
        """Return the factor for the queries at each position, [length] float32."""
        return 1 + self.query_scale_beta * (torch.arange(length) // self.query_scale_length).float().log1p()


def read_rope(parameters: Parameters, head_dim: int, max_length: int) -> Rope:
    """Return the RoPE that a config's `rope_parameters` describe, or refuse them."""
    kind = parameters.get("rope_type", "default")
    if kind not in SCALINGS:
        raise Refused(
            f"RoPE scaling {kind!r} is not supported; these are: {', '.join(SCALINGS)}; {TRY_TRANSFORMERS}"
        )
    for key, value in parameters.items():
        if value is not None and key not in COMMON_KEYS | SCALING_KEYS.get(kind, set()):
            raise Refused(f"its RoPE scaling {kind!r} sets {key}, which is not implemented; {IF_HARMLESS}")
    if not parameters.get("rope_theta"):
        raise Refused(f"its rope_theta is {parameters.get('rope_theta')}; {DAMAGED}")
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    # Proportional RoPE has the frequencies of a whole head, and leaves the slowest pairs unrotated.
    span, rotated = (head_dim, rotated // 2 * 2) if kind == "proportional" else (rotated, rotated)
    plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2, dtype=torch.float32) / span)
    try:
        rope = SCALINGS[kind](plain, parameters, max_length)
        if beta := parameters.get("llama_4_scaling_beta"):
            length = parameters["original_max_position_embeddings"]
            rope = replace(rope, query_scale_beta=beta, query_scale_length=length)
    except KeyError as missing:
        raise Refused(f"its RoPE scaling {kind!r} lacks {missing}; {DAMAGED}") from None
    return rope


def yarn_length(parameters: Parameters) -> int:
    """Return the length that YaRN extends a model to, or 0. Configs often still state the length before."""
    if parameters.get("rope_type") != "yarn":
        return 0
    return int((parameters.get("factor") or 1) * parameters["original_max_position_embeddings"])


def _rope(frequencies: Tensor, magnitude: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.tolist()), magnitude)


def _unscaled(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    return _rope(plain)


def _linear(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    return _rope(plain / parameters["factor"])


def _proportional(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    return replace(_rope(plain / parameters.get("factor", 1.0)), pairs="head_halves")


def _llama3(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    """Divide the low frequencies by the factor, keep the high ones, and blend those in between."""
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > high).float()
    return _rope(torch.lerp(plain / parameters["factor"], plain, kept))


def _yarn(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    """Blend as Llama 3 does, but by dimension, and add a gain that makes up for the flatter attention."""
    original, rotated = parameters["original_max_position_embeddings"], 2 * len(plain)
    factor = parameters.get("factor") or max_length / original

    def dimension_with(turns: float) -> float:
        return rotated * math.log(original / (2 * math.pi * turns)) / (2 * math.log(parameters["rope_theta"]))

    def gain(strength: float) -> float:
        return 0.1 * strength * math.log(factor) + 1 if factor > 1 else 1.0

    low, high = (
        dimension_with(parameters.get("beta_fast") or 32),
        dimension_with(parameters.get("beta_slow") or 1),
    )
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rotated - 1)
    stretched = ((torch.arange(len(plain), dtype=torch.float32) - low) / ((high - low) or 0.001)).clamp(0, 1)

    own, overall = parameters.get("mscale"), parameters.get("mscale_all_dim")
    magnitude = parameters.get("attention_factor") or (
        gain(own) / gain(overall) if own and overall else gain(1)
    )
    return _rope(torch.lerp(plain, plain / factor, stretched), magnitude)


def _longrope(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    original = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor") or max_length / original
    gain = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    short, long = (
        (plain / plain.new_tensor(parameters[name])).tolist() for name in ("short_factor", "long_factor")
    )
    return Rope(tuple(short), parameters.get("attention_factor") or gain, tuple(long), original)


SCALINGS: dict[str, Callable[[Tensor, Parameters, int], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it differs only past the model's length, where batchgen stops
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
