"""The contrastive loss, whose targets are inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny_encoders import write_encoder

QUERIES = ["good film", "bad", "the cafe", "a b c d", "z!"]
DOCUMENTS = ["k", "the good the good", "m n", "film, film", "x y, z"]


def compute_reference_losses(anchors, candidates, scale=20.0):
    anchors, candidates = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (anchors, candidates))
    logits = scale * anchors.astype(np.float64) @ candidates.T
    return np.logaddexp.reduce(logits, axis=1) - np.diag(logits)


@pytest.fixture
def encoder(tmp_path):
    write_encoder(tmp_path)
    return nn.models.TextEncoder.from_pretrained(tmp_path, seed=0)


@pytest.mark.parametrize(("row_count", "scale"), [(1, 20), (7, 20), (33, 500)])
def test_loss_matches_reference(row_count, scale):
    x, y = np.random.default_rng(0).normal(size=(2, row_count, 5))
    expected = compute_reference_losses(x, y, scale).mean()
    assert_allclose(nn.Contrastive(scale=scale)(x, y), expected, rtol=1e-5, atol=1e-5)


def test_gradient_flows_through_x_and_y():
    generator = np.random.default_rng(0)
    (x, y), weight = generator.normal(size=(2, 6, 4)), generator.normal(size=(4, 3))
    model = nn.Sequential(nn.Dense(3, bias=False, initializer=weight))
    model.train_on_batch(x, y, loss="contrastive", optimizer=nn.SGD(1.0, momentum=0.0))
    expected = np.zeros_like(weight)
    for index in np.ndindex(weight.shape):
        step = np.zeros_like(weight)
        step[index] = 1e-6
        upper, lower = (compute_reference_losses(x @ w, y @ w).mean() for w in (weight + step, weight - step))
        expected[index] = (upper - lower) / 2e-6
    assert_allclose(weight - model[0].weight.numpy(), expected, rtol=1e-3, atol=1e-4)


def test_negatives_come_from_each_batch(encoder):
    anchors, candidates = encoder.predict(QUERIES), encoder.predict(DOCUMENTS)
    losses = np.concatenate(
        [compute_reference_losses(anchors[rows], candidates[rows]) for rows in np.s_[:3, 3:]]
    )
    assert_allclose(encoder.evaluate(QUERIES, DOCUMENTS, batch_size=3)["loss"], losses.mean(), rtol=1e-4)
    weights = np.arange(1, 6)
    logs = encoder.evaluate(QUERIES, DOCUMENTS, batch_size=3, sample_weight=weights)
    assert_allclose(logs["loss"], np.average(losses, weights=weights), rtol=1e-4)


@pytest.mark.parametrize("data", [(QUERIES, DOCUMENTS), (list(zip(QUERIES, DOCUMENTS, strict=True)),)])
def test_encoder_learns_to_retrieve_matching_texts(encoder, data):
    history = encoder.fit(
        *data, optimizer=nn.Adam(3e-3), epochs=40, validation=(QUERIES, DOCUMENTS), verbose=False
    )
    encoder.normalize = True
    assert_array_equal((encoder.predict(QUERIES) @ encoder.predict(DOCUMENTS).T).argmax(1), range(5))
    assert history["val_loss"][-1] < history["val_loss"][0] / 10
    assert encoder.classes is None


def test_labels_as_targets_raise(encoder):
    with pytest.raises(ValueError, match="with a contrastive loss, y must hold inputs like x"):
        encoder.fit(QUERIES, [0, 1, 0, 1, 0])


def test_training_without_negatives_raises(encoder):
    with pytest.raises(ValueError, match=r"batch_size .* must be at least 2, got batches of 1"):
        encoder.fit(QUERIES, DOCUMENTS, batch_size=1, verbose=False)
