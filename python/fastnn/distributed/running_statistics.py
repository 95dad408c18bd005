"""Averages running statistics, such as those of batch norm, which each rank updates from its own rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ..graph.parameter import Parameter
from .process_group import ProcessGroup


class RunningStatistics:
    """The parameters that are not trainable. No training step reads them, so each epoch averages once."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._parameters = [parameter for parameter in parameters if not parameter.trainable]
        self._row_counts = [0] * len(self._parameters)  # of the rows that have updated each

    @contextmanager
    def count_rows(self, row_count: int) -> Iterator[None]:
        """Add `row_count` to the weight of each parameter that the block updates."""
        versions = [parameter.version for parameter in self._parameters]
        yield
        for index, (parameter, version) in enumerate(zip(self._parameters, versions, strict=True)):
            self._row_counts[index] += row_count * (parameter.version != version)

    @contextmanager
    def preserve_values(self) -> Iterator[None]:
        """Undo the block's updates."""
        copies = [parameter.memory.copy() for parameter in self._parameters]
        yield
        for parameter, values in zip(self._parameters, copies, strict=True):
            parameter.assign_if_changed(values)

    def average_over_ranks(self, group: ProcessGroup) -> None:
        local = {
            index: (row_count, self._parameters[index].memory)
            for index, row_count in enumerate(self._row_counts)
            if row_count
        }
        by_rank = group.all_gather(local)
        for index, parameter in enumerate(self._parameters):
            if updates := [entries[index] for entries in by_rank if index in entries]:
                row_counts, values = zip(*updates, strict=True)
                parameter.assign(np.average(np.array(values, np.float64), axis=0, weights=row_counts))
