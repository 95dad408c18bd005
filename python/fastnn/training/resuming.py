"""Lets a script that is run again with the same arguments continue from its checkpoint."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto

from ..base.equivalence import EquivalenceChecker
from ..data.sources import DataSource, compute_digest
from ..graph.parameter import Parameter
from ..optimizers.base import Optimizer
from .callback_list import is_resumable
from .callbacks import Callback, EarlyStopping
from .fit_config import FitConfig
from .state import PendingFit, TrainingState
from .update_plan import FitContext


class FitMode(Enum):
    START = auto()
    RESUME = auto()  # the call repeats the pending one
    SKIP = (
        auto()
    )  # the call has no epochs and precedes the pending one in a script, so it must change nothing


def begin_fit(
    context: FitContext, config: FitConfig, epoch_count: int, callbacks: Sequence[Callback]
) -> FitMode:
    """Record the call in the training state as the pending one, unless it is resumed or skipped."""
    state, group, optimizer = context.state, config.step.group, config.step.optimizer
    pending, end_epoch = state.pending_fit, state.progress.epoch_count + epoch_count
    data_checksum = group.broadcast_object(_compute_data_checksum(config.source))
    is_unchanged = _is_unchanged(state, context.functions.get_structure().parameters)
    if is_unchanged and state.data_checksum in (None, data_checksum):
        _adopt_optimizer(state, optimizer, takes_steps=epoch_count > 0)
    has_state = any(map(is_resumable, callbacks))
    checksum = group.broadcast_object(
        _compute_checksum(context, config, callbacks, data_checksum) if has_state else 0
    )
    if pending is not None and is_unchanged:
        is_repeated = (
            has_state
            and checksum == pending.checksum
            and EquivalenceChecker().is_equivalent(optimizer, state.optimizer)
            and (end_epoch == pending.end_epoch or epoch_count == pending.epoch_count)
        )
        if is_repeated:
            state.begin_fit(replace(pending, end_epoch=end_epoch), state.data_checksum)
            return FitMode.RESUME
        if not epoch_count and state.pause is not None and state.pause.is_loaded:
            return FitMode.SKIP
    state.begin_fit(PendingFit(epoch_count, end_epoch, checksum), data_checksum)
    return FitMode.START


def begin_batch(state: TrainingState, optimizer: object, parameters: Iterable[Parameter]) -> None:
    """The counterpart of `begin_fit` for a single batch."""
    if isinstance(optimizer, Optimizer) and _is_unchanged(state, parameters):
        _adopt_optimizer(state, optimizer, takes_steps=True)


def _is_unchanged(state: TrainingState, parameters: Iterable[Parameter]) -> bool:
    """Whether the weights and the optimizer's settings are still those that were loaded or interrupted."""
    pause = state.pause
    if pause is None or state.optimizer is None:
        return False
    if all(parameter.version < pause.version for parameter in parameters):
        return EquivalenceChecker().is_equivalent(pause.optimizer_settings, state.optimizer._get_settings())
    state.clear_pause()
    return False


def _adopt_optimizer(state: TrainingState, optimizer: Optimizer, *, takes_steps: bool) -> None:
    """Let `optimizer` continue the state of a loaded model, if it is equivalent to the saved one.

    A script that is run again cannot pass the same object. Between two calls of `fit`, a schedule that has
    ended starts again instead.
    """
    saved, pending = state.optimizer, state.pending_fit
    if saved is None or saved is optimizer or state.pause is None or not state.pause.is_loaded:
        return
    is_within_fit = pending is not None and (
        state.progress.epoch_count < pending.end_epoch or not takes_steps
    )
    if takes_steps and not is_within_fit and _has_schedule_ended(state):
        return
    if not EquivalenceChecker().is_equivalent(saved, optimizer):
        # Callbacks may have changed the settings, and would have changed those of `optimizer` likewise.
        if not is_within_fit or not EquivalenceChecker(as_constructed=True).is_equivalent(saved, optimizer):
            return
        if optimizer._get_changes():
            return
        for name, value in saved._get_settings().items():
            if not EquivalenceChecker().is_equivalent(value, getattr(optimizer, name)):
                setattr(optimizer, name, value)
    state.adopt_optimizer(optimizer)


def _has_schedule_ended(state: TrainingState) -> bool:
    schedule_state, progress = state.schedule_state, state.progress
    step_count = progress.step_count - schedule_state.start_step
    steps_per_epoch = -(-step_count // max(progress.epoch_count - schedule_state.start_epoch, 1))
    schedule = schedule_state.schedule
    return schedule is not None and step_count >= schedule._get_end_step(steps_per_epoch)


def _compute_data_checksum(source: DataSource) -> int:
    """An iterable may yield other batches each time, so its contents are omitted."""
    row_count, checksum = compute_digest(source) if source.row_count else (0, 0)
    return checksum + (row_count or 0)


def _compute_checksum(
    context: FitContext, config: FitConfig, callbacks: Sequence[Callback], data_checksum: int
) -> int:
    description = (
        data_checksum,
        config.validation and _compute_data_checksum(config.validation.source),
        (config.log_names, config.source.row_count and config.batch_size, config.shuffle),
        [(path, type(spec).__name__) for path, spec in config.step.objective.step.output_specs.items()],
        [table.tolist() for table in config.class_weights.values()],
        [parameter.shape for parameter in context.functions.get_structure().trainable_parameters],
        [callback._get_key() for callback in callbacks if isinstance(callback, EarlyStopping)],
    )
    return zlib.crc32(ascii(description).encode())
