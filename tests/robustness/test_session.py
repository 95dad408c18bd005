"""A native session gives the results of `Program.run`, or declines arguments that it was not created for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn import ops
from fastnn.graph.program import Program
from fastnn.graph.trace import Trace

X = np.arange(12, dtype=np.float32).reshape(4, 3)
SNAPSHOT = ([], ())


def create_program(function):
    with Trace() as trace:
        output = function(trace.add_input("x", (trace.add_variable(2), 3)))
    return Program.from_trace(trace, [output])


def create_session(function):
    return create_program(function).create_session([2, 2], [], {"x": X})


def test_seed_reaches_the_random_kernels():
    program = create_program(lambda x: x + ops.random_normal(x.shape))
    session = program.create_session([2, 2], [], {"x": X})
    for seed in (0, 1, 2**64 - 1):
        expected = np.empty_like(X)
        program.run([2], {"x": (X, None)}, [expected], steps=2, seed=seed)
        assert_array_equal(session.run(SNAPSHOT, (X,), seed=seed), [expected])
    assert_array_equal(session.run(SNAPSHOT, (X,)), session.run(SNAPSHOT, (X,), 0))
    assert not np.array_equal(session.run(SNAPSHOT, (X,), 1), session.run(SNAPSHOT, (X,), 2))


@pytest.mark.parametrize(
    "arguments", [(), (X, X), (X.tolist(),), (X[:3],), (X.astype(complex),), (np.ma.array(X),)]
)
def test_other_arguments_are_declined(arguments):
    assert create_session(ops.relu).run(SNAPSHOT, arguments) is None


def test_run_returns_none_for_changed_snapshot():
    session, container = create_session(ops.relu), []
    assert_array_equal(session.run((container, ()), (X,)), [X])
    container.append(None)
    assert session.run((container, ()), (X,)) is None


def test_token_out_of_range_is_declined():
    table = nn.Parameter((12, 2), 1.0)
    session = create_session(lambda x: ops.embedding(x, table))
    assert_array_equal(session.run(SNAPSHOT, (X,)), np.ones((1, 4, 3, 2)))
    assert session.run(SNAPSHOT, (X + 1,)) is None


def test_program_with_a_custom_op_has_no_session():
    with pytest.raises(ValueError, match="calls 1 Python functions"):
        create_session(nn.custom_op(np.sin, lambda upstream, _, x: upstream * np.cos(x)))
