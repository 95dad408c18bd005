"""Uniform and categorical samples have their distributions, and are seeded like the other random ops."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from checking import run_on_each_thread_count
from fastnn import ops
from tiny import LambdaLayer, generate_normal, generate_sequences


def create_model(function, seed=0):
    return nn.Sequential(LambdaLayer(function), seed=seed)


def draw_samples(function, x):
    return run_on_each_thread_count(lambda: [create_model(function).predict(x, batch_size=len(x))])[0]


def test_uniform_samples_are_uniform_and_independent():
    samples = draw_samples(lambda x: ops.random_uniform(x.shape, -2, 3), np.zeros((100, 1024)))
    assert scipy.stats.kstest(samples.ravel(), "uniform", (-2, 5)).pvalue > 1e-3
    for first, second in [(samples[1:], samples[:-1]), (samples[:, 1:], samples[:, :-1])]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.015


def test_uniform_excludes_its_upper_bound_after_rounding():
    assert (ops.random_uniform((999,), 2**23, 2**23 + 1) == 2**23).all()


def test_uniform_bounds_may_be_tensors():
    samples = draw_samples(lambda x: ops.random_uniform(x.shape, [0, 10], x), np.tile([1, 14], (5000, 1)))
    assert_allclose([samples.min(0), samples.max(0)], [[0, 10], [1, 14]], atol=0.02)


@pytest.mark.parametrize("class_count", [3, 32, 33, 150])
@pytest.mark.parametrize("sample_count", [None, 10_000])
def test_categorical_frequencies_match_softmax(class_count, sample_count):
    logits = generate_normal(class_count) + 1000
    logits[::3] = -np.inf
    x = np.tile(logits, (2 if sample_count else 20_000, 1))
    samples = draw_samples(lambda x: ops.random_categorical(x - 1, sample_count), x.clip(-1e30))
    assert samples.shape == ((2, 10_000) if sample_count else (20_000,))
    counts = np.bincount(samples.astype(int).ravel(), minlength=class_count)
    expected = scipy.special.softmax(np.float64(logits)) * 20_000
    assert not counts[::3].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_each_row_has_its_own_distribution():
    assert_array_equal(ops.random_categorical(np.where(np.eye(70), 0, -np.inf)), np.arange(70))


def test_traced_softmax_gives_its_own_probabilities():
    samples = draw_samples(lambda x: ops.random_categorical(ops.softmax(x), 100), np.array([[0, 50.0]]))
    assert samples.all()


@pytest.mark.parametrize("draw", [lambda x: ops.random_uniform(x.shape), ops.random_categorical])
def test_samples_are_fresh_for_each_op_and_call_and_follow_the_seed(draw):
    def run_twice(seed):
        model = create_model(lambda x: (draw(x), draw(x)), seed)
        return [samples.tobytes() for _ in range(2) for samples in model.predict(np.zeros((30, 9)))]

    assert len({*run_twice(0), *run_twice(1)}) == 8
    assert run_twice(0) == run_twice(0)


def test_eager_calls_draw_fresh_samples():
    assert len({ops.random_uniform((9,)).tobytes() for _ in range(3)}) == 3


def test_ragged_batch_gets_a_sample_for_each_step():
    model = create_model(lambda x: ops.random_uniform(x.shape) + ops.random_categorical(x, 3))
    assert [row.shape for row in model.predict(generate_sequences([2, 5], 3))] == [(2, 3), (5, 3)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: ops.random_uniform((2, 0)), "size in shape must be at least 1, got 0"),
        (lambda: ops.random_uniform((2,), 1, 0), "low must be at most high"),
        (lambda: ops.random_uniform((2,), 0, np.inf), "high must be finite"),
        (lambda: ops.random_uniform((2,), np.zeros((3, 1))), "must broadcast to the shape"),
        (lambda: ops.random_categorical(1.0), "must have a last axis"),
        (lambda: ops.random_categorical([0, np.nan]), "logits has NaN"),
        (lambda: ops.random_categorical([0, np.inf]), "the maximum inf"),
        (lambda: ops.random_categorical([-np.inf] * 2), "the maximum -inf"),
    ],
)
def test_invalid_arguments_are_named(function, message):
    with pytest.raises(ValueError, match=f"ops.random_.*{message}"):
        function()
