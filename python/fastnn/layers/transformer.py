"""The transformer block and its feed-forward network."""

from collections.abc import Callable
from functools import partial

from .. import ops
from ..base.arguments import validate_choice, validate_float, validate_integer
from ..graph.nodes import Value
from ..graph.sizes import Shape
from ..ops.calling import Tensor
from .attention import MultiHeadAttention
from .base import Layer, require_features
from .dense import Dense
from .normalization import LayerNorm, RMSNorm

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": ops.gelu,
    "gelu_tanh": partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "silu": ops.silu,
}


class FeedForward(Layer):
    """A two-layer network on the last axis: (N, ..., features) to the same shape.

        y = output(activation(hidden(x)))
        y = output(activation(gate(x)) * hidden(x))    if gated

    `hidden`, `gate` and `output` are `Dense` sublayers. `activation` is "gelu", "gelu_tanh", "relu" or
    "silu".
    """

    _immutable_after_build = ("hidden_size", "gated", "has_bias")

    def __init__(
        self, hidden_size: int, *, activation: str = "gelu", gated: bool = False, bias: bool = True
    ) -> None:
        self.hidden_size = validate_integer("hidden_size", hidden_size)
        self.activation = validate_choice("activation", activation, _ACTIVATIONS)
        self.gated = bool(gated)
        self.has_bias = bool(bias)

    def build(self, input_shape: Shape) -> None:
        self.hidden = Dense(self.hidden_size, bias=self.has_bias, initializer="lecun")
        if self.gated:
            self.gate = Dense(self.hidden_size, bias=self.has_bias, initializer="lecun")
        self.output = Dense(
            int(input_shape[-1]) if input_shape else 1, bias=self.has_bias, initializer="tiny"
        )

    def forward(self, x: Value) -> Value:
        require_features(x.shape)
        activate = _ACTIVATIONS[self.activation]
        output: Value = self.output(
            activate(self.gate(x)) * self.hidden(x) if self.gated else activate(self.hidden(x))
        )
        return output


class TransformerBlock(Layer):
    """Self attention and a feed-forward network, each in a residual branch: (N, T, features) to the same.

        h = x + dropout(attention(attention_norm(x)))
        y = h + dropout(feed_forward(feed_forward_norm(h)))

    Unless `norm_first`, each norm follows its addition instead. `norm` is "layer" or "rms".
    `attention_dropout` is the rate on the attention weights, and defaults to `dropout`. The other options are
    those of `MultiHeadAttention` and `FeedForward`.
    """

    def __init__(
        self,
        head_count: int,
        hidden_size: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        attention_dropout: float | None = None,
        norm: str = "layer",
        norm_first: bool = True,
        epsilon: float = 1e-5,
        activation: str = "gelu",
        gated: bool = False,
        bias: bool = True,
        key_value_head_count: int | None = None,
        head_size: int | None = None,
        scale: float | None = None,
        rotary: Layer | None = None,
    ) -> None:
        self.dropout = validate_float("dropout", dropout, 0, 1)
        self.norm_first = bool(norm_first)
        norm_class = RMSNorm if validate_choice("norm", norm, ("layer", "rms")) == "rms" else LayerNorm
        if attention_dropout is None:
            attention_dropout = dropout
        self.attention_norm = norm_class(epsilon=epsilon)
        self.attention = MultiHeadAttention(
            head_count,
            causal=causal,
            key_value_head_count=key_value_head_count,
            head_size=head_size,
            dropout=validate_float("attention_dropout", attention_dropout, 0, 1),
            bias=bias,
            scale=scale,
            rotary=rotary,
        )
        self.feed_forward_norm = norm_class(epsilon=epsilon)
        self.feed_forward = FeedForward(hidden_size, activation=activation, gated=gated, bias=bias)

    def forward(self, x: Value, mask: Tensor | None = None) -> Value:
        x = self._add_branch(x, partial(self.attention, mask=mask), self.attention_norm)
        return self._add_branch(x, self.feed_forward, self.feed_forward_norm)

    def _add_branch(
        self, x: Value, branch: Callable[[Value], Value], norm: Callable[[Value], Value]
    ) -> Value:
        if self.norm_first:
            return x + ops.dropout(branch(norm(x)), self.dropout)
        return norm(x + ops.dropout(branch(x), self.dropout))
