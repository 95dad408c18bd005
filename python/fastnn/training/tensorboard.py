"""Writes logged values as TensorBoard event files."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..base.arguments import validate_integer
from ..base.optional import import_optional
from .callbacks import Callback, Trainable
from .state import select_numbers

_FLUSH_SECONDS = 5


class TensorBoard(Callback):
    """Writes the logs of each epoch as "epoch/<name>", and of every `step_interval`-th step as "step/<name>".

    Both are indexed by the model's step count. It needs tensorboardX, and creates `directory`.
    """

    first_rank_only = True
    _writer: Any = None

    def __init__(self, directory: str | os.PathLike[str], *, step_interval: int | None = None) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory must be a path, got {directory!r}")
        self.directory = directory
        self.step_interval = (
            None if step_interval is None else validate_integer("step_interval", step_interval)
        )

    def on_fit_begin(self, model: Trainable, names: Sequence[str]) -> None:
        import_optional("tensorboardX", "the TensorBoard callback")
        directory = self._resolve_directory()
        directory.mkdir(parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK | os.X_OK):
            raise PermissionError(f"cannot write to the directory {directory}: expected write permission")

    def on_step_end(self, model: Trainable, step: int, logs: Mapping[str, float]) -> None:
        self._write_scalars("step", step, logs)

    def on_epoch_end(self, model: Trainable, epoch: int, logs: Mapping[str, float]) -> None:
        self._write_scalars("epoch", model._training.progress.step_count, logs)

    def _open_resources(self, model: Trainable) -> None:
        self._writer = import_optional("tensorboardX", "the TensorBoard callback").SummaryWriter(
            str(self._resolve_directory()),
            # TensorBoard then hides the steps that a killed process wrote after its last checkpoint.
            purge_step=model._training.progress.step_count + 1,
            flush_secs=_FLUSH_SECONDS,
            # The rest of a file's name changes only once a second.
            filename_suffix=f".{time.time_ns()}",
        )

    def _close_resources(self) -> None:
        if (writer := vars(self).pop("_writer", None)) is not None:
            writer.close()

    def _write_scalars(self, prefix: str, step: int, logs: Mapping[str, object]) -> None:
        for name, value in select_numbers(logs).items():
            self._writer.add_scalar(f"{prefix}/{name}", value, step)

    def _resolve_directory(self) -> Path:
        return Path(self.directory).expanduser().absolute()
