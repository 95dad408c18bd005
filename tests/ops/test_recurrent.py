from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from checking import check_op, generate_normal_arrays, rows, widths
from fastnn import ops

GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn": 1}


def get_upstream_scales(_, arrays, upstream):
    """Return the scale of the terms of each gradient, for a layer whose few gradients may all cancel.

    Derivatives such as 1 - y * y come from rounded gates, so a term's error is proportional to `upstream`.
    """
    return [0, *[abs(upstream).max()] * len(arrays)]


def check_recurrent_cell(name, batch_size, step_count, features, units, *, return_sequences, reverse):
    width = GATE_COUNTS[name] * units
    x, weight_input, weight_hidden, *biases = generate_normal_arrays(
        (batch_size, step_count, features), (features, width), (units, width), (width,), (units,)
    )

    def compute_last_output(*arrays):
        sequence, backward = getattr(reference, name)(*arrays, reverse=reverse)
        last_index = 0 if reverse else -1

        def backpropagate_last_output(upstream):
            sequence_upstream = np.zeros_like(sequence)
            sequence_upstream[:, last_index] = upstream
            return backward(sequence_upstream)

        return sequence[:, last_index], backpropagate_last_output

    check_op(
        partial(getattr(ops, name), return_sequences=return_sequences, reverse=reverse),
        partial(getattr(reference, name), reverse=reverse) if return_sequences else compute_last_output,
        x,
        weight_input * features**-0.5,
        weight_hidden * units**-0.5,
        *biases[: 2 if name == "gru" else 1],
        get_term_norms=get_upstream_scales if units <= 2 else None,
    )


@pytest.mark.parametrize("name", GATE_COUNTS)
@given(rows, st.integers(1, 7), widths, widths, st.booleans(), st.booleans())
def test_recurrent_cell(name, batch_size, step_count, features, units, return_sequences, reverse):
    check_recurrent_cell(
        name, batch_size, step_count, features, units, return_sequences=return_sequences, reverse=reverse
    )


@pytest.mark.parametrize("name", GATE_COUNTS)
@pytest.mark.parametrize(("batch_size", "step_count", "units"), [(20, 4, 330), (1, 60, 130), (130, 9, 20)])
def test_wide_long_and_many_sequences(name, batch_size, step_count, units):
    check_recurrent_cell(name, batch_size, step_count, 6, units, return_sequences=True, reverse=False)


@pytest.mark.parametrize("name", GATE_COUNTS)
@settings(max_examples=20)
@given(rows, st.integers(1, 4), st.integers(1, 4), widths, st.booleans())
def test_two_chunks_with_carried_state_match_full_sequence(
    name, batch_size, first_length, second_length, units, reverse
):
    width = GATE_COUNTS[name] * units
    x, *weights = generate_normal_arrays(
        (batch_size, first_length + second_length, 3), (3, width), (units, width), (width,), (units,)
    )
    weights[1] *= units**-0.5

    def run_in_chunks(x, *weights):
        cell = partial(getattr(ops, name), return_sequences=True, reverse=reverse)
        chunks = x[:, :first_length], x[:, first_length:]
        first_output, state = cell(chunks[reverse], *weights, return_state=True)
        second_output = cell(chunks[not reverse], *weights, state=state)
        return ops.concatenate([second_output, first_output] if reverse else [first_output, second_output], 1)

    check_op(
        run_in_chunks,
        partial(getattr(reference, name), reverse=reverse),
        x,
        *weights[: 4 if name == "gru" else 3],
    )
