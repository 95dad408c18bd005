"""Multi-head attention."""

from .. import ops
from ..base.arguments import validate_float, validate_integer
from ..graph.nodes import Value
from ..graph.sizes import Shape
from ..ops.calling import Tensor, convert_to_value
from .base import Layer, require_rank
from .dense import Dense


class MultiHeadAttention(Layer):
    """Attention of `x` to itself or to `context`: (N, T, features) to the same shape.

        y = output(attention(query(x), key(context), value(context)))

    The four projections are `Dense` sublayers. `head_size` defaults to `features / head_count`. With a
    smaller `key_value_head_count`, consecutive query heads share a key and value head. `rotary` is a layer,
    such as `RotaryEmbedding()`, that is applied to the queries and keys. `causal`, `mask`, `scale` and
    `dropout` are those of `ops.attention`.
    """

    _immutable_after_build = ("head_count", "key_value_head_count", "head_size", "has_bias")

    def __init__(
        self,
        head_count: int,
        *,
        causal: bool = False,
        key_value_head_count: int | None = None,
        head_size: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        scale: float | None = None,
        rotary: Layer | None = None,
    ) -> None:
        self.head_count = validate_integer("head_count", head_count)
        self.key_value_head_count = validate_integer(
            "key_value_head_count", head_count if key_value_head_count is None else key_value_head_count
        )
        if self.head_count % self.key_value_head_count:
            raise ValueError(
                f"key_value_head_count must divide head_count={head_count}, got {key_value_head_count}"
            )
        if not isinstance(rotary, Layer | None):
            raise TypeError(
                f"rotary must be a layer such as fastnn.RotaryEmbedding(), or None, got {rotary!r}"
            )
        self.head_size = None if head_size is None else validate_integer("head_size", head_size)
        self.causal = bool(causal)
        self.dropout = validate_float("dropout", dropout, 0, 1)
        self.has_bias = bool(bias)
        self.scale = None if scale is None else validate_float("scale", scale)
        self.rotary = rotary

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 2:
            raise ValueError(f"x must have the shape (rows, steps, features), got rows of {input_shape}")
        width = int(input_shape[-1])
        if self.head_size is None and width % self.head_count:
            raise ValueError(
                f"head_count must divide the {width} features of x unless head_size is given, got "
                f"{self.head_count}"
            )
        head_size = self.head_size or width // self.head_count
        self.query, self.key, self.value = (
            Dense(count * head_size, bias=self.has_bias, initializer="lecun")
            for count in (self.head_count, self.key_value_head_count, self.key_value_head_count)
        )
        self.output = Dense(width, bias=self.has_bias, initializer="tiny")

    def forward(self, x: Value, context: Tensor | None = None, mask: Tensor | None = None) -> Value:
        require_rank(x.shape, 3, "(rows, steps, features)")
        source = x if context is None else convert_to_value(context, "context")
        if source.ndim != 3 or source.shape[0] != x.shape[0]:
            raise ValueError(
                f"context must have the shape ({x.shape[0]}, steps, features), got {source.shape}"
            )
        query = _split_heads(self.query(x), self.head_count)
        key = _split_heads(self.key(source), self.key_value_head_count)
        value = _split_heads(self.value(source), self.key_value_head_count)
        if self.rotary is not None:
            query, key = self.rotary(query), self.rotary(key)
        heads = ops.attention(
            query, key, value, causal=self.causal, mask=mask, scale=self.scale, dropout=self.dropout
        )
        output: Value = self.output(heads.view((*x.shape[:2], heads.shape[2] * heads.shape[3])))
        return output


def _split_heads(x: Value, head_count: int) -> Value:
    return x.view((*x.shape[:2], head_count, x.shape[2] // head_count))
