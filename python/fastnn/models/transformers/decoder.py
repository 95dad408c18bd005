"""The decoder-only transformer of GPT-2 and Llama."""

from collections.abc import Sequence

from ... import ops
from ...base.arguments import validate_float
from ...graph.nodes import Value
from ...layers.base import Layer, require_rank
from ...layers.embedding import Embedding


class TransformerDecoder(Layer):
    """Tokens (N, T) to the logits of the next token at each position, (N, T, vocabulary size).

        y = head(norm(blocks(dropout(positions(embedding(x))))))

    Without a `head`, the output layer is tied to the embedding. Looking up `padding_token` adds nothing to
    the gradient of the embedding, as with PyTorch's `padding_idx`.
    """

    _default_learning_rate = 2e-5  # for pretrained weights

    def __init__(
        self,
        embedding: Embedding,
        blocks: Sequence[Layer],
        norm: Layer,
        *,
        positions: Layer | None = None,
        head: Layer | None = None,
        dropout: float = 0.0,
        padding_token: int | None = None,
    ) -> None:
        self.embedding, self.positions, self.blocks = embedding, positions, list(blocks)
        self.norm, self.head = norm, head
        self.dropout = validate_float("dropout", dropout, 0, 1)
        self.padding_token = padding_token

    def forward(self, tokens: Value, training: bool = False) -> Value:
        require_rank(tokens.shape, 2, "(rows, tokens)")
        x: Value = self.embedding(tokens)
        if training and self.padding_token is not None:
            x = ops.where(tokens[..., None] == self.padding_token, ops.stop_gradient(x), x)
        x = ops.dropout(x if self.positions is None else self.positions(x), self.dropout)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        logits: Value = x @ self.embedding.weight.T if self.head is None else self.head(x)
        return logits
