"""Metrics equal scikit-learn's over the entire data set, for any batch size."""

from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

import fastnn as nn
from fastnn.training.state import TrainingState
from tiny import create_mlp, create_tabular_data, fit_quietly, generate_normal

IDENTITY_MODEL = nn.Sequential(nn.Rescale(1))
CONFUSION_METRICS = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "iou": sk.jaccard_score,
}


def compute_expected_scores(y, predicted, average, weights):
    scores = {}
    for name, function in CONFUSION_METRICS.items():
        score = partial(function, y, predicted, sample_weight=weights, zero_division=0)
        scores[name] = score(average=average)
        scores |= {
            f"{averaging}_{name}": score(average=averaging) for averaging in ("macro", "micro", "weighted")
        }
    return scores


def assert_scores(outputs, y, loss, weights, expected):
    for batch_size in (7, 1000):
        scores = IDENTITY_MODEL.evaluate(
            outputs, y, loss=loss, metrics=list(expected), sample_weight=weights, batch_size=batch_size
        )
        assert {name: scores[name] for name in expected} == pytest.approx(
            expected, rel=1e-12 if weights is None else 1e-6
        )


@pytest.fixture(params=[None, np.arange(200) % 4 / 3], ids=["plain", "weighted"])
def weights(request):
    return request.param


@pytest.mark.parametrize("class_count", [2, 11])
@pytest.mark.parametrize("as_labels", [True, False])
def test_multiclass_metrics_match_scikit_learn(class_count, as_labels, weights):
    logits = generate_normal(200, class_count)
    y, predicted = (logits + generate_normal(200, class_count, seed=1)).argmax(axis=1), logits.argmax(axis=1)
    probabilities, one_hot_targets = (
        softmax(logits.astype(float), 1)[:, class_count == 2 :],
        np.eye(class_count)[y][:, class_count == 2 :],
    )
    expected = compute_expected_scores(y, predicted, "binary" if class_count == 2 else "macro", weights) | {
        "accuracy": sk.accuracy_score(y, predicted, sample_weight=weights),
        "balanced_accuracy": sk.balanced_accuracy_score(y, predicted, sample_weight=weights),
        "roc_auc": sk.roc_auc_score(one_hot_targets, probabilities, sample_weight=weights),
        "average_precision": sk.average_precision_score(
            one_hot_targets, probabilities, sample_weight=weights
        ),
    }
    if class_count > 2:
        expected["top_3_accuracy"] = sk.top_k_accuracy_score(y, logits, k=3, sample_weight=weights)
    assert_scores(logits, y if as_labels else np.eye(class_count)[y], "cross_entropy", weights, expected)


@pytest.mark.parametrize("shape", [(200,), (200, 2), (200, 5)])
def test_sigmoid_metrics_with_ties_match_scikit_learn(shape, weights):
    logits = generate_normal(*shape).round(1)
    y, predicted = logits + generate_normal(*shape, seed=1) > 0.5, logits > 0
    expected = compute_expected_scores(y, predicted, "macro" if y.ndim > 1 else "binary", weights) | {
        "roc_auc": sk.roc_auc_score(y, logits, sample_weight=weights),
        "average_precision": sk.average_precision_score(y, logits.astype(float), sample_weight=weights),
    }
    assert_scores(logits, y, "binary_cross_entropy", weights, expected)
    threshold_scores = IDENTITY_MODEL.evaluate(
        logits, y, loss="binary_cross_entropy", metrics=[nn.Recall(average="micro", threshold=0.8)]
    )
    assert threshold_scores["micro_recall"] == pytest.approx(
        sk.recall_score(y, expit(logits) > 0.8, average="micro")
    )


def test_absent_classes_are_excluded():
    logits, y = np.eye(5)[[0, 0, 1, 3]], [0, 1, 1, 1]
    scores = IDENTITY_MODEL.evaluate(logits, y, loss="cross_entropy", metrics=["iou", "balanced_accuracy"])
    assert (scores["iou"], scores["balanced_accuracy"]) == pytest.approx(
        ((1 / 2 + 1 / 3 + 0) / 3, (1 + 1 / 3) / 2)
    )
    assert np.isnan(
        IDENTITY_MODEL.evaluate(logits, [1] * 4, loss="cross_entropy", metrics=["roc_auc"])["roc_auc"]
    )


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("shape", [(200,), (200, 3)])
def test_regression_metrics_match_scikit_learn(shape, offset, weights):
    y = generate_normal(*shape) + np.float32(offset)
    outputs = y + generate_normal(*shape, seed=1) / 2
    arguments = {"y_true": y.astype(float), "y_pred": outputs.astype(float), "sample_weight": weights}
    expected = {
        "mae": sk.mean_absolute_error(**arguments),
        "rmse": sk.mean_squared_error(**arguments) ** 0.5,
        "r2": sk.r2_score(**arguments),
    }
    scores = IDENTITY_MODEL.evaluate(
        outputs, y, loss="huber", metrics=list(expected), sample_weight=weights, batch_size=7
    )
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-6)


def test_training_logs_match_evaluate():
    (x, y), model = create_tabular_data(), create_mlp()
    logs = fit_quietly(
        model, x, y, optimizer=nn.SGD(0), metrics=["roc_auc", "f1", "top_2_accuracy"], batch_size=7
    )
    assert {name: values[0] for name, values in logs.items()} == pytest.approx(model.evaluate(x, y))


def test_each_logged_value_has_optimization_direction():
    def is_higher_better(name):
        return TrainingState().compute_improvement(name, 2.0, 1.0) > 0

    assert all(map(is_higher_better, ["val_f1", "top_5_accuracy", "val_mask_iou", "r2", "average_precision"]))
    assert not any(map(is_higher_better, ["loss", "val_accuracy_loss", "val_rmse", "f1_mae", "penalty"]))


@pytest.mark.parametrize(
    ("target", "predicted", "edit_distance"),
    [("kitten", "sitting", 3), ("abc", "", 3), ("a", "xxaxx", 4), ("abcd", "bcda", 2)],
)
def test_error_rate_uses_edit_distance(target, predicted, edit_distance):
    assert nn.error_rate([target, "same"], [predicted, "same"]) == edit_distance / (len(target) + 4)
    with pytest.raises(ValueError, match="as many sequences"):
        nn.error_rate([target], [])
