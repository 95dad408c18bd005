"""Reads and writes safetensors files, one tensor at a time and without a memory map.

The safetensors package maps every file that it opens, and the process dies of SIGBUS if another truncates
that file meanwhile, as `cp` does. It also writes only to a path or to `bytes`, and not to an open file.
"""

import json
import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..base.arguments import validate_choice, validate_integer
from ..base.arrays import Array, allocate_aligned
from ..base.files import open_atomically

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# In the order in which the safetensors package writes tensors: widest first, which keeps each one aligned.
_DTYPES = {
    **{"U64": "<u8", "I64": "<i8", "F64": "<f8", "F32": "<f4", "U32": "<u4", "I32": "<i4"},
    **{"BF16": "<u2", "F16": "<f2", "U16": "<u2", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?"},
}
_DTYPE_NAMES = {np.dtype(code): name for name, code in _DTYPES.items() if name != "BF16"}


def write_safetensors(path: Path, metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> None:
    """Write `metadata` and the C-contiguous `tensors` to `path`, atomically and without copying a tensor."""
    dtype_order = list(_DTYPE_NAMES)
    names = sorted(tensors, key=lambda name: (dtype_order.index(tensors[name].dtype), name))
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        tensor = tensors[name]
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (offset, offset := offset + tensor.nbytes),
        }
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot save to {path}: the model's description takes {len(header):,} bytes, expected at most "
            f"{_MAX_HEADER_BYTES:,}. Store large attributes as NumPy arrays"
        )
    with open_atomically(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(tensors[name].reshape(-1).data)


def read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Array]]:
    """Return the metadata and the tensors. bfloat16 becomes float32.

    Each tensor has its own aligned buffer, which a parameter can adopt without a copy.
    """
    with path.open("rb") as file:
        reader = TensorReader(file, path)
        return reader.metadata, {name: reader.read_tensor(name) for name in reader.entries}


class TensorEntry(NamedTuple):
    dtype: str  # the format's name, such as "F32"
    shape: tuple[int, ...]
    offset: int  # in bytes, from the start of the file


class TensorReader:
    """Validates the header of the open safetensors `file`, and reads tensors on demand."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        with self._report_damage():
            header_size = int.from_bytes(file.read(8), "little")
            if header_size > _MAX_HEADER_BYTES:
                raise ValueError(f"its header size is {header_size}, expected at most {_MAX_HEADER_BYTES}")
            header = json.loads(file.read(header_size))
            metadata = header.pop("__metadata__", None) or {}
            self.metadata: dict[str, str] = {name: str(value) for name, value in metadata.items()}
            self.entries = _parse_entries(header, 8 + header_size, path.stat().st_size - 8 - header_size)

    def read_tensor(self, name: str, rows: range | None = None) -> Array:
        """Return the tensor `name`, or consecutive `rows` of it. bfloat16 becomes float32."""
        dtype, shape, offset = self.entries[name]
        item_size = np.dtype(_DTYPES[dtype]).itemsize
        if rows is not None:
            shape, offset = (len(rows), *shape[1:]), offset + rows.start * math.prod(shape[1:]) * item_size
        byte_count = math.prod(shape) * item_size
        with self._report_damage():
            buffer = allocate_aligned(((byte_count + 3) // 4,)).view(np.uint8)[:byte_count]
            self._file.seek(offset)
            if (read_count := self._file.readinto(buffer)) != byte_count:  # type: ignore[attr-defined]
                raise ValueError(f"the file ends after {read_count} of the {byte_count} bytes of {name!r}")
            tensor = buffer.view(_DTYPES[dtype])
            if dtype == "BF16":
                tensor = (tensor.astype(np.uint32) << 16).view(np.float32)
            return tensor.reshape(shape)

    @contextmanager
    def _report_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"{self._path} is damaged, or is not a safetensors file: {error!r}") from error


def _parse_entries(header: dict[str, Any], data_offset: int, data_size: int) -> dict[str, TensorEntry]:
    """Return the entries in the order of their data."""
    entries, offset = {}, 0
    for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        begin, end = map(operator.index, entry["data_offsets"])
        if not offset == begin <= end <= data_size:
            raise ValueError(
                f"the data_offsets of {name!r} are [{begin}, {end}], expected a range from {offset} to at "
                f"most {data_size}"
            )
        dtype = validate_choice(f"the dtype of {name!r}", entry["dtype"], _DTYPES)
        shape = tuple(validate_integer(f"each size of {name!r}", size, minimum=0) for size in entry["shape"])
        if (byte_count := math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize) != end - begin:
            raise ValueError(f"{name!r} has {end - begin} bytes, expected {byte_count} for the shape {shape}")
        entries[name], offset = TensorEntry(dtype, shape, data_offset + begin), end
    return entries
