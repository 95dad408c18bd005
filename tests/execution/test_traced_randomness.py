# ruff: noqa: NPY002, PLW0108  (each lambda is the user code that draws)
import functools
import random
import threading

import numpy as np
import pytest

import fastnn as nn
from fastnn.execution.mutation_guard import MutationGuard
from guarded import Apply, X, record_layer

GENERATOR, STATE, PYTHON_GENERATOR = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
DRAW = functools.partial(GENERATOR.normal, 0.0)


def draw_after_seeding(seed):
    np.random.seed(seed)
    return np.random.rand()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(),
        lambda: np.random.rand(*X.shape),
        lambda: np.random.sample(),
        lambda: random.random(),
        lambda: random.gauss(0, 1),
        lambda: GENERATOR.normal(),
        lambda: STATE.rand(),
        lambda: PYTHON_GENERATOR.choice([1, 2]),
        lambda: DRAW(),
        lambda: sum(map(GENERATOR.normal, [0.0])),
        lambda: GENERATOR.spawn(1)[0].normal(),
        lambda: np.random.default_rng(0).normal() + GENERATOR.normal(),
        lambda: np.random.default_rng().normal(),
        lambda: np.random.default_rng(seed=None).normal(),
        lambda: np.random.Generator(np.random.PCG64()).normal(),
        lambda: np.random.RandomState().rand(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: draw_after_seeding(None),
    ],
)
def test_draw_in_forward_raises(draw):
    with pytest.raises(
        RuntimeError, match=r"test_traced_randomness.py, line \d+\) calls .*ops.random_normal"
    ):
        record_layer(Apply(draw))


def test_draw_through_scipy_names_the_users_function():
    stats = pytest.importorskip("scipy.stats")

    def draw_noise():
        return stats.norm.rvs()

    with pytest.raises(RuntimeError, match=r"draw_noise .* calls numpy.random.standard_normal"):
        record_layer(Apply(draw_noise))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(0).normal(),
        lambda: np.random.default_rng(seed=0).normal(),
        lambda: np.random.Generator(np.random.PCG64(1)).normal(),
        lambda: np.random.RandomState(0).rand(),
        lambda: random.Random(0).gauss(0, 1),
        lambda: draw_after_seeding(0),
        lambda: nn.ops.random_normal((1, 2)),
    ],
)
def test_seeded_generator_and_random_op_are_allowed(draw):
    record_layer(Apply(draw))


def test_build_constructor_initializer_and_custom_op_may_draw():
    add_noise = nn.custom_op(lambda x: x + np.random.rand())

    class Noisy(nn.Layer):
        def __init__(self):
            self.offset = np.random.rand()

        def build(self, input_shape):
            self.scale = np.random.default_rng().normal()
            self.weight = nn.Parameter((2,), lambda generator, shape: generator.normal(size=shape))

        def forward(self, x):
            return add_noise(x * self.scale * self.weight + self.offset)

    record_layer(Apply(lambda: Noisy()(X)))


def test_draw_on_another_thread_is_allowed():
    def draw_in_thread():
        thread = threading.Thread(target=lambda: np.random.rand() + random.random())
        thread.start()
        thread.join()
        return 1.0

    record_layer(Apply(draw_in_thread))


def test_guard_records_again_after_error():
    guard = MutationGuard(layer := Apply(lambda: np.random.rand()))
    with pytest.raises(RuntimeError):
        record_layer(layer, guard)
    layer.function = lambda: 1.0
    record_layer(layer, guard)
