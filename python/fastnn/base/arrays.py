"""Conversion of user data to arrays that the kernels can read, and validation of their values."""

import itertools
import math
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .dataframes import convert_frame, get_column_names, is_frame

type Array = NDArray[Any]
type FloatArray = NDArray[np.float32]

# Values per native call. Ctrl-C is handled between calls, and a memory map may read them from disk.
_VALIDATION_CHUNK_SIZE = 2**22
# Types of list items that `np.asarray` reads correctly.
_PLAIN_TYPES = frozenset({bool, int, float, str, np.ndarray, *np.sctypeDict.values()})


class InvalidValueError(ValueError):
    """An invalid array element. The message is `prefix`, the row, `value`, the other indices and `suffix`."""

    def __init__(self, prefix: str, index: tuple[int, ...], value: object, suffix: str = "") -> None:
        super().__init__(prefix, index, value, suffix)

    @classmethod
    def from_flat_index(
        cls, prefix: str, array: Array, flat_index: int, suffix: str = ""
    ) -> InvalidValueError:
        """Create the error for the element of `array` at `flat_index`, in C order."""
        index = tuple(map(int, np.unravel_index(flat_index, array.shape)))
        return cls(prefix, index or (0,), array[index], suffix)

    def __str__(self) -> str:
        prefix, (row, *inner_index), value, suffix = self.args
        return f"{prefix} row {row} has {value}{f' at {inner_index}' if inner_index else ''}{suffix}"


@contextmanager
def remap_error_rows(map_row: Callable[[int], tuple[int, ...]]) -> Iterator[None]:
    """Replace the row of an `InvalidValueError` by `map_row(row)`, its index in the user's data."""
    try:
        yield
    except InvalidValueError as error:
        prefix, (row, *inner_index), value, suffix = error.args
        error.args = prefix, (*map_row(row), *inner_index), value, suffix
        raise


def is_sparse(data: object) -> bool:
    return hasattr(type(data), "tocsr")


def is_array(data: object) -> bool:
    """Return whether `data` converts to an array through one of the array protocols."""
    return (
        hasattr(data, "__array__")
        or hasattr(data, "__dlpack__")
        or hasattr(data, "__array_interface__")
        or isinstance(data, Buffer)
        or is_sparse(data)
    )


def convert_to_array(name: str, data: object) -> Array:
    """Return `data` as a NumPy array of a built-in dtype, without a copy where possible."""
    array = data if type(data) is np.ndarray else _convert_object(name, data)
    # Extension dtypes, such as bfloat16 and float8, convert to float32 without loss.
    is_extension = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_extension else array


def _convert_object(name: str, data: Any) -> Array:
    if isinstance(data, list | tuple):
        items = _convert_items(name, data)
        try:
            return np.asarray(items)
        except ValueError as error:
            raise ValueError(f"the rows of {name} differ in shape, expected one shape: {error}") from error
    if isinstance(data, np.ndarray):
        if np.any(getattr(data, "mask", False)):
            raise ValueError(
                f"{name} has masked values ({np.ma.count_masked(data)} of {data.size}), expected none: "
                "fill them in or drop their rows"
            )
    elif hasattr(type(data), "detach"):  # a PyTorch tensor
        data = data.detach().to_dense()
        data = (data.float() if data.is_floating_point() and data.itemsize < 4 else data).numpy(force=True)
    elif is_sparse(data):
        _native.require_memory(math.prod(data.shape), f"{name} as a dense array")
        data = data.toarray()
    elif is_frame(data):
        data = convert_frame(name, data)
    elif hasattr(type(data), "to_pylist") and data.null_count:  # Arrow would fill a dictionary's nulls
        data = np.fromiter(data.to_pylist(), object)
    elif hasattr(type(data), "__dlpack__") and not hasattr(data, "__array__"):
        try:
            data = np.from_dlpack(data)
        except (BufferError, RuntimeError) as error:
            raise TypeError(
                f"NumPy cannot read {name} through DLPack ({error}): cast it to float32"
            ) from error
    return np.asarray(data)


def _convert_items(name: str, items: Sequence[Any]) -> Sequence[Any]:
    """Convert the nested arrays that `np.asarray` would misread, such as masked arrays and tensors."""
    item_types = set(map(type, items))
    # A masked scalar in a row of numbers becomes NaN, so checking the first value is enough.
    is_matrix = item_types == {list} and items[0] and type(items[0][0]) in (bool, int, float)
    if is_matrix or item_types <= _PLAIN_TYPES:
        return items
    return [
        convert_to_array(f"{name}[{index}]", item)
        if isinstance(item, list | tuple) or is_array(item)
        else item
        for index, item in enumerate(items)
    ]


def convert_to_numeric(name: str, data: object, columns: Iterable[object] = ()) -> Array:
    """Return `data` as an array of booleans, integers or floats, in any memory layout."""
    array = convert_to_array(name, data)
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return array
    if array.dtype.kind not in "fO":
        raise TypeError(f"{name} must hold real numbers, got values of type {array.dtype}")
    if array.dtype.kind == "O":
        _require_numbers(name, array, list(columns))
    return array.astype(np.float64)


def get_frame_values(name: str, frame: Any) -> Array:
    """Return the values of `frame`, or raise if one is missing or is not a number."""
    remedy = ". For text and missing values, begin the model with fastnn.TableEncoder()"
    columns, array = get_column_names(name, frame), convert_to_array(name, frame)
    try:
        array = convert_to_numeric(
            name, array if array.dtype.kind in "biufO" else _box_values(array), columns
        )
        check_values(name, array)
    except InvalidValueError as error:
        prefix, index, value, suffix = error.args
        error.args = prefix, index, value, (suffix or f", in the column {columns[index[-1]]!r}") + remedy
        raise
    return array


def _box_values(array: Array) -> Array:
    """Return an object array. `astype(object)` would turn nanosecond timestamps into integers."""
    return np.fromiter(array.flat, object, array.size).reshape(array.shape)


def _require_numbers(name: str, array: Array, columns: Sequence[object]) -> None:
    """Raise for an element that is not a number. NumPy would parse strings, and convert None to NaN."""
    invalid_types = {
        cls
        for cls in set(map(type, array.flat))
        if not issubclass(cls, Real | Decimal | np.bool_) or issubclass(cls, np.timedelta64)
    }
    if not invalid_types:
        return
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array of numbers, got a {type(array.item()).__name__}")
    flat_index, item = next(pair for pair in enumerate(array.flat) if type(pair[1]) in invalid_types)
    column = f", in the column {columns[flat_index % len(columns)]!r}" if columns else ""
    suffix = f", which is a {type(item).__name__}{column}"
    raise InvalidValueError.from_flat_index(f"{name} must hold numbers, but", array, flat_index, suffix)


@dataclass(frozen=True)
class ValueConstraint:
    """Values must be integers in [0, `count`), or equal `ignored`. Errors refer to them as `meaning`."""

    count: int
    meaning: str
    ignored: int | None = None


# A sentinel that allows any number in [0, 1].
PROBABILITIES = ValueConstraint(-1, "probabilities")


def _find_first_invalid(array: Array, count: int, ignored: int) -> int:
    """Return the flat index of the first invalid element, or -1."""
    if array.size <= _VALIDATION_CHUNK_SIZE:
        return _native.find_invalid(array, count, ignored)
    row_size = array.size // len(array)
    chunk_row_count = max(_VALIDATION_CHUNK_SIZE // row_size, 1)
    for start in range(0, len(array), chunk_row_count):
        chunk = array[start : start + chunk_row_count]
        if (flat_index := _native.find_invalid(chunk, count, ignored)) >= 0:
            return start * row_size + flat_index
    return -1


_LABEL_REMEDY = (
    ". To number the classes otherwise, set model.classes to the sorted labels, one for each output"
)


def check_values(name: str, array: Array, constraint: ValueConstraint | None = None) -> None:
    """Raise unless all values are finite in float32, and satisfy `constraint`, if there is one."""
    if not array.size or (array.dtype.kind != "f" and constraint is None):
        return
    array = array if array.ndim else array[None]
    count, ignored = (constraint.count, constraint.ignored or 0) if constraint else (0, 0)
    if (flat_index := _find_first_invalid(array, count, ignored)) < 0:
        return
    if constraint is None:
        raise InvalidValueError.from_flat_index(
            f"the values in {name} must be finite in float32, but", array, flat_index
        )
    if constraint == PROBABILITIES:
        remedy = ". Scale them, as with x / 255 for pixels, or choose visible_units='gaussian'"
        raise InvalidValueError.from_flat_index(
            f"for Bernoulli units the values in {name} must be in [0, 1], but", array, flat_index, remedy
        )
    expected = f"integers from 0 to {constraint.count - 1}"
    expected += "" if constraint.ignored is None else f" or the ignored {constraint.ignored}"
    remedy = _LABEL_REMEDY if constraint.meaning == "labels" else ""
    raise InvalidValueError.from_flat_index(
        f"the {constraint.meaning} in {name} must be {expected}, but", array, flat_index, remedy
    )


_allocation_counter = itertools.count()


def allocate_aligned(shape: tuple[int, ...]) -> FloatArray:
    """Return float32 zeros aligned to a cache line, so that no vector load spans two lines.

    Large arrays get different offsets, so that a weight and its optimizer slots map to different cache sets.
    """
    floats_per_line, size = 16, math.prod(shape)
    offset = next(_allocation_counter) % 8 * 17 * floats_per_line if size >= 2**15 else 0
    memory = np.zeros(size + floats_per_line + offset, np.float32)
    start = -memory.ctypes.data // 4 % floats_per_line + offset
    return memory[start : start + size].reshape(shape)
