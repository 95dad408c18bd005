"""Sample and class weights have the same effect at any batch size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from tiny import (
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    generate_sequences,
)

X, Y = create_tabular_data(48)
WEIGHTS = np.exp(generate_normal(48))


def measure_gradient(x, y, batch_size, **options):
    """Return the mean gradient of an epoch, from steps too small to change it."""
    model, learning_rate = nn.Sequential(nn.Dense(3, initializer=lambda _, shape: np.zeros(shape))), 1e-6
    fit_quietly(model, x, y, optimizer=nn.SGD(learning_rate), batch_size=batch_size, **options)
    return model[0].weight.numpy() / learning_rate / (48 // batch_size)


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize(
    "options",
    [
        {"sample_weight": WEIGHTS},
        {"class_weight": "balanced"},
        {"class_weight": {0: 30}, "sample_weight": WEIGHTS * 1e6},
        {"sample_weight": WEIGHTS, "loss": lambda outputs, targets: (outputs[:, 0] - targets) ** 2},
    ],
    ids=["sample", "balanced", "both", "function"],
)
def test_epoch_gradient_equals_full_batch_gradient(options, batch_size):
    assert_allclose(
        measure_gradient(X, Y, batch_size, **options), measure_gradient(X, Y, 48, **options), atol=1e-3
    )


def test_data_set_is_weighted_like_arrays():
    model = create_fitted_model(
        list(zip(X, Y, WEIGHTS, strict=True)), None, class_weight={1: 4}, batch_size=5
    )
    assert_same_weights(
        model, create_fitted_model(X, Y, sample_weight=WEIGHTS, class_weight={1: 4}, batch_size=5)
    )


@pytest.mark.parametrize("weights_shape", ["rows", "steps"])
def test_batch_of_sequences_uses_weighted_mean(weights_shape):
    x = generate_sequences([2, 5, 3], 4)
    y = [np.resize([0, -1, 2, 1], len(row)) for row in x]
    weights = [np.full(len(row), weight) for row, weight in zip(x, (1, 7, 2), strict=True)]
    model = nn.Sequential(nn.Dense(3), seed=0)
    model.predict(x)
    parameters = model.trainable_parameters()
    step_weights = np.concatenate(weights) * np.where(np.concatenate(y) == 2, 3, 1)

    def compute_loss(_):
        return nn.ops.cross_entropy(
            model(np.concatenate(x)), np.concatenate(y), step_weights, ignore_label=-1
        )

    expected = parameters["0.weight"].numpy() - nn.value_and_grad(compute_loss)(parameters)[1]["0.weight"]
    options = {"loss": nn.CrossEntropy(ignore_label=-1), "optimizer": nn.SGD(1.0), "class_weight": {2: 3}}
    fit_quietly(model, x, y, sample_weight=[1, 7, 2] if weights_shape == "rows" else weights, **options)
    assert_allclose(model[0].weight.numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("interface", ["iterable", "train_on_batch"])
def test_single_row_batches_are_weighted(interface):
    labels, model = np.resize([0, 0, 0, 1], 600), nn.Sequential(nn.Dense(1))
    batches = [(np.zeros((1, 1)), labels[index : index + 1]) for index in range(600)]
    options = {"loss": "binary_cross_entropy", "class_weight": {1: 3}, "optimizer": nn.SGD(0.03)}
    if interface == "iterable":
        fit_quietly(model, iter(batches), None, **options)
    for batch in batches * (interface == "train_on_batch"):
        model.train_on_batch(*batch, **options)
    assert model.predict_proba([[0.0]])[0, 1] == pytest.approx(0.5, abs=0.02)


def test_running_mean_weight_is_saved(tmp_path):
    model = create_mlp()
    model.train_on_batch(X[:9], Y[:9], sample_weight=WEIGHTS[:9], loss="cross_entropy")
    model.save(tmp_path / "model")
    models = model, nn.load(tmp_path / "model")
    for candidate in models:
        candidate.train_on_batch(X[9:12], Y[9:12], sample_weight=WEIGHTS[9:12])
    assert_same_weights(*models)


def test_class_weight_rejects_multilabel_targets():
    with pytest.raises(ValueError, match="y is multilabel, with 3 labels a row"):
        fit_quietly(create_mlp(), X, X[:, :3] > 0, loss="binary_cross_entropy", class_weight="balanced")


@pytest.mark.parametrize("is_padded", [False, True])
def test_sequence_weights_are_independent_of_batch_size(is_padded):
    x = generate_sequences([1, 9] * 24, 4)
    y = [np.full(len(row), len(row) % 3) for row in x]
    if is_padded:
        x = np.array([np.resize(row, (9, 4)) for row in x])
        y = np.array([np.pad(row, (0, 9 - len(row)), constant_values=-1) for row in y])
    options = {"class_weight": "balanced", "loss": nn.CrossEntropy(ignore_label=-1 if is_padded else None)}
    assert_allclose(measure_gradient(x, y, 1, **options), measure_gradient(x, y, 48, **options), atol=1e-3)
