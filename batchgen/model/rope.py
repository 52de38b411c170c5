"""Rotary positions: the frequencies of each kind of scaling, as a table of angles."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchgen.core.errors import Refused

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of rotated dimensions
    magnitude: float = 1.0
    # LongRoPE has other frequencies for a sequence that is longer than `short_length`.
    long_frequencies: tuple[float, ...] = ()
    short_length: int = 0

    def angles(self, length: int) -> Tensor:
        """[length, rotated] float32: cosines, then sines. As many rows for long sequences may follow."""
        positions = torch.arange(length, dtype=torch.float32)
        tables = [each for each in (self.frequencies, self.long_frequencies) if each]
        turns = torch.cat([torch.outer(positions, positions.new_tensor(each)) for each in tables])
        return torch.cat([turns.cos(), turns.sin()], dim=1) * self.magnitude


def read_rope(parameters: Parameters, head_dim: int, max_length: int) -> Rope:
    kind = parameters.get("rope_type", "default")
    if kind not in SCALINGS:
        raise Refused(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(SCALINGS)}")
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)
    try:
        return SCALINGS[kind](plain, parameters, max_length)
    except KeyError as missing:
        raise Refused(f"its RoPE scaling {kind!r} lacks {missing}") from None


def yarn_length(parameters: Parameters) -> int:
    """YaRN is often added to a config that still states the length that the model was trained at."""
    if parameters.get("rope_type") != "yarn":
        return 0
    return int((parameters.get("factor") or 1) * parameters["original_max_position_embeddings"])


def _rope(frequencies: Tensor, magnitude: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.tolist()), magnitude)


def _unscaled(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    return _rope(plain)


def _linear(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    return _rope(plain / parameters["factor"])


def _llama3(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    """Slow waves are stretched, fast ones are kept, and those between are blended."""
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > high).float()
    return _rope(torch.lerp(plain / parameters["factor"], plain, kept))


def _yarn(plain: Tensor, parameters: Parameters, max_length: int) -> Rope:
    """The same idea, blended by dimension, and with a gain that makes up for the flatter attention."""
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
    "yarn": _yarn,
}
