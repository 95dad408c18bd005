"""Each weight has one packed copy, which is recomputed only if the weight changes and is freed with it."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn import _native, ops
from processes import evaluate_script
from tiny import fit_quietly, generate_normal, generate_sequences

WIDTH = 128  # a multiple of the panel width of every instruction set, so packing adds no padding
MATRIX_BYTES = 4 * WIDTH * WIDTH
X, Y = generate_normal(48, WIDTH), np.arange(48) % 3


class CacheMeter:
    """Measures the weight cache relative to its state at construction."""

    def __init__(self):
        gc.collect()
        self._initial_bytes = _native.get_weight_cache_bytes()
        self._computed_bytes = _native.get_weight_cache_computed_bytes()

    def get_retained_bytes(self):
        gc.collect()
        return _native.get_weight_cache_bytes() - self._initial_bytes

    def pop_computed_bytes(self):
        """Return the bytes that have been computed since the previous call."""
        previous, self._computed_bytes = self._computed_bytes, _native.get_weight_cache_computed_bytes()
        return self._computed_bytes - previous


@pytest.fixture
def meter(monkeypatch):
    # An eviction from the eager cache would free the entries of other tests.
    monkeypatch.setattr(nn.graph.eager, "_eager_cache", nn.base.lru_cache.LRUCache(32))
    return CacheMeter()


def create_model(seed=0):
    return nn.Sequential(nn.Dense(WIDTH), nn.Tanh(), nn.Dense(WIDTH), seed=seed)


def test_fit_frees_the_copies_of_the_weights_that_it_updates(meter):
    model = create_model()
    model.predict(X)
    model.layers[0].weight.trainable = False
    fit_quietly(model, X, Y)
    assert meter.get_retained_bytes() == MATRIX_BYTES


def test_programs_and_batch_sizes_share_one_copy(meter):
    model = nn.Sequential(*create_model().layers, nn.Softmax(), seed=0)
    for row_count in (1, 1, 1, 2, 5, 7, 11, 48):
        model.predict(X[:row_count])
        model(X[:row_count])
    model.evaluate(X, Y, loss="cross_entropy")
    model.predict_proba(X)
    assert meter.get_retained_bytes() == meter.pop_computed_bytes() == 2 * MATRIX_BYTES


def test_concurrent_first_calls_pack_once(meter):
    model, barrier = create_model(), Barrier(16)
    model.summary((WIDTH,))
    meter.pop_computed_bytes()

    def predict_after_barrier(_):
        barrier.wait()
        return model.predict(X)

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(predict_after_barrier, range(64)))
    assert meter.get_retained_bytes() == meter.pop_computed_bytes() == 2 * MATRIX_BYTES
    assert_array_equal(results, [copy.deepcopy(model).predict(X)] * 64)


def test_thread_counts_and_parallel_steps_share_one_copy(meter):
    model, results = create_model(), []
    for thread_count in (1, 2, 3):
        _native.set_threading(thread_count, True)
        results.append(model.predict(X, batch_size=4))
    assert meter.get_retained_bytes() == meter.pop_computed_bytes() == 2 * MATRIX_BYTES
    assert_array_equal(results, results[:1] * 3)


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (nn.LSTM(16), [generate_sequences(range(start, start + 9), 8) for start in (1, 4, 9)]),
        (nn.Conv2D(16, 2, stride=2), [generate_normal(2, size, size + 1, 3) for size in range(4, 12)]),
    ],
    ids=["ragged batches", "image sizes"],
)
def test_new_input_shapes_do_not_repack(layer, inputs, meter):
    model = nn.Sequential(copy.deepcopy(layer), seed=0)
    model.predict(inputs[0], batch_size=2)
    packed_bytes = meter.pop_computed_bytes()
    for x in inputs:
        model.predict(x, batch_size=2)
    assert meter.pop_computed_bytes() == 0
    assert meter.get_retained_bytes() == packed_bytes > 0


def test_only_the_changed_weight_is_repacked(meter):
    model = create_model()
    model.predict(X)
    meter.pop_computed_bytes()
    model.layers[2].weight.assign(generate_normal(WIDTH, WIDTH))
    actual = model.predict(X)
    assert meter.pop_computed_bytes() == MATRIX_BYTES
    assert meter.get_retained_bytes() == 2 * MATRIX_BYTES
    assert_array_equal(actual, copy.deepcopy(model).predict(X))


def test_training_and_validation_pack_a_frozen_backbone_once(meter):
    model, epoch_count = create_model(), 3
    model.summary((WIDTH,))
    model.layers[0].weight.trainable = model.layers[0].bias.trainable = False
    fit_quietly(model, X, Y, epochs=epoch_count, validation=(X, Y))
    model.predict(X)
    assert meter.pop_computed_bytes() == (1 + epoch_count) * MATRIX_BYTES
    assert meter.get_retained_bytes() == 2 * MATRIX_BYTES


@pytest.mark.parametrize("parameter_index", range(6))
def test_folded_batch_norm_retains_no_intermediate_and_tracks_every_input(parameter_index, meter):
    model = nn.Sequential(nn.Dense(WIDTH), nn.BatchNorm(), seed=0)
    before = model.predict(X)
    assert meter.get_retained_bytes() == MATRIX_BYTES + 4 * WIDTH  # the folded weight and bias
    parameter = list(model.parameters().values())[parameter_index]
    parameter.assign(parameter.numpy() + 0.5)
    actual = model.predict(X)
    assert not np.array_equal(actual, before)
    assert_array_equal(actual, copy.deepcopy(model).predict(X))


def test_cached_tensor_that_depends_on_a_symbolic_size_follows_it():
    class SelectRow(nn.Layer):
        def build(self, _):
            self.table = nn.Parameter((16, 1), np.arange(16).reshape(16, 1))

        def forward(self, x):
            return x + ops.exp(self.table * 0.1)[x.shape[1]]

    model = nn.Sequential(SelectRow())
    for length in (3, 5, 3, 9):
        np.testing.assert_allclose(model.predict(np.zeros((2, length, 1))), np.exp(length * 0.1), rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [nn.Model.predict, lambda model, x: ops.dense(x, model.layers[0].weight)],
    ids=["predict", "eager op"],
)
def test_deleting_a_model_frees_its_packed_weights(call, meter):
    results = []
    for seed in range(3):  # later models may reuse the addresses of earlier ones
        model = create_model(seed)
        model.summary((WIDTH,))
        results.append([call(model, X) for _ in range(4)][-1])
        assert meter.get_retained_bytes() >= MATRIX_BYTES
        del model
        assert meter.get_retained_bytes() == 0
    assert len({result.tobytes() for result in results}) == 3


def test_shared_layer_stays_packed_until_its_last_program_is_deleted(meter):
    layer = nn.Dense(WIDTH)
    models = [nn.Sequential(layer, activation, seed=0) for activation in (nn.Tanh(), nn.Sigmoid())]
    models[0].predict(X)
    models[1].predict(X)
    models.pop()
    assert meter.get_retained_bytes() == meter.pop_computed_bytes() == MATRIX_BYTES
    models.pop()
    assert meter.get_retained_bytes() == 0


def test_child_that_is_forked_during_a_computation_does_not_wait_for_it():
    script = """
import os, signal, threading, warnings, numpy as np
from fastnn import _native
from fastnn._native import DType, SizeKind, Storage
warnings.simplefilter("ignore", DeprecationWarning)
storages = Storage.state, Storage.cached, Storage.result
tensors = [(storage, 0, [0], -1, DType.float32) for storage in storages]
calls = [("callback", {"x": 0}, {"y": 1}, {"function": [0]}, None), ("relu", {"x": 1}, {"y": 2}, {}, None)]
program = _native.Program([(SizeKind.constant, 1, 0)], tensors, [], calls, 1)
weight, is_computing, has_forked = np.full(1, 7, "f"), threading.Event(), threading.Event()
def run_program(action):
    result = np.zeros(1, "f")
    callback = lambda *_: (action(), {"y": weight})[1]
    program.run([], [weight], [], [result], 1, False, 0, 0, ([1], [1]), False, callback)
    return int(result[0])
thread = threading.Thread(target=run_program, args=[lambda: (is_computing.set(), has_forked.wait())])
thread.start()
is_computing.wait()
if (child := os.fork()) == 0:
    signal.alarm(120)
    os._exit(run_program(list))
has_forked.set()
thread.join()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert evaluate_script(script) == 7
