"""Pooling layers."""

from typing import ClassVar

from .. import ops
from ..graph.nodes import Value
from ..ops.pooling import create_pool_window
from ..ops.window import LAYOUTS, Padding, PerAxis
from .base import Layer, require_rank


class _Pool(Layer):
    _axes: ClassVar[int]
    _is_max_pool: ClassVar[bool]

    def __init__(self, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = "valid") -> None:
        create_pool_window(self._axes, size, stride, padding)
        self.size = size
        self.stride = stride
        self.padding = padding

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, self._axes + 2, LAYOUTS[self._axes])
        pool = ops.max_pool if self._is_max_pool else ops.avg_pool
        return pool(x, self.size, stride=self.stride, padding=self.padding)


class MaxPool1D(_Pool):
    """Maximum over each window of `size` time steps: (N, T, C) to (N, T', C).

    `stride` defaults to `size`, and `T' = (padded T - size) // stride + 1`.
    """

    _axes, _is_max_pool = 1, True


class MaxPool2D(_Pool):
    """Maximum over each window of `size` pixels: (N, H, W, C) to (N, H', W', C).

    `stride` defaults to `size`, and `H' = (padded H - size) // stride + 1`, as for W'.
    """

    _axes, _is_max_pool = 2, True


class AvgPool1D(_Pool):
    """Mean over each window of `size` time steps, excluding padding: (N, T, C) to (N, T', C).

    `stride` defaults to `size`, and `T' = (padded T - size) // stride + 1`.
    """

    _axes, _is_max_pool = 1, False


class AvgPool2D(_Pool):
    """Mean over each window of `size` pixels, excluding padding: (N, H, W, C) to (N, H', W', C).

    `stride` defaults to `size`, and `H' = (padded H - size) // stride + 1`, as for W'.
    """

    _axes, _is_max_pool = 2, False


class GlobalMaxPool(Layer):
    """Maximum of each channel over all time steps or pixels: (N, ..., C) to (N, C)."""

    def forward(self, x: Value) -> Value:
        return ops.global_max_pool(x)


class GlobalAvgPool(Layer):
    """Mean of each channel over all time steps or pixels: (N, ..., C) to (N, C)."""

    def forward(self, x: Value) -> Value:
        return ops.global_avg_pool(x)
