"""Converts convolution and pooling to ONNX, whose layout is channels-first."""

import math
from collections.abc import Sequence

import numpy as np

from ...graph.dim import Size
from ...graph.expressions import Symbol, combine_expressions, split_offset
from ...graph.nodes import Node, Value
from ...graph.sizes import get_example_size, get_max_size
from ...ops.pooling import MAX_POOL
from .builder import Builder, Tensor, create_int64s
from .subgraphs import extract_nan, move_channels_first, move_channels_last, reduce_max


def _convert_geometry(
    add: Builder, node: Node, source: Value, result: Value
) -> tuple[dict[str, list[int]], list[Size]]:
    """Return ONNX's attributes for the window that maps `source` to `result`, and its pads."""
    sizes, strides, dilations, before = (
        node.attributes[name][: source.ndim - 2] for name in ("size", "stride", "dilation", "padding")
    )
    attributes = {
        name: list(map(get_example_size, values))
        for name, values in (("kernel_shape", sizes), ("strides", strides), ("dilations", dilations))
    }
    after = []
    for axis, (size, stride, dilation) in enumerate(zip(*attributes.values(), strict=True)):
        overhang = (size - 1) * dilation + 1 - before[axis]
        after.append(
            _compute_end_padding(add, source.shape[1 + axis], result.shape[1 + axis], stride, overhang)
        )
    return attributes, [*before, *after]


def _compute_end_padding(
    add: Builder, length: Size, output_length: Size, stride: int, overhang: Size
) -> Size:
    """Return the padding after an axis. `overhang` is where the first window ends.

    If `output_length` is `(length + shift) // stride + offset`, the padding is periodic in `length`. Its
    maximum suits every length, since the excess is less than a stride and so adds no window.
    """
    quotient, offset = split_offset(add.specialize_size(output_length))
    if add.is_constant_size(overhang) and isinstance(quotient, Symbol) and quotient.operator == "divide":
        shift = combine_expressions("subtract", quotient.left, add.specialize_size(length))
        if quotient.right == stride and isinstance(shift, int):
            return max(shift + (offset - 1) * stride + get_example_size(overhang), 0)
    return get_max_size((output_length - 1) * stride + overhang - length, 0)


def _apply_pads(
    add: Builder, x: Tensor, pads: Sequence[Size], fill: float
) -> tuple[Tensor, dict[str, list[int]]]:
    """Return `x` and the attribute for constant `pads`, or else a padded `x` and no attribute."""
    if all(map(add.is_constant_size, pads)):
        return x, {"pads": list(map(get_example_size, pads))}
    axis_count = len(pads) // 2
    return add("Pad", x, add.compute_sizes(0, 0, *pads[:axis_count], 0, 0, *pads[axis_count:]), fill), {}


def convert_convolution(add: Builder, node: Node) -> Tensor:
    x, y, rank = node.inputs["x"], node.outputs["y"], node.inputs["x"].ndim
    source: Tensor = move_channels_first(add, add.get_tensor(x), rank)
    filters = add(
        "Transpose", add.get_tensor(node.inputs["weight"]), perm=[rank - 1, rank - 2, *range(rank - 2)]
    )
    bias, group_count = add.get_optional_input(node, "bias"), node.attributes["groups"]
    if not node.attributes["transposed"]:
        attributes, pads = _convert_geometry(add, node, x, y)
        source, padding = _apply_pads(add, source, pads, 0.0)
        convolved = add("Conv", source, filters, bias, group=group_count, **attributes, **padding)
        return move_channels_last(add, convolved, rank)
    # Every position that the filters cover is computed, and then cropped or padded to the output's size.
    attributes, pads = _convert_geometry(add, node, y, x)
    uncropped = add("ConvTranspose", source, filters, group=group_count, **attributes)
    before, after = pads[: rank - 2], []
    for axis, (size, stride, dilation) in enumerate(zip(*attributes.values(), strict=True)):
        covered_length = (x.shape[1 + axis] - 1) * stride + (size - 1) * dilation + 1
        after.append(y.shape[1 + axis] + before[axis] - covered_length)
    cropped = add("Pad", uncropped, add.compute_sizes(0, 0, *(-width for width in before), 0, 0, *after))
    result = move_channels_last(add, cropped, rank)
    return result if bias is None else add("Add", result, bias)


def convert_pool(add: Builder, node: Node) -> Tensor:
    x = node.inputs["x"]
    if not all(map(add.is_constant_size, node.attributes["size"])):  # only a global max pool's size varies
        return reduce_max(add, add.get_tensor(x), create_int64s(*range(1, x.ndim - 1)))
    attributes, pads = _convert_geometry(add, node, x, node.outputs["y"])
    del attributes["dilations"]

    def apply_pool(op_type: str, source: Tensor, fill: float = 0.0) -> str:
        padded, padding = _apply_pads(add, source, pads, fill)
        return add(op_type, padded, **attributes, **padding)

    source = move_channels_first(add, add.get_tensor(x), x.ndim)
    if node.op is MAX_POOL and x.root not in add.non_finite_values:
        add.needs_finite_inputs = True
        pooled = apply_pool("MaxPool", source, -math.inf)
    elif node.op is MAX_POOL:
        # In ONNX Runtime, MaxPool ignores NaN, and returns the lowest finite float for -inf. Doubling
        # overflows that one to -inf, and restores every halved value.
        maxima = add("Mul", apply_pool("MaxPool", add("Mul", source, 0.5), -math.inf), 2.0)
        pooled = add("Add", maxima, extract_nan(add, apply_pool("AveragePool", add("Abs", source))))
    else:
        pooled = apply_pool("AveragePool", source)
        if not all(map(add.is_constant_size, pads)):  # the mean includes the explicit padding
            pooled = add("Div", pooled, apply_pool("AveragePool", add("Expand", 1.0, add("Shape", source))))
        if node.attributes.get("sums"):
            pooled = add("Mul", pooled, math.prod(attributes["kernel_shape"]))
    return move_channels_last(add, pooled, x.ndim)


def convert_upsample(add: Builder, node: Node) -> Tensor:
    x = node.inputs["upstream"]
    resized = add(
        "Resize",
        move_channels_first(add, add.get_tensor(x), x.ndim),
        None,
        np.array([1, 1, *node.attributes["size"][: x.ndim - 2]], np.float32),
        mode="nearest",
        coordinate_transformation_mode="half_pixel",
        nearest_mode="round_prefer_floor",
    )
    return move_channels_last(add, resized, x.ndim)


def convert_locally_connected(add: Builder, node: Node) -> Tensor:
    """Gather each output pixel's patch, and multiply it by that pixel's filters."""
    x, weight, stride = node.inputs["x"], node.inputs["weight"], node.attributes["stride"]
    row_count, height, width, channel_count = x.shape
    *grid_shape, _, filter_count = map(int, weight.shape)
    output_row, output_column, tap_row, tap_column = np.indices(grid_shape)
    pixel_count, depth = math.prod(grid_shape[:2]), math.prod(grid_shape[2:]) * channel_count
    indices = (output_row * stride[0] + tap_row) * int(width) + output_column * stride[1] + tap_column
    pixels = add.get_tensor(x, (row_count, height * width, channel_count))
    patches = add("Gather", pixels, indices.reshape(pixel_count, -1).astype(np.int64), axis=1)
    products = add(
        "MatMul",
        add.reshape_tensor(patches, (row_count, pixel_count, 1, depth)),
        add.get_tensor(weight, (pixel_count, depth, filter_count)),
    )
    y = add.reshape_tensor(products, node.outputs["y"].shape)
    return add("Add", y, add.get_tensor(node.inputs["bias"])) if "bias" in node.inputs else y
