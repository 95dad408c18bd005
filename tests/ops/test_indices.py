"""Tokens, labels and indices are int32 in the kernels, while user code computes in float32."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import _native, ops
from fastnn.graph.compile import compile_trace
from fastnn.graph.dtypes import DType
from fastnn.graph.graph import Graph
from fastnn.graph.trace import Trace
from fastnn.graph.verify import InvalidGraphError
from fastnn.ops.calling import convert_to_value, operation
from fastnn.ops.embedding import EMBEDDING

# float32 rounds LARGE_INDEX to LARGE_INDEX - 1.
LARGE_INDEX = 2**24 + 1
LARGE_COUNT = LARGE_INDEX + 1
TABLE = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture(scope="module")
def large_table():
    """A table with one column, in which each row's value is its index modulo 251."""
    return np.resize(np.arange(251, dtype=np.float32), (LARGE_COUNT, 1))


def run_traced(function, array):
    """Return the result of `function` for the traced value of `array`."""
    return operation(lambda: function(convert_to_value(array)))()


def create_large_model(table):
    model = nn.Sequential(nn.Embedding(LARGE_COUNT, 1, initializer=lambda *_: table), seed=0)
    model.predict(np.zeros((1, 1), int))
    return model


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64", ">i8", "float64"])
def test_token_above_2_to_the_24_is_exact(large_table, dtype):
    tokens = np.array([[LARGE_INDEX, *range(20)], [*range(19), LARGE_INDEX - 1, LARGE_INDEX]])
    assert_array_equal(ops.embedding(tokens.astype(dtype), large_table), large_table[tokens])


def test_sliced_token_above_2_to_the_24_is_exact(large_table):
    rows = np.array([[0.5, LARGE_INDEX], [-7.25, 3]])
    result = run_traced(lambda x: ops.embedding(x[:, 1:][:, 0], large_table) + x[:, :1], rows)
    assert_array_equal(result, large_table[[LARGE_INDEX, 3]] + rows[:, :1])


def test_training_updates_only_the_row_of_a_large_token(large_table):
    model, tokens = create_large_model(large_table), np.array([[LARGE_INDEX]])
    model.fit(tokens, [[[-1.0]]], loss="mse", optimizer=nn.SGD(0.5), epochs=1, verbose=False)
    (weight,) = model.parameters().values()
    assert np.flatnonzero(weight.numpy() != large_table).tolist() == [LARGE_INDEX]
    for _ in range(3):  # later calls take the native session
        assert model.predict(tokens).item() == -1
    with pytest.raises(ValueError, match=f"from 0 to {LARGE_INDEX}, but row 0 has {LARGE_COUNT}"):
        model.predict(tokens + 1)


def test_onnx_export_keeps_large_tokens_exact(large_table, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    nn.export_onnx(create_large_model(large_table), tmp_path / "model.onnx")
    session, tokens = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.array([[LARGE_INDEX]])
    assert_array_equal(session.run(None, {"input": tokens})[0], large_table[tokens])


def test_sparse_column_above_2_to_the_24_is_exact(large_table):
    matrix = scipy.sparse.csr_array(([2.0, 1.0], ([0, 1], [LARGE_INDEX, 7])), (2, LARGE_COUNT))

    class Projection(nn.Model):
        def forward(self, x):
            return ops.dense(x, large_table)

    assert_array_equal(Projection().predict(matrix), matrix @ large_table)


@pytest.mark.parametrize("token", [LARGE_INDEX, np.inf])
def test_computed_token_that_float32_may_have_rounded_is_rejected(large_table, token):
    with pytest.raises(
        ValueError, match=r"a computed token or label is .*, expected an integer below 2\*\*24"
    ):
        run_traced(lambda x: ops.embedding(x * token, large_table), np.ones(1))


def test_argmax_above_2_to_the_24_routes_the_gradient_exactly():
    x = np.zeros(LARGE_COUNT, np.float32)
    x[LARGE_INDEX] = 1
    for find_maximum in (ops.max, lambda x: ops.sum(ops.global_max_pool(ops.reshape(x, (1, -1, 1))))):
        assert np.flatnonzero(nn.value_and_grad(find_maximum)(x)[1]).tolist() == [LARGE_INDEX]
    with pytest.raises(ValueError, match=rf"is {LARGE_INDEX}, expected at most 2\*\*24"):
        ops.argmax(x)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", ">i2", "float16", "float32", ">f4", "float64"])
def test_tokens_of_any_dtype_and_stride_are_read(dtype):
    tokens = (np.arange(246).reshape(6, 41) % 5).astype(dtype)[::-1, ::2]
    assert_array_equal(ops.embedding(tokens, TABLE), TABLE[tokens.astype(int)])


def test_float64_token_within_float32_rounding_of_an_integer_is_accepted():
    assert_array_equal(ops.embedding(np.array([3 - 1e-12, 3 + 1e-12]), TABLE), TABLE[[3, 3]])


@pytest.mark.parametrize("token", [-1, 5, 1.5, -0.5, np.nan, np.inf, 2**32 + 1, -(2**32), np.uint64(2**63)])
@pytest.mark.parametrize("count", [1, 37])
def test_invalid_token_is_named(token, count):
    with pytest.raises(ValueError, match=rf"the tokens in an array .* from 0 to 4, but row {count - 1} has"):
        ops.embedding(np.append(np.ones(count - 1, type(token)), token), TABLE)


def test_input_is_a_token_and_a_float_at_once():
    tokens = np.array([4, 1, 3])
    result = run_traced(lambda x: ops.embedding(x, TABLE) + x[:, None] / 2, tokens)
    assert_array_equal(result, TABLE[tokens] + tokens[:, None] / 2)


def test_argmax_is_float32_and_is_a_valid_token():
    scores = np.random.default_rng(0).normal(size=(19, 5))
    assert ops.argmax(scores).dtype == np.float32
    assert_array_equal(
        run_traced(lambda x: ops.embedding(ops.argmax(x), TABLE), scores), TABLE[scores.argmax(1)]
    )


def test_ignored_label_above_2_to_the_24_differs_from_its_neighbour():
    logits = np.random.default_rng(0).normal(size=(2, 3))
    loss = ops.cross_entropy(logits, np.array([2, LARGE_INDEX]), ignore_label=LARGE_INDEX)
    assert_allclose(loss, ops.cross_entropy(logits[:1], np.array([2])), rtol=1e-6)
    with pytest.raises(ValueError, match=f"row 1 has {LARGE_INDEX - 1}"):
        ops.cross_entropy(logits, np.array([2, LARGE_INDEX - 1]), ignore_label=LARGE_INDEX)


def test_int32_parameter_is_read_without_a_cast():
    class IndexParameter(nn.Parameter):
        dtype = DType.INT32

    assert_array_equal(ops.embedding(IndexParameter((2,), [4, 1]), TABLE), TABLE[[4, 1]])


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (ops.cross_entropy, ["cross_entropy"]),
        (lambda x, labels: ops.cross_entropy(x, labels, ignore_label=-1), ["drop_ignored", "cross_entropy"]),
        (lambda x, labels: ops.embedding(labels[1:], x), ["slice_indices", "embedding"]),
        (lambda x, _: ops.embedding(x[:, 0], x), ["slice_pad", "cast_to_int32", "embedding"]),
        (lambda x, _: ops.embedding(ops.argmax(x), x), ["max", "embedding"]),
        (lambda x, labels: ops.embedding(labels + 1, x), ["affine", "cast_to_int32", "embedding"]),
    ],
)
def test_only_computed_indices_need_a_cast_kernel(function, kernels):
    with Trace() as trace:
        result = function(trace.add_input("x", (4, 3)), trace.add_input("labels", (4,)))
    assert [call.kernel for call in compile_trace(trace, [result]).calls] == kernels


def test_verification_rejects_float_tokens():
    with Trace() as trace:
        inputs = {"tokens": trace.add_input("tokens", (4,)), "weight": trace.add_input("weight", (5, 2))}
        graph = Graph(trace, [EMBEDDING.apply((4, 2), inputs)])
    with pytest.raises(InvalidGraphError, match="'tokens' has dtype float32, expected int32"):
        graph.verify()


def test_strided_same_convolution_has_one_packed_copy_for_every_padding():
    model = nn.Sequential(nn.Conv1D(16, 3, stride=2, padding="same"), seed=0)
    model.predict(np.ones((1, 8, 16)))
    byte_counts = _native.get_weight_cache_bytes(), _native.get_weight_cache_computed_bytes()
    model.predict(np.ones((1, 9, 16)))  # an odd length has another padding
    assert _native.get_weight_cache_bytes() <= byte_counts[0]
    assert _native.get_weight_cache_computed_bytes() == byte_counts[1]
