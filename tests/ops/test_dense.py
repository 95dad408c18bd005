import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference
from checking import (
    assert_close,
    check_op,
    compose_references,
    compute_product_norms,
    expect_kernels,
    generate_normal_arrays,
    record_calls,
    reduce_to_shape,
    rows,
    run_on_each_thread_count,
    widths,
)
from fastnn import ops
from fastnn.ops.calling import convert_to_value
from fastnn.ops.layout import SWAP_AXES


@given(rows, widths, widths, st.booleans())
def test_dense(row_count, input_width, output_width, has_bias):
    arrays = generate_normal_arrays((row_count, input_width), (input_width, output_width), (output_width,))
    check_op(ops.dense, reference.dense, *arrays[: 2 + has_bias], get_term_norms=compute_product_norms)


@pytest.mark.parametrize(
    ("leading_shape", "input_width", "output_width"),
    [
        ((3, 5), 7, 9),
        ((1,), 600, 528),
        ((4,), 300, 530),
        ((300,), 520, 270),
        ((700,), 400, 400),
        ((30,), 2100, 150),
        ((1100,), 250, 600),
        ((5000,), 70, 40),
        ((1100,), 300, 1),
    ],
)
def test_dense_across_cache_blocks(leading_shape, input_width, output_width):
    check_op(
        ops.dense,
        reference.dense,
        *generate_normal_arrays((*leading_shape, input_width), (input_width, output_width), (output_width,)),
    )


@pytest.mark.parametrize("input_width", [260, 1100])
def test_prefetched_weights_give_the_bits_of_a_blocked_gemm(input_width):
    (x,) = generate_normal_arrays((800, input_width))
    model = nn.Sequential(nn.Dense(300), nn.GELU(), nn.Dense(203), seed=0)
    expected = model.predict(x, batch_size=800)
    for row_count in (4, 29, 96):
        np.testing.assert_array_equal(model.predict(x[:row_count]), expected[:row_count])


@pytest.mark.parametrize("row_count", [1, 2, 3])
@pytest.mark.parametrize(("input_width", "output_width"), [(64, 32), (65, 117), (130, 450), (1100, 300)])
def test_few_rows_give_the_bits_of_a_large_batch(row_count, input_width, output_width):
    (x,) = generate_normal_arrays((20, input_width))
    model = nn.Sequential(nn.Dense(output_width), nn.ReLU(), nn.Residual(nn.Dense(output_width)), seed=0)
    model.predict(x)
    for parameter in model.parameters().values():
        parameter.assign(*generate_normal_arrays(parameter.shape))
    expected = model.predict(x)
    (actual,) = run_on_each_thread_count(lambda: [model.predict(x[:row_count])])
    np.testing.assert_array_equal(actual, expected[:row_count])


@given(rows, widths, widths)
def test_relu_and_its_gradient_fused_into_gemm(row_count, input_width, hidden_width):
    check_op(
        lambda x, first, bias, second: ops.dense(ops.relu(ops.dense(x, first, bias)), second),
        compose_references((reference.dense, 2), (reference.relu, 0), (reference.dense, 1)),
        *generate_normal_arrays(
            (row_count, input_width), (input_width, hidden_width), (hidden_width,), (hidden_width, 5)
        ),
    )


@given(rows, widths)
def test_skip_connection_fused_into_gemm(row_count, width):
    def compute_residual_block(x, weight):
        y, backward = reference.dense(x, weight)
        return y + x, lambda upstream: (backward(upstream)[0] + upstream, backward(upstream)[1])

    check_op(
        lambda x, weight: ops.relu(ops.dense(x, weight) + x),
        compose_references((compute_residual_block, 1), (reference.relu, 0)),
        *generate_normal_arrays((row_count, width), (width, width)),
    )


@given(rows, widths, st.sampled_from([1, 17, 64, 130, 300]))
def test_prepacked_weights_give_bit_identical_results(row_count, input_width, output_width):
    x, weight = generate_normal_arrays((row_count, input_width), (input_width, output_width))
    packed = ops.dense(x, nn.Parameter(weight.shape, weight))
    assert_close(packed, reference.dense(x, weight)[0])
    np.testing.assert_array_equal(packed, ops.dense(x, weight))


@pytest.mark.parametrize(
    ("row_count", "input_width", "output_width"),
    [(16, 33, 770), (70, 200, 1000), (300, 801, 800), (40, 1000, 1024)],
)
def test_zero_skipping_after_relu_is_bit_identical(row_count, input_width, output_width):
    x, weight, bias, upstream = generate_normal_arrays(
        (row_count, input_width), (input_width, output_width), (output_width,), (row_count, output_width)
    )
    x -= 0.3

    def compute_value_and_gradients(activation, x):
        def compute_loss(values):
            return ops.sum(ops.dense(activation(x), *values) * upstream)

        value, gradients = nn.value_and_grad(compute_loss)((weight, bias))
        return value, *gradients

    with expect_kernels("dense (sparse)", "dense_weight_gradient (sparse)"):
        sparse = run_on_each_thread_count(lambda: compute_value_and_gradients(ops.relu, x))
    for first, second in zip(sparse, compute_value_and_gradients(lambda x: x, np.maximum(x, 0)), strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("column_count", [512, 521, 580])
@pytest.mark.parametrize("shape", [(300, 101), (1, 7), (1, 600)])
def test_zero_skipping_with_packed_weights_is_bit_identical(column_count, shape):
    (x,), layer = generate_normal_arrays(shape), nn.Dense(column_count)
    with expect_kernels("dense (sparse)", "pack_matrix"):
        sparse = nn.Sequential(nn.ReLU(), layer).predict(x)
    np.testing.assert_array_equal(sparse, layer(np.maximum(x, 0)))


def test_sparse_gemm_with_every_epilogue():
    arrays = generate_normal_arrays((40, 8), (8, 800), (800, 790), (790,))
    with expect_kernels("dense (sparse) + relu", "dense (transposed, sparse) + relu_gradient"):
        check_op(
            lambda x, first, second, bias: ops.relu(ops.dense(ops.relu(ops.dense(x, first)), second, bias)),
            compose_references(
                (reference.dense, 1), (reference.relu, 0), (reference.dense, 2), (reference.relu, 0)
            ),
            *arrays,
        )


@given(
    rows, widths, widths, st.sampled_from([((), ()), ((3,), (3,)), ((2, 1), (5,)), ((4,), ()), ((), (2,))])
)
def test_matmul(row_count, depth, column_count, batch_shapes):
    def compute_reference(left, right):
        def backward(upstream):
            gradients = (
                upstream.astype(float) @ right.swapaxes(-1, -2),
                left.swapaxes(-1, -2) @ upstream.astype(float),
            )
            return reduce_to_shape(gradients[0], left.shape), reduce_to_shape(gradients[1], right.shape)

        return left.astype(float) @ right, backward

    check_op(
        ops.matmul,
        compute_reference,
        *generate_normal_arrays(
            (*batch_shapes[0], row_count, depth), (*batch_shapes[1], depth, column_count)
        ),
    )


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((3, 5), (5,)), ((5,), (2, 5, 3)), ((2, 300, 700), (2, 700, 290))]
)
def test_matmul_of_vectors_and_large_batches(shapes):
    left, right = generate_normal_arrays(*shapes)
    assert_close(ops.matmul(left, right), left.astype(float) @ right)


@pytest.mark.parametrize("multiply", [lambda x, table: x @ table.T, lambda x, table: ops.dense(x, table.T)])
def test_transposed_weight_is_not_copied(multiply):
    def compute_reference(x, table):
        y, backward = reference.dense(x, table.T, np.zeros(len(table)))
        return y, lambda upstream: (backward(upstream)[0], backward(upstream)[1].T)

    with record_calls() as calls:
        check_op(
            lambda *arrays: multiply(*map(convert_to_value, arrays)),
            compute_reference,
            *generate_normal_arrays((3, 5, 17), (33, 17)),
        )
    assert SWAP_AXES not in {op for op, _ in calls}
