from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference
from checking import check_op, generate_normal_arrays, widths
from fastnn import ops


@st.composite
def generate_pool_geometries(draw):
    axis_count = draw(st.integers(1, 2))
    size = draw(st.tuples(*[st.integers(1, 4)] * axis_count))
    stride = draw(st.tuples(*[st.integers(1, 4)] * axis_count))
    padding = tuple(draw(st.integers(0, extent - 1)) for extent in size)
    if draw(st.booleans()):  # windows that tile the image
        size = stride = draw(st.sampled_from([size, (2,) * axis_count]))
        padding = (0,) * axis_count
    lengths = tuple(extent + draw(st.integers(0, 8)) for extent in size)
    return (draw(st.integers(1, 3)), *lengths), size, stride, padding


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@given(geometry=generate_pool_geometries(), channels=widths, has_ties=st.booleans())
def test_pooling(name, geometry, channels, has_ties):
    leading_shape, size, stride, padding = geometry
    (x,) = generate_normal_arrays((*leading_shape, channels))
    check_op(
        partial(getattr(ops, name), size=size, stride=stride, padding=padding),
        partial(getattr(reference, name), size=size, stride=stride, padding=[(p, p) for p in padding]),
        x.round() if has_ties else x,
    )


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_same_padding_adds_odd_element_at_end(name):
    check_op(
        partial(getattr(ops, name), size=(3, 2), stride=2, padding="same"),
        partial(getattr(reference, name), size=(3, 2), stride=(2, 2), padding=[(0, 1), (0, 1)]),
        *generate_normal_arrays((2, 6, 7, 3)),
    )


@pytest.mark.parametrize("name", ["global_max_pool", "global_avg_pool"])
@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=2), channels=widths)
def test_global_pooling(name, lengths, channels):
    check_op(getattr(ops, name), getattr(reference, name), *generate_normal_arrays((3, *lengths, channels)))


@pytest.mark.parametrize("channels", [1, 16, 19])
@pytest.mark.parametrize(
    ("window", "maximum", "argmax_index"),
    [
        ([1, 3, 3, 2], 3, 1),
        ([-np.inf] * 4, -np.inf, 0),
        ([1, np.nan, 5, np.nan], np.nan, 1),
        ([np.nan, 1, 2, 3], np.nan, 0),
    ],
)
def test_ties_infinities_and_nan(channels, window, maximum, argmax_index):
    x = np.repeat(np.reshape(window, (1, 2, 2, 1)), channels, axis=3).astype(np.float32)
    np.testing.assert_array_equal(ops.max_pool(x, 2), np.full((1, 1, 1, channels), maximum))
    _, gradient = nn.value_and_grad(lambda x: ops.sum(ops.max_pool(x, 2)))(x)
    np.testing.assert_array_equal(gradient.reshape(4, channels).T, [np.eye(4)[argmax_index]] * channels)
