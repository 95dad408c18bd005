"""Splits a pass over data into runs: native calls that each take many batches."""

import math
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..base.arrays import FloatArray
from ..base.ragged import allocate_rows, get_values
from ..data.array_source import ArraySource
from ..graph.evaluation import SizeValue
from ..graph.program import Feed, RunResult
from ..graph.trace import InputKey
from .batching import RUN_SECONDS, split_into_batches
from .model_functions import ModelSpecialization, Specializer

_MAX_TIMINGS = 16


@dataclass
class Run:
    """`step_count` batches of `batch_size` rows from row `start` on, unless `batch_sizes` gives each size."""

    specialization: ModelSpecialization
    data: ArraySource
    start: int
    batch_size: int
    step_count: int
    batch_sizes: list[int] | None = None

    @property
    def end(self) -> int:
        return self.start + (sum(self.batch_sizes) if self.batch_sizes else self.step_count * self.batch_size)

    def allocate_statistics(self) -> list[FloatArray]:
        """Return arrays for the statistics of each step, or of each row where a reducer keeps rows."""
        end = self.end
        shapes = self.specialization.program.compute_output_shapes(
            self.data.get_variables(self.start, end, self.batch_size)
        )
        return [
            get_values(
                allocate_rows(
                    (end - self.start, *shapes[index][1:])
                    if reducer._keeps_rows
                    else (self.step_count, *shapes[index])
                )
            )
            for reducer, indices in self.specialization.info.layout.entries.values()
            for index in indices
        ]

    def execute_steps(
        self,
        results: Sequence[FloatArray],
        extra_feeds: Mapping[InputKey, Feed] | None = None,
        *,
        carried_state: dict[str, FloatArray] | None = None,
        seed: int = 0,
        first_step: int = 0,
        profile: bool = False,
    ) -> RunResult:
        """`extra_feeds` are the inputs other than data.

        The arrays in `carried_state` are read and replaced.
        """
        specialization, end, batch_size = self.specialization, self.end, self.batch_size
        variables = self.data.get_variables(self.start, end, batch_size)
        feeds = {**self.data.create_feeds(self.start, end), **(extra_feeds or {})}
        buffers = (
            self._create_state_buffers(carried_state or {}, variables)
            if specialization.info.carried_names
            else {}
        )
        feeds |= {name: (buffer[:-batch_size], None) for name, buffer in buffers.items()}
        start_time = time.perf_counter()
        result = specialization.program.run(
            [np.array(self.batch_sizes), *variables[1:]] if self.batch_sizes else variables,
            feeds,
            [*results, *(buffer[batch_size:] for buffer in buffers.values())],
            steps=self.step_count,
            is_chained=bool(buffers),
            seed=seed,
            first_step=first_step,
            profile=profile,
        )
        if len(specialization.step_seconds) >= _MAX_TIMINGS:
            specialization.step_seconds.clear()
        row_seconds = (time.perf_counter() - start_time) / (end - self.start)
        specialization.step_seconds[_get_timing_key(self.data, batch_size)] = row_seconds * batch_size
        if carried_state is not None:
            carried_state |= {name: buffer[-batch_size:].copy() for name, buffer in buffers.items()}
        return result

    def _create_state_buffers(
        self, carried_state: Mapping[str, FloatArray], variables: Sequence[SizeValue]
    ) -> dict[str, FloatArray]:
        """Return arrays in which each step reads its state from the rows that the previous step wrote."""
        names, buffers = self.specialization.info.carried_names, {}
        shapes = self.specialization.program.compute_output_shapes(variables)[-len(names) :]
        for name, shape in zip(names, shapes, strict=True):
            buffer = buffers[name] = np.zeros(
                ((self.step_count + 1) * self.batch_size, *shape[1:]), np.float32
            )
            if name in carried_state and carried_state[name].shape[1:] == shape[1:]:
                initial_state = carried_state[name][: self.batch_size]
                buffer[: len(initial_state)] = initial_state
        return buffers


def _get_timing_key(data: ArraySource, batch_size: int) -> Hashable:
    """Return a key for sizes whose steps take about as long. Sequences count by log2 of their mean length."""
    return batch_size, *(
        size if isinstance(size, int) else int(size[:: len(size) // 64 + 1].mean()).bit_length()
        for size in data.symbolic_sizes
    )


def count_steps_within(
    seconds: float, specialization: ModelSpecialization, data: ArraySource, batch_size: int
) -> int:
    """Return at least 1. Only timings at the same sizes count, since a small last batch is much faster."""
    if (
        specialization.program.compiled.runs_user_code
    ):  # an exception in user code must not lose finished steps
        return 1
    return int(seconds / specialization.step_seconds.get(_get_timing_key(data, batch_size), math.inf)) + 1


def _plan_batch_sizes(
    row_count: int,
    batch_size: int,
    specialization: ModelSpecialization,
    data: ArraySource,
    specialize: Specializer,
) -> list[int] | None:
    """Return the batch sizes for `row_count` rows if one run can take all, even a smaller last one."""
    if specialization.info.carried_names or np.ndarray in map(type, data.symbolic_sizes):
        return None
    remainder = row_count % batch_size
    if remainder and specialize(data, remainder) is not specialization:
        return None
    return split_into_batches(row_count, batch_size)


def count_epochs_per_run(data: ArraySource, batch_size: int, specialize: Specializer, max_steps: int) -> int:
    """Return how many epochs over `data` one run should take. Only short epochs gain by sharing a run."""
    specialization = specialize(data, batch_size)
    step_count = min(count_steps_within(RUN_SECONDS / 10, specialization, data, batch_size), max_steps)
    epoch_count = step_count // data.count_batches(batch_size)
    if epoch_count < 2 or not _plan_batch_sizes(len(data), batch_size, specialization, data, specialize):
        return 1
    return epoch_count


def iter_runs(
    data: ArraySource,
    batch_size: int,
    specialize: Specializer,
    get_max_steps: Callable[[], int] = lambda: sys.maxsize,
    epoch_count: int = 1,
) -> Iterator[Run]:
    """Yield runs that cover the rows. Their boundaries never change a result.

    If `data` holds several epochs, as `count_epochs_per_run` allows, one run takes them all.
    """
    row_count, start = len(data), 0
    if epoch_count > 1:
        batch_sizes = split_into_batches(row_count // epoch_count, batch_size) * epoch_count
        yield Run(specialize(data, batch_size), data, 0, batch_size, len(batch_sizes), batch_sizes)
        return
    for size in (batch_size, row_count % batch_size):
        while 0 < size <= (remaining := row_count - start):
            specialization, max_steps = specialize(data, size), 1  # a step hook may have changed the model
            if remaining > size:
                max_steps = min(count_steps_within(RUN_SECONDS, specialization, data, size), get_max_steps())
            run = Run(specialization, data, start, size, min(remaining // size, max_steps))
            if remaining % size and run.step_count < max_steps:
                run.batch_sizes = _plan_batch_sizes(remaining, size, specialization, data, specialize)
                run.step_count += bool(run.batch_sizes)
            yield run
            start = run.end
