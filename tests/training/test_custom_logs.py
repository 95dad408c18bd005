"""Metric functions, values from callbacks and named loss terms, and how they are monitored."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score, mean_pinball_loss, median_absolute_error

import fastnn as nn
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    generate_sequences,
    save_and_reload,
)

X, Y = create_tabular_data(43)


def median_margin(targets, outputs):
    return np.median(outputs[np.arange(len(targets)), targets] - outputs.mean(axis=1))


class MedianMargin(nn.Metric):
    higher_is_better = True

    def compute_score(self, targets, outputs):
        return median_margin(targets, outputs)


def get_metric_arguments(model, x, y, **options):
    def record_arguments(targets, outputs, sample_weight=None):
        calls.append((targets, outputs, sample_weight))
        return 0

    calls = []
    model.evaluate(x, y, metrics=[record_arguments], **options)
    (arguments,) = calls
    return arguments


@pytest.mark.parametrize("metric", [median_margin, MedianMargin()])
def test_metric_is_computed_on_all_rows(metric):
    model, options = create_mlp(), {"optimizer": nn.SGD(0), "batch_size": 5, "epochs": 2}
    history = fit_quietly(
        model, X, CLASS_NAMES[Y], metrics=[metric], validation=(X[:9], CLASS_NAMES[Y[:9]]), **options
    )
    assert history["median_margin"] == pytest.approx([median_margin(Y, model.predict(X))] * 2)
    assert history["val_median_margin"] == pytest.approx([median_margin(Y[:9], model.predict(X[:9]))] * 2)


def test_function_may_fail_on_the_first_rows():
    def count_last_class(targets, outputs):
        return np.bincount(targets)[2]

    x, y = generate_normal(600, 4), np.arange(600) // 200
    assert fit_quietly(create_mlp(), x, y, metrics=[count_last_class])["count_last_class"] == [200]


def test_scikit_learn_metrics_take_sample_weights():
    model, weights = create_mlp(outputs=1), np.arange(43.0)
    metrics = [median_absolute_error, partial(mean_pinball_loss, alpha=0.9)]
    logs = model.evaluate(X, X[:, 0], loss="mse", metrics=metrics, sample_weight=weights, batch_size=8)
    expected = [metric(X[:, 0], model.predict(X), sample_weight=weights) for metric in metrics]
    assert [logs["median_absolute_error"], logs["mean_pinball_loss"]] == pytest.approx(expected)


def test_targets_of_one_output_have_its_shape():
    model = create_mlp(outputs=1)
    for loss in "mse", "binary_cross_entropy":
        targets, outputs, weights = get_metric_arguments(model, X, Y % 2, loss=loss)
        assert (targets.shape, outputs.shape, weights) == ((43, 1), (43, 1), None)


@pytest.mark.parametrize("lengths", [[4] * 5, [1, 9, 2, 7, 3]])
@pytest.mark.parametrize("ignore_label", [None, 2])
def test_time_steps_become_rows_if_ragged_or_ignored(lengths, ignore_label):
    model, x = create_mlp(), generate_sequences(lengths, 3)
    y, loss = [row.argmax(axis=1) for row in x], nn.CrossEntropy(ignore_label=ignore_label)
    targets, outputs, _ = get_metric_arguments(model, x, y, loss=loss, batch_size=2)
    is_counted = np.concatenate(y) != ignore_label
    assert targets.ndim == (2 if lengths[0] == 4 and ignore_label is None else 1)
    assert_array_equal(targets.ravel(), np.concatenate(y)[is_counted])
    assert_allclose(outputs.reshape(-1, 3), np.concatenate(model.predict(x))[is_counted], atol=1e-6)


def test_batches_of_different_lengths_are_joined():
    batches = [(generate_normal(2, length, 3), np.full((2, length), length % 3)) for length in (4, 2)]
    targets, outputs, _ = get_metric_arguments(
        create_mlp(), lambda: iter(batches), None, loss="cross_entropy"
    )
    assert (targets.tolist(), outputs.shape) == ([1] * 8 + [2] * 4, (12, 3))


def test_files_omit_functions_and_pickles_keep_them(tmp_path):
    model = create_fitted_model(X, Y, metrics=[median_margin, "accuracy"])
    assert list(save_and_reload(model, tmp_path).evaluate(X, Y)) == ["loss", "accuracy"]
    assert pickle.loads(pickle.dumps(model)).evaluate(X, Y) == model.evaluate(X, Y)
    model = create_fitted_model(X, Y, metrics=[MedianMargin()])
    assert save_and_reload(model, tmp_path, MedianMargin).evaluate(X, Y) == model.evaluate(X, Y)


class ScoreLogger(nn.Callback):
    def __init__(self, *scores):
        self.scores = scores

    def on_epoch_end(self, model, epoch, logs):
        if epoch <= len(self.scores):
            logs["score"] = self.scores[epoch - 1]


@pytest.mark.parametrize(("mode", "best_epoch"), [("max", 2), ("min", 1)])
def test_monitors_follow_a_value_from_a_later_callback(mode, best_epoch, tmp_path):
    stopping = nn.EarlyStopping(monitor="score", mode=mode, patience=3)
    checkpoint = nn.Checkpoint(tmp_path / "{epoch}-{score:.0f}", monitor="score", mode=mode)
    optimizer = nn.SGD(nn.ReduceOnPlateau(1, monitor="score", mode=mode, patience=0, factor=0.5))
    callbacks, model = [stopping, checkpoint, ScoreLogger(1, np.float32(5), 3, 2, 4, 9)], create_mlp()
    history = fit_quietly(model, X, Y, epochs=6, optimizer=optimizer, callbacks=callbacks)
    assert history["learning_rate"] == [1] * (best_epoch + 1) + [0.5, 0.25]
    paths = sorted(tmp_path.iterdir())
    assert [path.name for path in paths] == ["1-1", "2-5"][:best_epoch]
    assert_same_weights(model, nn.load(paths[-1]))


def test_checkpoint_resumes_monitors_of_a_callback_value(tmp_path):
    def train_model(model):
        callbacks = [
            nn.Checkpoint(tmp_path / "{epoch}"),
            nn.EarlyStopping(monitor="score", mode="max", patience=3),
        ]
        optimizer = nn.Adam(nn.ReduceOnPlateau(0.1, monitor="score", mode="max", patience=0))
        options = {"optimizer": optimizer, "callbacks": [*callbacks, ScoreLogger(1, 5, 3, 2, 4, 9)]}
        return fit_quietly(model, X, Y, epochs=6 - model.epochs_trained, **options), model

    history, expected = train_model(create_mlp())
    resumed_history, model = train_model(nn.load(tmp_path / "3"))
    assert resumed_history == {name: values[3:] for name, values in history.items()}
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("metric", "mode", "best_epoch"),
    [(median_margin, "max", 3), (MedianMargin(), None, 3), (MedianMargin(), "min", 1)],
)
def test_mode_sets_the_direction_of_a_metric(metric, mode, best_epoch):
    stopping = nn.EarlyStopping(monitor="val_median_margin", mode=mode)
    options = {"optimizer": nn.SGD(0.3), "metrics": [metric], "validation": (X, Y), "callbacks": [stopping]}
    fit_quietly(create_mlp(), X, Y, epochs=3, **options)
    assert stopping.best_epoch == best_epoch


class Spread(nn.Metric):
    def forward(self, outputs, targets):
        return nn.ops.var(outputs, axis=-1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"metrics": [median_margin], "callbacks": [nn.EarlyStopping(monitor="median_margin")]},
            ValueError,
            "direction is unknown",
        ),
        (
            {"metrics": [Spread()], "optimizer": nn.SGD(nn.ReduceOnPlateau(1, monitor="spread"))},
            ValueError,
            "direction is unknown",
        ),
        ({"callbacks": [ScoreLogger(1), nn.EarlyStopping(monitor="score")]}, ValueError, "needs mode="),
        ({"callbacks": [nn.EarlyStopping(monitor="score", mode="max")]}, ValueError, "logs only"),
        ({"metrics": [lambda outputs: 0]}, TypeError, r"'lambda' must take \(targets, outputs\)"),
        (
            {"metrics": [median_margin], "sample_weight": np.ones(43)},
            TypeError,
            "has no parameter of that name",
        ),
        ({"metrics": [accuracy_score]}, ValueError, r"'accuracy_score' got .* outputs of shape \(43, 3\)"),
        ({"metrics": [lambda targets, outputs: None]}, TypeError, "must return one number, got None"),
        ({"metrics": [nn.Accuracy]}, TypeError, r"pass Accuracy\(\)"),
        ({"metrics": [nn.CrossEntropy()]}, ValueError, "metrics must be among"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(options, error, message):
    model = create_fitted_model(X, Y)
    with pytest.raises(error, match=message):
        fit_quietly(model, X, Y, **options)
    assert_same_weights(model, create_fitted_model(X, Y))


def test_invalid_modes_and_values_are_rejected():
    for create in (
        nn.EarlyStopping,
        partial(nn.Checkpoint, "path", monitor="loss"),
        partial(nn.ReduceOnPlateau, 1),
    ):
        with pytest.raises(ValueError, match=r"mode must be one of \['min', 'max'\], got 'auto'"):
            create(mode="auto")
    with pytest.raises(ValueError, match="monitor=None"):
        nn.Checkpoint("path", mode="max")
    options = {
        "loss": "cross_entropy",
        "metrics": [median_margin],
        "monitor": "median_margin",
        "verbose": False,
    }
    with pytest.raises(ValueError, match="direction is unknown"):
        nn.random_restarts(lambda seed: create_mlp(seed=seed), X, Y, **options)
    stopping = nn.EarlyStopping(monitor="score", mode="max")
    with pytest.raises(ValueError, match="this epoch has logged only"):
        fit_quietly(create_mlp(), X, Y, callbacks=[ScoreLogger(), stopping])
    with pytest.raises(TypeError, match="must be a number, got 'high'"):
        fit_quietly(create_mlp(), X, Y, callbacks=[ScoreLogger("high"), stopping])
    with pytest.raises(TypeError, match="must return one number"):
        create_mlp().evaluate(X, Y, loss="cross_entropy", metrics=[lambda targets, outputs: targets])


class ScoredStep(nn.Model):
    def __init__(self):
        super().__init__(seed=0)
        self.total = nn.Parameter(())

    def train_step(self, x):
        self.total.assign(self.total + 1)
        return {"loss": nn.ops.mean(x), "reward": self.total + 0}


def test_value_of_a_custom_step_needs_a_mode():
    with pytest.raises(ValueError, match="'reward', whose direction is unknown"):
        ScoredStep().fit(X, callbacks=[nn.EarlyStopping(monitor="reward")])
    stopping = nn.EarlyStopping(monitor="reward", mode="max")
    ScoredStep().fit(X, epochs=3, callbacks=[stopping, nn.EarlyStopping(monitor="loss")], verbose=False)
    assert stopping.best_epoch == 3


class SquarePenalty(nn.Layer):
    def __init__(self, name):
        self.name = name

    def forward(self, x):
        self.add_loss(nn.ops.mean(x * x), name=self.name)
        return x


def test_named_terms_are_logged_as_parts_of_the_loss():
    def create_model(*names):
        return create_mlp(*map(SquarePenalty, names))

    model, reference = create_model("size", "size", None), create_model(None, None, None)
    history, expected = (fit_quietly(item, X, Y, validation=(X, Y)) for item in (model, reference))
    assert_same_weights(model, reference)
    assert list(history)[:4] == ["loss", "data_loss", "size", "penalty"]
    assert history["val_size"] == pytest.approx([2 * np.mean(model.predict(X) ** 2)])
    assert history["loss"] == pytest.approx(expected["loss"])
    assert history["size"] == pytest.approx([2 * history["penalty"][0]])
    assert list(fit_quietly(create_model("size"), X, Y)) == ["loss", "data_loss", "size"]


@pytest.mark.parametrize("name", ["loss", "val_size", "learning_rate", "", 3, "accuracy"])
def test_term_name_must_be_new(name):
    with pytest.raises(ValueError, match=repr(name)):
        fit_quietly(create_mlp(SquarePenalty(name)), X, Y, metrics=["accuracy"])


@pytest.mark.parametrize("order", [1, -1])
def test_csv_log_has_the_numbers_that_callbacks_add(tmp_path, order):
    class Scores(nn.Callback):
        def on_epoch_end(self, model, epoch, logs):
            logs |= {"score": np.array(epoch / 2), "remark": "text"} | ({"=late": 7} if epoch == 3 else {})

    path, model, losses = tmp_path / "log.csv", create_mlp(), []
    for callbacks in ([], [Scores()], [Scores()], [Scores()], []):
        history = fit_quietly(model, X, Y, callbacks=[nn.CSVLog(path), *callbacks][::order])
        losses += history["loss"]
    cells = [",", "1.0,", "1.5,7.0", "2.0,", ","]
    rows = [f"{index + 1},{loss},{cells[index]}" for index, loss in enumerate(losses)]
    assert path.read_text().splitlines() == ["epoch,loss,score,'=late", *rows]
