"""ROC AUC and average precision, which need the scores of all rows."""

import math
from collections.abc import Sequence

import numpy as np

from .. import ops
from ..base.arrays import Array
from ..graph.nodes import Value
from ..ops.losses import pair_targets
from .activations import get_final_activation, get_logits
from .class_metrics import _ClassMetric, get_binary_scores, get_labels, has_exclusive_classes
from .metrics import Metric, get_row_weights
from .targets import OutputBatch


def _compute_log_odds(logits: Value) -> Value:
    """Return `log(p / (1 - p))` for `p = softmax(logits)`, without rounding `p` to 0 or 1."""
    is_top = ops.argmax(logits)[..., None] == np.arange(int(logits.shape[-1]))
    top = ops.max(logits, -1, keepdims=True)
    others = ops.where(is_top, -math.inf, logits)
    second = ops.max(others, -1, keepdims=True)
    top_odds = top - second - ops.log(ops.sum(ops.exp(others - second), -1, keepdims=True))
    ratios = ops.exp(logits - top)
    other_odds = logits - top - ops.log(ops.sum(ratios, -1, keepdims=True) - ratios)
    return ops.where(is_top, top_odds, other_odds)


class _RankingMetric(_ClassMetric):
    """The one-vs-rest mean over the classes with both positive and negative rows, or NaN if none has both."""

    _keeps_rows = True

    def __init__(self, name: str) -> None:
        self.name = name

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        if not has_exclusive_classes(batch):
            scores, actual = pair_targets(self.name, get_binary_scores(batch), batch.targets)
            return [ops.concatenate([scores, actual, get_row_weights(scores, batch.weights)])]
        scores, labels = get_logits(batch.outputs), get_labels(self.name, batch)
        first_class = 1 if scores.shape[-1] == 2 else 0
        if (get_final_activation(batch.outputs) or batch.spec.activation) == "softmax":
            scores = scores - scores[..., :1] if first_class else _compute_log_odds(scores)
        actual = labels[..., None] == np.arange(first_class, int(scores.shape[-1]))
        return [ops.concatenate([scores[..., first_class:], actual, get_row_weights(scores, batch.weights)])]

    def _compute_terms(self, *statistics: Array) -> Array:
        return statistics[0].reshape(-1, statistics[0].shape[-1])

    def _compute_result(self, sums: Array) -> float:
        rows = sums[sums[:, -1] > 0]
        class_count, weights = rows.shape[1] // 2, rows[:, -1].astype(np.float64)
        areas = [
            self._compute_area(rows[:, index], rows[:, class_count + index] > 0.5, weights)
            for index in range(class_count)
        ]
        defined_areas = [area for area in areas if area is not None]
        return float(np.mean(defined_areas)) if defined_areas else math.nan

    def _compute_area(self, scores: Array, is_positive: Array, weights: Array) -> float | None:
        if is_positive.all() or not is_positive.any():
            return None
        order = np.argsort(-scores)
        # Equal scores share one threshold.
        thresholds = np.append(np.flatnonzero(scores[order[1:]] != scores[order[:-1]]), len(order) - 1)
        true_positives, false_positives = (
            np.append(0, (weights * mask)[order].cumsum()[thresholds]) for mask in (is_positive, ~is_positive)
        )
        if self.name == "roc_auc":
            area = np.diff(false_positives) @ (true_positives[1:] + true_positives[:-1])
            return float(area / (2 * true_positives[-1] * false_positives[-1]))
        precisions = true_positives[1:] / (true_positives[1:] + false_positives[1:])
        return float(np.diff(true_positives) @ precisions / true_positives[-1])


RANKING_METRICS: list[Metric] = [_RankingMetric("roc_auc"), _RankingMetric("average_precision")]
