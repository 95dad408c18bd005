"""The calls of `Optimizer.step` in a compiled step, and the coefficients that its runs read."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..base.arrays import Array
from ..base.config import collect_objects, is_builtin
from ..execution.mutation_guard import ALWAYS_UNCHANGED, IdentitySnapshot, MutationGuard
from ..execution.read_snapshot import ProbeKind
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.trace import InputKey, require_trace
from .groups import ParameterRole
from .schedules import Schedule
from .state import OptimizerState

# A dict, the key of an integer in it, and the amount that each run adds to that integer.
type StepCounter = tuple[dict[Any, Any], object, int]


class SteppedOptimizer(Protocol):
    """The part of `Optimizer` that a compiled step uses after it is traced."""

    _state: OptimizerState
    _step_count: int

    def _create_variant(self, role: ParameterRole) -> Self: ...

    def _get_key(self) -> Hashable: ...

    def _get_settings(self) -> dict[str, Any]: ...

    def _compute_learning_rate(self, step: int | Array, steps_per_epoch: int | None = None) -> Any: ...

    def _create_coefficient_table(self, learning_rate: Any, update_counts: Array) -> Array: ...

    def _trace_coefficients(self, group: int) -> Value: ...


class _OptimizerUse:
    """What one run does with an optimizer, and the state and settings that it was traced with."""

    def __init__(self, optimizer: SteppedOptimizer) -> None:
        self.optimizer, self.state, self.key = optimizer, optimizer._state, optimizer._get_key()
        self.step_count = 0
        self.update_counts: Counter[Parameter] = Counter()


class _Update(NamedTuple):
    """The update of one parameter in one call of `step`. It has its own input of coefficients."""

    use: _OptimizerUse
    parameter: Parameter
    role: ParameterRole
    step_index: int  # among the optimizer's steps in one run
    update_index: int  # among the parameter's updates by that optimizer in one run


class TracedSteps:
    """A context of a trace. Learning rates and step counts are inputs, so changing them needs no trace."""

    def __init__(self) -> None:
        self._uses: dict[int, _OptimizerUse] = {}  # by the id of the optimizer
        self._updates: list[_Update] = []
        self.created_optimizers: list[SteppedOptimizer] = []  # by the traced code
        # Turns the gradients of this process into those of all. It is replaced only during the trace.
        self.reduce_gradients: Callable[[Mapping[Parameter, Value]], Mapping[Parameter, Value]] = dict

    @property
    def optimizers(self) -> list[SteppedOptimizer]:
        return [use.optimizer for use in self._uses.values()]

    @property
    def table_keys(self) -> list[InputKey]:
        return [("coefficients", index) for index in range(len(self._updates))]

    def add_step(
        self, optimizer: SteppedOptimizer, roles: Mapping[Parameter, ParameterRole]
    ) -> dict[Parameter, Value]:
        """Record one call of `step`, and return the coefficients of each parameter in `roles`."""
        if not self._uses:
            require_trace().preconditions.append(self.is_current)
        use = self._uses.setdefault(id(optimizer), _OptimizerUse(optimizer))
        coefficients = {}
        for parameter, role in roles.items():
            coefficients[parameter] = optimizer._create_variant(role)._trace_coefficients(len(self._updates))
            self._updates.append(_Update(use, parameter, role, use.step_count, use.update_counts[parameter]))
            use.update_counts[parameter] += 1
        use.step_count += 1
        return coefficients

    def is_current(self) -> bool:
        """Whether a new trace would emit the same updates."""
        return all(
            use.optimizer._state is use.state and use.optimizer._get_key() == use.key
            for use in self._uses.values()
        )

    def has_builtin_settings(self) -> bool:
        """Whether coefficients can be computed in advance. A custom schedule may depend on anything."""
        return all(map(is_builtin, collect_objects(self.optimizers).values()))

    def create_tables(self, run_count: int, runs_per_epoch: int | None = None) -> list[Array]:
        """Return the array for each of `table_keys`, with a row for each of the next `run_count` runs."""
        runs = np.arange(run_count)

        @cache  # most parameters share a table
        def create_table(
            use: _OptimizerUse, role: ParameterRole, step_index: int, first_count: int, count_stride: int
        ) -> Array:
            first_step = use.optimizer._step_count + step_index
            learning_rate = use.optimizer._compute_learning_rate(
                first_step + use.step_count * runs if run_count > 1 else first_step,
                runs_per_epoch and runs_per_epoch * use.step_count,
            )
            table = use.optimizer._create_variant(role)._create_coefficient_table(
                learning_rate, first_count + count_stride * runs
            )
            return table.astype(np.float32)

        return [
            create_table(
                use,
                role,
                step_index,
                use.state.update_counts.get(parameter, 0) + update_index + 1,
                use.update_counts[parameter],
            )
            for use, parameter, role, step_index, update_index in self._updates
        ]

    def list_counters(self) -> list[StepCounter]:
        """Return the step counts and update counts that a run advances."""
        counters: list[StepCounter] = []
        for use in self._uses.values():
            counters.append((vars(use.optimizer), "_step_count", use.step_count))
            counters += use.state.list_counters(use.update_counts)
        return counters

    def count_runs(self, run_count: int) -> None:
        for container, key, increment in self.list_counters():
            container[key] = container.get(key, 0) + increment * run_count

    def roll_back(self, run_count: int) -> None:
        """Zero the slots and update counts, and move the schedules back by `run_count` runs."""
        self.count_runs(-run_count)
        for use in self._uses.values():
            use.state.reset_slots()
            use.optimizer._step_count = max(use.optimizer._step_count, 0)

    def capture_settings(self) -> IdentitySnapshot:
        """Return a snapshot that fails when an optimizer or a built-in schedule has been changed."""
        snapshot = list(ALWAYS_UNCHANGED)
        for optimizer in self.optimizers:
            attributes = vars(optimizer)
            for name in ("_state", *optimizer._get_settings()):
                value = attributes[name]
                snapshot += ProbeKind.DICT_ITEM, (attributes, name, value)
                if isinstance(value, Schedule | tuple) and value:
                    snapshot += MutationGuard(value).snapshot
        return tuple(snapshot)
