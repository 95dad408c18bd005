"""Validation splits and early stopping."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
from fastnn.data.validation import split_rows
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
)

X, Y = create_tabular_data()


def split_indices(labels, validation, seed=0):
    return split_rows(len(labels), validation, labels, seed)


@given(st.lists(st.integers(1, 30), max_size=6), st.floats(0.05, 0.9), st.integers(0, 9))
def test_split_is_stratified_and_keeps_training_row_per_class(class_sizes, fraction, seed):
    class_sizes = np.array([40, *class_sizes, 40, 200])
    labels = np.arange(len(class_sizes)).repeat(class_sizes)
    training_indices, validation_indices = split_indices(labels, fraction, seed)
    assert sorted([*training_indices, *validation_indices]) == list(range(len(labels)))
    assert (
        np.abs(
            np.bincount(labels[validation_indices], minlength=len(class_sizes)) - class_sizes * fraction
        ).max()
        < 1.5
    )
    assert set(labels[training_indices]) == set(labels)


def test_single_row_classes_cannot_be_split():
    with pytest.raises(ValueError, match="classes are too small"):
        fit_quietly(create_mlp(), X[:3], [0, 1, 2], validation=0.3)


def test_split_is_derived_from_seed_and_excluded_from_training():
    training_indices, validation_indices = split_indices(Y, 0.25, seed=3)
    assert set(validation_indices) != set(split_indices(Y, 0.25, seed=4)[1])
    model, reference_model = create_mlp(seed=3), create_mlp(seed=3)
    for _ in range(2):
        assert fit_quietly(model, X, Y, validation=0.25) == fit_quietly(
            reference_model,
            X[training_indices],
            Y[training_indices],
            validation=(X[validation_indices], Y[validation_indices]),
        )


def test_tail_selects_last_rows_after_gap():
    expected = fit_quietly(create_mlp(), X[:27], Y[:27], validation=(X[30:], Y[30:]))
    assert fit_quietly(create_mlp(), X, Y, validation=nn.Tail(0.25, gap=3)) == expected
    with pytest.raises(ValueError, match="empty"):
        fit_quietly(create_mlp(), X, Y, validation=nn.Tail(0.25, gap=30))


@pytest.mark.parametrize(
    ("epochs", "patience", "expected_epoch_count"),
    [(9, 2, 3), (4, 9, 4)],
    ids=["stops", "reaches epoch limit"],
)
def test_early_stopping_restores_best_weights(epochs, patience, expected_epoch_count):
    model, states = create_mlp(), []
    stopping = nn.EarlyStopping(patience=patience)
    callbacks = [stopping, EpochCallback(lambda model, _: states.append(model.state_dict()))]
    mislabeled_data = (X, (Y + 1) % 3)  # training increases this loss
    logs = fit_quietly(
        model, X, Y, optimizer=nn.Adam(0.2), epochs=epochs, validation=mislabeled_data, callbacks=callbacks
    )
    assert (len(states), stopping.best_epoch) == (expected_epoch_count, 1)
    assert_same_weights(model, states[0])
    assert model.evaluate(*mislabeled_data, batch_size=32)["loss"] == min(logs["val_loss"]) == stopping.best


@pytest.mark.parametrize(
    ("options", "values", "best_epoch"),
    [
        ({"monitor": "val_accuracy"}, [0.1, 0.5, 0.4, 0.5], 2),
        ({"min_delta": 0.1}, [1.0, 0.99, 0.98], 3),
        ({}, [np.nan, 3.0, 2.0, np.nan, 2.5], 3),
    ],
)
def test_early_stopping_detects_improvement(options, values, best_epoch):
    model, stopping = create_fitted_model(X, Y), nn.EarlyStopping(patience=2, **options)
    stop_flags = [stopping.on_epoch_end(model, n, {stopping.monitor: v}) for n, v in enumerate(values, 1)]
    assert (stop_flags.index(True), stopping.best_epoch) == (len(values) - 1, best_epoch)


def test_early_stopping_discards_weights_of_interrupted_fit():
    class InterruptingCallback(nn.Callback):
        def on_epoch_end(self, model, epoch, logs):
            raise KeyboardInterrupt

    model, stopping = nn.Sequential(nn.Dense(1)), nn.EarlyStopping(monitor="loss")
    data = np.ones((4, 2)), np.ones(4)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, loss="mse", callbacks=[stopping, InterruptingCallback()], verbose=False)
    model[0].bias.assign([5])
    model.fit(*data, epochs=0, callbacks=[stopping])
    assert model[0].bias.numpy() == 5


def test_validation_uses_the_batch_size_of_fit():
    def score_batch_size(outputs, _):
        return nn.ops.sum(0 * outputs[:, 0] + 1)

    assert fit_quietly(create_mlp(), X[:2], Y[:2], loss=score_batch_size, batch_size=5, validation=(X, Y))[
        "val_loss"
    ] == [5]


@pytest.mark.parametrize(
    "create_callback", [nn.EarlyStopping, lambda **options: nn.Checkpoint("model", **options)]
)
def test_monitor_undefined_for_single_class_is_reported(create_callback):
    callbacks = [create_callback(monitor="val_roc_auc")]
    with pytest.raises(ValueError, match="'val_roc_auc', which is NaN"):
        fit_quietly(create_mlp(), X, Y, validation=(X, 0 * Y), metrics=["roc_auc"], callbacks=callbacks)
