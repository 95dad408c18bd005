"""Attention layers and transformer blocks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import ops
from tiny import LambdaLayer, fit_quietly, generate_normal, generate_sequences, save_and_reload


def create_encoder(*first_layers, **options):
    return nn.Sequential(
        *first_layers,
        nn.PositionalEmbedding(80),
        nn.SinusoidalEmbedding(),
        nn.TransformerBlock(4, 12, rotary=nn.RotaryEmbedding(), key_value_head_count=2, **options),
        seed=0,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_each_ragged_sequence_gives_its_own_result(causal):
    model, sequences = create_encoder(causal=causal), generate_sequences([5, 1, 70, 17], 8)
    for output, sequence in zip(model.predict(sequences), sequences, strict=True):
        assert_allclose(output, model.predict(sequence[None])[0], atol=1e-5)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_new_length_needs_no_new_trace(is_ragged):
    traces = []
    model = create_encoder(LambdaLayer(lambda x: traces.append(None) or x), causal=True)
    trace_counts = []
    for length in (9, 2, 33, 80):
        model.predict(generate_sequences([length, length - is_ragged], 8))
        trace_counts.append(len(traces))
    assert len(set(trace_counts)) == 1


def test_mask_hides_padding():
    block, x = nn.TransformerBlock(2, 8), generate_normal(3, 6, 4)
    assert_allclose(block(x, np.tile(np.arange(6) < 4, (3, 1)))[:, :4], block(x[:, :4]), atol=1e-5)


def test_context_may_have_another_length_and_width():
    layer, x, context = (
        nn.MultiHeadAttention(3, head_size=5),
        generate_normal(2, 4, 7),
        generate_normal(2, 6, 2),
    )
    actual = layer(x, context)
    heads = (
        dense(source).reshape(2, -1, 3, 5)
        for dense, source in ((layer.query, x), (layer.key, context), (layer.value, context))
    )
    assert_allclose(actual, layer.output(ops.attention(*heads).reshape(2, 4, 15)), atol=1e-6)


def test_shared_rotary_layer_with_frequencies_is_saved(tmp_path):
    rotary, x = nn.RotaryEmbedding(frequencies=np.float32([0.3, 0.01])), generate_normal(2, 5, 8)
    model = nn.Sequential(*(nn.TransformerBlock(2, 8, rotary=rotary) for _ in range(2)))
    expected = model.predict(x)
    assert_array_equal(save_and_reload(model, tmp_path).predict(x), expected)


def test_small_gpt_learns_to_copy_an_earlier_token():
    tokens = np.random.default_rng(0).integers(8, size=(512, 10))
    targets = np.concatenate([tokens[:, :3], tokens[:, :-3]], 1)
    block = nn.TransformerBlock(2, 32, causal=True, dropout=0.05)
    model = nn.Sequential(
        nn.Embedding(8, 32), nn.PositionalEmbedding(10), block, nn.LayerNorm(), nn.Dense(8), seed=0
    )
    fit_quietly(model, tokens, targets, optimizer=nn.AdamW(3e-3), epochs=15)
    assert np.mean(model.predict_classes(tokens) == targets) > 0.99


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MultiHeadAttention(4, key_value_head_count=3), "must divide head_count=4, got 3"),
        (
            lambda: nn.MultiHeadAttention(3)(np.ones((1, 2, 4))),
            "head_count must divide the 4 features .* got 3",
        ),
        (lambda: nn.MultiHeadAttention(2)(np.ones((3, 4))), r"shape \(rows, steps, features\)"),
        (
            lambda: nn.MultiHeadAttention(2)(np.ones((1, 2, 4)), np.ones((3, 2, 4))),
            r"context .* got \(3, 2, 4\)",
        ),
        (lambda: nn.MultiHeadAttention(2, rotary=True), "rotary must be a layer .* got True"),
        (lambda: nn.FeedForward(4, activation="tanh"), "activation must be one of .* got 'tanh'"),
        (lambda: nn.TransformerBlock(2, 4, norm="batch"), "norm must be one of .* got 'batch'"),
        (lambda: nn.TransformerBlock(2, 4, attention_dropout=1), r"attention_dropout must be in \[0, 1\)"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
