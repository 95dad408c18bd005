"""A huge or non-finite input changes only the outputs whose window contains it."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
import reference
from checking import (
    assert_close,
    expect_kernels,
    force_precision,
    generate_normal_arrays,
    run_on_each_thread_count,
    widths,
)
from fastnn import _native, ops
from fastnn.graph.dtypes import Precision
from fastnn.ops.calling import operation
from fastnn.passes import precision
from windows import WINOGRAD_VARIANTS, create_convolution_pair, force_algorithm, generate_geometries

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered:RuntimeWarning")

FINITE_OUTLIERS = [-999, -9999, 1e6, 1e20, 9.97e36, float(np.finfo(np.float32).min)]
NON_FINITE_OUTLIERS = [np.inf, -np.inf, np.nan]
OUTLIERS = FINITE_OUTLIERS + NON_FINITE_OUTLIERS
# For tests that run once for each of the eight Winograd schemes.
fewer_examples = settings(max_examples=settings().max_examples // 5)


def insert_outliers(data, x, values):
    """Overwrite up to three rectangles of `x`, each in one channel or in all."""
    for value in data.draw(st.lists(st.sampled_from(values), min_size=1, max_size=3)):
        row, *starts, channel = (data.draw(st.integers(0, length - 1)) for length in x.shape)
        region = [slice(start, start + data.draw(st.sampled_from([1, 1, 2, 9]))) for start in starts]
        x[row, *region, data.draw(st.sampled_from([channel, slice(None)]))] = value


def assert_accurate(actual, expected, magnitude):
    """Require the same non-finite values, and errors that are small relative to each output's `magnitude`."""
    is_finite = np.isfinite(expected)
    assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (
        abs(actual - expected)[is_finite] <= 1e-4 * np.broadcast_to(magnitude, actual.shape)[is_finite]
    ).all()


def compute_magnitude(convolve, x, weight):
    """Return the scale of each output pixel's rounding error, in which no outlier outside its window counts.

    Winograd's error depends on the entire tile. So inliers count in any window, even one in the padding,
    and an outlier in the window counts for all its channels, since the kernel compares maxima.
    """
    squares = np.nan_to_num(np.square(x, dtype=float), nan=0, posinf=0)
    inlier_sum = np.mean(squares * (squares < 100**2)) * weight[..., 0, 0].size * x.shape[-1]
    squares = np.maximum(
        squares.sum(-1, keepdims=True), (squares * (squares >= 100**2)).max(-1, keepdims=True) * x.shape[-1]
    )
    window_sums = convolve(squares, np.ones((*weight.shape[:-2], 1, 1)))
    return (
        np.sqrt(np.maximum(window_sums, inlier_sum) * np.square(weight).mean()) + 0.01
    )  # for rounding the bias and the residual


def draw_winograd_case(data, size, channels, filters):
    padding = tuple(data.draw(st.integers(0, taps)) for taps in size)
    shape = (data.draw(st.integers(1, 3)), *(taps + data.draw(st.integers(0, 15)) for taps in size), channels)
    x, weight, bias = generate_normal_arrays(shape, (*size, channels, filters), (filters,))
    # Small weights keep the exact sums of the largest outliers finite.
    return *create_convolution_pair(shape, size, padding=padding), x, weight / (4 * weight[..., 0].size), bias


@pytest.mark.parametrize(("size", "tile"), WINOGRAD_VARIANTS)
@fewer_examples
@given(data=st.data(), channels=widths, filters=widths, has_zero_background=st.booleans())
def test_winograd_output(size, tile, data, channels, filters, has_zero_background):
    function, reference_function, x, weight, bias = draw_winograd_case(data, size, channels, filters)
    x *= not has_zero_background
    insert_outliers(data, x, OUTLIERS)
    expected = reference_function(x, weight, bias)[0]
    (residual,) = generate_normal_arrays(expected.shape, seed=1)
    fused = operation(lambda x, weight, bias, residual: ops.relu(function(x, weight, bias) + residual))
    with force_algorithm(tile), expect_kernels("winograd", "winograd + add + relu"):
        output, fused_output = run_on_each_thread_count(
            lambda: (function(x, weight, bias), fused(x, weight, bias, residual))
        )
    magnitude = compute_magnitude(lambda *arrays: reference_function(*arrays)[0], x, weight)
    assert_accurate(output, expected, magnitude)
    assert_accurate(fused_output, np.maximum(expected + residual, 0), magnitude)


@pytest.mark.parametrize(("size", "tile"), WINOGRAD_VARIANTS)
@fewer_examples
@given(data=st.data(), channels=widths, filters=widths)
def test_winograd_input_gradient(size, tile, data, channels, filters):
    function, reference_function, x, weight, _ = draw_winograd_case(data, size, channels, filters)
    (upstream,) = generate_normal_arrays(reference_function(x, weight)[0].shape, seed=1)
    insert_outliers(data, upstream, OUTLIERS)
    weight /= filters
    differentiate = nn.value_and_grad(lambda x: ops.sum(function(ops.relu(x), weight) * upstream))
    with force_algorithm(tile), expect_kernels("winograd (transposed) + relu_gradient"):
        (gradient,) = run_on_each_thread_count(lambda: differentiate(x)[1:])
    magnitude = compute_magnitude(
        lambda values, ones: reference_function(x[..., :1], ones)[1](values)[0], upstream, weight
    )
    assert_accurate(gradient, np.where(x > 0, reference_function(x, weight)[1](upstream)[0], 0), magnitude)


@pytest.mark.parametrize(("size", "tile"), WINOGRAD_VARIANTS)
@fewer_examples
@given(data=st.data(), channels=widths, filters=widths)
def test_winograd_weight_gradient_under_a_masked_loss(size, tile, data, channels, filters):
    function, reference_function, x, weight, bias = draw_winograd_case(data, size, channels, filters)
    insert_outliers(data, x, FINITE_OUTLIERS)
    outlier_counts = reference_function(abs(x) > 100, np.ones_like(weight))[0]
    upstream = generate_normal_arrays(outlier_counts.shape, seed=1)[0] * (outlier_counts == 0)
    differentiate = nn.value_and_grad(lambda values: ops.sum(function(x, *values) * upstream))
    with force_algorithm(tile), expect_kernels("winograd_weight_gradient"):
        gradients = run_on_each_thread_count(lambda: differentiate((weight, bias))[1])
    for actual, expected in zip(gradients, reference_function(x, weight, bias)[1](upstream)[1:], strict=True):
        assert_accurate(actual, expected, max(abs(expected).max(), 1))


@pytest.mark.parametrize("shape", [(6, 30, 30, 20), (2, 9, 9, 270)])
def test_winograd_with_outliers_in_many_blocks(shape):
    function, reference_function = create_convolution_pair(shape, (3, 3))
    x, weight, upstream = generate_normal_arrays(shape, (3, 3, shape[-1], 150), (*shape[:-1], 150))
    x[np.random.default_rng(0).random(shape) < 0.05 / shape[-1]] = 1e20
    upstream *= reference_function(x > 100, np.ones_like(weight))[0] == 0
    expected, backward = reference_function(x, weight)
    differentiate = nn.value_and_grad(lambda weight: ops.sum(function(x, weight) * upstream))
    with force_algorithm(4), expect_kernels("winograd", "winograd_weight_gradient"):
        output, gradient = run_on_each_thread_count(lambda: (function(x, weight), differentiate(weight)[1]))
    assert_accurate(
        output, expected, compute_magnitude(lambda *arrays: reference_function(*arrays)[0], x, weight)
    )
    assert_close(gradient, backward(upstream)[1], 3e-5)


def test_batch_statistics_use_recomputed_outputs():
    shape = (5, 60, 60, 16)
    function, reference_function = create_convolution_pair(shape, (3, 3))
    x, weight, scale, offset = generate_normal_arrays(shape, (3, 3, 16, 16), (16,), (16,))
    x[1, 21, 22, 0] = np.finfo(np.float32).min  # overflows in the transforms
    weight[:, :, 0] = 0
    normalize = operation(lambda x, weight, *affine: ops.batch_norm(function(x, weight), *affine))
    with force_algorithm(4), expect_kernels("winograd + moments"):
        (output,) = run_on_each_thread_count(lambda: [normalize(x, weight, scale, offset)])
    assert_close(output, reference.batch_norm(reference_function(x, weight)[0], scale, offset)[0], 3e-5)


def assert_confined(function, x, index, value, footprint):
    """Require that `x[index] = value` preserves the outputs where `footprint(input_mask)` is zero."""
    modified, mask = x.copy(), np.zeros_like(x)
    modified[index], mask[index] = value, 1
    expected = function(x)
    (actual,) = run_on_each_thread_count(lambda: [function(modified)])
    is_inside = np.broadcast_to(footprint(mask) > 0, actual.shape)
    assert_array_equal(actual[~is_inside], expected[~is_inside])
    assert not np.isnan(value) or np.isnan(actual[is_inside]).all()


@pytest.mark.parametrize("is_bfloat16", [False, True][: 1 + _native.has_bfloat16])
@given(st.data(), generate_geometries(), st.integers(1, 3), st.integers(1, 5), st.integers(1, 4))
def test_direct_convolution(is_bfloat16, data, geometry, groups, channels, filters):
    leading_shape, size, options = geometry
    function, reference_function = create_convolution_pair(
        (*leading_shape, 0), size, **options, groups=groups
    )
    x, weight = generate_normal_arrays(
        (*leading_shape, groups * channels), (*size, channels, groups * filters)
    )
    index = tuple(data.draw(st.integers(0, length - 1)) for length in x.shape)
    with (
        force_algorithm(None),
        expect_kernels(),  # bypasses the cache of Programs
        force_precision(Precision.BFLOAT16 if is_bfloat16 else Precision.FLOAT32),
        mock.patch.object(precision, "is_bfloat16_profitable", return_value=True),
    ):
        value = data.draw(st.sampled_from(OUTLIERS))
        assert_confined(
            lambda x: function(x, weight),
            x,
            index,
            value,
            lambda mask: reference_function(mask, abs(weight))[0],
        )


@pytest.mark.parametrize("value", NON_FINITE_OUTLIERS)
@pytest.mark.parametrize(("size", "stride"), [((3, 3), 1), ((2, 5), 1), ((7, 7), 2)])
@pytest.mark.parametrize("filters", [1, 2])
@pytest.mark.parametrize("epilogue", ["add + relu", "relu + max_pool"])
def test_multiple_pixels_per_vector(value, size, stride, filters, epilogue):
    shape = (3, 12, 32, 3)
    convolve, reference_function = create_convolution_pair(shape, size, stride=stride)
    x, weight, bias = generate_normal_arrays(shape, (*size, 3, filters), (filters,))
    x[1, 5, 14, 0] = x[2, 11, 31, 2] = value
    expected = reference_function(x, weight, bias)[0]
    (residual,) = generate_normal_arrays(expected.shape, seed=1)
    if epilogue == "add + relu":
        expected = np.maximum(expected + residual, 0)
    else:
        expected = np.maximum(expected, 0).reshape(3, -1, 2, 16 // stride, 2, filters).max((2, 4))

    @operation
    def apply_network(*arrays):
        y = convolve(*arrays)
        return ops.relu(y + residual) if epilogue == "add + relu" else ops.max_pool(ops.relu(y), 2)

    with force_algorithm(None), expect_kernels(f"convolution (pixels_per_vector) + {epilogue}"):
        (output,) = run_on_each_thread_count(lambda: [apply_network(x, weight, bias)])
    assert_accurate(output, expected, 1)


@pytest.mark.parametrize("value", [1e20, np.inf, np.nan])
@pytest.mark.parametrize(
    ("function", "weight_shape"),
    [
        (partial(ops.conv_transpose, stride=2), (3, 3, 5, 3)),
        (partial(ops.conv_transpose, padding="same"), (2, 4, 1, 3)),
        (partial(ops.locally_connected, padding="same"), (9, 10, 3, 3, 3, 5)),
        (lambda x, _: ops.avg_pool(x, 2), ()),
        (lambda x, _: ops.avg_pool(x, 3, stride=1, padding="same"), ()),
        (lambda x, _: ops.max_pool(x, 2), ()),
        (lambda x, _: ops.max_pool(x, 3, stride=2, padding="same"), ()),
        (lambda x, _: ops.upsample(x, 2), ()),
        (lambda x, _: ops.global_avg_pool(x), ()),
    ],
)
def test_other_image_ops(function, weight_shape, value):
    x, weight = generate_normal_arrays((3, 9, 10, 3), weight_shape)
    for index in [(1, 0, 0, 0), (1, 4, 5, 1), (1, 8, 9, 2)]:
        assert_confined(
            lambda x: function(x, weight), x, index, value, lambda mask: function(mask, abs(weight))
        )


@pytest.mark.parametrize("value", [1e20, np.inf, np.nan])
def test_gemm_with_zero_skipping(value):
    x, weight = generate_normal_arrays((64, 512), (512, 512))
    function = operation(lambda x: ops.dense(ops.relu(x - 1), weight))
    with expect_kernels("dense (sparse)"):
        assert_confined(function, x, (7, 100), value, lambda mask: mask.sum(1, keepdims=True))


@pytest.mark.parametrize("value", [-9999, 1e20, np.inf, np.nan])
@pytest.mark.parametrize("tile", [None, 4])
def test_ragged_sequences(value, tile):
    sequences = generate_normal_arrays((9, 8), (14, 8), (3, 8))
    (weight,) = generate_normal_arrays((3, 8, 8), seed=1)
    sequences[1][[0, 13], 2] = value
    reference_function = create_convolution_pair((1, 1, 8), (3,))[1]
    with force_algorithm(tile), expect_kernels("winograd" if tile else "convolution"):
        outputs = ops.convolution(sequences, weight, padding="same")
    for output, x in zip(outputs, sequences, strict=True):
        magnitude = compute_magnitude(lambda *arrays: reference_function(*arrays)[0], x[None], weight)
        assert_accurate(output[None], reference_function(x[None], weight)[0], magnitude)


@pytest.mark.parametrize("value", [-9999, 1e20])
def test_model_prediction(value):
    layers = nn.Conv2D(32, 3, padding="same"), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2D(2)
    model = nn.Sequential(*layers, seed=0)
    (x,) = generate_normal_arrays((8, 24, 24, 32))
    with expect_kernels("winograd + relu"):
        expected = model.predict(x)
    x[0, 10, 10] = value
    actual = model.predict(x)
    actual[0, 4:6, 4:6] = expected[0, 4:6, 4:6]
    assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert_array_equal(actual[1:], expected[1:])
