"""The base class of models that train with their own learning rule instead of a loss."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from ..base.access import lock_parameters
from ..base.arrays import Array, FloatArray, ValueConstraint, check_values
from ..data.keys import INPUT_KEY, TARGET_KEY
from ..data.schema import Schema
from ..data.sources import DataSource, open_source
from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ..execution.inference import InferencePass
from ..execution.model_functions import ModelInfo
from ..execution.predictions import compute_predictions
from ..graph.nodes import Value
from ..graph.sizes import count_elements, has_ragged_rows
from ..graph.trace import Trace, TraceOptions
from ..layers.base import require_features
from ..model import Model
from ..objectives.learning_rule import LearningRule, StepResult
from ..objectives.objective import Objective
from ..objectives.step import TracedBatch
from ..ops.calling import run_traced
from ..optimizers.base import Optimizer
from ..training.preparation import TrainingInputs

MAX_CLASS_COUNT = 2**16


class _Learner(Model):
    """Subclasses implement `_trace_learning_step`. Each input row is flattened to a vector."""

    _untraced = Model._untraced | {"draws"}
    draws = 0  # the number of sampling calls so far

    def _get_learning_rule(self) -> LearningRule:
        return LearningRule()

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult:
        raise NotImplementedError

    def _create_default_optimizer(self, rule: LearningRule) -> Optimizer:
        raise NotImplementedError

    def _resolve_objective(
        self, loss: Any = None, loss_weights: Any = None, metrics: Any = None
    ) -> Objective:
        if not isinstance(loss, LearningRule | None) or loss_weights is not None:
            raise TypeError(
                f"{type(self).__name__} has its own learning rule and takes no loss, got loss={loss!r} and "
                f"loss_weights={loss_weights!r}. To train it by backpropagation, make it a layer of a "
                "Sequential"
            )
        objective = replace(
            super()._resolve_objective(metrics=metrics), step=loss or self._get_learning_rule()
        )
        if objective.metrics.get(()) and self._get_learning_rule().activation is None:
            raise ValueError(
                f"{type(self).__name__} predicts no classes, so it supports no metrics, got "
                f"metrics={metrics!r}"
            )
        return objective

    def _adapt_to_data(self, source: DataSource, schema: Schema, objective: Objective) -> Optimizer:
        rule, previous_rule = objective.learning_rule, self._training.objective.learning_rule
        assert rule is not None
        is_continued = previous_rule is not None and previous_rule.stage == rule.stage
        return (self.optimizer if is_continued else None) or self._create_default_optimizer(rule)

    def _read_training_inputs(
        self,
        objective: Objective,
        optimizer: Optimizer | None,
        x: object,
        y: object,
        sample_weight: object = None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> TrainingInputs:
        if group.size > 1:
            raise ValueError(
                f"{type(self).__name__} has its own learning rule, which runs on one rank, got a comm of "
                f"{group.size} ranks: omit comm"
            )
        if objective.step.target_mode == "ignored" and isinstance(y, np.ndarray) and _is_modified_input(x, y):
            raise ValueError(
                f"{type(self).__name__} is unsupervised and would ignore y, got a y of shape {y.shape} "
                "that differs from x. For a denoising Autoencoder, pass corruption= or noise="
            )
        inputs = super()._read_training_inputs(objective, optimizer, x, y, sample_weight, group)
        if sample_weight is not None or any(
            key.role == "sample_weight" for key in inputs.source.get_sample().columns
        ):
            raise ValueError(
                f"{type(self).__name__} cannot weigh rows: expected sample_weight=None, got row weights. "
                "Repeat the rows that should have more weight"
            )
        return inputs

    def _map_batches(self, x: object, method: Callable[..., Value], *arguments: Hashable) -> FloatArray:
        """Return `method(x, *arguments)` for all rows, computed in batches as in `predict`."""

        def trace_method(batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
            output = method(batch.inputs[INPUT_KEY], *arguments)
            return [output], ModelInfo.from_outputs(output)

        functions, source = self._compiled_functions, open_source(self._create_reader(), x)
        key = (method.__qualname__, arguments)  # a bound method would keep the model alive
        specialize = partial(functions.specialize, functions.predict, key, TraceOptions(), None, trace_method)
        with self._lock_and_build(source):
            predictions = compute_predictions(
                InferencePass(source, specialize, None, partial(int, self.seed))
            )
            return cast(FloatArray, predictions.outputs[()])

    def _run_sampling(self, function: Callable[[], Value]) -> FloatArray:
        """Trace and run `function`, with the next random stream that is derived from the seed."""
        with lock_parameters(self, "read"):
            self._get_built_parameters()
            self.draws += 1
            trace = Trace(TraceOptions(seed=self.seed, is_eager=True))
            return cast(FloatArray, run_traced(trace, function, 2**62 + self.draws))

    def _get_sample_shape(self) -> tuple[int, ...]:
        self._get_built_parameters()
        return tuple(self._input_shape)


def _is_modified_input(x: Any, y: Array) -> bool:
    """Return whether `y` has the shape of `x` but other values. Labels are ignored, as in a pipeline."""
    return y.ndim > 1 and y.shape == getattr(x, "shape", ()) and not np.array_equal(x, y)


def flatten_rows(x: Value) -> Value:
    require_features(x.shape)
    if has_ragged_rows(x.shape):
        raise ValueError(
            "all rows of x must have the same shape, got sequences of different lengths with the shape "
            f"{x.shape}"
        )
    return x.view((x.shape[0], count_elements(x.shape[1:])))


def flatten_labels(x: Value, targets: Value) -> Value:
    if targets.shape not in (x.shape[:1], (x.shape[0], 1)):
        raise ValueError(f"y must hold one label for each row, got the shape {targets.shape}")
    return targets.view(x.shape[:1])


def count_classes(source: DataSource, schema: Schema) -> int:
    """Return the number of distinct labels or, if they are class indices, the largest plus one.

    For an iterable, only the first batch is read.
    """
    if () in schema.classes:
        return max(len(schema.classes[()]), 2)
    data = source.read_targets() or source.get_sample()
    if TARGET_KEY not in data.columns:
        raise ValueError(
            "y must be one array of labels, got the arrays "
            f"{[str(key) for key in data.columns if key.role == 'y']}"
        )
    labels = data.columns[TARGET_KEY].values
    unique_labels = np.unique(labels)
    # Such as 1..K or -1/+1.
    has_other_origin = unique_labels[0] < 0 or (source.row_count and unique_labels[0] > 0)
    if has_other_origin and 1 < len(unique_labels) <= MAX_CLASS_COUNT:
        return len(unique_labels)
    check_values("y", labels, ValueConstraint(MAX_CLASS_COUNT, "labels"))
    return max(int(np.max(labels)) + 1, 2)
