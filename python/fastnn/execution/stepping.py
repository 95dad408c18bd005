"""Runs one call of `Model.step`: the next time steps of some sequences, from the previous call's state."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from ..base.arrays import Array, FloatArray, convert_to_numeric
from ..base.ragged import allocate_rows, get_values
from ..data.array_source import ArraySource
from ..data.keys import INPUT_KEY
from ..graph.evaluation import evaluate_expression
from ..graph.trace import InputKey
from ..layers.trace_context import CarryMode
from ..passes.precision import resolve_precision
from .kv_cache import KVCache
from .model_functions import ModelFunctions, StepPlan
from .predictions import OutputRequest, add_offsets, allocate_outputs
from .runs import Run

type State = dict[str, Array]

_MODEL_OUTPUTS = OutputRequest()
_MAX_PLAN_COUNT = 256


def repeat_step(
    functions: ModelFunctions, x: object, state: Mapping[str, Array] | None, precision: str
) -> tuple[Array, State] | KVCache | None:
    """The native fast path. If no session takes the call, return its cache, if any, for `run_step`."""
    if type(x) is not np.ndarray:
        return None
    plan = functions.step_plans.get((precision, state is None, x.shape, x.dtype))
    if plan is None:
        return None
    names, carried_names, layout, step_counts = plan
    if state is None:
        inputs = []
    elif type(state) is dict and state.keys() == names:
        inputs = [state[name] for name in carried_names]
    else:
        return None
    cache, capacity = None, 0
    if step_counts:
        try:
            cache = KVCache(layout, state, len(x), step_counts)
        except ValueError, TypeError:  # the plan may be stale, so `run_step` decides
            return None
        inputs += cache.inputs
        capacity = cache.capacity
    session = functions.predict.run_session(("step", precision, state is None, capacity), x, *inputs)
    if session is None:
        return cache
    results = session[0]
    new_state = {} if cache is None else cache.create_state()
    for index, name in enumerate(carried_names, 1):
        new_state[name] = results[index]
    return results[0], new_state


def run_step(
    functions: ModelFunctions,
    x: Any,
    data: ArraySource,
    state: Mapping[str, Array] | None,
    precision: str,
    cache: KVCache | None,
) -> tuple[Any, State]:
    """Trace, validate and run, and record the call for `repeat_step`. `data` is read from `x`."""
    row_count = len(data)
    mode: CarryMode = "first step" if state is None else "next step"
    specialize = _MODEL_OUTPUTS.create_specializer(functions, resolve_precision(precision), mode)
    specialization = specialize(data, row_count)
    program, info = specialization.program, specialization.info
    layout, variables = info.cache_layout, data.get_variables(0, row_count, row_count)
    final_shapes = program.compute_output_shapes(variables)[len(info.shapes) :]
    shapes = dict(zip(info.carried_names, final_shapes, strict=True))
    names = [*layout.names, *shapes]
    inputs: dict[InputKey, Array] = {}
    if state is not None:
        _validate_keys(state, names)
        inputs |= {name: _read_component(name, state[name], shape) for name, shape in shapes.items()}
    predictions = allocate_outputs(Run(specialization, data, 0, row_count, 1), 0, row_count)
    step_counts = [evaluate_expression(spec.step_count, variables) for spec in layout.counters]
    if cache is None or cache.layout != layout:
        cache = KVCache(layout, state, row_count, step_counts) if step_counts else None
    if cache is not None:
        inputs |= zip(layout.names, cache.inputs, strict=True)
        variables.append(cache.capacity)
    final_values = {name: get_values(allocate_rows(shape)) for name, shape in shapes.items()}
    program.run(
        variables,
        data.create_feeds(0, row_count) | {name: (array, None) for name, array in inputs.items()},
        [*map(get_values, predictions.outputs.values()), *final_values.values()],
        seed=functions.draw_seed() if program.compiled.is_volatile else 0,
    )
    if data.has_only_input(x) and info.output_structure == "output" and not info.offsets:
        if len(functions.step_plans) >= _MAX_PLAN_COUNT:
            functions.step_plans.clear()
        plan = StepPlan(frozenset(names), info.carried_names, layout, step_counts)
        functions.step_plans[precision, state is None, x.shape, x.dtype] = plan
        key = "step", precision, state is None, 0 if cache is None else cache.capacity
        sizes = cast("list[int]", variables)  # an array is not ragged
        functions.predict.create_session(
            key, specialization, {INPUT_KEY: x, **inputs}, sizes, is_batched=False
        )
    new_state = {} if cache is None else cache.create_state()
    return add_offsets(predictions).unpack_outputs(), new_state | final_values


def _validate_keys(state: object, names: list[str]) -> None:
    if not isinstance(state, Mapping) or state.keys() != set(names):
        actual = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(
            f"state must be what the last step returned: a dict with the keys {names}, got {actual}"
        )


def _read_component(name: str, data: object, shape: tuple[int, ...]) -> FloatArray:
    array = convert_to_numeric(f"state[{name!r}]", data).astype(np.float32, copy=False)
    if array.shape != shape:
        raise ValueError(f"state[{name!r}] must have the shape {shape} for these rows, got {array.shape}")
    return array
