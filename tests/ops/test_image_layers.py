"""Transposed and locally connected convolutions, against the reference of the standard convolution."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reference
from checking import check_op, expect_kernels, generate_normal_arrays, widths
from fastnn import ops

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
image_sizes = st.tuples(st.integers(3, 7), st.integers(3, 7))
paddings = st.sampled_from(["valid", "same", 1])


def compute_padding(padding, image_size, size, stride):
    if padding != "same":
        return [(0, 0) if padding == "valid" else (padding, padding)] * 2
    totals = [
        max(k - 1 - (n - 1) % axis_stride, 0)
        for n, k, axis_stride in zip(image_size, size, stride, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def check_conv_transpose(batch_size, image_size, channels, filters, size, stride, padding):
    output_size = [
        n * axis_stride if padding == "same" else (n - 1) * axis_stride + k - 2 * (padding == 1)
        for n, k, axis_stride in zip(image_size, size, stride, strict=True)
    ]
    conv = partial(
        reference.conv,
        stride=stride,
        padding=compute_padding(padding, output_size, size, stride),
        dilation=(1, 1),
        groups=1,
    )

    def compute_reference(x, weight, bias):
        def backward(upstream):
            x_gradient, conv_backward = conv(upstream, weight)
            return x_gradient, conv_backward(x)[1], upstream.sum((0, 1, 2), float)

        return conv(np.zeros((batch_size, *output_size, filters)), weight)[1](x)[0] + bias, backward

    arrays = generate_normal_arrays(
        (batch_size, *image_size, channels), (*size, filters, channels), (filters,)
    )
    check_op(
        partial(ops.conv_transpose, stride=stride, padding=padding),
        compute_reference,
        *arrays,
        tolerance=3e-5,
    )


@given(st.integers(1, 4), image_sizes, widths, widths, pairs, pairs, paddings)
def test_conv_transpose(batch_size, image_size, channels, filters, size, stride, padding):
    check_conv_transpose(batch_size, image_size, channels, filters, size, stride, padding)


@pytest.mark.parametrize("filter_count", [1, 2])
@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [((5, 7, 6, 9), 4, 2, 1), ((1, 40, 33, 32), 5, (2, 3), "same"), ((3, 1, 1, 8), 2, 3, "valid")],
)
def test_conv_transpose_to_few_channels_has_the_bits_of_many(shape, size, stride, padding, filter_count):
    x, weight, bias = generate_normal_arrays(shape, (size, size, 9, shape[-1]), (9,))
    x[0, 0, 0, 0] = np.inf
    few, many = (
        ops.conv_transpose(x, weight[:, :, :count], bias[:count], stride=stride, padding=padding)
        for count in (filter_count, 9)
    )
    np.testing.assert_array_equal(few, many[..., :filter_count])


def test_conv_transpose_with_winograd():
    with expect_kernels("winograd (transposed)"):
        check_conv_transpose(8, (14, 14), 32, 48, (3, 3), (1, 1), "valid")


@given(st.sampled_from([1, 2, 7, 60]), image_sizes, widths, widths, pairs, pairs, paddings)
def test_locally_connected(batch_size, image_size, channels, filters, size, stride, padding):
    pad_widths = [(0, 0), *compute_padding(padding, image_size, size, stride), (0, 0)]
    output_size = [
        (n + sum(pair) - k) // axis_stride + 1
        for n, pair, k, axis_stride in zip(image_size, pad_widths[1:3], size, stride, strict=True)
    ]

    def compute_reference(x, weight, bias):
        padded = np.pad(x.astype(float), pad_widths)
        windows = {
            (row, column): np.s_[
                :,
                row * stride[0] : row * stride[0] + size[0],
                column * stride[1] : column * stride[1] + size[1],
            ]
            for row, column in np.ndindex(*output_size)
        }
        y = np.stack([np.tensordot(padded[window], weight[pixel], 3) for pixel, window in windows.items()], 1)

        def backward(upstream):
            padded_gradient, weight_gradient = np.zeros_like(padded), np.zeros(weight.shape)
            for pixel, window in windows.items():
                pixel_upstream = upstream[:, pixel[0], pixel[1]].astype(float)
                padded_gradient[window] += np.tensordot(pixel_upstream, weight[pixel], (1, 3))
                weight_gradient[pixel] = np.tensordot(padded[window], pixel_upstream, (0, 0))
            (top, _), (left, _) = pad_widths[1:3]
            x_gradient = padded_gradient[:, top : top + image_size[0], left : left + image_size[1]]
            return x_gradient, weight_gradient, upstream.sum(0, float)

        return y.reshape(batch_size, *output_size, -1) + bias, backward

    arrays = generate_normal_arrays(
        (batch_size, *image_size, channels), (*output_size, *size, channels, filters), (*output_size, filters)
    )
    check_op(partial(ops.locally_connected, stride=stride, padding=padding), compute_reference, *arrays)


def test_locally_connected_rejects_filters_for_another_image_size():
    with pytest.raises(ValueError, match="is incompatible with the shape"):
        ops.locally_connected(*generate_normal_arrays((1, 5, 5, 2), (2, 2, 3, 3, 2, 4)))
