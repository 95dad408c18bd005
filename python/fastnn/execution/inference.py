"""Passes over a whole data source that change no parameter."""

import sys
from collections.abc import Callable, Iterator, Sequence

from ..base.arguments import validate_integer
from ..base.arrays import FloatArray
from ..data.array_source import ArraySource
from ..data.iterable_source import IterableSource
from ..data.sources import DataSource
from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ..layers.trace_context import CarryMode
from ..objectives.objective import Objective
from ..objectives.reducers import MetricAccumulator
from .batching import choose_batch_size
from .data_checks import check_chunk
from .model_functions import ModelStructure, Specializer
from .runs import Run, iter_runs


def get_carry_mode(structure: ModelStructure, source: DataSource, batch_size: int | None) -> CarryMode | None:
    """Stateful layers carry their state from batch to batch only if the user has chosen the batches."""
    has_user_batches = batch_size is not None or isinstance(source, IterableSource)
    return "stateful" if structure.is_stateful and has_user_batches else None


class InferencePass:
    """Runs a model on every row of a source.

    Random numbers are derived from the batch index and from `draw_seed()`, which is called once, and only if
    the model has random ops.
    """

    def __init__(
        self,
        source: DataSource,
        specialize: Specializer,
        batch_size: int | None,
        draw_seed: Callable[[], int],
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.source, self.specialize = source, specialize
        self.carried_state: dict[str, FloatArray] = {}
        self._draw_seed, self._group = draw_seed, group
        self._seed: int | None = None
        self._step_count = 0
        sample = source.get_sample()
        row_count = source.row_count or len(sample)
        if batch_size is None:
            local_size = choose_batch_size(
                row_count, lambda size: specialize(sample, size).program.compiled.max_row_size
            )
            self.batch_size = local_size * (1 if group.is_sharded else group.size)
        else:
            self.batch_size = min(validate_integer("batch_size", batch_size), row_count)

    def iter_chunks(self, max_steps: int = sys.maxsize) -> Iterator[tuple[ArraySource, Iterator[Run]]]:
        """Yield each chunk of the source with the runs that cover it."""
        for data, batch_size in self._group.iter_evaluation_chunks(self.source, self.batch_size):
            yield data, iter_runs(data, batch_size, self.specialize, lambda: max_steps)

    def execute_run(self, run: Run, results: Sequence[FloatArray]) -> None:
        if self._seed is None and run.specialization.program.compiled.is_volatile:
            self._seed = self._draw_seed()
        run.execute_steps(
            results, carried_state=self.carried_state, seed=self._seed or 0, first_step=self._step_count
        )
        self._step_count += run.step_count

    def accumulate_statistics(self, objective: Objective) -> MetricAccumulator:
        """Run all rows from the start, and sum the statistics of all ranks."""
        self.carried_state, self._step_count, accumulator = {}, 0, None
        for _, runs in self.iter_chunks():
            for run in runs:
                if run.start == 0:
                    check_chunk(self.source, run.data, run.specialization, objective)
                self.execute_run(run, results := run.allocate_statistics())
                layout = run.specialization.info.layout
                accumulator = accumulator or MetricAccumulator(layout)
                accumulator.add_results(layout, results)
        if accumulator is None:  # this rank had no rows
            accumulator = MetricAccumulator(
                self.specialize(self.source.get_sample(), self.batch_size).info.layout
            )
        return accumulator.merge_ranks(self._group.all_gather(accumulator.sums))
