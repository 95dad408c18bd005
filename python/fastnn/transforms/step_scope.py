"""Makes a call of `value_and_grad` in a compiled step act as the eager call would."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..base.trees import get_leaves
from ..graph.nodes import current_owners
from ..graph.program import RandomSource
from ..graph.trace import get_active_trace, require_trace
from ..layers.trace_context import get_trace_context


class RandomSources:
    """A context of a trace: the seed of the step itself, and that of each seeded call of `value_and_grad`."""

    def __init__(self) -> None:
        self.sources: list[RandomSource] = []  # empty if `fit` seeds the whole step
        # By seed. They outlive the trace, so that no two runs draw the same numbers.
        self.call_indices: dict[int, Iterator[int]] = {}

    def add_source(self, seed: int | None, call_indices: Iterator[int] | None) -> int:
        """Return the index of the source for one call. `call_indices` is None if the step has created it."""
        if seed is None or not self.sources:
            return 0
        self.sources.append((seed, call_indices or self.call_indices.setdefault(seed, itertools.count())))
        return len(self.sources) - 1


def is_tracing_step() -> bool:
    """Whether the running code is the step's own, and neither a layer's nor a differentiated function's."""
    trace = get_active_trace()
    return (
        trace is not None
        and trace.options.is_step
        and not trace.is_differentiating
        and current_owners.get()[-1] is None
    )


@contextmanager
def open_step_scope(
    call_function: Callable[[], object], first: object, seed: int | None, call_indices: Iterator[int] | None
) -> Iterator[None]:
    """Give a call in the step's own code separate loss terms, frozen parameters and random numbers.

    An empty `first` argument is an error, unless `call_function` builds layers for the next trace.
    """
    if not is_tracing_step():
        yield
        return
    trace, context = require_trace(), get_trace_context()
    outer_terms, context.loss_terms, context.penalties = (context.loss_terms, context.penalties), [], {}
    try:
        with trace.open_gradient_scope(trace.get_context(RandomSources).add_source(seed, call_indices)):
            if not get_leaves(first):
                with suppress(LookupError):  # for a parameter that is not in `first` yet
                    call_function()
            yield
    finally:
        context.loss_terms, context.penalties = outer_terms
