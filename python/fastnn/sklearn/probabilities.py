"""Class probabilities and their logarithms from logits, in float64.

A float32 probability rounds to 1 from a logit of 17, which ties rankings, and its complement has no
logarithm. So the classifiers' networks return logits, shifted so that the maximum of each row is 0.
"""

from typing import Any

import numpy as np

from .. import ops
from ..base.arrays import Array
from ..graph.nodes import Value
from ..model import Model
from ..objectives.losses import convert_to_probabilities, get_final_activation
from ..ops.activations import SIGMOID, SOFTMAX
from ..ops.losses import ensure_last_axis, get_activation_input


def shift_logits(logits: Value) -> Any:
    """Subtract each row's maximum from (rows, classes) logits. One column stands for two classes."""
    if logits.shape[-1] == 1:
        return ops.minimum(logits * np.array([-1, 1], np.float32), 0.0)
    return logits - ops.max(logits, -1, keepdims=True)


def compute_probabilities(shifted_logits: Array) -> Array:
    """Return the softmax of the result of `shift_logits`."""
    result: Array = np.exp(shifted_logits, dtype=np.float64)
    result /= np.einsum("ij->i", result)[:, None]  # faster than `sum` on short rows
    return result


def compute_log_probabilities(shifted_logits: Array) -> Array:
    """Return the log-softmax of the result of `shift_logits`, with full relative precision near 0."""
    terms = np.exp(shifted_logits, dtype=np.float64)
    terms[np.arange(len(terms)), shifted_logits.argmax(axis=1)] = 0  # the 1 that `log1p` adds
    return np.asarray(shifted_logits - np.log1p(np.einsum("ij->i", terms))[:, None])


class _LogitModel(Model):
    """Predicts the shifted logits of a fitted `model` for its first `class_count` classes.

    It shares the model's layers, and bypasses a final softmax or sigmoid.
    """

    def __init__(self, model: Model, class_count: int) -> None:
        super().__init__(seed=model.seed)
        self.model, self.class_count = model, class_count
        self._training.schema, self._input_shape = model._training.schema, model._input_shape

    def forward(self, x: Any) -> Any:
        loss = self.model._training.objective.losses.get(())
        outputs = convert_to_probabilities(self.model(x), None if loss is None else loss.activation)
        activation = get_final_activation(outputs)
        if activation is None:
            raise ValueError(
                f"loss={loss!r} gives the outputs no probabilities: end the model in Softmax or Sigmoid, or "
                "use a cross-entropy loss"
            )
        logits: Any = get_activation_input(outputs, SOFTMAX if activation == "softmax" else SIGMOID)
        logits = ensure_last_axis(logits)
        if self.class_count == 1:
            return logits[:, :1] * 0.0
        if activation == "sigmoid" and logits.shape[-1] > 1:  # one-versus-rest probabilities
            logits = -ops.softplus(-logits)
        return shift_logits(logits[:, : self.class_count] if logits.shape[-1] > self.class_count else logits)
