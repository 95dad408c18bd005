"""The base class of models that pool a text's token vectors into one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...base.arguments import validate_choice
from ...base.dataframes import is_frame
from ...data.keys import ColumnKey
from ...data.reader import InputEncoder
from ...execution.summary import trace_shapes
from ...graph.nodes import Value
from ...layers.base import Layer
from ...model import Model
from ...ops.positions import get_positions
from .bert import Bert
from .tokenizer import Tokenizer

# The number of tokens that `summary` shows, and that `export_onnx` traces.
_EXAMPLE_LENGTH = 8


def _pool_sum_over_root_length(x: Value) -> Value:
    return ops.sum(x, axis=1) / ops.sqrt(ops.max(get_positions(x), axis=1)[:, None] + 1)


def _pool_position_weighted_mean(x: Value) -> Value:
    weights = get_positions(x)[:, :, None] + 1
    return ops.sum(x * weights, axis=1) / ops.sum(weights, axis=1)


# By the names in sentence-transformers, in the order in which its older settings concatenate them.
POOLING_MODES: dict[str, Callable[[Value], Value]] = {
    "cls": lambda x: x[:, 0],
    "max": lambda x: ops.max(x, axis=1),
    "mean": lambda x: ops.mean(x, axis=1),
    "mean_sqrt_len_tokens": _pool_sum_over_root_length,
    "weightedmean": _pool_position_weighted_mean,
    "lasttoken": lambda x: x[:, -1],
}


def validate_pooling(name: str, pooling: object) -> tuple[str, ...]:
    """Return the modes in `pooling`, which is one or a list of several."""
    modes = pooling if isinstance(pooling, list | tuple) and pooling else [pooling]
    return tuple(validate_choice(name, mode, POOLING_MODES) for mode in modes)


class _TextModel(Model):
    """Applies `tokenizer`, `body`, each mode of `pooling` and then the layers in `projection`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        body: Bert,
        pooling: str | Sequence[str],
        projection: Sequence[Layer],
        seed: int | None,
    ) -> None:
        super().__init__(seed=seed)
        self.tokenizer, self.body, self.projection = tokenizer, body, list(projection)
        self.pooling = validate_pooling("pooling", pooling)

    def predict(self, x: Any, **options: Any) -> Any:
        return super().predict(self._convert_single_row(x), **options)

    def predict_proba(self, x: Any, **options: Any) -> Any:
        return super().predict_proba(self._convert_single_row(x), **options)

    def predict_classes(self, x: Any, **options: Any) -> Any:
        return super().predict_classes(self._convert_single_row(x), **options)

    def _convert_single_row(self, x: Any) -> Any:
        """Return one text, pair or token array as a batch of tokens, which takes the native fast path."""
        if not isinstance(x, str) and (type(x) is not list or len(x) != 1):
            return x
        row = (self.tokenizer._encode_input("x", x) if self.tokenizer._accepts_input(x) else x)[0]
        return row[None] if type(row) is np.ndarray else x

    def _unpack_inputs(self, inputs: object) -> tuple[dict[str, object], tuple[object, ...]]:
        raise ValueError(
            f"x must be one list of texts or of pairs, got a {type(inputs).__name__} of inputs. For pairs, "
            "pass list(zip(first_texts, second_texts))"
        )

    def _find_encoder(self, key: ColumnKey, data: object) -> InputEncoder | None:
        """A frame goes to the tokenizer, whose error says how to select the column of texts."""
        return self.tokenizer if is_frame(data) else super()._find_encoder(key, data)

    def _compute_features(self, tokens: Value) -> Value:
        modes = validate_pooling("pooling", self.pooling)
        vectors = self.body(tokens, first_token_only=modes == ("cls",))
        pooled = [POOLING_MODES[mode](vectors) for mode in modes]
        features = ops.concatenate(pooled, axis=-1) if len(pooled) > 1 else pooled[0]
        for layer in self.projection:
            features = layer(features)
        return features

    def _build_layers(self) -> None:
        """Create the parameters, without allocating or initializing them."""
        trace_shapes(self, (min(_EXAMPLE_LENGTH, self.body.embedding.max_length),))
