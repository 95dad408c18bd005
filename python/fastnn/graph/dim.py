"""`Dim`, a symbolic size that behaves as its integer value in every operation, or raises.

Integer arithmetic stays symbolic. Any operation that reveals the value, such as a comparison or `int()`,
records a guard, and a Program is reused only for sizes that satisfy its guards. An operation whose result
would differ between the sequences or batches of a ragged data set raises.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from numbers import Number
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ..base.arrays import Array
from .evaluation import (
    RAGGED_ADVICE,
    EvaluatedSize,
    Guard,
    Guards,
    Predicate,
    apply_operator,
    evaluate_predicate,
    format_size,
    require_integer,
)
from .expressions import (
    INTEGER_OPERATORS,
    Expression,
    SizeOperator,
    Symbol,
    combine_expressions,
    split_offset,
)

type Size = int | Dim

_are_estimates_allowed: ContextVar[bool] = ContextVar("are_estimates_allowed", default=False)
_PACKAGE_PREFIX = __name__.partition(".")[0] + "."
_IDENTITY_ELEMENTS = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


@contextmanager
def allow_estimates() -> Iterator[None]:
    """Order batch totals by their estimates. Only for choosing between algorithms with the same result."""
    token = _are_estimates_allowed.set(True)
    try:
        yield
    finally:
        _are_estimates_allowed.reset(token)


def _is_called_by_library() -> bool:
    """Return whether fastnn's own code, and not the user's, is operating on a `Dim`.

    The library compares and prints whole shapes: to it, ragged sizes are equal if they are for every row.
    User code expects an integer. Both reach `Dim` through Python's operators, such as tuple comparison, so
    only the calling frame tells them apart.
    """
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE_PREFIX)


def get_expression(size: Size) -> Expression:
    return size.expression if isinstance(size, Dim) else operator.index(size)


def get_traced_value(size: Size) -> EvaluatedSize:
    return size.traced_value if isinstance(size, Dim) else operator.index(size)


def combine_sizes(size_operator: SizeOperator, left: Size, right: Size) -> Size:
    operands: tuple[Expression, Expression]
    if isinstance(right, Dim):
        guards, operands = right.guards, (get_expression(left), right.expression)
        left_value, right_value = get_traced_value(left), right.traced_value
    elif not isinstance(left, Dim):
        return INTEGER_OPERATORS[size_operator](operator.index(left), operator.index(right))
    elif right == _IDENTITY_ELEMENTS.get(size_operator):
        return left
    else:
        left_value, right_value = left.traced_value, operator.index(right)
        guards, operands = left.guards, (left.expression, right_value)
    expression = combine_expressions(size_operator, *operands)
    if isinstance(expression, int):
        return expression
    value = apply_operator(size_operator, left_value, right_value)
    if not expression.is_ragged and isinstance(value, np.ndarray):  # the ragged terms cancelled
        value = int(value[0])
    return Dim(expression, value, guards)


def _get_guards(left: Size, right: Size) -> Guards:
    dim = left if isinstance(left, Dim) else right
    assert isinstance(dim, Dim)
    return dim.guards


def compare_sizes(predicate: Predicate, left: Size, right: Size) -> bool:
    """Evaluate `predicate`, and record a guard unless the result is the same for all sizes."""
    left_expression, right_expression = get_expression(left), get_expression(right)
    left_base, left_offset = split_offset(left_expression)
    right_base, right_offset = split_offset(right_expression)
    if left_base == right_base:
        return evaluate_predicate(predicate, left_offset, right_offset)
    result = evaluate_predicate(predicate, get_traced_value(left), get_traced_value(right))
    _get_guards(left, right)[Guard(predicate, left_expression, right_expression)] = result
    return result


def _is_less(left: Size, right: Size) -> bool:
    if _are_estimates_allowed.get():
        return compare_sizes("estimate_less", left, right)
    if not compare_sizes("maybe_less", left, right):
        return False
    if not compare_sizes("less", left, right):
        raise ValueError(_format_ambiguity(left, "is less than", right))
    return True


def _is_equal(left: Size, right: Size) -> bool:
    if compare_sizes("equal", left, right):
        return True
    if not _is_called_by_library() and compare_sizes("maybe_equal", left, right):
        raise ValueError(_format_ambiguity(left, "equals", right))
    return False


def _format_ambiguity(left: Size, relation: str, right: Size) -> str:
    return (
        f"whether the size {left!r} {relation} {right!r} differs from sequence to sequence, or from batch "
        f"to batch. {RAGGED_ADVICE}"
    )


def _divide_sizes(left: Size, right: Size) -> Size:
    """Return `left // right` with a positive divisor, which the runtime requires."""
    if right > 0:
        return combine_sizes("divide", left, right)
    if right < 0:
        return combine_sizes("divide", -left, -right)
    raise ZeroDivisionError(f"cannot divide the size {left!r} by zero")


def _compute_remainder(left: Size, right: Size) -> Size:
    return left - _divide_sizes(left, right) * right


_SYMBOLIC_OPERATORS: dict[Callable[..., object], Callable[[Size, Size], object]] = {
    operator.add: partial(combine_sizes, "add"),
    operator.sub: partial(combine_sizes, "subtract"),
    operator.mul: partial(combine_sizes, "multiply"),
    operator.floordiv: _divide_sizes,
    operator.mod: _compute_remainder,
    divmod: lambda left, right: (_divide_sizes(left, right), _compute_remainder(left, right)),
    operator.eq: _is_equal,
    operator.ne: lambda left, right: not _is_equal(left, right),
    operator.lt: _is_less,
    operator.gt: lambda left, right: _is_less(right, left),
    operator.le: lambda left, right: not _is_less(right, left),
    operator.ge: lambda left, right: not _is_less(left, right),
}
_UFUNC_OPERATORS: dict[np.ufunc, Callable[..., object]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.greater: operator.gt,
    np.less_equal: operator.le,
    np.greater_equal: operator.ge,
}


def _specialize_operand(operand: object) -> object:
    return operator.index(operand) if isinstance(operand, Dim) else operand


def _apply_to_number(function: Callable[..., object], left: Any, right: Any) -> Any:
    """Apply `function` to a `Dim` and a number or array, symbolically where that is exact."""
    symbolic = _SYMBOLIC_OPERATORS.get(function)
    other = right if isinstance(left, Dim) else left
    if symbolic is not None and isinstance(other, np.int64):  # narrower integers wrap around
        result = symbolic(*(size if isinstance(size, Dim) else int(size) for size in (left, right)))
        return np.bool(result) if isinstance(result, bool) else result
    if not isinstance(other, (Number, Dim, np.generic, np.ndarray)):
        return NotImplemented
    return function(_specialize_operand(left), _specialize_operand(right))


def _create_method(function: Callable[..., object], *, is_reflected: bool = False) -> Callable[..., Any]:
    symbolic = _SYMBOLIC_OPERATORS.get(function)

    def apply_method(dim: Dim, other: Any) -> object:
        left, right = (other, dim) if is_reflected else (dim, other)
        if symbolic is not None and isinstance(other, (int, Dim)):
            return symbolic(left, right)
        return _apply_to_number(function, left, right)

    return apply_method


def _create_method_pair(function: Callable[..., object]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _create_method(function), _create_method(function, is_reflected=True)


type _Arithmetic = Callable[[Dim, Size], Size]
type _Comparison = Callable[[Dim, Dim | float], bool]


class Dim:
    """A size with the formula `expression`, which had `traced_value` in the trace that owns `guards`."""

    __slots__ = ("expression", "guards", "traced_value")

    def __init__(self, expression: Symbol, traced_value: EvaluatedSize, guards: Guards) -> None:
        self.expression = expression
        self.traced_value = traced_value
        self.guards = guards

    __add__: ClassVar[_Arithmetic] = _create_method(operator.add)
    __sub__: ClassVar[_Arithmetic] = _create_method(operator.sub)
    __mul__: ClassVar[_Arithmetic] = _create_method(operator.mul)
    __floordiv__: ClassVar[_Arithmetic] = _create_method(operator.floordiv)
    __mod__: ClassVar[_Arithmetic] = _create_method(operator.mod)
    __radd__: ClassVar[_Arithmetic] = _create_method(operator.add, is_reflected=True)
    __rsub__: ClassVar[_Arithmetic] = _create_method(operator.sub, is_reflected=True)
    __rmul__: ClassVar[_Arithmetic] = _create_method(operator.mul, is_reflected=True)
    __rfloordiv__: ClassVar[_Arithmetic] = _create_method(operator.floordiv, is_reflected=True)
    __rmod__: ClassVar[_Arithmetic] = _create_method(operator.mod, is_reflected=True)
    __lt__: ClassVar[_Comparison] = _create_method(operator.lt)
    __gt__: ClassVar[_Comparison] = _create_method(operator.gt)
    __le__: ClassVar[_Comparison] = _create_method(operator.le)
    __ge__: ClassVar[_Comparison] = _create_method(operator.ge)
    __eq__, __ne__ = _create_method(operator.eq), _create_method(operator.ne)
    __divmod__, __rdivmod__ = _create_method_pair(divmod)
    __truediv__, __rtruediv__ = _create_method_pair(operator.truediv)
    __pow__, __rpow__ = _create_method_pair(operator.pow)
    __lshift__, __rlshift__ = _create_method_pair(operator.lshift)
    __rshift__, __rrshift__ = _create_method_pair(operator.rshift)
    __and__, __rand__ = _create_method_pair(operator.and_)
    __or__, __ror__ = _create_method_pair(operator.or_)
    __xor__, __rxor__ = _create_method_pair(operator.xor)

    def __neg__(self) -> Size:
        return combine_sizes("multiply", self, -1)

    def __pos__(self) -> Dim:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __abs__(self) -> Size:
        return combine_sizes("maximum", self, -self)

    def __invert__(self) -> Size:
        return -self - 1

    def __round__(self, digit_count: int | None = None) -> Size:
        return self if digit_count is None else round(int(self), digit_count)

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __index__(self) -> int:
        value = require_integer(self.traced_value)
        compare_sizes("equal", self, value)
        return value

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        if isinstance(self.traced_value, int):
            compare_sizes("same_repr", self, self.traced_value)
        return format_size(self.traced_value)

    def __format__(self, specification: str) -> str:
        if not isinstance(self.traced_value, int) and _is_called_by_library():
            return repr(self)
        return format(int(self), specification)

    def __str__(self) -> str:
        return format(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        """Pass a Python integer to NumPy, which promotes it differently from an int64 array."""
        if ufunc in _UFUNC_OPERATORS and method == "__call__" and not options:
            scalars = [item[()] if isinstance(item, np.ndarray) else item for item in inputs]
            if any(isinstance(item, np.int64) for item in scalars):
                return _apply_to_number(_UFUNC_OPERATORS[ufunc], *scalars)
        return getattr(ufunc, method)(*map(_specialize_operand, inputs), **options)
