"""Layout ops and reductions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from checking import check_op, generate_normal_arrays
from fastnn import ops, value_and_grad

shapes = array_shapes(max_dims=4, max_side=9) | st.sampled_from([(70, 130), (3, 33, 20, 2), (5000,)])


def check_layout_op(function, numpy_function, *shapes):
    """`numpy_function` only copies elements and pads zeros, so applying it to indices gives the mapping."""
    arrays = generate_normal_arrays(*shapes)
    ends = np.cumsum([array.size for array in arrays])
    source_indices = numpy_function(
        *(np.arange(end - a.size, end).reshape(a.shape) + 1 for a, end in zip(arrays, ends, strict=True))
    )

    def backward(upstream):
        sums = np.bincount(np.ravel(source_indices), np.ravel(upstream), ends[-1] + 1)[1:]
        return [
            gradient.reshape(a.shape) for gradient, a in zip(np.split(sums, ends[:-1]), arrays, strict=True)
        ]

    check_op(function, lambda *inputs: (numpy_function(*inputs), backward), *arrays)


@given(shapes, st.data())
def test_transpose(shape, data):
    axes = data.draw(st.none() | st.permutations(range(len(shape))))
    check_layout_op(lambda x: ops.transpose(x, axes), lambda x: np.transpose(x, axes), shape)


@given(shapes, st.data())
def test_indexing(shape, data):
    key = data.draw(basic_indices(shape, allow_newaxis=True).filter(lambda key: np.zeros(shape)[key].size))
    check_layout_op(lambda x: ops.reshape(x, shape)[key], lambda x: x[key], shape)


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (3, IndexError, "index 3 is out of range for axis 0"),
        ((0, 0, 0), IndexError, "too many"),
        (slice(2, 2), ValueError, "is empty"),
        (0.5, TypeError, "integers and arrays as indices, got a float"),
    ],
)
def test_error_describes_invalid_index(key, error, message):
    with pytest.raises(error, match=message):
        ops.indexing.index(np.zeros((3, 2)), key)


@given(shapes, st.data())
def test_pad(shape, data):
    pad_widths = [data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3))) for _ in shape]
    check_layout_op(lambda x: ops.pad(x, pad_widths), lambda x: np.pad(x, pad_widths), shape)
    np.testing.assert_array_equal(
        ops.pad(np.zeros(shape), pad_widths, value=2), np.pad(np.zeros(shape), pad_widths, constant_values=2)
    )


@given(shapes, st.lists(st.integers(1, 20), min_size=1, max_size=12), st.data())
def test_concatenate_and_stack(shape, lengths, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    input_shapes = [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]
    check_layout_op(lambda *x: ops.concatenate(x, axis), lambda *x: np.concatenate(x, axis), *input_shapes)
    check_layout_op(lambda *x: ops.stack(x, axis), lambda *x: np.stack(x, axis), shape, shape)


@given(array_shapes(min_dims=3, max_dims=4, max_side=9), st.integers(1, 3))
def test_upsample(shape, size):
    def repeat_pixels(x):
        return x.repeat(size, 1) if x.ndim == 3 else x.repeat(size, 1).repeat(size, 2)

    check_layout_op(lambda x: ops.upsample(x, size), repeat_pixels, shape)


def test_broadcast_to():
    check_layout_op(
        lambda x: ops.broadcast_to(x, (2, 3, 4, 5)), lambda x: np.broadcast_to(x, (2, 3, 4, 5)), (3, 1, 5)
    )


@pytest.mark.parametrize("name", ["sum", "mean"])
@given(
    shape=array_shapes(max_dims=4, max_side=9) | st.sampled_from([(40000,), (2, 900, 33), (70, 2500)]),
    data=st.data(),
)
def test_reductions(name, shape, data):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))

    def compute_reference(x):
        y = getattr(np, name)(x.astype(float), axes)
        scale = y.size / x.size if name == "mean" else 1
        return y, lambda upstream: [np.broadcast_to(np.expand_dims(upstream * scale, axes), shape)]

    check_op(lambda x: getattr(ops, name)(x, axes), compute_reference, *generate_normal_arrays(shape))


@given(shapes, st.data())
def test_cumsum(shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))

    def compute_reference(x):
        return x.astype(float).cumsum(axis), lambda upstream: [
            np.flip(np.flip(upstream, axis).cumsum(axis), axis)
        ]

    check_op(lambda x: ops.cumsum(x, axis), compute_reference, *generate_normal_arrays(shape))


def test_cumsum_restarts_in_each_ragged_sequence():
    sequences = generate_normal_arrays((3, 20), (1, 20), (6, 20))
    _, gradients = value_and_grad(lambda x: ops.sum(ops.cumsum(x, 1)))(sequences)
    for sequence, actual, gradient in zip(sequences, ops.cumsum(sequences, 1), gradients, strict=True):
        np.testing.assert_allclose(actual, sequence.cumsum(0), atol=1e-5)
        np.testing.assert_array_equal(gradient[:, 0], np.arange(len(sequence), 0, -1))


@pytest.mark.parametrize("name", ["max", "min"])
@given(shapes, st.data())
def test_max_min_argmax_and_variance(name, shape, data):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))

    def compute_reference(x):
        y = getattr(np, name)(x, axes, keepdims=True)
        return y, lambda upstream: [(x == y) * upstream]

    (x,) = generate_normal_arrays(shape)
    check_op(lambda x: getattr(ops, name)(x, axes, keepdims=True), compute_reference, x)
    np.testing.assert_array_equal(ops.argmax(x.round(), axes[0]), x.round().argmax(axes[0]))
    np.testing.assert_allclose(ops.var(x, axes), x.var(axes), atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_max_and_argmax_select_first_nan(axis):
    x = np.moveaxis(np.array([[-np.inf] * 20, [*range(9), np.nan, *range(9), np.nan]]), 1, axis)
    np.testing.assert_array_equal(ops.max(x, axis), [-np.inf, np.nan])
    np.testing.assert_array_equal(ops.argmax(x, axis), [0, 9])


@pytest.mark.parametrize("width", [1, 7, 33, 1500])
def test_feature_slices_fused_into_elementwise_consumer(width):
    (x,) = generate_normal_arrays((9, 3 * width, 2))

    def compute_reference(x):
        left, right = x[:, :width], x[:, -width:]
        return left * right, lambda upstream: [
            np.concatenate([upstream * right, 0 * upstream, upstream * left], axis=1)
        ]

    check_op(lambda x: x[:, :width] * x[:, -width:], compute_reference, x)
