"""Products of a SciPy sparse matrix and a dense tensor."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
from checking import assert_close, check_op, expect_kernels, rows, widths
from fastnn import ops
from fastnn.base import csr
from tiny import LambdaLayer, generate_normal


def generate_matrix(row_count, column_count, density=0.3, seed=0):
    return scipy.sparse.random_array((row_count, column_count), density=density, format="csr", rng=seed)


@given(rows, rows, widths | st.just(250), st.sampled_from([(), (2,)]), st.sampled_from([0, 0.1, 0.6]))
def test_products_match_the_dense_ones(row_count, depth, width, batch_shape, density):
    matrix = generate_matrix(row_count, depth, density)
    dense = matrix.toarray()
    check_op(
        lambda x: ops.matmul(matrix, x),
        lambda x: (dense @ x, lambda upstream: (dense.T @ upstream,)),
        generate_normal(*batch_shape, depth, width),
    )
    check_op(
        lambda x: ops.matmul(x, matrix),
        lambda x: (x @ dense, lambda upstream: (upstream @ dense.T,)),
        generate_normal(*batch_shape, width, row_count),
    )


@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_operator_takes_every_format_and_sees_changes(name, kind):
    matrix, x = getattr(scipy.sparse, f"{name}_{kind}")(generate_matrix(5, 4)), generate_normal(4)
    differentiate = nn.value_and_grad(lambda x: ops.sum((matrix @ x) ** 2))
    for _ in range(2):
        dense = matrix.toarray()
        assert_close(differentiate(x)[1], 2 * dense.T @ dense @ x)
        matrix *= 2


def test_duplicate_entries_are_summed():
    matrix = scipy.sparse.coo_array(([1, 2], ([0, 0], [1, 1])), (2, 2))
    assert ops.matmul(matrix, [5, 7]).tolist() == [21, 0]


def test_unchanged_matrix_is_converted_once_and_released():
    matrix, x = generate_matrix(5, 4), generate_normal(4, 2)
    ops.matmul(matrix, x)
    with mock.patch.object(csr, "_copy_rows", side_effect=AssertionError):
        ops.matmul(matrix, x)
    key = id(matrix)
    del matrix
    assert key not in csr._conversions


def test_compiled_model_follows_changes_to_its_matrix():
    class GraphConvolution(nn.Layer):
        def __init__(self, adjacency):
            self.adjacency, self.bias = adjacency, nn.Parameter((400, 3), 1.0)

        def forward(self, x):
            return self.adjacency @ x + self.adjacency @ self.bias

    layer, x = GraphConvolution(generate_matrix(400, 400, 0.02)), generate_normal(2, 400, 3)
    model = nn.Sequential(layer)
    for change in range(4):
        for _ in range(3):
            assert_close(model.predict(x), layer.adjacency.toarray() @ (x + 1))
        if change == 1:
            layer.adjacency = generate_matrix(400, 400, 0.02, seed=1)
        else:
            layer.adjacency.data[7] += 5


def test_fed_matrix_is_multiplied_by_its_entries():
    model = nn.Sequential(LambdaLayer(lambda pair: pair[0] @ pair[1]))
    with expect_kernels("embedding_sums"):
        for seed in range(2):
            matrix, x = generate_matrix(90, 90, 0.03, seed), generate_normal(90, 5)
            assert_close(model.predict((matrix, x), batch_size=90), matrix @ x)


def test_second_derivative_uses_the_matrix_again():
    matrix, x = generate_matrix(5, 4), generate_normal(4)
    differentiate = nn.value_and_grad(lambda x: ops.sum((matrix @ x) ** 2))
    _, gradient = nn.value_and_grad(lambda x: ops.sum(differentiate(x)[1]))(x)
    assert_close(gradient, 2 * (matrix.T @ matrix).sum(0))


def test_mismatched_shapes_are_named():
    with pytest.raises(ValueError, match=r"ops.matmul: cannot multiply the shapes \(5, 4\) and \(5, 2\)"):
        ops.matmul(generate_matrix(5, 4), np.ones((5, 2)))


@pytest.mark.parametrize("shape", [(30, 40), (40, 30)])
def test_compiled_function_takes_new_matrices_without_compiling(shape):
    @nn.jit
    def compute_products(matrix, x):
        gradient = nn.grad(lambda x: ops.sum((matrix @ x) ** 2))(x)
        return ops.dense(matrix, x), gradient, x[:, 0] @ matrix.T, matrix * 2

    x = generate_normal(shape[1], 3)
    for seed in range(3):
        matrix = generate_matrix(*shape, 0.11 + seed / 100, seed)
        expected = matrix @ x, 2 * matrix.T @ (matrix @ x), matrix @ x[:, 0], 2 * matrix.toarray()
        for actual_result, expected_result in zip(compute_products(matrix, x), expected, strict=True):
            assert_close(actual_result, expected_result)
    assert compute_products.compile_count == 1


def test_argument_of_compiled_function_stays_sparse():
    matrix = scipy.sparse.eye_array(2**18)  # 256 GB if dense
    assert (nn.jit(ops.matmul)(matrix, np.ones(2**18)) == 1).all()


def test_transpose_of_an_argument_stays_sparse():
    matrix, x = scipy.sparse.eye_array(2**18, 2**17, k=1), np.arange(2.0**18)  # 128 GB if dense
    assert (nn.jit(lambda matrix, x: matrix.T @ x)(matrix, x) == matrix.T @ x).all()


@pytest.mark.parametrize(
    "function", [lambda a, x: a * x, lambda a, x: x * a, lambda a, x: a.T * x, lambda a, _: a**2]
)
def test_operators_that_scipy_defines_as_matrix_products_are_not_elementwise(function):
    array, x, compiled = generate_matrix(4, 4), generate_normal(4, 4), nn.jit(function)
    assert_close(compiled(array, x), function(array.toarray(), x))
    with pytest.raises(TypeError, match="matrix products in SciPy"):
        compiled(scipy.sparse.csr_matrix(array), x)


def test_spmatrix_argument_may_be_scaled():
    matrix = scipy.sparse.csr_matrix(generate_matrix(4, 3))
    assert_close(nn.jit(lambda a, scale: a * scale)(matrix, 2.0), 2 * matrix.toarray())
