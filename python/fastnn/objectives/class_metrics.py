"""Classification metrics, as scikit-learn defines them."""

import math
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from .. import ops
from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array, ValueConstraint, check_values
from ..graph.nodes import Value
from ..ops import losses
from .activations import get_final_activation, get_logits
from .losses import CrossEntropy
from .metrics import Metric
from .reducers import Reducer
from .targets import OutputBatch, OutputSpec, Targets


def has_exclusive_classes(batch: OutputBatch) -> bool:
    """Whether the outputs select one of several classes. Otherwise each is an independent binary decision."""
    shape, spec = batch.outputs.shape, batch.spec
    activation = (
        spec.activation if spec.activation or spec.is_regression else get_final_activation(batch.outputs)
    )
    return len(shape) > 1 and shape[-1] > 1 and activation != "sigmoid"


def get_labels(name: str, batch: OutputBatch) -> Value:
    if losses.has_labels(name, batch.outputs, batch.targets):
        return batch.targets.view(batch.outputs.shape[:-1])
    return ops.argmax(batch.targets)


def get_binary_scores(batch: OutputBatch) -> Value:
    """Return the logits of a final sigmoid, which rounds to 1 from a logit of 17 on, or else the outputs."""
    return get_logits(batch.outputs) if get_final_activation(batch.outputs) == "sigmoid" else batch.outputs


class _ClassMetric(Metric):
    higher_is_better = True
    threshold: float | None = None

    def _get_decision_boundary(self, batch: OutputBatch) -> float:
        """Return the value of `get_binary_scores` above which the prediction is positive."""
        threshold = 0.5 if self.threshold is None else self.threshold
        activation = get_final_activation(batch.outputs)
        if activation == "softmax" or (activation is None and batch.spec.is_regression):
            return threshold
        if activation is None and batch.spec.activation is None:
            raise ValueError(
                f"the metric {self.name!r} cannot tell whether the output is a logit or a probability: "
                "end the model in Sigmoid, or use a Loss whose activation is 'sigmoid'"
            )
        return math.log(threshold / (1 - threshold))

    def _reject_binary_outputs(self, batch: OutputBatch) -> NoReturn:
        raise ValueError(
            f"the metric {self.name!r} needs outputs that pick one of several classes, got binary "
            f"outputs of shape {batch.outputs.shape}"
        )

    def _set_threshold(self, threshold: float | None) -> None:
        self.threshold = None if threshold is None else validate_float("threshold", threshold, 1e-30, 1)

    def _is_multiclass(self, batch: OutputBatch) -> bool:
        if has_exclusive_classes(batch) and self.threshold is not None:
            raise ValueError(
                f"threshold={self.threshold} of {self.name!r} needs sigmoid outputs, but these pick one of "
                f"{batch.outputs.shape[-1]} classes"
            )
        return has_exclusive_classes(batch)

    def _check_targets(self, targets: Targets, spec: OutputSpec) -> None:
        if spec.activation is not None or (not spec.is_regression and targets.activation == "sigmoid"):
            return
        try:
            if (
                len(targets.output_shape) == 1
                or not isinstance(last_size := targets.output_shape[-1], int)
                or last_size == 1
            ):
                check_values(targets.name, targets.values, ValueConstraint(2, "labels"))
            else:
                CrossEntropy().check_targets(targets)
        except ValueError as error:
            error.args = (
                f"the metric {self.name!r} needs classes as targets: {error.args[0]}",
                *error.args[1:],
            )
            raise


class Accuracy(_ClassMetric):
    """The fraction of targets whose class is the most probable, or among the `top` most probable.

    A sigmoid output is positive above `threshold`, by default 0.5, and each one is counted separately.
    """

    def __init__(self, *, top: int = 1, threshold: float | None = None) -> None:
        self.top = validate_integer("top", top)
        self.name = "accuracy" if top == 1 else f"top_{top}_accuracy"
        self._set_threshold(threshold)

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        if self._is_multiclass(batch):
            return [losses.count_correct(get_logits(batch.outputs), batch.targets, batch.weights, self.top)]
        if self.top > 1:
            self._reject_binary_outputs(batch)
        return [
            losses.count_correct_binary(
                get_binary_scores(batch), batch.targets, batch.weights, self._get_decision_boundary(batch)
            )
        ]

    def _compute_terms(self, *statistics: Array) -> Array:
        return statistics[0][:, 0] + statistics[0][:, 1]


class _ConfusionMetric(_ClassMetric):
    """A ratio of each class's true positives, predictions and occurrences. 0 / 0 is zero.

    One sigmoid output is a negative and a positive class. Several are one class each.
    """

    _base_name: str
    _is_binary_by_default = True

    def __init__(self, *, average: str | None = None, threshold: float | None = None) -> None:
        if average not in (None, "macro", "micro", "weighted"):
            raise ValueError(f"average must be 'macro', 'micro', 'weighted' or None, got {average!r}")
        self.average = average
        self.name = self._base_name if average is None else f"{average}_{self._base_name}"
        self._set_threshold(threshold)

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        is_multilabel = False
        if self._is_multiclass(batch):
            class_count = int(batch.outputs.shape[-1])
            predicted, actual = ops.argmax(get_logits(batch.outputs)), get_labels(self.name, batch)
            counts = losses.count_by_class(predicted, actual, batch.weights, class_count)
        else:
            scores, targets = losses.pair_targets(self.name, get_binary_scores(batch), batch.targets)
            predicted, actual = scores > self._get_decision_boundary(batch), targets > 0.5
            is_multilabel = scores.shape[-1] > 1
            counts = losses.count_by_indicator(predicted, actual, batch.weights)
        return [ops.broadcast_to(float(not is_multilabel), (1,)), counts]

    def _compute_terms(self, *statistics: Array) -> Array:
        is_exclusive, counts = statistics
        return Reducer._compute_terms(self, is_exclusive, counts[:, 0] + counts[:, 1])

    def _get_ratio_terms(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def _compute_result(self, sums: Array) -> float:
        is_exclusive, counts = sums[0] > 0, sums[1:].reshape(3, -1)
        if self.average == "micro":
            counts = counts.sum(axis=1, keepdims=True)
        elif self.average is None and self._is_binary_by_default and is_exclusive and counts.shape[1] == 2:
            counts = counts[:, 1:]
        elif is_exclusive:
            counts = counts[:, self._select_classes(counts)]
        numerators, denominators = self._get_ratio_terms(*counts)
        weights = counts[2] if self.average == "weighted" else np.ones(counts.shape[1])
        return float(
            (numerators / np.where(denominators > 0, denominators, 1)) @ weights / (weights.sum() or 1)
        )

    def _select_classes(self, counts: Array) -> Array:
        """Return the indices of the classes that enter the mean."""
        return np.flatnonzero(counts[1] + counts[2] > 0)


class Precision(_ConfusionMetric):
    """The fraction of a class's predictions that are correct.

    With two classes it is that of the second. Otherwise it is the "macro" mean over the classes that occur or
    are predicted. `average` asks for that mean, one "weighted" by occurrences, or the "micro" ratio of sums.
    A sigmoid output is positive above `threshold`, by default 0.5.
    """

    _base_name = "precision"

    def _get_ratio_terms(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return true_positives, predicted


class Recall(_ConfusionMetric):
    """The fraction of a class's occurrences that are predicted, averaged as `Precision` is."""

    _base_name = "recall"

    def _get_ratio_terms(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return true_positives, actual


class F1(_ConfusionMetric):
    """The harmonic mean of a class's precision and recall, averaged as `Precision` is."""

    _base_name = "f1"

    def _get_ratio_terms(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return 2 * true_positives, predicted + actual


class IoU(_ConfusionMetric):
    """Intersection over union of a class's predictions and occurrences, averaged as `Precision` is."""

    _base_name = "iou"

    def _get_ratio_terms(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return true_positives, predicted + actual - true_positives


class _BalancedAccuracy(Recall):
    _base_name = "balanced_accuracy"
    _is_binary_by_default = False

    def _select_classes(self, counts: Array) -> Array:
        return np.flatnonzero(counts[2] > 0)


class _Perplexity(_ClassMetric):
    """The exponential of the mean cross-entropy, without label smoothing or class weights."""

    name = "perplexity"
    higher_is_better = False

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        if not has_exclusive_classes(batch):
            self._reject_binary_outputs(batch)
        mean = ops.cross_entropy(batch.outputs, batch.targets, batch.weights)
        return mean, losses.get_total_weight(mean, batch.outputs)

    def _compute_result(self, sums: Array) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super()._compute_result(sums)))


CLASS_METRICS: list[Metric] = [
    Accuracy(),
    _Perplexity(),
    _BalancedAccuracy(),
    *(
        metric_class(average=average)
        for metric_class in (Precision, Recall, F1, IoU)
        for average in (None, "macro", "micro", "weighted")
    ),
]
