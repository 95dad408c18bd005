"""Sentence embeddings from a pretrained transformer."""

import os
from collections.abc import Sequence
from typing import Self

from ...graph.nodes import Value
from ...layers.base import Layer
from ...ops.norms import normalize_rows
from .bert import Bert
from .bert_checkpoint import BertCheckpoint
from .checkpoint import Checkpoint
from .sentence_modules import read_sentence_modules
from .text_model import _TextModel
from .tokenizer import Tokenizer
from .weights import Weights, create_targets


class TextEncoder(_TextModel):
    """Maps texts or token arrays to embeddings (N, size). Create one with `from_pretrained`.

    `fit(texts, matching_texts)` fine-tunes it with the loss "contrastive".
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        body: Bert,
        *,
        pooling: str | Sequence[str] = "mean",
        projection: Sequence[Layer] = (),
        normalize: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(tokenizer, body, pooling, projection, seed)
        self.normalize = bool(normalize)
        self._training.set_objective(self._resolve_objective("contrastive"))

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        pooling: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Self:
        """Load a BERT, DistilBERT, RoBERTa or XLM-RoBERTa model from huggingface.co or a directory.

        The modules of a sentence-transformers checkpoint are applied. Any other checkpoint gives the mean of
        its token vectors, without normalization. `pooling`, such as "cls" or "mean", overrides either.
        """
        checkpoint = Checkpoint(name)
        bert, modules = BertCheckpoint(checkpoint), read_sentence_modules(checkpoint)
        model = cls(
            bert.read_tokenizer(modules.max_length, modules.prompt, modules.lowercase),
            bert.body,
            pooling=modules.pooling if pooling is None else pooling,
            projection=modules.projection,
            normalize=modules.normalize,
            seed=seed,
        )
        model._build_layers()
        bert.load_parameters({}, ignores_heads=True)
        for directory, layer in modules.dense_layers.items():
            Weights(checkpoint, directory=directory).load_parameters(create_targets({"linear": layer}))
        return model

    def forward(self, x: Value) -> Value:
        features = self._compute_features(x)
        return normalize_rows(features) if self.normalize else features
