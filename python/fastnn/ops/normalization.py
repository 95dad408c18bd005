"""Batch, layer and RMS normalization."""

from collections.abc import Callable, Sequence

from ..base.arguments import validate_float
from ..graph.dim import Size
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.parameter import Parameter
from ..graph.sizes import count_elements
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, convert_with_shape, create_value_error, operation
from .comparison import maximum, where
from .elementwise import sqrt, stop_gradient
from .reduction import create_filled, sum

EPSILON = 1e-5
# A row count n for which n / (n - 1) is 1 in float32.
_NO_BESSEL_CORRECTION = 2**30

MOMENTS = Op("moments", OpKind.REDUCTION, "x", "mean variance")
TRACK_MOMENTS = Op(
    "track_moments",
    OpKind.UPDATE,
    "mean variance running_mean running_variance batches",
    "",
    "rows momentum?",
    is_exportable=False,
)
WEIGHT_GRADIENT = InternalOp(
    "normalize_weight_gradient",
    OpKind.NORMALIZATION,
    "upstream x mean variance",
    "weight shift",
    "epsilon",
    has_sinks=True,
)
INPUT_GRADIENT = InternalOp(
    "normalize_input_gradient",
    OpKind.NORMALIZATION,
    "upstream x mean variance weight weight_gradient? shift_gradient?",
    attributes="epsilon",
    overwrites={"y": ("upstream", "x")},
)


def _differentiate_normalize(node: Node, upstream: Values) -> Values:
    x, weight = node.inputs["x"], node.inputs["weight"]
    inputs = {"upstream": upstream["y"], **{name: node.inputs[name] for name in ("x", "mean", "variance")}}
    sums = WEIGHT_GRADIENT(inputs, {"weight": weight.shape, "shift": weight.shape}, **node.attributes).outputs
    # This gradient includes the path through the batch statistics, so they get no gradient of their own.
    if node.inputs["mean"].get_producer(MOMENTS):
        inputs |= {"weight_gradient": sums["weight"], "shift_gradient": sums["shift"]}
    else:
        inputs["x"] = upstream["y"]  # the kernel reads only its shape, so x can be freed
    return {"x": INPUT_GRADIENT.apply(x.shape, {**inputs, "weight": weight}, **node.attributes), **sums}


NORMALIZE = Op(
    "normalize",
    OpKind.NORMALIZATION,
    "x weight shift mean variance",
    attributes="epsilon",
    gradient=_differentiate_normalize,
    overwrites={"y": ("x", "addend")},
    has_epilogue=True,
    joins_from=None,
)


@operation
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    statistics: tuple[Tensor, Tensor] | None = None,
    epsilon: float = EPSILON,
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias` for each channel of the last axis.

    The mean and variance are the constant `statistics` if given, else those of `x` over its other axes.
    """
    value, scale = convert_to_value(x), convert_to_value(weight, "weight")
    if value.ndim < 2:
        raise create_value_error(f"expected the shape (rows, ..., channels) for x, got {value.shape}")
    convert_with_shape("weight", scale, value.shape[-1:])
    if statistics is None:
        moments = MOMENTS({"x": value}, {"mean": scale.shape, "variance": scale.shape}).outputs
    else:
        tensors = zip(("mean", "variance"), statistics, strict=True)
        moments = {name: convert_with_shape(name, tensor, scale.shape) for name, tensor in tensors}
    shift = convert_with_shape("bias", bias, scale.shape)
    inputs = {"x": value, "weight": scale, "shift": shift, **moments}
    return NORMALIZE.apply(value.shape, inputs, epsilon=validate_float("epsilon", epsilon, 1e-30))


def track_statistics(normalized: Value, running: Sequence[Parameter], momentum: float | None) -> None:
    """At each step, move the `running` statistics towards the batch statistics of `normalized`.

    They are the mean, the variance and the batch count.
    """
    assert normalized.node is not None
    batch_statistics = {name: normalized.node.inputs[name] for name in ("mean", "variance")}
    _track_moments(batch_statistics, count_elements(normalized.shape[:-1]), running, momentum)


def _track_moments(
    batch_statistics: dict[str, Value], row_count: Size, running: Sequence[Parameter], momentum: float | None
) -> None:
    state = dict(
        zip(("running_mean", "running_variance", "batches"), map(convert_to_value, running), strict=True)
    )
    options = {} if momentum is None else {"momentum": validate_float("momentum", momentum, 0, 1 + 1e-12)}
    require_trace().update(TRACK_MOMENTS(batch_statistics | state, {}, rows=row_count, **options), state)


def standardize_across_ranks(
    x: Value,
    all_reduce: Callable[[Value], Value],
    running: Sequence[Parameter],
    momentum: float | None,
    epsilon: float,
) -> Value:
    """Standardize each channel of `x` over the rows of all ranks, and track its `running` statistics.

    They are the mean, the variance and the batch count. A batch of one row is standardized by them instead.
    """
    axes = range(x.ndim - 1)
    row_count = stop_gradient(all_reduce(sum(create_filled(x.shape[:-1], 1.0)).view((1,))))
    mean = where(row_count > 1, all_reduce(sum(x, axes)) / row_count, stop_gradient(running[0]))
    squares = all_reduce(sum((x - mean) ** 2, axes))
    unbiased = where(row_count > 1, squares / maximum(row_count - 1, 1.0), running[1])
    _track_moments({"mean": mean, "variance": unbiased}, _NO_BESSEL_CORRECTION, running, momentum)
    return (x - mean) / sqrt(where(row_count > 1, squares / row_count, stop_gradient(running[1])) + epsilon)


def standardize(x: Value, mean: Parameter | Value, variance: Parameter, *, inverse: bool = False) -> Value:
    """Return `(x - mean) / sqrt(variance)` for each channel of the last axis, or the `inverse` map."""
    if x.shape[-1:] != mean.shape:
        raise ValueError(f"expected {mean.shape[0]} features on the last axis of x, got the shape {x.shape}")
    zeros, ones = create_filled(mean.shape, 0.0), create_filled(mean.shape, 1.0)
    operands = (
        (zeros, ones, convert_to_value(mean), sqrt(variance))
        if inverse
        else (convert_to_value(mean), convert_to_value(variance), zeros, ones)
    )
    inputs = dict(zip(("mean", "variance", "shift", "weight"), operands, strict=True))
    return NORMALIZE.apply(x.shape, {"x": x, **inputs}, epsilon=0.0)


def _define_row_norm_ops(name: str, *parameter_names: str) -> tuple[Op, Op]:
    """Return an op that normalizes the last axis, and its gradient."""
    gradient_op = InternalOp(
        f"{name}_gradient",
        OpKind.NORMALIZATION,
        "upstream x weight statistics addend?",
        " ".join(f"{output_name}?" for output_name in ("x", *parameter_names)),
        overwrites={"x": ("upstream",)},
    )

    def compute_gradient(node: Node, upstream: Values) -> Values:
        x, weight, statistics = node.inputs["x"], node.inputs["weight"], node.outputs["statistics"]
        inputs = {"upstream": upstream["y"], "x": x, "weight": weight, "statistics": statistics}
        return gradient_op(inputs, {"x": x.shape, **dict.fromkeys(parameter_names, weight.shape)}).outputs

    op = Op(
        name,
        OpKind.NORMALIZATION,
        " ".join(("x", *parameter_names)),
        "y statistics?",
        "epsilon",
        gradient=compute_gradient,
        overwrites={"y": ("x",)},
        joins_from=-1,
    )
    return op, gradient_op


LAYER_NORM, LAYER_NORM_GRADIENT = _define_row_norm_ops("layer_norm", "weight", "bias")
RMS_NORM, RMS_NORM_GRADIENT = _define_row_norm_ops("rms_norm", "weight")


def _apply_row_norm(op: Op, x: Tensor, epsilon: float, **parameters: Tensor) -> Value:
    value = convert_to_value(x)
    if value.ndim < 2:
        raise create_value_error(f"expected the shape (rows, ..., features) for x, got {value.shape}")
    inputs = {name: convert_with_shape(name, tensor, value.shape[-1:]) for name, tensor in parameters.items()}
    shapes = {"y": value.shape, "statistics": (*value.shape[:-1], 2)}
    epsilon = validate_float("epsilon", epsilon, 1e-30)
    return op({"x": value, **inputs}, shapes, epsilon=epsilon).outputs["y"]


@operation
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, with statistics over the last axis."""
    return _apply_row_norm(LAYER_NORM, x, epsilon, weight=weight, bias=bias)


@operation
def rms_norm(x: Tensor, weight: Tensor, *, epsilon: float = 1e-6) -> Value:
    """`x / sqrt(mean(x**2) + epsilon) * weight`, with the mean over the last axis."""
    return _apply_row_norm(RMS_NORM, x, epsilon, weight=weight)
