"""One input or target of a data set: a dense array, variable-length sequences or a sparse matrix."""

from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import numpy as np

from ..base.arrays import Array, convert_to_numeric, remap_error_rows
from ..base.ragged import Ragged, Rows, expand_ranges, get_values, locate_errors, replace_values
from ..graph.dim import Size
from ..graph.dtypes import MAX_INT32, DType
from ..graph.evaluation import SizeValue
from ..graph.nodes import Value
from ..graph.program import Feed
from ..graph.trace import InputKey, require_trace
from ..ops.sparse import densify_rows
from .keys import ColumnKey

# A range of rows, or their indices.
type RowSelection = slice | Array


class Column:
    """A dense array. Its second axis is symbolic in a Program, unless it holds images."""

    _is_encoded = False

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.values = get_values(rows)
        self.shape: tuple[Any, ...] = rows.shape

    def get_symbolic_sizes(self) -> tuple[SizeValue, ...]:
        """Return the sizes, other than the batch size, that a Program takes at run time."""
        return self.shape[1:2] if len(self.shape) < 4 else ()

    def get_signature(self) -> object:
        """Return the properties that a Program is specialized to."""
        is_boolean = self.values.dtype.kind == "b"  # so a mask, and not indices
        return type(self), is_boolean, len(self.shape), self.shape[1 + len(self.get_symbolic_sizes()) :]

    def trace_input(self, key: ColumnKey, batch_size: Size) -> Value:
        trace = require_trace()
        sizes = tuple(map(trace.add_variable, self.get_symbolic_sizes()))
        shape = (batch_size, *sizes, *self.shape[1 + len(sizes) :])
        leaf = trace.add_input(key, shape, is_encoded=self._is_encoded)
        if self.values.dtype.kind == "b":
            trace.mark_boolean(leaf)
        return leaf

    def create_feeds(self, key: ColumnKey, selection: RowSelection) -> dict[InputKey, Feed]:
        return {key: self._select_values(selection)}

    def gather_values(self, selection: RowSelection) -> Array:
        values, indices = self._select_values(selection)
        return values if indices is None else values[indices]

    def _select_values(self, selection: RowSelection) -> Feed:
        return (self.values[selection], None) if isinstance(selection, slice) else (self.values, selection)

    def copy(self) -> Column:
        return type(self)(replace_values(self.rows, self.values.copy()))

    def locate_errors(self) -> AbstractContextManager[None]:
        """Return a context in which errors about `values` report the user's row index."""
        return locate_errors(self.rows)


class EncodedColumn(Column):
    """The features that a `TableEncoder` has computed from a data frame."""

    _is_encoded = True


class SequenceColumn(Column):
    """Variable-length sequences, stored contiguously."""

    rows: Ragged

    def get_symbolic_sizes(self) -> tuple[SizeValue, ...]:
        return (self.rows.lengths,)

    def _select_values(self, selection: RowSelection) -> Feed:
        starts, lengths = self.rows.starts[:-1][selection], self.rows.lengths[selection]
        if isinstance(selection, slice):
            return self.values[starts[0] : starts[-1] + lengths[-1]], None
        return self.values, expand_ranges(starts, lengths)


class SparseColumn(Column):
    """A SciPy sparse matrix or array. An empty row gets one explicit zero, since no sequence may be empty."""

    rows: Ragged

    def __init__(self, name: str, matrix: Any) -> None:
        if len(matrix.shape) != 2 or not 0 < matrix.shape[1] <= MAX_INT32 or not matrix.shape[0]:
            raise ValueError(
                f"the sparse matrix {name} has the shape {matrix.shape}, expected at least one row and 1 to "
                f"{MAX_INT32} columns"
            )
        csr = matrix.tocsr()
        if not csr.has_canonical_format:  # duplicate or unsorted indices
            csr = csr.copy()
            csr.sum_duplicates()
        self.rows = Ragged(
            convert_to_numeric(name, csr.data[: csr.nnz]), np.diff(csr.indptr).astype(np.int64)
        )
        self.values, self.shape = self.rows.values, matrix.shape
        self._indices: Array = csr.indices
        self._padded_lengths = np.maximum(self.rows.lengths, 1)

    def get_symbolic_sizes(self) -> tuple[SizeValue, ...]:
        return (self._padded_lengths,)

    def get_signature(self) -> object:
        return type(self), self.shape[1]

    def trace_input(self, key: ColumnKey, batch_size: Size) -> Value:
        trace = require_trace()
        shape = (batch_size, trace.add_variable(self._padded_lengths))
        indices = trace.add_input((key, "indices"), shape, dtype=DType.INT32)
        values = trace.add_input((key, "values"), shape)
        return densify_rows(indices, values, int(self.shape[1]))

    def create_feeds(self, key: ColumnKey, selection: RowSelection) -> dict[InputKey, Feed]:
        indices, values = self._select_entries(selection, self._indices, self.values)
        return {(key, "indices"): indices, (key, "values"): values}

    def _select_values(self, selection: RowSelection) -> Feed:
        return self._select_entries(selection, self.values)[0]

    def _select_entries(self, selection: RowSelection, *arrays: Array) -> list[Feed]:
        """Select the non-zero entries of some rows from each of `arrays`."""
        lengths = self.rows.lengths[selection]
        indices = expand_ranges(self.rows.starts[:-1][selection], lengths)
        if lengths.all():
            return [(array, indices) for array in arrays]
        empty_row_offsets = lengths.cumsum()[lengths == 0]
        return [(np.insert(array[indices], empty_row_offsets, 0), None) for array in arrays]

    def copy(self) -> Column:
        return deepcopy(self)

    def locate_errors(self) -> AbstractContextManager[None]:
        return remap_error_rows(lambda index: (self.rows.locate_index(index)[0], int(self._indices[index])))


def create_column(rows: Rows) -> Column:
    return SequenceColumn(rows) if isinstance(rows, Ragged) else Column(rows)
