"""Classification and regression of texts with a pretrained transformer."""

import os
from collections.abc import Sequence
from typing import Self

import numpy as np

from ...base.ragged import convert_to_rows, get_values
from ...graph.nodes import Value
from ...layers.activations import ReLU, Tanh
from ...layers.base import Layer
from ...layers.dense import Dense
from ...layers.noise import Dropout
from .bert import Bert
from .bert_checkpoint import BertCheckpoint
from .checkpoint import Checkpoint
from .config import Config
from .heads import select_loss, validate_new_classes
from .text_model import _TextModel, validate_pooling
from .tokenizer import Tokenizer

# By family, the names of the hidden layer and of the output layer of a sequence classifier.
_HEAD_NAMES = {
    "bert": ("pooler.dense", "classifier"),
    "distilbert": ("pre_classifier", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
}


class TextClassifier(_TextModel):
    """Maps texts, pairs of texts or token arrays to logits (N, classes). Create one with `from_pretrained`.

    Setting `head` clears the class labels. `checkpoint_classes` has the labels of the checkpoint's head in
    the order of its `id2label`.
    """

    checkpoint_classes: tuple[str, ...] = ()

    def __init__(
        self,
        tokenizer: Tokenizer,
        body: Bert,
        head: Layer,
        *,
        pooling: str | Sequence[str] = "cls",
        projection: Sequence[Layer] = (),
        seed: int | None = None,
    ) -> None:
        super().__init__(tokenizer, body, pooling, projection, seed)
        self.head = head
        self._training.set_objective(self._resolve_objective("cross_entropy"))

    def __setattr__(self, name: str, value: object) -> None:
        if name == "head":
            if not isinstance(value, Layer):
                raise TypeError(f"head must be a layer, such as Dense(2), got {value!r}")
            self.classes, self.checkpoint_classes = None, ()
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        classes: int | Sequence[str] | None = None,
        pooling: str | Sequence[str] = "cls",
        seed: int | None = None,
    ) -> Self:
        """Load a BERT, DistilBERT, RoBERTa or XLM-RoBERTa model from huggingface.co or a directory.

        Without `classes`, it has the checkpoint's sequence classification head, with the outputs in the
        sorted order of their labels. `classes` is the number or the names of the outputs of a new head. The
        loss is "cross_entropy", or "mse" for one output, unless the checkpoint's head has a `problem_type`.

        A new head reads the first token through a hidden layer, as in the Transformers library. With another
        `pooling`, such as "mean", it is linear.
        """
        checkpoint = Checkpoint(name)
        bert, config = BertCheckpoint(checkpoint), checkpoint.config
        hidden_name, head_name = _HEAD_NAMES[bert.family]
        has_hidden_layer = validate_pooling("pooling", pooling) == ("cls",)
        if classes is None:
            _require_classification_head(checkpoint, has_hidden_layer, pooling)
            output_count = (bert.weights.shapes.get(f"{head_name}.weight") or (2,))[0]
            loss = select_loss(config, output_count)
            labels = config.get_labels(output_count) if output_count > 1 and loss != "mse" else ()
        else:
            output_count, labels = validate_new_classes(classes)
            loss = "cross_entropy" if output_count > 1 else "mse"
        hidden = Dense(bert.body.embedding.size, initializer="lecun")
        head = Dense(output_count, initializer="tiny")
        projection = _create_projection(config, bert.family, hidden if has_hidden_layer else None)
        model = cls(bert.read_tokenizer(), bert.body, head, pooling=pooling, projection=projection, seed=seed)
        model._build_layers()
        layers = {hidden_name: hidden, head_name: head} if classes is None else {}
        if has_hidden_layer and f"{hidden_name}.weight" in bert.weights.shapes:
            layers[hidden_name] = hidden
        bert.load_parameters(layers, ignores_heads=classes is not None)
        if labels and classes is None:
            model.checkpoint_classes = labels
            for parameter in head.parameters().values():
                parameter.assign(parameter.numpy()[..., np.argsort(labels)])
        model.classes = sorted(labels) or None
        model._training.set_objective(model._resolve_objective(loss))
        return model

    def forward(self, x: Value) -> Value:
        logits: Value = self.head(self._compute_features(x))
        return logits

    def _check_labels(self, name: str, labels: object) -> None:
        """A data set's integer labels usually follow `id2label`, whereas the outputs are sorted."""
        names = list(self.checkpoint_classes)
        if names == sorted(names) or not np.array_equal(self.classes, sorted(names)):
            return
        values = get_values(convert_to_rows(name, labels))
        if values.shape[1:] in ((), (1,)) and not any(isinstance(item, str) for item in values.flat):
            raise ValueError(
                f"{name} has numbers, which could index the checkpoint's labels {names!r:.200} or the sorted "
                "model.classes: pass the names, such as [model.checkpoint_classes[index] for index in y]"
            )

    def _get_task_layers(self) -> list[Layer]:
        return [self.head, *self.projection]


def _require_classification_head(checkpoint: Checkpoint, pools_first_token: bool, pooling: object) -> None:
    """The heads for tokens and for multiple choice have the same tensor names."""
    architectures = checkpoint.config.get_architectures()
    if not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise ValueError(
            f"{checkpoint.name} has architectures={architectures}, expected one for sequence classification: "
            "pass classes= for a new head"
        )
    if not pools_first_token:
        raise ValueError(
            f"the head of {checkpoint.name} needs pooling='cls', got {pooling!r}: pass classes= for a new "
            "head"
        )


def _create_projection(config: Config, family: str, hidden: Dense | None) -> list[Layer]:
    """Return the layers between the pooling and the head."""
    if family == "distilbert":
        rate = config.get_dropout_rate("seq_classif_dropout", 0.2)
    else:
        rate = config.get_dropout_rate(
            "classifier_dropout", config.get_dropout_rate("hidden_dropout_prob", 0.1)
        )
    if hidden is None:
        return [Dropout(rate)]
    layers: list[Layer] = [hidden, ReLU() if family == "distilbert" else Tanh(), Dropout(rate)]
    return [Dropout(rate), *layers] if family == "roberta" else layers
