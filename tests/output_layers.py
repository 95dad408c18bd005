"""Small models with a vocabulary-sized output layer."""

from contextlib import contextmanager
from unittest import mock

import fastnn as nn
from fastnn.base.lru_cache import LRUCache
from fastnn.graph import eager
from fastnn.passes import output_layer, screening


class TokenModel(nn.Model):
    def __init__(self, vocabulary_size, size, *, is_tied, seed=0):
        super().__init__(seed=seed)
        self.embedding = nn.Embedding(vocabulary_size, size, initializer="glorot")
        self.head = None if is_tied else nn.Dense(vocabulary_size)

    def forward(self, tokens):
        hidden = nn.ops.tanh(self.embedding(tokens) * 4)
        return hidden @ self.embedding.weight.T if self.head is None else self.head(hidden)


class Argmax(nn.Layer):
    def forward(self, x):
        return nn.ops.argmax(x)


@contextmanager
def select_for_all_sizes():
    """Apply the fused cross-entropy and the screened argmax to layers of any size."""
    with (
        mock.patch.multiple(output_layer, _MIN_CLASS_COUNT=0, _MAX_UNFUSED_ROW_COUNT=0),
        mock.patch.multiple(screening, _MIN_WEIGHT_SIZE=0, _MIN_COLUMN_COUNT=0, _MAX_ROW_COUNT=2**31),
        mock.patch.object(eager, "_eager_cache", LRUCache(8)),
    ):
        yield
