"""Convolution layers."""

import math
from typing import ClassVar

import numpy as np

from .. import ops
from ..base.arguments import validate_integer, validate_per_axis
from ..base.arrays import Array
from ..graph.nodes import Value
from ..graph.parameter import Initializer, Parameter
from ..graph.sizes import Shape
from ..ops.window import LAYOUTS, Padding, PerAxis, Window
from .base import require_rank
from .initializers import InitializerSpec, resolve_initializer
from .trace_context import RecurrentState, get_trace_context, reject_streaming
from .weighted import Penalty, _WeightedLayer


class _FilterLayer(_WeightedLayer):
    """Base class of layers that apply `filters` kernels to a sliding window."""

    _axes: ClassVar[int] = 2
    _immutable_after_build: ClassVar[tuple[str, ...]] = ("filters", "kernel_size", "groups", "has_bias")

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        bias: bool = True,
        initializer: InitializerSpec = "he",
        penalty: Penalty | None = None,
    ) -> None:
        super().__init__(initializer, penalty)
        self.filters = validate_integer("filters", filters)
        self.kernel_size = validate_per_axis("kernel_size", kernel_size, self._axes)
        window = Window.from_arguments(self._axes, kernel_size, stride, padding)
        self.stride = window.stride
        self.padding = window.padding
        self.has_bias = bool(bias)

    def _get_kernel_size(self) -> tuple[int, ...]:
        return validate_per_axis("kernel_size", self.kernel_size, self._axes)


class _Convolution(_FilterLayer):
    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        initializer: InitializerSpec = "he",
        penalty: Penalty | None = None,
    ) -> None:
        super().__init__(
            filters,
            kernel_size,
            stride=stride,
            padding=padding,
            bias=bias,
            initializer=initializer,
            penalty=penalty,
        )
        self.dilation = validate_per_axis("dilation", dilation, self._axes)
        self.groups = validate_integer("groups", groups)
        if self.filters % self.groups != 0:
            raise ValueError(f"filters must be divisible by groups={groups}, got {filters}")

    def build(self, input_shape: Shape) -> None:
        channels = int(input_shape[-1]) if len(input_shape) == self._axes + 1 else self.groups
        if channels % self.groups != 0:
            raise ValueError(
                f"the channel count of x must be divisible by groups={self.groups}, got {channels}"
            )
        self.weight = self._create_weight((*self._get_kernel_size(), channels // self.groups, self.filters))
        self.bias = Parameter((self.filters,)) if self.has_bias else None

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, self._axes + 2, LAYOUTS[self._axes])
        padding, recurrent_state = self.padding, get_trace_context().recurrent_state
        if self._axes == 1 and recurrent_state is not None and recurrent_state.is_streaming:
            x, padding = self._prepend_context(x, recurrent_state), "valid"
        weight = self._register_penalty(self.weight)
        return ops.convolution(
            x,
            weight,
            self.bias,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
        )

    def _prepend_context(self, x: Value, recurrent_state: RecurrentState) -> Value:
        """Prepend the time steps of earlier `step` calls that the receptive field covers."""
        window = Window.from_arguments(1, self.kernel_size, self.stride, self.padding, self.dilation)
        context_length = (window.size[0] - 1) * window.dilation[0]
        if (
            window.stride != (1,)
            or (context_length and window.padding != "causal")
            or not isinstance(window.padding, str)
        ):
            reject_streaming(
                f"Conv1D has padding={self.padding!r} and stride={window.stride[0]}, expected 'causal' and 1"
            )
        if not context_length:
            return x
        shape = (x.shape[0], context_length, x.shape[2])
        extended = ops.concatenate(
            [*(recurrent_state.get_initial(self, [shape]) or [ops.broadcast_to(0.0, shape)]), x], 1
        )
        recurrent_state.set_final(self, x, [extended[:, -context_length:]])
        return extended


class Conv1D(_Convolution):
    """1-D convolution: (N, T, channels) to (N, T', filters).

        y[n, t] = bias + sum over k of padded_x[n, t * stride + k * dilation] @ weight[k]

    `padding` is "valid", "same", "causal" (no output depends on a later time step), an integer, or a pair
    (before, after). `weight` has the shape (kernel_size, channels / groups, filters), and `bias` (filters,).
    """

    _axes = 1


class Conv2D(_Convolution):
    """2-D convolution: (N, H, W, channels) to (N, H', W', filters).

        y[n, p] = bias + sum over k of padded_x[n, p * stride + k * dilation] @ weight[k]

    `p` and `k` are (row, column) indices. `padding` is "valid", "same", an integer, an integer per axis, or
    ((top, bottom), (left, right)). `weight` has the shape (height, width, channels / groups, filters), and
    `bias` (filters,).
    """


def _initialize_transposed(
    initializer: Initializer, generator: np.random.Generator, shape: tuple[int, ...]
) -> Array:
    return np.swapaxes(initializer(generator, (*shape[:2], shape[3], shape[2])), 2, 3)


class ConvTranspose2D(_FilterLayer):
    """Transposed 2-D convolution, for upsampling: (N, H, W, channels) to (N, H', W', filters).

        y[n, p * stride + k - padding] += weight[k] @ x[n, p], starting from y = bias

    `p` and `k` are (row, column) indices. An axis of size s has the output size `s * stride` if `padding` is
    "same", and otherwise `(s - 1) * stride + kernel_size - 2 * padding`. `weight` has the shape (height,
    width, filters, channels), and `bias` (filters,).
    """

    def build(self, input_shape: Shape) -> None:
        shape = (*self._get_kernel_size(), self.filters, *(input_shape[-1:] or (1,)))
        self.weight = Parameter(shape, resolve_initializer(self.initializer, _initialize_transposed))
        self.bias = Parameter((self.filters,)) if self.has_bias else None

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, 4, LAYOUTS[2])
        return ops.conv_transpose(
            x, self._register_penalty(self.weight), self.bias, stride=self.stride, padding=self.padding
        )


def _initialize_per_pixel(
    initializer: Initializer, generator: np.random.Generator, shape: tuple[int, ...]
) -> Array:
    return np.reshape([initializer(generator, shape[2:]) for _ in range(math.prod(shape[:2]))], shape)


class LocallyConnected2D(_FilterLayer):
    """`Conv2D` without weight sharing: (N, H, W, channels) to (N, H', W', filters), for a fixed H and W.

        y[n, p] = bias[p] + sum over k of padded_x[n, p * stride + k] @ weight[p, k]

    `p` and `k` are (row, column) indices. `weight` has the shape (H', W', height, width, channels, filters),
    and `bias` (H', W', filters).
    """

    _has_table_parameters = True

    _immutable_after_build = (*_FilterLayer._immutable_after_build, "stride", "padding")

    def build(self, input_shape: Shape) -> None:
        shape = (1, *input_shape)
        require_rank(shape, 4, LAYOUTS[2])
        sizes, _ = Window.from_arguments(2, self.kernel_size, self.stride, self.padding).compute_geometry(
            "locally_connected", shape
        )
        initializer = resolve_initializer(self.initializer, _initialize_per_pixel)
        self.weight = Parameter((*sizes, *self._get_kernel_size(), shape[3], self.filters), initializer)
        self.bias = Parameter((*sizes, self.filters)) if self.has_bias else None

    def forward(self, x: Value) -> Value:
        return ops.locally_connected(
            x, self._register_penalty(self.weight), self.bias, stride=self.stride, padding=self.padding
        )
