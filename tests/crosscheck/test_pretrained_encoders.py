"""Compares text encoders with the Transformers library, on small random checkpoints."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import fastnn as nn
from tiny_encoders import FAMILIES, POSITION_COUNT, TEXTS, write_encoder

PAIRS = [(first, second) for first in TEXTS for second in (*TEXTS[2:], "bad " * 60)]
# Unlike `TEXTS`, these have no padding token, whose embedding PyTorch does not train.
TRAINING_TEXTS = [
    "the good film",
    "bad",
    "a bad, bad cafe!",
    "good " * 9,
    "the film",
    "z",
    "x y",
    "film: good",
]


def create_checkpoint(directory, family, library_class, **settings):
    """Return the library's model and its tokenizer function, and let the library rewrite all files."""
    write_encoder(directory, family, id2label={"0": "a", "1": "b", "2": "c"}, **settings)
    model = library_class.from_pretrained(directory)
    max_length = POSITION_COUNT - 2 * (family == "roberta")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, model_max_length=max_length)
    model.save_pretrained(directory / "saved", max_shard_size="20KB")
    tokenizer.save_pretrained(directory / "saved")

    def tokenize(rows):
        columns = map(list, zip(*rows, strict=True)) if isinstance(rows[0], tuple) else [rows]
        return tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")

    return model, tokenize


def compute_means(model, inputs):
    mask = inputs["attention_mask"][..., None]
    return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu"])
def test_logits_match(family, activation, tmp_path):
    settings = {"activation" if family == "distilbert" else "hidden_act": activation, "layer_norm_eps": 1e-3}
    library_class = transformers.AutoModelForSequenceClassification
    reference, tokenize = create_checkpoint(tmp_path, family, library_class, **settings)
    for directory in (tmp_path, tmp_path / "saved"):
        model = nn.models.TextClassifier.from_pretrained(directory)
        for x in (TEXTS, PAIRS):
            assert_allclose(model.predict(x), reference(**tokenize(x)).logits.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_of_masked_language_model_match(family, tmp_path):
    reference, tokenize = create_checkpoint(tmp_path, family, transformers.AutoModelForMaskedLM)
    actual = nn.models.TextEncoder.from_pretrained(tmp_path / "saved").predict(TEXTS)
    assert_allclose(
        actual, compute_means(reference.base_model, tokenize(TEXTS)).detach(), rtol=1e-4, atol=1e-5
    )


def assert_same_training(model, reference, targets, compute_loss):
    """Take twenty steps on alternating batches."""
    optimizer, expected = torch.optim.AdamW(reference.train().parameters(), 1e-3, weight_decay=0.01), []
    batches = [slice(0, 4), slice(4, 8)] * 10
    for rows in batches:
        loss = compute_loss(TRAINING_TEXTS[rows], targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    optimizer = nn.AdamW(1e-3, weight_decay=0.01)
    logs = [
        model.train_on_batch(TRAINING_TEXTS[rows], targets[rows], optimizer=optimizer) for rows in batches
    ]
    assert expected[-1] < 0.9 * expected[1]
    assert_allclose([entry["loss"] for entry in logs], expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning_losses_match(family, tmp_path):
    reference, tokenize = create_checkpoint(tmp_path, family, transformers.AutoModelForSequenceClassification)

    def compute_loss(texts, labels):
        return reference(**tokenize(texts), labels=torch.from_numpy(labels)).loss

    model = nn.models.TextClassifier.from_pretrained(tmp_path)
    assert_same_training(model, reference, np.arange(8) % 3, compute_loss)


def test_contrastive_losses_match(tmp_path):
    reference, tokenize = create_checkpoint(tmp_path, "bert", transformers.AutoModel)

    def compute_loss(*columns):
        anchors, candidates = (compute_means(reference, tokenize(texts)) for texts in columns)
        logits = 20 * torch.cosine_similarity(anchors[:, None], candidates[None], dim=-1)
        return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)))

    model = nn.models.TextEncoder.from_pretrained(tmp_path / "saved")
    assert_same_training(model, reference, TRAINING_TEXTS[::-1], compute_loss)
