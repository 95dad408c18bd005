"""Resuming, reconfiguration, interruption and divergence of training."""

import copy
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn.execution import runs
from fastnn.training import coefficients, step_runner
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    save_and_reload,
)

X, Y = create_tabular_data(43)
OPTIONS = {"batch_size": 8, "validation": 0.2}


COPY_FUNCTIONS = {
    "itself": lambda model, _: model,
    "file": save_and_reload,
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, _: copy.deepcopy(model),
}


@pytest.fixture
def run_step_counts(monkeypatch):
    """The number of steps in each run so far."""
    step_counts, execute = [], runs.Run.execute_steps

    def record_step_count(run, *args, **kwargs):
        step_counts.append(run.step_count)
        return execute(run, *args, **kwargs)

    monkeypatch.setattr(runs.Run, "execute_steps", record_step_count)
    return step_counts


@pytest.mark.parametrize("optimizer", [nn.Adam(0.01), nn.SGD(0.1, momentum=0.9), nn.SGD(0.1)], ids=repr)
@pytest.mark.parametrize("copy_model", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
def test_two_fits_are_bit_identical_to_one(copy_model, optimizer, tmp_path):
    initial_options = {"optimizer": optimizer, "metrics": ["accuracy"], **OPTIONS}
    uninterrupted = create_mlp(dropout=0.3)
    history = fit_quietly(uninterrupted, X, Y, epochs=4, **initial_options)
    model = copy_model(
        create_fitted_model(X, Y, create_mlp(dropout=0.3), epochs=2, **initial_options), tmp_path
    )
    assert fit_quietly(model, X, Y, epochs=2, **OPTIONS) == {
        name: values[2:] for name, values in history.items()
    }
    assert_same_weights(model, uninterrupted)


def test_training_resumes_in_new_process(tmp_path):
    create_fitted_model(X, Y, create_mlp(dropout=0.3), epochs=5).save(tmp_path / "model")
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    script = """
import numpy, fastnn
model = fastnn.load("model")
model.fit(**numpy.load("data.npz"), epochs=5)
model.save("model")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert_same_weights(
        nn.load(tmp_path / "model"), create_fitted_model(X, Y, create_mlp(dropout=0.3), epochs=10)
    )


def test_results_do_not_depend_on_run_boundaries(monkeypatch, run_step_counts):
    def train_with_limits(run_seconds, snapshot_steps):
        monkeypatch.setattr(runs, "RUN_SECONDS", run_seconds)
        monkeypatch.setattr(step_runner, "SNAPSHOT_STEPS", snapshot_steps)
        monkeypatch.setattr(coefficients, "_PRECOMPUTED_STEPS", snapshot_steps + 1)
        run_step_counts.clear()
        model = create_mlp(dropout=0.3)
        history = fit_quietly(
            model, X, Y, epochs=3, batch_size=4, metrics=["accuracy"], validation=(X[:3], Y[:3])
        )
        return max(run_step_counts), history, model.predict(X, batch_size=4).tolist()

    one_step, three_steps, full_epoch = (
        train_with_limits(0, 1000),
        train_with_limits(1e3, 3),
        train_with_limits(1e3, 1000),
    )
    assert (one_step[0], three_steps[0], full_epoch[0]) == (1, 3, 11)
    assert one_step[1:] == three_steps[1:] == full_epoch[1:]


def test_small_last_batch_does_not_lengthen_next_run(monkeypatch, run_step_counts):
    clock, execute = [0.0], nn.graph.program.Program.run

    def run_with_fake_clock(program, sizes, *args, steps, **kwargs):
        clock[0] += 1e-3 * np.broadcast_to(sizes[0], steps).sum()
        return execute(program, sizes, *args, steps=steps, **kwargs)

    monkeypatch.setattr(nn.graph.program.Program, "run", run_with_fake_clock)
    monkeypatch.setattr(runs.time, "perf_counter", lambda: clock[0])
    create_fitted_model(*create_tabular_data(401), epochs=2, batch_size=40)
    assert max(run_step_counts) == 2


@pytest.mark.parametrize("copy_model", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
def test_sigint_is_deferred_to_step_boundary_and_training_resumes(copy_model, monkeypatch, tmp_path):
    uninterrupted, model = create_mlp(dropout=0.3), create_mlp(dropout=0.3)
    history = fit_quietly(uninterrupted, X, Y, epochs=3, batch_size=8)
    execute = runs.Run.execute_steps

    def execute_and_interrupt(run, *args, first_step, **kwargs):
        outcome = execute(run, *args, first_step=first_step, **kwargs)
        if first_step == 8:  # the weights have changed, but the step counter has not
            signal.raise_signal(signal.SIGINT)
        return outcome

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(runs, "RUN_SECONDS", 0)
        patch.setattr(runs.Run, "execute_steps", execute_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit_quietly(model, X, Y, epochs=3, batch_size=8)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    model = copy_model(model, tmp_path)
    assert fit_quietly(model, X, Y, epochs=2, batch_size=8)["loss"] == history["loss"][1:]
    assert_same_weights(model, uninterrupted)


def test_sigint_in_callback_is_not_deferred():
    def raise_sigint(model, epoch):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the callback continued after SIGINT")

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        create_fitted_model(X, Y, callbacks=[EpochCallback(raise_sigint)])
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def test_divergence_is_reported_and_rolled_back():
    model = create_fitted_model(X, X[:, :3], loss="mse")
    before = model.state_dict()
    with pytest.raises(nn.DivergenceError, match=r"epoch \d+, at step \d+.*after step 2.*Lower the learning"):
        fit_quietly(model, X, X[:, :3], optimizer=nn.SGD(1e4, momentum=0.9), epochs=50)
    assert_same_weights(model, before)
    model.optimizer.learning_rate = 0.01
    losses = fit_quietly(model, X, X[:, :3], epochs=5)["loss"]
    assert losses[-1] < losses[0]


def test_divergence_keeps_weights_set_by_callback():
    expected = create_fitted_model(X, Y, create_mlp(seed=9)).state_dict()

    def replace_weights(model, epoch):
        if epoch == 2:
            model.load_state_dict(expected)
            model.optimizer.learning_rate = 1e6

    model = create_mlp()
    with pytest.raises(nn.DivergenceError):
        fit_quietly(
            model,
            X,
            X[:, :3],
            loss="mse",
            optimizer=nn.SGD(0.01),
            epochs=50,
            callbacks=[EpochCallback(replace_weights)],
        )
    assert_same_weights(model, expected)


def replace_head(model):
    model.layers[3] = nn.Dense(3)


MUTATIONS = {
    "learning rate": lambda model: setattr(model.optimizer, "learning_rate", 0.1),
    "dropout rate": lambda model: setattr(model[2], "rate", 0.5),
    "frozen layer": lambda model: setattr(model[0], "frozen", True),
    "frozen parameter": lambda model: setattr(model[0].bias, "trainable", False),
    "weight": lambda model: model[0].weight.assign(np.ones((4, 8))),
    "added layer": lambda model: model.layers.append(nn.Dense(3)),
    "replaced layer": replace_head,
}


@pytest.mark.parametrize("mutate_model", MUTATIONS.values(), ids=MUTATIONS)
def test_mutation_takes_effect_between_calls_in_callbacks_and_after_reload(mutate_model, tmp_path):
    model = create_fitted_model(X, Y)
    model.predict(X)
    mutate_model(model)
    loaded = create_fitted_model(X, Y, save_and_reload(model, tmp_path))
    fit_quietly(model, X, Y)
    callback_model = create_fitted_model(
        X, Y, epochs=2, callbacks=[EpochCallback(lambda m, epoch: epoch == 1 and mutate_model(m))]
    )
    assert not np.array_equal(model.predict(X), create_fitted_model(X, Y, epochs=2).predict(X))
    assert_array_equal(model.predict(X), loaded.predict(X))
    assert_same_weights(model, callback_model)


def test_new_head_trains_on_frozen_backbone():
    model = create_fitted_model(X, Y)
    backbone_weights = model[0].state_dict()
    model[0].frozen = True
    replace_head(model)
    losses = fit_quietly(model, X, Y, epochs=3)["loss"]
    assert losses[-1] < losses[0]
    assert_same_weights(model[0], backbone_weights)


def test_unfrozen_layer_starts_at_adam_step_one():
    model = create_mlp()
    model[0].frozen = True
    before = create_fitted_model(X, Y, model, epochs=5)[0].weight.numpy()
    model[0].frozen = False
    fit_quietly(model, X, Y, batch_size=100)
    assert_allclose(np.abs(model[0].weight.numpy() - before), 1e-3, rtol=1e-2)


def test_new_optimizer_starts_with_initial_state():
    model, new_model = create_fitted_model(X, Y), create_mlp()
    new_model.predict(X)
    new_model.load_state_dict(model.state_dict())
    assert_same_weights(
        *(create_fitted_model(X, Y, m, optimizer=nn.Adam(), shuffle=False) for m in (model, new_model))
    )


def test_callbacks_receive_cumulative_epoch_and_can_stop_but_not_call_fit():
    epochs = []
    stop_callback = EpochCallback(lambda model, epoch: epochs.append(epoch) or epoch == 4)
    model = create_fitted_model(X, Y, epochs=2)
    assert len(fit_quietly(model, X, Y, epochs=9, callbacks=[stop_callback])["loss"]) == 2
    assert epochs == [3, 4]
    with pytest.raises(RuntimeError, match="already being trained"):
        fit_quietly(model, X, Y, callbacks=[EpochCallback(lambda model, _: fit_quietly(model, X, Y))])
