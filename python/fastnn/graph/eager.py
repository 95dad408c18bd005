"""Runs a trace once on arrays, and reuses the compiled graph for later traces of the same structure."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.arrays import check_values
from ..base.lru_cache import LRUCache
from ..base.ragged import Ragged, allocate_rows, get_values, locate_errors, unpack_rows
from .compile import CompiledGraph, compile_trace, compute_structure_key
from .nodes import Value
from .program import Program
from .trace import LeafSource, Trace

# Each entry also has the constants that `derive` added. The functions of custom ops are referenced weakly,
# since they may capture a model. The nodes of the running trace keep them alive.
_eager_cache: LRUCache[tuple[CompiledGraph, list[LeafSource]]] = LRUCache(32)


def run_eagerly(
    trace: Trace,
    outputs: Sequence[Value],
    step: int = 0,
    derive: Callable[[], Sequence[Value]] = tuple,
    purpose: Hashable = None,
) -> list[Any]:
    """Run a `trace` that has no inputs, and return an array or a list of sequences for each output.

    `derive` traces further outputs, such as gradients. It is not called on a cache hit, so they must depend
    only on the structure of the trace and on `purpose`.
    """

    def compile_entry() -> tuple[CompiledGraph, list[LeafSource]]:
        leaf_count = len(trace.leaves)
        with trace:
            derived = derive()
        compiled = compile_trace(trace, [*outputs, *derived])
        if compiled.functions:
            compiled = replace(compiled, functions=list(map(weakref.proxy, compiled.functions)))
        return compiled, list(trace.leaves.values())[leaf_count:]

    variables = trace.variable_values
    key = (purpose, compute_structure_key(trace, outputs, weakref.ref))
    program = Program(
        trace,
        *_eager_cache.get_or_create(key, compile_entry, lambda entry: entry[0].accepts_sizes(variables)),
    )
    for source, limit in program.constraints:
        if isinstance(source, np.ndarray | Ragged):
            with locate_errors(source):
                check_values("an array", get_values(source), limit)
    results = [allocate_rows(shape) for shape in program.compute_output_shapes(variables)]
    program.run(variables, {}, list(map(get_values, results)), seed=trace.seed, first_step=step)
    return list(map(unpack_rows, results))
