"""The training loop."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from ..base.arrays import FloatArray
from ..data.array_source import ArraySource
from ..data.shuffling import create_permutations
from ..data.sources import DataSource
from ..execution.data_checks import check_chunk
from ..execution.model_functions import ModelSpecialization
from ..execution.runs import Run, count_epochs_per_run, iter_runs
from ..graph.weight_cache import release_cached_tensors
from ..objectives.reducers import MetricAccumulator
from ..optimizers.schedules import Schedule
from .callback_list import CallbackList
from .callbacks import Callback
from .fit_config import FitConfig
from .history import History
from .interrupts import SignalBlocker
from .progress_bar import ProgressBar
from .step_runner import StepRunner, get_counted_prefix
from .synchronization import synchronize_after_callbacks, synchronize_within_epoch
from .update_plan import FitContext


class Trainer:
    """Trains in chunks of steps.

    A barrier ends each: validation, a callback, or another use of an epoch's logs.
    """

    def __init__(
        self,
        runner: StepRunner,
        callbacks: CallbackList,
        has_converged: Callable[[Mapping[str, float]], bool],
        epoch_count: int,
        is_verbose: bool,
    ) -> None:
        """`has_converged` sees each epoch's logs before any callback, and ends training by returning True."""
        self._runner, self._state, self._group = runner, runner.context.state, runner.config.step.group
        self._callbacks, self._has_converged = callbacks, has_converged
        self._has_callbacks = any(self._group.all_gather(callbacks.is_active))
        # Every rank ends a run where any has a step hook. Each interval is paired with whether it is custom.
        intervals = self._group.all_gather(callbacks.step_intervals) if self._has_callbacks else []
        self._step_intervals = {item for rank_intervals in intervals for item in rank_intervals}
        self._is_epoch_stopped = False
        self._is_verbose = is_verbose and self._group.rank == 0
        self._remaining_epochs = epoch_count
        self._signals = SignalBlocker(self._state.weight_average.suspend_training)
        self._history = History({name: [] for name in runner.config.log_names})
        self._versions = self._get_versions() if self._has_callbacks else []

    def train_epochs(self, *, is_resumed: bool) -> History:
        runner, state = self._runner, self._state
        if self._group.all_gather(self._has_stopped())[0]:
            self._remaining_epochs = 0
            if self._is_verbose:
                print(
                    "This fit resumes one that a callback had stopped, so it has no epochs left.",
                    file=sys.stderr,
                )
        if is_resumed:
            self._callbacks.notify_resume()
        self._prepare_monitors()
        release_cached_tensors(
            runner.config.first_step.info.updated_parameters
        )  # the first step outdates them
        with self._signals.install_handlers(), self._callbacks.open_resources():
            try:
                with closing(
                    ProgressBar(self._remaining_epochs, runner.batch_count, self._is_verbose)
                ) as progress_bar:
                    if self._remaining_epochs:
                        runner.coefficients.warn_if_ended(self._count_completed_batches())
                    while self._remaining_epochs:
                        self._train_until_barrier(progress_bar)
            except BaseException:
                self._swap_in_average()
                state.record_pause(is_loaded=False)
                raise
            self._callbacks.notify_fit_end(self._signals)
        state.end_fit()
        # Ranks on different CPUs may have rounded differently, even if no callback has set weights.
        synchronize_after_callbacks(runner.context, runner.config, has_set_weights=True)
        return self._history

    def _train_until_barrier(self, progress_bar: ProgressBar) -> None:
        """Train one epoch, or several that no barrier separates, and run the barrier after them."""
        if self._has_callbacks:
            self._apply_callback_changes(synchronize_after_callbacks)
        runner, state, config = self._runner, self._state, self._runner.config
        if state.progress.row_count != config.source.row_count:
            state.restart_epoch(config.source.row_count or 0)
        epoch_count = self._count_epochs_before_barrier()
        source = self._order_rows(epoch_count)
        accumulator = MetricAccumulator(config.first_step.info.layout, state.progress.sums)
        runner.batch_index = self._count_completed_batches()
        progress_bar.start_timer()
        with self._signals:
            runner.swap_in_trained_weights()
        # Ranks update their running statistics separately, and therefore the averages of those too.
        averages = [
            state.weight_average.get_slot(parameter)
            for parameter in runner.plan.averaged_parameters
            if not parameter.trainable
        ]
        parameters = [*runner.context.functions.get_structure().parameters, *averages]
        for data, batch_size in self._group.iter_training_chunks(
            source,
            config.batch_size,
            state.progress.completed_row_count,
            parameters,
            lambda: self._is_epoch_stopped,
        ):
            for run in iter_runs(
                data, batch_size, self._specialize, self._count_steps_to_barrier, epoch_count
            ):
                if run.start == 0:
                    check_chunk(config.source, data, run.specialization, runner.config.step.objective)
                with self._signals:
                    results = self._train_run(run, epoch_count, accumulator, progress_bar)
                if epoch_count > 1:
                    self._swap_in_average()
                    return
                progress_bar.update_bar(
                    runner.batch_index, partial(accumulator.compute_logs, skips_row_metrics=True)
                )
                self._call_step_hooks(run, results, accumulator)
                if self._is_epoch_stopped:
                    break
        self._swap_in_average()
        logs = accumulator.merge_ranks(self._group.all_gather(accumulator.sums)).compute_logs()
        if (validation := runner.config.validation) is not None:
            logs |= {f"val_{name}": value for name, value in validation.compute_logs().items()}
        self._end_epoch(logs, progress_bar)

    def _train_run(
        self, run: Run, epoch_count: int, accumulator: MetricAccumulator, progress_bar: ProgressBar
    ) -> list[FloatArray]:
        """Execute and record a run, and return its results. If it has several epochs, they end here."""
        runner, state, row_count = self._runner, self._state, self._runner.config.source.row_count
        if row_count is None:
            runner.add_batch_weights(run.data)
        results, carried_state = runner.execute_run(run)
        earlier_epochs = accumulator.add_results(
            run.specialization.info.layout, results, epoch_count, get_counted_prefix(run)
        )
        first_step, step_count = state.progress.step_count, run.step_count // epoch_count
        runner.batch_index += step_count
        if earlier_epochs:
            for epoch_accumulator in (*earlier_epochs, accumulator):
                state.record_steps(step_count, carried_state)
                self._end_epoch(epoch_accumulator.compute_logs(), progress_bar)
                if not self._remaining_epochs:  # if the model has converged, later steps have changed nothing
                    break
        elif row_count is None:  # an iterable cannot continue in the middle
            state.record_steps(step_count, carried_state)
        else:
            added_count = run.end - run.start
            if self._group.size > 1 and not self._group.is_sharded:  # `run` has only this rank's rows
                added_count = min(
                    step_count * runner.config.batch_size, row_count - state.progress.completed_row_count
                )
            state.record_steps(step_count, carried_state, added_count, accumulator.sums)
        runner.count_updates(run, state.progress.step_count - first_step)
        runner.take_periodic_snapshot()
        return results

    def _call_step_hooks(self, run: Run, results: list[FloatArray], accumulator: MetricAccumulator) -> None:
        """Call the hooks that are due after `run`, and continue with their changes."""
        runner, state = self._runner, self._state
        due_hooks = [
            is_custom for count, is_custom in self._step_intervals if not state.progress.step_count % count
        ]
        if not due_hooks:
            return
        logs = runner.compute_step_logs(run, results)
        if not any(due_hooks):
            self._callbacks.notify_step_end(logs)
            return
        if self._group.size > 1 and state.progress.completed_row_count:  # a hook may save the model
            state.set_sums(accumulator.merge_ranks(self._group.all_gather(accumulator.sums)).sums)
        self._swap_in_average()
        self._versions = self._get_versions()
        self._callbacks.notify_step_end(logs)
        self._is_epoch_stopped = any(self._group.all_gather(self._has_stopped()))
        self._apply_callback_changes(synchronize_within_epoch)
        with self._signals:
            runner.swap_in_trained_weights()

    def _end_epoch(self, logs: dict[str, float], progress_bar: ProgressBar) -> None:
        """An epoch counts only from here, so one that is interrupted in its validation is validated again."""
        runner, callbacks = self._runner, self._callbacks
        # A model that a signal handler saves has then both counted the epoch and compared it with the best.
        with self._signals:
            if isinstance(runner.config.step.optimizer.learning_rate, Schedule):
                logs["learning_rate"] = runner.coefficients.get_learning_rate(runner.batch_index, -1)
                runner.coefficients.invalidate_tables()
            self._state.end_epoch()
            self._remaining_epochs = 0 if self._has_converged(logs) else self._remaining_epochs - 1
            progress_bar.end_epoch(logs)
            if not self._has_callbacks:
                self._state.update_plateau(logs)
            else:
                self._versions = self._get_versions()
                loggers, monitors, others = callbacks.epoch_phases
                if not callbacks.added_names:
                    self._notify_monitors(monitors, logs)
        if callbacks.added_names:
            callbacks.notify_epoch_end(loggers, logs)
            logs |= self._group.broadcast_object(
                {name: logs[name] for name in callbacks.added_names if name in logs}
            )
            with self._signals:
                self._notify_monitors(monitors, logs)
        if self._has_callbacks:
            callbacks.notify_epoch_end(others, logs)
            callbacks.notify_logs_complete(logs)
            if any(self._group.all_gather(self._has_stopped())):
                self._remaining_epochs = 0
        for name, value in logs.items():  # callbacks may have added some
            self._history.setdefault(name, []).append(value)

    def _notify_monitors(self, monitors: Sequence[Callback], logs: dict[str, float]) -> None:
        self._state.update_plateau(logs)
        self._callbacks.notify_epoch_end(monitors, logs)

    def _specialize(self, data: ArraySource, batch_size: int) -> ModelSpecialization:
        return self._runner.plan.specialize(data, batch_size)

    def _count_steps_to_barrier(self) -> int:
        step_count = self._state.progress.step_count
        return min(
            [
                self._runner.count_steps_per_run(),
                *(count - step_count % count for count, _ in self._step_intervals),
            ]
        )

    def _count_epochs_before_barrier(self) -> int:
        runner, config = self._runner, self._runner.config
        learning_rate = config.step.optimizer.learning_rate
        if (
            self._remaining_epochs < 2
            or self._has_callbacks
            or config.validation is not None
            or self._group.size > 1
            or not isinstance(config.source, ArraySource)
            or self._state.progress.completed_row_count
            or (isinstance(learning_rate, Schedule) and learning_rate._find_plateau())
            or config.first_step.info.layout.keeps_rows
            or runner.context.functions.has_read_attribute("epochs_trained")
        ):
            return 1
        max_steps = runner.count_steps_per_run() - 1
        return min(
            count_epochs_per_run(config.source, config.batch_size, runner.plan.specialize, max_steps),
            self._remaining_epochs,
        )

    def _order_rows(self, epoch_count: int) -> DataSource:
        """Return the rows of the next `epoch_count` epochs, in the order in which they train."""
        config, first_epoch = self._runner.config, self._state.progress.epoch_count
        source, row_count = config.source, config.source.row_count
        if row_count and config.shuffle:
            epochs = range(first_epoch, first_epoch + epoch_count)
            return source.select_rows(create_permutations(row_count, self._runner.context.seed, epochs))
        return (
            source.select_rows(np.tile(np.arange(row_count), epoch_count))
            if row_count and epoch_count > 1
            else source
        )

    def _apply_callback_changes(self, synchronize: Callable[[FitContext, FitConfig, bool], None]) -> None:
        """Callbacks may have set weights, or changed, frozen or added a layer."""
        runner, config = self._runner, self._runner.config
        runner.context.functions.build_layers(config.source.get_sample(), config.step.objective)
        objective = config.step.objective.copy()
        if objective.key != config.step.objective.key:  # a callback has changed a loss or a metric
            validation = config.validation and config.validation.replace_objective(objective)
            config = config._replace(step=config.step._replace(objective=objective), validation=validation)
        has_set_weights = self._versions != self._get_versions()
        synchronize(runner.context, config, has_set_weights)
        runner.update_plan(runner.context._replace(seed=self._callbacks.model.seed), config)
        if has_set_weights:
            runner.take_snapshot()

    def _prepare_monitors(self) -> None:
        """Tell callbacks and schedules the direction of each logged value, and which weights to copy."""
        config = self._runner.config
        self._state.set_directions(config.directions)
        if self._has_callbacks:
            parameters = self._runner.context.functions.model.parameters()
            constants = frozenset(parameters.values()).difference(config.first_step.info.updated_parameters)
            # A custom callback may set any parameter.
            self._state.set_constant_parameters(
                constants if self._callbacks.is_builtin else frozenset(), parameters
            )

    def _swap_in_average(self) -> None:
        with self._signals:
            self._state.weight_average.swap_in_average()

    def _get_versions(self) -> list[int]:
        return [parameter.version for parameter in self._runner.context.functions.get_structure().parameters]

    def _has_stopped(self) -> bool:
        return self._state.pending_fit is not None and self._state.pending_fit.has_stopped

    def _count_completed_batches(self) -> int:
        return -(-self._state.progress.completed_row_count // self._runner.config.batch_size)
