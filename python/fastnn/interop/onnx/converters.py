"""The ONNX converter of each op. An op without one must declare `is_exportable=False`."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from ...graph.dtypes import MAX_EXACT_FLOAT32, MAX_INT32
from ...graph.nodes import Node, Op
from ...graph.sizes import get_max_size
from ...ops import activations, comparison, elementwise
from ...ops.attention import ATTENTION
from ...ops.casts import CAST_TO_FLOAT32, CAST_TO_INT32
from ...ops.convolution import CONVOLUTION
from ...ops.csr_matmul import CSR_MATMUL
from ...ops.dense import DENSE
from ...ops.embedding import EMBEDDING
from ...ops.gather import GATHER, SCATTER_ADD
from ...ops.group_norm import GROUP_NORM
from ...ops.indices import ARANGE, RESOLVE_INDICES
from ...ops.layout import CONCATENATE, PAD, SLICE, TRANSPOSE
from ...ops.locally_connected import LOCALLY_CONNECTED
from ...ops.logsumexp import LOGSUMEXP
from ...ops.matmul import MATMUL, MATMUL_GRADIENT
from ...ops.normalization import LAYER_NORM, MOMENTS, NORMALIZE, RMS_NORM
from ...ops.pooling import AVERAGE_POOL, MAX_POOL, UPSAMPLE
from ...ops.positions import POSITIONS, ROTARY, SINUSOIDS
from ...ops.reduction import REDUCE, REPEAT
from ...ops.resizing import RESIZE
from ...ops.sampling import CATEGORICAL, UNIFORM
from ...ops.scan import CUMSUM
from ...ops.segments import SEGMENT_MAX
from ...ops.top_k import TOP_K
from . import indexing, sampling, windows
from .attention import convert_attention
from .builder import BOOL, FLOAT, INT64, Builder, Converter, Tensor, create_int64s
from .images import convert_group_norm, convert_resize
from .positions import convert_positions, convert_rotary, convert_sinusoids
from .recurrent import GATE_ORDERS, convert_recurrence
from .subgraphs import move_channels_first, move_channels_last, reduce_max

# As the end of a reversed Slice, this includes the first element.
_BEFORE_START = -(2**62)


def _map_to_operator(op_type: str, **attributes: object) -> Converter:
    """Return the converter of an op that is one ONNX operator with the same inputs."""
    return lambda add, node: add(op_type, *add.get_inputs(node, *node.inputs), **attributes)


def _map_to_comparison(op_type: str) -> Converter:
    return lambda add, node: add("Cast", add(op_type, *add.get_inputs(node, "left", "right")), to=FLOAT)


def _map_to_formula(formula: Callable[..., Tensor]) -> Converter:
    """Return a converter that calls `formula` with the builder, and the inputs and attributes by name."""
    return lambda add, node: formula(
        add, **{name: add.get_tensor(value) for name, value in node.inputs.items()}, **node.attributes
    )


def _convert_power(add: Builder, node: Node) -> Tensor:
    """Pow returns infinity for a base of -inf and a fractional exponent, where the kernel returns NaN."""
    x, exponent = add.get_tensor(node.inputs["x"]), node.attributes["exponent"]
    return add("Pow", add("Where", add("Less", x, 0.0), math.nan, x) if exponent % 1 else x, exponent)


def _convert_gelu_tanh(add: Builder, node: Node) -> Tensor:
    x = add.get_tensor(node.inputs["x"])
    cubic = add("Mul", x, add("Add", add("Mul", add("Mul", x, x), 0.044715), 1.0))
    gate = add("Mul", add("Add", add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi))), 1.0), 0.5)
    return add("Mul", x, gate)


def _convert_rms_norm(add: Builder, node: Node) -> Tensor:
    x, weight = add.get_inputs(node, "x", "weight")
    mean_square = add("ReduceMean", add("Mul", x, x), np.array([-1], np.int64))
    return add("Mul", add("Div", x, add("Sqrt", add("Add", mean_square, node.attributes["epsilon"]))), weight)


def _convert_dense(add: Builder, node: Node) -> Tensor:
    x, weight = add.get_inputs(node, "x", "weight")
    y = add("MatMul", x, add("Transpose", weight, perm=[1, 0]) if node.attributes["transposed"] else weight)
    return add("Add", y, add.get_tensor(node.inputs["bias"])) if "bias" in node.inputs else y


def _convert_matmul(add: Builder, node: Node) -> Tensor:
    operands = [
        add("Transpose", tensor, perm=[0, 2, 1]) if node.attributes.get(f"{name}_transposed") else tensor
        for name, tensor in zip(("left", "right"), add.get_inputs(node, "left", "right"), strict=True)
    ]
    return add("MatMul", *operands)


def _convert_cast_to_integers(add: Builder, node: Node) -> Tensor:
    """Return int64 indices. Invalid ones are put out of range, since Gather would wrap a negative one."""
    x, out_of_range = node.inputs["x"], np.array(MAX_INT32, np.int64)
    if x.root in add.integer_inputs:
        indices = add.integer_inputs[x.root]
        indices = indices if x is x.root else add.reshape_tensor(indices, x.shape)
        return add("Where", add("Less", indices, np.array(0, np.int64)), out_of_range, indices)
    # Cast would truncate a fraction, and float32 may have rounded a larger value.
    values = add.get_tensor(x)
    is_valid = add("Equal", values, add("Floor", add("Clip", values, 0.0, MAX_EXACT_FLOAT32 - 1)))
    return add("Cast", add("Where", is_valid, values, float(MAX_INT32)), to=INT64)


def _convert_embedding(add: Builder, node: Node) -> Tensor:
    return add("Gather", *add.get_inputs(node, "weight", "tokens"), axis=0)


def _convert_normalize(add: Builder, node: Node) -> Tensor:
    x, mean, variance, weight, shift = add.get_inputs(node, "x", "mean", "variance", "weight", "shift")
    epsilon, rank = node.attributes["epsilon"], node.inputs["x"].ndim
    if rank < 3 or not node.inputs["x"].get_producer(CONVOLUTION):
        scale = add("Div", weight, add("Sqrt", add("Add", variance, epsilon)))
        return add("Add", add("Mul", add("Sub", x, mean), scale), shift)
    # Runtimes fold this form into the convolution.
    x = move_channels_first(add, x, rank)
    y = add("BatchNormalization", x, weight, shift, mean, variance, epsilon=epsilon)
    return move_channels_last(add, y, rank)


def _convert_moments(add: Builder, node: Node) -> Mapping[str, Tensor]:
    x, axes = add.get_tensor(node.inputs["x"]), create_int64s(*range(node.inputs["x"].ndim - 1))
    mean = add("ReduceMean", x, axes, keepdims=0)
    deviation = add("Sub", x, mean)
    return {"mean": mean, "variance": add("ReduceMean", add("Mul", deviation, deviation), axes, keepdims=0)}


def _convert_reduce(add: Builder, node: Node) -> Tensor | Mapping[str, Tensor]:
    x, axes, reduction = (
        add.get_tensor(node.inputs["x"]),
        node.attributes["axes"],
        node.attributes["reduction"],
    )
    if reduction != "max":
        return add("ReduceMean" if reduction == "mean" else "ReduceSum", x, create_int64s(*axes))
    maxima = reduce_max(add, x, create_int64s(*axes))
    if len(axes) > 1:  # ops.argmax takes one axis
        return maxima
    first_nan = add("ArgMax", add("Cast", add("IsNaN", x), to=FLOAT), axis=axes[0])
    indices = add("Where", add("IsNaN", maxima), first_nan, add("ArgMax", x, axis=axes[0]))
    return {"y": maxima, "argmax": indices}


def _convert_logsumexp(add: Builder, node: Node) -> Tensor:
    """Runtimes differ on ReduceLogSumExp of infinities."""
    x, axes, limit = add.get_tensor(node.inputs["x"]), create_int64s(1), float(np.finfo(np.float32).max)
    shift = add("Clip", add("ReduceMax", x, axes), -limit, limit)
    return add("Add", add("Log", add("ReduceSum", add("Exp", add("Sub", x, shift)), axes)), shift)


def _convert_repeat(add: Builder, node: Node) -> Tensor:
    outer, repeat_count, inner = shape = node.outputs["y"].shape
    x = add.get_tensor(node.inputs["x"], (outer, 1, inner))
    if node.attributes["mean"]:
        x = add("Div", x, add("Cast", add.compute_sizes(repeat_count), to=FLOAT))
    return add("Expand", x, add.compute_sizes(*shape))


def _convert_slice(add: Builder, node: Node) -> Tensor:
    axis, start, step = (node.attributes[name] for name in ("axis", "start", "step"))
    last = start + (node.outputs["y"].shape[axis] - 1) * step
    low, high = (start, last) if step > 0 else (last, start)
    x, bounds = add.get_tensor(node.inputs["x"]), (add.compute_sizes(low), add.compute_sizes(high + 1))
    y = add("Slice", x, *bounds, create_int64s(axis), create_int64s(abs(step)))
    return y if step > 0 else add("Slice", y, *map(create_int64s, (-1, _BEFORE_START, axis, -1)))


def _convert_pad(add: Builder, node: Node) -> Tensor:
    """Runtimes differ on negative widths, so a crop becomes a Slice."""
    x, axis, before = node.inputs["x"], node.attributes["axis"], node.attributes["before"]
    length = node.outputs["y"].shape[axis]
    widths = [before, length - before - x.shape[axis]]
    pads = [get_max_size(width, 0) if index == axis else 0 for width in widths for index in range(x.ndim)]
    padded = add("Pad", add.get_tensor(x), add.compute_sizes(*pads), node.attributes["fill"])
    if all(isinstance(width, int) and width >= 0 for width in map(add.specialize_size, widths)):
        return padded
    start = get_max_size(-before, 0)
    return add(
        "Slice", padded, add.compute_sizes(start), add.compute_sizes(start + length), create_int64s(axis)
    )


CONVERTERS: Mapping[Op, Converter] = {
    elementwise.ABS: _map_to_operator("Abs"),
    elementwise.ADD: _map_to_operator("Add"),
    elementwise.AFFINE: _map_to_formula(
        lambda add, x, scale, offset: add("Add", add("Mul", x, scale), offset)
    ),
    elementwise.ALIAS: _map_to_operator("Identity"),
    elementwise.COS: _map_to_operator("Cos"),
    elementwise.DIVIDE: _map_to_operator("Div"),
    elementwise.ERF: _map_to_operator("Erf"),
    elementwise.EXP: _map_to_operator("Exp"),
    elementwise.LOG: _map_to_operator("Log"),
    elementwise.MULTIPLY: _map_to_operator("Mul"),
    elementwise.POWER: _convert_power,
    elementwise.SIN: _map_to_operator("Sin"),
    elementwise.SQRT: _map_to_operator("Sqrt"),
    elementwise.STOP_GRADIENT: _map_to_operator("Identity"),
    elementwise.SUBTRACT: _map_to_operator("Sub"),
    activations.ELU: _map_to_formula(lambda add, x, alpha: add("Elu", x, alpha=alpha)),
    activations.GELU: _map_to_formula(
        lambda add, x: add(
            "Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, math.sqrt(2))), 1.0)), 0.5
        )
    ),
    activations.GELU_TANH: _convert_gelu_tanh,
    activations.HARD_SWISH: _map_to_operator("HardSwish"),
    activations.LEAKY_RELU: _map_to_formula(
        lambda add, x, slope: add("Where", add("Greater", x, 0.0), x, add("Mul", x, slope))
    ),
    activations.LOG_SOFTMAX: _map_to_operator("LogSoftmax"),
    activations.RELU: _map_to_operator("Relu"),
    activations.SIGMOID: _map_to_operator("Sigmoid"),
    activations.SILU: _map_to_formula(lambda add, x: add("Mul", x, add("Sigmoid", x))),
    activations.SOFTMAX: _map_to_operator("Softmax"),
    activations.SOFTPLUS: _map_to_operator("Softplus"),
    activations.TANH: _map_to_operator("Tanh"),
    comparison.CLIP: _map_to_formula(lambda add, x, low, high: add("Clip", x, low, high)),
    comparison.EQUAL: _map_to_comparison("Equal"),
    comparison.LESS: _map_to_comparison("Less"),
    comparison.LESS_EQUAL: _map_to_comparison("LessOrEqual"),
    comparison.MAXIMUM: _map_to_operator("Max"),
    comparison.MINIMUM: _map_to_operator("Min"),
    comparison.WHERE: _map_to_formula(
        lambda add, condition, left, right: add("Where", add("Cast", condition, to=BOOL), left, right)
    ),
    ARANGE: indexing.convert_arange,
    ATTENTION: convert_attention,
    AVERAGE_POOL: windows.convert_pool,
    CAST_TO_FLOAT32: _map_to_operator("Cast", to=FLOAT),
    CAST_TO_INT32: _convert_cast_to_integers,
    CATEGORICAL: sampling.convert_categorical,
    CONCATENATE: _map_to_operator("Concat", axis=1),
    CONVOLUTION: windows.convert_convolution,
    CSR_MATMUL: indexing.convert_csr_matmul,
    CUMSUM: _map_to_formula(
        lambda add, x, reverse: add("CumSum", x, np.array(1, np.int64), reverse=int(reverse))
    ),
    DENSE: _convert_dense,
    EMBEDDING: _convert_embedding,
    GATHER: indexing.convert_gather,
    GROUP_NORM: convert_group_norm,
    LAYER_NORM: _map_to_formula(
        lambda add, x, weight, bias, epsilon: add("LayerNormalization", x, weight, bias, epsilon=epsilon)
    ),
    LOCALLY_CONNECTED: windows.convert_locally_connected,
    LOGSUMEXP: _convert_logsumexp,
    MATMUL: _convert_matmul,
    MATMUL_GRADIENT: _convert_matmul,
    MAX_POOL: windows.convert_pool,
    MOMENTS: _convert_moments,
    NORMALIZE: _convert_normalize,
    PAD: _convert_pad,
    POSITIONS: convert_positions,
    REDUCE: _convert_reduce,
    REPEAT: _convert_repeat,
    RESOLVE_INDICES: indexing.convert_resolve_indices,
    RESIZE: convert_resize,
    RMS_NORM: _convert_rms_norm,
    ROTARY: convert_rotary,
    SCATTER_ADD: indexing.convert_scatter_add,
    SEGMENT_MAX: indexing.convert_segment_max,
    SINUSOIDS: convert_sinusoids,
    SLICE: _convert_slice,
    TOP_K: indexing.convert_top_k,
    TRANSPOSE: _map_to_formula(lambda add, x, axes: add("Transpose", x, perm=list(axes))),
    UNIFORM: sampling.convert_uniform,
    UPSAMPLE: windows.convert_upsample,
    **dict.fromkeys(GATE_ORDERS, convert_recurrence),
}
