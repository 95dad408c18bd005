"""Regression metrics, which stay accurate for targets that are far from zero."""

import math
from collections.abc import Sequence

import numpy as np

from .. import ops
from ..base.arrays import Array
from ..graph.nodes import Value
from ..layers.trace_context import split_output
from ..ops.losses import get_total_weight, pair_targets
from ..ops.residuals import MAX_OFFSET_RATIO, subtract_offset
from .activations import convert_to_probabilities
from .metrics import Metric, get_row_weights
from .reducers import Reducer
from .targets import OutputBatch

_OFFSET_SAMPLE_ROWS = 64


def _get_regression_pair(name: str, batch: OutputBatch) -> tuple[Value, Value]:
    """Return outputs and targets, minus a common offset where float32 could not resolve their difference."""
    outputs, mean = split_output(convert_to_probabilities(batch.outputs, batch.spec.activation))
    outputs, targets = pair_targets(name, outputs, batch.targets)
    if mean is not None:
        return outputs, subtract_offset(targets, mean)
    if batch.offset is None:
        return outputs, targets
    offset = np.array(batch.offset, np.float32)
    if outputs.shape[-1] == 1 and len(offset) > 1:  # the columns of the targets are time steps or pixels
        offset = offset[:1]
    return outputs - offset, subtract_offset(targets, offset)


def find_offset(targets: Array) -> tuple[float, ...] | None:
    """Return a round number near each column of `targets`, if any column is far from zero for its range."""
    rows = targets[:: len(targets) // _OFFSET_SAMPLE_ROWS + 1]
    rows = rows.reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1)
    low, high = rows.min(axis=0).astype(np.float64), rows.max(axis=0)
    if not np.isfinite(low).all() or not np.isfinite(high).all():
        return None
    is_far = (abs(low) > MAX_OFFSET_RATIO * (high - low)) & (high > low)
    if not is_far.any():
        return None
    # Rounded, so that similar data share a Program.
    grid = 2 ** np.ceil(np.log2(np.where(is_far, high - low, 1)) + 2)
    return tuple(np.where(is_far, np.round(low / grid) * grid, 0).tolist())


def sum_columns(x: Value) -> Value:
    int(x.shape[-1])  # records a guard, since the results of all steps must have one size
    return ops.sum(x, range(x.ndim - 1))


class _MeanError(Metric):
    """The metrics "mae", "mse" and "rmse"."""

    higher_is_better = False

    def __init__(self, name: str) -> None:
        self.name = name

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        outputs, targets = _get_regression_pair(self.name, batch)
        mean = (ops.mae if self.name == "mae" else ops.mse)(outputs, targets, batch.weights)
        return mean, get_total_weight(mean, outputs)

    def _compute_result(self, sums: Array) -> float:
        mean = super()._compute_result(sums)
        return math.sqrt(mean) if self.name == "rmse" else mean


def trace_moments(x: Value, weights: Value | None) -> list[Value]:
    """Return the statistics for `MomentReducer`. They are centered on the batch's mean, for precision."""
    row_weights = get_row_weights(x, weights)
    total_weight = sum_columns(row_weights)
    center = sum_columns(x * row_weights) / ops.maximum(total_weight, 1e-37)
    deviations = (x - center) * row_weights
    return [total_weight, center, sum_columns(deviations), sum_columns(deviations * (x - center))]


class MomentReducer(Reducer):
    def _compute_terms(self, *statistics: Array) -> Array:
        """Return the total weight, each column's sum and sum of squares, and any further statistics."""
        weight, center, deviation, squares, *others = statistics
        sums = deviation + weight * center
        return Reducer._compute_terms(
            self, weight, sums, squares + center * (2 * deviation + weight * center), *others
        )


class _R2(MomentReducer, Metric):
    """The coefficient of determination, averaged over the columns."""

    name = "r2"
    higher_is_better = True

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        outputs, targets = _get_regression_pair(self.name, batch)
        errors = sum_columns((targets - outputs) ** 2 * get_row_weights(outputs, batch.weights))
        return [*trace_moments(targets, batch.weights), errors]

    def _compute_result(self, sums: Array) -> float:
        target_sums, square_sums, errors = sums[1:].reshape(3, -1)
        variation = square_sums - target_sums**2 / (sums[0] or 1)
        is_constant = variation <= 1e-14 * square_sums
        scores = np.where(is_constant, errors == 0, 1 - errors / np.where(is_constant, 1, variation))
        return float(scores.mean())


REGRESSION_METRICS: list[Metric] = [_MeanError("mae"), _MeanError("mse"), _MeanError("rmse"), _R2()]
