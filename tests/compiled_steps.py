"""Small models and training steps, each of which runs with and without `jit`."""

import numpy as np
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn import ops

_generator = np.random.default_rng(0)
X = _generator.normal(size=(12, 5)).astype(np.float32)
Y = _generator.integers(3, size=12)


def create_mlp(*layers, seed=0, output_size=3):
    model = nn.Sequential(nn.Dense(8), *layers, nn.ReLU(), nn.Dense(output_size), seed=seed)
    model.predict(X)
    return model


class Learner:
    """A classifier, its optimizer, and a step that `transform` wraps."""

    def __init__(self, transform, *layers, optimizer=None):
        self.model, self.optimizer = create_mlp(*layers), optimizer or nn.Adam(0.01)
        self.loss_scale = 1.0
        self.differentiate = nn.value_and_grad(self.compute_loss, training=True, seed=3)
        self.step = transform(self.take_step)

    def compute_loss(self, parameters, x, y):
        return ops.cross_entropy(self.model(x), y) * self.loss_scale + self.model.penalties()

    def take_step(self, x, y):
        parameters = self.model.trainable_parameters()
        loss, gradients = self.differentiate(parameters, x, y)
        self.optimizer.step(parameters, gradients)
        return loss

    def train(self, step_count=3):
        return [float(self.step(X, Y)) for _ in range(step_count)]


def keep_eager(function):
    return function


def assert_same_weights(actual, expected):
    for name, values in expected.state_dict().items():
        assert_array_equal(actual.state_dict()[name], values, err_msg=name)
