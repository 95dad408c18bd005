"""The threshold neuron of McCulloch and Pitts (1943)."""

import numpy as np
from numpy.typing import ArrayLike

from .. import ops
from ..base.arguments import validate_integer
from ..base.arrays import check_values, convert_to_numeric
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..layers.base import require_features
from ..model import Model


class McCullochPitts(Model):
    """Threshold neurons with fixed weights: `y = 1 if x @ weights >= threshold else 0`.

    `weights` has the shape (inputs,) for one neuron, or (inputs, neurons). The output is (N, neurons). Layers
    of these neurons compose into logic circuits:

    >>> import fastnn as nn
    >>> either_and_both = nn.McCullochPitts([[1, 1], [1, 1]], threshold=[1, 2])
    >>> xor = nn.Sequential(either_and_both, nn.McCullochPitts([1, -1], threshold=1))
    >>> xor.predict([[0, 0], [0, 1], [1, 0], [1, 1]]).ravel()
    array([0., 1., 1., 0.], dtype=float32)
    """

    def __init__(self, weights: ArrayLike, threshold: ArrayLike) -> None:
        matrix, thresholds = (
            convert_to_numeric("weights", weights),
            convert_to_numeric("threshold", threshold),
        )
        if matrix.ndim not in (1, 2) or not matrix.size:
            raise ValueError(
                f"weights must have the shape (inputs,) or (inputs, neurons), got {matrix.shape}"
            )
        matrix = matrix.reshape(len(matrix), -1)
        if thresholds.shape not in ((), matrix.shape[1:]):
            raise ValueError(
                f"threshold must be a scalar or have the shape {matrix.shape[1:]}, one value per neuron, got "
                f"{threshold!r}"
            )
        check_values("weights", matrix)
        check_values("threshold", thresholds)
        self.weight = Parameter(matrix.shape, matrix.copy(), trainable=False)
        self.threshold = Parameter(matrix.shape[1:], thresholds.copy(), trainable=False)

    @classmethod
    def AND(cls, inputs: int = 2) -> McCullochPitts:
        """Return a neuron that outputs 1 if all of its `inputs` are 1."""
        return cls(np.ones(validate_integer("inputs", inputs)), inputs)

    @classmethod
    def OR(cls, inputs: int = 2) -> McCullochPitts:
        """Return a neuron that outputs 1 if any of its `inputs` is 1."""
        return cls(np.ones(validate_integer("inputs", inputs)), 1)

    @classmethod
    def NOT(cls) -> McCullochPitts:
        """Return a neuron that outputs 1 if its single input is 0."""
        return cls([-1], 0)

    def forward(self, x: Value) -> Value:
        require_features(x.shape)
        preactivation = ops.dense(x, self.weight)
        return ops.where(
            preactivation <= np.inf, preactivation >= self.threshold, preactivation
        )  # propagates NaN
