"""Convolution over sequences and images."""

from collections.abc import Callable
from functools import partial

from ..base.arguments import validate_integer
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, has_ragged_rows
from ..graph.target import Target
from .calling import Tensor, convert_bias, convert_to_value, create_value_error, operation
from .dense import compute_packed_shape, dense, pack_weight
from .reduction import ARGMAX_DTYPES, broadcast_value, sum
from .window import GEOMETRY_ATTRIBUTES, Geometry, Padding, PerAxis, Window, count_spatial_axes

_FILTER_ATTRIBUTES = f"{GEOMETRY_ATTRIBUTES} groups"
# For each filter size, the Winograd tile sizes that the kernels have transforms for.
TILES = {(3, 3): (4, 2, 5, 6), (5, 5): (4,), (3, 1): (4,), (5, 1): (4,), (7, 1): (2,)}
# Rounding errors spread over a tile, so two sequences must not share one.
_MAX_SEQUENCE_TILE = max(max(tiles) for (_, width), tiles in TILES.items() if width == 1)


def _differentiate_weight_gradient(node: Node, upstream: Values) -> Values:
    x, gradient, attributes = node.inputs["x"], node.inputs["upstream"], node.attributes
    if (weight := upstream.get("weight")) is None:
        return {"upstream": broadcast_value(upstream["bias"], gradient.shape)}
    return {
        "x": CONVOLUTION.apply(x.shape, {"x": gradient, "weight": weight}, **attributes, transposed=True),
        "upstream": CONVOLUTION.apply(gradient.shape, {"x": x, **upstream}, **attributes, transposed=False),
    }


PACK_FILTERS = InternalOp(
    "pack_filters", OpKind.LAYOUT, "weight", "packed", "size groups transposed stride? dilation?"
)
CONVOLUTION_WEIGHT_GRADIENT: Op = InternalOp(
    "convolution_weight_gradient",
    OpKind.CONVOLUTION,
    "x upstream",
    "weight bias?",
    _FILTER_ATTRIBUTES,
    gradient=_differentiate_weight_gradient,
    has_sinks=True,
)


def _get_filter_attributes(node: Node) -> dict[str, object]:
    return {name: node.attributes[name] for name in _FILTER_ATTRIBUTES.split()}


def _differentiate_convolution(node: Node, upstream: Values) -> Values:
    x, weight, transposed = node.inputs["x"], node.inputs["weight"], node.attributes["transposed"]
    attributes = _get_filter_attributes(node)
    inputs = {"x": upstream["y"], "weight": weight}
    x_gradient = CONVOLUTION.apply(x.shape, inputs, **attributes, transposed=not transposed)
    if transposed:
        inputs = {"x": upstream["y"], "upstream": x}
        gradients = CONVOLUTION_WEIGHT_GRADIENT(inputs, {"weight": weight.shape}, **attributes).outputs
        return {"x": x_gradient, "bias": sum(upstream["y"], range(x.ndim - 1)), **gradients}
    shapes = {"weight": weight.shape, "bias": weight.shape[-1:]}
    gradients = CONVOLUTION_WEIGHT_GRADIENT({"x": x, "upstream": upstream["y"]}, shapes, **attributes).outputs
    return {"x": x_gradient, **gradients}


def _lower_convolution(node: Node, target: Target, _: Callable[[Value], bool]) -> None:
    group_count = node.attributes["groups"]
    input_channel_count = int(node.inputs["x"].shape[-1]) // group_count
    output_channel_count = int(node.outputs["y"].shape[-1]) // group_count
    output_channel_count *= node.attributes.get("pixels_per_vector", 1)
    if input_channel_count == output_channel_count == 1 and group_count > 1:
        shape = node.inputs["weight"].shape  # depthwise filters are only reordered
    else:
        matrix_shape = compute_packed_shape(node, target, input_channel_count, output_channel_count)
        shape = (group_count, count_elements(node.attributes["size"]), *matrix_shape)
    # Attributes are part of the weight cache's key, so pass only those that determine the packed layout.
    tap_order_names = ("stride", "dilation") if node.attributes["transposed"] else ()
    attributes = {name: node.attributes[name] for name in ("size", "groups", "transposed", *tap_order_names)}
    pack_weight(node, PACK_FILTERS, shape, **attributes)


# The annotation "causal" rules out algorithms in which rounding carries later steps into earlier outputs.
CONVOLUTION: Op = Op(
    "convolution",
    OpKind.CONVOLUTION,
    "x weight|packed bias?",
    "y argmax?",
    f"{_FILTER_ATTRIBUTES} transposed pixels_per_vector?",
    annotations="causal?",
    dtypes=ARGMAX_DTYPES,
    gradient=_differentiate_convolution,
    lower=_lower_convolution,
    has_epilogue=True,
    joins_from=1,
)


@operation
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Cross-correlate (N, T, C) sequences or (N, H, W, C) images with filters.

    `weight` has the shape (size, C / groups, filters) or (height, width, C / groups, filters).
    """
    value, filters = convert_to_value(x), convert_to_value(weight, "weight")
    axis_count = count_spatial_axes(value.shape)
    groups = validate_integer("groups", groups)
    if filters.ndim != axis_count + 2 or filters.shape[-1] % groups != 0:
        raise create_value_error(
            f"weight of shape {filters.shape} with groups={groups} is incompatible with the shape "
            f"{value.shape} of x: expected {axis_count + 2} axes, of which the last is a multiple of groups"
        )
    if value.shape[-1] != filters.shape[-2] * groups:
        raise create_value_error(
            f"expected {filters.shape[-2] * groups} channels on the last axis of x, "
            f"got the shape {value.shape}"
        )
    window = Window.from_arguments(
        axis_count, tuple(map(int, filters.shape[:axis_count])), stride, padding, dilation
    )
    sizes, geometry = window.compute_geometry("convolution", value.shape)
    bias_value = convert_bias(bias, filters.shape[-1:])
    if (
        groups == 1
        and {*window.size, *window.stride} == {1}
        and not any(map(any, window.get_explicit_padding()))
    ):
        return dense(value, filters.view(filters.shape[-2:]), bias_value)

    def convolve_input(source: Value, leading_shape: Shape, geometry: Geometry, **annotations: bool) -> Value:
        inputs = {"x": source, "weight": filters, "bias": bias_value}
        shape = (*leading_shape, filters.shape[-1])
        return CONVOLUTION.apply(shape, inputs, **geometry, groups=groups, transposed=False, **annotations)

    if not has_ragged_rows(value.shape):
        return convolve_input(value, (value.shape[0], *sizes), geometry)
    if window.stride == window.dilation == (1,) and geometry["padding"][0] != window.size[0] - 1:
        return window.apply_to_sequences(value, convolve_input, tile=_MAX_SEQUENCE_TILE)
    return window.apply_to_sequences(value, partial(convolve_input, causal=True))


@operation
def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: PerAxis = 1, padding: Padding = "valid"
) -> Value:
    """The transpose of `convolution`: each pixel of (N, H, W, C) images adds a scaled copy of the filters.

    `weight` has the shape (height, width, filters, C). A side of n pixels becomes n * stride if `padding`
    is "same", and otherwise (n - 1) * stride + size, less the padding before and after it.
    """
    value, filters = convert_to_value(x), convert_to_value(weight, "weight")
    if value.ndim != 4 or filters.ndim != 4 or value.shape[-1] != filters.shape[-1]:
        raise create_value_error(
            f"weight of shape {filters.shape} is incompatible with the shape {value.shape} of x: expected "
            "(height, width, filters, channels) and (rows, height, width, channels)"
        )
    window = Window.from_arguments(2, tuple(map(int, filters.shape[:2])), stride, padding)
    sizes = tuple(
        length * step if window.padding == "same" else (length - 1) * step + size - (before + after)
        for length, step, size, (before, after) in zip(
            value.shape[1:3], window.stride, window.size, window.get_explicit_padding(), strict=True
        )
    )
    if any(size < 1 for size in sizes):
        raise create_value_error(f"padding={padding} leaves no output for x of shape {value.shape}")
    shape = (value.shape[0], *sizes, filters.shape[2])
    inputs = {"x": value, "weight": filters, "bias": convert_bias(bias, shape[-1:])}
    return CONVOLUTION.apply(
        shape, inputs, **window.compute_geometry("conv_transpose", shape)[1], groups=1, transposed=True
    )
