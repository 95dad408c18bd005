"""The output of `fit`: a line for each epoch and, on a terminal, a bar while the epoch runs."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..objectives.reducers import GRADIENT_NORM_PREFIX


def _format_logs(logs: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" for name, value in logs.items() if not name.startswith(GRADIENT_NORM_PREFIX)
    )


class ProgressBar:
    def __init__(
        self, epoch_count: int, batch_count: int | None, is_verbose: bool, unit: str = "epoch"
    ) -> None:
        self._epoch_count = epoch_count
        self._batch_count = batch_count
        self._is_verbose = is_verbose
        self._unit = unit
        self._bar: Any = None
        self._epoch = 1
        self._start_time = 0.0

    def start_timer(self) -> None:
        self._start_time = time.perf_counter()

    def update_bar(self, completed_count: int, compute_logs: Callable[[], Mapping[str, float]]) -> None:
        """A bar appears once an epoch takes more than one run."""
        if (
            self._bar is None
            and self._is_verbose
            and completed_count != self._batch_count
            and sys.stderr.isatty()
        ):
            from tqdm import tqdm  # noqa: PLC0415  (slow to import)

            self._bar = tqdm(desc=self._format_title(), total=self._batch_count, unit="batch", leave=False)
        if self._bar is not None:
            self._bar.set_postfix_str(_format_logs(compute_logs()), refresh=False)
            self._bar.update(completed_count - self._bar.n)

    def end_epoch(self, logs: Mapping[str, float]) -> None:
        if self._is_verbose:
            self.close()
            seconds = time.perf_counter() - self._start_time
            print(
                f"{self._format_title()}  {_format_logs(logs)}  ({seconds:.2f} s)",
                file=sys.stderr,
                flush=True,
            )
            self._epoch += 1
            self.start_timer()

    def _format_title(self) -> str:
        return f"{self._unit} {self._epoch:>{len(str(self._epoch_count))}}/{self._epoch_count}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
