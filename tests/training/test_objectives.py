"""Losses, metrics and weights as `fit` and `evaluate` apply them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data()
BINARY = Y % 2


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
def test_flat_and_column_targets_give_same_loss(loss):
    flat, column = (
        create_fitted_model(X, y, create_mlp(outputs=1), loss=loss) for y in (BINARY, BINARY[:, None])
    )
    assert_same_weights(flat, column)
    squared_errors = (flat.predict(X)[:, 0] - BINARY) ** 2
    assert flat.evaluate(X, BINARY, loss="mse")["loss"] == pytest.approx(squared_errors.mean())


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
@pytest.mark.parametrize(("output_count", "shape"), [(3, (40,)), (3, (40, 1)), (1, (40, 3)), (40, (40,))])
def test_mismatched_targets_are_never_broadcast(loss, output_count, shape):
    with pytest.raises(ValueError, match="targets must have the outputs' shape"):
        fit_quietly(create_mlp(outputs=output_count), X, np.zeros(shape), loss=loss)


@pytest.mark.parametrize(
    ("activation_class", "output_count", "loss"),
    [(nn.Softmax, 2, "cross_entropy"), (nn.Sigmoid, 1, "binary_cross_entropy")],
)
def test_final_activation_trains_on_logits_and_is_applied_once(activation_class, output_count, loss):
    activation_model, logit_model = (
        create_mlp(activation_class(), outputs=output_count),
        create_mlp(outputs=output_count),
    )
    histories = [
        fit_quietly(m, X, CLASS_NAMES[BINARY], loss=loss, metrics=["accuracy"], epochs=3)
        for m in (activation_model, logit_model)
    ]
    assert histories[0] == histories[1]
    assert_same_weights(activation_model, logit_model)
    probabilities = logit_model.predict_proba(X)
    assert probabilities.shape == (40, 2)
    assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    assert_array_equal(activation_model.predict_proba(X), probabilities)
    assert_array_equal(activation_model.predict(X)[:, -1], probabilities[:, 1])
    assert_array_equal(activation_model.predict_classes(X), CLASS_NAMES[probabilities.argmax(axis=1)])


def test_final_activation_incompatible_with_loss_is_rejected():
    with pytest.raises(ValueError, match=r"ends in a sigmoid.*'binary_cross_entropy'"):
        fit_quietly(create_mlp(nn.Sigmoid()), X, Y)


def test_predict_proba_rejects_regression_model():
    with pytest.raises(ValueError, match="no probabilities"):
        create_fitted_model(X, X[:, :3], loss="mse").predict_proba(X)


def test_threshold_applies_to_probability():
    model = create_fitted_model(X, BINARY, create_mlp(outputs=1), loss="binary_cross_entropy")
    assert_array_equal(model.predict_classes(X, threshold=0.6), model.predict_proba(X)[:, 1] > 0.6)
    with pytest.raises(ValueError, match="threshold"):
        create_fitted_model(X, Y).predict_classes(X, threshold=0.6)


def test_labels_and_one_hot_targets_train_identically():
    assert_same_weights(
        create_fitted_model(X, Y, epochs=3), create_fitted_model(X, np.eye(3)[Y], epochs=3), 1e-6
    )


def test_partial_last_batch_is_trained_and_weighted_by_size():
    x, y = X[:33], Y[:33]
    model = create_mlp()
    logs = fit_quietly(model, x, y, optimizer=nn.SGD(0.0), metrics=["accuracy"])
    assert logs["loss"] == [pytest.approx(-np.log(model.predict_proba(x)[np.arange(33), y]).mean())]
    assert logs["accuracy"] == [pytest.approx((model.predict_classes(x) == y).mean())]
    sequential_model = create_fitted_model(x[32:], y[32:], create_fitted_model(x[:32], y[:32], shuffle=False))
    assert_same_weights(create_fitted_model(x, y, shuffle=False), sequential_model)


def test_integer_sample_weights_equal_row_repetition():
    weights = np.arange(40) % 3
    models = create_mlp(), create_mlp()
    options = {"optimizer": nn.SGD(0.5), "batch_size": 100, "metrics": ["accuracy"], "epochs": 2}
    weighted = fit_quietly(models[0], X, Y, sample_weight=weights, **options)
    repeated = fit_quietly(models[1], X.repeat(weights, axis=0), Y.repeat(weights), **options)
    assert_same_weights(*models, 1e-6)
    assert_allclose(list(weighted.values()), list(repeated.values()), rtol=1e-6)


def test_zero_weight_batch_does_not_update_weights():
    """The other batch has twice the mean weight."""
    options = {"batch_size": 20, "shuffle": False}
    weighted = create_fitted_model(X, Y, sample_weight=np.arange(40) >= 20, optimizer=nn.SGD(0.25), **options)
    assert_same_weights(weighted, create_fitted_model(X[20:], Y[20:], optimizer=nn.SGD(0.5), **options), 1e-7)


def test_balanced_class_weights_apply_only_to_training_loss():
    model = create_mlp()
    logs = fit_quietly(model, X, Y, class_weight="balanced", validation=(X, Y))
    assert_same_weights(model, create_fitted_model(X, Y, sample_weight=1 / np.bincount(Y)[Y]), 1e-6)
    assert logs["val_loss"] == [model.evaluate(X, Y, batch_size=32)["loss"]]


def test_each_time_step_can_have_a_label():
    x = generate_normal(10, 6, 3)
    model = create_fitted_model(
        x, y := x.argmax(axis=-1), metrics=["accuracy"], class_weight={0: 2}, validation=0.2
    )
    assert model.evaluate(x, y)["accuracy"] == pytest.approx((model.predict_classes(x) == y).mean())


@pytest.mark.parametrize("output_count", [1, 3])
def test_accuracy_requires_class_targets_for_any_loss(output_count):
    options = {"loss": "mse", "metrics": ["accuracy"]}
    with pytest.raises(ValueError, match="'accuracy' needs classes"):
        fit_quietly(create_mlp(outputs=output_count), X, np.abs(np.tanh(X[:, :output_count])), **options)
    y = np.eye(3)[Y][:, :output_count]
    model = create_fitted_model(X, y, create_mlp(nn.Sigmoid(), outputs=output_count), **options)
    predictions = model.predict(X)
    is_correct = predictions.argmax(axis=1) == Y if output_count > 1 else (predictions > 0.5) == y
    assert model.evaluate(X, y)["accuracy"] == pytest.approx(is_correct.mean())


@pytest.mark.parametrize(("output_count", "loss"), [(2, "cross_entropy"), (1, "binary_cross_entropy")])
def test_large_logits_give_finite_loss_and_update(output_count, loss):
    model = create_mlp(nn.Rescale(1e4), outputs=output_count)
    assert 100 < fit_quietly(model, X, BINARY, loss=loss)["loss"][0] < np.inf
    assert np.isfinite(model.predict(X)).all()


class SquaredError(nn.Loss):
    def forward(self, outputs, targets):
        return (outputs - targets) ** 2


@pytest.mark.parametrize(
    "loss",
    [SquaredError(), lambda y, t: nn.ops.mean((y - t) ** 2, axis=-1), nn.ops.mse],
    ids=["class", "rows", "scalar"],
)
@pytest.mark.parametrize("y", [X[:, :3], X[:, 0]], ids=["columns", "flat"])
def test_custom_loss_matches_built_in_loss(loss, y):
    models = [create_mlp(outputs=3 if y.ndim > 1 else 1) for _ in "ab"]
    options = {"epochs": 2} | ({} if loss is nn.ops.mse else {"sample_weight": np.arange(40) % 3})
    logs = [
        fit_quietly(model, X, y, loss=model_loss, **options)["loss"]
        for model, model_loss in zip(models, (loss, "mse"), strict=True)
    ]
    assert_allclose(*logs, rtol=1e-5)
    assert_same_weights(*models, 1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.ops.mse, "cannot apply sample_weight"),
        (lambda y, t: nn.ops.sum(y, axis=0), "a score for each row"),
    ],
)
def test_loss_without_per_row_values_rejects_sample_weights(loss, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(create_mlp(), X, X[:, :3], loss=loss, sample_weight=np.ones(40))


class LogisticLoss(nn.Loss):
    activation = "sigmoid"

    def forward(self, logits, targets):
        return nn.ops.softplus(logits) - logits * targets


def test_custom_loss_with_activation_handles_classes_like_built_in_loss():
    options = {"class_weight": {"bee": 3}, "metrics": ["accuracy", "f1"]}
    custom_model, built_in_model = create_mlp(nn.Sigmoid(), outputs=1), create_mlp(outputs=1)
    logs = fit_quietly(custom_model, X, CLASS_NAMES[BINARY], loss=LogisticLoss(), **options)
    assert_allclose(
        list(logs.values()),
        list(
            fit_quietly(
                built_in_model, X, CLASS_NAMES[BINARY], loss="binary_cross_entropy", **options
            ).values()
        ),
        rtol=1e-5,
    )
    assert_allclose(custom_model.predict_proba(X), built_in_model.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match="logit or a probability"):
        built_in_model.evaluate(X, BINARY, loss=SquaredError(), metrics=["accuracy"])


class DoubledCrossEntropy(nn.CrossEntropy):
    def forward(self, logits, labels):
        return -2 * nn.ops.sum(nn.ops.log_softmax(logits) * (labels[..., None] == np.arange(3)), -1)


def test_custom_softmax_loss_handles_labels_like_built_in_loss():
    model, y = create_mlp(), np.where(Y, Y, -1)[:, None]
    losses = [
        model.evaluate(X, y, loss=loss_class(ignore_label=-1))["loss"]
        for loss_class in (DoubledCrossEntropy, nn.CrossEntropy)
    ]
    assert losses[0] == pytest.approx(2 * losses[1])
    with pytest.raises(ValueError, match="labels in y must be"):
        model.evaluate(X, Y + 1, loss=DoubledCrossEntropy())


def test_non_final_softmax_is_not_applied_twice():
    with pytest.raises(ValueError, match="apply it last"):
        fit_quietly(create_mlp(nn.Softmax(), nn.GlobalAvgPool()), generate_normal(40, 2, 4), Y)


def test_function_loss_is_omitted_from_saved_model(tmp_path):
    model = create_fitted_model(X, X[:, :3], loss=lambda y, t: abs(y - t))
    model.save(tmp_path / "model")
    loaded = nn.load(tmp_path / "model")
    with pytest.raises(ValueError, match="pass loss again"):
        loaded.evaluate(X, X[:, :3])
    assert_same_weights(
        create_fitted_model(X, X[:, :3], loaded, loss=lambda y, t: abs(y - t)),
        create_fitted_model(X, X[:, :3], model),
    )


@pytest.mark.parametrize("ignore_label", [-100, 0])
def test_ignored_label_equals_removed_row(ignore_label):
    y = np.where(np.arange(40) % 4 == 0, ignore_label, Y)
    is_included = y != ignore_label
    options = {
        "batch_size": 100,
        "epochs": 2,
        "metrics": ["accuracy", "f1", "roc_auc"],
        "class_weight": "balanced",
    }
    models = create_mlp(), create_mlp()
    logs = fit_quietly(models[0], X, y, loss=nn.CrossEntropy(ignore_label=ignore_label), **options)
    assert_allclose(
        list(logs.values()),
        list(fit_quietly(models[1], X[is_included], y[is_included], **options).values()),
        rtol=1e-5,
    )
    assert_same_weights(*models, 1e-5)
    with pytest.raises(ValueError, match=f"from 0 to 2 or the ignored {ignore_label}, but row 0 has -7"):
        models[0].evaluate(X[:1], [-7])


def test_ctc_learns_unaligned_labels(tmp_path):
    generator = np.random.default_rng(0)
    labels = [generator.integers(3, size=generator.integers(0, 4)) for _ in range(200)]
    frames = [
        np.concatenate([[3], *([label] * generator.integers(1, 4) + [3] for label in row)]) for row in labels
    ]
    x, y = [np.eye(4)[row] for row in frames], [CLASS_NAMES[row].tolist() for row in labels]
    model = nn.Sequential(nn.Conv1D(16, 3, padding="same"), nn.ReLU(), nn.Dense(4), seed=0)
    fit_quietly(model, x, y, loss="ctc", optimizer=nn.Adam(0.03), epochs=25, validation=0.1)
    model.save(tmp_path / "model")
    assert [row.tolist() for row in nn.load(tmp_path / "model").predict_classes(x)] == y


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([[0], [1, 1, 0]], {}, "row 1 has 3 steps and needs 4"),
        ([[0], [2, 1]], {}, r"the blank, 2, cannot be a label.*row 1"),
        ([[0, -1, 1], [1, 0, 1]], {}, "may follow a -1, but row 0"),
        ([[0], [1, 5]], {}, "row 1 has 5"),
        ([[0], [1, 0]], {"metrics": ["accuracy"]}, "CTC's targets do not allow"),
    ],
)
def test_targets_that_ctc_cannot_align_are_reported(y, options, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(create_mlp(), generate_normal(2, 3, 4), y, loss="ctc", **options)
