"""Everything besides the weights that a model needs to continue training bit-identically."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import NamedTuple, SupportsFloat

import numpy as np

from ..base.arrays import FloatArray
from ..base.trees import Path
from ..data.schema import Schema
from ..graph.parameter import Parameter, create_version
from ..objectives.metric_names import find_builtin_metric
from ..objectives.objective import Objective
from ..objectives.reducers import Sums
from ..objectives.weights import WeightTotal
from ..optimizers.base import Optimizer
from ..optimizers.schedules import Schedule
from ..optimizers.state import OptimizerState
from .weight_average import WeightAverage


def read_monitored_value(owner_name: str, monitor: str, logs: Mapping[str, float]) -> float:
    """Return the value as a float. A callback may have failed to log it, or have logged another type."""
    if monitor not in logs:
        raise ValueError(
            f"{owner_name} monitors {monitor!r}, but this epoch has logged only {list(logs)}: a callback "
            "must add it to the logs of every epoch"
        )
    if np.ndim(value := logs[monitor]) or not isinstance(value, SupportsFloat):
        raise TypeError(f"{owner_name} monitors {monitor!r}, which must be a number, got {value!r:.60}")
    return float(value)


def select_numbers(logs: Mapping[str, object]) -> dict[str, float]:
    """Return the real scalars in `logs`, including arrays without axes. A callback may log anything."""
    items = {
        name: value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
        for name, value in logs.items()
    }
    return {str(name): float(value) for name, value in items.items() if isinstance(value, Real)}


class TrainingProgress(NamedTuple):
    """Shuffling and dropout are derived from this and the seed."""

    step_count: int = 0
    epoch_count: int = 0
    # Of an unfinished epoch: its rows, those that are trained, and the sums of each logged value.
    row_count: int = 0
    completed_row_count: int = 0
    sums: Sums = {}  # noqa: RUF012  (never mutated)
    # The state of stateful layers after the last batch.
    carried_state: Mapping[str, FloatArray] = {}


@dataclass(frozen=True)
class ScheduleState:
    """A model's progress along a learning rate schedule."""

    schedule: Schedule | None = None
    # The model's counts when the schedule started.
    start_step: int = 0
    start_epoch: int = 0
    # The state of a `ReduceOnPlateau`.
    best_value: float | None = None
    stale_count: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class BestEpoch:
    """The state of an `EarlyStopping`."""

    value: float | None = None
    epoch: int | None = None
    # None stands for the current values of a parameter that has been constant since.
    weights: Mapping[str, FloatArray | None] = field(default_factory=dict)
    stale_count: int = 0  # of the epochs since the last improvement by more than `min_delta`


@dataclass(frozen=True)
class PendingFit:
    """A call of `fit` that has not returned. A checkpoint holds it, so that the same call can finish it."""

    epoch_count: int = 0  # the argument `epochs`
    end_epoch: int = 0
    checksum: int = 0  # of the data, objective and callbacks
    has_stopped: bool = False  # by a callback
    best_epochs: Mapping[str, BestEpoch] = field(default_factory=dict)  # by each `EarlyStopping`'s settings


@dataclass(frozen=True)
class Pause:
    """The moment at which a model was loaded or its `fit` interrupted. A later change prevents resuming."""

    version: int  # above those of its parameters
    optimizer_settings: dict[str, object] | None
    is_loaded: bool


@dataclass(frozen=True, eq=False)
class TrainingState:
    """Its fields are read-only, and change only through its methods."""

    objective: Objective = field(default_factory=Objective)
    optimizer: Optimizer | None = None
    optimizer_state: OptimizerState = field(default_factory=OptimizerState)
    weight_average: WeightAverage = field(default_factory=WeightAverage)
    schema: Schema = field(default_factory=Schema)
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    schedule_state: ScheduleState = field(default_factory=ScheduleState)
    # The best value that each checkpoint holds, so that a later `fit` does not replace it by a worse one.
    checkpoint_values: Mapping[str, float] = field(default_factory=dict)
    # Of the last data set or, for iterables and single batches, of all batches since.
    weight_totals: Mapping[Path, WeightTotal] = field(default_factory=dict)
    pending_fit: PendingFit | None = None
    data_checksum: int | None = None  # of the last `fit`
    pause: Pause | None = None
    # The other fields are saved with the model. These two describe the current `fit`.
    directions: Mapping[str, bool | None] = field(default_factory=dict)  # see `FitConfig.directions`
    constant_parameters: frozenset[Parameter] = frozenset()  # that no step or callback has changed so far

    def _set_fields(self, **values: object) -> None:
        vars(self).update(values)

    def set_schema(self, schema: Schema) -> None:
        self._set_fields(schema=schema)

    def set_objective(self, objective: Objective) -> None:
        self._set_fields(objective=objective)

    def set_weight_totals(self, weight_totals: Mapping[Path, WeightTotal]) -> None:
        self._set_fields(weight_totals=weight_totals)

    def begin_training(
        self, objective: Objective, optimizer: Optimizer, schema: Schema, parameters: Iterable[Parameter]
    ) -> None:
        """Adopt the settings of a call. A new optimizer object starts from zero slots."""
        self.optimizer_state.retain_parameters(parameters)
        if optimizer is not self.optimizer:
            self.optimizer_state.reset_slots()
            self._set_fields(schedule_state=ScheduleState())
        self._set_fields(objective=objective, optimizer=optimizer, schema=schema)

    def clear_optimizer(self) -> None:
        """Discard the optimizer, its slots and any unfinished `fit`, since other parameters train next."""
        self._set_fields(
            optimizer=None,
            optimizer_state=OptimizerState(),
            schedule_state=ScheduleState(),
            pending_fit=None,
            pause=None,
        )

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        """Let an equivalent `optimizer` continue with the slots and the schedule of the current one."""
        is_running = (
            self.optimizer is not None and self.schedule_state.schedule is self.optimizer.learning_rate
        )
        schedule = optimizer.learning_rate if is_running else None
        self._set_fields(optimizer=optimizer, schedule_state=replace(self.schedule_state, schedule=schedule))

    def restore_progress(self, progress: TrainingProgress, schedule_state: ScheduleState) -> None:
        """Continue from where another process is."""
        self._set_fields(progress=progress, schedule_state=schedule_state)

    def restart_epoch(self, row_count: int = 0) -> None:
        """Discard any unfinished epoch. The next one has `row_count` rows."""
        self._set_fields(progress=TrainingProgress(*self.progress[:2], row_count))

    def record_steps(
        self,
        step_count: int,
        carried_state: Mapping[str, FloatArray],
        row_count: int = 0,
        sums: Sums | None = None,
    ) -> None:
        """Count steps. `row_count` and `sums` are given if an interrupted epoch could continue after them."""
        old = self.progress
        progress = TrainingProgress(
            old.step_count + step_count,
            old.epoch_count,
            old.row_count,
            old.completed_row_count + row_count,
            old.sums if sums is None else sums,
            carried_state,
        )
        self._set_fields(progress=progress)

    def set_sums(self, sums: Sums) -> None:
        self._set_fields(progress=self.progress._replace(sums=sums))

    def end_epoch(self) -> None:
        progress = self.progress
        self._set_fields(progress=TrainingProgress(progress.step_count, progress.epoch_count + 1))

    def update_plateau(self, logs: Mapping[str, float]) -> None:
        """Let a running `ReduceOnPlateau` see the logs of an epoch."""
        state = self.schedule_state
        plateau = None if state.schedule is None else state.schedule._find_plateau()
        if (
            plateau is None
            or self.optimizer is None
            or not isinstance(self.optimizer.learning_rate, Schedule)
        ):
            return
        value = read_monitored_value(type(plateau).__name__, plateau.monitor, logs)
        if (
            self.compute_improvement(plateau.monitor, value, state.best_value, plateau.mode)
            > plateau.min_delta
        ):
            state = replace(state, best_value=value, stale_count=0)
        elif state.stale_count >= plateau.patience:
            scale = max(state.scale * plateau.factor, plateau.minimum / plateau.learning_rate)
            state = replace(state, scale=scale, stale_count=0)
        else:
            state = replace(state, stale_count=state.stale_count + 1)
        self._set_fields(schedule_state=state)

    def clear_carried_state(self) -> None:
        self._set_fields(progress=self.progress._replace(carried_state={}))

    def roll_back(self, progress: TrainingProgress) -> None:
        """Return to an earlier `progress`, with zero slots and no average, after training has diverged."""
        self.weight_average.discard_average()
        self.optimizer_state.reset_slots()
        self._set_fields(progress=progress, pending_fit=None)

    def select_schedule(self, schedule: Schedule) -> ScheduleState:
        """Start `schedule` at the current step, unless it is running already."""
        if self.schedule_state.schedule is not schedule:
            self._set_fields(schedule_state=ScheduleState(schedule, *self.progress[:2]))
        return self.schedule_state

    def begin_fit(self, pending_fit: PendingFit, data_checksum: int | None) -> None:
        self._set_fields(pending_fit=pending_fit, data_checksum=data_checksum)

    def set_directions(self, directions: Mapping[str, bool | None]) -> None:
        self._set_fields(directions=directions)

    def set_constant_parameters(
        self, constants: frozenset[Parameter], parameters: Mapping[str, Parameter]
    ) -> None:
        """Declare which of the model's `parameters` will not change. Each best epoch copies any other."""
        self._set_fields(constant_parameters=constants)
        for key, best in self.pending_fit.best_epochs.items() if self.pending_fit else ():
            copies = {
                name: parameter.memory.copy()
                for name, parameter in parameters.items()
                if parameter not in constants and name in best.weights and best.weights[name] is None
            }
            self.set_best_epoch(key, replace(best, weights={**best.weights, **copies}))

    def stop_fit(self) -> None:
        if self.pending_fit is not None:
            self._set_fields(pending_fit=replace(self.pending_fit, has_stopped=True))

    def end_fit(self) -> None:
        self._set_fields(pending_fit=None, constant_parameters=frozenset())

    def record_pause(self, *, is_loaded: bool) -> None:
        settings = None if self.optimizer is None else self.optimizer._get_settings()
        self._set_fields(pause=Pause(create_version(), settings, is_loaded), constant_parameters=frozenset())

    def clear_pause(self) -> None:
        self._set_fields(pause=None)

    def get_best_epoch(self, key: str) -> BestEpoch:
        return (self.pending_fit and self.pending_fit.best_epochs.get(key)) or BestEpoch()

    def set_best_epoch(self, key: str, best_epoch: BestEpoch) -> None:
        pending = self.pending_fit or PendingFit()  # a custom loop may call a callback without `fit`
        self._set_fields(pending_fit=replace(pending, best_epochs={**pending.best_epochs, key: best_epoch}))

    def set_checkpoint_value(self, key: str, value: float | None) -> None:
        values = {other: item for other, item in self.checkpoint_values.items() if other != key}
        self._set_fields(checkpoint_values=values if value is None else {**values, key: value})

    def compute_improvement(
        self, name: str, value: float, best: float | None, mode: str | None = None
    ) -> float:
        """Return how much better a logged `value` is than `best`. NaN is never an improvement."""
        if math.isnan(value):
            return -math.inf
        if best is None or math.isnan(best):
            return math.inf
        higher_is_better = self.directions.get(name) if mode is None else mode == "max"
        if higher_is_better is None:  # `fit` has not logged it by this name
            metric = find_builtin_metric(name)
            higher_is_better = metric is not None and metric.higher_is_better
        return value - best if higher_is_better else best - value
