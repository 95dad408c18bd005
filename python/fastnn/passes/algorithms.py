"""Selects the algorithms of convolutions and matrix multiplications, by cost models of their shapes."""

from collections.abc import Callable
from dataclasses import dataclass

from ..graph.dim import Size
from ..graph.dtypes import Precision
from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, Value
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import Shape, count_elements
from ..graph.target import Target
from ..ops.activations import RELU, RELU_GRADIENT
from ..ops.convolution import CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT, TILES
from ..ops.dense import DENSE, DENSE_WEIGHT_GRADIENT, compute_packed_shape, pack_weight
from ..ops.layout import concatenate, slice_pad
from ..ops.pooling import MAX_POOL
from ..ops.random import DROPOUT
from .canonicalize import expand_value


@dataclass(frozen=True)
class _ConvolutionCost:
    """Estimates the cost of a convolution in vector FMAs, two of which take a cycle."""

    target: Target
    output_positions: Shape  # the rows, then the spatial sizes
    input_channel_count: int
    output_channel_count: int
    filter_size: tuple[int, int]

    def estimate_direct(self, pixels_per_vector: int) -> Size:
        tap_count = self.filter_size[0] * (self.filter_size[1] + pixels_per_vector - 1)
        row_count, *lengths = self.output_positions
        return row_count * (count_elements(lengths) * (tap_count * self._count_fmas())) // pixels_per_vector

    def estimate_winograd(self, tile: int) -> Size:
        row_count, *lengths = self.output_positions
        tile_count = count_elements((length + (tile - 1)) // tile for length in lengths)  # in one row
        fma_count = self._count_fmas()
        # Measured: transforming a vector of a tile takes as long as 7 FMAs, and one of a filter as 16.
        channel_counts = (self.input_channel_count, self.output_channel_count)
        transform_cost = 7 * sum(map(self.target.count_vectors, channel_counts))
        row_cost, filter_cost = tile_count * (fma_count * 9 // 8 + transform_cost), 16 * fma_count
        # Measured: a point costs about 5% more in a tile of 5, and 16% more in one of 6.
        factor = _count_points(self.filter_size, tile) * (24 + max(tile - 4, 0) ** 2)
        return (row_count * (row_cost * factor) + filter_cost * factor) // 24

    def _count_fmas(self) -> int:
        """Return the cost of one tap at one pixel."""
        return self.input_channel_count * self.target.count_vectors(self.output_channel_count)


def _count_points(filter_size: tuple[int, int], tile: int) -> Size:
    """Return the number of points in a transformed Winograd tile."""
    return count_elements(tile + tap_count - 1 for tap_count in filter_size if tap_count > 1)


def _lower_winograd(node: Node, target: Target, _: Callable[[Value], bool]) -> None:
    attributes = {name: node.attributes[name] for name in ("size", "tile", "transposed")}
    weight, depth = node.inputs["weight"], int(node.inputs["x"].shape[-1]) + 1
    matrix_shape = compute_packed_shape(node, target, depth, int(node.outputs["y"].shape[-1]))
    shape = (_count_points(attributes["size"], attributes["tile"]), *matrix_shape)
    pack_weight(node, WINOGRAD_FILTERS, shape, **attributes)
    # The kernel computes tiles with a huge or non-finite input directly, from the original weight.
    node.inputs = {**node.inputs, "weight": weight}


WINOGRAD = InternalOp(
    "winograd",
    OpKind.CONVOLUTION,
    "x weight packed? bias?",
    attributes="size padding tile transposed",
    lower=_lower_winograd,
    has_epilogue=True,
)
WINOGRAD_FILTERS = InternalOp("winograd_filters", OpKind.LAYOUT, "weight", "packed", "size tile transposed")
WINOGRAD_WEIGHT_GRADIENT = InternalOp(
    "winograd_weight_gradient",
    OpKind.CONVOLUTION,
    "x upstream",
    "weight bias?",
    "size padding tile",
    has_sinks=True,
)


def is_ungrouped_and_undilated(node: Node) -> bool:
    return bool(node.attributes["groups"] == 1 and node.attributes["dilation"] == (1, 1))


def reset_precision(node: Node) -> None:
    if node.fused.precision is not Precision.FLOAT32:
        node.fused = node.fused._replace(precision=Precision.FLOAT32)


def count_pixels_per_vector(node: Node, width: Size, target: Target) -> int:
    """Return how many neighbouring pixels of a forward convolution over images can share a vector."""
    if node.op is not CONVOLUTION or node.attributes["transposed"] or not is_ungrouped_and_undilated(node):
        return 1
    y, attributes = node.outputs["y"], node.attributes
    if y.ndim != 4 or not isinstance(width, int) or attributes["size"][1] <= attributes["stride"][1]:
        return 1
    counts = range(2, target.lane_count // int(y.shape[-1]) + 1)
    return max((count for count in counts if width % count == 0), default=1)


def estimate_dense_cost(node: Node, target: Target) -> tuple[Size, int | None]:
    """Return the cost of the cheapest algorithm that computes every value, and its Winograd tile."""
    attributes = node.attributes
    output = node.outputs["y"] if node.op is CONVOLUTION else node.inputs["upstream"]
    size, channel_count = attributes["size"], int(node.inputs["x"].shape[-1])
    model = _ConvolutionCost(target, output.shape[:-1], channel_count, int(output.shape[-1]), size)
    best_cost, best_tile = (
        model.estimate_direct(count_pixels_per_vector(node, output.shape[-2], target)),
        None,
    )
    if node.fused.precision is Precision.BFLOAT16:
        # Measured on dense layers: including the rounding of its operands, it takes about 60% of the time.
        best_cost = best_cost * 3 // 5
    is_sequence = output.ndim == 3
    # In a tile, rounding carries later steps into earlier outputs, which causal outputs must not depend on.
    if is_sequence and (attributes.get("causal") or attributes["padding"][0] == size[0] - 1):
        return best_cost, None
    if is_ungrouped_and_undilated(node) and attributes["stride"] == (1, 1) and is_sequence == (size[1] == 1):
        for tile in TILES.get(size, ()):
            if (cost := model.estimate_winograd(tile)) < best_cost:
                best_cost, best_tile = cost, tile
    return best_cost, best_tile


@match_ops(CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT)
def select_winograd(_: Graph, node: Node, target: Target) -> bool:
    if tile := estimate_dense_cost(node, target)[1]:
        node.replace_op(
            WINOGRAD if node.op is CONVOLUTION else WINOGRAD_WEIGHT_GRADIENT, node.inputs, tile=tile
        )
        reset_precision(node)  # bfloat16 is too inexact for the transforms
    return False


@match_ops(CONVOLUTION)
def widen_filters(_: Graph, node: Node, target: Target) -> bool:
    """Few filters leave most lanes idle. Merge neighbouring pixels, with a shifted filter for each."""
    pool = node.fused.pool
    width = node.outputs["y"].shape[-2] if pool is None else pool.unpooled_size[1]
    if (pixel_count := count_pixels_per_vector(node, width, target)) == 1:
        return False
    (height, tap_count), (row_stride, column_stride) = node.attributes["size"], node.attributes["stride"]
    tap_count += (pixel_count - 1) * column_stride
    inputs = dict(node.inputs)
    shifted = [
        slice_pad(inputs["weight"], 1, -index * column_stride, tap_count) for index in range(pixel_count)
    ]
    inputs["weight"] = concatenate(list(map(expand_value, shifted)))
    if "bias" in inputs:
        inputs["bias"] = concatenate([inputs["bias"]] * pixel_count)
    stride = (row_stride, pixel_count * column_stride)
    node.replace_op(
        CONVOLUTION, inputs, pixels_per_vector=pixel_count, size=(height, tap_count), stride=stride
    )
    return True


# The kernel skips zeros only if about 38% of the values are zero.
_MIN_SPARSE_DROPOUT_RATE = 0.35


def _may_have_many_zeros(value: Value) -> bool:
    while pool := value.get_producer(MAX_POOL):
        value = pool.inputs["x"]
    node = value.root.node
    if node is None:
        return False
    if node.op is DROPOUT and node.attributes["rate"] < _MIN_SPARSE_DROPOUT_RATE:
        x = node.inputs["x"]
        if x.root.node is not None and x.root.node.op.kind in (OpKind.LINEAR, OpKind.NORMALIZATION):
            return _may_have_many_zeros(x)
    epilogue = node.fused.epilogue
    return node.op in (RELU, RELU_GRADIENT, DROPOUT) or epilogue.has_relu or epilogue.mask is not None


@match_ops(DENSE, DENSE_WEIGHT_GRADIENT)
def enable_zero_skipping(_: Graph, node: Node, target: Target) -> bool:
    """Let the kernel count the zeros that ReLU or dropout left in its input, and skip them."""
    output = node.outputs["y"] if node.op is DENSE else node.inputs["upstream"]
    # Measured: only an output this wide repays indexing the nonzero values.
    if (
        node.fused.precision is Precision.FLOAT32
        and _may_have_many_zeros(node.inputs["x"])
        and output.shape[-1] >= min(48 * target.lane_count, 512)
    ):
        node.attributes = {**node.attributes, "sparse": True}
    return False
