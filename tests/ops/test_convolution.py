from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference
from checking import (
    check_op,
    compose_references,
    compute_product_norms,
    expect_kernels,
    generate_normal_arrays,
    widths,
)
from fastnn import ops
from fastnn.passes import algorithms, argmax_gradients
from windows import WINOGRAD_VARIANTS, create_convolution_pair, force_algorithm, generate_geometries


def check_convolution(shape, size, filters, tolerance=1e-5, **options):
    channels = shape[-1] // options.get("groups", 1)
    check_op(
        *create_convolution_pair(shape, size, **options),
        *generate_normal_arrays(shape, (*size, channels, filters), (filters,)),
        tolerance=tolerance,
        get_term_norms=compute_product_norms,
    )


@given(generate_geometries(), widths, widths)
def test_convolution(geometry, channels, filters):
    leading_shape, size, options = geometry
    check_convolution((*leading_shape, channels), size, filters, **options)


@given(generate_geometries(), st.integers(2, 4), st.integers(1, 9), st.integers(1, 19))
def test_grouped_convolution(geometry, groups, channels, filters):
    leading_shape, size, options = geometry
    check_convolution((*leading_shape, groups * channels), size, groups * filters, groups=groups, **options)


@given(generate_geometries(), widths)
def test_depthwise_convolution(geometry, channels):
    leading_shape, size, options = geometry
    check_convolution((*leading_shape, channels), size, channels, groups=channels, **options)


@pytest.mark.parametrize(
    ("shape", "size", "filters", "options"),
    [
        ((3, 45, 37, 3), (3, 3), 20, {}),
        ((2, 41, 50, 20), (5, 3), 12, {"stride": 2}),
        ((70, 6, 5, 40), (3, 3), 33, {"padding": "valid"}),
        ((9, 7, 7, 100), (2, 3), 290, {}),
        ((2, 1500, 9), (7,), 17, {"padding": "causal", "dilation": 4}),
        ((2, 3, 700, 2), (3, 3), 4, {}),
        ((5, 30, 30, 24), (3, 3), 24, {"groups": 24, "stride": 2}),
        ((4, 9, 9, 12), (1, 1), 10, {}),
    ],
)
def test_convolution_across_bands_and_partitions(shape, size, filters, options):
    check_convolution(shape, size, filters, **options)


@given(widths, widths, st.integers(1, 2))
def test_relu_and_pooling_fused_into_convolutions(channels, filters, stride):
    shape = (2, 9, 8, channels)
    first, first_reference = create_convolution_pair(shape, (3, 3))
    second, second_reference = create_convolution_pair((*shape[:3], filters), (3, 3), stride)
    pool = partial(reference.max_pool, size=(2, 2), stride=(2, 2), padding=((0, 0),) * 2)
    check_op(
        lambda x, a, b, c: ops.max_pool(ops.relu(second(ops.relu(first(x, a)), b, c)), 2),
        compose_references(
            (first_reference, 1),
            (reference.relu, 0),
            (second_reference, 2),
            (reference.relu, 0),
            (pool, 0),
        ),
        *generate_normal_arrays(shape, (3, 3, channels, filters), (3, 3, filters, filters), (filters,)),
    )


def test_causal_outputs_ignore_later_time_steps():
    x, weight = generate_normal_arrays((1, 12, 3), (4, 3, 5))
    modified = x.copy()
    modified[:, 7:] = 100
    outputs = [ops.convolution(v, weight, padding="causal", dilation=2) for v in (x, modified)]
    np.testing.assert_array_equal(outputs[0][:, :7], outputs[1][:, :7])


@pytest.mark.parametrize(("size", "tile"), WINOGRAD_VARIANTS)
@given(data=st.data(), channels=widths, filters=widths)
def test_winograd(size, tile, data, channels, filters):
    padding = tuple(data.draw(st.integers(0, taps)) for taps in size)
    shape = (data.draw(st.integers(1, 5)), *(taps + data.draw(st.integers(0, 17)) for taps in size), channels)
    with (
        force_algorithm(tile),
        expect_kernels("winograd", "winograd (transposed)", "winograd_weight_gradient"),
    ):
        check_convolution(shape, size, filters, padding=padding, tolerance=3e-5)


@pytest.mark.parametrize(("size", "tile", "channels"), [((3, 3), 6, 5), ((3, 3), 6, 100), ((5, 5), 4, 65)])
def test_winograd_with_a_single_output_whose_terms_cancel(size, tile, channels):
    with force_algorithm(tile), expect_kernels("winograd"):
        check_convolution((1, *size, channels), size, 1, padding="valid", tolerance=3e-5)


@pytest.mark.parametrize(("size", "tile"), WINOGRAD_VARIANTS)
@pytest.mark.parametrize(
    ("batch_size", "length", "channels", "filters"), [(12, 45, 20, 24), (6, 10, 270, 150), (4, 12, 129, 128)]
)
def test_winograd_error_across_blocks(size, tile, batch_size, length, channels, filters):
    shape = (batch_size, *(length, length), channels) if len(size) == 2 else (batch_size, length**2, channels)
    function, reference_function = create_convolution_pair(shape, size)
    x, weight, upstream = generate_normal_arrays(shape, (*size, channels, filters), (*shape[:-1], filters))
    arrays = (np.maximum(x, 0), weight)
    expected, backward = reference_function(*arrays)
    with force_algorithm(tile), expect_kernels("winograd", "winograd_weight_gradient"):
        _, gradients = nn.value_and_grad(lambda values: ops.sum(function(*values) * upstream))(arrays)
        results = (function(*arrays), *gradients)
    for actual, expected_result in zip(results, (expected, *backward(upstream)), strict=True):
        assert np.linalg.norm(actual - expected_result) < 2e-5 * np.linalg.norm(expected_result)


@given(widths, st.sampled_from([(2, 9, 10), (3, 23)]))
def test_residual_and_relu_fused_into_winograd(channels, leading_shape):
    shape, size = (*leading_shape, channels), (3,) * (len(leading_shape) - 1)
    function, reference_function = create_convolution_pair(shape, size)

    def compute_residual_block(x, weight, bias):
        y, backward = reference_function(x, weight, bias)
        return y + x, lambda upstream: (backward(upstream)[0] + upstream, *backward(upstream)[1:])

    def apply_network(x, weight, bias):
        x = ops.relu(x)
        return ops.relu(function(x, weight, bias) + x)

    with (
        force_algorithm(4),
        expect_kernels("winograd + add + relu", "winograd (transposed) + add + relu_gradient"),
    ):
        check_op(
            apply_network,
            compose_references((reference.relu, 0), (compute_residual_block, 2), (reference.relu, 0)),
            *generate_normal_arrays(shape, (*size, channels, channels), (channels,)),
            tolerance=3e-5,
        )


def check_pooled_convolution(
    shape, size, filters, window, weight_op=argmax_gradients.POOLED_WEIGHT_GRADIENT, **options
):
    function, reference_function = create_convolution_pair(shape, size, **options)
    arrays = generate_normal_arrays(shape, (*size, shape[-1], filters), (filters,))
    lengths = reference_function(*arrays)[0].shape[1:-1]
    window = tuple(min(window, length) for length in lengths)
    pool = partial(reference.max_pool, size=window, stride=window, padding=((0, 0),) * len(size))
    kernels = (
        "convolution + relu + max_pool",
        weight_op.name,
        "pooled_input_gradient + relu_gradient",
    )
    estimate_costs = argmax_gradients.estimate_pooled_costs

    def estimate_biased_costs(*arguments):
        return {op: int(op is not weight_op) for op in estimate_costs(*arguments)}

    one_pixel_per_vector = mock.patch.object(algorithms, "count_pixels_per_vector", return_value=1)
    with (
        force_algorithm(None),
        one_pixel_per_vector,
        mock.patch.object(argmax_gradients, "estimate_pooled_costs", estimate_biased_costs),
        expect_kernels(*kernels),
    ):
        check_op(
            lambda x, *weights: ops.max_pool(ops.relu(function(ops.relu(x), *weights)), window),
            compose_references((reference.relu, 0), (reference_function, 2), (reference.relu, 0), (pool, 0)),
            *arrays,
        )


@given(
    generate_geometries().filter(lambda geometry: max(geometry[1]) > 1),
    widths,
    widths,
    st.sampled_from([2, 3, 100]),
)
def test_gradients_from_max_pool_argmax_indices(geometry, channels, filters, window):
    leading_shape, size, options = geometry
    check_pooled_convolution((*leading_shape, channels), size, filters, window, **options | {"dilation": 1})


@pytest.mark.parametrize(
    ("shape", "size", "filters", "window"),
    [
        ((40, 28, 28, 1), (5, 5), 6, 2),
        ((3, 51, 40, 20), (3, 3), 12, 3),
        ((70, 56, 32), (5,), 20, 100),
        ((2, 900, 9), (3,), 300, 2),
    ],
)
def test_pooled_gradients_across_bands_and_partitions(shape, size, filters, window):
    check_pooled_convolution(shape, size, filters, window)


@given(generate_geometries().filter(lambda geometry: max(geometry[1]) > 1), widths, widths, st.integers(2, 4))
def test_pooled_select_weight_gradient(geometry, channels, filters, window):
    leading_shape, size, options = geometry
    window = window if len(size) == 1 else 2
    lengths = (
        length + window * stride for length, stride in zip(leading_shape[1:], options["stride"], strict=True)
    )
    shape = (leading_shape[0], *lengths, channels)
    check_pooled_convolution(
        shape,
        size,
        filters,
        window,
        argmax_gradients.POOLED_SELECT_WEIGHT_GRADIENT,
        **options | {"dilation": 1},
    )


@pytest.mark.parametrize(
    ("shape", "size", "filters", "window"),
    [
        ((41, 28, 28, 1), (5, 5), 6, 2),
        ((3, 51, 41, 3), (3, 3), 35, 2),
        ((70, 6, 7, 2), (3, 3), 20, 2),
        ((2, 1501, 4), (7,), 300, 3),
    ],
)
def test_pooled_select_weight_gradient_across_bands_and_partitions(shape, size, filters, window):
    check_pooled_convolution(shape, size, filters, window, argmax_gradients.POOLED_SELECT_WEIGHT_GRADIENT)


@pytest.mark.parametrize("filters", [1, 2])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [((3, 3), 1, "same"), ((2, 5), 1, "valid"), ((7, 7), 2, "same")]
)
@pytest.mark.parametrize("is_pooled", [False, True])
def test_few_filters_use_multiple_pixels_per_vector(filters, size, stride, padding, is_pooled):
    shape = 5, 13, 28, 3
    convolve, reference_function = create_convolution_pair(
        shape, size, stride=(stride, stride), padding=padding
    )
    pool = partial(reference.max_pool, size=(3, 3), stride=(3, 3), padding=((0, 0), (0, 0)))

    def apply_network(*arrays):
        y = ops.relu(convolve(*arrays))
        return ops.max_pool(y, 3) if is_pooled else y

    with (
        force_algorithm(None),
        expect_kernels("convolution (pixels_per_vector) + relu" + " + max_pool" * is_pooled),
    ):
        check_op(
            apply_network,
            compose_references((reference_function, 2), (reference.relu, 0), *[(pool, 0)] * is_pooled),
            *generate_normal_arrays(shape, (*size, 3, filters), (filters,)),
        )


def test_batch_statistics_with_multiple_pixels_per_vector():
    shape, reference_function = (
        (5, 60, 60, 2),
        create_convolution_pair((5, 60, 60, 2), (3, 3), padding="same")[1],
    )
    with force_algorithm(None), expect_kernels("convolution (pixels_per_vector) + moments"):
        check_op(
            lambda x, weight, *others: ops.batch_norm(ops.convolution(x, weight, padding="same"), *others),
            compose_references((reference_function, 1), (reference.batch_norm, 2)),
            *generate_normal_arrays(shape, (3, 3, 2, 2), (2,), (2,)),
            tolerance=1e-4,
        )
