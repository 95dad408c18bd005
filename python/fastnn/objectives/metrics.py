"""The base class of metrics."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import SupportsFloat

import numpy as np

from ..base.arrays import Array
from ..base.config import Configured, get_signature
from ..graph.nodes import Value
from ..ops.losses import broadcast_weights, get_total_weight
from .array_metrics import decode_records, encode_record, trace_arrays
from .losses import align_targets, average_scores
from .reducers import MeanReducer
from .targets import OutputBatch, OutputSpec, Targets


def _convert_to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class Metric(Configured, MeanReducer):
    """A logged value. Subclasses write `forward` if it is a mean over the rows, and else `compute_score`.

    `name` is its key in the logs, by default the class name in snake case. `higher_is_better` tells
    `EarlyStopping`, `Checkpoint` and `ReduceOnPlateau` which direction is an improvement. If it is None,
    they need a `mode`.

    >>> import numpy as np, fastnn as nn
    >>> class MaxError(nn.Metric):
    ...     higher_is_better = False
    ...
    ...     def forward(self, outputs, targets):
    ...         return nn.ops.max(abs(outputs - targets), axis=-1)
    >>> model = nn.Sequential(nn.ReLU())
    >>> model.evaluate(np.ones((1, 2)), np.array([[1, 4]]), loss="mae", metrics=[MaxError()])
    {'loss': 1.5, 'max_error': 3.0}
    """

    name: str = "metric"
    higher_is_better: bool | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.name == Metric.name:
            cls.name = _convert_to_snake_case(cls.__name__)
        if cls.compute_score is not Metric.compute_score:
            cls._keeps_rows = True

    def forward(self, outputs: Value, targets: Value) -> Value:
        """Return a score for each row, time step or value, written in `fastnn.ops`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define forward(outputs, targets) or compute_score(targets, outputs)"
        )

    def compute_score(self, targets: Array, outputs: Array) -> float:
        """Return the value from NumPy arrays of all rows. For weighted data, also take `sample_weight`."""
        raise NotImplementedError(f"{type(self).__name__} defines no compute_score(targets, outputs)")

    def _get_score_function(self) -> Callable[..., object] | None:
        return None if type(self).compute_score is Metric.compute_score else self.compute_score

    def _trace_statistics(self, batch: OutputBatch) -> Sequence[Value]:
        if (function := self._get_score_function()) is not None:
            if not _accepts_arguments(function):
                raise TypeError(
                    f"the metric {self.name!r} must take (targets, outputs), but it takes "
                    f"{get_signature(function)}"
                )
            return trace_arrays(batch)
        scores = self.forward(batch.outputs, align_targets(batch.outputs, batch.targets))
        if not isinstance(scores, Value) or not scores.ndim:
            raise ValueError(f"the metric {self.name!r} must return a score for each row, got {scores!r}")
        mean = average_scores(f"the metric {self.name!r}", scores, batch.outputs, batch.weights)
        return mean, get_total_weight(mean, batch.outputs)

    def _compute_terms(self, *statistics: Array) -> Array:
        return encode_record(statistics) if self._keeps_rows else super()._compute_terms(*statistics)

    def _compute_result(self, sums: Array) -> float:
        if (function := self._get_score_function()) is None:
            return super()._compute_result(sums)
        outputs, targets, weights = decode_records(sums)
        if not len(outputs):  # all targets are ignored
            return math.nan
        if weights is not None and _takes_weights(function):
            function = partial(function, sample_weight=weights)
        try:
            score = function(targets, outputs)
        except Exception as error:
            error.add_note(
                f"The metric {self.name!r} got targets of shape {targets.shape}, and the last layer's "
                f"outputs of shape {outputs.shape}."
            )
            raise
        if not isinstance(score, SupportsFloat) or np.asarray(score).ndim:
            raise TypeError(f"the metric {self.name!r} must return one number, got {score!r:.80}")
        return float(score)

    def _require_weight_support(self) -> None:
        if (function := self._get_score_function()) is not None and not _takes_weights(function):
            raise TypeError(
                f"the data has a sample_weight, but the metric {self.name!r} has no parameter of that name: "
                "expected (targets, outputs, sample_weight=None)"
            )

    def _check_targets(self, targets: Targets, spec: OutputSpec) -> None:
        """Raise for targets that are valid for the loss, but not for this metric."""


class _FunctionMetric(Metric):
    """Wraps a function of all targets and outputs. A model file omits it."""

    _keeps_rows = True

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        while isinstance(function, partial):
            function = function.func
        self.name = getattr(function, "__name__", _convert_to_snake_case(type(function).__name__)).strip("<>")

    def _get_score_function(self) -> Callable[..., object]:
        return self.function


def _accepts_arguments(function: Callable[..., object], **keywords: None) -> bool:
    try:
        get_signature(function).bind(None, None, **keywords)
    except TypeError:
        return False
    return True


def _takes_weights(function: Callable[..., object]) -> bool:
    return _accepts_arguments(function, sample_weight=None)


def get_row_weights(x: Value, weights: Value | None) -> Value:
    """Return a weight for each vector along the last axis of `x`, with a last axis of size 1."""
    return broadcast_weights(weights, x.shape[:-1]).view((*x.shape[:-1], 1))
