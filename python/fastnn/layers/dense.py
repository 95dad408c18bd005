"""Fully connected layers."""

from .. import ops
from ..base.arguments import validate_float, validate_integer
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape
from .activations import ReLU
from .base import Layer, require_features
from .initializers import InitializerSpec
from .weighted import Penalty, _WeightedLayer


class Dense(_WeightedLayer):
    """`y = x @ weight + bias` on the last axis: (N, ..., inputs) to (N, ..., units).

    `weight` has the shape (inputs, units), and `bias` (units,). `initializer` is "he", "glorot", "lecun",
    "orthogonal", or a function of a NumPy generator and a shape.
    """

    _immutable_after_build = ("units", "has_bias")
    adapter: Layer | None = None  # set by `Model.add_lora`. Its output is added to `y`.

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        initializer: InitializerSpec = "he",
        penalty: Penalty | None = None,
    ) -> None:
        super().__init__(initializer, penalty)
        self.units = validate_integer("units", units)
        self.has_bias = bool(bias)

    def build(self, input_shape: Shape) -> None:
        self.weight = self._create_weight((*input_shape[-1:], self.units))
        self.bias = Parameter((self.units,)) if self.has_bias else None

    def forward(self, x: Value) -> Value:
        require_features(x.shape)
        y = ops.dense(x, self._register_penalty(self.weight), self.bias)
        return y if self.adapter is None else ops.add(y, self.adapter(x))


class DropConnect(Dense):
    """`Dense` with dropout on the weights: (N, ..., inputs) to (N, ..., units).

        y = x @ (weight * mask / (1 - rate)) + bias

    Each training step samples one `mask` for the whole batch, with zeros at the probability `rate`. Inference
    uses `weight` unchanged.
    """

    def __init__(
        self,
        units: int,
        rate: float,
        *,
        bias: bool = True,
        initializer: InitializerSpec = "he",
        penalty: Penalty | None = None,
    ) -> None:
        super().__init__(units, bias=bias, initializer=initializer, penalty=penalty)
        self.rate = validate_float("rate", rate, 0, 1)

    def forward(self, x: Value) -> Value:
        require_features(x.shape)
        return ops.dense(x, ops.dropout(self._register_penalty(self.weight), self.rate), self.bias)


class Highway(_WeightedLayer):
    """Highway layer: (N, ..., features) to the same shape.

        gate = sigmoid(x @ weight_gate + bias_gate)
        y = x + gate * (activation(x @ weight + bias) - x)

    `activation` is a layer, by default `ReLU()`. `bias_gate` is initialized to `gate_bias`, so that a deep
    stack starts close to the identity.
    """

    def __init__(
        self,
        *,
        activation: Layer | None = None,
        gate_bias: float = -2.0,
        initializer: InitializerSpec = "glorot",
        penalty: Penalty | None = None,
    ) -> None:
        super().__init__(initializer, penalty)
        if not isinstance(activation, Layer | None):
            raise TypeError(f"activation must be a layer such as fastnn.Tanh(), got {activation!r}")
        self.activation = ReLU() if activation is None else activation
        self.gate_bias = validate_float("gate_bias", gate_bias)

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1:] or (1,)
        self.weight, self.bias = self._create_weight(width * 2), Parameter(width)
        self.weight_gate, self.bias_gate = self._create_weight(width * 2), Parameter(width, self.gate_bias)

    def forward(self, x: Value) -> Value:
        require_features(x.shape)
        transformed: Value = self.activation(ops.dense(x, self._register_penalty(self.weight), self.bias))
        gate = ops.sigmoid(ops.dense(x, self._register_penalty(self.weight_gate), self.bias_gate))
        return x + gate * (transformed - x)
