"""The learning rate, and the optimizer's other coefficients, at each of the next steps."""

import warnings

import numpy as np

from ..base.config import collect_objects, is_builtin
from ..graph.program import Feed
from ..graph.trace import InputKey
from ..optimizers.base import Coefficient
from ..optimizers.schedules import Schedule
from .state import TrainingState
from .update_plan import UpdatePlan

# Coefficients cost about as much to compute for this many steps as for one.
_PRECOMPUTED_STEPS = 256


class CoefficientCache:
    """It is valid until a callback has run. `batch_index` is always that of the next step in its epoch."""

    def __init__(self, plan: UpdatePlan, state: TrainingState, batches_per_epoch: int | None) -> None:
        self._plan, self._state, self._batches_per_epoch = plan, state, batches_per_epoch
        self._optimizer = plan.config.optimizer
        self._tables: dict[InputKey, Feed] = {}
        self._cached_steps = range(0)
        # A custom schedule need not be defined past the last step.
        schedule = self._optimizer.learning_rate
        self._is_unbounded = not isinstance(schedule, Schedule) or all(
            map(is_builtin, collect_objects(schedule).values())
        )

    def create_feeds(self, step_count: int, batch_index: int) -> dict[InputKey, Feed]:
        """Return the coefficients of the next `step_count` steps."""
        first_step = self._state.progress.step_count
        if first_step + step_count > self._cached_steps.stop:
            count = max(step_count, _PRECOMPUTED_STEPS) if self._tables and self._is_unbounded else step_count
            self._cached_steps = range(first_step, first_step + count)
            self._tables = self._plan.create_coefficient_feeds(
                self._compute_learning_rates(count, batch_index), count
            )
        offset = first_step - self._cached_steps.start
        return {key: (table[offset:], None) for key, (table, _) in self._tables.items()}

    def invalidate_tables(self) -> None:
        self._cached_steps = range(0)

    def warn_if_ended(self, batch_index: int) -> None:
        schedule = self._optimizer.learning_rate
        if (
            self._is_unbounded
            and schedule is self._state.schedule_state.schedule
            and not any(self.get_learning_rate(batch_index, offset) for offset in (0, 2**40))
        ):
            warnings.warn(
                f"{schedule!r} has ended at a learning rate of 0, so this fit changes no weight. To continue "
                "training, pass a new optimizer",
                stacklevel=4,
            )

    def get_learning_rate(self, batch_index: int, step_offset: int) -> float:
        """Return the learning rate `step_offset` steps after the next one."""
        return float(np.ravel(self._compute_learning_rates(1, batch_index, step_offset))[0])

    def _compute_learning_rates(self, step_count: int, batch_index: int, step_offset: int = 0) -> Coefficient:
        schedule, progress = self._optimizer.learning_rate, self._state.progress
        if not isinstance(schedule, Schedule):
            return float(schedule)
        schedule_state = self._state.select_schedule(schedule)
        first_step = progress.step_count - schedule_state.start_step
        if schedule.counts_epochs:
            epoch_count = progress.epoch_count - schedule_state.start_epoch
            first_step = epoch_count * (self._batches_per_epoch or 0) + batch_index
        steps = max(first_step + step_offset, 0) + np.arange(step_count)
        learning_rates = np.broadcast_to(schedule._evaluate_at(steps, self._batches_per_epoch), step_count)
        if not (is_valid := np.isfinite(learning_rates) & (learning_rates >= 0)).all():
            index = is_valid.argmin()
            raise ValueError(
                f"{schedule!r} gives a learning rate that is negative or not finite: {learning_rates[index]} "
                f"at step {steps[index]}"
            )
        return np.asarray(learning_rates * schedule_state.scale)
