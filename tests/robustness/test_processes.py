"""Forks, signals, kills, and other libraries in the same process."""

import random
import signal
import time

import numpy as np
import pytest

import fastnn as nn
from processes import TIMEOUT_SECONDS, evaluate_script, start_script
from tiny import assert_same_weights, compute_smoke_test_losses, fit_quietly, generate_normal

FORK_PREAMBLE = """
import multiprocessing, sys, threading, fastnn as nn, tiny
nn.set_num_threads(2)
def run_in_child(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(60)
"""


@pytest.mark.parametrize("imports", ["", "import sklearn"])  # sklearn changes how Clang's OpenMP forks
def test_child_and_parent_both_train_after_fork(imports):
    script = "f = tiny.compute_smoke_test_losses; print([f(), run_in_child(f), f(), run_in_child(f)])"
    assert (
        evaluate_script(imports + FORK_PREAMBLE + script, KMP_INIT_AT_FORK=None)
        == [compute_smoke_test_losses()] * 4
    )


def test_child_trains_when_forked_during_concurrent_prediction():
    script = """
x, y = tiny.create_tabular_data(3000)
model, done = tiny.create_mlp(nn.Dense(300), nn.Dense(3)), threading.Event()
def predict_until_done():
    while not done.is_set():
        model[2].rate = 0.1 - model[2].rate  # forces a retrace
        model.predict(x), nn.ops.relu(x[:, : 1 + int(model[2].rate > 0)])
def train_model():
    model[2].rate = 0.0
    return tiny.fit_quietly(model, nn.ops.relu(x), y)["loss"][0]
model.predict(x)
thread = threading.Thread(target=predict_until_done, daemon=True)
thread.start()
losses = [run_in_child(train_model) for _ in range(15)]
done.set()
thread.join()
print((losses, train_model()))
"""
    losses, expected = evaluate_script(FORK_PREAMBLE + script)
    assert losses == [expected] * 15


def test_callback_can_fork_and_predict_in_child():
    script = """
x, y = tiny.create_tabular_data(3000)
model, matches = tiny.create_mlp(nn.Dense(300), nn.Dense(3)), []
def predict_rows():
    return model.predict(x).tolist()
callback = tiny.EpochCallback(lambda *_: matches.append(run_in_child(predict_rows) == predict_rows()))
tiny.fit_quietly(model, x, y, epochs=2, batch_size=500, callbacks=[callback])
print(matches)
"""
    assert evaluate_script(FORK_PREAMBLE + script) == [True, True]


@pytest.mark.parametrize("import_order", ["fastnn, sklearn.cluster", "sklearn.cluster, fastnn"])
def test_scikit_learn_coexists_and_denormals_are_preserved(import_order):
    script = f"""
import {import_order}, numpy, tiny
kmeans = sklearn.cluster.KMeans(3, n_init=1, random_state=0)
compute_inertia = lambda: float(kmeans.fit(tiny.generate_normal(3000, 4)).inertia_)
before, losses = compute_inertia(), tiny.compute_smoke_test_losses()
is_unchanged = abs(compute_inertia() / before - 1) < 1e-4
print((is_unchanged, losses, bool(numpy.float32(1e-38) / numpy.float32(100) > 0)))
"""
    assert evaluate_script(script) == (True, compute_smoke_test_losses(), True)


def test_every_thread_flushes_denormals_inside_kernel():
    nn._native.set_threading(3, True)
    denormals = np.full(100_000, 1e-38, np.float32)
    assert not nn.ops.multiply(denormals, 0.01).any()
    assert (denormals * np.float32(0.01)).all()


def test_import_loads_no_heavy_package():
    script = "import sys, fastnn; print(sorted({name.partition('.')[0] for name in sys.modules}))"
    assert not {"pooch", "safetensors", "scipy", "sklearn", "pandas", "tqdm"} & set(evaluate_script(script))


TRAINING_SCRIPT = """
import pathlib, sys, fastnn as nn, tiny
path, epochs = pathlib.Path(sys.argv[1]), int(sys.argv[2])
x, y = tiny.create_tabular_data(int(sys.argv[3]))
model = nn.load(path)
print("ready")
try:
    tiny.fit_quietly(model, x, y, epochs=epochs - model.epochs_trained, callbacks=[nn.Checkpoint(path)])
except KeyboardInterrupt:
    model.save(path)
    print("interrupted")
"""


def train_first_epoch(row_count):
    """Return a model trained for one epoch on `row_count` rows, and its data."""
    x = generate_normal(row_count, 4)
    y = x[:, :3].argmax(axis=1)
    model = nn.Sequential(
        nn.Dense(200), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.3), nn.Dense(200), nn.Dense(3), seed=0
    )
    fit_quietly(model, x, y, optimizer=nn.Adam(nn.CosineDecay(1e-3, epochs=5000)))
    return model, x, y


def interrupt_training(path, row_count, signal_number, delay_seconds):
    with start_script(TRAINING_SCRIPT, path, 10**6, row_count) as process:
        assert process.stdout.readline() == "ready\n"
        time.sleep(delay_seconds)
        process.send_signal(signal_number)
        try:
            return process.communicate(timeout=TIMEOUT_SECONDS)[0], process.returncode
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("signal_number", "row_count", "repeat_counts", "expected_exit"),
    [
        (signal.SIGKILL, 100, (5, 200), ("", -signal.SIGKILL)),  # saving dominates the run time
        (signal.SIGINT, 20_000, (3, 50), ("interrupted\n", 0)),
    ],
    ids=["kill", "ctrl-c"],
)
def test_randomly_interrupted_training_resumes_bit_identically(
    signal_number, row_count, repeat_counts, expected_exit, select_count, tmp_path
):
    path, delay_generator = tmp_path / "checkpoint", random.Random(0)
    uninterrupted, x, y = train_first_epoch(row_count)
    uninterrupted.save(path)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit SIG_IGN
    for _ in range(select_count(*repeat_counts)):
        assert (
            interrupt_training(path, row_count, signal_number, delay_generator.uniform(0.02, 0.2))
            == expected_exit
        )
        resumed = nn.load(path)
    signal.signal(signal.SIGINT, handler)
    assert resumed._training.progress.step_count > uninterrupted._training.progress.step_count
    fit_quietly(uninterrupted, x, y, epochs=resumed.epochs_trained + 1)
    fit_quietly(resumed, x, y, epochs=2)
    assert_same_weights(resumed, uninterrupted)
