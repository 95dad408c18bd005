"""An undo log of the rows that updates overwrite in an embedding table. It replaces a copy of the table."""

from weakref import WeakKeyDictionary

import numpy as np

from ..base.arrays import FloatArray
from ..graph.dtypes import DType
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.trace import Trace, require_trace

_FLAGS_PER_WORD = 32


class _JournalArray(Parameter):
    """Zeros that occupy memory only in the pages that have been written."""

    def __init__(self, *shape: int) -> None:
        super().__init__(shape, trainable=False)

    @property
    def memory(self) -> FloatArray:
        if self._memory is None:
            self._memory = self._allocate_memory()
        return self._memory

    def release_memory(self) -> None:
        self._memory = None

    def get_validated_size(self) -> int:
        """A Program counts a snapshot of each parameter that it trains, which covers the journal."""
        return 0


class _JournalIntegers(_JournalArray):
    dtype = DType.INT32


class RowJournal:
    """The values that rows had before their first update since `clear_rows`. The update kernel appends."""

    def __init__(self, row_count: int, column_count: int) -> None:
        self._length = _JournalIntegers(1)
        self._flags = _JournalIntegers(-(-row_count // _FLAGS_PER_WORD))  # a bit for each row
        self._indices = _JournalIntegers(row_count)
        self._values = _JournalArray(row_count, column_count)

    def trace_inputs(self) -> dict[str, Value]:
        """Return the arrays as values of the current trace, by their names in the update kernel."""
        arrays = {
            "length": self._length,
            "flags": self._flags,
            "indices": self._indices,
            "values": self._values,
        }
        return {f"journal_{name}": require_trace().convert_to_value(array) for name, array in arrays.items()}

    def clear_rows(self) -> None:
        indices, flags = self._get_indices(), self._flags.memory
        # Filling 16 words takes about as long as clearing one by its index.
        flags[indices // _FLAGS_PER_WORD if 16 * len(indices) < len(flags) else ...] = 0
        self._length.memory[0] = 0

    def release_memory(self) -> None:
        """Clear the journal, and return the pages of its rows to the operating system."""
        self.clear_rows()
        self._values.release_memory()

    def restore_rows(self, table: FloatArray) -> None:
        """Write the logged rows into `table`."""
        indices = self._get_indices()
        table[indices] = self._values.memory[: len(indices)]

    def _get_indices(self) -> np.typing.NDArray[np.int32]:
        return self._indices.memory[: self._length.memory[0]].view(np.int32)


# All Programs that update a table share its journal, which is neither copied nor saved with it.
_journals: WeakKeyDictionary[Parameter, RowJournal] = WeakKeyDictionary()


class JournalContext:
    """Whether the row updates of a trace are logged."""

    is_enabled = False  # set for a model's steps, which a divergence must undo

    def open_journal(self, table: Parameter) -> dict[str, Value]:
        """Return the inputs with which an update logs the rows of `table`, or none if it need not."""
        if not self.is_enabled:
            return {}
        if table not in _journals:
            _journals[table] = RowJournal(*table.shape)
        return _journals[table].trace_inputs()


def find_complete_journals(trace: Trace) -> dict[Parameter, RowJournal]:
    """Return the journals of the tables that `trace` writes only in updates that log their rows."""
    is_logged: dict[Parameter, bool] = {}
    for node in trace.effects:
        for old, _ in node.writes:
            if (table := trace.find_parameter(old)) is not None and table in _journals:
                is_logged[table] = is_logged.get(table, True) and "journal_length" in node.inputs
    return {table: _journals[table] for table in is_logged if is_logged[table]}
