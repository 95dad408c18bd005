"""Merging short epochs into one run does not change any result."""

import signal
from unittest import mock

import numpy as np
import pytest

import fastnn as nn
from fastnn.data.shuffling import create_permutations
from fastnn.execution import runs
from fastnn.training import step_runner
from tiny import assert_same_weights, generate_normal

X, Y = generate_normal(21, 4), np.arange(21) % 3


@pytest.fixture(autouse=True)
def long_run_limits(monkeypatch):
    monkeypatch.setattr(runs, "RUN_SECONDS", 1e3)
    monkeypatch.setattr(step_runner, "SNAPSHOT_STEPS", 50)


def create_network():
    return nn.Sequential(nn.Dense(8), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.2), nn.Dense(3), seed=0)


def compare_merged_and_separate_epochs(create_model, *data, **options):
    """Train without and with a callback, which prevents merging, and return the merged run's model."""
    results = []
    for callbacks in ([], [nn.Callback()]):
        with mock.patch.object(
            runs.Run, "execute_steps", autospec=True, side_effect=runs.Run.execute_steps
        ) as execute:
            history = (model := create_model()).fit(*data, callbacks=callbacks, verbose=False, **options)
        results.append((model, history, execute.call_count))
    (merged, history, merged_run_count), (separate, expected, separate_run_count) = results
    assert merged_run_count < separate_run_count / 2
    assert history == expected
    assert_same_weights(merged, separate)
    assert merged._training.progress == separate._training.progress
    assert list(merged._training.optimizer_state.update_counts.values()) == list(
        separate._training.optimizer_state.update_counts.values()
    )
    return merged


@pytest.mark.parametrize("batch_size", [7, 8, 32])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    "learning_rate", [1e-2, nn.CosineDecay(1e-2, epochs=80)], ids=["constant", "scheduled"]
)
def test_merged_epochs_match_separate_epochs(batch_size, shuffle, learning_rate):
    options = {"batch_size": batch_size, "shuffle": shuffle, "metrics": ["accuracy", "macro_f1"]}
    compare_merged_and_separate_epochs(
        create_network, X, Y, loss="cross_entropy", optimizer=nn.Adam(learning_rate), epochs=70, **options
    )


def test_custom_schedule_is_evaluated_only_for_executed_steps():
    class LookupSchedule(nn.Schedule):
        def __call__(self, step):
            return np.linspace(0.01, 0, 210)[step]

    compare_merged_and_separate_epochs(
        create_network,
        X,
        Y,
        loss="cross_entropy",
        optimizer=nn.SGD(LookupSchedule()),
        epochs=70,
        batch_size=8,
    )


def test_perceptron_stops_at_same_epoch():
    x = np.linspace(1, 3, 9)[:, None]
    model = compare_merged_and_separate_epochs(lambda: nn.Perceptron(seed=0), x, x[:, 0] > 2.1, epochs=500)
    assert model.converged
    assert 10 < model.epochs_trained < 500


def test_divergence_reports_same_epoch_and_step():
    messages = []
    for callbacks in ([], [nn.Callback()]):
        model = nn.Sequential(nn.Dense(1), seed=0)
        with pytest.raises(nn.DivergenceError) as raised:
            model.fit(
                X,
                Y,
                loss="mse",
                optimizer=nn.SGD(nn.WarmUp(3.0, steps=400)),
                epochs=500,
                batch_size=8,
                callbacks=callbacks,
                verbose=False,
            )
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("row_count", [30, 400, 2000])
def test_epoch_permutation_is_distinct_and_independent_of_epoch_range(row_count):
    permutations = create_permutations(row_count, 7, range(3, 80)).reshape(-1, row_count)
    np.testing.assert_array_equal(
        permutations, [create_permutations(row_count, 7, range(epoch, epoch + 1)) for epoch in range(3, 80)]
    )
    assert (np.sort(permutations) == np.arange(row_count)).all()
    assert len(np.unique(permutations, axis=0)) == len(permutations)


def test_interrupt_during_a_run_of_several_epochs_leaves_no_partial_epoch(monkeypatch):
    execute_steps = runs.Run.execute_steps

    def interrupt_run(run, *args, **kwargs):
        if run.end > len(X):
            signal.raise_signal(signal.SIGINT)
        return execute_steps(run, *args, **kwargs)

    monkeypatch.setattr(runs.Run, "execute_steps", interrupt_run)
    model, handler = (
        nn.Sequential(nn.Dense(3), seed=0),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, loss="cross_entropy", epochs=999, batch_size=7, verbose=False)
    signal.signal(signal.SIGINT, handler)
    assert model.epochs_trained > 2
    assert model._training.progress.step_count == 3 * model.epochs_trained
