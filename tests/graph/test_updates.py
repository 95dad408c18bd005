"""In-place updates have results, and every reader sees the version that it was traced with."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from checking import generate_normal_arrays, record_calls
from fastnn import ops
from fastnn.graph.trace import Trace
from fastnn.ops.calling import convert_to_value, run_traced
from fastnn.ops.update import apply_update, assign


def run_step(function):
    return run_traced(Trace(), function)


def apply_sgd_step(loss, parameter):
    gradient = nn.value_and_grad(loss)(parameter)[1]
    return apply_update("sgd", convert_to_value(parameter), gradient, [], convert_to_value([[0.1]]))


def test_second_stage_reads_the_result_of_the_first():
    x, first, second = generate_normal_arrays((5, 4), (4, 3), (3, 2))
    weights = nn.Parameter((4, 3), first), nn.Parameter((3, 2), second)

    def trace_stages():
        updated = apply_sgd_step(lambda weight: ops.sum(ops.dense(x, weight) ** 2), weights[0])
        return apply_sgd_step(lambda weight: ops.sum(ops.dense(x, updated) @ weight), weights[1])

    with record_calls() as calls:
        for _ in range(3):
            first = first - 0.2 * x.T @ x @ first
            second = second - 0.1 * (x @ first).sum(0)[:, None]
            assert_allclose(run_step(trace_stages), second, atol=1e-4)
            assert_allclose(weights[0].numpy(), first, atol=1e-4)
    assert [description for _, description in calls].count("dense_weight_gradient + update") == 2


def test_updated_parameter_is_never_cached_as_a_constant():
    counter = nn.Parameter((2, 2))
    for count in (1, 2, 3):
        result = run_step(lambda: ops.dense(np.eye(2), assign(counter, counter + 1) * 2))
        assert_array_equal(result, np.full((2, 2), 2 * count))


def test_old_value_is_copied_only_if_its_reader_follows_the_write():
    parameter = nn.Parameter((2,), 3.0)
    with record_calls() as calls:
        assert_array_equal(
            run_step(lambda: (assign(parameter, parameter * 2) + 1, parameter + 2)), [[7, 7], [5, 5]]
        )
    assert "copy" not in [op.name for op, _ in calls]
    assert_array_equal(run_step(lambda: assign(parameter, parameter * 3) - parameter), [12, 12])


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_updates_have_value_semantics(seed):
    initial = generate_normal_arrays((3, 3), (3, 3), (3, 3), seed=seed)
    parameters = [nn.Parameter((3, 3), values) for values in initial]

    def run_program(values, tanh, write):
        generator = np.random.default_rng(seed)
        for _ in range(12):
            left, right, addend = (values[index] for index in generator.integers(len(values), size=3))
            choice = generator.integers(6)
            values.append(write(choice, left) if choice < 3 else tanh(left @ right + addend) - left[:1])
        return tuple(values[::2])

    def write_array(index, values):
        initial[index] = values
        return values

    expected = run_program(list(initial), np.tanh, write_array)
    actual = run_step(
        lambda: run_program(
            list(parameters), ops.tanh, lambda index, values: assign(parameters[index], values)
        )
    )
    assert_allclose(
        [*actual, *(parameter.numpy() for parameter in parameters)], [*expected, *initial], atol=1e-4
    )


def test_only_a_parameter_can_be_updated():
    with pytest.raises(ValueError, match="parameter must be a Parameter or the result of updating one"):
        run_step(lambda: assign(ops.exp([1.0]), [2.0]))


def test_eager_augmented_assignment_of_a_parameter_raises():
    parameter = nn.Parameter((2,), np.ones(2))
    with pytest.raises(TypeError, match=r"would not update .* use parameter\.assign"):
        parameter -= 1
    parameter.assign(parameter - 1)
    assert parameter.numpy().tolist() == [0, 0]
