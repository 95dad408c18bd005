"""Evaluates size expressions and guards for concrete sizes.

A ragged variable has the lengths of a whole data set, and a guard must hold for every batch drawn from it.
The total length of such a batch is unknown until the Program runs, so it is evaluated as a `BatchTotal`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base.arrays import Array
from .expressions import INTEGER_OPERATORS, Expression, Symbol, fold_expression

# The value of a size variable: an integer, or an array with the length of each sequence.
type SizeValue = int | Array
type EvaluatedSize = SizeValue | BatchTotal
# "equal" and "less" hold for every row and batch, and the "maybe" predicates for at least one.
# "estimate_less" compares estimates. "same_repr" is "equal" for a size that was only printed.
type Predicate = Literal["equal", "maybe_equal", "less", "maybe_less", "estimate_less", "same_repr"]
type Guards = dict[Guard, bool]

RAGGED_ADVICE = "Reduce the steps first, as with GlobalMaxPool or an LSTM, or pad the sequences to one length"
# Products of ragged sizes are computed in int64.
_MAX_RAGGED_PRODUCT = 2**62
_ARRAY_OPERATORS: dict[str, Callable[[Any, Any], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.floor_divide,
    "maximum": np.maximum,
}


class Guard(NamedTuple):
    """A comparison of two sizes, whose result the traced code depended on."""

    predicate: Predicate
    left: Expression
    right: Expression


@dataclass(frozen=True, eq=False)
class BatchTotal:
    """The sum of any `row_count` of the `row_terms`, plus an integer in `[min_offset, max_offset]`."""

    estimate: int  # for a batch of rows of mean length
    min_offset: int = 0
    max_offset: int = 0
    row_terms: SizeValue = 0
    row_count: int = 0


def get_bounds(value: EvaluatedSize) -> tuple[int, int]:
    """Return the minimum and maximum of `value` over all rows and batches."""
    if isinstance(value, int):
        return value, value
    if isinstance(value, np.ndarray):
        return int(value.min()), int(value.max())
    min_term, max_term = get_bounds(value.row_terms)
    return value.row_count * min_term + value.min_offset, value.row_count * max_term + value.max_offset


def estimate_value(value: EvaluatedSize) -> int:
    if isinstance(value, int):
        return value
    return value.estimate if isinstance(value, BatchTotal) else round(float(value.mean()))


def format_size(value: EvaluatedSize) -> str:
    return str(value) if isinstance(value, int) else "{}..{}".format(*get_bounds(value))


def apply_operator(name: str, left: EvaluatedSize, right: EvaluatedSize) -> EvaluatedSize:
    """Return the result of the `SizeOperator` called `name`."""
    if isinstance(left, int) and isinstance(right, int) and name != "total":
        return INTEGER_OPERATORS[name](left, right)
    if name == "total" and isinstance(left, np.ndarray) and isinstance(right, int):
        total = int(left.sum())
        return total if right == len(left) else BatchTotal(-(-right * total // len(left)), 0, 0, left, right)
    if name != "total" and not (isinstance(left, np.ndarray) or isinstance(right, np.ndarray)):
        return _combine_totals(name, _convert_to_total(left), _convert_to_total(right))
    if name == "total" or isinstance(left, BatchTotal) or isinstance(right, BatchTotal):
        raise ValueError(
            f"cannot combine the sizes {format_size(left)} and {format_size(right)}: one differs between "
            f"sequences, and the other between batches. {RAGGED_ADVICE}"
        )
    if name == "multiply" and _get_magnitude(left) * _get_magnitude(right) > _MAX_RAGGED_PRODUCT:
        raise OverflowError(
            f"the product of the sizes {format_size(left)} and {format_size(right)} overflows"
        )
    return _ARRAY_OPERATORS[name](left, right)


def _get_magnitude(value: EvaluatedSize) -> int:
    return max(map(abs, get_bounds(value)))


def _convert_to_total(value: int | BatchTotal) -> BatchTotal:
    return BatchTotal(value, value, value) if isinstance(value, int) else value


def _combine_totals(name: str, left: BatchTotal, right: BatchTotal) -> BatchTotal:
    """Track the row terms through linear operators, so that equal totals cancel. Otherwise keep bounds."""
    function = INTEGER_OPERATORS[name]
    if name == "multiply" and not left.row_count:
        left, right = right, left
    is_constant = not right.row_count and right.min_offset == right.max_offset
    right_terms: SizeValue | None = None
    if name in ("add", "subtract") and len({left.row_count, right.row_count} - {0}) < 2:
        right_terms = right.row_terms
    elif is_constant and (
        name == "multiply" or (name == "divide" and not np.any(left.row_terms % right.estimate))
    ):
        right_terms = right.estimate
    estimate = function(left.estimate, right.estimate)
    if right_terms is None:
        results = [function(first, second) for first in get_bounds(left) for second in get_bounds(right)]
        return BatchTotal(estimate, min(results), max(results))
    offsets = [
        function(first, second)
        for first in (left.min_offset, left.max_offset)
        for second in (right.min_offset, right.max_offset)
    ]
    row_terms = apply_operator(name, left.row_terms, right_terms)
    assert not isinstance(row_terms, BatchTotal)
    return BatchTotal(estimate, min(offsets), max(offsets), row_terms, max(left.row_count, right.row_count))


def evaluate_predicate(predicate: Predicate, left: EvaluatedSize, right: EvaluatedSize) -> bool:
    is_ordering = predicate.endswith("less")
    if predicate == "estimate_less" or (isinstance(left, int) and isinstance(right, int)):
        first, second = estimate_value(left), estimate_value(right)
        return first < second if is_ordering else first == second
    if {type(left), type(right)} == {np.ndarray, BatchTotal}:  # a length is never compared by its value
        return predicate.startswith("maybe")
    difference = apply_operator("subtract", left, right)
    if predicate == "maybe_equal" and isinstance(difference, np.ndarray):
        return not difference.all()
    low, high = get_bounds(difference)
    if is_ordering:
        return (high if predicate == "less" else low) < 0
    return low <= 0 <= high if predicate == "maybe_equal" else low == high == 0


def _evaluate_with_cache(
    expression: Expression, variables: Sequence[SizeValue], cache: dict[Expression, EvaluatedSize]
) -> EvaluatedSize:
    def evaluate_leaf(leaf: Expression) -> EvaluatedSize:
        return leaf if isinstance(leaf, int) else variables[leaf.index]

    def evaluate_symbol(symbol: Symbol, left: EvaluatedSize, right: EvaluatedSize) -> EvaluatedSize:
        return apply_operator(symbol.operator, left, right)

    return fold_expression(expression, evaluate_leaf, evaluate_symbol, cache)


def evaluate_expression(expression: Expression, variables: Sequence[SizeValue]) -> SizeValue:
    """Return the exact value of `expression`, or raise if it differs between batches."""
    if isinstance(expression, int):
        return expression
    if expression.operator == "variable":
        return variables[expression.index]
    value = _evaluate_with_cache(expression, variables, {})
    return require_integer(value) if isinstance(value, BatchTotal) else value


def require_integer(value: EvaluatedSize) -> int:
    """Return `value` if it is one integer for every row and batch, or raise."""
    if isinstance(value, np.ndarray):
        raise ValueError(
            f"this operation needs one length, but the sequences have {format_size(value)} steps. "
            f"{RAGGED_ADVICE}"
        )
    low, high = get_bounds(value)
    if low != high:
        raise ValueError(
            f"this operation needs one size, but the total length of a batch of sequences varies within "
            f"{low}..{high}. Use ops.mean or ops.sum over that axis, or pad the sequences to one length"
        )
    return low


def are_guards_satisfied(guards: Iterable[tuple[Guard, bool]], variables: Sequence[SizeValue]) -> bool:
    """Check `guards` in trace order, in which the sign of a divisor precedes each use of the quotient."""
    cache: dict[Expression, EvaluatedSize] = {}
    return all(
        evaluate_predicate(
            predicate,
            _evaluate_with_cache(left, variables, cache),
            _evaluate_with_cache(right, variables, cache),
        )
        == expected
        for (predicate, left, right), expected in guards
    )
