"""Every op has a correct second and third derivative, or raises an error that names what the user called."""

from functools import cache
from unittest import mock

import numpy as np
import pytest

import fastnn as nn
from checking import assert_close, run_on_each_thread_count
from fastnn import ops
from fastnn.graph.differentiate import _BackwardPass, compute_gradients
from fastnn.graph.nodes import Node
from fastnn.graph.op import OP_REGISTRY
from fastnn.graph.trace import Trace
from higher_order import CASES, differentiate_case, generate_directions, generate_spaced_arrays
from tiny import generate_normal

STEP_SIZE = 2e-3
# By op: a function of (N, T, 3) sequences, and the name in its error.
REJECTED_CASES = {
    "lstm": (nn.LSTM(2), "LSTM"),
    "gru": (nn.GRU(2), "GRU"),
    "rnn": (lambda x: ops.rnn(x, np.eye(3), np.eye(3), np.ones(3)), "ops.rnn"),
    "ctc": (lambda x: ops.ctc(x, [[0], [1]]), "ops.ctc"),
    "custom": (nn.custom_op(np.sin, lambda upstream, _, x: upstream * np.cos(x)), "the custom_op sin"),
}
# Their results are constants at every order.
CONSTANT_OPS = """less less_equal equal stop_gradient bernoulli cast_to_int32 cast_to_float32 drop_ignored
    categorical resolve_indices top_k"""


@cache
def check_case(name):
    """Compare each order with a central difference of the one below. Return the differentiated ops."""
    function, *shapes = CASES[name]
    arrays = generate_spaced_arrays(shapes)
    with mock.patch.object(
        _BackwardPass, "_differentiate_node", autospec=True, side_effect=_BackwardPass._differentiate_node
    ) as spy:
        for order in (2, 3):
            pairs = list(zip(arrays, generate_directions(shapes, order), strict=True))
            highs, lows = (
                differentiate_case(function, shapes, order - 1)(tuple(x + step * v for x, v in pairs))
                for step in (STEP_SIZE, -STEP_SIZE)
            )
            gradients = run_on_each_thread_count(
                lambda order=order: differentiate_case(function, shapes, order)(arrays)
            )
            for actual, high, low in zip(gradients, highs, lows, strict=True):
                assert_close(actual, (high - low) / (2 * STEP_SIZE), 3e-3, term_norm=abs(high).max())
    return {call.args[1].op.name for call in spy.call_args_list}


@pytest.mark.parametrize("name", CASES)
def test_second_and_third_derivatives_match_finite_differences(name):
    check_case(name)


@pytest.mark.parametrize(("function", "operation"), REJECTED_CASES.values(), ids=REJECTED_CASES)
def test_unsupported_second_derivative_names_the_operation(function, operation):
    compute_gradient = nn.grad(lambda x: ops.sum(function(x)))
    with pytest.raises(ValueError, match=f"^the gradient of {operation} cannot be differentiated again"):
        nn.grad(lambda x: ops.sum(compute_gradient(x) ** 2))(generate_normal(2, 4, 3))


def test_every_op_with_a_derivative_has_a_case():
    tested = {*REJECTED_CASES, *CONSTANT_OPS.split()}.union(*map(check_case, CASES))
    assert tested == {name for name, op in OP_REGISTRY.items() if op.gradient or op.decompose}


def test_every_op_without_a_derivative_raises():
    for op in OP_REGISTRY.values():
        if not (op.gradient or op.decompose):
            with Trace() as trace:
                x = trace.convert_to_value(1.0)
                node = Node(op, {"x": x}, {"y": ()}, {}, None, "the gradient of ops.example")
                with pytest.raises(ValueError, match=r"ops\.example cannot be differentiated again"):
                    compute_gradients(node.outputs["y"], [x])


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "softplus", "sigmoid", "tanh", "erf"])
def test_saturated_activation_has_zero_curvature(name):
    compute_slopes = nn.grad(lambda x: ops.sum(CASES[name][0](x)))
    curvatures = nn.grad(lambda x: ops.sum(compute_slopes(x)))(np.array([-1e25, -200, 200, 1e25]))
    np.testing.assert_allclose(curvatures, 0, atol=1e-10)
