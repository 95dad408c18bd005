"""Converts the arguments of ops, and runs an op eagerly when it is called outside a trace."""

import functools
from collections.abc import Callable
from typing import Any, cast

from numpy.typing import ArrayLike

from ..base.trees import get_leaves, unflatten_tree
from ..graph.dim import Dim
from ..graph.eager import run_eagerly
from ..graph.nodes import Operand, Value, current_operation, format_error
from ..graph.sizes import Shape
from ..graph.trace import Trace, TraceOptions, get_active_trace, require_trace

# What ops accept: a traced value, a parameter, a size, or anything array-like.
type Tensor = Operand | Dim | ArrayLike

_EAGER_OPTIONS = TraceOptions(is_eager=True)


def convert_to_value(operand: Tensor, name: str = "x") -> Value:
    return require_trace().convert_to_value(operand, name)


def convert_to_tree(inputs: Any) -> Any:
    """Turn a list of traced values into a tuple. Any other list is a batch of samples, and stays a leaf."""
    return tuple(inputs) if isinstance(inputs, list) and inputs and isinstance(inputs[0], Operand) else inputs


def create_value_error(message: str) -> ValueError:
    """Return an error whose `message` is prefixed with the op that the user called."""
    return ValueError(format_error(message))


def convert_with_shape(name: str, operand: Tensor, shape: Shape) -> Value:
    value = convert_to_value(operand, name)
    if value.shape != shape:
        raise create_value_error(f"{name} must have the shape {shape}, got {value.shape}")
    return value


def convert_bias(bias: Tensor | None, shape: Shape) -> Value | None:
    return None if bias is None else convert_with_shape("bias", bias, shape)


def normalize_axis(shape: Shape, axis: int) -> int:
    """Return `axis` counted from the first axis of `shape`."""
    if not -len(shape) <= axis < len(shape):
        raise create_value_error(
            f"the shape {shape} has no axis {axis}: expected an axis in [{-len(shape)}, {len(shape)})"
        )
    return axis % len(shape)


def operation[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function` run eagerly outside a trace, where it returns arrays in place of values.

    A function of this package is also public as `ops.<name>`, and errors call it so.
    """
    is_builtin = str(getattr(function, "__module__", "")).startswith(f"{__package__}.")
    return _wrap_operation(function, f"ops.{function.__name__}" if is_builtin else None)


def name_operation[**Arguments, Result](
    name: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator like `operation`, for a function that errors call `name`, such as "x[...]"."""
    return lambda function: _wrap_operation(function, name)


def _wrap_operation[**Arguments, Result](
    function: Callable[Arguments, Result], name: str | None
) -> Callable[Arguments, Result]:
    def trace_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = current_operation.set(name)
        try:
            return function(*args, **kwargs)
        finally:
            current_operation.reset(token)

    @functools.wraps(function)
    def dispatch_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if get_active_trace() is None:
            return cast("Result", run_traced(Trace(_EAGER_OPTIONS), lambda: trace_call(*args, **kwargs)))
        # An op that another op calls keeps the name of the outer one.
        return (trace_call if current_operation.get() is None else function)(*args, **kwargs)

    vars(dispatch_call)["operation_name"] = name
    return dispatch_call


def run_traced(trace: Trace, function: Callable[[], object], step: int = 0) -> Any:
    """Trace and run `function`, and return its result with an array in place of each value."""
    with trace:
        result = function()
        outputs = [trace.convert_to_value(leaf) for leaf in get_leaves(result)]
    return unflatten_tree(result, run_eagerly(trace, outputs, step))
