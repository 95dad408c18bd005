"""Checks gradients against finite differences."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from .. import ops
from ..base.arrays import Array
from ..base.ragged import convert_to_numeric_rows, get_values, replace_values, unpack_rows
from ..base.trees import flatten_tree, format_path, get_leaves, map_paths
from ..graph.trace import Trace, TraceOptions
from ..layers.base import Layer
from ..ops.calling import convert_to_value, run_traced
from .value_and_grad import value_and_grad

# In float32 no one step size suits all functions: a large one crosses kinks, and rounding dominates a small
# one.
_STEP_SIZES = (1e-2, 3e-3, 1e-3, 3e-2, 3e-4, 1e-4)


def check_gradients(
    function: Callable[..., Any], *inputs: Any, tolerance: float = 1e-2, sample_count: int = 12
) -> float:
    """Raise AssertionError unless the gradients of `function(*inputs)` agree with finite differences.

    `function` is a layer, a model, a loss, a custom op or any function of ops. Each input of floats is
    checked, and each trainable parameter of a layer, at `sample_count` random indices. Errors are relative to
    the largest gradient of the same array, and the largest is returned. Pass labels and tokens as integers.

    >>> import numpy as np, fastnn as nn
    >>> nn.check_gradients(nn.Dense(3), np.ones((2, 4))) < 1e-3
    True
    """
    generator = np.random.default_rng(0)
    input_rows = {
        path: convert_to_numeric_rows(format_path("inputs", path), leaf)
        for path, leaf in flatten_tree((*inputs, None)).items()
    }
    float_inputs = {
        path: replace_values(rows, get_values(rows).astype(np.float32))
        for path, rows in input_rows.items()
        if get_values(rows).dtype.kind == "f"
    }

    def call_function(current: dict[Any, Any]) -> Any:
        return function(*map_paths(current.get, (*inputs, None))[:-1])

    def get_float_inputs() -> dict[Any, Any]:
        return {path: unpack_rows(rows) for path, rows in float_inputs.items()}

    def compute_outputs() -> list[Any]:
        return get_leaves(
            run_traced(
                Trace(TraceOptions(seed=0)),
                lambda: call_function({path: convert_to_value(x) for path, x in get_float_inputs().items()}),
            )
        )

    output_rows = [convert_to_numeric_rows("an output", output) for output in compute_outputs()]
    upstream = [
        replace_values(rows, generator.standard_normal(get_values(rows).shape)) for rows in output_rows
    ]
    parameters = function.trainable_parameters() if isinstance(function, Layer) else {}
    if not float_inputs and not parameters:
        raise ValueError(
            f"there is nothing to check: none of the {len(inputs)} inputs holds floats, and function has no "
            "parameters"
        )

    def project_outputs(arguments: tuple[Any, Any]) -> Any:
        pairs = zip(get_leaves(call_function(arguments[0])), upstream, strict=True)
        return reduce(ops.add, (ops.sum(output * unpack_rows(weights)) for output, weights in pairs))

    def evaluate_projection() -> float:
        pairs = zip(compute_outputs(), upstream, strict=True)
        return sum(
            float(np.vdot(get_values(convert_to_numeric_rows("an output", y)), get_values(weights)))
            for y, weights in pairs
        )

    _, (input_gradients, parameter_gradients) = value_and_grad(project_outputs, seed=0)(
        (get_float_inputs(), parameters)
    )
    cases = [
        (format_path("inputs", path), get_values(rows), input_gradients[path], lambda: None)
        for path, rows in float_inputs.items()
    ]
    cases += [
        (name, parameter.memory, parameter_gradients[name], parameter.mark_modified)
        for name, parameter in parameters.items()
    ]
    max_error = 0.0
    for name, values, gradient, mark_modified in cases:
        analytic = get_values(convert_to_numeric_rows(name, gradient))
        for flat_index in generator.permutation(values.size)[:sample_count].tolist():
            index = np.unravel_index(flat_index, values.shape)
            max_error = max(
                max_error,
                _compute_error(
                    name,
                    analytic,
                    index,
                    _iter_slopes(evaluate_projection, values, index, mark_modified),
                    tolerance,
                ),
            )
    return max_error


def _compute_error(
    name: str, analytic: Array, index: Any, slopes: Iterator[float], tolerance: float
) -> float:
    """Return the relative error of the finite difference that agrees best."""
    errors = {}
    for slope in slopes:
        errors[slope] = abs(slope - analytic[index]) / max(np.abs(analytic).max(), abs(slope), 1e-3)
        if errors[slope] <= tolerance / 10:
            break
    slope = min(errors, key=errors.__getitem__)
    if not errors[slope] <= tolerance:
        raise AssertionError(
            f"the gradient of {name} at {list(map(int, index))} is {analytic[index]:.6g}, but finite "
            f"differences give {slope:.6g}"
        )
    return float(errors[slope])


def _iter_slopes(
    evaluate: Callable[[], float], values: Array, index: Any, mark_modified: Callable[[], None]
) -> Iterator[float]:
    original = float(values[index])

    def evaluate_at(value: float) -> tuple[float, float]:
        try:
            values[index] = value
            mark_modified()
            return float(values[index]), evaluate()
        finally:
            values[index] = original
            mark_modified()

    for step in _STEP_SIZES:
        (left, low), (right, high) = (
            evaluate_at(original + side * step * max(abs(original), 1)) for side in (-1, 1)
        )
        yield (high - low) / (right - left)
