"""Runs one specialization of a function under `jit`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from ..base.access import LockMode, active_requests, lock_parameters
from ..base.arrays import Array, ValueConstraint, check_values
from ..base.ragged import Ragged, get_values
from ..execution.mutation_guard import ALWAYS_UNCHANGED, IdentitySnapshot
from ..graph.evaluation import SizeValue
from ..graph.program import DivergenceError, Program, RandomSource
from ..graph.trace import InputKey, is_input_key
from ..optimizers.traced_steps import TracedSteps
from .signatures import ResultLayout, get_input_key

# Coefficients are computed for this multiple of the runs that the previous ones have served, up to a limit.
_TABLE_GROWTH, _MAX_TABLE_ROW_COUNT = 4, 1024

# The results of a run and whether it has diverged, or None if the session has declined to run.
type _Outcome = tuple[tuple[Array, ...], bool] | None


@dataclass(frozen=True, eq=False)
class StepInfo:
    """What a trace has shown about a function."""

    function_name: str
    argument_names: Sequence[str]  # of the arrays
    result_layout: ResultLayout
    steps: TracedSteps
    random_sources: Sequence[RandomSource]
    variables: Sequence[SizeValue]  # the lengths of any sequences that the function has captured
    index_inputs: Collection[InputKey]  # the arguments that must not be boolean


class CompiledStep:
    """A Program and its native session. It is `Lockable`, for the parameters and optimizers that it uses."""

    def __init__(self, program: Program, info: StepInfo, arrays: Sequence[Array]) -> None:
        self._info, self._create_result = info, info.result_layout.create_result
        self._lock_mode: LockMode = "set" if program.written or info.steps.optimizers else "read"
        self._lock_targets: set[object] = {*program.states, *info.steps.optimizers}
        self._snapshot: IdentitySnapshot = ()
        self._unlocked_snapshot: IdentitySnapshot = ()
        inputs: dict[InputKey, Array] = {get_input_key(index): array for index, array in enumerate(arrays)}
        self._index_arguments = [index for index, key in enumerate(inputs) if key in info.index_inputs]
        self._constraints: list[tuple[InputKey | Array, ValueConstraint | None]] = [
            (source if is_input_key(source) else np.atleast_1d(get_values(source)), constraint)
            for source, constraint in program.constraints
            if is_input_key(source) or isinstance(source, np.ndarray | Ragged)
        ]
        if program.written:  # a fused update cannot be undone
            self._constraints += [(key, None) for key in inputs]
        self._session: _native.StepSession = program.create_step_session(
            info.variables, inputs, info.steps.table_keys, self._constraints, info.random_sources
        )

    def _get_lock_targets(self, *, trained: bool) -> set[object]:
        return self._lock_targets

    def set_snapshot(self, snapshot: IdentitySnapshot) -> None:
        """Let `try_call` run while `snapshot` is unchanged."""
        self._snapshot, self._unlocked_snapshot = snapshot, (*snapshot, active_requests, ())

    def try_call(self, arrays: tuple[Array, ...]) -> Any:
        """Return the function's result, or NotImplemented if the step is stale or an argument is invalid."""
        for index in self._index_arguments:
            if arrays[index].dtype.kind == "b":
                return NotImplemented
        outcome = self._session.run(self._unlocked_snapshot, arrays, False)
        return self._unpack_outcome(outcome or self._run_locked(self._snapshot, arrays))

    def validate_and_call(self, arrays: tuple[Array, ...]) -> Any:
        """Like `try_call`, for a step whose guard was just validated. It raises for an invalid argument."""
        for index in self._index_arguments:
            if arrays[index].dtype.kind == "b":
                raise TypeError(
                    f"{self._info.function_name} uses {self._info.argument_names[index]} as indices, so it "
                    f"must hold integers, got a boolean mask of shape {arrays[index].shape}: use ops.where"
                )
        pairs = enumerate(zip(self._info.argument_names, arrays, strict=True))
        inputs: dict[InputKey, tuple[str, Array]] = {get_input_key(index): pair for index, pair in pairs}
        for source, constraint in self._constraints:
            name, array = ("a captured array", source) if isinstance(source, np.ndarray) else inputs[source]
            check_values(name, array, constraint)
        return self._unpack_outcome(self._run_locked(ALWAYS_UNCHANGED, arrays))

    def _run_locked(self, snapshot: IdentitySnapshot, arrays: tuple[Array, ...]) -> _Outcome:
        session, steps = self._session, self._info.steps
        with lock_parameters(self, self._lock_mode):
            if not session.has_coefficients():
                if not steps.is_current():
                    return None
                row_count = 1
                if steps.has_builtin_settings():
                    row_count = min(
                        _TABLE_GROWTH * max(session.get_used_row_count(), 1), _MAX_TABLE_ROW_COUNT
                    )
                settings = steps.capture_settings() if row_count > 1 else ALWAYS_UNCHANGED
                session.set_coefficients(
                    steps.create_tables(row_count), row_count, steps.list_counters(), settings
                )
            return session.run(snapshot, arrays, True)

    def _unpack_outcome(self, outcome: _Outcome) -> Any:
        if outcome is None:
            return NotImplemented
        results, has_diverged = outcome
        if has_diverged:
            raise DivergenceError(
                f"{self._info.function_name} has diverged: an updated weight is no longer finite, and a "
                "compiled step cannot be undone. Restore earlier weights with load_state_dict and create a "
                "new optimizer. Then lower the learning rate, or clip gradients with clip_norm"
            )
        return self._create_result(results)
