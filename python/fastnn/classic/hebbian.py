"""Hebb's rule (1949), and Oja's (1982)."""

from typing import cast

import numpy as np

from .. import ops
from ..base.arguments import validate_choice, validate_integer
from ..base.arrays import Array, FloatArray
from ..data.schema import Schema
from ..data.sources import DataSource
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape, count_elements
from ..layers.initializers import initialize_lecun
from ..layers.normalization import _StatisticsLayer
from ..layers.trace_context import get_trace_context
from ..objectives.learning_rule import LearningRule, StepResult
from ..objectives.objective import Objective
from ..ops.dense import apply_dense_transposed, compute_weight_gradients
from ..ops.losses import pair_targets
from ..optimizers.algorithms import SGD
from ..optimizers.base import Optimizer
from .learner import _Learner, flatten_rows


class HebbianCentre(_StatisticsLayer):
    """Centers the input of `Hebbian`, and holds its variance."""

    def forward(self, x: Value) -> Value:
        get_trace_context().statistics_inputs.setdefault(self, []).append((x, None))
        return x - self.mean

    def _set_statistics(
        self, count: float, mean: Array, variance: Array, has_residuals: Array | bool = False
    ) -> None:
        super()._set_statistics(count, mean, variance, has_residuals)
        self.variance.assign(np.maximum(variance, 1e-30))  # so a constant feature adds no total variance


class Hebbian(_Learner):
    """Linear units, `y = x @ weight` of shape (N, units), updated by the batch mean of `rate * x * y`.

    With `rule="plain"` the weights grow without bound. `fit(x, y)` starts from zero weights and uses the
    targets as `y`, which trains an associative memory. The default optimizer is `SGD(0.01)`.

    `rule="oja"` also subtracts `rate * y ** 2 * weight`, so that a unit converges to the first principal
    component, with an L2 norm of 1. Further units converge to the next components, by Sanger's rule. The rows
    are centered first, and the learning rate, by default `SGD(0.2)`, is divided by their total variance, so
    that it suits data of any scale.
    """

    _immutable_after_build = ("units", "rule")

    def __init__(self, units: int = 1, *, rule: str = "oja", seed: int | None = None) -> None:
        super().__init__(seed=seed)
        self.units = validate_integer("units", units)
        self.rule = validate_choice("rule", rule, ("oja", "plain"))
        self.centre = HebbianCentre() if rule == "oja" else None
        self._starts_at_zero = False

    def build(self, input_shape: Shape) -> None:
        if self.rule == "oja" and self.units > count_elements(input_shape):
            raise ValueError(
                f"units must be at most the {count_elements(input_shape)} features of x for rule='oja', "
                f"which finds principal components, got {self.units}"
            )
        self.weight = Parameter(
            (count_elements(input_shape), self.units), 0.0 if self._starts_at_zero else initialize_lecun
        )

    def forward(self, x: Value) -> Value:
        return ops.dense(self._preprocess_inputs(x), self.weight)

    def transform(self, x: object) -> FloatArray:
        """Return the outputs (N, units)."""
        return cast(FloatArray, self.predict(x))

    def _preprocess_inputs(self, x: Value) -> Value:
        return flatten_rows(x) if self.centre is None else self.centre(flatten_rows(x))

    def _get_learning_rule(self) -> LearningRule:
        return LearningRule(targets="ignored" if self.rule == "oja" else "optional")

    def _create_default_optimizer(self, rule: LearningRule) -> Optimizer:
        return SGD(0.2 if self.rule == "oja" else 0.01)

    def _adapt_to_data(self, source: DataSource, schema: Schema, objective: Objective) -> Optimizer:
        if not self._has_input_shape:
            self._starts_at_zero = bool(source.get_sample().target_paths)
        elif source.get_sample().target_paths and not self.weight.is_allocated:  # built, but never used
            self.weight.assign(np.zeros(self.weight.shape))
        return super()._adapt_to_data(source, schema, objective)

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult:
        """The loss is the squared reconstruction error or, for the plain rule, `-y * outputs`."""
        x = self._preprocess_inputs(x)
        y = outputs = ops.dense(x, self.weight)
        if targets is not None:
            y = pair_targets("Hebbian", outputs, targets)[1]
        correlation = compute_weight_gradients(x, y)["weight"]
        if self.centre is None:
            return StepResult({"loss": -ops.sum(y * outputs, -1)}, {self.weight: -correlation / x.shape[0]})
        deflation = compute_weight_gradients(y, y)["weight"] * np.triu(
            np.ones((self.units, self.units), np.float32)
        )
        gradient = (ops.dense(self.weight, deflation) - correlation) / (
            ops.sum(self.centre.variance) * x.shape[0]
        )
        return StepResult(
            {"loss": ops.sum((x - apply_dense_transposed(y, self.weight)) ** 2, -1)}, {self.weight: gradient}
        )
