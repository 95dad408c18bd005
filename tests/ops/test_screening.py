"""The argmax of a Dense layer from int8 bounds must be that of its float32 outputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
from checking import generate_normal_arrays, record_calls, run_on_each_thread_count, widths
from fastnn import ops
from fastnn.passes.screening import SCREENED_DENSE
from output_layers import Argmax, TokenModel, select_for_all_sizes


def check_maxima(x, weight, bias=None, *, is_transposed=False):
    """Compare the screened maximum and argmax with those of the full float32 outputs."""
    stored = weight.T if is_transposed else weight
    parameter = nn.Parameter(stored.shape, stored)

    def compute_logits(values):
        return ops.dense(values, parameter.T if is_transposed else parameter, bias)

    def compute_maxima(values):
        logits = compute_logits(values)
        return ops.stack([ops.max(logits, -1), ops.argmax(logits)], 0)

    logits = ops.calling.operation(compute_logits)(x)
    with select_for_all_sizes(), record_calls() as calls:
        maxima, indices = run_on_each_thread_count(lambda: ops.calling.operation(compute_maxima)(x))
    assert SCREENED_DENSE in dict(calls)
    np.testing.assert_array_equal(indices, logits.argmax(-1))
    np.testing.assert_array_equal(maxima, logits.max(-1))


@given(st.integers(1, 9), widths, widths | st.just(1500), st.booleans(), st.booleans())
def test_maxima_are_exact(row_count, depth, column_count, is_transposed, has_bias):
    x, weight, bias = generate_normal_arrays((row_count, depth), (depth, column_count), (column_count,))
    check_maxima(x, weight, bias if has_bias else None, is_transposed=is_transposed)


@pytest.mark.parametrize("spread", [0, 1e-7, 1e-4, 1e-2])
def test_columns_that_differ_by_less_than_the_quantization_step(spread):
    x, column, noise = generate_normal_arrays((8, 50), (50, 1), (50, 700))
    check_maxima(x, column + np.float32(spread) * noise)


def test_quantization_errors_of_opposite_signs_in_every_term():
    weight = np.zeros((101, 300), np.float32)
    weight[0] = 127
    weight[1:, 3], weight[1:, 250] = 0.51, 0.49  # rounded to 1 and to 0
    weight[1, 250] = 3.49
    check_maxima(np.ones((1, 101), np.float32), weight)


@pytest.mark.parametrize("x_scale", [0, 1e-38, 1e-20, 1e15, 1e30])
@pytest.mark.parametrize("weight_scale", [0, 1e-38, 1e-20, 1e16, 1e30])
def test_underflow_and_overflow(x_scale, weight_scale):
    x, weight = generate_normal_arrays((3, 20), (20, 200))
    check_maxima(x * np.float32(x_scale), weight * np.float32(weight_scale))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand_index", range(3))
def test_values_that_are_not_finite(value, operand_index):
    operands = generate_normal_arrays((8, 20), (20, 200), (200,))
    operands[operand_index].flat[150] = value
    check_maxima(*operands)


def test_large_layer_is_screened_for_few_rows_and_follows_its_weights():
    language_model = TokenModel(2**15, 128, is_tied=True)
    model, tokens = nn.Sequential(language_model, Argmax()), np.arange(9)[:, None]
    for table in generate_normal_arrays((2**15, 128), (2**15, 128)):
        language_model.predict(tokens)
        language_model.embedding.weight.assign(table * np.abs(table[:, :1]) ** 3)
        np.testing.assert_array_equal(
            model.predict(tokens[:8]), language_model.predict(tokens[:8]).argmax(-1)
        )
    for row_count, is_screened in ((8, True), (9, False)):
        with record_calls() as calls:
            nn.Sequential(language_model, Argmax()).predict(tokens[:row_count])
        assert (SCREENED_DENSE in dict(calls)) == is_screened
