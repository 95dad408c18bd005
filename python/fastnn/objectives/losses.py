"""Losses as `fit` takes them: by name, as objects, or as functions."""

from collections.abc import Callable
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np

from .. import ops
from ..base.arguments import validate_float, validate_integer
from ..base.arrays import InvalidValueError
from ..base.config import Configured
from ..graph.dtypes import MAX_INT32
from ..graph.nodes import Value
from ..ops.calling import Tensor, convert_to_value, operation
from ..ops.losses import (
    PADDING,
    broadcast_weights,
    compute_weighted_mean,
    drop_ignored,
    has_labels,
    validate_ignore_label,
)
from ..ops.norms import normalize_rows
from .activations import Activation, find_inner_activation, get_final_activation, get_logits
from .augmentation import remove_padding_mask
from .targets import Targets


def align_targets(outputs: Value, targets: Value) -> Value:
    """Give `targets` the shape of `outputs` if they differ only by a last axis of size 1."""
    is_alignable = outputs.shape == (*targets.shape, 1) or targets.shape == (*outputs.shape, 1)
    return targets.view(outputs.shape) if is_alignable else targets


def average_scores(name: str, scores: object, outputs: Value, weights: Tensor | None) -> Value:
    """Return the weighted mean of the `scores` that the loss or metric `name` has computed for `outputs`."""
    if not isinstance(scores, Value) or scores.shape[:1] not in ((), outputs.shape[:1]):
        raise ValueError(f"{name} must return a score for each row, or a scalar, got {scores!r}")
    if isinstance(weights, Value) and scores.ndim < weights.ndim:
        weights = remove_padding_mask(name, weights)
    if scores.ndim:
        return compute_weighted_mean(
            scores, None if weights is None else broadcast_weights(weights, scores.shape)
        )
    if weights is not None:
        raise ValueError(
            f"{name} returns one number for the batch, so it cannot apply sample_weight, class_weight or "
            "ignore_label: return a score for each row"
        )
    return scores


class Loss(Configured):
    """The weighted mean over a batch of a score for each target. Subclasses write `forward`.

    A subclass that takes logits sets `activation` to "softmax" or "sigmoid". It then trains through a final
    layer of that kind, takes string labels and class weights, and gives `predict_proba` its meaning.
    """

    activation: Activation = None
    is_regression: ClassVar[bool] = False
    pads_targets: ClassVar[bool] = False
    embeds_targets: ClassVar[bool] = False
    ignore_label: int | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls) and "__call__" not in vars(cls):  # instead of a built-in loss's kernel
            cls.__call__ = Loss.__call__  # type: ignore[method-assign]

    def forward(self, outputs: Value, targets: Value) -> Value:
        """Return a score for each row, time step or value, or one for the batch, written in `fastnn.ops`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(outputs, targets)")

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return operation(self._compute_mean)(outputs, targets, weights)

    def _compute_mean(self, outputs: Tensor, targets: Tensor, weights: Tensor | None) -> Value:
        outputs, targets = convert_to_value(outputs, "outputs"), convert_to_value(targets, "targets")
        if self.ignore_label is not None:
            targets, weights = drop_ignored(
                outputs, targets, weights, self.ignore_label, are_class_indices=self.activation == "softmax"
            )
        name = self._get_name()
        if self.activation == "softmax" and not self.pads_targets and has_labels(name, outputs, targets):
            targets = targets.view(outputs.shape[:-1])
        else:
            targets = align_targets(outputs, targets)
        scores = self.forward(self._get_logits(outputs) if self.activation else outputs, targets)
        return average_scores(name, scores, outputs, weights)

    def _get_name(self) -> str:
        return type(self).__name__

    def check_targets(self, targets: Targets) -> None:
        """Raise for targets that are invalid for this loss."""

    def _get_logits[Outputs: Tensor](self, outputs: Outputs) -> Outputs | Value:
        """Return the input of a final activation, whose loss is the same and numerically stable."""
        if not isinstance(outputs, Value):
            return outputs
        activation = get_final_activation(outputs)
        if activation is None and (inner := find_inner_activation(outputs)) is not None:
            raise ValueError(
                f"{type(self).__name__} takes logits, but the outputs are rearranged or pooled results "
                f"of a {inner}: apply it last, or omit it"
            )
        if activation not in (None, self.activation):
            matching_loss = "cross_entropy" if activation == "softmax" else "binary_cross_entropy"
            raise ValueError(
                f"the model ends in a {activation}, which does not match {type(self).__name__}: "
                f"remove that layer, or use the loss '{matching_loss}'"
            )
        return get_logits(outputs)


class _FunctionLoss(Loss):
    """Wraps a loss function. A model file cannot store one, so in a loaded model `function` is None."""

    def __init__(self, function: Callable[[Value, Value], Value] | None) -> None:
        self.function = function

    def forward(self, outputs: Value, targets: Value) -> Value:
        if self.function is None:
            raise ValueError(
                "loss is None, and the saved loss was a function, which a model file cannot hold: pass loss "
                "again"
            )
        return self.function(outputs, targets)

    def _get_name(self) -> str:
        return f"the loss {getattr(self.function, '__name__', '')}"


class CrossEntropy(Loss):
    """Softmax cross-entropy of logits against labels or class probabilities.

    `label_smoothing` is the fraction of each target that is spread evenly over all classes. Targets equal to
    `ignore_label` are excluded from the loss and from metrics.
    """

    activation = "softmax"

    def __init__(self, *, label_smoothing: float = 0.0, ignore_label: int | None = None) -> None:
        self.label_smoothing = validate_float("label_smoothing", label_smoothing, 0, 1)
        if ignore_label is not None:
            self.ignore_label = validate_ignore_label(ignore_label)

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return ops.cross_entropy(
            self._get_logits(outputs),
            targets,
            weights,
            label_smoothing=self.label_smoothing,
            ignore_label=self.ignore_label,
        )

    def check_targets(self, targets: Targets) -> None:
        if targets.are_labels:
            return
        targets.check_probabilities()
        sums = targets.values.sum(axis=-1, dtype=np.float32)
        worst_index = int(np.argmax(np.abs(sums - 1)))
        # Wide enough for probabilities that were saved with two decimals.
        if abs(sums.flat[worst_index] - 1) > 0.05:
            advice = ". For multilabel targets, use the loss 'binary_cross_entropy'"
            raise InvalidValueError.from_flat_index(
                f"the class probabilities in {targets.name} must sum to 1, but", sums, worst_index, advice
            )


class BinaryCrossEntropy(Loss):
    """The cross-entropy of each logit's sigmoid against a target in [0, 1]."""

    activation = "sigmoid"

    def __init__(self, *, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = validate_float("label_smoothing", label_smoothing, 0, 1)

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return ops.binary_cross_entropy(
            self._get_logits(outputs), targets, weights, label_smoothing=self.label_smoothing
        )

    def check_targets(self, targets: Targets) -> None:
        targets.check_probabilities()


class MeanSquaredError(Loss):
    """The mean of `(outputs - targets) ** 2`."""

    is_regression = True

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return ops.mse(outputs, targets, weights)


class MeanAbsoluteError(Loss):
    """The mean of `abs(outputs - targets)`."""

    is_regression = True

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return ops.mae(outputs, targets, weights)


class Huber(Loss):
    """The mean of `error ** 2 / 2` up to `delta`, and of `delta * (abs(error) - delta / 2)` beyond."""

    is_regression = True

    def __init__(self, *, delta: float = 1.0) -> None:
        self.delta = validate_float("delta", delta, 1e-30)

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return ops.huber(outputs, targets, weights, delta=self.delta)


class CTC(Loss):
    """Connectionist temporal classification, for sequences of labels that are not aligned with the steps.

    The model returns logits (N, T, classes + 1), of which `blank` is the extra one. Targets are a list of
    label sequences, or an array with -1 after each row's labels. A row's loss is divided by its number of
    labels. `predict_classes` decodes greedily.
    """

    activation = "softmax"
    pads_targets = True

    def __init__(self, *, blank: int = -1) -> None:
        self.blank = validate_integer("blank", blank, -MAX_INT32, MAX_INT32)

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Value:
        return ops.ctc(self._get_logits(outputs), targets, weights, blank=self.blank)

    def check_targets(self, targets: Targets) -> None:
        labels, (row_count, step_counts, class_count) = targets.values.ravel(), targets.output_shape
        lengths = np.full(row_count, len(labels) // row_count) if targets.lengths is None else targets.lengths
        starts, is_label, blank = lengths.cumsum() - lengths, labels != PADDING, self.blank % class_count
        has_predecessor = is_label.copy()  # a label that is not the first of its row
        has_predecessor[starts] = False
        violations = {
            f"the blank, {blank}, cannot be a label in {targets.name}, but": labels == blank,
            f"no label in {targets.name} may follow a -1, but": has_predecessor & ~np.roll(is_label, 1),
        }
        for message, is_invalid in violations.items():
            if is_invalid.any():
                raise InvalidValueError.from_flat_index(message, targets.values, int(is_invalid.argmax()))
        is_repeated = has_predecessor & (labels == np.roll(labels, 1))
        min_steps = np.add.reduceat(is_label.astype(np.int64) + is_repeated, starts)
        if (min_steps > step_counts).any():
            row = int(np.argmax(min_steps > step_counts))
            raise InvalidValueError(
                f"CTC needs a time step of the output for each label in {targets.name}, and one between "
                "equal labels, but",
                (row if targets.lengths is None else int(starts[row]),),
                f"{np.broadcast_to(step_counts, min_steps.shape)[row]} steps and needs {min_steps[row]}",
            )


class Contrastive(Loss):
    """In-batch negatives (Henderson et al. 2017): each row of `y` is an input that matches that row of `x`.

    The model embeds both. The loss is the cross-entropy of `scale` times the cosine similarities between a
    row of `x` and all rows of `y` in its batch.
    """

    embeds_targets = True

    def __init__(self, *, scale: float = 20.0) -> None:
        self.scale = validate_float("scale", scale, 1e-30)

    def forward(self, outputs: Value, targets: Value) -> Value:
        if outputs.ndim != 2 or targets.shape != outputs.shape:
            raise ValueError(
                "Contrastive needs embeddings of one shape (rows, features) for x and y, got "
                f"{outputs.shape} and {targets.shape}"
            )
        anchors, candidates = normalize_rows(outputs) * self.scale, normalize_rows(targets)
        logits = (anchors[None] @ ops.transpose(candidates[None], (0, 2, 1)))[0]
        max_logits = ops.stop_gradient(ops.max(logits, axis=1))
        log_sums = ops.log(ops.sum(ops.exp(logits - max_logits[:, None]), axis=1))
        return log_sums + (max_logits - ops.sum(anchors * candidates, axis=1))


# Every model shares these objects, so that Programs that were traced with one are reused.
_LOSSES_BY_NAME: dict[str, Loss] = {
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
    "mse": MeanSquaredError(),
    "mae": MeanAbsoluteError(),
    "huber": Huber(),
    "ctc": CTC(),
    "contrastive": Contrastive(),
}


# A function or bound method keeps one wrapper, so that passing it again causes no new trace.
_function_losses: WeakValueDictionary[tuple[int, int], _FunctionLoss] = WeakValueDictionary()


def convert_to_loss(loss: object) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"loss must be an object, not a class: pass {loss.__name__}()")
    if callable(loss):
        key = id(getattr(loss, "__self__", None)), id(getattr(loss, "__func__", loss))
        return _function_losses.setdefault(key, _FunctionLoss(loss))
    if not isinstance(loss, str) or loss not in _LOSSES_BY_NAME:
        raise ValueError(f"loss must be one of {list(_LOSSES_BY_NAME)}, a Loss or a function, got {loss!r}")
    return _LOSSES_BY_NAME[loss]
