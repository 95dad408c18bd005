"""Validates, orders and calls the callbacks of one `fit`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from itertools import filterfalse, takewhile

from ..base.arguments import validate_integer
from ..base.config import is_fastnn_class
from ..optimizers.schedules import ReduceOnPlateau, Schedule
from .callbacks import Callback, Checkpoint, CSVLog, EarlyStopping, Trainable
from .fit_config import FitConfig, require_logged
from .interrupts import SignalBlocker
from .tensorboard import TensorBoard

type Monitor = EarlyStopping | Checkpoint | ReduceOnPlateau


def check_callbacks(callbacks: object) -> None:
    for callback in callbacks if isinstance(callbacks, Sequence) else [None]:
        if isinstance(callback, Schedule):
            raise TypeError(
                f"callbacks holds {callback!r}, but a schedule is not a callback: pass it to the optimizer "
                "as its learning rate"
            )
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks must be a list of fastnn.Callback objects, got {callbacks!r}")
        for name in dir(type(callback)):
            if re.fullmatch(r"on_\w+_(begin|end)", name) and not hasattr(Callback, name):
                raise TypeError(
                    f"fit never calls {type(callback).__name__}.{name}: the hooks are on_fit_begin, "
                    "on_step_end, on_epoch_end and on_fit_end"
                )


def is_resumable(callback: Callback) -> bool:
    """Whether `callback` takes part in checkpoints: it writes them, or has state that they must hold."""
    return isinstance(callback, EarlyStopping | Checkpoint | CSVLog)


def _sort_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    """Reorder the resumable callbacks among their indices, so that a checkpoint holds what the others did.

    The checkpoint of every epoch comes after those of the best epoch. `TensorBoard` comes last, since it
    writes the values that the others add.
    """

    def get_priority(callback: Callback) -> int:
        return 1 + (callback.monitor is None) if isinstance(callback, Checkpoint) else 0

    resumable = iter(sorted(filter(is_resumable, callbacks), key=get_priority))
    ordered = [next(resumable) if is_resumable(callback) else callback for callback in callbacks]
    return sorted(ordered, key=lambda callback: isinstance(callback, TensorBoard))


def _find_step_interval(callback: Callback) -> int | None:
    if (
        callback.step_interval is None
        or getattr(callback.on_step_end, "__func__", None) is Callback.on_step_end
    ):
        return None
    return validate_integer(f"{type(callback).__name__}.step_interval", callback.step_interval)


class CallbackList:
    """The callbacks that one rank calls on `model`."""

    def __init__(self, callbacks: Sequence[Callback], model: Trainable, rank: int) -> None:
        check_callbacks(callbacks)
        self.is_active = bool(callbacks)
        self.is_builtin = all(is_fastnn_class(type(callback)) for callback in callbacks)
        self.model = model
        # The monitored values that callbacks must log, since `fit` does not.
        self.added_names: list[str] = []
        self._monitors = [item for item in callbacks if isinstance(item, EarlyStopping | Checkpoint)]
        self._callbacks = [callback for callback in callbacks if rank == 0 or not callback.first_rank_only]
        self._sorted = _sort_callbacks(self._callbacks) if callbacks else []
        self._step_hooks = [(item, count) for item in self._sorted if (count := _find_step_interval(item))]

    @property
    def step_intervals(self) -> set[tuple[int, bool]]:
        """The interval of each step hook, with whether the hook is custom and so may use the model."""
        return {(count, not is_fastnn_class(type(item))) for item, count in self._step_hooks}

    def notify_fit_begin(self, config: FitConfig) -> None:
        learning_rate = config.step.optimizer.learning_rate
        plateau = learning_rate._find_plateau() if isinstance(learning_rate, Schedule) else None
        for monitor in self._monitors if plateau is None else (*self._monitors, plateau):
            self._check_monitor(monitor, config)
        checkpoints: list[Checkpoint] = []
        for callback in self._callbacks:
            if isinstance(callback, Checkpoint):
                callback._set_ordinal(checkpoints)
                checkpoints.append(callback)
            callback.on_fit_begin(self.model, config.log_names)

    def _check_monitor(self, monitor: Monitor, config: FitConfig) -> None:
        if (name := monitor.monitor) is None:
            return
        if monitor.mode is not None and not self.is_builtin and name not in config.log_names:
            self.added_names.append(name)
            return
        require_logged(type(monitor).__name__, name, config.log_names)
        if monitor.mode is None and config.directions.get(name, False) is None:
            raise ValueError(
                f"{type(monitor).__name__} monitors {name!r}, whose direction is unknown, and has mode=None: "
                "pass mode='min' or mode='max', or monitor a Metric that sets higher_is_better"
            )

    def open_resources(self) -> AbstractContextManager[object]:
        """Return a context manager that closes what the callbacks have opened."""
        if not self._sorted:
            return nullcontext()
        with ExitStack() as stack:
            for callback in self._sorted:
                stack.callback(callback._close_resources)
                callback._open_resources(self.model)
            return stack.pop_all()

    def notify_resume(self) -> None:
        for callback in self._sorted:
            callback._on_resume(self.model)

    def notify_step_end(self, logs: Mapping[str, float]) -> None:
        state = self.model._training
        for callback, interval in self._step_hooks:
            step = state.progress.step_count
            if step % interval == 0 and callback.on_step_end(self.model, step, dict(logs)):
                state.stop_fit()

    @cached_property
    def epoch_phases(self) -> tuple[list[Callback], list[Callback], list[Callback]]:
        """Those that may log `added_names`, the resumable ones that no signal may interrupt, and the rest."""

        def is_logger(callback: Callback) -> bool:
            return bool(self.added_names) and not (
                is_resumable(callback) or isinstance(callback, TensorBoard)
            )

        loggers, others = list(filter(is_logger, self._sorted)), list(filterfalse(is_logger, self._sorted))
        atomic_count = len(list(takewhile(is_resumable, others)))
        return loggers, others[:atomic_count], others[atomic_count:]

    def notify_epoch_end(self, callbacks: Sequence[Callback], logs: dict[str, float]) -> None:
        state = self.model._training
        for callback in callbacks:
            if callback.on_epoch_end(self.model, state.progress.epoch_count, logs):
                state.stop_fit()

    def notify_logs_complete(self, logs: Mapping[str, float]) -> None:
        for callback in self._sorted:
            callback._on_logs_complete(logs)

    def notify_fit_end(self, signals: SignalBlocker) -> None:
        for callback in self._sorted:
            with signals if is_resumable(callback) else nullcontext():
                callback.on_fit_end(self.model)
