"""The geometry of a window that slides over sequences or images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from ..base.arguments import validate_integer, validate_per_axis
from ..graph.dim import Size
from ..graph.nodes import Value, current_operation
from ..graph.sizes import (
    Shape,
    count_elements,
    describe_shortest_row,
    get_max_size,
    has_ragged_rows,
    is_any_below,
)
from .calling import Tensor, convert_to_value, create_value_error
from .layout import slice_pad

type PerAxis = int | Sequence[int]
# The widths of padding: one for all axes, or for each axis one width or a pair (before, after).
type Widths = int | Sequence[int | Sequence[int]]
type Padding = str | Widths
type _ValidWidths = tuple[int | tuple[int, int], ...]

LAYOUTS = {1: "(rows, steps, channels)", 2: "(rows, height, width, channels)"}


# The attributes of every kernel that takes a window.
GEOMETRY_ATTRIBUTES = "size stride dilation padding"


class Geometry(TypedDict):
    """A window as kernels take it: two values for each field, and only the padding before each axis."""

    size: Shape
    stride: Shape
    dilation: Shape
    padding: Shape


@dataclass(frozen=True)
class Window:
    """A size, stride and dilation for each axis, and the padding as the user passed it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | _ValidWidths

    @classmethod
    def from_arguments(
        cls, axes: int, size: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis = 1
    ) -> Window:
        """Return a window over `axes` spatial axes from the user's arguments, or raise."""
        names = ("valid", "same", "causal") if axes == 1 else ("valid", "same")
        if isinstance(padding, str) and padding not in names:
            raise ValueError(f"padding must be one of {names} or integers, got {padding!r}")
        return cls(
            validate_per_axis("size", size, axes),
            validate_per_axis("stride", stride, axes),
            validate_per_axis("dilation", dilation, axes),
            padding if isinstance(padding, str) else validate_padding(padding, axes),
        )

    def get_explicit_padding(self) -> list[tuple[int, int]]:
        """Return the widths before and after each axis. They are zero for a padding that is a string."""
        return get_padding_pairs((0,) * len(self.size) if isinstance(self.padding, str) else self.padding)

    def compute_geometry(self, op: str, shape: Shape) -> tuple[Shape, Geometry]:
        """Return the output's spatial sizes for an input of `shape`, and the kernels' attributes.

        Errors name the op that the user called, or else `op`.
        """
        per_axis = [self._compute_axis_sizes(op, shape, axis) for axis in range(len(self.size))]
        outputs, before = zip(*per_axis, strict=True)
        # To the kernels, a sequence is an image one pixel wide.
        missing_axis_count = 2 - len(self.size)
        return outputs, {
            "size": self.size + (1,) * missing_axis_count,
            "stride": self.stride + (1,) * missing_axis_count,
            "dilation": self.dilation + (1,) * missing_axis_count,
            "padding": before + (0,) * missing_axis_count,
        }

    def apply_to_sequences(
        self,
        x: Value,
        apply: Callable[[Value, Shape, Geometry], Value],
        *,
        fill: float = 0.0,
        tile: int = 1,
    ) -> Value:
        """Slide over sequences of different lengths as over one sequence, with gaps of `fill` between them.

        `apply` takes that joined sequence, the first two sizes of its output, and the kernel's attributes.
        No `tile` of outputs that contains a valid output reads another sequence.
        """
        (length,), geometry = self.compute_geometry("a window", x.shape)
        stride, extent = self.stride[0], (self.size[0] - 1) * self.dilation[0]
        # Each sequence takes whole tiles of outputs: its own, then those whose windows would reach the next.
        slot_count = ((length + (tile - 1)) // tile + (extent // stride + tile - 1) // tile) * tile
        padded = slice_pad(x, 1, -geometry["padding"][0], slot_count * stride, fill=fill)
        total_length = count_elements((x.shape[0], slot_count))
        y = apply(
            padded.view((1, total_length * stride, x.shape[2])),
            (1, total_length),
            geometry | {"padding": (0, 0)},
        )
        return slice_pad(y.view((x.shape[0], slot_count, y.shape[2])), 1, 0, length)

    def _compute_axis_sizes(self, op: str, shape: Shape, axis: int) -> tuple[Size, Size]:
        """Return the output length and the leading padding of one spatial axis."""
        length, stride = shape[1 + axis], self.stride[axis]
        extent = (self.size[axis] - 1) * self.dilation[axis]
        if self.padding in ("same", "causal"):
            output = length if stride == 1 else (length - 1) // stride + 1
            if self.padding == "causal":
                return output, extent
            total_padding = extent if stride == 1 else get_max_size(extent - (length - 1) % stride, 0)
            return output, total_padding // 2
        before, after = self.get_explicit_padding()[axis]
        if is_any_below(length + (before + after), extent + 1):
            raise ValueError(
                f"{current_operation.get() or op}: a window that spans {extent + 1} does not fit "
                f"axis {axis + 1} of the shape {shape}"
                + describe_shortest_row(length)
                + '. Use padding="same" to accept shorter inputs'
            )
        return (length + (before + after - extent - 1)) // stride + 1, before


def validate_padding(padding: object, axis_count: int) -> _ValidWidths:
    """Return one width for each symmetric axis, and a pair for any other. One axis needs no nesting."""
    per_axis = padding if isinstance(padding, tuple | list) else (padding,) * axis_count
    if axis_count == 1 and len(per_axis) == 2:
        per_axis = (per_axis,)
    pairs = [widths if isinstance(widths, tuple | list) else (widths, widths) for widths in per_axis]
    if len(pairs) != axis_count or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must be an integer or {axis_count} of them, each of which may be a pair (before, "
            f"after), got {padding!r}"
        )
    widths = [[validate_integer("padding", width, minimum=0) for width in pair] for pair in pairs]
    return tuple(before if before == after else (before, after) for before, after in widths)


def get_padding_pairs(padding: _ValidWidths) -> list[tuple[int, int]]:
    return [widths if isinstance(widths, tuple) else (widths, widths) for widths in padding]


def convert_to_images(x: Tensor) -> Value:
    value = convert_to_value(x)
    if value.ndim != 4 or has_ragged_rows(value.shape):
        raise create_value_error(f"expected the shape {LAYOUTS[2]} for x, got {value.shape}")
    return value


def count_spatial_axes(shape: Shape) -> int:
    if len(shape) == 4 and has_ragged_rows(shape):
        raise create_value_error(f"images must have one size, got x of shape {shape}")
    if len(shape) - 2 not in LAYOUTS:
        raise create_value_error(
            f"expected the shape {' or '.join(LAYOUTS.values())}, got x of shape {shape}"
        )
    return len(shape) - 2
