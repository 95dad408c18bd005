"""Runs compiled graphs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..base.arrays import Array, FloatArray, ValueConstraint
from ..base.ragged import Ragged, get_values
from .compile import CompiledGraph, compile_trace
from .evaluation import SizeValue, evaluate_expression
from .nodes import Value
from .parameter import Parameter, versions
from .trace import InputKey, MutableInput, Residual, Trace, is_input_key
from .weight_cache import get_weight_identity

# An array of rows, and the order in which steps take them, unless they take them in sequence.
type Feed = tuple[Array, Array | None]
# A seed and the step numbers of successive runs, or None for a new seed in each run.
type RandomSource = tuple[int, Iterator[int]] | None


class DivergenceError(FloatingPointError):
    """Training gave a loss or a weight that is not finite."""


class RunResult(NamedTuple):
    step_count: int  # fewer than requested only if the last of them diverged
    has_diverged: bool  # an update gave a value that is not finite
    # For the feeds, then each call: seconds, FLOPs a step, threads, and all steps' parallel
    # phases as (tasks, threads requested, seconds).
    profile: list[tuple[float, float, int, list[tuple[int, int, float]]]]


class Program:
    """A compiled graph, bound to the parameters and arrays that it was traced on."""

    def __init__(self, trace: Trace, compiled: CompiledGraph, constants: Sequence[Any] = ()) -> None:
        """`constants` are the sources of the leaves that `compiled` has beyond those of `trace`."""
        self.compiled = compiled
        sources: list[Any] = [*trace.leaves.values(), *constants]
        self._state_sources: list[Parameter | MutableInput] = [sources[leaf] for leaf in compiled.states]
        self.states = [source for source in self._state_sources if isinstance(source, Parameter)]
        self.written = [source for leaf in compiled.written if isinstance(source := sources[leaf], Parameter)]
        if not all(parameter.is_allocated for parameter in self.states):
            # `fit` also keeps a snapshot of each parameter that it trains.
            allocations = (*self.states, *(parameter for parameter in self.written if parameter.trainable))
            _native.require_memory(
                sum(parameter.get_validated_size() for parameter in allocations),
                "the weights and their training state",
            )
        self.constraints: list[tuple[Any, ValueConstraint]] = [
            (trace.leaves[leaf], constraint) for leaf, constraint in trace.constraints if leaf in trace.leaves
        ]
        self._cached_weights: list[Parameter] = [sources[leaf] for leaf in compiled.fixed]
        self._weight_identities = list(map(get_weight_identity, self._cached_weights))
        self._feeds = [_convert_feed_source(sources[leaf]) for leaf in compiled.feeds]
        self.reads_residuals = any(is_residual for _, is_residual in self._feeds)

    @classmethod
    def from_trace(cls, trace: Trace, outputs: Sequence[Value]) -> Program:
        return cls(trace, compile_trace(trace, outputs))

    def compute_output_shapes(self, variables: Sequence[SizeValue] = ()) -> list[tuple[Any, ...]]:
        return [
            tuple([evaluate_expression(term, variables) for term in shape]) for shape in self.compiled.shapes
        ]

    def run(
        self,
        variables: Sequence[SizeValue],
        inputs: Mapping[InputKey, Feed],
        results: Sequence[FloatArray],
        *,
        steps: int = 1,
        is_chained: bool = False,
        seed: int = 0,
        first_step: int = 0,
        profile: bool = False,
    ) -> RunResult:
        """Run `steps` steps. Each reads the next rows of `inputs` and writes the next slice of `results`.

        An array in `variables` holds every step's values in order: its row count or its sequence lengths.
        If `is_chained`, the inputs of a step may be results of the previous step.
        """
        sizes = [[size] if isinstance(size, int) else size.tolist() for size in variables]
        feeds = [
            (source, None, is_residual) if isinstance(source, np.ndarray) else (*inputs[source], is_residual)
            for source, is_residual in self._feeds
        ]
        states = [
            source.memory if isinstance(source, Parameter) else inputs[source.key][0]
            for source in self._state_sources
        ]
        are_steps_independent = not (is_chained or self.compiled.written or self.compiled.functions)
        try:
            return RunResult(
                *self.compiled.native.run(
                    sizes,
                    states,
                    feeds,
                    results,
                    steps,
                    are_steps_independent,
                    seed,
                    first_step,
                    self._get_weight_versions(),
                    profile,
                    self.compiled.call_back,
                )
            )
        finally:
            for parameter in self.written:
                parameter.mark_modified()

    def create_session(
        self, batch_sizes: Sequence[int], sizes: Sequence[int], inputs: Mapping[InputKey, Array]
    ) -> _native.Session:
        """Return a native session that runs one step for each of `batch_sizes`, on arrays like `inputs`.

        `sizes` are the variables after the batch size.
        """
        if self.written or self.compiled.functions:
            raise ValueError(
                f"the program writes {len(self.written)} parameters and calls "
                f"{len(self.compiled.functions)} Python functions, expected neither in a session: use `run`"
            )
        shapes = self.compute_output_shapes([batch_sizes[0], *sizes])
        return self._bind_session(
            len(batch_sizes),
            [batch_sizes, *([size] for size in sizes)],
            inputs,
            (),
            [(source, constraint) for source, constraint in self.constraints if is_input_key(source)],
            [(sum(batch_sizes), *shape[1:]) for shape in shapes],
        )

    def create_step_session(
        self,
        variables: Sequence[SizeValue],
        inputs: Mapping[InputKey, Array],
        table_keys: Sequence[InputKey],
        constraints: Sequence[tuple[InputKey | Array, ValueConstraint | None]],
        random_sources: Sequence[RandomSource],
    ) -> _native.StepSession:
        """Return a native session that runs one step on arrays like `inputs`, and may write parameters.

        It reads the inputs in `table_keys` from its coefficient tables. The constraint None requires finite
        values.
        """
        sizes = [[size] if isinstance(size, int) else size.tolist() for size in variables]
        shapes, compiled = self.compute_output_shapes(variables), self.compiled
        return _native.StepSession(
            self._bind_session(1, sizes, inputs, table_keys, constraints, shapes),
            [parameter.stamp for parameter in self.written],
            versions,
            [source for source in random_sources if source or compiled.is_volatile],
            compiled.random_source_indices if compiled.is_volatile else [],
            compiled.call_back if compiled.functions else None,
        )

    def _bind_session(
        self,
        step_count: int,
        sizes: Sequence[Sequence[int]],
        inputs: Mapping[InputKey, Array],
        table_keys: Sequence[InputKey],
        constraints: Sequence[tuple[InputKey | Array, ValueConstraint | None]],
        result_shapes: Sequence[Sequence[int]],
    ) -> _native.Session:
        indices = {key: index for index, key in enumerate([*inputs, *table_keys])}

        def locate_array(source: InputKey | Array) -> int | Array:
            return indices[source] if is_input_key(source) else source

        return _native.Session(
            self.compiled.native,
            step_count,
            sizes,
            [
                source.memory if isinstance(source, Parameter) else indices[source.key]
                for source in self._state_sources
            ],
            (self._weight_identities, [parameter.stamp for parameter in self._cached_weights]),
            [(locate_array(source), is_residual) for source, is_residual in self._feeds],
            [
                (
                    locate_array(source),
                    *((constraint.count, constraint.ignored or 0) if constraint else (0, 0)),
                )
                for source, constraint in constraints
            ],
            [array.shape for array in inputs.values()],
            result_shapes,
        )

    def _get_weight_versions(self) -> tuple[list[int], list[int]]:
        """Return the identities and versions of the parameters that cached tensors are computed from."""
        return self._weight_identities, [parameter.version for parameter in self._cached_weights]


def _convert_feed_source(source: InputKey | Array | Ragged | Residual) -> tuple[InputKey | Array, bool]:
    """Return the input key or constant array of `source`, and whether its rounding residuals are read."""
    origin = source.source if isinstance(source, Residual) else source
    rows = origin if is_input_key(origin) else np.atleast_1d(get_values(origin))
    return rows, isinstance(source, Residual)
