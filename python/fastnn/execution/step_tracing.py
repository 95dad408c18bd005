"""Traces the user's own step until the trace stands for every call, or rejects the step's side effects."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..graph.compile import compute_structure_key
from ..graph.nodes import Value
from ..graph.trace import Trace
from ..layers.base import get_built_layers
from .mutation_guard import MutationGuard, find_changed_names

# Each call of `value_and_grad` on a model that is not built yet costs one trace.
_MAX_TRACE_COUNT = 16
_CONVERSION_ADVICE = (
    "A compiled step runs its Python code only while it is traced, when its arrays and numbers have no "
    "values yet. Return a value to inspect it, and select with ops.where in place of if. To use an argument "
    "as a Python number, list it in static_argnames of jit"
)


class TracedCall[Info](NamedTuple):
    trace: Trace
    outputs: Sequence[Value]
    info: Info
    guard: MutationGuard | None  # that has recorded the trace

    def compute_key(self) -> object:
        return compute_structure_key(self.trace, self.outputs, callable)


def trace_repeatable_step[Info](trace_once: Callable[[], TracedCall[Info]]) -> TracedCall[Info]:
    """Return a trace that has neither built a layer nor changed a Python object.

    A step with code that might change one is traced once more. A temporary or idempotent change passes.
    """
    first = _trace_with_built_layers(trace_once)
    if first.guard is None or not first.guard.covers_step_writes or first.guard.fingerprint is None:
        return first
    snapshot, fingerprint = first.guard.snapshot, first.guard.fingerprint
    second = trace_once()
    if first.guard.fingerprint != fingerprint or first.compute_key() != second.compute_key():
        names = ", ".join(map(repr, find_changed_names(snapshot))) or "a Python object"
        raise RuntimeError(
            f"the compiled step changes {names}, but its Python code runs only while it is traced, and not "
            "at every call. Return the value and store it outside the step, or keep the state in a Parameter "
            "and update it with assign"
        )
    return second


def _trace_with_built_layers[Info](trace_once: Callable[[], TracedCall[Info]]) -> TracedCall[Info]:
    """A step may list the parameters of a model before the call that builds it, so that trace is repeated."""
    for _ in range(_MAX_TRACE_COUNT):
        built_count = _count_built_layers()
        try:
            call = trace_once()
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            if _count_built_layers() > built_count:
                continue
            if "Value" in str(error) or "traced value" in str(error):
                error.add_note(_CONVERSION_ADVICE)
            raise
        if _count_built_layers() == built_count:
            return call
    raise RuntimeError(
        f"the compiled step creates a new {type(get_built_layers()[-1]).__name__} at every call, whose "
        "weights would never be trained: create the layer outside the step"
    )


def _count_built_layers() -> int:
    return len({layer for layer in get_built_layers() if layer.parameters()})
