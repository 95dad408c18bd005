"""Creates indices, and validates the user's before a kernel reads or writes at them."""

import operator
from numbers import Integral

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..graph.dim import Dim, Size
from ..graph.dtypes import MAX_EXACT_FLOAT32, MAX_INT32, DType
from ..graph.nodes import Op, Value, format_error
from ..graph.op import OpKind, ResultRange
from ..graph.sizes import count_elements, get_example_size, is_any_below, is_ragged
from .calling import convert_to_value, create_value_error, operation
from .casts import CAST_TO_FLOAT32, cast_to_int32
from .repeated_calls import cache_eager_calls

ARANGE = Op(
    "arange", OpKind.SCAN, "", attributes="start step", joins_from=None, result_range=ResultRange.INTEGER
)
# y = base * bound + x, for an x in [0, bound). With `wraps`, a negative x counts from `bound`.
# In an error, `subject` precedes the index and `domain` precedes the bound.
RESOLVE_INDICES = Op(
    "resolve_indices",
    OpKind.EMBEDDING,
    "x|integers base?",
    attributes="bound wraps subject domain",
    dtypes=dict.fromkeys(("integers", "base", "y"), DType.INT32),
    gradient=lambda *_: {},
    joins_from=None,
)


def _validate_indices(indices: Value, bound: Size, base: Value | None, **attributes: object) -> Value:
    shape = indices.shape
    view = (shape[0], count_elements(shape[1:]), 1) if is_ragged(bound) else (1, count_elements(shape), 1)
    # A cast would round a fraction down, so the kernel converts floats itself where they are exact.
    if indices.get_producer(CAST_TO_FLOAT32) or get_example_size(bound) >= MAX_EXACT_FLOAT32:
        inputs = {"integers": cast_to_int32(indices), "base": base}
    else:
        inputs = {"x": indices, "base": base}
    return RESOLVE_INDICES.apply(view, inputs, bound=bound, **attributes).view(shape)


def resolve_indices(indices: Value, length: Size, axis: int, base: Value | None = None) -> Value:
    """Return `indices` into the user's `axis` as int32 in `[0, length)`, plus `base * length`.

    If `length` is ragged, `indices` must have a row for each sequence.
    """
    subject, domain = format_error("index"), f"axis {axis} of size "
    return _validate_indices(indices, length, base, wraps=True, subject=subject, domain=domain)


def resolve_labels(labels: Value, noun: str, count_name: str, count: Size) -> Value:
    """Return `labels` as int32 in `[0, count)`. Errors call one a `noun`, and the bound `count_name`."""
    return _validate_indices(
        labels, count, None, wraps=False, subject=format_error(noun), domain=f"{count_name}="
    )


def validate_size(name: str, size: object) -> Size:
    """Return `size` if it is a positive integer, or a symbolic size that is the same for every row."""
    if not isinstance(size, Dim):
        return validate_integer(format_error(name), size, 1, MAX_INT32 + 1)
    if is_ragged(size) or is_any_below(size, 1):
        raise create_value_error(f"{name} must be one positive integer for all rows, got {size!r}")
    return size


@cache_eager_calls(tensor_count=0)
@operation
def arange(start: Size | float, stop: Size | float | None = None, step: float = 1) -> Value:
    """The numbers from `start` up to, but excluding, `stop`, `step` apart. `arange(n)` is `arange(0, n)`."""
    start, stop = (0, start) if stop is None else (start, stop)
    arguments = {"start": start, "stop": stop, "step": step}
    for name, number in arguments.items():
        if not isinstance(number, Dim):
            validate_float(format_error(name), number, -MAX_INT32, MAX_INT32 + 1)
        elif is_ragged(number):
            raise create_value_error(
                f"{name} is {number!r}, the lengths of different sequences, expected one size: use "
                "ops.get_positions"
            )
    if step == 0 or (start >= stop if step > 0 else start <= stop):
        raise create_value_error(f"expected at least one value, got start={start}, {stop=} and {step=}")
    if not all(isinstance(number, Integral) for number in arguments.values()):
        validate_size("the number of values", int(np.ceil((stop - start) / step)))
        return convert_to_value(np.arange(float(start), float(stop), float(step)))
    first, end = (size if isinstance(size, Dim) else int(size) for size in (start, stop))
    stride = operator.index(step)  # type: ignore[arg-type]
    count = count_steps(first, end, stride)
    return ARANGE.apply((validate_size("the number of values", count),), {}, start=first, step=stride)


def count_steps(start: Size, stop: Size, step: int) -> Size:
    """Return `len(range(start, stop, step))`, or a number below 1 if the range is empty."""
    return ((stop - start if step > 0 else start - stop) + (abs(step) - 1)) // abs(step)
