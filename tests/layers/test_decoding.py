"""`Model.step` with a KV cache gives the outputs of the whole sequence, from any state."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from checking import assert_close, record_calls, run_on_each_thread_count, widths
from fastnn import ops
from fastnn.graph.program import Program
from tiny import LambdaLayer, generate_normal

TOKENS = np.random.default_rng(0).integers(11, size=(3, 150))


def randomize_weights(model, x):
    """Scale the weights up, so that attention has a large effect on the outputs."""
    model.predict(x)
    for seed, parameter in enumerate(model.parameters().values()):
        parameter.assign(0.4 * generate_normal(*parameter.shape, seed=seed))
    return model


def create_gpt(*last_layers, max_length=150):
    shared = nn.TransformerBlock(4, 8, causal=True, key_value_head_count=2, rotary=nn.RotaryEmbedding())
    layers = (
        nn.Embedding(11, 8),
        nn.PositionalEmbedding(max_length),
        shared,
        shared,
        *last_layers,
        nn.Dense(11),
    )
    return randomize_weights(nn.Sequential(*layers), TOKENS[:, :2])


def run_chunks(model, x, split_indices, state=None):
    outputs = []
    for chunk in np.split(x, split_indices, axis=1):
        output, state = model.step(chunk, state)
        outputs.append(output)
    return np.concatenate(outputs, 1), state


def select_rows(state, rows):
    return {name: array[rows] for name, array in state.items()}


@pytest.mark.parametrize("split_indices", [range(1, 150), [70, 71, 149], [1, 64, 65]])
def test_chunks_match_the_whole_sequence(split_indices):
    model = create_gpt(
        nn.Conv1D(8, 3, padding="causal"),
        nn.SinusoidalEmbedding(),
        nn.GRU(6, return_sequences=True),
        nn.MultiHeadAttention(2, causal=True, scale=0.3),
    )
    assert_close(run_chunks(model, TOKENS, split_indices)[0], model.predict(TOKENS))


@given(widths, widths, st.sampled_from([(1, 1), (2, 2), (6, 2), (20, 1)]), st.sampled_from([1, 63, 128, 400]))
def test_cached_kernel_matches_attention_on_any_thread_count(key_size, value_size, head_counts, length):
    def attend_to_past(x):
        query, key = (
            ops.reshape(x[..., start : start + count * key_size], (*x.shape[:2], count, key_size))
            for start, count in enumerate(head_counts)
        )
        value = ops.reshape(
            x[..., -head_counts[1] * value_size :], (*x.shape[:2], head_counts[1], value_size)
        )
        return ops.attention(query, key, value, causal=True)

    model = nn.Sequential(LambdaLayer(attend_to_past))
    x = generate_normal(1, length + 20, head_counts[0] * max(key_size, value_size) + 1)
    (actual,) = run_on_each_thread_count(lambda: run_chunks(model, x, [length, length + 1, length + 3])[:1])
    assert_close(actual, model.predict(x))


@pytest.mark.parametrize("is_last_only", [False, True])
def test_rows_may_have_different_lengths_in_any_step(is_last_only):
    model = create_gpt(
        nn.LSTM(4, return_sequences=True), LambdaLayer(lambda h: h[:, -1] if is_last_only else h)
    )
    state, ends = None, np.zeros(3, int)
    for counts in ([60, 1, 7], *[[1, 1, 1]] * 6, [2, 80, 1], [1, 1, 1]):
        ends += counts
        chunks = [row[end - count : end] for row, end, count in zip(TOKENS, ends, counts, strict=True)]
        outputs, state = model.step(chunks if len(set(counts)) > 1 else np.array(chunks), state)
        assert_array_equal(state["lengths"], ends)
        for output, row, end, count in zip(outputs, TOKENS, ends, counts, strict=True):
            expected = model.predict(row[None, :end])[0]
            assert_close(output, expected if is_last_only else expected[-count:])


def test_branches_from_one_state_are_independent():
    model, other_tokens = create_gpt(), np.concatenate([TOKENS[:, :6], TOKENS[:, 20:26]], 1)
    _, root = run_chunks(model, TOKENS[:, :6], range(1, 6))
    before, states = copy.deepcopy(root), [root, root]
    expected = model.predict(TOKENS[:, :12]), model.predict(other_tokens)
    for position in range(6, 12):
        for branch, tokens in enumerate((TOKENS, other_tokens)):
            output, states[branch] = model.step(tokens[:, position : position + 1], states[branch])
            assert_close(output[:, 0], expected[branch][:, position])
    np.testing.assert_equal(root, before)


def test_threads_may_step_from_one_state():
    model = create_gpt()
    _, state = run_chunks(model, TOKENS[:, :6], range(1, 6))
    suffixes = [TOKENS[:, start : start + 9] for start in range(10, 90, 10)]
    with ThreadPoolExecutor(4) as executor:
        outputs = list(executor.map(lambda x: run_chunks(model, x, range(1, 9), state)[0], suffixes))
    for output, suffix in zip(outputs, suffixes, strict=True):
        assert_close(output, model.predict(np.concatenate([TOKENS[:, :6], suffix], 1))[:, 6:])


@pytest.mark.parametrize(
    ("convert_state", "rows"),
    [
        (lambda state: select_rows(state, [2, 2, 0, 1]), [2, 2, 0, 1]),
        (lambda state: select_rows(state, slice(None, None, -1)), [2, 1, 0]),
        (lambda state: select_rows(state, slice(1)), [0]),
        (lambda state: pickle.loads(pickle.dumps(state)), [0, 1, 2]),
        (lambda state: dict(reversed(state.items())), [0, 1, 2]),
        (lambda state: {name: array.astype(np.float64) for name, array in state.items()}, [0, 1, 2]),
    ],
    ids=["gather", "reverse", "slice", "pickle", "key order", "float64"],
)
def test_step_resumes_from_a_converted_state(convert_state, rows):
    model = create_gpt()
    _, state = run_chunks(model, TOKENS[:, :6], range(1, 6))
    actual, _ = run_chunks(model, TOKENS[rows, 6:9], [1, 2], convert_state(state))
    assert_close(actual, model.predict(TOKENS[rows, :9])[:, 6:])


def test_lower_lengths_discard_steps_and_leave_the_original_state_valid():
    model = create_gpt()
    _, state = model.step(TOKENS[:, :6])
    output, _ = model.step(TOKENS[:, 20:21], state | {"lengths": state["lengths"] - 2})
    assert_close(output[:, 0], model.predict(TOKENS[:, [0, 1, 2, 3, 20]])[:, -1])
    assert_close(model.step(TOKENS[:, 6:7], state)[0][:, 0], model.predict(TOKENS[:, :7])[:, -1])


def test_step_appends_in_place_on_the_native_fast_path():
    model = create_gpt()
    with record_calls() as calls:
        _, state = model.step(TOKENS[:, :5])
    assert {op.name for op, _ in calls} >= {"attention", "cache_append"}
    _, state = run_chunks(model, TOKENS[:, 5:8], [1, 2], state)
    with mock.patch.object(Program, "run", side_effect=AssertionError("ran through Python")):
        _, later_state = run_chunks(model, TOKENS[:, 8:64], range(1, 56), state)
    assert np.shares_memory(state["2.attention/keys0"], later_state["2.attention/keys0"])
    assert later_state["2.attention/values1"].shape == (3, 2, 64, 2)
    assert not any(array.flags.writeable for array in later_state.values())
    with record_calls() as calls:
        run_chunks(model, TOKENS[:, 64:], range(1, 86), later_state)
    assert not calls


def test_step_uses_changed_weights():
    model = create_gpt()
    _, state = run_chunks(model, TOKENS[:, :6], range(1, 6))
    model[-1].bias.assign(np.array(model[-1].bias) + 1)
    assert_close(model.step(TOKENS[:, 6:7], state)[0][:, 0], model.predict(TOKENS[:, :7])[:, -1])


def test_deleted_state_is_freed_without_the_cycle_collector():
    model = create_gpt()
    gc.disable()
    try:
        _, state = run_chunks(model, TOKENS[:, :6], range(1, 6))
        buffer = weakref.ref(state["2.attention/keys0"].base)
        del state
        assert buffer() is None
    finally:
        gc.enable()


class Translator(nn.Model):
    def __init__(self):
        self.embed = nn.Sequential(nn.Embedding(11, 8), nn.PositionalEmbedding(12))
        self.encoder = nn.TransformerBlock(2, 8)
        self.decoder = nn.TransformerBlock(2, 8, causal=True)
        self.cross_attention = nn.MultiHeadAttention(2)

    def forward(self, source, target):
        context, hidden = self.encoder(self.embed(source)), self.decoder(self.embed(target))
        return hidden + self.cross_attention(hidden, context, mask=source != 0)


@pytest.mark.parametrize("source_length", [1, 3, 4, 9])
def test_cross_attention_to_a_fixed_context(source_length):
    source, target = TOKENS[:, 20 : 20 + source_length], TOKENS[:, :12]
    model, state, outputs = randomize_weights(Translator(), (source, target)), None, []
    for chunk in np.split(target, [4, 5, 8], axis=1):
        output, state = model.step((source, chunk), state)
        outputs.append(output)
    assert_close(np.concatenate(outputs, 1), model.predict((source, target)))


def test_custom_layer_gets_continuing_positions():
    model = nn.Sequential(LambdaLayer(lambda x: x * ops.get_positions(x)))
    assert_allclose(run_chunks(model, TOKENS, [1, 2, 3, 50])[0], TOKENS * np.arange(150))


def test_positions_of_a_second_stream_continue():
    class TwoStreams(nn.Model):
        def __init__(self):
            self.positions, self.block = nn.SinusoidalEmbedding(), nn.TransformerBlock(2, 4, causal=True)

        def forward(self, left, right):
            return self.block(left + self.positions(right))

    model, (left, right) = TwoStreams(), generate_normal(2, 3, 6, 4)
    _, state = model.step((left[:, :5], right[:, :5]))
    assert_close(model.step((left[:, 5:], right[:, 5:]), state)[0], model.predict((left, right))[:, 5:])


def test_step_past_max_length_is_rejected():
    model = create_gpt(max_length=9)
    _, state = run_chunks(model, TOKENS[:, :9], range(1, 9))
    with pytest.raises(ValueError, match=r"row 0 would have 10 steps .* max_length=9"):
        model.step(TOKENS[:, :1], state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": np.zeros(3)}, "a dict with the keys"),
        ({"lengths": np.full(2, 6)}, r"state\['lengths'\] must have the shape \(3,\)"),
        ({"lengths": np.array([6, -1, 6])}, "must hold integers .* got -1"),
        ({"lengths": np.array([6, 2.5, 6])}, "must hold integers .* got 2.5"),
        ({"lengths": np.full(3, 7)}, r"must have the shape \(3, 2, 7, 2\) .* got \(3, 2, 6, 2\)"),
        ({"2.attention/keys0": np.zeros(3)}, r"keys0'\] must have the shape .* got \(3,\)"),
    ],
)
def test_invalid_state_is_rejected(changes, message):
    model = create_gpt()
    _, state = run_chunks(model, TOKENS[:, :6], range(1, 6))
    with pytest.raises(ValueError, match=message):
        model.step(TOKENS[:, :1], state | changes)


def attend_causally(query, key, **options):
    return ops.attention(query[:, :, None], key[:, :, None], key[:, :, None], causal=True, **options)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.TransformerBlock(2, 4)], "causal attention has a state"),
        ([nn.SinusoidalEmbedding(), nn.TransformerBlock(2, 4)], "no causal layer"),
        ([nn.TransformerBlock(2, 4, causal=True), nn.MultiHeadAttention(2)], "not causal self attention"),
        ([nn.TransformerBlock(2, 4, causal=True), nn.GlobalAvgPool()], "joins steps"),
        ([LambdaLayer(lambda x: attend_causally(x, x, mask=x[..., 0] > 0))], "has a mask"),
        ([LambdaLayer(lambda x: attend_causally(x, ops.mean(x, 1, keepdims=True)))], "not the steps of its"),
    ],
)
@pytest.mark.parametrize("step_count", [1, 5])
def test_step_rejects_attention_that_it_cannot_cache(layers, message, step_count):
    with pytest.raises(ValueError, match=f"{message}.*cannot run the model incrementally"):
        nn.Sequential(*copy.deepcopy(layers)).step(generate_normal(2, step_count, 4))


@pytest.mark.parametrize(
    "select_rows",
    [
        lambda table, length: table[:length],
        lambda table, length: table[None][:, :length],
        lambda table, length: table[16 - length :],
        lambda table, length: table[length - 1 : length],
    ],
)
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_table_sliced_by_length_raises(select_rows, is_recurrent):
    class SlicedPositions(nn.Layer):
        def __init__(self):
            self.table = nn.Parameter((16, 4), np.arange(64).reshape(16, 4))

        def forward(self, x):
            return x + select_rows(self.table, x.shape[1])

    layer = nn.GRU(4, return_sequences=True) if is_recurrent else nn.TransformerBlock(2, 8, causal=True)
    with pytest.raises(ValueError, match="forward uses the number of steps"):
        nn.Sequential(SlicedPositions(), layer).step(np.ones((2, 3, 4)))
