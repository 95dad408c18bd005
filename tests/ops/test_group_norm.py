from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference as ref
from checking import assert_close, check_op, generate_normal_arrays, rows
from fastnn import ops
from tiny import generate_sequences


def check_group_norm(shape, group_count, epsilon=1e-5):
    options = {"group_count": group_count, "epsilon": epsilon}
    arrays = generate_normal_arrays(shape, shape[-1:], shape[-1:])
    functions = partial(ops.group_norm, **options), partial(ref.group_norm, **options)
    # In a group of one or two values, terms of magnitude 1 cancel.
    check_op(*functions, *arrays, get_term_norms=lambda *_: [1] * 4)


@given(
    rows,
    st.sampled_from([(), (1,), (7,), (5, 9)]),
    st.sampled_from([1, 2, 3, 32]),
    st.sampled_from([1, 2, 5, 16, 33]),
)
def test_group_norm_matches_reference(row_count, positions, group_count, group_size):
    check_group_norm((row_count, *positions, group_count * group_size), group_count, epsilon=0.1)


@pytest.mark.parametrize("shape", [(1, 70, 70, 24), (9, 40, 40, 42)], ids=str)
def test_samples_of_several_parts_match_reference(shape):
    check_group_norm(shape, 6)


def test_large_mean_keeps_precision():
    x, weight, bias = generate_normal_arrays((2, 500, 12), (12,), (12,))
    x += 1000
    assert_close(
        ops.group_norm(x, weight, bias, group_count=3),
        ref.group_norm(x, weight, bias, group_count=3)[0],
        5e-5,
    )


def test_each_ragged_sequence_has_its_own_statistics():
    sequences, layer = generate_sequences([5, 1, 70], 6), nn.GroupNorm(2)
    for actual, sequence in zip(nn.Sequential(layer).predict(sequences), sequences, strict=True):
        np.testing.assert_array_equal(actual, layer(sequence[None])[0])


def test_group_count_must_divide_the_channels():
    with pytest.raises(
        ValueError, match="group_count must divide the 6 channels on the last axis of x, got 4"
    ):
        nn.GroupNorm(4)(np.ones((2, 3, 6)))
