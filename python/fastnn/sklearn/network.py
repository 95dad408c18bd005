"""The network, losses and optimizers of the MLP estimators, with scikit-learn's definitions."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .. import ops
from ..base.arrays import Array
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..layers.trace_context import get_trace_context
from ..model import Model
from ..objectives.losses import Loss
from ..optimizers.algorithms import SGD, Adam
from ..optimizers.base import Coefficient
from ..optimizers.update_rules import MOMENTUM_RULE, UpdateRule
from .probabilities import shift_logits

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "logistic": ops.sigmoid,
    "tanh": ops.tanh,
    "relu": ops.relu,
    "softmax": ops.softmax,
    "exp": ops.exp,
    "shifted_logits": shift_logits,
}


def load_attribute(parameter: Parameter, name: str, values: ArrayLike) -> None:
    """Copy an estimator's attribute `name` into `parameter`, if it has changed. Errors refer to `name`."""
    try:
        if len(parameter.shape) == 1 and np.shape(values) in ((), (1, *parameter.shape)):
            values = np.broadcast_to(values, (1, *parameter.shape))[0]  # as scikit-learn broadcasts it
        parameter.assign_if_changed(values)
    except ValueError as error:
        raise ValueError(f"{name} is invalid: {error}") from None


class _Network(Model):
    """A multi-layer perceptron with the L2 penalty `alpha / 2 * sum(weight ** 2) / batch_size`.

    `weights` holds all weight matrices, then all biases. `output_activation` applies in prediction only: in
    training, the loss receives the last layer's output.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.weights = [Parameter(shape) for shape in shapes]
        self.activation, self.output_activation, self.alpha, self.dropout = "relu", "identity", 0.0, 0.0

    def forward(self, x: Value, training: bool = False) -> Value:
        layer_count = len(self.weights) // 2
        for index, (weight, bias) in enumerate(
            zip(self.weights[:layer_count], self.weights[layer_count:], strict=True)
        ):
            if index:
                x = ops.dropout(_ACTIVATIONS[self.activation](x), self.dropout)
            if training and self.alpha:
                get_trace_context().penalties[weight] = (0.0, self.alpha / 2 / x.shape[0])
            x = ops.dense(x, weight, bias)
        return x if training else _ACTIVATIONS[self.output_activation](x)

    def assign_weights(self, arrays: Sequence[Array]) -> None:
        for parameter, array in zip(self.weights, arrays, strict=True):
            parameter.assign_if_changed(array)


class _Poisson(Loss):
    """Half the Poisson deviance. `outputs` are the logarithms of the predictions."""

    def forward(self, outputs: Value, targets: Value) -> Value:
        losses: Value = targets * (ops.log(ops.maximum(targets, 1e-30)) - outputs - 1) + ops.exp(outputs)
        return losses


class _Adam(Adam):
    """Adam as in scikit-learn, without bias correction of `epsilon`."""

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        corrected, _, *decay_weights = super()._compute_coefficients(learning_rate, update_counts)
        return [corrected, self.epsilon, *decay_weights]


class _Gradient(SGD):
    """Stores each gradient in its parameter's momentum buffer, and leaves the parameter unchanged."""

    def _get_rule(self) -> UpdateRule:
        return MOMENTUM_RULE

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        return [0.0, 0.0]
