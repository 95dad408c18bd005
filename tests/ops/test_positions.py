"""Positions and their learned, sinusoidal and rotary encodings."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
import reference as ref
from checking import assert_close, check_op, record_calls, rows, widths
from fastnn import ops
from tiny import fit_quietly, generate_normal, generate_sequences


def test_positions_restart_in_each_row():
    assert_array_equal(ops.get_positions(np.zeros((2, 3, 4))), [[0, 1, 2]] * 2)
    positions = ops.get_positions(generate_sequences([2, 19, 1], 3))
    assert [row.tolist() for row in positions] == [[0, 1], list(range(19)), [0]]
    with pytest.raises(ValueError, match=r"ops.get_positions: x must have the shape .* got \(3,\)"):
        ops.get_positions(np.zeros(3))


@given(rows, widths)
def test_sinusoids_match_reference(length, width):
    check_op(nn.SinusoidalEmbedding(), ref.sinusoidal_positions, generate_normal(2, length, width))


@given(rows, widths)
def test_rotary_matches_reference(length, pair_count):
    check_op(nn.RotaryEmbedding(), ref.rotary_positions, generate_normal(2, length, 3, 2 * pair_count))


@pytest.mark.parametrize(
    ("layer", "reference"),
    [(nn.RotaryEmbedding(), ref.rotary_positions), (nn.SinusoidalEmbedding(), ref.sinusoidal_positions)],
    ids=["rotary", "sinusoidal"],
)
def test_error_does_not_grow_with_the_position(layer, reference):
    x = generate_normal(1, 200_000, 6)
    assert_close(layer(x), reference(x)[0], 1e-6)


def test_rotary_frequencies_override_the_base():
    x = generate_normal(2, 9, 2, 6)
    layer = nn.RotaryEmbedding(base=7, frequencies=500 ** (-np.arange(3) / 3))
    assert_close(layer(x), ref.rotary_positions(x, 500)[0])


def test_learned_positions_match_reference_in_value_and_gradient():
    layer, x, upstream = nn.PositionalEmbedding(9), generate_normal(3, 7, 5), generate_normal(3, 7, 5, seed=1)
    actual = layer(x)
    expected, backward = ref.learned_positions(x, np.array(layer.weight))
    assert_close(actual, expected)
    _, gradients = nn.value_and_grad(lambda _: ops.sum(layer(x) * upstream))(layer.parameters())
    assert_close(gradients["weight"], backward(upstream)[1])


@pytest.mark.parametrize("lengths", [[7, 7], [3, 7, 6]], ids=["dense", "ragged"])
def test_sequence_past_max_length_is_rejected_before_training(lengths):
    model = nn.Sequential(nn.PositionalEmbedding(6), nn.GlobalAvgPool(), seed=0)
    for valid_lengths in ([6, 6], [2, 6]):
        model.predict(generate_sequences(valid_lengths, 2))
    weight, x = np.array(model[0].weight), generate_sequences(lengths, 2)
    with pytest.raises(ValueError, match=r"at most max_length=6 steps, got .*7"):
        model.predict(x)
    with pytest.raises(ValueError, match="max_length=6"):
        fit_quietly(model, x, np.arange(len(x)) % 2, batch_size=1, shuffle=False)
    assert_allclose(model[0].weight, weight, atol=0)


def test_layers_share_one_table():
    model = nn.Sequential(nn.RotaryEmbedding(), nn.RotaryEmbedding(), nn.RotaryEmbedding(base=5))
    with record_calls() as calls:
        model.predict(generate_normal(2, 5, 4))
    assert [op.name for op, _ in calls].count("sinusoids") == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.PositionalEmbedding(0), "max_length must be at least 1, got 0"),
        (lambda: nn.PositionalEmbedding(4)(np.ones((2, 3))), r"\(rows, steps, features\), got \(2, 3\)"),
        (lambda: nn.SinusoidalEmbedding(base=0), "base must be in"),
        (lambda: nn.RotaryEmbedding(frequencies=[]), "frequencies must be a non-empty sequence"),
        (lambda: nn.RotaryEmbedding(frequencies=[np.nan]), "frequencies must be finite"),
        (lambda: nn.RotaryEmbedding()(np.ones((1, 2, 2, 3))), r"even head size, got \(1, 2, 2, 3\)"),
        (lambda: nn.RotaryEmbedding(frequencies=[1])(np.ones((1, 2, 2, 4))), "must have 2 entries .* got 1"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
