"""The encoder of BERT (Devlin et al. 2019), with the variations of DistilBERT and RoBERTa."""

from ... import ops
from ...base.arguments import validate_float, validate_integer
from ...graph.nodes import Value
from ...graph.parameter import Parameter
from ...graph.sizes import Shape, is_any_below, is_ragged
from ...graph.trace import require_trace
from ...layers.attention import MultiHeadAttention
from ...layers.base import Layer
from ...layers.initializers import initialize_tiny
from ...layers.normalization import LayerNorm
from ...layers.transformer import FeedForward
from ...ops.calling import convert_to_value
from ...ops.embedding import look_up_rows
from ...ops.positions import get_positions


class BertEmbedding(Layer):
    """The normalized sum of token, token type and position vectors: (N, T) to (N, T, size).

    An input (N, T, 2) has the token types in its second column, and otherwise they are 0. With
    `padding_token`, positions are RoBERTa's: that token has its own index as its position, and the others
    count from the next index.
    """

    _immutable_after_build = ("vocabulary_size", "size", "position_count", "type_count")
    _has_table_parameters = True

    def __init__(
        self,
        vocabulary_size: int,
        size: int,
        position_count: int,
        *,
        type_count: int = 0,
        padding_token: int | None = None,
        epsilon: float = 1e-12,
        dropout: float = 0.0,
    ) -> None:
        self.vocabulary_size = validate_integer("vocabulary_size", vocabulary_size)
        self.size = validate_integer("size", size)
        self.position_count = validate_integer("position_count", position_count)
        self.type_count = validate_integer("type_count", type_count, minimum=0)
        if padding_token is not None:
            padding_token = validate_integer("padding_token", padding_token, 0, position_count - 1)
        self.padding_token = padding_token
        self.dropout = validate_float("dropout", dropout, 0, 1)
        self.norm = LayerNorm(epsilon=epsilon)

    @property
    def max_length(self) -> int:
        return self.position_count - (0 if self.padding_token is None else self.padding_token + 1)

    def build(self, input_shape: Shape) -> None:
        self.tokens = Parameter((self.vocabulary_size, self.size), initialize_tiny)
        self.positions = Parameter((self.position_count, self.size), initialize_tiny)
        if self.type_count:
            self.types = Parameter((self.type_count, self.size), initialize_tiny)

    def forward(self, x: Value) -> Value:
        has_types = x.ndim == 3 and self.type_count > 0 and not is_ragged(x.shape[2]) and x.shape[2] == 2
        if x.ndim != 2 and not has_types:
            raise ValueError(f"expected texts, or tokens of the shape (rows, steps), got the shape {x.shape}")
        if is_any_below(self.max_length, x.shape[1]):
            raise ValueError(
                f"expected at most {self.max_length} tokens in each row, got the shape {x.shape}"
            )
        # A constraint on a slice of `x` would cost `fit` a forward pass over all rows.
        require_trace().constrain_indices(x, self.vocabulary_size, "tokens")
        tokens = x[:, :, 0] if has_types else x
        vectors = look_up_rows(tokens, convert_to_value(self.tokens))
        if self.type_count:
            types = convert_to_value(self.types)
            vectors = vectors + (look_up_rows(x[:, :, 1], types) if has_types else types[0])
        vectors = vectors + look_up_rows(self._compute_positions(tokens), convert_to_value(self.positions))
        return ops.dropout(self.norm(vectors), self.dropout)

    def _compute_positions(self, tokens: Value) -> Value:
        if self.padding_token is None:
            return get_positions(tokens)
        is_counted = tokens != self.padding_token
        return ops.cumsum(is_counted, axis=1) * is_counted + self.padding_token


class BertBlock(Layer):
    """A post-norm transformer block. Unlike `TransformerBlock`, it can compute the first token alone.

    `attention_output_dropout` applies to the attention branch, which in DistilBERT has no dropout.
    """

    def __init__(
        self,
        head_count: int,
        hidden_size: int,
        *,
        activation: str = "gelu",
        epsilon: float = 1e-12,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention_output_dropout: float = 0.0,
    ) -> None:
        self.dropout = validate_float("dropout", dropout, 0, 1)
        self.attention_output_dropout = validate_float(
            "attention_output_dropout", attention_output_dropout, 0, 1
        )
        self.attention = MultiHeadAttention(head_count, dropout=attention_dropout)
        self.attention_norm = LayerNorm(epsilon=epsilon)
        self.feed_forward = FeedForward(hidden_size, activation=activation)
        self.feed_forward_norm = LayerNorm(epsilon=epsilon)

    def forward(self, x: Value, *, first_token_only: bool = False) -> Value:
        queries = x[:, :1] if first_token_only else x
        attended = self.attention(queries, x) if first_token_only else self.attention(x)
        hidden = self.attention_norm(queries + ops.dropout(attended, self.attention_output_dropout))
        output: Value = self.feed_forward_norm(hidden + ops.dropout(self.feed_forward(hidden), self.dropout))
        return output


class Bert(Layer):
    """Tokens (N, T) to vectors (N, T, size), or to (N, 1, size) with `first_token_only`."""

    # Adam's usual 1e-3 destroys pretrained weights within a few steps.
    _default_learning_rate = 2e-5

    def __init__(self, embedding: BertEmbedding, *blocks: BertBlock) -> None:
        self.embedding, self.blocks = embedding, list(blocks)

    def forward(self, x: Value, *, first_token_only: bool = False) -> Value:
        vectors: Value = self.embedding(x)
        for index, block in enumerate(self.blocks, 1):
            vectors = block(vectors, first_token_only=first_token_only and index == len(self.blocks))
        return vectors
