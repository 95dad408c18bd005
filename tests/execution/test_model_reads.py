"""Traced code that reads a model or a size gives what a fresh trace would, or raises."""

import copy
import functools
import numbers
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn import ops
from tiny import LambdaLayer

X = np.ones((4, 2), np.float32)


@pytest.mark.parametrize("copy_shape", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_copied_size_follows_the_input(copy_shape):
    model = nn.Sequential(LambdaLayer(lambda x: x * copy_shape(x.shape)[1]))
    for length in (5, 3):
        assert_array_equal(model.predict(np.ones((1, length, 1))), np.full((1, length, 1), length))


@pytest.mark.parametrize(
    "is_integer", [lambda n: isinstance(n, int), lambda n: isinstance(n, numbers.Integral), np.isscalar]
)
def test_size_is_an_integer_instance(is_integer):
    assert_array_equal(nn.Sequential(LambdaLayer(lambda x: x * is_integer(x.shape[0]))).predict(X), X)


def test_size_serves_as_an_integer_option():
    model = nn.Sequential(LambdaLayer(lambda x: ops.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0)))))
    assert [model.predict(np.ones((1, length, 1))).shape[1] for length in (3, 5, 8)] == [4, 8, 8]


@pytest.mark.parametrize("read", [lambda model: model.predict(X), lambda model: model.state_dict()["0.bias"]])
def test_reading_weights_as_arrays_in_forward_raises(read):
    teacher = nn.Sequential(nn.Dense(1))
    for _ in range(3):  # which creates a session
        teacher.predict(X)
    with pytest.raises(TypeError, match="in traced code"):
        nn.Sequential(LambdaLayer(lambda x: x * float(read(teacher).sum()))).predict(X)


def test_epochs_trained_is_current_in_epochs_that_could_share_a_run():
    class Annealed(nn.Model):
        def __init__(self):
            self.dense = nn.Dense(1)

        def forward(self, x):
            return self.dense(x) * 0 + self.epochs_trained

    model, y = Annealed(), np.zeros(4)
    for _ in range(50):
        model.train_on_batch(X, y, loss="mae")
    assert model.fit(X, y, epochs=6, verbose=False)["loss"] == [0, 1, 2, 3, 4, 5]


def test_loss_function_or_method_is_traced_once():
    calls = []

    class Scorer:
        def compute_loss(self, outputs, targets):
            calls.append(None)
            return (outputs - targets) ** 2

    scorer = Scorer()
    function = functools.partial(scorer.compute_loss)
    for get_loss in (lambda: scorer.compute_loss, lambda: function):
        model, counts = nn.Sequential(nn.Dense(1)), []
        for _ in range(3):
            model.train_on_batch(X, np.zeros(4), loss=get_loss())
            counts.append(len(calls))
        assert counts[0] == counts[2]
