"""Which input sizes an ONNX file leaves free, and the run-time checks that it makes on them.

A trace is valid only for the sizes that satisfy its guards. So each guard either holds for all sizes, or
fixes an axis in the input's declared shape, or becomes a check in the file.
"""

import math
from collections.abc import Mapping, Sequence

from ...graph.dim import get_expression
from ...graph.evaluation import Guard, Guards, are_guards_satisfied
from ...graph.expressions import Expression, Symbol, combine_expressions, fold_expression, format_expression
from ...graph.nodes import Value
from ...graph.sizes import get_example_size
from ...graph.trace import Trace
from .builder import Builder

type _Bounds = tuple[float, float]

# Every ordinary product of strides divides this, so adding it to a size preserves divisibility guards.
_SIZE_INCREMENT = 2**12 * 3**4 * 5**3 * 7**2 * 11 * 13


def find_free_axes(trace: Trace, input_names: Mapping[Value, str]) -> dict[int, tuple[str, int]]:
    """Return the input name and axis of each size variable that no equality guard fixes."""
    sizes = list(map(get_example_size, trace.variables))
    equalities = [
        (guard, True) for guard, result in trace.guards.items() if result and guard.predicate == "equal"
    ]

    def can_grow(indices: Sequence[int]) -> bool:
        grown = [size + _SIZE_INCREMENT * (index in indices) for index, size in enumerate(sizes)]
        return are_guards_satisfied(equalities, grown)

    if not can_grow([0]):
        raise ValueError(
            "export_onnx: the model uses the number of rows, x.shape[0], as a plain number, so the file "
            f"would take no other batch size than {sizes[0]}. Use ops.mean to divide by it"
        )
    step_indices = range(1, len(sizes))
    groups = [[index] for index in step_indices] + [
        [other for other in step_indices if sizes[other] == sizes[index]] for index in step_indices
    ]
    free_indices = {0}.union(*filter(can_grow, groups))
    axes = {
        get_expression(size): (name, axis)
        for leaf, name in input_names.items()
        for axis, size in enumerate(leaf.shape)
    }
    return {index: axes[trace.variables[index].expression] for index in sorted(free_indices)}


def find_size_violations(add: Builder, guards: Guards, input_names: Sequence[str]) -> dict[str, str]:
    """Return the conditions on the free sizes, in the form that `Builder.add_checks` takes."""
    violations = {}
    row_source = add.free_axes[0][0]
    for name in input_names:
        if name != row_source:
            is_equal = add("Equal", *(add("Shape", source, start=0, end=1) for source in (name, row_source)))
            violations[add("Not", is_equal)] = f"{name}.shape[0] == {row_source}.shape[0]"

    def format_variable(index: int) -> str:
        return "{}.shape[{}]".format(*add.free_axes[index])

    bounds: dict[Expression, _Bounds] = {}
    for guard, expected in guards.items():
        left, right = add.specialize_size(guard.left), add.specialize_size(guard.right)
        is_equality = guard.predicate.endswith("equal")
        if (
            guard.predicate == "same_repr"
            or _has_constant_result(is_equality, combine_expressions("subtract", left, right), bounds)
            or (is_equality and not expected and _is_broadcast(guards, guard))
        ):
            continue
        result = add("Equal" if is_equality else "Less", *map(add.compute_expression, (left, right)))
        symbol = (("!=", "==") if is_equality else (">=", "<"))[expected]
        condition = f" {symbol} ".join(format_expression(side, format_variable) for side in (left, right))
        violations[add("Not", result) if expected else result] = condition
    return violations


def _has_constant_result(is_equality: bool, difference: Expression, cache: dict[Expression, _Bounds]) -> bool:
    """Return whether `difference == 0`, or else `difference < 0`, provably has one result for all sizes."""
    low, high = _compute_bounds(difference, cache)
    return high < 0 or low == high or (low > 0 if is_equality else low >= 0)


def _is_broadcast(guards: Guards, guard: Guard) -> bool:
    """Return whether a side of `guard` was broadcast as a size of 1, which is valid against a 1 too."""
    return any(guards.get(Guard("equal", side, 1)) for side in (guard.left, guard.right))


def _compute_bounds(expression: Expression, cache: dict[Expression, _Bounds]) -> _Bounds:
    """Return a lower and an upper bound of `expression`, by interval arithmetic. Every size is at least 1."""

    def get_leaf_bounds(leaf: Expression) -> _Bounds:
        return (leaf, leaf) if isinstance(leaf, int) else (1, math.inf)

    def combine_bounds(symbol: Symbol, left: _Bounds, right: _Bounds) -> _Bounds:
        low, high = _combine_intervals(symbol, left, right)
        # a - max(b, c) is min(a - b, a - c), in which terms cancel for a clamped slice such as x[:, -1:].
        if (
            symbol.operator == "subtract"
            and isinstance(clamp := symbol.right, Symbol)
            and clamp.operator == "maximum"
        ):
            for operand, other in ((clamp.left, clamp.right), (clamp.right, clamp.left)):
                if isinstance(difference := combine_expressions("subtract", symbol.left, operand), int):
                    return max(low, min(difference, left[0] - cache[other][1])), min(high, difference)
        return low, high

    return fold_expression(expression, get_leaf_bounds, combine_bounds, cache)


def _combine_intervals(symbol: Symbol, left: _Bounds, right: _Bounds) -> _Bounds:
    (low, high), (right_low, right_high) = left, right
    match symbol.operator, symbol.right:
        case "add", _:
            return low + right_low, high + right_high
        case "subtract", _:
            return low - right_high, high - right_low
        case "maximum", _:
            return max(low, right_low), max(high, right_high)
        case "multiply", int(factor):
            return min(low * factor, high * factor), max(low * factor, high * factor)
        case "multiply", _ if min(low, right_low) > 0:
            return low * right_low, high * right_high
        case "divide", int(divisor):
            return low if math.isinf(low) else low // divisor, high if math.isinf(high) else high // divisor
    return -math.inf, math.inf
