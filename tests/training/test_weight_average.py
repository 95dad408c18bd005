"""The exponential moving average of the weights in `fit`."""

import copy
import pickle
import signal

import numpy as np
import pytest

import fastnn as nn
from tiny import EpochCallback, assert_same_weights, create_tabular_data, fit_quietly, save_and_reload

X, Y = create_tabular_data()
DECAY = 0.8


def create_model():
    return nn.Sequential(nn.Dense(8), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.2), nn.Dense(3), seed=0)


def train_model(model=None, x=X, y=Y, **options):
    model = create_model() if model is None else model
    options = {"optimizer": model.optimizer or nn.Adam(0.05), "ema_decay": DECAY} | options
    fit_quietly(model, x, y, batch_size=10, shuffle=False, **options)
    return model


def compute_reference(epoch_count):
    """Return the trained weights and their average, from single steps."""
    model, optimizer, average = create_model(), nn.Adam(0.05), None
    for start in list(range(0, 40, 10)) * epoch_count:
        rows = slice(start, start + 10)
        model.train_on_batch(X[rows], Y[rows], loss="cross_entropy", optimizer=optimizer)
        weights = model.state_dict()
        average = {name: DECAY * (average or weights)[name] + (1 - DECAY) * weights[name] for name in weights}
    return weights, average | {"1.batches": weights["1.batches"]}


@pytest.mark.parametrize("epoch_count", [1, 3, 30])
def test_model_ends_with_the_average(epoch_count):
    assert_same_weights(train_model(epochs=epoch_count), compute_reference(epoch_count)[1], 5e-6)


def test_validation_and_callbacks_see_the_average_and_training_does_not():
    seen, options = [], {"epochs": 3, "batch_size": 10, "validation": (X, Y)}
    callback = EpochCallback(lambda model, _: seen.append(model.evaluate(X, Y, batch_size=10)["loss"]))
    history = fit_quietly(create_model(), X, Y, ema_decay=DECAY, callbacks=[callback], **options)
    plain_history = fit_quietly(create_model(), X, Y, **options)
    assert history["val_loss"] == seen != plain_history["val_loss"]
    assert history["loss"] == plain_history["loss"]


def test_training_continues_bit_identically(tmp_path):
    expected, model = train_model(epochs=4), train_model(epochs=2)
    replicas = save_and_reload(model, tmp_path), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for replica in (*replicas, model):
        assert_same_weights(replica, model)
        assert_same_weights(train_model(replica, epochs=2), expected)


def test_checkpoint_resumes_bit_identically(tmp_path):
    expected = train_model(epochs=4, callbacks=[nn.Checkpoint(tmp_path / "{epoch}")])
    assert_same_weights(train_model(nn.load(tmp_path / "1"), optimizer=nn.Adam(0.05), epochs=3), expected)


@pytest.mark.parametrize("raises", [False, True])
def test_signal_handler_saves_the_average_within_an_epoch(raises, tmp_path, monkeypatch):
    def save_model(*_):
        model.save(tmp_path / "model")
        if raises:
            raise KeyboardInterrupt

    def record_steps_and_signal(state, *arguments):
        record_steps(state, *arguments)
        if state.progress.step_count == 1:
            signal.raise_signal(signal.SIGUSR1)

    expected, model = train_model(epochs=2), create_model()
    record_steps, previous_handler = (
        type(model._training).record_steps,
        signal.signal(signal.SIGUSR1, save_model),
    )
    monkeypatch.setattr(type(model._training), "record_steps", record_steps_and_signal)
    try:
        train_model(model, epochs=2)
    except KeyboardInterrupt:
        train_model(model, epochs=2)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert_same_weights(model, expected)
    assert_same_weights(train_model(nn.load(tmp_path / "model"), epochs=2), expected)


def test_assigned_weights_restart_the_average():
    weights = train_model(epochs=1).state_dict()
    model, expected = train_model(epochs=2), train_model(epochs=2, ema_decay=None)
    for item in model, expected:
        item.load_state_dict(weights)
    assert_same_weights(train_model(model), train_model(expected))


def test_fit_without_decay_continues_from_the_average(tmp_path):
    model, expected = train_model(epochs=2), train_model(epochs=2, ema_decay=None)
    expected.load_state_dict(model.state_dict())
    assert_same_weights(train_model(model, ema_decay=None), train_model(expected, ema_decay=None))
    assert_same_weights(train_model(save_and_reload(model, tmp_path)), train_model(expected))


def test_frozen_layer_keeps_its_average():
    model = train_model()
    before, model[0].frozen = model.state_dict(), True
    after = train_model(model).state_dict()
    assert [(after[name] == before[name]).all() for name in ("0.weight", "4.weight")] == [True, False]


def test_early_stopping_restores_the_best_average():
    model, stopping = create_model(), nn.EarlyStopping(patience=2)
    train_model(model, epochs=9, validation=(X, (Y + 1) % 3), callbacks=[stopping])
    assert model.epochs_trained > stopping.best_epoch
    assert_same_weights(model, train_model(epochs=stopping.best_epoch))


def test_divergence_discards_the_average():
    model = train_model()
    with pytest.raises(nn.DivergenceError):
        train_model(model, optimizer=nn.SGD(1e38, weight_decay=10))
    assert_same_weights(model, compute_reference(1)[0])
    assert all(
        np.isfinite(values).all() for values in train_model(model, optimizer=nn.Adam()).state_dict().values()
    )


@pytest.mark.parametrize("decay", [1, -0.1, True, "0.9", np.nan])
def test_invalid_decay_is_rejected(decay):
    with pytest.raises((TypeError, ValueError), match="ema_decay must be"):
        train_model(ema_decay=decay)


def test_running_statistics_are_averaged_with_micro_batches():
    x = np.random.default_rng(0).normal(5, 3, (24, 2))
    options = {"loss": "mse", "optimizer": nn.SGD(0.0), "batch_size": 8, "micro_batch_size": 4}
    statistics = []

    class Recorder(nn.Callback):
        def on_step_end(self, model, step, logs):
            statistics.append(np.array([model[0].running_mean.numpy(), model[0].running_variance.numpy()]))

    fit_quietly(nn.Sequential(nn.BatchNorm(), seed=0), x, x, callbacks=[Recorder()], **options)
    fit_quietly(model := nn.Sequential(nn.BatchNorm(), seed=0), x, x, ema_decay=0.5, **options)
    actual = [model[0].running_mean.numpy(), model[0].running_variance.numpy()]
    np.testing.assert_allclose(actual, np.average(statistics, axis=0, weights=[1, 1, 2]), rtol=1e-5)
