"""Code that runs between steps and between epochs."""

import csv
import glob
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import Formatter
from typing import Any, Protocol

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import FloatArray
from ..base.files import write_atomically
from ..graph.parameter import Parameter
from ..objectives.reducers import GRADIENT_NORM_PREFIX
from ..optimizers.schedules import validate_mode
from .state import BestEpoch, TrainingState, read_monitored_value, select_numbers


class Trainable(Protocol):
    """The part of a `Model` that the built-in callbacks use."""

    seed: int

    @property
    def _training(self) -> TrainingState: ...

    def parameters(self) -> dict[str, Parameter]: ...

    def load_state_dict(self, state: Mapping[str, FloatArray]) -> None: ...

    def save(self, path: str | os.PathLike[str]) -> None: ...


class Callback:
    """Subclass this and override any of its methods.

    `model` is the `Model`; they may use it, except to fit.
    """

    # Whether only rank 0 calls it, as suits a callback that prints or writes.
    first_rank_only = False
    # `on_step_end` is called at multiples of this step count, or never if it is None. `fit` reads it once.
    step_interval: int | None = 1

    def on_fit_begin(self, model: Any, names: Sequence[str]) -> None:
        """Called before the first step, with the names of the values that each epoch will log."""

    def on_step_end(self, model: Any, step: int, logs: dict[str, float]) -> bool | None:
        """Called with the number of steps that the model has trained, and the logs of the last one.

        Return True to end the epoch now, and training after it.
        """
        return None

    def on_epoch_end(self, model: Any, epoch: int, logs: dict[str, float]) -> bool | None:
        """Called with the number of epochs that the model has trained. Return True to stop.

        Values that it adds to `logs` are recorded in the history, and can be monitored.
        """
        return None

    def on_fit_end(self, model: Any) -> None:
        """Called after the last epoch, also if a callback stops training, but not after an exception."""

    def _on_resume(self, model: Trainable) -> None:
        """Called after `on_fit_begin` if this `fit` continues one that was interrupted."""

    def _on_logs_complete(self, logs: Mapping[str, float]) -> None:
        """Called after `on_epoch_end` of all callbacks, with the values that they have added."""

    def _open_resources(self, model: Trainable) -> None:
        """Called before the first step, once all arguments have been validated."""

    def _close_resources(self) -> None:
        """Called at the end of `fit`, also after an exception."""


class EarlyStopping(Callback):
    """Stops after `patience` consecutive epochs that do not improve `monitor` by more than `min_delta`.

    The model ends with the best epoch's weights, also if it trains all epochs. A `fit` that resumes an
    interrupted one continues the count, and any other restarts it.

    `mode` is "min" or "max". It is needed only if the direction of `monitor` is unknown, as for a metric
    function or a value that a callback logs.
    """

    def __init__(
        self, *, monitor: str = "val_loss", patience: int = 5, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        self.monitor = monitor
        self.patience = validate_integer("patience", patience, minimum=0)
        self.min_delta = validate_float("min_delta", min_delta, 0)
        self.mode = validate_mode(mode)
        self.best: float | None = None
        self.best_epoch: int | None = None

    def on_fit_begin(self, model: Trainable, names: Sequence[str]) -> None:
        self.best = self.best_epoch = None

    def _on_resume(self, model: Trainable) -> None:
        best = model._training.get_best_epoch(self._get_key())
        self.best, self.best_epoch = best.value, best.epoch

    def on_epoch_end(self, model: Trainable, epoch: int, logs: Mapping[str, float]) -> bool:
        state, value = model._training, read_monitored_value(type(self).__name__, self.monitor, logs)
        if math.isnan(value) and state.objective.learning_rule is not None:  # a stage without that metric
            return False
        _require_defined(self, logs)
        best = state.get_best_epoch(
            self._get_key()
        )  # it is in the training state, so that checkpoints hold it
        improvement = state.compute_improvement(self.monitor, value, best.value, self.mode)
        stale_count = 0 if improvement > self.min_delta else best.stale_count + 1
        if improvement > 0:
            self.best, self.best_epoch = value, epoch
            best = BestEpoch(value, epoch, _copy_variable_parameters(model), stale_count)
        else:
            best = replace(best, stale_count=stale_count)
        state.set_best_epoch(self._get_key(), best)
        return stale_count >= max(self.patience, 1)

    def on_fit_end(self, model: Trainable) -> None:
        if weights := model._training.get_best_epoch(self._get_key()).weights:
            current = {name: parameter.memory for name, parameter in model.parameters().items()}
            model.load_state_dict(
                {name: current[name] if values is None else values for name, values in weights.items()}
            )

    def _get_key(self) -> str:
        return f"{self.monitor} {self.patience} {self.min_delta}" + (f" {self.mode}" if self.mode else "")


def _copy_variable_parameters(model: Trainable) -> dict[str, FloatArray | None]:
    constants = model._training.constant_parameters
    parameters = model.parameters().items()
    return {
        name: None if parameter in constants else parameter.memory.copy() for name, parameter in parameters
    }


def _require_defined(callback: EarlyStopping | Checkpoint, logs: Mapping[str, float]) -> None:
    monitor = callback.monitor or ""
    if monitor.endswith(("roc_auc", "average_precision")) and math.isnan(logs[monitor]):
        raise ValueError(
            f"{type(callback).__name__} monitors {monitor!r}, which is NaN because its data has only "
            "one class: pass data with both classes, or monitor another value"
        )


def _resolve_output_path(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    if not file.parent.is_dir():
        raise FileNotFoundError(f"cannot write the path {file}: the directory {file.parent} does not exist")
    return file


def _has_matching_file(pattern: Path) -> bool:
    """Whether a file has the name of `pattern`, with any text in its fields."""
    parts = Formatter().parse(pattern.name)
    return any(
        pattern.parent.glob("".join(glob.escape(text) + "*" * bool(field) for text, field, *_ in parts))
    )


class Checkpoint(Callback):
    """Saves the model after each epoch or, given `monitor`, after each epoch that is the best so far.

    The file name is a format string of the epoch and the logged values, such as "{epoch:02d}-{val_loss:.2f}".
    The model stores the best value, so a later `fit` does not replace the file by a worse one. `mode` is as
    for `EarlyStopping`.
    """

    first_rank_only = True
    _is_first = True
    _ordinal = 0  # among the checkpoints of a `fit` that have the same monitor and file name

    def __init__(
        self, path: str | os.PathLike[str], *, monitor: str | None = None, mode: str | None = None
    ) -> None:
        if mode is not None and monitor is None:
            raise ValueError(f"mode={mode!r} needs a value to monitor, got monitor=None")
        self.path = path
        self.monitor = monitor
        self.mode = validate_mode(mode)

    def on_fit_begin(self, model: Trainable, names: Sequence[str]) -> None:
        names = names if self.monitor is None or self.monitor in names else [*names, self.monitor]
        try:
            _resolve_output_path(self.path).name.format(epoch=1, **dict.fromkeys(names, 0.0))
        except (LookupError, ValueError) as error:
            raise ValueError(
                f"the name of {self.path} may use only {['epoch', *names]} in braces: {error!r}"
            ) from error
        self._is_first = True

    def on_epoch_end(self, model: Trainable, epoch: int, logs: Mapping[str, float]) -> None:
        pattern, state = _resolve_output_path(self.path), model._training
        if self.monitor is not None:
            key, value = self._get_key(state), read_monitored_value(type(self).__name__, self.monitor, logs)
            if state.objective.learning_rule is None:
                _require_defined(self, logs)
            if self._is_first and not _has_matching_file(pattern):
                state.set_checkpoint_value(key, None)
            self._is_first = False
            if (
                not state.compute_improvement(
                    self.monitor, value, state.checkpoint_values.get(key), self.mode
                )
                > 0
            ):
                return
            state.set_checkpoint_value(key, value)
        model.save(pattern.with_name(pattern.name.format(epoch=epoch, **logs)))

    def _set_ordinal(self, earlier_checkpoints: Iterable[Checkpoint]) -> None:
        identity = self.monitor, Path(self.path).name
        self._ordinal = sum(
            (other.monitor, Path(other.path).name) == identity for other in earlier_checkpoints
        )

    def _get_key(self, state: TrainingState) -> str:
        """The key omits the directory, which may move. Each stage of a learning rule has a separate loss."""
        rule = state.objective.learning_rule
        key = f"{self.monitor} {Path(self.path).name}" + (f" {rule.stage}" if rule and rule.stage else "")
        key += f" {self.mode}" if self.mode else ""
        return f"{key} #{self._ordinal}" if self._ordinal else key


class CSVLog(Callback):
    """Appends each epoch's number and logged values to a CSV file, which it creates if necessary.

    A number that a callback adds to the logs gets a column after those of `fit`.
    """

    first_rank_only = True
    _header: Sequence[str] = ()
    _last_row: Sequence[object] = ()

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

    def on_fit_begin(self, model: Trainable, names: Sequence[str]) -> None:
        expected = ["epoch", *map(_escape_column_name, names)]
        self._header, *_ = self._read_rows() or [expected]
        if self._header[: len(expected)] != expected:
            raise ValueError(
                f"{_resolve_output_path(self.path)} has the columns {self._header}, but this fit logs "
                f"{expected}: pass another path"
            )

    def _on_resume(self, model: Trainable) -> None:
        """Remove a last row that was written after the checkpoint, since its epoch runs again."""
        file = _resolve_output_path(self.path)
        *lines, last_line = (file.read_bytes() if file.is_file() else b"").splitlines(keepends=True) or [b""]
        if last_line.startswith(f"{model._training.progress.epoch_count + 1},".encode()):
            os.truncate(file, sum(map(len, lines)))

    def on_epoch_end(self, model: Trainable, epoch: int, logs: Mapping[str, float]) -> None:
        self._last_row = [epoch, *_select_cells(self._header[1:], logs)]
        with _resolve_output_path(self.path).open("a+b") as file:
            rows = [self._last_row] if file.tell() else [self._header, self._last_row]
            file.seek(max(file.tell() - 1, 0))
            separator = b"" if file.read() in (b"", b"\n") else b"\n"  # an editor may drop the last newline
            file.write(separator + _encode_rows(rows))

    def _on_logs_complete(self, logs: Mapping[str, float]) -> None:
        """Rewrite the file if its last row lacks a value of `logs`."""
        written_row, self._last_row = self._last_row, ()
        if not written_row:  # a subclass has skipped this epoch
            return
        names = map(_escape_column_name, select_numbers(logs))
        self._header = [*self._header, *(name for name in names if name not in self._header)]
        last_row = [written_row[0], *_select_cells(self._header[1:], logs)]
        if list(map(str, last_row)) != list(map(str, written_row)):  # as text, so that NaN equals NaN
            rows = [row + [""] * (len(last_row) - len(row)) for row in self._read_rows()[1:-1]]
            write_atomically(_resolve_output_path(self.path), _encode_rows([self._header, *rows, last_row]))

    def _read_rows(self) -> list[list[str]]:
        if not (file := _resolve_output_path(self.path)).exists():
            return []
        with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
            return list(csv.reader(text))


def _escape_column_name(name: str) -> str:
    """A spreadsheet would read a name that begins with one of these characters as a formula."""
    return f"'{name}" if name[:1] in "=+-@\t\r" else name


def _select_cells(columns: Sequence[str], logs: Mapping[str, float]) -> list[object]:
    cells = {_escape_column_name(name): value for name, value in select_numbers(logs).items()}
    return [cells.get(column, "") for column in columns]


def _encode_rows(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class GradientNorms(Callback):
    """Logs the L2 norm of each layer's gradient before clipping, averaged over the steps of an epoch.

    `norms[layer]` has one value for each epoch, as the history has under "gradient_norm/<layer>". Gradients
    that shrink from the last layer to the first are vanishing, and ones that grow are exploding.
    """

    def __init__(self) -> None:
        self.norms: dict[str, list[float]] = {}

    def on_epoch_end(self, model: Trainable, epoch: int, logs: Mapping[str, float]) -> None:
        for name, value in logs.items():
            if name.startswith(GRADIENT_NORM_PREFIX):
                self.norms.setdefault(name.removeprefix(GRADIENT_NORM_PREFIX), []).append(value)
