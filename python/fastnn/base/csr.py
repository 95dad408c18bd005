"""Converts SciPy sparse matrices to compressed rows, and caches the result while a matrix is unchanged."""

import sys
import weakref
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, convert_to_numeric, is_sparse

_MAX_INT32 = 2**31 - 1


class CompressedRows(NamedTuple):
    """Row `r` has `values` at `columns`, from `starts[r]` to `starts[r + 1]`. Zeros follow the last."""

    starts: Array
    columns: Array
    values: Array


class _Conversion(NamedTuple):
    shape: tuple[int, ...]
    contents: list[Array]  # copies of the matrix's arrays
    pair: tuple[CompressedRows, CompressedRows]


_conversions: dict[int, _Conversion] = {}  # by the `id` of a living matrix


def is_sparse_matrix(data: Any) -> bool:
    return is_sparse(data) and data.ndim == 2


def is_spmatrix(matrix: object) -> bool:
    """Whether the sparse `matrix` has one of SciPy's matrix classes, whose `*` is the matrix product."""
    return isinstance(matrix, sys.modules["scipy.sparse"].spmatrix)


def convert_to_csr(name: str, matrix: Any) -> tuple[CompressedRows, CompressedRows]:
    """Return the two-dimensional `matrix` and its transpose. Errors refer to it as `name`."""
    contents, cached = _get_contents(matrix), _conversions.get(id(matrix))
    if (
        cached
        and cached.shape == matrix.shape
        and all(map(np.array_equal, cached.contents, contents, strict=True))
    ):
        return cached.pair
    if min(matrix.shape) < 1 or max(*matrix.shape, matrix.nnz) >= _MAX_INT32:
        raise ValueError(
            f"{name} has the shape {matrix.shape} and {matrix.nnz} stored values, expected at least one row "
            "and column, and fewer than 2**31 - 1 of each"
        )
    csr = matrix.tocsr(copy=True)
    csr.check_format(full_check=True)
    csr.sum_duplicates()
    pair = _copy_rows(name, csr), _copy_rows(name, csr.T.tocsr())
    if contents:
        if cached is None:
            weakref.finalize(matrix, _conversions.pop, id(matrix), None)
        _conversions[id(matrix)] = _Conversion(matrix.shape, [array.copy() for array in contents], pair)
    return pair


def _get_contents(matrix: Any) -> list[Array]:
    """Return the arrays that define `matrix`, or none for a format that stores Python objects."""
    match matrix.format:
        case "csr" | "csc" | "bsr":
            return [matrix.data, matrix.indices, matrix.indptr]
        case "coo":
            return [matrix.data, *matrix.coords]
        case "dia":
            return [matrix.data, matrix.offsets]
    return []


def _copy_rows(name: str, csr: Any) -> CompressedRows:
    # Padding by up to a quarter lets matrices with similar numbers of values share a Program.
    count = int(csr.nnz)
    capacity = min((count | ((1 << max(count.bit_length() - 3, 0)) - 1)) + 1, _MAX_INT32)
    columns, values = np.zeros(capacity, np.int32), np.zeros(capacity, np.float32)
    columns[:count], values[:count] = csr.indices[:count], convert_to_numeric(name, csr.data[:count])
    return CompressedRows(csr.indptr.astype(np.int32), columns, values)


def is_called_by_sparse_matmul() -> bool:
    """Whether the calling `__array__` converts the right operand of a SciPy sparse matrix's `@`.

    SciPy defers to `__rmatmul__` only if that conversion gives a scalar object array.
    """
    caller = sys._getframe(1).f_back
    frame = caller and caller.f_back
    return (
        frame is not None
        and frame.f_code.co_name == "__matmul__"
        and str(frame.f_globals.get("__name__")).startswith("scipy.sparse.")
    )


def create_deferral() -> Array:
    """Return the array that makes SciPy's `@` return NotImplemented."""
    return np.empty((), object)
