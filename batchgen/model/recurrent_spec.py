"""Describes what a hybrid model has in place of attention in most of its layers.

These layers store nothing in the KV cache. A recurrent one keeps a state of fixed size for each sequence.
"""

import math
from dataclasses import dataclass
from typing import Literal


class StateShapes:
    """The parts of one sequence's state in one layer."""

    kv_elements = 0

    @property
    def history_shape(self) -> tuple[int, int]:
        """The latest inputs of the convolution, [taps - 1, channels], which have the model's dtype."""
        raise NotImplementedError

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """The state of linear attention, [heads, key_dim, value_dim], which is in float32."""
        return 0, 0, 0

    def state_bytes(self, itemsize: int) -> int:
        return math.prod(self.history_shape) * itemsize + math.prod(self.matrix_shape) * 4


@dataclass(frozen=True)
class ShortConvSpec(StateShapes):
    """A short causal convolution between two gates, as in LFM2."""

    channels: int
    taps: int
    bias: bool

    @property
    def history_shape(self) -> tuple[int, int]:
        return self.taps - 1, self.channels

    @property
    def projected_width(self) -> int:
        """The number of outputs of the input projection: two gates, and the values."""
        return 3 * self.channels

    @property
    def output_width(self) -> int:
        return self.channels

    @property
    def activation_elements(self) -> int:
        return 6 * self.channels

    def parameters(self, hidden: int) -> int:
        return hidden * (self.projected_width + self.output_width)


@dataclass(frozen=True)
class LinearAttentionSpec(StateShapes):
    """A gated delta net or a Mamba-2 layer. They differ in the rule by which a token enters the state."""

    rule: Literal["delta", "mamba2"]
    heads: int
    key_heads: int  # Mamba-2 calls them groups
    key_dim: int  # Mamba-2 calls it the state size
    value_dim: int
    taps: int  # of the convolution that the queries, keys and values first go through
    conv_bias: bool = False
    bias: bool = False  # of the input and output projections
    stored_by_head: bool = False  # Qwen3-Next stores the rows of its input projection by key head

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.output_width

    @property
    def channels(self) -> int:
        return sum(self.qkv_widths)

    @property
    def history_shape(self) -> tuple[int, int]:
        return self.taps - 1, self.channels

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_dim, self.value_dim

    @property
    def projected_width(self) -> int:
        """The number of outputs of the input projection: the channels, the gate, and the controls."""
        return self.channels + self.output_width + self.heads * (2 if self.rule == "delta" else 1)

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def norm_group(self) -> int:
        """The number of consecutive outputs that are normalized together."""
        return self.value_dim if self.rule == "delta" else self.output_width // self.key_heads

    @property
    def activation_elements(self) -> int:
        return self.projected_width + self.channels + 2 * self.output_width

    def parameters(self, hidden: int) -> int:
        return hidden * (self.projected_width + self.output_width)


RecurrentSpec = ShortConvSpec | LinearAttentionSpec


@dataclass(frozen=True)
class NoAttention:
    """Marks a layer that is only an MLP or a mixture of experts, as Nemotron-H has them."""

    output_width: int  # the hidden size
    kv_elements = activation_elements = 0

    def parameters(self, hidden: int) -> int:
        return 0
