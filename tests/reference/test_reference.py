"""Checks the references: gradients by finite differences, conventions by worked examples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import reference

# Central differences have a truncation error near STEP_SIZE**2 and a rounding error near 1e-16 / STEP_SIZE.
STEP_SIZE = 1e-6
TOLERANCE = 1e-7

LABELS = np.array([[0, 3, 3], [2, 1, 3]])
WEIGHTS = np.array([[1.0, 0.0, 2.5], [0.5, 3.0, 1.0]])
PROBABILITIES = np.random.default_rng(1).dirichlet(np.ones(4), size=(2, 3))

CONV_1D = {"stride": (2,), "padding": ((4, 0),), "dilation": (2,), "groups": 1}
CONV_2D = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}
GROUPED = {"stride": (2, 1), "padding": ((1, 2), (0, 1)), "dilation": (1, 2), "groups": 2}
POOL_1D = {"size": (3,), "stride": (2,), "padding": ((1, 1),)}
POOL_2D = {"size": (2, 2), "stride": (2, 3), "padding": ((0, 0), (0, 0))}
OVERLAPPING = {"size": (3, 2), "stride": (2, 1), "padding": ((2, 1), (0, 1))}


def create_case(name, *arguments, **options):
    """A tuple is the shape of a random array whose gradient is checked; arrays are constants."""
    return pytest.param(getattr(reference, name), arguments, options, id=name)


CASES = [
    create_case("dense", (4,), (4, 3)),
    create_case("dense", (5, 4), (4, 3), (3,)),
    create_case("dense", (2, 3, 2, 4), (4, 3), (3,)),
    create_case("conv", (2, 8, 3), (3, 3, 2), (2,), **CONV_1D),
    create_case("conv", (2, 4, 5, 2), (3, 2, 2, 3), **CONV_2D),
    create_case("conv", (2, 5, 4, 4), (3, 2, 2, 6), (6,), **GROUPED),
    create_case("conv", (1, 1, 3, 2), (3, 2, 1, 2), **GROUPED),
    create_case("max_pool", (2, 7, 3), **POOL_1D),
    create_case("max_pool", (2, 5, 6, 2), **POOL_2D),
    create_case("max_pool", (2, 5, 4, 2), **OVERLAPPING),
    create_case("avg_pool", (2, 7, 3), **POOL_1D),
    create_case("avg_pool", (2, 5, 6, 2), **POOL_2D),
    create_case("avg_pool", (2, 5, 4, 2), **OVERLAPPING),
    create_case("global_max_pool", (2, 5, 3)),
    create_case("global_max_pool", (2, 3, 4, 2)),
    create_case("global_avg_pool", (2, 5, 3)),
    create_case("global_avg_pool", (2, 3, 4, 2)),
    create_case("relu", (3, 5)),
    create_case("sigmoid", (3, 5)),
    create_case("tanh", (3, 5)),
    create_case("softmax", (2, 3, 5)),
    create_case("gelu", (3, 5)),
    create_case("gelu_tanh", (3, 5)),
    create_case("silu", (3, 5)),
    create_case("hard_swish", (3, 5)),
    create_case("group_norm", (2, 3, 6), (6,), (6,), group_count=2),
    create_case("resize", (2, 3, 4, 2), size=(5, 3)),
    create_case("pad", (2, 3, 2), padding=((2, 1),), value=3),
    create_case("layer_norm", (2, 3, 5), (5,), (5,)),
    create_case("rms_norm", (2, 3, 5), (5,)),
    create_case("learned_positions", (2, 3, 5), (4, 5)),
    create_case("sinusoidal_positions", (2, 3, 5)),
    create_case("rotary_positions", (2, 3, 2, 4)),
    create_case("embedding", LABELS, (5, 2)),
    create_case("batch_norm", (5, 3), (3,), (3,)),
    create_case("batch_norm", (2, 3, 2, 4), (4,), (4,)),
    create_case("rnn", (2, 4, 5), (5, 3), (3, 3), (3,)),
    create_case("rnn", (2, 4, 5), (5, 3), (3, 3), (3,), reverse=True),
    create_case("lstm", (2, 4, 5), (5, 12), (3, 12), (12,)),
    create_case("lstm", (2, 4, 5), (5, 12), (3, 12), (12,), reverse=True),
    create_case("gru", (2, 4, 5), (5, 9), (3, 9), (9,), (3,)),
    create_case("gru", (2, 4, 5), (5, 9), (3, 9), (9,), (3,), reverse=True),
    create_case("cross_entropy", (3, 4), LABELS[0]),
    create_case("cross_entropy", (2, 3, 4), LABELS, WEIGHTS),
    create_case("cross_entropy", (2, 3, 4), PROBABILITIES, WEIGHTS),
    create_case("cross_entropy", (2, 3, 4), PROBABILITIES / 2),
    create_case("binary_cross_entropy", (2, 3), LABELS % 2),
    create_case("binary_cross_entropy", (2, 3, 4), PROBABILITIES, WEIGHTS),
    create_case("mse", (3, 4), PROBABILITIES[0]),
    create_case("mse", (2, 3, 4), PROBABILITIES, WEIGHTS),
]


def compute_finite_differences(compute_objective, array):
    gradient = np.zeros_like(array)
    for index, value in np.ndenumerate(array.copy()):
        array[index] = value + STEP_SIZE
        above = compute_objective()
        array[index] = value - STEP_SIZE
        below = compute_objective()
        array[index] = value
        gradient[index] = (above - below) / (2 * STEP_SIZE)
    return gradient


@pytest.mark.parametrize(("function", "arguments", "options"), CASES)
def test_backward_matches_finite_differences(function, arguments, options):
    generator = np.random.default_rng(0)
    arrays = [generator.normal(size=item) if isinstance(item, tuple) else item for item in arguments]
    variables = [array for array, item in zip(arrays, arguments, strict=True) if array is not item]
    output, backward = function(*arrays, **options)
    upstream = generator.normal(size=output.shape)

    def compute_objective():
        return np.sum(function(*arrays, **options)[0] * upstream)

    for array, gradient in zip(variables, backward(upstream), strict=True):
        expected = compute_finite_differences(compute_objective, array)
        assert gradient.shape == array.shape
        assert_allclose(gradient, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=False)


def test_float32_arrays_are_computed_in_float64():
    x = np.array([[2**24], [1]], np.float32)
    output, backward = reference.dense(x.T, np.ones_like(x), bias=np.zeros(1, np.float32))
    assert output.item() == 2**24 + 1
    assert [gradient.dtype for gradient in backward(x[:1])] == [np.float64] * 3


def test_conv_pads_dilates_and_does_not_flip_kernel():
    output, _ = reference.conv(
        np.arange(1.0, 6).reshape(1, 5, 1), np.array([100.0, 10, 1]).reshape(3, 1, 1), **CONV_1D
    )
    assert output.ravel().tolist() == [1, 13, 135]


@pytest.mark.parametrize(
    ("window", "maximum", "argmax_index"),
    [
        ([-2, -1, -1, -1], -1, 1),
        ([-np.inf] * 4, -np.inf, 0),
        ([1, 2, np.nan, 3], np.nan, 2),
    ],
    ids=["tie", "-inf", "nan"],
)
def test_max_pool_selects_first_maximum_and_ignores_padding(window, maximum, argmax_index):
    x = np.array(window, float).reshape(1, 2, 2, 1)
    output, backward = reference.max_pool(x, size=(3, 3), stride=(1, 1), padding=((1, 0), (1, 0)))
    assert_array_equal(output.ravel(), [maximum])
    assert_array_equal(backward(np.ones_like(output))[0].ravel(), np.eye(4)[argmax_index])


def test_avg_pool_excludes_padding():
    output, _ = reference.avg_pool(np.arange(1.0, 6).reshape(1, 5, 1), **POOL_1D)
    assert output.ravel().tolist() == [1.5, 3, 4.5]


def test_relu_propagates_nan():
    assert_array_equal(reference.relu(np.array([-1, np.nan, 2]))[0], [0, np.nan, 2])


@pytest.mark.parametrize(
    ("loss", "targets", "expected"),
    [("cross_entropy", [1], 2e4), ("binary_cross_entropy", [[0, 1]], 1e4)],
)
def test_large_logits_give_finite_loss_and_gradient(loss, targets, expected):
    value, backward = getattr(reference, loss)(np.array([[1e4, -1e4]]), np.array(targets))
    assert value == expected
    assert np.isfinite(backward()[0]).all()


def test_loss_is_weighted_mean_of_row_means():
    value, _ = reference.mse(np.array([[1.0, 3], [2, 4]]), np.zeros((2, 2)), np.array([3.0, 1]))
    assert value == (3 * 5 + 10) / 4


def test_sgd_applies_learning_rate_after_momentum():
    assert reference.sgd(10.0, 2.0, 4.0, learning_rate=0.25, momentum=0.5) == (9, 4)


def test_adam_step_equals_learning_rate_for_constant_gradient():
    parameter = first_moment = second_moment = np.zeros(2)
    for step in (1, 2, 3):
        parameter, first_moment, second_moment = reference.adam(
            parameter, np.array([50.0, -1e-8]), first_moment, second_moment, step=step, learning_rate=0.1
        )
        # A gradient equal to epsilon halves the update.
        assert_allclose(parameter, [-0.1 * step, 0.05 * step])
