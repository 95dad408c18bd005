"""bfloat16 GEMMs, against references that round their operands identically. Narrower ISAs emulate them."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from checking import check_op, expect_kernels, force_precision, generate_normal_arrays, rows, widths
from fastnn import _native, ops
from fastnn.graph.dtypes import Precision
from fastnn.passes import algorithms, precision
from reference.precision import round_to_bfloat16
from windows import create_convolution_pair, generate_geometries

pytestmark = pytest.mark.skipif(not _native.has_bfloat16, reason="this CPU lacks AVX512-BF16")


@pytest.fixture(autouse=True)
def forced_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "is_bfloat16_profitable", lambda *_: True)
    monkeypatch.setattr(algorithms, "TILES", {})
    monkeypatch.setattr(reference.linear, "round_operand", round_to_bfloat16)
    with force_precision(Precision.BFLOAT16):
        yield


@given(rows, widths, widths)
def test_dense(row_count, input_width, output_width):
    check_op(
        ops.dense,
        reference.dense,
        *generate_normal_arrays((row_count, input_width), (input_width, output_width), (output_width,)),
    )


@pytest.mark.parametrize("sizes", [(131, 70, 601), (3, 2101, 130), (1301, 21, 33), (601, 401, 340)])
def test_dense_across_cache_blocks_and_partitions(sizes):
    row_count, input_width, output_width = sizes
    with expect_kernels("dense (transposed, bfloat16)", "dense_weight_gradient (bfloat16)"):
        check_op(
            ops.dense,
            reference.dense,
            *generate_normal_arrays((row_count, input_width), (input_width, output_width), (output_width,)),
        )


def test_operands_round_to_nearest_even_and_preserve_non_finite_values():
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, np.inf, np.nan, 3.4e38], np.float32)
    x = np.append(x, np.array([0x7F800001], np.uint32).view(np.float32))[:, None]
    expected = [1, 1 + 2**-6, -1 - 2**-7, np.inf, np.nan, np.inf, np.nan]
    np.testing.assert_array_equal(ops.dense(x, np.ones((1, 1)))[:, 0], expected)


@given(
    generate_geometries(),
    widths.filter(lambda channels: channels > 1),
    st.sampled_from([2, 3, 16, 33, 70]),
    st.integers(1, 2),
)
def test_convolution(geometry, channels, filters, groups):
    leading_shape, size, options = geometry
    arrays = generate_normal_arrays(
        (*leading_shape, groups * channels), (*size, channels, groups * filters), (groups * filters,)
    )
    check_op(*create_convolution_pair(arrays[0].shape, size, groups=groups, **options), *arrays)


@pytest.mark.parametrize("shape", [(2, 41, 37, 5), (2, 40, 38, 6), (2, 1201, 7), (1, 2, 700, 4)])
def test_convolution_across_bands(shape):
    size = (3,) * (len(shape) - 2)
    with expect_kernels("convolution (transposed, bfloat16)", "convolution_weight_gradient (bfloat16)"):
        check_op(
            *create_convolution_pair(shape, size), *generate_normal_arrays(shape, (*size, shape[-1], 9), (9,))
        )


@pytest.mark.parametrize(("name", "gate_count"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
@settings(max_examples=20)
@given(rows, st.integers(1, 4), widths, widths)
def test_recurrent_cell(name, gate_count, batch_size, step_count, features, units):
    """A state near a rounding tie may round either way, so the mean error verifies the operand rounding."""
    width = gate_count * units
    x, weight_input, weight_hidden, *biases = generate_normal_arrays(
        (batch_size, step_count, features), (features, width), (units, width), (width,), (units,)
    )
    arrays = (
        x,
        weight_input * features**-0.5,
        weight_hidden * units**-0.5,
        *biases[: 2 if name == "gru" else 1],
    )
    function, reference_function = (
        partial(getattr(ops, name), return_sequences=True),
        getattr(reference, name),
    )
    check_op(function, reference_function, *arrays, tolerance=4e-3)
    with mock.patch.object(reference.linear, "round_operand", lambda values: values):
        exact = reference_function(*arrays)[0]
    rounded = reference_function(*arrays)[0]
    assert np.abs(function(*arrays) - rounded).mean() < 0.1 * np.abs(exact - rounded).mean() + 1e-7
