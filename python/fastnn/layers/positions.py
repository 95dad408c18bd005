"""Layers that encode the position of each time step."""

from collections.abc import Sequence

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array
from ..graph.nodes import Value
from ..graph.sizes import Shape, get_expression, is_any_below
from ..ops.calling import convert_to_value
from ..ops.embedding import look_up_rows
from ..ops.positions import apply_rotary, compute_sinusoids, get_positions
from .base import Layer, require_rank
from .initializers import InitializerSpec
from .trace_context import get_trace_context
from .weighted import Penalty, _WeightedLayer

_SEQUENCE_LAYOUT = "(rows, steps, features)"


class PositionalEmbedding(_WeightedLayer):
    """`y[n, t] = x[n, t] + weight[t]`: (N, T, features) to the same shape, for T up to `max_length`.

    `weight` has the shape (max_length, features).
    """

    _immutable_after_build = ("max_length",)
    _has_table_parameters = True

    def __init__(
        self, max_length: int, *, initializer: InitializerSpec = "small", penalty: Penalty | None = None
    ) -> None:
        super().__init__(initializer, penalty)
        self.max_length = validate_integer("max_length", max_length)

    def build(self, input_shape: Shape) -> None:
        self.weight = self._create_weight((self.max_length, *input_shape[-1:]))

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, 3, _SEQUENCE_LAYOUT)
        if x.shape[2] != self.weight.shape[1]:
            raise ValueError(f"x must have {self.weight.shape[1]} features, got the shape {x.shape}")
        if is_any_below(self.max_length, x.shape[1]):
            raise ValueError(f"x must have at most max_length={self.max_length} steps, got {x.shape[1]}")
        max_lengths, length = get_trace_context().max_lengths, get_expression(x.shape[1])
        max_lengths[length] = min(self.max_length, max_lengths.get(length, self.max_length))
        return x + look_up_rows(get_positions(x), convert_to_value(self._register_penalty(self.weight)))


class SinusoidalEmbedding(Layer):
    """Adds fixed sinusoids: (N, T, features) to the same shape, for any T.

    With `angle = t / base ** (2 * i / features)`, feature `2 * i` gets its sine and `2 * i + 1` its cosine.
    """

    def __init__(self, *, base: float = 10000.0) -> None:
        self.base = validate_float("base", base, 1)

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, 3, _SEQUENCE_LAYOUT)
        columns = np.arange(int(x.shape[2]))
        return x + compute_sinusoids(x, self.base ** (-(columns // 2 * 2) / len(columns)), columns % 2 == 1)


class RotaryEmbedding(Layer):
    """Rotary positions for queries and keys: (N, T, heads, size) to the same shape, for any T.

    Features `i` and `size / 2 + i` of each head are rotated by the angle `t * frequencies[i]`. `frequencies`
    defaults to `base ** (-2 * i / size)`.
    """

    def __init__(self, *, base: float = 10000.0, frequencies: Sequence[float] | Array | None = None) -> None:
        self.base = validate_float("base", base, 1)
        if frequencies is not None and (np.ndim(frequencies) != 1 or not len(frequencies)):
            raise ValueError(f"frequencies must be a non-empty sequence of numbers, got {frequencies!r}")
        self.frequencies = (
            None if frequencies is None else [validate_float("frequencies", item) for item in frequencies]
        )

    def forward(self, x: Value) -> Value:
        if x.ndim < 3 or x.shape[-1] % 2:
            raise ValueError(
                f"x must have the shape (rows, steps, heads, size) with an even head size, got {x.shape}"
            )
        pair_count = int(x.shape[-1]) // 2
        if self.frequencies is None:
            return apply_rotary(x, self.base ** (-np.arange(pair_count) / pair_count))
        if len(self.frequencies) != pair_count:
            raise ValueError(
                f"frequencies must have {pair_count} entries for the head size {2 * pair_count}, got "
                f"{len(self.frequencies)}"
            )
        return apply_rotary(x, np.array(self.frequencies))
