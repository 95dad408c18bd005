"""Training steps, with updates fused into the gradient kernels, against the float64 references."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import fastnn as nn
import reference
from checking import (
    assert_close,
    compose_references,
    generate_normal_arrays,
    rows,
    run_on_each_thread_count,
    widths,
)

# A large epsilon keeps Adam from amplifying the rounding of gradients that are nearly zero.
OPTIMIZERS = {
    "sgd": lambda: nn.SGD(0.01),
    "momentum": lambda: nn.SGD(0.01, momentum=0.9),
    "adam": lambda: nn.Adam(0.01, epsilon=1e-2),
}


def apply_reference_update(name, step, weight, gradient, slots):
    if name == "adam":
        return reference.adam(weight, gradient, *slots, step=step, learning_rate=0.01, epsilon=1e-2)
    momentum = 0.9 if name == "momentum" else 0.0
    return reference.sgd(weight, gradient, slots[0], learning_rate=0.01, momentum=momentum)


def check_training(name, create_layers, reference_network, x, y):
    def train_model(epochs):
        model = nn.Sequential(*create_layers(), seed=0)
        model.fit(
            x,
            y,
            loss="mse",
            optimizer=OPTIMIZERS[name](),
            epochs=epochs,
            batch_size=len(x),
            shuffle=False,
            verbose=False,
        )
        return list(model.state_dict().values())

    states = [(weight, np.zeros(weight.shape), np.zeros(weight.shape)) for weight in train_model(0)]
    for step in (1, 2, 3):
        outputs, backward = reference_network(x, *(state[0] for state in states))
        _, *gradients = backward(*reference.mse(outputs, y)[1]())
        states = [
            apply_reference_update(name, step, weight, gradient, slots)
            for (weight, *slots), gradient in zip(states, gradients, strict=True)
        ]
    for trained, state in zip(run_on_each_thread_count(partial(train_model, 3)), states, strict=True):
        assert_close(trained, state[0], 5e-5)


def check_two_dense_layers(name, row_count, input_width, hidden_width):
    check_training(
        name,
        lambda: [nn.Dense(hidden_width), nn.Tanh(), nn.Dense(3)],
        compose_references((reference.dense, 2), (reference.tanh, 0), (reference.dense, 2)),
        *generate_normal_arrays((row_count, input_width), (row_count, 3)),
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
@settings(max_examples=20)
@given(rows, widths, widths)
def test_dense_layers(name, row_count, input_width, hidden_width):
    check_two_dense_layers(name, row_count, input_width, hidden_width)


@pytest.mark.parametrize(("row_count", "input_width", "hidden_width"), [(300, 500, 290), (4000, 60, 70)])
def test_dense_layers_across_blocks_and_partitions(row_count, input_width, hidden_width):
    check_two_dense_layers("adam", row_count, input_width, hidden_width)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_convolutions(name):
    conv = partial(reference.conv, stride=(1, 1), padding=[(1, 1)] * 2, dilation=(1, 1), groups=1)
    check_training(
        name,
        lambda: [nn.Conv2D(19, 3, padding=1), nn.Tanh(), nn.Conv2D(20, 3, padding=1)],
        compose_references((conv, 2), (reference.tanh, 0), (conv, 2)),
        *generate_normal_arrays((30, 12, 11, 3), (30, 12, 11, 20)),
    )


def test_shared_layer_is_updated_once_with_both_gradients():
    def create_layers():
        shared = nn.Dense(9)
        return [shared, nn.Tanh(), shared]

    def compute_reference(x, *weights):
        two_layers = compose_references((reference.dense, 2), (reference.tanh, 0), (reference.dense, 2))
        y, backward = two_layers(x, *weights, *weights)

        def sum_shared_gradients(upstream):
            x_gradient, *gradients = backward(upstream)
            return x_gradient, gradients[0] + gradients[2], gradients[1] + gradients[3]

        return y, sum_shared_gradients

    check_training("adam", create_layers, compute_reference, *generate_normal_arrays((12, 9), (12, 9)))


def test_update_follows_weight_readers_that_depend_on_its_gradient_kernel():
    class MeanAsBias(nn.Layer):
        def build(self, input_shape):
            self.weight = nn.Parameter((9, 9), generate_normal_arrays((9, 9))[0] / 3)

        def forward(self, x):
            return nn.ops.dense(x, self.weight, nn.ops.mean(x, axis=0))

    def compute_mean_as_bias(x, weight):
        y, backward = reference.dense(x, weight, x.mean(axis=0))

        def accumulate_gradients(upstream):
            x_gradient, weight_gradient, bias_gradient = backward(upstream)
            return x_gradient + bias_gradient / len(x), weight_gradient

        return y, accumulate_gradients

    reference_network = compose_references((reference.dense, 2), (compute_mean_as_bias, 1))
    check_training(
        "adam",
        lambda: [nn.Dense(9), MeanAsBias()],
        reference_network,
        *generate_normal_arrays((12, 4), (12, 9)),
    )
