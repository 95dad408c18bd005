"""Bilinear resizing, padding layers, and windows with asymmetric padding."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference as ref
from checking import check_op, generate_normal_arrays, widths
from fastnn import ops
from tiny import generate_sequences

lengths = st.sampled_from([1, 2, 3, 4, 7, 8, 13, 24])
padding_pairs = st.tuples(st.integers(0, 4), st.integers(0, 4))


@given(st.tuples(lengths, lengths), st.tuples(lengths, lengths), widths, st.booleans())
def test_resize_matches_reference(input_size, size, channel_count, align_corners):
    options = {"size": size, "align_corners": align_corners}
    (x,) = generate_normal_arrays((3, *input_size, channel_count))
    check_op(partial(ops.resize, **options), partial(ref.resize, **options), x)


@pytest.mark.parametrize(("align_corners", "expected"), [(False, [0, 3, 9, 12]), (True, [0, 4, 8, 12])])
def test_bilinear_upsampling_aligns_edges_or_corners(align_corners, expected):
    layer = nn.UpSample2D((1, 2), interpolation="bilinear", align_corners=align_corners)
    np.testing.assert_allclose(layer(np.reshape([0, 12], (1, 1, 2, 1))).ravel(), expected, rtol=1e-6)


@given(st.tuples(padding_pairs, padding_pairs), widths)
def test_pad_layer_matches_reference(padding, channel_count):
    (x,) = generate_normal_arrays((3, 5, 4, channel_count))
    check_op(nn.Pad2D(padding, value=2), partial(ref.pad, padding=padding, value=2), x)
    check_op(nn.Pad1D(padding[0]), partial(ref.pad, padding=padding[:1]), x[:, 0])


@given(st.tuples(padding_pairs, padding_pairs), st.sampled_from([1, 2, 3, 5]), st.integers(1, 2), widths)
def test_convolution_with_asymmetric_padding_matches_reference(padding, size, stride, channel_count):
    arrays = generate_normal_arrays((4, 9, 8, channel_count), (size, size, channel_count, 24), (24,))
    options = {"stride": (stride, stride), "padding": padding, "dilation": (1, 1), "groups": 1}
    check_op(partial(ops.convolution, **options), partial(ref.conv, **options), *arrays, tolerance=1e-4)


@pytest.mark.parametrize("padding", [(0, 2), (3, 0), (1, 7)])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_asymmetric_padding_applies_to_each_ragged_sequence(padding, size, stride):
    sequences = generate_sequences([5, 1, 12], 3)
    model = nn.Sequential(nn.Conv1D(4, size, stride=stride, padding=padding), seed=0)
    for actual, sequence in zip(model.predict(sequences), sequences, strict=True):
        expected = ops.convolution(np.pad(sequence, (padding, (0, 0)))[None], model[0].weight, stride=stride)
        np.testing.assert_allclose(actual, expected[0], atol=1e-5)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pooling_with_asymmetric_padding_matches_reference(name):
    options = {"size": (3, 2), "stride": (2, 1), "padding": ((0, 2), (1, 0))}
    (x,) = generate_normal_arrays((2, 7, 5, 9))
    check_op(partial(getattr(ops, name), **options), partial(getattr(ref, name), **options), x)


def test_transposed_and_local_convolutions_take_asymmetric_padding():
    x, weight, local_weight = generate_normal_arrays((2, 4, 5, 3), (3, 3, 2, 3), (3, 5, 3, 3, 3, 2))
    padding = (0, 1), (2, 0)
    np.testing.assert_allclose(
        ops.conv_transpose(x, weight, stride=2, padding=padding),
        ops.conv_transpose(x, weight, stride=2)[:, :-1, 2:],
        atol=1e-5,
    )
    np.testing.assert_array_equal(
        ops.locally_connected(x, local_weight, padding=padding),
        ops.locally_connected(nn.Pad2D(padding)(x), local_weight),
    )


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (partial(nn.Pad2D, (1, 2, 3, 4)), r"padding must be an integer or 2 of them.*got \(1, 2, 3, 4\)"),
        (partial(nn.Conv2D, 2, 3, padding=((1, 2, 3), 0)), r"may be a pair \(before, after\)"),
        (partial(nn.Pad1D, (1, -2)), "padding must be at least 0, got -2"),
        (partial(nn.MaxPool2D, 2, padding=((0, 2), 0)), "padding must be smaller than the window size"),
        (partial(nn.Resize, (4, 0)), "size must be at least 1, got 0"),
        (partial(nn.UpSample2D, interpolation="cubic"), "interpolation must be one of .* got 'cubic'"),
        (partial(nn.UpSample2D, align_corners=True), "align_corners=True needs interpolation='bilinear'"),
        (partial(ops.resize, np.ones((2, 3, 4)), 2), r"ops.resize: expected the shape .* got \(2, 3, 4\)"),
    ],
)
def test_invalid_argument_is_rejected(create_layer, message):
    with pytest.raises(ValueError, match=message):
        create_layer()
