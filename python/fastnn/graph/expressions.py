"""Integer expressions over the size variables of a trace.

Expressions are interned, so hashing and comparing them takes constant time and shared subexpressions are
stored once. Construction moves constants outwards, to the form `base * factor + offset`, and cancels terms.
"""

import operator
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

# "divide" rounds down, and its divisor is positive. "total" sums the left operand over the rows of a batch,
# whose count is the right operand.
type SizeOperator = Literal["variable", "add", "subtract", "multiply", "divide", "maximum", "total"]
type Expression = int | Symbol


class Symbol:
    """A non-constant expression. Construct it with `create_variable` or `combine_expressions`."""

    __slots__ = ("__weakref__", "is_ragged", "left", "operator", "right", "variable_indices")

    def __init__(self, size_operator: SizeOperator, left: Expression, right: Expression) -> None:
        self.operator, self.left, self.right = size_operator, left, right
        self.variable_indices: frozenset[int] = get_variable_indices(left) | get_variable_indices(right)
        # Whether it has a value for each row.
        self.is_ragged: bool = size_operator != "total" and (
            (isinstance(left, Symbol) and left.is_ragged) or (isinstance(right, Symbol) and right.is_ragged)
        )
        if size_operator == "variable":
            self.variable_indices, self.is_ragged = frozenset({self.index}), bool(right)

    @property
    def index(self) -> int:
        """The index of a variable in `Trace.variables`."""
        assert self.operator == "variable"
        assert isinstance(self.left, int)
        return self.left

    def __repr__(self) -> str:
        return format_expression(self)


_symbols: weakref.WeakValueDictionary[tuple[str, Expression, Expression], Symbol] = (
    weakref.WeakValueDictionary()
)
_NO_INDICES: frozenset[int] = frozenset()
_INFIX_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "//"}
INTEGER_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "maximum": max,
}


def _intern_symbol(size_operator: SizeOperator, left: Expression, right: Expression) -> Symbol:
    key = (size_operator, left, right)
    return _symbols.get(key) or _symbols.setdefault(key, Symbol(*key))


@lru_cache(maxsize=16)
def create_variable(index: int, *, is_ragged: bool = False) -> Symbol:
    return _intern_symbol("variable", index, int(is_ragged))


def get_variable_indices(expression: Expression) -> frozenset[int]:
    """Return the indices of the variables that `expression` depends on."""
    return _NO_INDICES if isinstance(expression, int) else expression.variable_indices


def split_offset(expression: Expression) -> tuple[Expression, int]:
    """Return `(base, offset)` such that `expression == base + offset`. The base of a constant is 0."""
    if isinstance(expression, int):
        return 0, expression
    if expression.operator == "add" and isinstance(expression.right, int):
        return expression.left, expression.right
    return expression, 0


def _split_factor(expression: Expression) -> tuple[Expression, int]:
    if isinstance(expression, int):
        return 1, expression
    if expression.operator == "multiply" and isinstance(expression.right, int):
        return expression.left, expression.right
    return expression, 1


def _add_offset(expression: Expression, offset: int) -> Expression:
    base, base_offset = split_offset(expression)
    offset += base_offset
    if isinstance(base, int):
        return offset
    return _intern_symbol("add", base, offset) if offset else base


def _apply_factor(expression: Expression, factor: int) -> Expression:
    if isinstance(expression, int) or factor == 0:
        return expression * factor if isinstance(expression, int) else 0
    scaled, offset = split_offset(expression)
    base, base_factor = _split_factor(scaled)
    scaled = base if base_factor * factor == 1 else _intern_symbol("multiply", base, base_factor * factor)
    return _add_offset(scaled, offset * factor) if offset else scaled


def _add_scaled(left: Expression, right: Expression, sign: int) -> Expression:
    """Return `left + sign * right` for operands without an offset."""
    if right == 0:
        return left
    if left == 0:
        return _apply_factor(right, sign)
    (left_base, left_factor), (right_base, right_factor) = _split_factor(left), _split_factor(right)
    if left_base is right_base:
        return _apply_factor(left_base, left_factor + sign * right_factor)
    if sign < 0 and isinstance(left, Symbol) and left.operator == "add" and right in (left.left, left.right):
        return left.left if left.right is right else left.right
    if sign < 0 and isinstance(right, Symbol) and right.operator == "subtract" and right.left is left:
        return right.right
    if sign > 0 and isinstance(left, Symbol) and left.operator == "subtract" and left.right is right:
        return left.left
    return _intern_symbol("add" if sign > 0 else "subtract", left, right)


def _multiply_expressions(left: Expression, right: Expression) -> Expression:
    if isinstance(right, int):
        return _apply_factor(left, right)
    if isinstance(left, int):
        return _apply_factor(right, left)
    (left_base, left_factor), (right_base, right_factor) = _split_factor(left), _split_factor(right)
    return _apply_factor(_intern_symbol("multiply", left_base, right_base), left_factor * right_factor)


def _divide_expressions(left: Expression, right: Expression) -> Expression:
    if isinstance(right, int):
        scaled, offset = split_offset(left)
        base, factor = _split_factor(scaled)
        if factor % right == 0:
            return _add_offset(_apply_factor(base, factor // right), offset // right)
    return 1 if left is right else _intern_symbol("divide", left, right)


@lru_cache(maxsize=1024)  # traces repeat a few expressions, and simplifying one takes microseconds
def combine_expressions(size_operator: SizeOperator, left: Expression, right: Expression) -> Expression:
    """Return the simplified expression that applies `size_operator` to `left` and `right`."""
    if isinstance(left, int) and isinstance(right, int):
        return INTEGER_OPERATORS[size_operator](left, right)
    if size_operator == "multiply":
        return _multiply_expressions(left, right)
    if size_operator == "divide":
        return _divide_expressions(left, right)
    (left_base, left_offset), (right_base, right_offset) = split_offset(left), split_offset(right)
    if size_operator in ("add", "subtract"):
        sign = 1 if size_operator == "add" else -1
        return _add_offset(_add_scaled(left_base, right_base, sign), left_offset + sign * right_offset)
    if size_operator == "maximum" and left_base is right_base:
        return left if left_offset > right_offset else right
    return _intern_symbol(size_operator, left, right)


def fold_expression[Result](
    expression: Expression,
    convert_leaf: Callable[[Expression], Result],
    combine: Callable[[Symbol, Result, Result], Result],
    cache: dict[Expression, Result],
) -> Result:
    """Reduce `expression` bottom-up, without recursion, visiting only subexpressions that `cache` lacks.

    `convert_leaf` takes a constant or a variable. `combine` takes any other symbol and its operands' results.
    """
    pending = [expression]
    while pending:
        current = pending[-1]
        if current in cache:
            pending.pop()
        elif isinstance(current, int) or current.operator == "variable":
            cache[current] = convert_leaf(current)
        elif current.left not in cache:
            pending.append(current.left)
        elif current.right not in cache:
            pending.append(current.right)
        else:
            cache[current] = combine(current, cache[current.left], cache[current.right])
    return cache[expression]


def format_expression(
    expression: Expression, format_variable: Callable[[int], str] = "s{}".format, max_depth: int = 8
) -> str:
    """Return `expression` in Python syntax, with an ellipsis for subexpressions below `max_depth`."""
    if isinstance(expression, int):
        return str(expression)
    if expression.operator == "variable":
        return format_variable(expression.index)
    if not max_depth:
        return "..."
    left = format_expression(expression.left, format_variable, max_depth - 1)
    right = format_expression(expression.right, format_variable, max_depth - 1)
    if expression.operator in _INFIX_OPERATORS:
        return f"({left} {_INFIX_OPERATORS[expression.operator]} {right})".replace("+ -", "- ")
    return f"{'max' if expression.operator == 'maximum' else expression.operator}({left}, {right})"
