from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reference
from checking import (
    assert_close,
    check_op,
    compose_references,
    expect_kernels,
    generate_normal_arrays,
    rows,
    widths,
)
from fastnn import ops

leading_shapes = st.sampled_from([(5,), (33,), (4, 9), (3, 5, 7), (2, 3, 2, 3), (3000,)])


@given(leading_shapes, widths | st.just(300))
def test_batch_norm(leading_shape, channels):
    check_op(
        ops.batch_norm,
        reference.batch_norm,
        *generate_normal_arrays((*leading_shape, channels), (channels,), (channels,)),
    )


@given(leading_shapes, widths)
def test_explicit_statistics_are_constants(leading_shape, channels):
    x, weight, bias, mean, deviation = generate_normal_arrays((*leading_shape, channels), *[(channels,)] * 4)
    variance = deviation**2 + 0.1

    def compute_reference(x, weight, bias):
        scale, axes = (variance.astype(float) + 1e-5) ** -0.5, tuple(range(len(leading_shape)))
        z = (x.astype(float) - mean) * scale
        return z * weight + bias, lambda upstream: (
            upstream * weight * scale,
            (upstream * z).sum(axes),
            upstream.sum(axes, float),
        )

    check_op(
        partial(ops.batch_norm, statistics=(mean, variance)),
        compute_reference,
        x,
        weight,
        bias,
        tolerance=3e-5,
    )


@pytest.mark.parametrize("row_count", [64, 100_000])
def test_variance_is_accurate_with_large_mean(row_count):
    x = generate_normal_arrays((row_count, 5))[0] + np.float32(1e4)
    np.testing.assert_allclose(ops.batch_norm(x, np.ones(5), np.zeros(5)).std(axis=0), 1, rtol=1e-4)


def test_residual_and_relu_fused_into_batch_norm():
    x, weight, bias, residual = generate_normal_arrays((40, 19), (19,), (19,), (40, 19))

    def add_residual(x, residual):
        return x + residual, lambda upstream: (upstream, upstream)

    with expect_kernels("normalize + add + relu"):
        check_op(
            lambda x, weight, bias, residual: ops.relu(ops.batch_norm(x, weight, bias) + residual),
            compose_references((reference.batch_norm, 2), (add_residual, 1), (reference.relu, 0)),
            *(x, weight, bias, residual),
        )


@pytest.mark.parametrize(
    ("shape", "filters", "kernel"),
    [
        ((20, 30, 29, 1), 6, "convolution"),
        ((20, 30, 29, 32), 35, "winograd"),
        ((5, 3301, 64), 64, "winograd"),
    ],
)
def test_batch_statistics_fused_into_convolution(shape, filters, kernel):
    axis_count = len(shape) - 2
    reference_function = partial(
        reference.conv,
        stride=(1,) * axis_count,
        padding=[(1, 1)] * axis_count,
        dilation=(1,) * axis_count,
        groups=1,
    )
    arrays = generate_normal_arrays(shape, (*(3,) * axis_count, shape[-1], filters), (filters,), (filters,))

    def apply_network(x, weight, scale, shift):
        return ops.batch_norm(ops.convolution(x, weight, padding=1), scale, shift)

    with expect_kernels(f"{kernel} + moments"):
        check_op(
            apply_network,
            compose_references((reference_function, 1), (reference.batch_norm, 2)),
            *arrays,
            tolerance=3e-5,
        )


def test_constant_channel_normalizes_to_bias():
    assert_close(ops.batch_norm(np.full((50, 3), 7.3), np.ones(3), [1, 2, 3]), np.tile([1.0, 2, 3], (50, 1)))


@given(rows | st.just(3000), widths.filter(lambda width: width > 2))
def test_layer_norm(row_count, width):
    def compute_reference(x, weight, bias):
        x = x.astype(float)
        deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        z = (x - x.mean(-1, keepdims=True)) / deviation

        def backward(upstream):
            scaled = upstream.astype(float) * weight
            centered = scaled - scaled.mean(-1, keepdims=True) - z * (scaled * z).mean(-1, keepdims=True)
            return centered / deviation, (upstream * z).sum(0), upstream.sum(0, float)

        return z * weight + bias, backward

    check_op(
        ops.layer_norm,
        compute_reference,
        *generate_normal_arrays((row_count, width), (width,), (width,)),
        tolerance=5e-5,
    )


@given(rows | st.just(3000), widths.filter(lambda width: width > 2))
def test_rms_norm(row_count, width):
    def compute_reference(x, weight):
        deviation = np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6)
        z = x / deviation

        def backward(upstream):
            scaled = upstream.astype(float) * weight
            return (scaled - z * (scaled * z).mean(-1, keepdims=True)) / deviation, (upstream * z).sum(0)

        return z * weight, backward

    x, weight = generate_normal_arrays((row_count, width), (width,))
    check_op(ops.rms_norm, compute_reference, x + 1, weight, tolerance=5e-5)


def test_layer_norm_is_accurate_with_large_mean():
    y = ops.layer_norm(generate_normal_arrays((4, 999))[0] + 1e4, np.ones(999), np.zeros(999))
    np.testing.assert_allclose([y.mean(1), y.std(1)], [[0] * 4, [1] * 4], atol=1e-3)
