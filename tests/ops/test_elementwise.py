import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from scipy.special import erf, log_softmax, ndtr

import fastnn as nn
import reference
from checking import check_op, generate_normal_arrays, reduce_to_shape, rows, widths
from fastnn import ops
from fastnn.base.lru_cache import LRUCache
from fastnn.graph import compile, eager


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "softmax"])
@given(rows, widths, st.sampled_from([0.1, 1, 4]))
def test_activation(name, row_count, width, scale):
    check_op(
        getattr(ops, name),
        getattr(reference, name),
        generate_normal_arrays((row_count, width))[0] * scale,
        tolerance=3e-5,
    )


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh"])
def test_activations_propagate_nan_in_full_and_partial_vectors(name):
    assert np.isnan(getattr(ops, name)(np.full(35, np.nan))).all()


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_activations_are_accurate_over_float32_range(name):
    magnitudes = np.concatenate([np.logspace(-30, 38, 4000), np.linspace(0, 80, 20000), [np.inf]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = np.tanh(x.astype(float)) if name == "tanh" else 1 / (1 + np.exp(-x.astype(float)))
    np.testing.assert_allclose(getattr(ops, name)(x), expected, rtol=6e-7, atol=1e-37)


@pytest.mark.parametrize(
    ("name", "derivatives"),
    [
        ("add", lambda a, b: (1, 1)),
        ("subtract", lambda a, b: (1, -1)),
        ("multiply", lambda a, b: (b, a)),
        ("divide", lambda a, b: (1 / b, -a / b**2)),
        ("maximum", lambda a, b: (a >= b, a < b)),
        ("minimum", lambda a, b: (a <= b, a > b)),
    ],
)
@given(shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=9))
def test_arithmetic_broadcasts(name, derivatives, shapes):
    def compute_reference(a, b):
        def backward(upstream):
            pairs = zip(derivatives(a, b), (a, b), strict=True)
            return [reduce_to_shape(upstream.astype(float) * derivative, x.shape) for derivative, x in pairs]

        return getattr(np, name)(a.astype(float), b), backward

    check_op(
        getattr(ops, name), compute_reference, *generate_normal_arrays(*shapes.input_shapes), tolerance=3e-5
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((700, 3), (3,)),
        ((70, 41), (41,)),
        ((3, 1500), (1500,)),
        ((900, 3), (900, 1)),
        ((9, 50, 5), (9, 1, 5)),
    ],
)
def test_operand_broadcasts_across_blocks(shapes):
    def compute_reference(a, b):
        return a.astype(float) * b, lambda upstream: (
            upstream * b,
            reduce_to_shape(upstream.astype(float) * a, b.shape),
        )

    check_op(ops.multiply, compute_reference, *generate_normal_arrays(*shapes))


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


# An op, its NumPy equivalent, and whether it requires positive inputs.
FUNCTIONS = {
    "exp": (ops.exp, np.exp, False),
    "log": (ops.log, np.log, True),
    "sqrt": (ops.sqrt, np.sqrt, True),
    "sin": (ops.sin, np.sin, False),
    "cos": (ops.cos, np.cos, False),
    "erf": (ops.erf, erf, False),
    "abs": (abs, abs, False),
    "gelu": (ops.gelu, lambda x: x * ndtr(x), False),
    "gelu_tanh": (
        lambda x: ops.gelu(x, approximate=True),
        lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
        False,
    ),
    "silu": (ops.silu, lambda x: x * compute_sigmoid(x), False),
    "softplus": (ops.softplus, lambda x: np.logaddexp(x, 0), False),
    "elu": (lambda x: ops.elu(x, 0.7), lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), False),
    "leaky_relu": (lambda x: ops.leaky_relu(x, -0.2), lambda x: np.where(x > 0, x, -0.2 * x), False),
    "clip": (lambda x: ops.clip(x, -0.5, 1), lambda x: np.clip(x, -0.5, 1), False),
    "where": (lambda x: ops.where(x > 0.5, x * x, 3), lambda x: np.where(x > 0.5, x * x, 3), False),
    "masks": (*[lambda x: x * (x <= 1) + (x >= 0) + (x == x) + (x != 2 * x) + (0.5 < x)] * 2, False),  # noqa: SIM300
    **{f"**{n}": (*[lambda x, n=n: x**n] * 2, n not in (0, 3, 7)) for n in (0, 3, 7, 0.5, -2, 1.7)},
    "2**": (*[lambda x: 2**x + 3 / (x * x + 1)] * 2, False),
}


@pytest.mark.parametrize(("function", "numpy_function", "is_positive"), FUNCTIONS.values(), ids=FUNCTIONS)
@settings(max_examples=10)
@given(rows, widths)
def test_unary_functions(function, numpy_function, is_positive, row_count, width):
    def compute_reference(x):
        x = x.astype(float)
        return numpy_function(x), lambda upstream: [
            upstream * (numpy_function(x + 1e-7) - numpy_function(x - 1e-7)) / 2e-7
        ]

    (x,) = generate_normal_arrays((row_count, width))
    check_op(function, compute_reference, np.abs(x) + 0.1 if is_positive else 2 * x)


@pytest.mark.parametrize("name", ["gelu", "silu", "softplus", "elu", "leaky_relu", "exp", "abs", "clip"])
def test_functions_propagate_nan_and_are_accurate_at_large_magnitudes(name):
    function = getattr(ops, name)
    assert np.isnan(function(np.full(35, np.nan))).all()
    negative_result = {"elu": -1, "leaky_relu": -1e28, "abs": 1e30, "clip": -1e30}.get(name, 0)
    np.testing.assert_allclose(
        function([-1e30, 1e30]), [negative_result, np.inf if name == "exp" else 1e30], rtol=1e-6
    )


@pytest.mark.parametrize(("function", "reference"), [(ops.sin, np.sin), (ops.cos, np.cos), (ops.erf, erf)])
def test_special_functions_are_within_three_ulps_at_all_magnitudes(function, reference):
    generator = np.random.default_rng(0)
    any_exponent = generator.integers(2**23, 255 * 2**23, 200_000, np.int32).view(np.float32)
    near_zeros = np.float32(np.arange(1, 40_000) * (np.pi / 2))
    x = np.concatenate([any_exponent, near_zeros, np.linspace(0, 8, 50_001, dtype=np.float32)])
    x *= generator.choice(np.float32([-1, 1]), len(x))
    actual, expected = function(x), reference(x.astype(float))
    assert (abs(actual - expected) / np.spacing(abs(expected).astype(np.float32))).max() < 3
    order = generator.permutation(len(x))  # a result does not depend on the other lanes of its vector
    np.testing.assert_array_equal(function(x[order]), actual[order])
    with np.errstate(invalid="ignore"):
        special_values = np.array([0, np.nan, np.inf, -np.inf])
        np.testing.assert_array_equal(function(special_values), reference(special_values))


@given(rows, widths)
def test_leaky_relu_has_per_channel_slope_gradient(row_count, width):
    def compute_reference(x, slope):
        return np.where(x > 0, x, x * slope), lambda upstream: (
            np.where(x > 0, upstream, upstream * slope),
            (upstream * x.clip(max=0)).sum(0),
        )

    check_op(ops.leaky_relu, compute_reference, *generate_normal_arrays((row_count, width), (width,)))


@pytest.mark.parametrize("axis", [-1, 0])
@given(rows, widths)
def test_log_softmax(axis, row_count, width):
    def compute_reference(x):
        y = log_softmax(x.astype(float), axis)
        return y, lambda upstream: [upstream - np.exp(y) * upstream.sum(axis, keepdims=True, dtype=float)]

    check_op(
        lambda x: ops.log_softmax(x, axis),
        compute_reference,
        3 * generate_normal_arrays((row_count, width))[0],
        tolerance=3e-5,
    )


def test_stop_gradient_blocks_backpropagation():
    value, gradient = nn.value_and_grad(lambda x: ops.sum(x * ops.stop_gradient(x)))(np.array([2.0, 3.0]))
    assert (value, *gradient) == (13, 2, 3)


def test_arithmetic_with_scalars():
    check_op(
        lambda x: ops.subtract(2, -(3 * x + 1) - 4),
        lambda x: (3 * x + 7, lambda upstream: [3 * upstream]),
        *generate_normal_arrays((5, 7)),
    )


@pytest.mark.parametrize("convert", [bool, np.asarray, lambda x: bool(x == 0), lambda x: 1 if x > 0 else 2])
def test_traced_value_rejects_conversion_to_concrete_value(convert):
    with pytest.raises(TypeError, match=r"Compute with fastnn\.ops"):
        nn.value_and_grad(lambda x: ops.sum(x * convert(x)))(np.ones(3))


BINARY_FUNCTIONS = {
    **{
        name: getattr(ops, name)
        for name in ("add", "subtract", "multiply", "maximum", "minimum", "leaky_relu")
    },
    **{
        name: lambda x, other, name=name: getattr(ops, name)(x) * other
        for name in ("relu", "sigmoid", "tanh", "elu", "gelu", "silu", "softplus", "exp", "abs")
    },
    "divide": lambda x, other: x / other,
    "clip": lambda x, other: ops.clip(x, -0.5, 0.5) * other,
    "where": lambda x, other: ops.where(x < other, x, other),
}


@pytest.mark.parametrize("name", BINARY_FUNCTIONS)
@pytest.mark.parametrize(
    "view_types", list(itertools.product(["sliced", "broadcast"], repeat=2)), ids="-".join
)
def test_fused_slice_or_broadcast_matches_materialized_operand(name, view_types, monkeypatch):
    *arrays, upstream = generate_normal_arrays((5, 40), (5, 40), (5, 21))

    def compute_loss(inputs):
        operands = [
            x[:, 7:28] if view_type == "sliced" else ops.broadcast_to(x[:1, :21], (5, 21))
            for x, view_type in zip(inputs, view_types, strict=True)
        ]
        return ops.sum(BINARY_FUNCTIONS[name](*operands) * upstream)

    results = []
    for fused in (True, False):
        monkeypatch.setattr(eager, "compile_trace", partial(compile.compile_trace, fused=fused))
        monkeypatch.setattr(eager, "_eager_cache", LRUCache(1))
        results.append(nn.value_and_grad(compute_loss)(tuple(arrays)))
    np.testing.assert_equal(*results)
