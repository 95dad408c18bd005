"""Elementwise activation layers, and softmax. Each output has the shape of its input."""

from .. import ops
from ..base.arguments import validate_bool, validate_float
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape
from .base import Layer


class ReLU(Layer):
    """Rectified linear unit: `y = max(x, 0)`, elementwise."""

    def forward(self, x: Value) -> Value:
        return ops.relu(x)


class Sigmoid(Layer):
    """Logistic function: `y = 1 / (1 + exp(-x))`, elementwise.

    If it is a model's last layer, binary cross-entropy is computed from its input, the logits.
    """

    def forward(self, x: Value) -> Value:
        return ops.sigmoid(x)


class Tanh(Layer):
    """Hyperbolic tangent: `y = tanh(x)`, elementwise."""

    def forward(self, x: Value) -> Value:
        return ops.tanh(x)


class Softmax(Layer):
    """`y = exp(x) / sum(exp(x))` over the last axis: (N, ..., classes) to the same shape.

    If it is a model's last layer, cross-entropy is computed from its input, the logits.
    """

    def forward(self, x: Value) -> Value:
        return ops.softmax(x)


class LeakyReLU(Layer):
    """`y = x if x > 0 else slope * x`, elementwise."""

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = validate_float("slope", slope)

    def forward(self, x: Value) -> Value:
        return ops.leaky_relu(x, self.slope)


class PReLU(Layer):
    """Parametric ReLU: `y = x if x > 0 else slope * x`, for `x` of shape (N, ..., channels).

    The parameter `slope` has the shape (channels,), and is initialized to 0.25.
    """

    def build(self, input_shape: Shape) -> None:
        self.slope = Parameter(input_shape[-1:], 0.25)

    def forward(self, x: Value) -> Value:
        if x.shape[1:][-1:] != self.slope.shape:
            raise ValueError(
                f"the last axis of x must match the shape {self.slope.shape} of slope, got the shape "
                f"{x.shape}"
            )
        return ops.leaky_relu(x, self.slope)


class ELU(Layer):
    """Exponential linear unit: `y = x if x > 0 else alpha * (exp(x) - 1)`, elementwise."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = validate_float("alpha", alpha, 0)

    def forward(self, x: Value) -> Value:
        return ops.elu(x, self.alpha)


class GELU(Layer):
    """Gaussian error linear unit: `y = x * (1 + erf(x / sqrt(2))) / 2`, elementwise.

    With `approximate`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))` replaces the error function.
    """

    def __init__(self, *, approximate: bool = False) -> None:
        self.approximate = validate_bool("approximate", approximate)

    def forward(self, x: Value) -> Value:
        return ops.gelu(x, approximate=self.approximate)


class SiLU(Layer):
    """Sigmoid linear unit, or swish: `y = x * sigmoid(x)`, elementwise."""

    def forward(self, x: Value) -> Value:
        return ops.silu(x)


class HardSwish(Layer):
    """A piecewise approximation of SiLU: `y = x * clip(x + 3, 0, 6) / 6`, elementwise."""

    def forward(self, x: Value) -> Value:
        return ops.hard_swish(x)


class Softplus(Layer):
    """`y = log(1 + exp(x))`, elementwise."""

    def forward(self, x: Value) -> Value:
        return ops.softplus(x)
