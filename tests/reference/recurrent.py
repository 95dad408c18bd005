"""Recurrent layers: x (N, T, F) to the hidden state at every time step (N, T, H), from a zero state.

With `reverse` the time steps run from last to first, and output t still corresponds to input t.

Each layer is a `compute_cell(input_projection, hidden_projection, hidden, cell)` that returns
`(hidden, cell, backward)`. The projections are dense layers applied to x[:, t] and `hidden`, biases
included. `backward(d_hidden, d_cell)` returns the gradients of the four arguments. Only the LSTM
uses the cell state.
"""

import numpy as np

from .activations import sigmoid, tanh
from .linear import dense
from .precision import wrap_float64_op


@wrap_float64_op
def rnn(x, weight_input, weight_hidden, bias, *, reverse=False):
    y, backward = _unroll_sequence(_compute_rnn_cell, x, weight_input, weight_hidden, bias, 0, reverse)
    return y, lambda upstream: backward(upstream)[:4]


@wrap_float64_op
def lstm(x, weight_input, weight_hidden, bias, *, reverse=False):
    """Gates in the order input, forget, cell, output."""
    y, backward = _unroll_sequence(_compute_lstm_cell, x, weight_input, weight_hidden, bias, 0, reverse)
    return y, lambda upstream: backward(upstream)[:4]


@wrap_float64_op
def gru(x, weight_input, weight_hidden, bias, bias_candidate, *, reverse=False):
    """Gates in the order reset, update, candidate.

    Reset scales the candidate's hidden projection together with `bias_candidate`.
    """
    unit_count = len(bias_candidate)
    bias_hidden = np.concatenate([np.zeros(2 * unit_count), bias_candidate])
    y, unrolled_backward = _unroll_sequence(
        _compute_gru_cell, x, weight_input, weight_hidden, bias, bias_hidden, reverse
    )

    def backward(upstream):
        *gradients, d_bias_hidden = unrolled_backward(upstream)
        return (*gradients, d_bias_hidden[2 * unit_count :])

    return y, backward


def _compute_rnn_cell(input_projection, hidden_projection, hidden, cell):
    new_hidden, tanh_backward = tanh(input_projection + hidden_projection)

    def backward(d_hidden, d_cell):
        (d_preactivation,) = tanh_backward(d_hidden)
        return d_preactivation, d_preactivation, 0, 0

    return new_hidden, cell, backward


def _compute_lstm_cell(input_projection, hidden_projection, hidden, cell):
    preactivations = np.hsplit(input_projection + hidden_projection, 4)
    input_gate, input_backward = sigmoid(preactivations[0])
    forget_gate, forget_backward = sigmoid(preactivations[1])
    candidate, candidate_backward = tanh(preactivations[2])
    output_gate, output_backward = sigmoid(preactivations[3])
    new_cell = forget_gate * cell + input_gate * candidate
    cell_tanh, cell_tanh_backward = tanh(new_cell)

    def backward(d_hidden, d_cell):
        d_cell = d_cell + cell_tanh_backward(d_hidden * output_gate)[0]
        d_preactivations = np.hstack(
            [
                *input_backward(d_cell * candidate),
                *forget_backward(d_cell * cell),
                *candidate_backward(d_cell * input_gate),
                *output_backward(d_hidden * cell_tanh),
            ]
        )
        return d_preactivations, d_preactivations, 0, d_cell * forget_gate

    return output_gate * cell_tanh, new_cell, backward


def _compute_gru_cell(input_projection, hidden_projection, hidden, cell):
    input_parts, hidden_parts = np.hsplit(input_projection, 3), np.hsplit(hidden_projection, 3)
    reset, reset_backward = sigmoid(input_parts[0] + hidden_parts[0])
    update, update_backward = sigmoid(input_parts[1] + hidden_parts[1])
    candidate, candidate_backward = tanh(input_parts[2] + reset * hidden_parts[2])

    def backward(d_hidden, d_cell):
        (d_candidate,) = candidate_backward(d_hidden * (1 - update))
        (d_update,) = update_backward(d_hidden * (hidden - candidate))
        (d_reset,) = reset_backward(d_candidate * hidden_parts[2])
        d_input_projection = np.hstack([d_reset, d_update, d_candidate])
        d_hidden_projection = np.hstack([d_reset, d_update, d_candidate * reset])
        return d_input_projection, d_hidden_projection, d_hidden * update, 0

    return (1 - update) * candidate + update * hidden, cell, backward


def _unroll_sequence(compute_cell, x, weight_input, weight_hidden, bias, bias_hidden, reverse):
    batch_size, length, _ = x.shape
    unit_count = len(weight_hidden)
    input_projection, input_backward = dense(x, weight_input, bias)
    y = np.zeros((batch_size, length, unit_count))
    hidden = cell = np.zeros((batch_size, unit_count))
    tape = []
    for t in reversed(range(length)) if reverse else range(length):
        hidden_projection, hidden_backward = dense(hidden, weight_hidden, bias_hidden)
        hidden, cell, step_backward = compute_cell(input_projection[:, t], hidden_projection, hidden, cell)
        y[:, t] = hidden
        tape.append((t, hidden_backward, step_backward))

    def backward(upstream):
        d_input_projection = np.zeros_like(input_projection)
        d_hidden = d_cell = d_weight_hidden = d_bias_hidden = 0
        for t, hidden_backward, step_backward in reversed(tape):
            d_output = d_hidden + upstream[:, t]
            d_input_projection[:, t], d_hidden_projection, d_direct, d_cell = step_backward(d_output, d_cell)
            d_recurrent, d_step_weight, d_step_bias = hidden_backward(d_hidden_projection)
            d_hidden = d_direct + d_recurrent
            d_weight_hidden += d_step_weight
            d_bias_hidden += d_step_bias
        d_x, d_weight_input, d_bias = input_backward(d_input_projection)
        return d_x, d_weight_input, d_weight_hidden, d_bias, d_bias_hidden

    return y, backward
