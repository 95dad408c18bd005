"""A symbolic size behaves as its integer in every operation, or raises."""

import math
import operator
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import ops
from fastnn.graph.dim import Dim
from fastnn.graph.evaluation import are_guards_satisfied, evaluate_expression
from fastnn.graph.sizes import count_elements
from fastnn.graph.trace import Trace
from tiny import LambdaLayer

INTEGER_OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OTHER_OPERATORS = [
    *(operator.truediv, operator.and_, operator.or_, operator.xor, min, max, np.maximum, np.multiply),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    lambda left, right: sum(divmod(left, right)),
    lambda left, right: left << right % 4,
    lambda left, right: left >> right % 4,
    lambda left, right: left ** (right % 3),
]
FUNCTIONS = [
    *(
        operator.neg,
        operator.pos,
        abs,
        round,
        int,
        float,
        bool,
        hash,
        math.floor,
        math.ceil,
        np.abs,
        np.float32,
    ),
    lambda size: ~int(size) if isinstance(size, bool) else ~size,
    lambda size: round(size, -1),
    lambda size: math.sqrt(abs(size)),
    lambda size: math.gcd(size, 6),
    lambda size: sum(range(size % 9)),
    lambda size: np.arange(size % 9).sum(),
    lambda size: np.prod((size, 2)),
    lambda size: len([0] * (size % 5)),
    lambda size: sum(f"{size}|{size:5}|{size!s}".encode()),
    lambda size: {3: 7}.get(size, 1),
]
CONSTANTS = [
    -7,
    -2,
    -1,
    0,
    1,
    2,
    3,
    12,
    2.5,
    -4.0,
    np.int64(-3),
    np.int64(4),
    np.int32(5),
    np.float32(1.5),
    Fraction(3, 2),
]


def draw_formula(generator, depth=3):
    """Return a random function of two sizes."""

    def choose_item(items):
        return items[generator.integers(len(items))]

    if not depth:
        index, constant = generator.integers(3), choose_item(CONSTANTS)
        return lambda *sizes: (*sizes, constant)[index]
    left, right = draw_formula(generator, depth - 1), draw_formula(generator, generator.integers(depth))
    if generator.random() < 0.2:
        function = choose_item(FUNCTIONS)
        return lambda *sizes: function(left(*sizes))
    function = choose_item(INTEGER_OPERATORS if generator.random() < 0.7 else OTHER_OPERATORS)
    operands = (left, right)[:: choose_item([1, -1])]
    return lambda *sizes: function(*(operand(*sizes) for operand in operands))


def evaluate_formula(formula, *sizes):
    """Return None if `formula` raises."""
    try:
        with np.errstate(all="raise"):
            return formula(*sizes)
    except ArithmeticError, TypeError, ValueError:
        return None


def test_traced_result_equals_integer_result_wherever_guards_hold():
    generator, reuse_count = np.random.default_rng(0), 0
    for _ in range(1500):
        formula, trace = draw_formula(generator), Trace()
        examples, *others = generator.integers(1, 9, (6, 2)).tolist()
        result = evaluate_formula(formula, *map(trace.add_variable, examples))
        assert (result is None) == (evaluate_formula(formula, *examples) is None)
        for sizes in () if result is None else (examples, *others):
            if are_guards_satisfied(trace.guards.items(), sizes):
                actual = evaluate_expression(result.expression, sizes) if isinstance(result, Dim) else result
                assert actual == formula(*sizes)
                reuse_count += sizes != examples
    assert reuse_count > 1000


@pytest.mark.parametrize("seed", range(30))
def test_program_reused_across_sizes_matches_integers(seed):
    formula = partial(evaluate_formula, draw_formula(np.random.default_rng(seed), 2))

    def compute_offset(x):
        return (formula(*x.shape[:2]) or 0) // 1

    def compute_width(x):
        return (x.shape[1] * -3 + x.shape[0]) // -2 % 5

    def forward(x):
        return ops.pad(x, [(0, 0), (0, 5), (0, 0)])[:, : compute_width(x) + 1] + float(compute_offset(x))

    model = nn.Sequential(LambdaLayer(forward))
    for row_count, step_count in [(2, 5), (2, 6), (3, 5), (1, 8), (2, 5)]:
        x = np.zeros((row_count, step_count, 1))
        expected = np.full((row_count, compute_width(x) + 1, 1), float(compute_offset(x)))
        assert_allclose(model.predict(x), expected, rtol=1e-6, strict=False)


def test_ragged_length_and_total_are_exact_or_raise():
    generator, result_count = np.random.default_rng(1), 0
    for _ in range(1500):
        formula, trace = draw_formula(generator, 2), Trace()
        lengths = generator.integers(1, 9, 4)
        row_count, length = trace.add_variable(2), trace.add_variable(lengths)
        result = evaluate_formula(formula, length, count_elements((row_count, length)))
        for batch in () if result is None else (lengths[:2], lengths[2:], lengths[1::2]):
            actual = evaluate_expression(result.expression, [2, batch]) if isinstance(result, Dim) else result
            expected = [formula(size, int(batch.sum())) for size in batch.tolist()]
            assert np.broadcast_to(actual, 2).tolist() == expected
            result_count += 1
    assert result_count > 1000


@pytest.mark.parametrize("function", [operator.sub, ops.maximum, ops.minimum, operator.truediv, operator.lt])
def test_size_is_a_tensor_operand_on_either_side(function):
    model = nn.Sequential(LambdaLayer(lambda x: function(x, x.shape[1]) + function(x.shape[1], x) * 2))
    for step_count in (2, 4, 2):
        x = np.full((1, step_count, 1), 3, np.float32)
        assert_allclose(model.predict(x), function(x, step_count) + function(step_count, x) * 2, rtol=1e-6)


def test_batch_total_is_a_valid_shape_and_an_invalid_number():
    def flatten_steps(x):
        return ops.reshape(x, (-1, x.shape[-1]))

    sequences = [np.ones((length, 2), np.float32) for length in (2, 3, 50, 60)]
    model = nn.Sequential(LambdaLayer(lambda x: ops.mean(x, 1) * ops.sum(flatten_steps(x)[-4:, 0] * 2)))
    assert_array_equal(model.predict(sequences, batch_size=2), 8)
    with pytest.raises(ValueError, match=r"total length of a batch of sequences varies within 4\.\.120"):
        nn.Sequential(LambdaLayer(lambda x: x / flatten_steps(x).shape[0])).predict(sequences, batch_size=2)
