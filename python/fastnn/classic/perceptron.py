"""Rosenblatt's perceptron (1958), and the delta rule."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..base.arguments import validate_choice, validate_float, validate_integer
from ..base.arrays import FloatArray
from ..data.array_source import ArraySource
from ..data.keys import INPUT_KEY
from ..data.schema import Schema
from ..data.sources import DataSource
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape, count_elements
from ..graph.trace import require_trace
from ..model import Model
from ..objectives.learning_rule import LearningRule, StepResult
from ..objectives.objective import Objective
from ..ops.calling import convert_to_value
from ..ops.casts import cast_to_int32
from ..ops.perceptron import PERCEPTRON
from ..optimizers.algorithms import SGD
from ..optimizers.base import Optimizer
from ..training.callback_list import check_callbacks
from ..training.callbacks import Callback
from ..training.history import History
from ..training.preparation import TrainingInputs
from .learner import MAX_CLASS_COUNT, _Learner, count_classes, flatten_labels, flatten_rows


class Perceptron(_Learner):
    """A linear classifier, `x @ weight + bias`, that starts from zero and is updated after each row.

    With `activation="step"` it uses Rosenblatt's rule, and stops after an epoch without mistakes. With
    `"sigmoid"` it uses the delta rule. Two classes use one unit, and more classes one unit each.
    `class_count` defaults to that of the first `fit`. `learning_rate` defaults to 1 for the step. For the
    sigmoid, which a large rate saturates, the first `fit` sets it to 4 over the mean squared L2 norm of a
    row.

    >>> import fastnn as nn
    >>> x, model = [[0, 0], [0, 1], [1, 0], [1, 1]], nn.Perceptron(seed=0)
    >>> history = model.fit(x, [0, 0, 0, 1], verbose=False)
    >>> model.converged, model.predict(x).tolist()
    (True, [0, 0, 0, 1])
    """

    _immutable_after_build = ("class_count",)
    _untraced = _Learner._untraced | {"converged"}
    # Whether the last epoch made no mistake.
    converged = False

    def __init__(
        self,
        *,
        activation: str = "step",
        learning_rate: float | None = None,
        class_count: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed=seed)
        self.activation = validate_choice("activation", activation, ("step", "sigmoid"))
        self.learning_rate = (
            None if learning_rate is None else validate_float("learning_rate", learning_rate, 1e-30)
        )
        self.class_count = (
            None
            if class_count is None
            else validate_integer("class_count", class_count, 2, MAX_CLASS_COUNT + 1)
        )

    def build(self, input_shape: Shape) -> None:
        if self.class_count is None:
            raise ValueError(
                "Perceptron cannot be built with class_count=None: call fit first, or pass class_count"
            )
        units = 1 if self.class_count == 2 else self.class_count
        self.weight, self.bias = Parameter((count_elements(input_shape), units)), Parameter((units,))

    def forward(self, x: Value) -> Value:
        """Return class scores (N, classes), whose softmax is the sigmoid outputs normalized to a sum of 1."""
        preactivation = self._compute_preactivation(x)
        if self.class_count == 2:
            return ops.pad(preactivation, [(0, 0), (1, 0)])
        return preactivation if self.activation == "step" else -ops.softplus(-preactivation)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 100,
        batch_size: int = 256,
        callbacks: Sequence[Callback] = (),
        verbose: bool = True,
        **options: Any,
    ) -> History:
        """Train for up to `epochs` more epochs, as `Model.fit` does. `batch_size` changes no weight.

        The history has `"mistakes"`, the fraction of misclassified rows, and `"loss"`, which is the same
        fraction or, for the delta rule, the squared error.
        """
        check_callbacks(callbacks)
        recorder = _ConvergedWeights()
        all_callbacks = [recorder, *callbacks] if callbacks else []
        history = super().fit(
            x, y, epochs=epochs, batch_size=batch_size, callbacks=all_callbacks, verbose=verbose, **options
        )
        for name, values in recorder.weights.items():  # early stopping may restore other weights
            self.converged &= np.array_equal(values, self.parameters()[name].memory)
        if verbose and any(history["mistakes"][-1:]):
            print(
                f"The perceptron has not converged: {history['mistakes'][-1]:.3g} of the last epoch's rows "
                "were mistakes. It needs more epochs, or no hyperplane separates the classes.",
                file=sys.stderr,
            )
        return history

    def predict(self, x: Any, **options: Any) -> Any:
        """Return the class of each row, in the labels that `fit` received."""
        return self.predict_classes(x, **options)

    def predict_proba(self, x: Any, *, batch_size: int | None = None, precision: str = "float32") -> Any:
        """Return the sigmoid outputs (N, classes), normalized to a sum of 1 in each row."""
        if self.activation == "step":
            raise ValueError(
                "predict_proba needs activation='sigmoid', got 'step', which has no probabilities: use "
                "decision_function"
            )
        return self._predict_probabilities(x, {(): "softmax"}, batch_size, precision)

    def decision_function(self, x: object) -> FloatArray:
        """Return `x @ weights + bias` of the `hyperplane`: (N,) for two classes, otherwise (N, classes)."""
        preactivation = self._map_batches(x, self._compute_preactivation)
        return preactivation[:, 0] if self.class_count == 2 else preactivation

    @property
    def hyperplane(self) -> tuple[FloatArray, float | FloatArray]:
        """`(weights, bias)`, with `x @ weights + bias > 0` for the second of two classes.

        With more classes, each has a column and a bias, and the prediction is the argmax of the scores.
        """
        state = self.state_dict()
        weights, bias = state["weight"], state["bias"]
        return (weights[:, 0], float(bias[0])) if self.class_count == 2 else (weights, bias)

    def _compute_preactivation(self, x: Value) -> Value:
        return ops.dense(flatten_rows(x), self.weight, self.bias)

    def _get_learning_rule(self) -> LearningRule:
        return LearningRule(targets="needed", activation="softmax")

    def _read_training_inputs(
        self, objective: Objective, optimizer: Optimizer | None, *arguments: Any, **options: Any
    ) -> TrainingInputs:
        if optimizer is not None:
            raise TypeError(
                f"Perceptron takes no optimizer, got optimizer={optimizer!r}: set its learning_rate instead"
            )
        return super()._read_training_inputs(objective, None, *arguments, **options)

    def _adapt_to_data(self, source: DataSource, schema: Schema, objective: Objective) -> Optimizer:
        self._record_attributes()
        self.converged = False
        self.class_count = self.class_count or count_classes(source, schema)
        if self.learning_rate is None:
            self.learning_rate = (
                1.0
                if self.activation == "step"
                else 4 / (1 + _compute_mean_squared_norm(source.get_sample()))
            )
        return SGD(self.learning_rate)  # unused: the perceptron kernel applies the updates

    def _has_converged(self, logs: Mapping[str, float]) -> bool:
        self.converged = logs["mistakes"] == 0
        return self.converged and self.activation == "step"

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult:
        assert targets is not None
        trace, labels = require_trace(), flatten_labels(x, targets)
        trace.constrain_indices(labels, self.class_count or 2, "labels")
        state = {"weight": convert_to_value(self.weight), "bias": convert_to_value(self.bias)}
        should_update = trace.options.training and len(self.trainable_parameters()) == len(state)
        node = PERCEPTRON(
            {"x": flatten_rows(x), "labels": cast_to_int32(labels), **state},
            dict.fromkeys(("errors", "mistakes"), labels.shape),
            rate=validate_float("learning_rate", self.learning_rate or 1.0, 1e-30),
            is_smooth=self.activation == "sigmoid",
            is_training=should_update,
        )
        if should_update:
            trace.update(node, state)
        return StepResult({"loss": node.outputs["errors"], "mistakes": node.outputs["mistakes"]}, {})


def _compute_mean_squared_norm(data: ArraySource) -> float:
    """Return the mean squared L2 norm of up to 1000 rows. Non-finite values are rejected later."""
    subset = data.select_rows(np.arange(0, len(data), len(data) // 1000 + 1))
    values = subset.gather_values(data.columns[INPUT_KEY]) if INPUT_KEY in data.columns else 0
    return float(np.square(np.nan_to_num(values, posinf=0, neginf=0), dtype=np.float64).sum()) / len(subset)


class _ConvergedWeights(Callback):
    """Records the weights after an epoch without mistakes, before the user's callbacks run."""

    def __init__(self) -> None:
        self.weights: dict[str, FloatArray] = {}

    def on_epoch_end(self, model: Model, epoch: int, logs: dict[str, float]) -> None:
        self.weights = model._copy_parameters() if logs["mistakes"] == 0 else {}
