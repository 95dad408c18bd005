"""Executes training steps, and detects divergence."""

from functools import partial
from typing import NoReturn

from ..base.arrays import FloatArray
from ..data.array_source import ArraySource
from ..execution.model_functions import ModelInfo
from ..execution.runs import Run
from ..graph.program import DivergenceError
from ..objectives.reducers import GRADIENT_NORM_PREFIX, MetricAccumulator
from ..objectives.weights import merge_totals
from ..optimizers.lbfgs import LBFGS
from .accumulation import create_update_plan
from .coefficients import CoefficientCache
from .fit_config import FitConfig
from .full_batch import minimize_run
from .interrupts import SignalBlocker
from .snapshot import WeightSnapshot
from .synchronization import synchronize_state
from .update_plan import FitContext, UpdatePlan

# A snapshot is taken at the start of a call, at multiples of this step, and after a callback has set weights.
SNAPSHOT_STEPS = 1000


def get_counted_prefix(run: Run) -> str:
    """Return the prefix of the values that `run` adds to. Even on padding, its norms cover all ranks."""
    return GRADIENT_NORM_PREFIX if run.data.is_padding_batch else ""


class StepRunner:
    """Executes runs of training steps, and rolls the model back if one diverges."""

    def __init__(
        self, context: FitContext, config: FitConfig, snapshot: WeightSnapshot, epoch_count: int = 0
    ) -> None:
        self.context, self.config, self._state, self._snapshot = context, config, context.state, snapshot
        step = config.step
        self._state.begin_training(
            step.objective, step.optimizer, config.schema, context.functions.get_structure().parameters
        )
        synchronize_state(context, config, epoch_count)
        if config.weight_totals is not None:
            self._state.set_weight_totals(config.weight_totals)
        self.batch_count = step.group.count_batches(config.source, config.batch_size)  # in an epoch
        self.batch_index = 0  # of the next step, in its epoch
        # A single batch runs `first_step` itself, with no callback in between.
        is_plan_current = not epoch_count and config.first_plan.config is step
        self.update_plan(context, config, config.first_plan if is_plan_current else None)
        self.take_snapshot()

    def update_plan(self, context: FitContext, config: FitConfig, plan: UpdatePlan | None = None) -> None:
        self.context, self.config = context, config
        self._state.optimizer_state.clear_unused_slots(config.step.optimizer._get_rule())
        self.plan = plan or create_update_plan(self.context, config.step)
        self.coefficients = CoefficientCache(self.plan, self._state, self.batch_count)

    def take_snapshot(self) -> None:
        self._snapshot.reset_baseline(self._state.progress)

    def take_periodic_snapshot(self) -> None:
        if self._state.progress.step_count % SNAPSHOT_STEPS == 0:
            self.take_snapshot()

    def count_steps_to_snapshot(self) -> int:
        return SNAPSHOT_STEPS - self._state.progress.step_count % SNAPSHOT_STEPS

    def count_steps_per_run(self) -> int:
        """Return the most steps that the next run may take."""
        step = self.config.step
        is_single_call = step.micro_batch_size is None and not isinstance(step.optimizer, LBFGS)
        return self.count_steps_to_snapshot() if is_single_call else 1

    def compute_step_logs(self, run: Run, results: list[FloatArray]) -> dict[str, float]:
        """Return the logs of the last step of `run` over all ranks, without metrics that need all rows."""
        step, layout = self.config.step, run.specialization.info.layout.exclude_row_metrics()
        if step.micro_batch_size is None:
            results = [array[-1:] for array in results]
        accumulator = MetricAccumulator(layout)
        accumulator.add_results(layout, results, name_prefix=get_counted_prefix(run))
        logs = accumulator.merge_ranks(step.group.all_gather(accumulator.sums)).compute_logs()
        if step.objective.is_custom:
            return logs
        return logs | {"learning_rate": self.coefficients.get_learning_rate(self.batch_index, -1)}

    def add_batch_weights(self, batch: ArraySource) -> None:
        """Add `batch` to the running totals, which stand for a data set that is unknown in advance."""
        if totals := self.config.sum_weights(batch):
            all_totals = [self._state.weight_totals, *self.config.step.group.all_gather(totals)]
            self._state.set_weight_totals(merge_totals(all_totals))

    def execute_run(self, run: Run) -> tuple[list[FloatArray], dict[str, FloatArray]]:
        """Return the statistics of the run's steps and their final recurrent state, unless one diverges."""
        progress = self._state.progress
        carried_state = dict(progress.carried_state)
        feeds = self.coefficients.create_feeds(run.step_count, self.batch_index)
        feeds |= self.plan.create_run_feeds(run, self.batch_count)
        feeds |= self.config.create_weight_feeds(self._state.weight_totals)
        if (decay := self.config.step.ema_decay) is not None:
            feeds |= self._state.weight_average.create_feeds(decay, run.step_count)
        self._copy_before_update(run.specialization.info)
        execute_steps = partial(
            self.plan.execute_run, run, feeds, carried_state, self.context.seed, progress.step_count
        )
        if isinstance(optimizer := self.config.step.optimizer, LBFGS):
            results, diverged_step = minimize_run(optimizer, self.context, run, execute_steps)
        else:
            results, diverged_step = execute_steps()
        if diverged_step is not None:
            self.plan.roll_back(run, progress.step_count - self._snapshot.progress.step_count)
            self._raise_divergence(diverged_step)
        return results, carried_state

    def count_updates(self, run: Run, step_count: int) -> None:
        self.plan.count_updates(run, step_count)
        if self.plan.averaged_parameters:
            self._state.weight_average.update_count += step_count

    def swap_in_trained_weights(self) -> None:
        """Call this before steps. Without `ema_decay`, they continue from any average of an earlier `fit`."""
        self._state.weight_average.swap_in_trained_weights(self.plan.averaged_parameters)

    def _copy_before_update(self, info: ModelInfo) -> None:
        parameters = info.updated_parameters
        self._snapshot.save_parameters(parameters, info.journals)
        if not (constants := self._state.constant_parameters).isdisjoint(parameters):
            model_parameters = self.context.functions.model.parameters()
            self._state.set_constant_parameters(constants.difference(parameters), model_parameters)

    def _raise_divergence(self, step_count: int) -> NoReturn:
        """Roll back, since the last of the next `step_count` steps has diverged."""
        progress = self._state.progress
        learning_rate = self.coefficients.get_learning_rate(self.batch_index, step_count - 1)
        rate_text = "" if self.config.step.objective.is_custom else f" (now {learning_rate:g})"
        epoch_count = 1
        if self.batch_count and self.config.source.row_count:
            epoch_count = -(-(self.batch_index + step_count) // self.batch_count)
        self._snapshot.restore_parameters()
        self._state.roll_back(self._snapshot.progress)
        raise DivergenceError(
            f"training diverged in epoch {progress.epoch_count + epoch_count}, at step "
            f"{progress.step_count + step_count}: the loss or a weight is no longer finite. The model is "
            f"back at its weights after step {self._snapshot.progress.step_count}, with a reset optimizer. "
            f"Lower the learning rate{rate_text}, clip gradients with clip_norm, or scale the "
            "inputs and targets to about 1"
        )

    def train_batch(self) -> dict[str, float]:
        """Take one step that belongs to no epoch."""
        data, specialization, signals = (
            self.config.source.get_sample(),
            self.config.first_step,
            SignalBlocker(),
        )
        with signals.install_handlers(), signals:
            self.add_batch_weights(data)
            if self._state.pending_fit is not None:
                self._state.end_fit()
            self.swap_in_trained_weights()
            results, carried_state = self.execute_run(run := Run(specialization, data, 0, len(data), 1))
            self.count_updates(run, 1)
            self._state.record_steps(1, carried_state)
        accumulator = MetricAccumulator(specialization.info.layout)
        accumulator.add_results(specialization.info.layout, results)
        return accumulator.compute_logs()
