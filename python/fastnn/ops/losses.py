"""Losses and metrics: each is the weighted mean of a score over the rows of the last axis.

`weights` has one value for each sample, or for each position along any leading axes.
"""

from collections.abc import Callable

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import ValueConstraint
from ..base.ragged import Ragged, Rows, convert_to_rows, unpack_rows
from ..graph.differentiate import is_unit, reject_second_derivative
from ..graph.dtypes import MAX_INT32, DType
from ..graph.nodes import Node, Op, OwnerScope, Value, Values, current_operation
from ..graph.op import OpKind
from ..graph.sizes import Shape, describe_length_mismatch, has_ragged_rows, is_ragged
from ..graph.trace import require_trace
from .activations import SIGMOID, SOFTMAX, SOFTMAX_GRADIENT, sigmoid, softmax
from .calling import Tensor, convert_to_value, create_value_error, operation
from .casts import cast_to_float32, cast_to_int32
from .comparison import not_equal
from .elementwise import stop_gradient
from .reduction import broadcast_value, create_filled, sum

_LABEL_DTYPES = {"labels": DType.INT32}


def _multiply_by_hessian(node: Node, vector: Value) -> Value | None:
    """Return the product of `vector` and the Hessian of a loss with respect to "x", or None if it is zero."""
    if node.op in (ABSOLUTE_ERROR, WEIGHTED_MEAN):
        return None
    x, targets = node.inputs["x"], node.inputs.get("targets")
    # The gradient of a mean with the same weights is the factor of each row.
    zeros = create_filled((*x.shape[:-1], 1), 0.0)
    weights = {name: node.inputs.get(name) for name in ("weights", "inverse_mean_weight")}
    shapes = {"mean": (), "gradient": zeros.shape}
    factors = WEIGHTED_MEAN({"x": zeros, "targets": zeros, **weights}, shapes).outputs["gradient"]
    if node.op is CROSS_ENTROPY:
        if targets is not None:
            factors = factors * stop_gradient(sum(targets, -1, keepdims=True))
        return SOFTMAX_GRADIENT.apply(x.shape, {"upstream": vector * factors, "output": softmax(x)})
    vector = vector * (factors / x.shape[-1])
    if node.op is BINARY_CROSS_ENTROPY:
        return vector * (sigmoid(x) * sigmoid(-x))
    return vector * (abs(x - targets) <= node.attributes["delta"] if node.op is HUBER else 2)


def _differentiate_loss(node: Node, upstream: Values) -> Values:
    """The output "gradient" has an upstream gradient only in a higher-order derivative."""
    gradient = _multiply_by_hessian(node, upstream["gradient"]) if "gradient" in upstream else None
    if (scale := upstream.get("mean")) is not None:
        term = node.outputs["gradient"] if is_unit(scale) else node.outputs["gradient"] * scale
        gradient = term if gradient is None else gradient + term
    return {} if gradient is None else {"x": gradient}


def _differentiate_error(node: Node, upstream: Values) -> Values:
    gradients = _differentiate_loss(node, upstream)
    return gradients and {**gradients, "targets": -gradients["x"]}


def _differentiate_ctc(node: Node, upstream: Values) -> Values:
    if "gradient" in upstream:
        reject_second_derivative(node.operation or "a loss")
    return {"x": node.outputs["gradient"] * upstream["scores"].view((*upstream["scores"].shape, 1, 1))}


def _define_loss_op(
    name: str, gradient: Callable[[Node, Values], Values], attributes: str = "", targets: str = "targets"
) -> Op:
    """The kernel computes the weighted mean, the total weight, and the mean's gradient in one pass."""
    return Op(
        name,
        OpKind.LOSS,
        f"x {targets} weights? inverse_mean_weight?",
        "mean total? gradient?",
        attributes,
        dtypes=_LABEL_DTYPES,
        gradient=gradient,
        is_exportable=False,
    )


CROSS_ENTROPY = _define_loss_op("cross_entropy", _differentiate_loss, "smoothing?", "targets|labels")
BINARY_CROSS_ENTROPY = _define_loss_op("binary_cross_entropy", _differentiate_loss)
SQUARED_ERROR = _define_loss_op("squared_error", _differentiate_error)
ABSOLUTE_ERROR = _define_loss_op("absolute_error", _differentiate_error)
HUBER = _define_loss_op("huber", _differentiate_error, "delta")
WEIGHTED_MEAN: Op = _define_loss_op("weighted_mean", _differentiate_loss)
CTC = Op(
    "ctc",
    OpKind.LOSS,
    "x targets",
    "scores gradient?",
    "blank",
    dtypes={"targets": DType.INT32},
    gradient=_differentiate_ctc,
    is_exportable=False,
)
ACCURACY = Op(
    "accuracy",
    OpKind.LOSS,
    "x targets|labels weights?",
    "sums",
    "top",
    dtypes=_LABEL_DTYPES,
    is_exportable=False,
)
BINARY_ACCURACY = Op(
    "binary_accuracy", OpKind.LOSS, "x targets weights?", "sums", "threshold", is_exportable=False
)
CLASS_COUNTS = Op(
    "class_counts",
    OpKind.LOSS,
    "predicted actual weights?",
    "counts",
    "classes",
    dtypes={"predicted": DType.INT32, "actual": DType.INT32},
    is_exportable=False,
)
INDICATOR_COUNTS = Op(
    "indicator_counts",
    OpKind.LOSS,
    "predicted actual weights?",
    "counts",
    "classes is_multilabel",
    is_exportable=False,
)
# "y" is "x" and "weights" is 1, except that both are 0 where "x" is the label "ignored".
DROP_IGNORED = Op(
    "drop_ignored",
    OpKind.LAYOUT,
    "x",
    "y weights",
    "ignored",
    dtypes={"x": DType.INT32, "y": DType.INT32},
    gradient=lambda *_: {},
    joins_from=None,
    is_exportable=False,
)

# Fills the rest of a row of CTC's targets after its labels.
PADDING = -1


def is_label_shape(outputs: Shape, targets: Shape) -> bool:
    """Return whether there is one target for each row of the last axis."""
    return targets in (outputs[:-1], (*outputs[:-1], 1))


def get_loss_node(mean: Value) -> Node | None:
    """Return the node that computes `mean`, if that is the unmodified result of a built-in loss."""
    return mean.node if mean.node is not None and "total" in mean.node.outputs else None


def get_total_weight(mean: Value, outputs: Value) -> Value:
    """Return the sum of the weights in a built-in loss `mean`, or else the row count of `outputs`."""
    node = get_loss_node(mean)
    return sum(create_filled(get_positions(mean, outputs), 1.0)) if node is None else node.outputs["total"]


def get_positions(mean: Value, outputs: Value) -> Shape:
    """Return the shape of the positions whose weights `get_total_weight` sums."""
    node = get_loss_node(mean)
    return (ensure_last_axis(outputs) if node is None else node.inputs["x"]).shape[:-1]


def attach_inverse_mean_weight(mean: Value, inverse_mean: Value) -> Value:
    """Return the built-in loss `mean` with a gradient that is normalized by the data set's mean weight.

    The gradient is divided by the number of positions and multiplied by `inverse_mean`, in place of being
    divided by the batch's total weight. A pass merges the new node with that of `mean` into one kernel call.
    """
    node = get_loss_node(mean)
    if node is None:
        raise ValueError(f"mean must be the result of a built-in loss, got {mean!r}")
    inputs = {**node.inputs, "inverse_mean_weight": inverse_mean}
    shapes = {name: value.shape for name, value in node.outputs.items()}
    with OwnerScope(node.owner):
        return node.op(inputs, shapes, **node.attributes).outputs["mean"]


def ensure_last_axis(x: Value) -> Value:
    """Return `x` with a last axis of size 1 appended, if it has only one number for each row or step."""
    return x.view((*x.shape, 1)) if x.ndim < 2 or is_ragged(x.shape[-1]) else x


def broadcast_weights(weights: Tensor | None, shape: Shape) -> Value:
    """Broadcast `weights`, whose shape is a prefix of `shape`, to `shape`."""
    weight_value = convert_to_value(1.0 if weights is None else weights, "weights")
    if weight_value.shape != shape[: weight_value.ndim]:
        raise ValueError(
            f"weights of shape {weight_value.shape} are incompatible with targets at the positions {shape}: "
            "expected a prefix of that shape" + describe_length_mismatch(weight_value.shape, shape)
        )
    return broadcast_value(
        weight_value.view(weight_value.shape + (1,) * (len(shape) - weight_value.ndim)), shape
    )


def validate_ignore_label(label: int) -> int:
    """Return `label` if it is an int32 other than the two extremes, to which invalid labels saturate."""
    return validate_integer("ignore_label", label, -MAX_INT32, MAX_INT32)


def drop_ignored(
    outputs: Value, targets: Value, weights: Tensor | None, ignored: int, *, are_class_indices: bool
) -> tuple[Value, Value]:
    """Return labels and weights that are both 0 where the label in `targets` is `ignored`."""
    if not is_label_shape(outputs.shape, targets.shape):
        raise ValueError(
            f"ignore_label needs labels of shape {outputs.shape[:-1]} as targets, got {targets.shape}"
            + describe_length_mismatch(targets.shape, outputs.shape)
        )
    labels = targets.view(outputs.shape[:-1])
    if are_class_indices:
        shapes = dict.fromkeys(("y", "weights"), labels.shape)
        results = DROP_IGNORED({"x": cast_to_int32(labels)}, shapes, ignored=ignored).outputs
        valid_labels, is_counted = cast_to_float32(results["y"]), results["weights"]
    else:
        is_counted = not_equal(labels, ignored)
        valid_labels = labels * is_counted
    require_trace().record_index_source(valid_labels, targets, ignored=ignored)
    return valid_labels, is_counted if weights is None else is_counted * broadcast_weights(
        weights, labels.shape
    )


def _create_loss_inputs(x: Value, targets: Value, weights: Tensor | None) -> dict[str, Value | None]:
    """`targets` are labels if they are int32."""
    weight_value = None if weights is None else convert_to_value(weights, "weights")
    if weight_value is not None:
        broadcast = broadcast_weights(weight_value, x.shape[:-1])
        weight_value = (
            broadcast if has_ragged_rows(x.shape) else weight_value
        )  # the kernel repeats them evenly
    return {"x": x, "labels" if targets.dtype is DType.INT32 else "targets": targets, "weights": weight_value}


def _apply_loss(op: Op, x: Value, targets: Value, weights: Tensor | None, **attributes: float) -> Value:
    shapes = {"mean": (), "total": (), "gradient": x.shape}
    return op(_create_loss_inputs(x, targets, weights), shapes, **attributes).outputs["mean"]


def pair_targets(name: str, outputs: Tensor, targets: Tensor) -> tuple[Value, Value]:
    """Return `outputs` and `targets` with one shape that has a last axis. `name` labels errors."""
    output_value, target_value = convert_to_value(outputs, "outputs"), convert_to_value(targets, "targets")
    x = ensure_last_axis(output_value)
    if target_value.shape != x.shape and not (x.shape[-1] == 1 and target_value.shape == x.shape[:-1]):
        raise ValueError(
            f"{current_operation.get() or name}: targets must have the outputs' shape {output_value.shape}, "
            f"got {target_value.shape}" + describe_length_mismatch(target_value.shape, output_value.shape)
        )
    return x, target_value.view(x.shape)


def _apply_elementwise_loss(
    op: Op, outputs: Tensor, targets: Tensor, weights: Tensor | None, **attributes: float
) -> Value:
    x, target_value = pair_targets(op.name, outputs, targets)
    return _apply_loss(op, x, target_value, weights, **attributes)


def has_labels(name: str, x: Value, targets: Value) -> bool:
    """Return whether `targets` are labels, and not probabilities, for the classes of the last axis of `x`."""
    if x.ndim < 2 or is_ragged(x.shape[-1]) or x.shape[-1] < 2:
        raise ValueError(
            f"{current_operation.get() or name}: outputs need one value for each of two or more classes, "
            f"got the shape {x.shape}. For a single logit, use binary_cross_entropy"
        )
    if is_label_shape(x.shape, targets.shape):
        require_trace().constrain_indices(targets, int(x.shape[-1]), "labels")
        return True
    if targets.shape != x.shape:
        raise ValueError(
            f"{current_operation.get() or name}: targets must be labels of shape {x.shape[:-1]} or "
            f"probabilities of shape {x.shape}, got {targets.shape}"
            + describe_length_mismatch(targets.shape, x.shape)
        )
    return False


@operation
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    ignore_label: int | None = None,
) -> Value:
    """`-sum(targets * log(softmax(logits)))`. Targets are labels or probabilities, and constant.

    `label_smoothing` is the fraction of each target that is spread evenly over all classes. Positions whose
    label is `ignore_label` are excluded.
    """
    x, target_value = _convert_to_logits(logits, SOFTMAX), convert_to_value(targets, "targets")
    smoothing = validate_float("label_smoothing", label_smoothing, 0, 1)
    if ignore_label is not None:
        target_value, weights = drop_ignored(
            x, target_value, weights, validate_ignore_label(ignore_label), are_class_indices=True
        )
    if has_labels("cross_entropy", x, target_value):
        return _apply_loss(CROSS_ENTROPY, x, cast_to_int32(target_value), weights, smoothing=smoothing)
    return _apply_loss(
        CROSS_ENTROPY, x, target_value * (1 - smoothing) + smoothing / int(x.shape[-1]), weights
    )


@operation
def binary_cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor | None = None, *, label_smoothing: float = 0.0
) -> Value:
    """The cross-entropy of `sigmoid(logits)` against constant targets in [0, 1]."""
    smoothing = validate_float("label_smoothing", label_smoothing, 0, 1)
    return _apply_elementwise_loss(
        BINARY_CROSS_ENTROPY,
        _convert_to_logits(logits, SIGMOID),
        convert_to_value(targets, "targets") * (1 - smoothing) + smoothing / 2,
        weights,
    )


@operation
def mse(outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
    """The mean of `(outputs - targets) ** 2`."""
    return _apply_elementwise_loss(SQUARED_ERROR, outputs, targets, weights)


@operation
def mae(outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
    """The mean of `abs(outputs - targets)`."""
    return _apply_elementwise_loss(ABSOLUTE_ERROR, outputs, targets, weights)


@operation
def huber(outputs: Tensor, targets: Tensor, weights: Tensor | None = None, *, delta: float = 1.0) -> Value:
    """The mean of `error ** 2 / 2` up to `delta`, and of `delta * (abs(error) - delta / 2)` beyond."""
    return _apply_elementwise_loss(
        HUBER, outputs, targets, weights, delta=validate_float("delta", delta, 1e-30)
    )


@operation
def ctc(logits: Tensor, targets: Tensor, weights: Tensor | None = None, *, blank: int = -1) -> Value:
    """The negative log-likelihood of each row's labels over all alignments, divided by the label count.

    `logits` are (N, T, classes + 1), and `blank` is the extra class. `targets` is a list of label
    sequences, or (N, U) with -1 after each row's labels. A row that no alignment fits scores infinity.
    """
    x = _convert_to_logits(logits, SOFTMAX)
    if isinstance(targets, list):
        targets = unpack_rows(pad_labels(convert_to_rows("targets", targets)))
    labels = convert_to_value(targets, "targets")
    if x.ndim != 3 or labels.ndim != 2 or labels.shape[0] != x.shape[0]:
        raise create_value_error(
            "expected logits of shape (rows, steps, classes + 1) and targets of shape (rows, labels), "
            f"got {x.shape} and {labels.shape}"
        )
    classes = int(x.shape[-1])
    require_trace().add_constraint(labels, ValueConstraint(classes, "labels", PADDING))
    blank = validate_integer("blank", blank, -classes, classes) % classes
    node = CTC(
        {"x": x, "targets": cast_to_int32(labels).view((*labels.shape, 1))},
        {"scores": x.shape[:1], "gradient": x.shape},
        blank=blank,
    )
    return compute_weighted_mean(node.outputs["scores"], weights)


def get_activation_input(outputs: Value, op: Op) -> Value | None:
    """Return the input of the softmax or sigmoid `op`, if that op produces `outputs`."""
    node = outputs.get_producer(op)
    if node is None or (op is SOFTMAX and node.outputs["y"].shape[-1:] != outputs.shape[-1:]):
        return None
    return node.inputs["x"].view(outputs.shape)


def _convert_to_logits(tensor: Tensor, op: Op) -> Value:
    """Skip a final activation `op`: the loss of its input is the intended one, and is numerically stable."""
    outputs = convert_to_value(tensor, "logits")
    logits = get_activation_input(outputs, op)
    return outputs if logits is None else logits


def pad_labels(rows: Rows) -> Rows:
    """Replace each empty label sequence in `rows` by `PADDING`, since a tensor cannot be empty."""
    if not isinstance(rows, Ragged):
        return np.full((len(rows), 1), PADDING) if rows.shape[1:] == (0,) else rows
    signed_labels = rows.values.astype(np.result_type(rows.values, np.int8))
    return Ragged(
        np.insert(signed_labels, rows.starts[:-1][rows.lengths == 0], PADDING, 0), np.maximum(rows.lengths, 1)
    )


def compute_weighted_mean(scores: Value, weights: Tensor | None) -> Value:
    column = scores.view((*scores.shape, 1))
    return _apply_loss(WEIGHTED_MEAN, column, column, weights)


# Each count below has a first axis of 2: its float32 value, and the rounding residual to add in float64.


def count_correct(outputs: Value, targets: Value, weights: Value | None, top: int) -> Value:
    """Return the weighted counts of the targets among the `top` largest outputs, and of all targets."""
    if has_labels("accuracy", outputs, targets):
        targets = cast_to_int32(targets)
    inputs = _create_loss_inputs(outputs, targets, weights)
    return ACCURACY(inputs, {"sums": (2, 2)}, top=float(top)).outputs["sums"]


def count_correct_binary(outputs: Value, targets: Value, weights: Value | None, threshold: float) -> Value:
    inputs = _create_loss_inputs(*pair_targets("accuracy", outputs, targets), weights)
    return BINARY_ACCURACY(inputs, {"sums": (2, 2)}, threshold=threshold).outputs["sums"]


def count_by_class(predicted: Value, actual: Value, weights: Value | None, class_count: int) -> Value:
    """Count the true positives, predictions and occurrences of each class, from class indices."""
    inputs = {
        "predicted": cast_to_int32(predicted),
        "actual": cast_to_int32(actual),
        "weights": None if weights is None else broadcast_weights(weights, predicted.shape),
    }
    return CLASS_COUNTS(inputs, {"counts": (2, 3, class_count)}, classes=class_count).outputs["counts"]


def count_by_indicator(predicted: Value, actual: Value, weights: Value | None) -> Value:
    """Like `count_by_class`, from a 0 or 1 for each class on the last axis. One column has two classes."""
    column_count = int(predicted.shape[-1])
    inputs = {
        "predicted": predicted,
        "actual": actual,
        "weights": None if weights is None else broadcast_weights(weights, predicted.shape[:-1]),
    }
    class_count = max(column_count, 2)
    shapes = {"counts": (2, 3, class_count)}
    return INDICATOR_COUNTS(inputs, shapes, classes=class_count, is_multilabel=column_count > 1).outputs[
        "counts"
    ]
