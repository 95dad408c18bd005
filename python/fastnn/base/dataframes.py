"""One interface, narwhals, to the data frames of pandas, Polars, Arrow and others.

pandas frames skip narwhals where NumPy reads them correctly, which saves 0.1 ms a call.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import narwhals


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def is_pandas(data: object) -> bool:
    """Whether `data` is a pandas frame or series."""
    return hasattr(type(data), "iloc")


def wrap_frame(name: str, frame: Any) -> narwhals.DataFrame[Any]:
    """Return `frame` as a narwhals frame, without a copy. Errors refer to it as `name`."""
    import narwhals  # noqa: PLC0415  (slow to import)

    if hasattr(type(frame), "__arrow_c_array__"):  # a record batch
        frame = narwhals.from_arrow(frame, backend="pyarrow").to_native()
    try:
        wrapped: narwhals.DataFrame[Any] = narwhals.from_native(frame, eager_only=True)
    except narwhals.exceptions.DuplicateError as error:
        raise ValueError(f"{name} needs distinct column names: {error}") from None
    except TypeError as error:
        raise TypeError(
            f"{name} is a {type(frame).__name__}, expected an in-memory pandas, Polars or Arrow frame. "
            "Collect a lazy frame first, as with x.collect()"
        ) from error
    if wrapped.implementation.is_pyarrow():  # which stores an unnamed pandas index as columns
        return wrapped.drop([label for label in wrapped.columns if label.startswith("__index_level_")])
    return wrapped


def get_column_names(name: str, frame: Any) -> list[Any]:
    return list((frame if is_pandas(frame) else wrap_frame(name, frame)).columns)


def select_columns(name: str, frame: Any, labels: Sequence[Any]) -> Any:
    return frame[labels] if is_pandas(frame) else wrap_frame(name, frame).select(labels).to_native()


def convert_frame(name: str, frame: Any) -> NDArray[Any]:
    """Return the cells as a 2-D array. Dates and durations stay objects, and are never cast to numbers."""
    if is_pandas(frame):
        return np.asarray(frame)
    wrapped = wrap_frame(name, frame)
    if wrapped.columns and all(dtype.is_float() or dtype.is_integer() for dtype in wrapped.schema.values()):
        return wrapped.to_numpy()
    columns = [
        column.to_numpy() if column.dtype.is_numeric() else np.fromiter(column.to_list(), object)
        for column in wrapped.iter_columns()
    ]
    return np.column_stack(columns) if columns else np.empty((len(wrapped), 0))


def check_row_order(named: Mapping[str, Any]) -> None:
    """Raise if two pandas objects have the same index labels in different orders."""
    indexes = [(name, data.index) for name, data in named.items() if is_pandas(data)]
    for position, (name, index) in enumerate(indexes):
        for other_name, other in indexes[:position]:
            if len(index) != len(other) or index.equals(other) or index.nlevels != other.nlevels:
                continue
            if _contradicts(index, other):
                raise ValueError(
                    f"{other_name} and {name} have the same index labels in different orders, "
                    f"{other[:5].tolist()} and {index[:5].tolist()} in their first rows. To pair rows by "
                    f"label, pass {name}.loc[{other_name}.index]. To pair them by position, pass "
                    f"{name}.reset_index(drop=True) and {other_name}.reset_index(drop=True)"
                )


def _contradicts(index: Any, other: Any) -> bool:
    """Indexes whose labels differ in part agree if one is the default, or if they sort the rows alike."""
    is_shared = index.isin(other)
    if is_shared.all() and other.isin(index).all():
        return True
    has_default = any(np.array_equal(labels, np.arange(len(labels))) for labels in (index, other))
    if has_default or is_shared.mean() <= 0.5 or not (index.is_unique and other.is_unique):
        return False
    return not np.array_equal(index.argsort(), other.argsort())
