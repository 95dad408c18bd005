"""Layers that reshape, concatenate, pad, resize or rescale their input."""

from collections.abc import Sequence
from typing import ClassVar

from .. import ops
from ..base.arguments import (
    validate_bool,
    validate_choice,
    validate_float,
    validate_integer,
    validate_per_axis,
)
from ..base.trees import get_leaves
from ..graph.nodes import Value
from ..graph.sizes import count_elements
from ..ops.elementwise import apply_affine
from ..ops.window import LAYOUTS, PerAxis, Widths, get_padding_pairs, validate_padding
from .base import Layer, require_rank


class Flatten(Layer):
    """Flattens all axes except the batch axis: (N, ...) to (N, features)."""

    def forward(self, x: Value) -> Value:
        return x.view((x.shape[0], count_elements(x.shape[1:])))


class Reshape(Layer):
    """Reshapes each sample: (N, ...) to (N, *shape). One size in `shape` may be -1, and is inferred."""

    def __init__(self, shape: Sequence[int]) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        self.shape = tuple(validate_integer("each size in shape", size, minimum=-1) for size in sizes)

    def forward(self, x: Value) -> Value:
        return ops.reshape(x, (x.shape[0], *self.shape))


class Concatenate(Layer):
    """Concatenates a tuple of inputs along `axis`, or the values of a dict in sorted key order."""

    _accepts_trees = True

    def __init__(self, *, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: object) -> Value:
        if isinstance(x, Value):
            raise ValueError(
                f"expected a tuple or dict of inputs as x, got one input of shape {x.shape}. A list is read "
                "as a sequence of samples"
            )
        return ops.concatenate(get_leaves(dict(sorted(x.items())) if isinstance(x, dict) else x), self.axis)


class _Pad(Layer):
    _axes: ClassVar[int]

    def __init__(self, padding: Widths, *, value: float = 0.0) -> None:
        self.padding = validate_padding(padding, self._axes)
        self.value = validate_float("value", value)

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, self._axes + 2, LAYOUTS[self._axes])
        pairs = get_padding_pairs(validate_padding(self.padding, self._axes))
        return ops.pad(x, [(0, 0), *pairs, (0, 0)], value=self.value)


class Pad1D(_Pad):
    """Pads the time axis of (N, T, C) with `value`. `padding` is an integer or a pair (before, after)."""

    _axes = 1


class Pad2D(_Pad):
    """Pads (N, H, W, C) images with `value`.

    `padding` is an integer, an integer per axis, or ((top, bottom), (left, right)).
    """

    _axes = 2


class UpSample2D(Layer):
    """Upsampling by integer factors: (N, H, W, C) to (N, H * size, W * size, C).

    `interpolation` is "nearest" or "bilinear". The latter takes `align_corners`, as in `Resize`.
    """

    def __init__(
        self, size: PerAxis = 2, *, interpolation: str = "nearest", align_corners: bool = False
    ) -> None:
        self.size = validate_per_axis("size", size, 2)
        self.interpolation = validate_choice("interpolation", interpolation, ("nearest", "bilinear"))
        self.align_corners = validate_bool("align_corners", align_corners)
        if align_corners and interpolation == "nearest":
            raise ValueError("align_corners=True needs interpolation='bilinear', got 'nearest'")

    def forward(self, x: Value) -> Value:
        require_rank(x.shape, 4, LAYOUTS[2])
        if self.interpolation == "nearest":
            return ops.upsample(x, self.size)
        row_factor, column_factor = validate_per_axis("size", self.size, 2)
        size = x.shape[1] * row_factor, x.shape[2] * column_factor
        return ops.resize(x, size, align_corners=self.align_corners)


class Resize(Layer):
    """Bilinear resizing without antialiasing, as in PyTorch's `interpolate`: (N, H, W, C) to (N, *size, C).

    The outer edges of input and output coincide or, with `align_corners`, the centers of their corner pixels.
    """

    def __init__(self, size: PerAxis, *, align_corners: bool = False) -> None:
        self.size = validate_per_axis("size", size, 2)
        self.align_corners = validate_bool("align_corners", align_corners)

    def forward(self, x: Value) -> Value:
        return ops.resize(x, self.size, align_corners=self.align_corners)


class Rescale(Layer):
    """`y = x * scale + offset`, elementwise, so that a model accepts raw data such as 0-255 pixels."""

    def __init__(self, scale: float, *, offset: float = 0.0) -> None:
        self.scale = validate_float("scale", scale)
        self.offset = validate_float("offset", offset)

    def forward(self, x: Value) -> Value:
        return apply_affine(x, self.scale, self.offset)
