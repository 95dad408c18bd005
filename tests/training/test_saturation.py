"""Counts, rankings and norms stay correct where float32 would saturate."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import fastnn as nn
from tiny import create_mlp, create_tabular_data, fit_quietly, generate_normal


def test_counts_are_exact_above_2_to_the_24():
    labels = np.zeros((1, 2**24 + 7), np.uint8)
    labels[0, :3] = 1
    scores = np.zeros((*labels.shape, 1), np.int8)
    scores[0, 2:7] = 1
    metrics = ["accuracy", "balanced_accuracy"]
    result = nn.Sequential(nn.Rescale(1)).evaluate(
        scores, labels, loss="binary_cross_entropy", metrics=metrics
    )
    assert result["accuracy"] == (labels.size - 6) / labels.size
    assert result["balanced_accuracy"] == pytest.approx((1 / 3 + 1 - 4 / (labels.size - 3)) / 2, abs=1e-14)


@pytest.mark.parametrize("final_layers", [[], [nn.Softmax()]], ids=["logits", "Softmax"])
def test_multiclass_rankings_use_logits(final_layers):
    logits, labels = 200 * generate_normal(90, 4), np.arange(90) % 4
    options = {"loss": "cross_entropy", "metrics": ["roc_auc", "top_2_accuracy"]}
    result = nn.Sequential(nn.Rescale(1), *final_layers).evaluate(logits, labels, **options)
    log_odds = [
        logits[:, index] - scipy.special.logsumexp(np.delete(logits, index, 1), 1) for index in range(4)
    ]
    assert result["roc_auc"] == pytest.approx(
        np.mean([roc_auc_score(labels == i, log_odds[i]) for i in range(4)])
    )
    assert result["top_2_accuracy"] == (np.argsort(logits)[:, -2:] == labels[:, None]).any(axis=1).mean()


def test_final_sigmoid_ranks_and_predicts_from_logits():
    logits, labels = 40 + generate_normal(50, 1), np.arange(50) % 2
    model = nn.Sequential(nn.Sigmoid())
    result = model.evaluate(logits, labels, loss="binary_cross_entropy", metrics=["roc_auc"])
    assert result["roc_auc"] == pytest.approx(roc_auc_score(labels, logits))
    assert_allclose(np.log(model.predict_proba(logits)[:, :1]), -logits, rtol=1e-5)


def test_clip_norm_handles_gradient_whose_square_overflows():
    model = nn.Sequential(nn.Dense(1, bias=False, initializer=np.zeros((2, 1))))
    model.train_on_batch([[3e25, 4e25]], [1.0], loss="mae", optimizer=nn.SGD(1.0, clip_norm=1.0))
    assert_allclose(model[0].weight.numpy(), [[0.6], [0.8]], rtol=1e-6)


def test_overflowing_gradient_norm_raises_divergence_error():
    model = nn.Sequential(nn.Dense(1, initializer=np.zeros((2, 1))))
    with pytest.raises(nn.DivergenceError):
        model.train_on_batch([[3e38, 3e38]], [1.0], loss="mae", optimizer=nn.SGD(1.0, clip_norm=1.0))


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy", lambda outputs, _: outputs])
def test_softmax_over_one_unit_is_rejected(loss):
    x, y = create_tabular_data()
    with pytest.raises(ValueError, match=r"Softmax over the shape \(32, 1\)"):
        fit_quietly(create_mlp(nn.Softmax(), outputs=1), x, y > 0, loss=loss)
