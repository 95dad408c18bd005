"""`top_k`, `logsumexp` and `split`."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
import reference as ref
from checking import check_op, record_calls, rows, widths
from fastnn import ops
from tiny import generate_normal

modes = st.sampled_from(["largest", "smallest"])


@given(widths | st.sampled_from([300, 3000]), st.sampled_from([1, 3]), st.data(), modes, st.integers(0, 3))
def test_top_k_matches_a_stable_sort(length, inner, data, mode, decimals):
    x, k = generate_normal(3, length, inner).round(decimals), min(data.draw(rows | st.just(400)), length)
    options = {"k": k, "axis": 1, "mode": mode}
    check_op(lambda x: ops.top_k(x, **options)[0], partial(ref.top_k, **options), x)
    expected = np.argsort(-x if mode == "largest" else x, 1, kind="stable")[:, :k]
    assert_array_equal(ops.top_k(x, **options)[1], expected)


@given(
    st.lists(st.sampled_from([np.nan, np.nan, np.inf, -np.inf, 0.0, -0.0]), min_size=3, max_size=99), modes
)
def test_top_k_puts_nan_last(values, mode):
    x = np.array(values)
    actual_values, indices = ops.top_k(x, 3, axis=None, mode=mode)
    assert_array_equal(actual_values, np.top_k(x, 3, mode=mode)[0])
    assert_array_equal(indices, np.argsort(-x if mode == "largest" else x, kind="stable")[:3])


@given(rows, rows | st.just(700), widths, st.sampled_from([None, 0, 1, -1, (0, 2), (1, 2)]))
def test_logsumexp_matches_reference(outer, length, inner, axis):
    x = 3 * generate_normal(min(outer, 7), length, inner)
    check_op(partial(ops.logsumexp, axis=axis), partial(ref.logsumexp, axis=axis), x)


@pytest.mark.parametrize("axis", [0, 1])
def test_logsumexp_of_extreme_values(axis):
    x = np.array([[1e30, 1e30], [-1e4, -1e4], [-np.inf, 2], [-np.inf] * 2, [np.inf, 0], [np.nan, np.inf]])
    expected = [1e30, np.log(2) - 1e4, 2, -np.inf, np.inf, np.nan]
    assert_allclose(ops.logsumexp(x if axis else x.T, axis, keepdims=True).squeeze(axis), expected, 1e-6)


def test_logsumexp_of_masked_row_has_zero_gradient():
    _, gradient = nn.value_and_grad(lambda x: ops.logsumexp(ops.logsumexp(x, 1)))([[-np.inf] * 2, [0, 0]])
    assert_allclose(gradient, [[0, 0], [0.5, 0.5]], 1e-6)


@pytest.mark.parametrize("sections", [1, 2, 3, [1], [2, 3, -1], np.array([4])])
@pytest.mark.parametrize("axis", [0, -2, 2])
@pytest.mark.parametrize("order", [slice(None, None, -1), slice(-2, None), slice(None, None, 2)])
def test_split_matches_numpy(sections, axis, order):
    def join_parts(library, x):
        return library.concatenate(library.split(x, sections, axis)[order], axis)

    reference = partial(ref.select_elements, partial(join_parts, np))
    check_op(partial(join_parts, ops), reference, generate_normal(6, 6, 12))


def test_gradient_of_split_is_one_concatenation():
    with record_calls() as calls:
        nn.value_and_grad(lambda x: ops.sum(ops.stack(ops.split(x, 4, 1), 0) ** 2))(np.ones((2, 8)))
    assert not {"add", "slice_pad (transposed)"} & {description for _, description in calls[-3:]}
    assert calls[-1][1] == "concatenate"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.top_k(x, 4), r"ops.top_k: k must be at most the size of axis 1 .* got 4"),
        (lambda x: ops.top_k(x, 1, mode="max"), "mode must be one of"),
        (lambda x: ops.split(x, 2, 1), "does not divide into indices_or_sections=2"),
        (lambda x: ops.split(x, [2, 2], 1), "ops.split: .* is empty"),
        (lambda x: ops.logsumexp(x, 2), "has no axis 2"),
    ],
)
def test_invalid_arguments_are_named(function, message):
    with pytest.raises(ValueError, match=message):
        function(np.ones((2, 3)))
