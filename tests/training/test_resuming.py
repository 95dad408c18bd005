"""A script that is killed and rerun with the same arguments matches an uninterrupted run."""

import pickle
import signal

import numpy as np
import pytest

import fastnn as nn
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
)

X, Y = create_tabular_data(60)
VALIDATION = X[:20], np.where(np.arange(20) % 3, Y[:20], (Y[:20] + 1) % 3)  # best after a few epochs
EPOCH_COUNT = 20


def decay_learning_rate(model, _):
    model.optimizer.learning_rate *= 0.95


OPTIMIZERS = {
    "cosine": lambda: (nn.Adam(nn.WarmUp(nn.CosineDecay(0.05, epochs=12), steps=3)), []),
    "plateau": lambda: (nn.SGD(nn.ReduceOnPlateau(0.2, patience=0), momentum=0.9), []),
    "callback": lambda: (nn.Adam(0.05), [EpochCallback(decay_learning_rate)]),
}


def run_script(directory, optimizer_name, kill_after_saves=None):
    """Return the model, or None if the script was killed right after `kill_after_saves` checkpoint writes."""
    directory.mkdir(exist_ok=True)
    latest_path = directory / "latest"
    model = nn.load(latest_path) if latest_path.exists() else create_mlp(dropout=0.1)
    optimizer, callbacks = OPTIMIZERS[optimizer_name]()
    callbacks += [
        nn.Checkpoint(latest_path),
        nn.Checkpoint(directory / "best-{epoch}", monitor="val_loss"),
        nn.CSVLog(directory / "log.csv"),
        nn.EarlyStopping(patience=3),
    ]
    save, save_count = nn.Model.save, 0

    def save_and_exit(model, path):
        nonlocal save_count
        save(model, path)
        if (save_count := save_count + 1) == kill_after_saves:
            raise SystemExit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Model, "save", save_and_exit)
        options = {"optimizer": optimizer, "callbacks": callbacks, "validation": VALIDATION, "batch_size": 16}
        try:
            fit_quietly(
                model, X, Y, loss="cross_entropy", epochs=EPOCH_COUNT - model.epochs_trained, **options
            )
        except SystemExit:
            return None
    return model


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("kill_after_saves", [2, 3])
def test_killed_runs_match_uninterrupted_run(optimizer_name, kill_after_saves, tmp_path):
    uninterrupted_directory, killed_directory = tmp_path / "whole", tmp_path / "killed"
    expected = run_script(uninterrupted_directory, optimizer_name)
    assert 4 < expected.epochs_trained < EPOCH_COUNT
    while (model := run_script(killed_directory, optimizer_name, kill_after_saves)) is None:
        pass
    for result in (model, run_script(killed_directory, optimizer_name)):  # the rerun trains no epoch
        assert result.epochs_trained == expected.epochs_trained
        assert_same_weights(result, expected)
    assert {path.name for path in killed_directory.iterdir()} == {
        path.name for path in uninterrupted_directory.iterdir()
    }
    assert (killed_directory / "log.csv").read_text() == (uninterrupted_directory / "log.csv").read_text()


def test_early_stopping_resets_on_different_data(tmp_path):
    run_script(tmp_path, "cosine")
    model, stopping = nn.load(tmp_path / "latest"), nn.EarlyStopping(patience=3)
    first_epoch = model.epochs_trained + 1
    fit_quietly(
        model,
        X,
        Y,
        epochs=EPOCH_COUNT - model.epochs_trained,
        validation=(X, (Y + 1) % 3),
        callbacks=[stopping],
    )
    assert stopping.best_epoch >= first_epoch


@pytest.mark.parametrize(
    ("create_optimizer", "should_resume"),
    [
        (lambda: nn.Adam(nn.CosineDecay(0.1, epochs=4)), True),
        (lambda: nn.Adam(nn.CosineDecay(0.1, epochs=2)), False),  # this schedule has ended
    ],
)
def test_equal_optimizer_resumes_loaded_model(create_optimizer, should_resume):
    model = create_fitted_model(X, Y, optimizer=create_optimizer(), epochs=2)
    loaded = create_fitted_model(
        X, Y, pickle.loads(pickle.dumps(model)), optimizer=create_optimizer(), epochs=2
    )
    assert_same_weights(
        loaded,
        create_fitted_model(X, Y, model, optimizer=None if should_resume else create_optimizer(), epochs=2),
    )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_handler_saves_between_steps(signal_number, tmp_path):
    call_count = 0

    def raise_signal_once(x):
        nonlocal call_count
        if (call_count := call_count + 1) == 4:
            signal.raise_signal(signal_number)
        return x

    identity = nn.custom_op(raise_signal_once, lambda upstream, *_: upstream)

    class Signalling(nn.Layer):
        def forward(self, x):
            return identity(x)

    def save_and_exit(*_):
        model.save(tmp_path / "model")
        raise SystemExit

    model, previous_handler = create_mlp(Signalling()), signal.signal(signal_number, save_and_exit)
    try:
        with pytest.raises(SystemExit):
            fit_quietly(model, X, Y, batch_size=8)
        assert signal.getsignal(signal_number) is save_and_exit
    finally:
        signal.signal(signal_number, previous_handler)
    resumed = create_fitted_model(X, Y, nn.load(tmp_path / "model", custom=[Signalling]), batch_size=8)
    assert_same_weights(resumed, create_fitted_model(X, Y, batch_size=8))


def save_within_fit(directory):
    def create_optimizer():
        return nn.Adam(nn.CosineDecay(0.1, epochs=4))

    fit_quietly(
        create_mlp(),
        X,
        Y,
        optimizer=create_optimizer(),
        epochs=4,
        callbacks=[nn.Checkpoint(directory / "{epoch}")],
    )
    return nn.load(directory / "3"), create_optimizer()


@pytest.mark.parametrize("change", ["data", "head"])
def test_fine_tuning_checkpoint_restarts_schedule(change, tmp_path):
    model, optimizer = save_within_fit(tmp_path)
    if change == "head":
        model.layers = [*model.layers[:-1], nn.Dense(3)]
    logs = fit_quietly(model, X, (Y + (change == "data")) % 3, optimizer=optimizer, epochs=1)
    assert logs["learning_rate"][0] > 0.09


def test_fit_with_zero_epochs_keeps_optimizer_state(tmp_path):
    model, optimizer = save_within_fit(tmp_path)
    fit_quietly(model, X, Y, optimizer=nn.SGD(1.0), epochs=0)
    assert_same_weights(create_fitted_model(X, Y, model, optimizer=optimizer), nn.load(tmp_path / "4"))


@pytest.mark.parametrize("change", ["learning_rate", "batch_size"])
def test_early_stopped_run_resumes_with_different_settings(change, tmp_path):
    options = {
        "epochs": 9,
        "callbacks": [
            nn.EarlyStopping(monitor="loss", patience=1, min_delta=9),
            nn.Checkpoint(tmp_path / "model"),
        ],
    }
    fit_quietly(create_mlp(), X, Y, **options)
    assert not fit_quietly(nn.load(tmp_path / "model"), X, Y, **options)["loss"]
    model = nn.load(tmp_path / "model")
    model.optimizer.learning_rate /= 2 if change == "learning_rate" else 1
    assert fit_quietly(model, X, Y, batch_size=8 if change == "batch_size" else 32, **options)["loss"]


def test_checkpoints_with_same_file_name_are_both_updated(tmp_path):
    (tmp_path / "backup").mkdir()
    paths = tmp_path / "best", tmp_path / "backup" / "best"
    fit_quietly(
        create_mlp(), X, Y, epochs=3, callbacks=[nn.Checkpoint(path, monitor="loss") for path in paths]
    )
    assert [nn.load(path).epochs_trained for path in paths] == [3, 3]
