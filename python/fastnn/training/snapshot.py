"""The weights to return to if training diverges.

Updates are fused into the backward pass, so a failed step cannot be undone in any other way.
"""

from collections.abc import Iterable, Mapping
from weakref import WeakSet

from ..base.arrays import FloatArray
from ..execution.row_journal import RowJournal
from ..graph.parameter import Parameter
from .state import TrainingProgress


class WeightSnapshot:
    """It copies a parameter only before a step writes it, into a buffer that later snapshots reuse.

    A table that is updated by rows is not copied: its journal holds the rows that have changed.
    """

    def __init__(self) -> None:
        self.progress = TrainingProgress()
        self._copies: dict[Parameter, FloatArray] = {}
        self._spare_buffers: dict[Parameter, FloatArray] = {}
        self._journals: dict[Parameter, RowJournal] = {}  # that have been cleared since the baseline
        self._used_journals: WeakSet[RowJournal] = WeakSet()

    def reset_baseline(self, progress: TrainingProgress) -> None:
        """Take the weights as they are now for the snapshot."""
        self.progress = progress
        self._journals.clear()
        if self._copies:
            self._copies, self._spare_buffers = {}, self._copies

    def save_parameters(
        self, parameters: Iterable[Parameter], journals: Mapping[Parameter, RowJournal]
    ) -> None:
        """Call this before a Program writes `parameters`, and logs the rows of some in `journals`."""
        for parameter in parameters:
            if parameter in self._copies:
                continue
            if parameter not in journals:
                self._copy_parameter(parameter)
            elif parameter not in self._journals:
                journals[parameter].clear_rows()
                self._journals[parameter] = journals[parameter]
                self._used_journals.add(journals[parameter])

    def _copy_parameter(self, parameter: Parameter) -> None:
        if (buffer := self._spare_buffers.pop(parameter, None)) is None:
            buffer = parameter.memory.copy()
        else:
            buffer[...] = parameter.memory
        if (journal := self._journals.pop(parameter, None)) is not None:  # earlier steps have updated rows
            journal.restore_rows(buffer)
        self._copies[parameter] = buffer

    def restore_parameters(self) -> None:
        for parameter, values in self._copies.items():
            parameter.assign(values)
        for table, journal in self._journals.items():
            journal.restore_rows(table.memory)
            table.mark_modified()

    def close(self) -> None:
        """Free the rows in the journals, which outlive the snapshot."""
        for journal in self._used_journals:
            journal.release_memory()
