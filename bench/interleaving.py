"""Verify that framework configurations compute the same losses, then time them in interleaved rounds."""

import math
import statistics
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

import numpy as np

from networks import Network
from worker import FrameworkConfig, Task, VariantFailedError, Worker

# A variant that is more than MAX_SLOWDOWN times slower than its framework's fastest is not timed again.
# It runs MIN_ROUND_COUNT rounds first, because any single round may be an outlier.
MAX_SLOWDOWN, MIN_ROUND_COUNT = 1.5, 2
# The warm-up timeout is this many epochs of the framework's fastest variant, plus this many seconds.
WARM_UP_TIMEOUT_EPOCHS, WARM_UP_TIMEOUT_SECONDS = 3, 3.0
# Inside lax.scan, a step with convolutions can take minutes. This is the timeout for that variant's
# initial steps, excluding compilation.
SCAN_TIMEOUT_SECONDS = 5.0

# Adam amplifies the rounding error of a near-zero gradient to a full-size update, so runs diverge as they
# train. The tolerance is a fraction of the first loss plus a fraction of the cumulative change in loss.
LOSS_TOLERANCE, LOSS_CHANGE_TOLERANCE = 1e-4, 0.02
BFLOAT16_TOLERANCE_FACTOR = 30


@dataclass
class BenchmarkResult:
    config: FrameworkConfig
    version: str
    batch_count: int
    losses: list[float] = field(default_factory=list)
    step_milliseconds: list[float] = field(default_factory=list)  # one entry per round
    peak_megabytes: float | None = None

    @property
    def median_milliseconds(self) -> float:
        """The median step time, or infinity for a variant that timed out or crashed."""
        return statistics.median(self.step_milliseconds or [math.inf])


def verify_losses(task_name: str, results: list[BenchmarkResult]) -> None:
    """Exit with an error if the initial losses in `results` differ by more than the tolerance."""
    losses = np.array([result.losses for result in results])
    expected = np.median(losses, axis=0)
    cumulative_change = np.abs(np.diff(expected, prepend=expected[0])).cumsum()
    tolerance = LOSS_TOLERANCE * expected[0] + LOSS_CHANGE_TOLERANCE * cumulative_change
    is_float32 = np.array([result.config.precision == "float32" for result in results])
    if (np.ptp(losses[is_float32], axis=0) > tolerance).any() or not (
        abs(losses - expected) <= BFLOAT16_TOLERANCE_FACTOR * tolerance
    ).all():
        listing = "".join(f"\n  {result.config}: {result.losses}" for result in results)
        raise SystemExit(
            f"{task_name}: expected the initial losses to agree within {tolerance} "
            f"({BFLOAT16_TOLERANCE_FACTOR} times that in bfloat16), got:{listing}"
        )


def _find_min_milliseconds(config: FrameworkConfig, results: list[BenchmarkResult]) -> float:
    """Return the minimum step time of the variants with `config`'s framework, precision and thread count."""
    return min(
        result.median_milliseconds
        for result in results
        if (result.config.name, result.config.thread_count) == (config.name, config.thread_count)
    )


def _time_round(worker: Worker, result: BenchmarkResult, epoch_count: int) -> None:
    timing = worker.run_epochs(epoch_count)
    result.step_milliseconds.append(1000 * timing.seconds / (epoch_count * result.batch_count))
    result.peak_megabytes = timing.peak_megabytes


def _calibrate_epoch_count(worker: Worker, round_seconds: float, timeout: float | None) -> int:
    """Warm up `worker`, and return the number of epochs that take about `round_seconds`."""
    epoch_count = 1
    elapsed = worker.run_epochs(epoch_count, timeout).seconds
    if elapsed < 2 * round_seconds:
        elapsed = worker.run_epochs(epoch_count).seconds
    while elapsed < round_seconds / 4:
        epoch_count *= 4
        elapsed = worker.run_epochs(epoch_count).seconds
    return math.ceil(epoch_count * round_seconds / elapsed)


def run_interleaved(
    task: Network | Task, configs: list[FrameworkConfig], round_count: int, round_seconds: float
) -> list[BenchmarkResult]:
    """Time `task` with each of `configs`, in `round_count` rounds of about `round_seconds` or longer."""
    with ExitStack() as stack:
        # The workers start and compile concurrently. Timing begins once all are ready and suspended.
        workers = [stack.enter_context(closing(Worker(config, task))) for config in configs]
        results = [
            BenchmarkResult(config, **vars(worker.wait_until_ready()))
            for config, worker in zip(configs, workers, strict=True)
        ]
        entries = list(zip(workers, results, strict=True))
        for worker, result in entries:
            timeout = SCAN_TIMEOUT_SECONDS if result.config.variant == "scan" else None
            with suppress(VariantFailedError):
                result.losses = worker.receive_initial_losses(timeout)
        entries = [(worker, result) for worker, result in entries if result.losses]
        verify_losses(task.name, [result for _, result in entries])

        calibrated_entries = []
        for worker, result in entries:
            min_epoch_seconds = _find_min_milliseconds(result.config, results) * result.batch_count / 1000
            timeout = WARM_UP_TIMEOUT_EPOCHS * min_epoch_seconds + WARM_UP_TIMEOUT_SECONDS
            try:
                epoch_count = _calibrate_epoch_count(
                    worker, round_seconds, timeout if math.isfinite(timeout) else None
                )
                _time_round(worker, result, epoch_count)
            except VariantFailedError:
                continue
            calibrated_entries.append((worker, result, epoch_count))

        for round_index in range(1, round_count):
            for worker, result, epoch_count in calibrated_entries:
                max_milliseconds = MAX_SLOWDOWN * _find_min_milliseconds(result.config, results)
                is_fast_enough = min(result.step_milliseconds) <= max_milliseconds
                if (is_fast_enough or round_index < MIN_ROUND_COUNT) and worker.process.poll() is None:
                    with suppress(VariantFailedError):
                        _time_round(worker, result, epoch_count)
    return results
