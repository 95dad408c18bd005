"""Indexing by arrays, scatters, segment reductions and the ops that create indices."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
import reference as ref
from checking import check_op, generate_normal_arrays, record_calls, rows, widths
from fastnn import ops
from fastnn.graph.trace import Trace
from fastnn.ops.calling import convert_to_value, operation
from tiny import LambdaLayer, fit_quietly, generate_normal, generate_sequences

seeds = st.integers(0, 2**16)


def generate_indices(length, *shape, seed=0):
    return np.random.default_rng(seed).integers(-length, length, shape)


def index_value(x, key):
    return operation(lambda: convert_to_value(x)[key])()


def create_model(function):
    return nn.Sequential(LambdaLayer(function), seed=0)


@given(rows, rows, widths, st.sampled_from([None, 0, 1, -1]), st.sampled_from([(), (1,), (19,), (3, 11)]))
def test_take_and_scatter_add_match_numpy(outer, length, inner, axis, index_shape):
    x = generate_normal(outer, length, inner)
    indices = generate_indices(x.size if axis is None else x.shape[axis], *index_shape)
    select = partial(np.take, indices=indices, axis=axis)
    check_op(lambda x: ops.take(x, indices, axis), partial(ref.select_elements, select), x)
    if axis is not None:
        function, updates = (lambda x, u: ops.scatter_add(x, indices, u, axis)), np.float32(select(x) + 1)
        check_op(function, partial(ref.add_to_elements, select), x, updates)


@given(st.data(), array_shapes(max_dims=4, max_side=4), widths, seeds)
def test_along_axis_ops_broadcast_like_numpy(data, shape, width, seed):
    shape = (*shape[:-1], width)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [data.draw(st.sampled_from([1, size, size, size if size > 1 else 3])) for size in shape]
    index_shape[axis] = data.draw(rows)
    x, indices = generate_normal(*shape), generate_indices(shape[axis], *index_shape, seed=seed)
    select = partial(np.take_along_axis, indices=indices, axis=axis)
    check_op(lambda x: ops.take_along_axis(x, indices, axis), partial(ref.select_elements, select), x)
    if np.array_equal(np.delete(select(x).shape, axis), np.delete(shape, axis)):
        function = lambda x, updates: ops.scatter_add_along_axis(x, indices, updates, axis)  # noqa: E731
        check_op(function, partial(ref.add_to_elements, select), x, select(x) + 1)


def test_scatter_of_many_items_keeps_their_order():
    for shape in [(5000,), (5000, 3)]:
        updates, indices = generate_normal(*shape), generate_indices(40, 5000)
        expected = np.zeros((40, *shape[1:]), np.float32)
        np.add.at(expected, indices, updates)
        nn._native.set_threading(3, True)
        assert_array_equal(ops.scatter_add(np.zeros_like(expected), indices, updates), expected)


ITEMS = [
    1,
    -2,
    slice(None),
    slice(1, None),
    slice(None, None, -1),
    None,
    [0, -1, 0],
    [[1], [-3]],
    np.array(2),
]


@given(st.lists(st.sampled_from(ITEMS), max_size=3), st.sampled_from(ITEMS[6:]), st.data())
def test_mixed_indices_match_numpy(items, array, data):
    for item in (array, *data.draw(st.sampled_from([[], [...]]))):
        items.insert(data.draw(st.integers(0, len(items))), item)
    key = tuple(items)
    reference = partial(ref.select_elements, lambda x: x[key])
    check_op(lambda x: convert_to_value(x)[key], reference, generate_normal(3, 4, 5, 3))


MASK = generate_normal(4, 5) > 0


@pytest.mark.parametrize(
    "key",
    [
        *(np.s_[0, :, [1, 2]], np.s_[:, [1], ..., [2]], np.s_[[2, 0], None, [1, 3]], np.s_[:, (1, 2)]),
        *(range(2), np.s_[:, MASK], np.s_[..., MASK[0]], np.s_[1, ..., MASK], [True, False, True]),
    ],
)
def test_axis_order_and_constant_masks_match_numpy(key):
    x = generate_normal(3, 4, 5)
    assert_array_equal(index_value(x, key), x[key], strict=True)


def test_one_program_serves_all_symbolic_sizes():
    def forward(inputs):
        x, actions = inputs
        row_indices, steps = ops.arange(x.shape[0]), ops.arange(x.shape[1] - 1, -1, -1)
        return x[row_indices, actions], x[row_indices[:, None], steps], x[:, [-1, 0], [1, 2]]

    model = create_model(forward)
    model.predict((generate_normal(4, 6, 3), generate_indices(6, 4)))
    with record_calls() as calls:
        for count, length in [(5, 7), (9, 4)]:
            x, actions = generate_normal(count, length, 3), generate_indices(length, count)
            expected = x[np.arange(count), actions], x[:, ::-1], x[:, [-1, 0], [1, 2]]
            for actual_output, expected_output in zip(model.predict((x, actions)), expected, strict=True):
                assert_array_equal(actual_output, expected_output, strict=True)
    assert not calls


RAGGED_FUNCTIONS = {
    "steps": lambda x: x[:, [-1, 0, -2]],
    "features": lambda x: x[..., [2, -3]],
    "steps and features": lambda x: x[:, [-1, 1], [0, -1]],
    "each row": lambda x: x[ops.arange(x.shape[0]), ops.argmax(x[..., 0], 1)],
    "reversal": lambda x: ops.take_along_axis(x, -1 - ops.get_positions(x)[..., None], 1),
    "argmax": lambda x: ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), 1),
    "table": lambda x: ops.take(np.arange(6.0).reshape(3, 2), ops.argmax(x), 0) * x[..., :1],
    "scatter": lambda x: ops.scatter_add(x, [-1, 0, 0], x[:, :3] * 2, 1),
    "one_hot": lambda x: ops.one_hot(ops.argmax(x), 3) * x,
    "top steps": lambda x: ops.top_k(x, 2, axis=1)[0],
    "top features": lambda x: ops.top_k(x, 2)[0],
    "logsumexp": lambda x: ops.logsumexp(x, 1) + ops.logsumexp(x, (1, 2))[:, None],
    "split": lambda x: ops.concatenate(ops.split(x, [1, -1], 1)[::-1], 1) * ops.split(x, 3, -1)[1],
    "projection": lambda x: ops.einsum("dc,ntc->ntd", np.arange(6.0).reshape(2, 3), x),
    "pooling": lambda x: ops.einsum("nt,ntc->nc", x[..., 0], x),
    "outer": lambda x: ops.einsum("nti,ntj,ntj,nk->ntik", x, x, x, x[:, 0]),
}


@pytest.mark.parametrize("name", RAGGED_FUNCTIONS)
def test_ragged_batch_equals_its_sequences(name):
    sequences, function = generate_sequences([3, 20, 4, 9], 3), RAGGED_FUNCTIONS[name]
    compute = nn.value_and_grad(lambda x: (ops.sum(ops.tanh(y := function(x))), y))
    nn._native.set_threading(3, True)
    (_, outputs), gradients = compute(sequences)
    for sequence, output, gradient in zip(sequences, outputs, gradients, strict=True):
        (_, expected), expected_gradient = compute(sequence[None])
        assert_allclose(output, expected[0], 1e-5, 1e-5)
        assert_allclose(gradient, expected_gradient[0], 1e-4, 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[[1, 0]],
        lambda x: x[[1, 0], [0, 0]],
        lambda x: x[:, ops.argmax(x)],
        lambda x: ops.take_along_axis(x, x * 0, 0),
        lambda x: ops.top_k(x, 1, axis=0),
        lambda x: ops.logsumexp(x, 0),
        lambda x: ops.arange(x.shape[1]),
        lambda x: ops.split(x, 2, 1),
        lambda x: ops.segment_sum(x, [0, 1], 2),
        lambda x: ops.random_categorical(x[..., 0]),
        lambda x: ops.einsum("ntc,nsc->nts", x, x),
        lambda x: ops.einsum("ntc->tc", x),
    ],
)
def test_ragged_batch_is_rejected_where_rows_would_mix(function):
    with pytest.raises(ValueError, match=r"^(ops\.\w+|x\[...\]): .*(length|one size)"):
        operation(lambda: function(convert_to_value(generate_sequences([4, 5], 3))))()


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
@given(
    id_shape=st.sampled_from([(1,), (7,), (50,), (4, 6), (1100,)]),
    row_shape=st.just(()) | st.tuples(widths) | st.just((2, 5)),
    count=rows,
)
def test_segment_reductions_match_reference(reduction, id_shape, row_shape, count):
    x, ids = generate_normal(*id_shape, *row_shape).round(1), generate_indices(count, *id_shape) % count
    check_op(
        lambda x: getattr(ops, f"segment_{reduction}")(x, ids, count + 1),
        lambda x: ref.reduce_segments(x, ids, count + 1, reduction),
        x,
        get_term_norms=lambda *_: [np.sqrt(ids.size / count), 0],
    )


def test_segment_max_keeps_nan_and_infinity():
    x = [1, np.nan, 2, -np.inf, -np.inf, -3]
    assert_array_equal(ops.segment_max(x, [0, 0, 0, 1, 1, 3], 4), [np.nan, -np.inf, 0, -3])


def test_segments_of_ragged_batch_span_its_sequences():
    sequences, ids = generate_sequences([2, 3], 4), [np.array([0, 1]), np.array([1, 1, 2])]
    expected, _ = ref.reduce_segments(np.concatenate(sequences), np.concatenate(ids), 3, "mean")
    assert_allclose(ops.segment_mean(sequences, ids, 3), expected, 1e-6, 1e-6)


def test_gradients_nest_to_third_order():
    x, indices = np.array([1.0, 2, 3]), np.array([2, 0, -1])
    function = lambda x: ops.sum(ops.segment_max(x[indices] ** 4, [0, 1, 2], 4))  # noqa: E731
    for _ in range(2):
        function = partial(lambda inner, x: ops.sum(nn.value_and_grad(inner)(x)[1]), function)
    assert_allclose(nn.value_and_grad(function)(x)[1], 24 * x * [1, 0, 2])


def test_indexed_parameter_trains_like_embedding():
    class Table(nn.Layer):
        def build(self, input_shape):
            self.weight = nn.Parameter((5, 3), 1.0)

        def forward(self, x):
            return self.weight[x]

    model = nn.Sequential(Table())
    fit_quietly(model, np.array([-1, 1]), np.zeros((2, 3)), loss="mse", optimizer=nn.SGD(3.0), epochs=1)
    assert_allclose(model.predict(np.arange(5))[:, 0], [1, 0, 1, 1, 0], atol=1e-6)


@given(array_shapes(min_dims=0, max_side=6), widths)
def test_one_hot_selects_rows_of_identity(shape, count):
    labels = generate_indices(count, *shape) % count
    assert_array_equal(ops.one_hot(labels, count), np.eye(count, dtype=np.float32)[labels], strict=True)


@pytest.mark.parametrize("arguments", [(1,), (100,), (-3, 40), (50, -9, -7), (np.int64(2), 9), (0, 1, 0.3)])
def test_arange_matches_numpy(arguments):
    nn._native.set_threading(3, True)
    assert_array_equal(ops.arange(*arguments), np.float32(np.arange(*arguments)), strict=True)


def test_arange_follows_a_symbolic_start():
    model = create_model(lambda x: x[:, :1] * 0 + ops.arange(x.shape[0], x.shape[0] + 2))
    for count in (3, 5, 3):
        assert_array_equal(model.predict(np.ones((count, 2)))[0], [count, count + 1])


def test_indices_above_float32_precision_are_exact_or_rejected():
    x = np.zeros(2**24 + 2, np.uint8)
    x[-1] = 7
    assert_array_equal(ops.take(x, [2**24 + 1, 2**24, -1]), [7, 0, 7])
    with pytest.raises(ValueError, match=r"below 2\*\*24"):
        operation(lambda: ops.take(x, ops.add([2**24], 1)))()


def test_repeated_eager_call_reads_new_arrays_of_any_layout_without_tracing():
    x = generate_normal(4, 4)
    ops.take(x, np.array([0, 1]), axis=1)
    with mock.patch.object(Trace, "__enter__", side_effect=AssertionError):
        for array, indices in [(x.T, np.int8([3, -1])), (x.astype(">f8"), np.array([2.0, 0]))]:
            assert_array_equal(ops.take(array, indices, axis=1), array[:, indices.astype(int)])
        with pytest.raises(IndexError, match=r"ops\.take: index 4"):
            ops.take(x, np.array([0, 4]), axis=1)
    assert_array_equal(ops.take(x.astype(object), np.array([0, 1]), axis=1), x[:, :2])
    assert_array_equal(ops.take(x, np.array([0, 1]), axis=0), x[:2])
    with pytest.raises(TypeError, match="x must hold real numbers"):
        ops.take(x * 1j, np.array([0, 1]), axis=1)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda: ops.take(X, [0, 3], 1), IndexError, r"ops.take: index 3 .* axis 1 of size 3: .* \[-3, 3\)"),
        (lambda: ops.take(X, [-7]), IndexError, "index -7 .* size 6"),
        (lambda: ops.take(X, [0.5]), IndexError, "index 0.5 .* expected an integer"),
        (lambda: ops.take(X, [np.nan]), IndexError, "index nan"),
        (lambda: ops.take(X, [2**32]), IndexError, "index 4294967296"),
        (lambda: index_value(X, np.s_[[0], [3]]), IndexError, r"x\[...\]: index 3 .* axis 1 of size 3"),
        (lambda: index_value(X, np.s_[None, None, 0, [3]]), IndexError, "axis 1 of size 3"),
        (lambda: index_value(X, np.s_[[0, 1], [0, 1, 2]]), ValueError, "cannot broadcast"),
        (lambda: index_value(X, [True] * 3), IndexError, r"mask of shape \(3,\)"),
        (lambda: index_value(X, np.s_[[0], [0], [0]]), IndexError, "too many indices"),
        (lambda: index_value(X, 0.5), TypeError, "got a float"),
        (lambda: index_value([np.ones(5), np.ones(2)], np.s_[:, [2]]), IndexError, "index 2 .* size 2"),
        (lambda: ops.take_along_axis(X, [[0], [-4]]), IndexError, "ops.take_along_axis: index -4"),
        (lambda: ops.take_along_axis(X, [0, 1]), ValueError, "as many axes"),
        (lambda: ops.scatter_add(X, [2], 1), IndexError, "ops.scatter_add: index 2 .* size 2"),
        (lambda: ops.scatter_add(X, [1], X), ValueError, r"updates must broadcast to the shape \(1, 3\)"),
        (lambda: ops.scatter_add_along_axis(X[:1], X, 1), ValueError, "indices must broadcast"),
        (lambda: ops.segment_sum(X, [0, -1], 2), IndexError, "segment ID -1 .* segment_count=2"),
        (lambda: ops.segment_max(X, [0], 2), ValueError, "leading axes of x"),
        (lambda: ops.one_hot([4], 4), IndexError, "ops.one_hot: label 4 .* class_count=4"),
        (lambda: ops.one_hot([0], 0), ValueError, "class_count must be at least 1, got 0"),
        (lambda: ops.arange(3, 3), ValueError, "at least one value"),
        (lambda: ops.arange(0, 1, 1e-12), ValueError, "number of values"),
    ],
)
def test_invalid_arguments_are_named(function, error, message):
    with pytest.raises(error, match=message):
        function()


@pytest.mark.parametrize(
    "get_mask", [lambda x, _: x > 0, lambda x, _: (~(x > 0) & (x != 2))[:, 0], lambda _, mask: mask]
)
def test_traced_mask_is_not_read_as_indices(get_mask):
    with pytest.raises(TypeError, match="traced mask"):
        create_model(lambda pair: pair[0][get_mask(*pair)]).predict((X, np.array([True, False])))


@pytest.mark.parametrize(
    "function", [lambda x: x + ops.arange(x.shape[1])[:, None], lambda x: x + x[:, [-1]]]
)
def test_step_rejects_indices_of_time_steps(function):
    model = nn.Sequential(LambdaLayer(function), nn.RNN(2, return_sequences=True))
    with pytest.raises(ValueError, match="number of steps"):
        model.step(generate_normal_arrays((2, 3, 4))[0])


def test_boolean_argument_of_compiled_function_is_not_read_as_indices():
    with pytest.raises(TypeError, match="traced mask"):
        nn.jit(lambda x, mask: x[mask])(X, np.array([True, False]))


def test_compiled_function_rejects_a_mask_after_a_call_with_indices():
    select_rows = nn.jit(lambda x, rows: x[rows])
    select_rows(X, np.array([1, 0]))
    with pytest.raises(TypeError, match=r"uses rows as indices.*boolean mask of shape \(2,\)"):
        select_rows(X, np.array([True, False]))


def test_scatter_add_rejects_a_mask_after_a_call_with_indices():
    ops.scatter_add(X, np.array([1, 0]), 1.0)
    with pytest.raises(TypeError, match="indices must hold integers, got a boolean mask"):
        ops.scatter_add(X, np.array([True, False]), 1.0)
