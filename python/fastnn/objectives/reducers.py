"""Reduces the statistics of each step to logged values, in step order and in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import ClassVar

import numpy as np

from .. import _native
from ..base.arrays import Array

# For each logged name, the sum of its terms or, if its reducer keeps rows, those rows in chunks.
type Sums = dict[str, tuple[Array, ...]]

GRADIENT_NORM_PREFIX = "gradient_norm/"


class Reducer:
    """Computes a logged value. By default it is a ratio, and the statistics of a step are its two parts."""

    higher_is_better: bool | None = False  # None if it is unknown
    # Whether the statistics have an entry for each row, all of which `_compute_result` needs.
    _keeps_rows: ClassVar[bool] = False

    def _compute_terms(self, *statistics: Array) -> Array:
        """Return a row of summands for each step, from statistics whose first axis runs over the steps."""
        return np.concatenate([part.reshape(len(part), -1) for part in statistics], axis=1)

    def _compute_result(self, sums: Array) -> float:
        return float(sums[0] / sums[1]) if sums[1] else 0.0


class MeanReducer(Reducer):
    """The statistics of a step are a mean and its weight, which defaults to 1."""

    def _compute_terms(self, *statistics: Array) -> Array:
        mean, weight = statistics if len(statistics) > 1 else (statistics[0], np.ones(len(statistics[0])))
        return np.array([mean * weight, weight]).T


MEAN = MeanReducer()


@dataclass(frozen=True)
class LogLayout:
    """Maps the results of a Program to logged values."""

    # For each name, its reducer and the indices of its statistics among the results.
    entries: Mapping[str, tuple[Reducer, range]] = field(default_factory=dict)
    # The weight in the total loss of each entry that is a part of it.
    loss_weights: Mapping[str, float] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(["loss", *self.entries]))

    @property
    def keeps_rows(self) -> bool:
        return any(reducer._keeps_rows for reducer, _ in self.entries.values())

    def find_invalid_loss(self, results: Sequence[Array], step_count: int) -> int | None:
        """Return the index of the first of `step_count` steps whose loss is not finite."""
        losses = [results[self.entries[name][1][0]][:step_count] for name in self.loss_weights]
        if all(_native.find_invalid(loss, 0, 0) < 0 for loss in losses):
            return None
        return int(np.isfinite(np.array(losses)).all(axis=0).argmin())

    def exclude_row_metrics(self) -> LogLayout:
        entries = {name: entry for name, entry in self.entries.items() if not entry[0]._keeps_rows}
        return LogLayout(entries, self.loss_weights)


class MetricAccumulator:
    """The sums behind each logged value.

    They are added in step order, so run boundaries do not affect them.
    """

    def __init__(self, layout: LogLayout, sums: Sums | None = None) -> None:
        self.sums = sums or {}  # replaced and never mutated, so that others can hold it
        self._layout = layout

    def add_results(
        self, layout: LogLayout, results: Sequence[Array], epoch_count: int = 1, name_prefix: str = ""
    ) -> list[MetricAccumulator]:
        """Add the results of a run to the values whose names begin with `name_prefix`.

        The run may consist of `epoch_count` whole epochs, unless a reducer keeps rows. This accumulator then
        holds the last epoch, and one for each earlier epoch is returned.
        """
        self._layout = layout
        last_sums = self.sums = dict(self.sums)
        earlier_epochs = [MetricAccumulator(layout) for _ in range(epoch_count - 1)]
        for name, (reducer, indices) in layout.entries.items():
            if not name.startswith(name_prefix):
                continue
            previous = last_sums.get(name, ())
            if reducer._keeps_rows:
                last_sums[name] = (*previous, reducer._compute_terms(*[results[i] for i in indices]))
                continue
            terms = reducer._compute_terms(*[results[i].astype(np.float64) for i in indices])
            if previous:
                terms[0] += previous[0]
            totals = np.add.accumulate(terms.reshape(epoch_count, -1, terms.shape[1]), axis=1)
            last_sums[name] = (totals[-1, -1],)
            for epoch, accumulator in enumerate(earlier_epochs):
                accumulator.sums[name] = (totals[epoch, -1],)
        return earlier_epochs

    def merge_ranks(self, sums_by_rank: Sequence[Sums]) -> MetricAccumulator:
        """Return an accumulator over all ranks. A rank that had no rows has no sums."""
        if len(sums_by_rank) == 1:
            return self
        merged = {}
        for name, (reducer, _) in self._layout.entries.items():
            if parts := tuple(part for sums in sums_by_rank for part in sums.get(name, ())):
                merged[name] = parts if reducer._keeps_rows else (reduce(np.add, parts),)
        return MetricAccumulator(self._layout, merged)

    def compute_logs(self, *, skips_row_metrics: bool = False) -> dict[str, float]:
        """Return each logged value. `skips_row_metrics` omits those that need a pass over all rows."""
        logs = {
            name: reducer._compute_result(np.concatenate(parts) if len(parts) > 1 else parts[0])
            for name, (reducer, _) in self._layout.entries.items()
            if (parts := self.sums.get(name)) and not (skips_row_metrics and reducer._keeps_rows)
        }
        loss_weights = self._layout.loss_weights.items()
        return {
            "loss": math.fsum([logs.get(name, math.nan) * weight for name, weight in loss_weights]),
            **logs,
        }
