"""Small BERT, DistilBERT and RoBERTa checkpoints, and a float64 reference that reads their tensors."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiny_checkpoints import (
    create_random_tensors,
    write_byte_pair_files,
    write_json,
    write_tensors,
    write_word_piece_files,
)

FAMILIES = ["bert", "distilbert", "roberta"]
SIZE, HIDDEN_SIZE, HEAD_COUNT, BLOCK_COUNT, POSITION_COUNT = 24, 40, 3, 2, 34
TEXTS = [
    "the good film",
    "",
    "Bad, bad CAFÉ!",
    "good " * 50,
    "a [SEP] <pad> b [PAD] </s> c",
    "😀",
    "the film",
]
_BERT_MODULES = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
)
_DISTILBERT_MODULES = (
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 "
    "output_layer_norm"
)
_HEAD_MODULES = {
    "bert": ("bert.pooler.dense", "classifier"),
    "distilbert": ("pre_classifier", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
}


def get_block_modules(family, index):
    stem, names = (
        ("transformer", _DISTILBERT_MODULES) if family == "distilbert" else ("encoder", _BERT_MODULES)
    )
    return [f"{family}.{stem}.layer.{index}.{name}" for name in names.split()]


@dataclass
class TinyEncoder:
    directory: Path
    family: str
    tensors: dict

    def apply_module(self, name, x):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        if weight.ndim == 2:
            return x @ weight.T + bias
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12) * weight + bias

    def compute_vectors(self, tokens):
        """Return the last block's output for one row of tokens, or of tokens and types."""
        tokens, types = tokens.T if tokens.ndim == 2 else (tokens, 0)
        positions = np.arange(len(tokens))
        if self.family == "roberta":
            positions = np.where(tokens == 1, 1, np.cumsum(tokens != 1) + 1)
        tables = {"word": tokens, "position": positions} | {"token_type": types}
        names = {f"{self.family}.embeddings.{kind}_embeddings.weight": rows for kind, rows in tables.items()}
        x = sum(self.tensors[name][rows] for name, rows in names.items() if name in self.tensors)
        x = self.apply_module(f"{self.family}.embeddings.LayerNorm", x)
        for index in range(BLOCK_COUNT):
            *projections, output, norm, hidden, last, last_norm = get_block_modules(self.family, index)
            query, key, value = (
                self.apply_module(name, x).reshape(len(x), HEAD_COUNT, -1) for name in projections
            )
            weights = np.exp(np.einsum("qhd,khd->hqk", query, key) / math.sqrt(SIZE / HEAD_COUNT))
            heads = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), value)
            x = self.apply_module(norm, x + self.apply_module(output, heads.reshape(x.shape)))
            units = self.apply_module(hidden, x)
            units = units * (1 + np.vectorize(math.erf)(units / math.sqrt(2))) / 2
            x = self.apply_module(last_norm, x + self.apply_module(last, units))
        return x

    def compute_means(self, rows):
        return np.array([self.compute_vectors(tokens).mean(0) for tokens in rows])

    def compute_logits(self, rows):
        hidden, head = _HEAD_MODULES[self.family]
        units = self.apply_module(hidden, np.array([self.compute_vectors(tokens)[0] for tokens in rows]))
        return self.apply_module(
            head, np.maximum(units, 0) if self.family == "distilbert" else np.tanh(units)
        )


def write_encoder(directory, family="bert", *, output_count=3, dropout=0.0, storage=None, **settings):
    """Write a sequence classifier. `settings` go into config.json, and `storage` to `write_tensors`."""
    is_roberta = family == "roberta"
    special_tokens = "<s>", "<pad>", "</s>", "<unk>", "<mask>"
    tokens = (
        write_byte_pair_files(directory, special_tokens) if is_roberta else write_word_piece_files(directory)
    )
    config = {"model_type": family, "vocab_size": len(tokens), "max_position_embeddings": POSITION_COUNT}
    tables = {"word": len(tokens), "position": POSITION_COUNT}
    if family == "distilbert":
        config |= {"dim": SIZE, "hidden_dim": HIDDEN_SIZE, "n_heads": HEAD_COUNT, "n_layers": BLOCK_COUNT}
        config |= dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
    else:
        config |= {"hidden_size": SIZE, "intermediate_size": HIDDEN_SIZE, "type_vocab_size": 2 - is_roberta}
        config |= {"num_attention_heads": HEAD_COUNT, "num_hidden_layers": BLOCK_COUNT}
        config |= dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        tables["token_type"] = config["type_vocab_size"]
    class_name = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta"}[family]
    config["architectures"] = [f"{class_name}ForSequenceClassification"]
    write_json(directory / "config.json", config | settings)
    modules = dict(zip(_HEAD_MODULES[family], [(SIZE, SIZE), (output_count, SIZE)], strict=True))
    modules[f"{family}.embeddings.LayerNorm"] = (SIZE,)
    block_shapes = [*[(SIZE, SIZE)] * 4, (SIZE,), (HIDDEN_SIZE, SIZE), (SIZE, HIDDEN_SIZE), (SIZE,)]
    for index in range(BLOCK_COUNT):
        modules |= zip(get_block_modules(family, index), block_shapes, strict=True)
    shapes = {
        f"{family}.embeddings.{kind}_embeddings.weight": (count, SIZE) for kind, count in tables.items()
    }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return TinyEncoder(
        directory, family, write_tensors(directory, create_random_tensors(shapes), **storage or {})
    )


def write_sentence_modules(directory, *modules):
    """Write modules.json. Each module after the transformer is a class name and its settings."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, settings) in enumerate(modules, 1):
        entries.append({"path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
        if settings is not None:
            write_json(directory / f"{index}_{name}" / "config.json", settings)
    write_json(directory / "modules.json", entries)
