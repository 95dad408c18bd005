"""Reuse and invalidation of cached Programs."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn.base.config import compute_fingerprint
from fastnn.base.lru_cache import LRUCache
from fastnn.graph.program import Program
from tiny import LambdaLayer, fit_quietly, generate_normal


@pytest.fixture
def program_references(monkeypatch):
    """A weak reference to each Program that a model has compiled."""
    references, create_program = [], Program.from_trace

    def record_program(*args):
        references.append(weakref.ref(program := create_program(*args)))
        return program

    monkeypatch.setattr(Program, "from_trace", record_program)
    return references


def test_program_is_reused_across_batch_sizes_and_sequence_lengths(program_references):
    layers = nn.Conv1D(4, 3, padding="same", stride=2), nn.MaxPool1D(2), nn.LSTM(3), nn.Dense(2)
    model = nn.Sequential(*layers, seed=0)
    for row_count, step_count in [(5, 8), (1, 4), (33, 9), (600, 17)]:
        x = generate_normal(row_count, step_count, 2)
        assert_allclose(model.predict(x), model(x), atol=1e-5)
    assert len(program_references) == 1
    for row_count, step_count in [(70, 8), (33, 11)]:
        fit_quietly(model, generate_normal(row_count, step_count, 2), np.arange(row_count) % 2)
    assert len(program_references) == 2


def test_branch_on_size_is_traced_once_per_outcome(program_references):
    model = nn.Sequential(LambdaLayer(lambda x: x * 2 if x.shape[1] > 4 else x * 3))
    for step_count, factor in [(6, 2), (3, 3), (9, 2), (4, 3)]:
        assert_array_equal(model.predict(np.ones((2, step_count, 1))), factor)
    assert len(program_references) == 2


def test_size_used_as_scalar_is_never_stale():
    model = nn.Sequential(LambdaLayer(lambda x: x * (1 / x.shape[1])))
    for step_count in (2, 4, 2):
        assert_array_equal(model.predict(np.ones((3, step_count, 1))), 1 / step_count)


def test_cached_program_rejects_too_short_sequence():
    model = nn.Sequential(nn.Conv1D(1, 5))
    model.predict(generate_normal(1, 9, 1))
    with pytest.raises(ValueError, match=r"layer 0 \(Conv1D\)"):
        model.predict(generate_normal(1, 4, 1))


def test_evicted_programs_are_freed(program_references):
    model = nn.Sequential(nn.Conv2D(2, 1))
    for image_size in range(1, 41):
        model.predict(generate_normal(1, image_size, image_size, 2))
    gc.collect()
    assert len(program_references) == 40
    assert sum(program() is not None for program in program_references) <= 8


def test_cache_evicts_least_recently_used_entry():
    cache, created_keys = LRUCache(2), []
    for key in "abacab":
        cache.get_or_create(key, lambda key=key: created_keys.append(key))
    assert created_keys == list("abcb")


@pytest.mark.parametrize(
    "concretize", [lambda x: x if x else -x, lambda x: x if x > 0 else -x, np.exp, np.asarray, float, list]
)
def test_concretizing_traced_value_raises_with_remedy(concretize):
    with pytest.raises(TypeError, match=r"Compute with fastnn\.ops"):
        nn.Sequential(LambdaLayer(concretize)).predict(generate_normal(2, 3))


def test_captured_array_is_read_at_each_call():
    offsets = np.zeros(3)
    model = nn.Sequential(LambdaLayer(lambda x: x + offsets))
    for value in (1, 2):
        offsets[:] = value
        assert_array_equal(model.predict(np.zeros((40, 3)), batch_size=3), value)


@pytest.mark.parametrize(
    ("first", "second"), [(0.0, -0.0), (1, True), (1, 1.0), ([1], (1,)), ([[1], 2], [[1, 2]]), ({}, [])]
)
def test_distinguishable_settings_have_different_fingerprints(first, second):
    assert compute_fingerprint(first) != compute_fingerprint(second)
    assert compute_fingerprint([first, float("nan")]) == compute_fingerprint([first, float("nan")])


def test_weight_with_exponentially_many_paths_is_planned_once():
    class Orthogonal(nn.Model):
        def build(self, input_shape):
            self.weight = nn.Parameter((3, 3), 0.5 * np.eye(3))

        def forward(self, x):
            weight = self.weight
            for _ in range(25):  # 4 ** 25 paths lead back to the parameter
                weight = 1.5 * weight - 0.5 * (weight @ weight.T @ weight)
            return x @ weight

    np.testing.assert_allclose(Orthogonal().predict(np.eye(3)), np.eye(3), atol=1e-5)


def test_cached_graph_returns_gradient_of_requested_argument():
    first, second = nn.Parameter((2,), 2.0), nn.Parameter((2,), 3.0)

    def compute_product(_):
        return nn.ops.sum(first * second * second)

    for _ in range(2):
        joint_gradients = nn.value_and_grad(compute_product)((first, second))[1]
        single_gradient = nn.value_and_grad(compute_product)(first)[1]
        np.testing.assert_array_equal([*joint_gradients, single_gradient], [[9, 9], [12, 12], [9, 9]])
