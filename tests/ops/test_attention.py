"""`ops.attention`: values and gradients, masks, ragged batches, dropout and argument validation."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastnn as nn
import reference
from checking import (
    assert_close,
    check_op,
    expect_kernels,
    force_precision,
    generate_normal_arrays,
    record_calls,
    run_on_each_thread_count,
    widths,
)
from fastnn import _native, ops
from fastnn.graph.dtypes import Precision
from fastnn.passes import precision as precision_pass
from tiny import LambdaLayer, fit_quietly, generate_normal, generate_sequences

# Around the vectors, strips and blocks of the kernels.
lengths = st.sampled_from([2, 3, 7, 8, 9, 15, 16, 17, 28, 33, 63, 64, 65, 127, 129, 197])
requires_bfloat16 = pytest.mark.skipif(not _native.has_bfloat16, reason="this CPU lacks AVX512-BF16")


@pytest.fixture(params=[Precision.FLOAT32, pytest.param(Precision.BFLOAT16, marks=requires_bfloat16)])
def tolerance(request, monkeypatch):
    """Runs a test in each precision, and returns its tolerance."""
    monkeypatch.setattr(precision_pass, "is_bfloat16_profitable", lambda *_: True)
    with force_precision(request.param):
        yield 1e-5 if request.param is Precision.FLOAT32 else 3e-2


def generate_operands(query_length, key_length, *, batch_size=2, heads=(4, 2), sizes=(12, 5)):
    return generate_normal_arrays(
        (batch_size, query_length, heads[0], sizes[0]),
        (batch_size, key_length, heads[1], sizes[0]),
        (batch_size, key_length, heads[1], sizes[1]),
    )


def generate_mask(*shape):
    return np.random.default_rng(2).random(shape) < 0.7


def check_attention(operands, tolerance=1e-5, **options):
    function, expected = partial(ops.attention, **options), partial(reference.attention, **options)
    check_op(function, expected, *operands, tolerance=tolerance)


def compute_results(operands, upstream, *, training=False, seed=0, **options):
    """Return the output, and the gradients of the query, the key and the value."""

    def project_output(values):
        y = ops.attention(*values, **options)
        return ops.sum(y * upstream), y

    (_, y), gradients = nn.value_and_grad(project_output, training=training, seed=seed)(tuple(operands))
    return y, *gradients


@given(lengths, lengths, st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]), widths, widths, st.booleans())
def test_matches_reference(query_length, key_length, heads, size, value_size, causal):
    operands = generate_operands(query_length, key_length, heads=heads, sizes=(size, value_size))
    check_attention(operands, 3e-5, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("pair", [(531, 531), (70, 1101), (601, 70), (1, 300), (19, 19)])
def test_long_and_unequal_lengths(pair, causal, tolerance):
    check_attention(
        generate_operands(*pair, batch_size=1, heads=(2, 1), sizes=(7, 9)), tolerance, causal=causal
    )


def test_single_key_returns_its_value():
    query, key, value = generate_operands(5, 1, heads=(2, 2))
    assert_array_equal(ops.attention(query, key, value), np.repeat(value, 5, 1))


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.3])
def test_scale(scale):
    check_attention(generate_operands(20, 20), scale=scale, causal=True)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_large_scores_do_not_overflow(offset):
    query, key, value = generate_operands(9, 300)
    query[..., 0], key[..., 0] = 1, offset
    assert_close(ops.attention(query, key, value), reference.attention(query, key, value)[0], 1e-3)


@pytest.mark.parametrize("index", range(3))
def test_gradient_of_one_operand(index):
    operands, upstream = generate_operands(20, 33), generate_normal(2, 20, 4, 5, seed=1)
    differentiate = nn.value_and_grad(
        lambda x: ops.sum(ops.attention(*operands[:index], x, *operands[index + 1 :]) * upstream)
    )
    assert_array_equal(differentiate(operands[index])[1], compute_results(operands, upstream)[1 + index])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 70, 271), (2, 1, 1, 271), (1, 4, 70, 1), (2, 4, 1, 1), (4, 1, 271), (70, 271), (271,), ()],
)
def test_mask_broadcasts(shape, causal):
    check_attention(generate_operands(70, 271), mask=generate_mask(*shape), causal=causal)


@pytest.mark.parametrize("shape", [(2, 9), (2, 6, 9)])
def test_mask_may_omit_axes_after_batch(shape):
    operands, mask = generate_operands(6, 9), generate_mask(*shape)
    expected = ops.attention(*operands, mask=mask.reshape(2, 1, -1, 9))
    assert_array_equal(ops.attention(*operands, mask=mask * 7), expected)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4)])
def test_ambiguous_mask_is_rejected(shape):
    with pytest.raises(ValueError, match=r"mask has the ambiguous shape \(4, 4"):
        ops.attention(*generate_operands(4, 4, batch_size=4), mask=np.ones(shape))


def test_model_masks_are_not_ambiguous_when_batch_size_equals_length():
    x, triangle = generate_normal(4, 4, 2, 3), np.tri(4)
    constant = nn.Sequential(LambdaLayer(lambda x: ops.attention(x, x, x, mask=triangle)))
    assert_array_equal(constant.predict(x), ops.attention(x, x, x, causal=True))
    padding = nn.Sequential(LambdaLayer(lambda x: ops.attention(x, x, x, mask=x[:, :, 0, 0] > 0)))
    assert_array_equal(padding.predict(x), ops.attention(x, x, x, mask=x[:, None, None, :, 0, 0] > 0))


@pytest.mark.parametrize("invalid", [-np.inf, -1e9, np.nan])
def test_additive_mask_is_rejected(invalid):
    with pytest.raises(ValueError, match=r"mask contains .* pass mask == 0"):
        ops.attention(*generate_operands(9, 9), mask=np.where(np.tri(9), 0, invalid))


def test_query_without_keys_gives_zeros(tolerance):
    operands, mask = generate_operands(20, 270), np.ones((20, 270))
    mask[3], mask[4, :260] = 0, 0
    check_attention(operands, tolerance, mask=mask)
    y, query_gradient, *_ = compute_results(operands, 1.0, mask=mask)
    assert not y[:, 3].any()
    assert not query_gradient[:, 3].any()


@pytest.mark.usefixtures("tolerance")
@pytest.mark.parametrize("filler", [np.nan, np.inf, -3.4e38, 1e38])
def test_masked_positions_affect_no_output_or_gradient(filler):
    operands, upstream = generate_operands(70, 271), generate_normal(2, 70, 4, 5, seed=1)
    is_query, is_key = generate_mask(2, 70), generate_mask(2, 271)
    mask = is_query[:, :, None] & is_key[:, None]
    expected = compute_results(operands, upstream, mask=mask)
    operands[0][~is_query] = operands[1][~is_key] = operands[2][~is_key] = filler
    np.testing.assert_equal(compute_results(operands, upstream, mask=mask), expected)


@pytest.mark.usefixtures("tolerance")
@pytest.mark.parametrize("length", [1, 21, 261])
def test_causal_prefix_is_independent_of_later_positions(length):
    operands = generate_operands(300, 300)
    expected = ops.attention(*(x[:, :length] for x in operands), causal=True)
    for x in operands:
        x[:, length:] = np.nan
    assert_array_equal(ops.attention(*operands, causal=True)[:, :length], expected)


@pytest.mark.usefixtures("tolerance")
@pytest.mark.parametrize("index", [1, 2])
def test_nan_reaches_exactly_the_queries_that_attend_to_it(index):
    operands = generate_operands(150, 150)
    operands[index][:, 21] = np.nan
    is_nan = np.isnan(ops.attention(*operands, causal=True))
    assert is_nan[:, 21:].all()
    assert not is_nan[:, :21].any()


@pytest.mark.usefixtures("tolerance")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("query_lengths", "key_lengths"),
    [
        ([5, 270, 1], [5, 270, 1]),
        ([70, 2, 17], [3, 133, 17]),
        ([9, 9, 9], [4, 30, 9]),
        ([4, 30, 9], [9, 9, 9]),
    ],
)
def test_ragged_sequence_has_the_bits_of_its_own_batch(query_lengths, key_lengths, causal):
    query, upstream = (generate_sequences(query_lengths, 4, 6, seed=seed) for seed in (0, 10))
    key, value = (generate_sequences(key_lengths, 2, 6, seed=seed) for seed in (20, 30))
    mask = [generate_mask(length) for length in key_lengths]

    def compute_rows():
        results = compute_results((query, key, value), upstream, causal=causal, mask=mask)
        return [result[row] for row in range(3) for result in results]

    expected = [
        result[0]
        for row in range(3)
        for result in compute_results(
            [x[row][None] for x in (query, key, value)], upstream[row][None], causal=causal, mask=mask[row]
        )
    ]
    np.testing.assert_equal(run_on_each_thread_count(compute_rows), expected)


def recover_dropout_factors(shape, rate, seed=0):
    """Return the factor of each weight, in `shape`: equal weights on identity values output the factors."""
    batch_size, head_count, query_length, key_length = shape
    query, key = (np.zeros((batch_size, length, head_count, 1)) for length in (query_length, key_length))
    value = key + np.eye(key_length)[:, None]
    y, *_ = compute_results((query, key, value), 1.0, training=True, seed=seed, dropout=rate)
    return y.swapaxes(1, 2) * key_length


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_matches_reference_with_the_same_factors(causal, tolerance):
    operands, upstream = generate_operands(70, 271), generate_normal(2, 70, 4, 5, seed=1)
    y, backward = reference.attention(
        *operands, causal=causal, dropout_factors=recover_dropout_factors((2, 4, 70, 271), 0.3)
    )
    results = run_on_each_thread_count(
        lambda: compute_results(operands, upstream, training=True, causal=causal, dropout=0.3)
    )
    for actual, expected in zip(results, (y, *backward(upstream)), strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_samples_are_independent(rate):
    factors = np.array([recover_dropout_factors((2, 2, 270, 270), rate, seed) for seed in range(2)])
    np.testing.assert_allclose(np.unique(factors), [0, 1 / (1 - rate)], rtol=1e-6)
    assert np.mean(factors == 0) == pytest.approx(rate, abs=0.005)
    pairs = [(np.roll(factors, 1, axis), factors) for axis in range(5)]
    pairs += [(np.roll(factors, lag, axis), factors) for lag in (16, 64, 256) for axis in (3, 4)]
    for first, second in (*pairs, (factors.mT, factors)):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


def test_dropout_applies_only_in_training_and_changes_with_each_step():
    x = generate_normal(1, 30, 2, 4)
    model = nn.Sequential(LambdaLayer(lambda x: ops.attention(x, x, x, dropout=0.5)), nn.Dense(4), seed=0)
    assert_array_equal(model.predict(x), model[1](ops.attention(x, x, x)))
    history = fit_quietly(model, x, x, loss="mse", optimizer=nn.SGD(1e-30), epochs=3)
    assert len(set(history["loss"])) == 3


def test_new_length_compiles_no_program():
    def attend_over_time(x):
        heads = x[:, :, None]
        return ops.attention(heads, heads, heads, causal=True, mask=x[:, :, 0] > 0)

    model = nn.Sequential(LambdaLayer(attend_over_time))
    model.predict(generate_normal(2, 5, 4))
    with record_calls() as calls:
        for length in (2, 4, 300):
            model.predict(generate_normal(2, length, 4))
    assert not calls


def test_step_rejects_attention_to_later_time_steps():
    def attend_over_time(x):
        heads = x[:, :, None]
        return ops.attention(heads, heads, heads)[:, :, 0]

    model = nn.Sequential(nn.GRU(4, return_sequences=True), LambdaLayer(attend_over_time), seed=0)
    with pytest.raises(ValueError, match="attention to the steps of x is not causal"):
        model.step(generate_normal(2, 3, 4))


@requires_bfloat16
@pytest.mark.parametrize(("size", "suffix"), [(32, " (bfloat16)"), (16, "")])
def test_bfloat16_is_selected_by_head_size(size, suffix):
    with (
        force_precision(Precision.BFLOAT16),
        expect_kernels(f"attention{suffix}", f"attention_gradient{suffix}"),
    ):
        compute_results(generate_operands(9, 9, sizes=(size, size)), 1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"query": np.ones((2, 5, 48))},
            r"query must have the shape \(batch, length, heads, size\), got \(2, 5",
        ),
        ({"query": np.ones((3, 5, 4, 12))}, "query and key must have the same batch size and head size"),
        ({"query": np.ones((2, 5, 4, 11))}, "query and key must have the same batch size and head size"),
        ({"query": np.ones((2, 5, 3, 12))}, "head count of key must divide that of query, got 2 and 3"),
        (
            {"value": np.ones((2, 6, 2, 5))},
            "key and value must have the same batch size, length and head count",
        ),
        ({"value": generate_sequences([7, 3], 2, 5)}, "row 1 has 7 steps against 3"),
        ({"mask": np.ones((7, 5))}, r"mask must broadcast to .* = \(2, 4, 5, 7\), got the shape \(7, 5\)"),
        ({"mask": np.ones((1, 1, 1, 1, 7))}, "mask must broadcast"),
        ({"mask": generate_sequences([7, 3])}, r"must have the shape \(batch, key length\)"),
        ({"dropout": 1}, r"dropout must be in \[0, 1\), got 1"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"causal": "yes"}, "causal must be True or False, got 'yes'"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    operands = dict(zip(("query", "key", "value"), generate_operands(5, 7), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        ops.attention(**operands | arguments)
