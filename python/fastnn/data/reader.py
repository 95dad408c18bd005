"""Converts the arguments `x`, `y` and `sample_weight` to columns."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..base.arrays import Array, InvalidValueError, check_values, get_frame_values, is_sparse
from ..base.dataframes import check_row_order, is_frame
from ..base.ragged import Ragged, convert_to_numeric_rows, require_nonempty
from ..base.trees import Path, flatten_tree, format_path, is_branch, map_paths
from .array_source import ArraySource, report_row_indices
from .columns import Column, EncodedColumn, SparseColumn, create_column
from .frames import get_labeled_items, get_shared_labels, reorder_labels
from .images import is_image
from .keys import ColumnKey
from .labels import encode_targets
from .schema import Schema

_LIST_HINT = ". A list holds samples, and a tuple or dict holds several inputs or outputs"


class InputEncoder(Protocol):
    """A layer that converts raw data, such as text or a data frame, to numbers."""

    def _encode_input(self, name: str, data: Any) -> Any: ...


class InputConsumer(Protocol):
    """The part of a model that decides how its inputs are read."""

    def _find_encoder(self, key: ColumnKey, data: object) -> InputEncoder | None: ...

    def _has_table_encoder(self) -> bool: ...

    def _check_labels(self, name: str, labels: object) -> None: ...

    def _iter_schemas(self) -> Iterable[Schema]:
        """Yield the schemas of the model and of the models inside it."""


@dataclass(frozen=True)
class TargetFormat:
    """How the targets of one output are read."""

    is_padded: bool = False  # whether they are label sequences, which are padded as CTC needs
    ignored_label: int | None = None
    is_input: bool = False  # whether they are read like x, as for a contrastive loss


class DataReader:
    """Reads arrays, and adds the class labels and column names that it finds to `schema`.

    Without `get_target_format`, it reads only inputs.
    """

    def __init__(
        self,
        schema: Schema,
        consumer: InputConsumer | None = None,
        *,
        name_prefix: str = "",
        get_target_format: Callable[[Path], TargetFormat] | None = None,
        requires_targets: bool = True,
    ) -> None:
        self.schema = schema
        self.name_prefix = name_prefix
        self.reads_targets = get_target_format is not None
        self.requires_targets = requires_targets
        self._consumer = consumer
        self._get_target_format = get_target_format

    def read_arrays(
        self, x: Any, y: Any = None, sample_weight: Any = None, reported_indices: Array | None = None
    ) -> ArraySource:
        """Return columns of equal length. Their values are validated later, against the traced model."""
        columns: dict[ColumnKey, Column] = {}

        def read_leaf(path: Path, leaf: object) -> str:
            key = ColumnKey("x", path)
            columns[key] = self._read_input(key, leaf)
            return "x"

        if is_branch(x) or (self.reads_targets and (type(y) is not np.ndarray or sample_weight is not None)):
            _check_index_alignment({"x": x, "y": y, "sample_weight": sample_weight})
        with report_row_indices(reported_indices):
            try:
                input_structure = map_paths(read_leaf, _sort_keys(x))
            except (TypeError, ValueError) as error:
                self._require_frame(x, error)
                raise
            if not columns:
                raise ValueError(f"{self.name_prefix}x is missing: expected an array, got {x!r}")
            targets = self.read_targets(y) if self.reads_targets else {}
            target_paths = tuple([key.path for key in targets])
            columns |= targets
            if self.reads_targets and sample_weight is not None:
                columns |= self.read_weights(sample_weight, target_paths)
        self._check_row_counts(columns)
        return ArraySource(columns, input_structure, target_paths, None, self.name_prefix, reported_indices)

    def _check_row_counts(self, columns: dict[ColumnKey, Column]) -> None:
        first_key = next(iter(columns))
        row_count = columns[first_key].shape[0]
        for key, column in columns.items():
            if column.shape[:1] != (row_count,):
                is_ragged = isinstance(column.rows, Ragged)
                actual = f"{column.shape[0]} rows" if is_ragged else f"the shape {column.shape}"
                hint = _LIST_HINT * (min((row_count, *column.shape[:1])) < 10 or key.role == "x")
                raise ValueError(
                    f"{self.name_prefix}{key} has {actual}, but {self.name_prefix}{first_key} has "
                    f"{row_count} rows{hint}"
                )

    def _require_frame(self, x: object, cause: Exception) -> None:
        has_encoder = self._consumer is not None and self._consumer._has_table_encoder()
        if has_encoder and not any(map(is_frame, flatten_tree(x).values())):
            raise TypeError(
                f"a TableEncoder takes a data frame, but {self.name_prefix}x is a {type(x).__name__}. For "
                "one record, pass pandas.DataFrame([record])"
            ) from cause

    def read_targets(self, y: object) -> dict[ColumnKey, Column]:
        assert self._get_target_format is not None
        columns = {}
        for path, leaf in flatten_tree(_sort_keys(y)).items():
            key, stored_classes = ColumnKey("y", path), self.schema.classes.get(path)
            if (target_format := self._get_target_format(path)).is_input:
                columns[key] = self._read_input(key, leaf)
                continue
            name, leaf_data = self.name_prefix + format_path("y", path), self.reorder_columns(key, leaf)
            if self._consumer is not None:
                self._consumer._check_labels(name, leaf_data)
            rows, classes = encode_targets(
                name, leaf_data, stored_classes, target_format.is_padded, target_format.ignored_label
            )
            if classes is not stored_classes and classes is not None:
                self.schema = replace(self.schema, classes={**self.schema.classes, path: classes})
            require_nonempty(name, rows)
            columns[key] = create_column(rows)
        if not columns and self.requires_targets:
            raise ValueError(f"{self.name_prefix}y is missing: expected the targets of the loss, got {y!r}")
        return columns

    def _read_input(self, key: ColumnKey, x: Any) -> Column:
        name = self.name_prefix + format_path(key.role, key.path)
        if type(x) is not np.ndarray or x.dtype.kind not in "biuf":
            if is_sparse(x) and x.ndim == 2:
                return SparseColumn(name, x)
            encoder = None if self._consumer is None else self._consumer._find_encoder(key, x)
            if encoder is not None and is_frame(x):
                return EncodedColumn(encoder._encode_input(name, x))
            x = self._decode_input(key, name, x) if encoder is None else encoder._encode_input(name, x)
        rows = convert_to_numeric_rows(name, x)
        if not rows.shape:
            raise ValueError(f"{name} has no rows: expected an array of samples, got the scalar {rows}")
        require_nonempty(name, rows)
        return create_column(rows)

    def _decode_input(self, key: ColumnKey, name: str, x: Any) -> Any:
        """Return the numbers in a data frame or in image files. Other data only has its columns reordered."""
        if is_frame(x):
            return get_frame_values(name, self.reorder_columns(key, x))
        is_sequence = isinstance(x, list | tuple) or (
            getattr(x, "ndim", 0) == 1 and isinstance(x, Collection)
        )
        items = x if is_sequence and not is_sparse(x) else [x]
        if not len(items) or not is_image(first_item := next(iter(items))):
            return self.reorder_columns(key, x)
        if key not in self.schema.images:
            raise TypeError(
                f"{name} must hold real numbers, got {first_item!r:.60}. For text, begin the model with a "
                "Vocabulary. For image files, fit it on an ImageFolder, or read them with "
                "datasets.load_image and apply any transform of the data set"
            )
        return self.schema.images[key].read_all(list(items))

    def read_weights(self, sample_weight: object, target_paths: Collection[Path]) -> dict[ColumnKey, Column]:
        columns = {}
        for path, leaf in flatten_tree(_sort_keys(sample_weight)).items():
            key = ColumnKey("sample_weight", path)
            name = f"{self.name_prefix}{key}"
            if not any(target_path[: len(path)] == path for target_path in target_paths):
                raise ValueError(f"{name} has no matching targets: there is no {format_path('y', path)}")
            rows = convert_to_numeric_rows(name, leaf)
            if not isinstance(rows, Ragged):
                rows = rows[:, 0] if rows.shape[1:] == (1,) else np.atleast_1d(rows)
            column = columns[key] = create_column(rows)
            with column.locate_errors():
                check_values(name, column.values)
                if column.values.size and column.values.min() < 0:
                    index = int(column.values.argmin())
                    raise InvalidValueError.from_flat_index(
                        f"{name} cannot be negative, but", column.values, index
                    )
        return columns

    def reorder_columns(self, key: ColumnKey, data: Any) -> Any:
        """Return a data frame, or a list of frames or of their rows, in the column order that `fit` saw."""
        if type(data) is np.ndarray and data.dtype.kind != "O":
            return data
        if not (items := [data] if is_frame(data) else get_labeled_items(data)):
            return data
        order = self.schema.columns.get(key) or self._record_columns(key, get_shared_labels(str(key), items))
        if order is None:
            return data
        name = f"{self.name_prefix}{key}"
        if is_frame(data):
            return reorder_labels(name, data, order)
        return [reorder_labels(f"row {index} of {name}", item, order) for index, item in enumerate(items)]

    def _record_columns(self, key: ColumnKey, names: tuple[str, ...]) -> tuple[str, ...] | None:
        """Return the order of columns that `key` has not had before, and add it to the schema."""
        if len(names) < 2:
            return None
        # The same frame may be passed by position in one call, and by keyword in another.
        if (order := self.schema.find_column_order(key, names)) is not None:
            return order
        # A fitted model inside this one has the order that its weights need.
        schemas = () if self._consumer is None else self._consumer._iter_schemas()
        order = next(filter(None, (schema.find_column_order(key, names) for schema in schemas)), names)
        self.schema = replace(self.schema, columns={**self.schema.columns, key: order})
        return order


def _check_index_alignment(arguments: dict[str, object]) -> None:
    check_row_order(
        {
            format_path(name, path): leaf
            for name, tree in arguments.items()
            if type(tree) is not np.ndarray
            for path, leaf in flatten_tree(tree).items()
        }
    )


def _sort_keys(tree: Any) -> Any:
    """Return `tree` with each dict sorted by key, so that results do not depend on insertion order."""
    if not is_branch(tree):
        return tree
    if isinstance(tree, tuple):
        return tuple(map(_sort_keys, tree))
    if not all(isinstance(key, str) for key in tree):
        raise TypeError(f"a dict passed as x, y or sample_weight must have strings as keys, got {list(tree)}")
    return {key: _sort_keys(tree[key]) for key in sorted(tree)}
