"""Arrays in memory as a data source."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..base.arrays import Array, remap_error_rows
from ..base.trees import Path, flatten_tree, format_path, is_container, map_paths
from ..graph.evaluation import SizeValue
from ..graph.program import Feed
from ..graph.trace import InputKey
from .columns import Column, RowSelection
from .keys import INPUT_KEY, ColumnKey


@dataclass(frozen=True, eq=False)
class ArraySource:
    """Columns of equal length.

    It implements `DataSource`, and every data source yields chunks of this type.
    """

    columns: dict[ColumnKey, Column]
    input_structure: Any = "x"  # the tuples and dicts of `x`, with a placeholder string for each leaf
    target_paths: tuple[Path, ...] = ()
    row_indices: Array | None = None  # the selected rows, in order; None selects all
    name_prefix: str = ""  # of the column names in messages
    reported_indices: Array | None = None  # the index in messages of each row of a chunk
    # Returns the indices of the training and the validation rows, for data that a random split would leak.
    split: Callable[[Any], tuple[Array, Array]] | None = None
    is_padding_batch: bool = (
        False  # whether it replaces a rank's empty part of a batch, with a weight of zero
    )

    def __len__(self) -> int:
        return self.row_count

    @cached_property
    def row_count(self) -> int:
        if self.row_indices is not None:
            return len(self.row_indices)
        return int(next(iter(self.columns.values())).shape[0])

    @cached_property
    def signature(self) -> Hashable:
        """The properties that a Program is specialized to."""
        return tuple([(key, column.get_signature()) for key, column in self.columns.items()])

    @cached_property
    def symbolic_sizes(self) -> list[SizeValue]:
        """The run-time sizes other than the batch size. Sequence lengths include those of unselected rows."""
        return [size for column in self.columns.values() for size in column.get_symbolic_sizes()]

    def get_input_columns(self) -> dict[ColumnKey, Column]:
        keys = (ColumnKey("x", path) for path in flatten_tree(self.input_structure, is_container))
        return {key: self.columns[key] for key in keys}

    def arrange_inputs(self, items: dict[ColumnKey, Any]) -> Any:
        """Return the inputs among `items` in the tuples and dicts that the user passed as `x`."""
        return map_paths(lambda path, _: items[ColumnKey("x", path)], self.input_structure, is_container)

    def has_only_input(self, array: object) -> bool:
        """Whether the only column is the input `array` itself, with no conversion."""
        return list(self.columns) == [INPUT_KEY] and self.columns[INPUT_KEY].values is array

    def get_selection(self, start: int, end: int) -> RowSelection:
        return slice(start, end) if self.row_indices is None else self.row_indices[start:end]

    def get_variables(self, start: int, end: int, batch_size: int) -> list[SizeValue]:
        """Return the size variables of a run over the rows from `start` to `end`."""
        selection = self.get_selection(start, end)
        return [
            batch_size,
            *(size if isinstance(size, int) else size[selection] for size in self.symbolic_sizes),
        ]

    def create_feeds(self, start: int, end: int) -> dict[InputKey, Feed]:
        selection = self.get_selection(start, end)
        feeds: dict[InputKey, Feed] = {}
        for key, column in self.columns.items():
            feeds |= column.create_feeds(key, selection)
        return feeds

    def gather_values(self, column: Column) -> Array:
        """Return the values of `column` in the selected rows."""
        return column.gather_values(self.get_selection(0, len(self)))

    def find_weight_key(self, path: Path) -> ColumnKey | None:
        """Return the key of the sample weights that apply to the output at `path`."""
        for length in range(len(path) + 1):
            if (key := ColumnKey("sample_weight", path[:length])) in self.columns:
                return key
        return None

    def format_name(self, key: ColumnKey) -> str:
        return self.name_prefix + format_path(key.role, key.path)

    def locate_errors(self, key: ColumnKey) -> AbstractContextManager[object]:
        """Return a context in which errors about the values of a column report the user's row index."""
        context = self.columns[key].locate_errors()
        if self.reported_indices is None:
            return context
        stack = ExitStack()
        stack.enter_context(report_row_indices(self.reported_indices))
        stack.enter_context(context)
        return stack

    def select_rows(self, indices: Array) -> ArraySource:
        return replace(self, row_indices=indices if self.row_indices is None else self.row_indices[indices])

    def map_chunks(self, function: Callable[[ArraySource], ArraySource]) -> ArraySource:
        return function(self)

    def count_batches(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def get_sample(self) -> ArraySource:
        return self

    def read_targets(self) -> ArraySource:
        return self

    def iter_chunks(self, batch_size: int, start: int = 0) -> Iterator[Chunk]:
        yield self.select_rows(np.arange(start, len(self))) if start else self, batch_size


# Consecutive rows of a data source, and the size of their batches.
type Chunk = tuple[ArraySource, int]


def report_row_indices(indices: Array | None) -> AbstractContextManager[None]:
    """Return a context in which errors about row `i` report `indices[i]`."""
    return nullcontext() if indices is None else remap_error_rows(lambda row: (int(indices[row]),))
