"""Max pooling, average pooling and upsampling of sequences and images."""

import math

from ..base.arguments import validate_per_axis
from ..graph.fused import FusedPool
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, has_ragged_rows
from .calling import Tensor, convert_to_value, operation
from .gather import GATHER
from .layout import collapse_to_3d
from .reduction import ARGMAX_DTYPES, create_filled, max, mean
from .window import GEOMETRY_ATTRIBUTES, Geometry, Padding, PerAxis, Window, count_spatial_axes


def _differentiate_pool(node: Node, upstream: Values) -> Values:
    op = MAX_POOL_GRADIENT if node.op is MAX_POOL else AVERAGE_POOL_GRADIENT
    inputs = {"upstream": upstream["y"], "argmax": node.outputs.get("argmax")}
    return {"x": op.apply(node.inputs["x"].shape, inputs, **node.attributes)}


def _differentiate_unpooling(node: Node, upstream: Values) -> Values:
    shape = node.inputs["upstream"].shape
    return {"upstream": AVERAGE_POOL.apply(shape, {"x": upstream["y"]}, **node.attributes)}


def _differentiate_max_unpooling(node: Node, upstream: Values) -> Values:
    """`argmax` holds the index of each maximum among the pixels of its image."""
    x, indices = (
        value.view(collapse_to_3d(value.shape, 1, value.ndim - 1))
        for value in (upstream["y"], node.inputs["argmax"])
    )
    return {"upstream": GATHER.apply(indices.shape, {"x": x, "indices": indices})}


# With "sums", a window's sum is not divided by its size.
_AVERAGE_ATTRIBUTES = f"{GEOMETRY_ATTRIBUTES} sums?"
MAX_POOL: Op = Op(
    "max_pool",
    OpKind.POOLING,
    "x",
    "y argmax?",
    GEOMETRY_ATTRIBUTES,
    dtypes=ARGMAX_DTYPES,
    gradient=_differentiate_pool,
    joins_from=1,
)
AVERAGE_POOL: Op = Op(
    "average_pool", OpKind.POOLING, "x", "y", _AVERAGE_ATTRIBUTES, gradient=_differentiate_pool, joins_from=1
)
UPSAMPLE = Op(
    "upsample",
    OpKind.POOLING,
    "upstream",
    "y",
    _AVERAGE_ATTRIBUTES,
    kernel="average_pool_gradient",
    gradient=_differentiate_unpooling,
)
MAX_POOL_GRADIENT = InternalOp(
    "max_pool_gradient",
    OpKind.POOLING,
    "upstream argmax",
    "y",
    GEOMETRY_ATTRIBUTES,
    dtypes=ARGMAX_DTYPES,
    gradient=_differentiate_max_unpooling,
)
AVERAGE_POOL_GRADIENT = InternalOp(
    "average_pool_gradient",
    OpKind.POOLING,
    "upstream",
    "y",
    _AVERAGE_ATTRIBUTES,
    gradient=_differentiate_unpooling,
)


def create_pool_window(axes: int, size: PerAxis, stride: PerAxis | None, padding: Padding) -> Window:
    window = Window.from_arguments(axes, size, size if stride is None else stride, padding)
    if any(
        width >= extent
        for pair, extent in zip(window.get_explicit_padding(), window.size, strict=True)
        for width in pair
    ):
        raise ValueError(f"padding must be smaller than the window size {window.size}, got {padding}")
    return window


def convert_to_fused_pool(pool: Node, unpooled_shape: Shape, pooled_shape: Shape) -> FusedPool | None:
    """Describe the max pool `pool` to a convolution, or return None unless its windows tile the image."""
    size, lengths = pool.attributes["size"], (*unpooled_shape[1:-1], 1)[:2]
    if pool.attributes["stride"] != size or pool.attributes["padding"] != (0, 0):
        return None
    if count_elements(lengths) > 2**23:
        return None
    window_counts = tuple(length // extent for length, extent in zip(lengths, size, strict=True))
    return FusedPool(size, lengths) if (*pooled_shape[1:-1], 1)[:2] == window_counts else None


def _apply_max_pool(x: Value, leading_shape: Shape, geometry: Geometry) -> Value:
    shape = (*leading_shape, x.shape[-1])
    return MAX_POOL({"x": x}, {"y": shape, "argmax": shape}, **geometry).outputs["y"]


def _apply_average_pool(x: Value, leading_shape: Shape, geometry: Geometry) -> Value:
    return AVERAGE_POOL.apply((*leading_shape, x.shape[-1]), {"x": x}, **geometry)


@operation
def max_pool(x: Tensor, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = "valid") -> Value:
    """The maximum of each window. A tie's gradient goes to the first, and NaN propagates."""
    value = convert_to_value(x)
    window = create_pool_window(count_spatial_axes(value.shape), size, stride, padding)
    if has_ragged_rows(value.shape):
        return window.apply_to_sequences(value, _apply_max_pool, fill=-math.inf)
    sizes, geometry = window.compute_geometry("max_pool", value.shape)
    return _apply_max_pool(value, (value.shape[0], *sizes), geometry)


@operation
def avg_pool(x: Tensor, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = "valid") -> Value:
    """The mean of each window. Padding is excluded from the mean."""
    value = convert_to_value(x)
    window = create_pool_window(count_spatial_axes(value.shape), size, stride, padding)
    if not has_ragged_rows(value.shape):
        sizes, geometry = window.compute_geometry("avg_pool", value.shape)
        return _apply_average_pool(value, (value.shape[0], *sizes), geometry)
    means = window.apply_to_sequences(value, _apply_average_pool)
    if window.padding == "valid":
        return means
    return means / window.apply_to_sequences(create_filled((*value.shape[:2], 1), 1.0), _apply_average_pool)


@operation
def upsample(x: Tensor, size: PerAxis) -> Value:
    """Repeat each step or pixel `size` times along each axis."""
    value = convert_to_value(x)
    factors = validate_per_axis("size", size, count_spatial_axes(value.shape))
    lengths = (length * factor for length, factor in zip(value.shape[1:-1], factors, strict=True))
    shape = (value.shape[0], *lengths, value.shape[-1])
    _, geometry = create_pool_window(len(factors), factors, None, "valid").compute_geometry("upsample", shape)
    if has_ragged_rows(shape):  # no window crosses from one sequence into the next
        joined = value.view((1, count_elements(value.shape[:2]), shape[-1]))
        return upsample(joined, factors).view(shape)
    return UPSAMPLE.apply(shape, {"upstream": value}, **geometry, sums=True)


@operation
def global_max_pool(x: Tensor) -> Value:
    """Each channel's maximum over all steps or pixels: (N, ..., C) to (N, C)."""
    value = convert_to_value(x)
    axis_count = count_spatial_axes(value.shape)
    if has_ragged_rows(value.shape):
        return max(value, 1)
    row_count, channel_count = value.shape[0], value.shape[-1]
    size = (*value.shape[1:-1], 1)[:2]
    geometry: Geometry = {"size": size, "stride": size, "dilation": (1, 1), "padding": (0, 0)}
    return _apply_max_pool(value, (row_count, *(1,) * axis_count), geometry).view((row_count, channel_count))


@operation
def global_avg_pool(x: Tensor) -> Value:
    """Each channel's mean over all steps or pixels: (N, ..., C) to (N, C)."""
    value = convert_to_value(x)
    return mean(value, range(1, 1 + count_spatial_axes(value.shape)))
