"""The keys, values and lengths in the state of `Model.step`.

A state holds read-only views of append-only buffers. Only the newest state of some buffers may append to
them, once. A step from any other state, such as an older, indexed or unpickled one, copies it first.
"""

import operator
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .. import _native
from ..base.arrays import Array, convert_to_numeric
from ..graph.dtypes import MAX_EXACT_FLOAT32
from ..graph.evaluation import SizeValue
from ..graph.expressions import Expression

# Each capacity is a new binding of the Program, so short sequences share one.
_MIN_CAPACITY = 64
_ALL = slice(None)


class CounterSpec(NamedTuple):
    """An array of the state that counts the time steps of each row along one time axis."""

    name: str
    step_count: Expression  # of one call
    max_length: int = MAX_EXACT_FLOAT32  # positions are float32


class BufferSpec(NamedTuple):
    """The keys or the values of one attention, of the shape (rows, head_count, length, size)."""

    name: str
    counter_index: int
    head_count: int
    size: int


@dataclass(frozen=True)
class CacheLayout:
    counters: tuple[CounterSpec, ...] = ()
    buffers: tuple[BufferSpec, ...] = ()

    @cached_property
    def names(self) -> list[str]:
        return [spec.name for specs in (self.counters, self.buffers) for spec in specs]


@dataclass(slots=True)
class _Storage:
    """Append-only buffers, and the state that ends at their high-water mark."""

    specs: tuple[BufferSpec, ...]
    capacity: int
    buffers: list[Array]
    read_only_buffers: list[Array]  # views of `buffers`
    max_lengths: list[int] = field(default_factory=list)
    first_array: weakref.ref[Array] | None = None  # its callback removes the entry of `_storages`
    other_arrays: list[Array] = field(default_factory=list)


# By the id of the first array of the newest state. `pop` is atomic, so only one step appends in place.
_storages: dict[int, _Storage] = {}


class KVCache:
    """The buffers for one step from `state`, with room for `step_counts` more time steps on each axis."""

    __slots__ = ("_lengths", "_max_lengths", "_storage", "capacity", "inputs", "layout")

    def __init__(
        self,
        layout: CacheLayout,
        state: Mapping[str, Array] | None,
        row_count: int,
        step_counts: Sequence[SizeValue],
    ) -> None:
        arrays = [] if state is None else [state[name] for name in layout.names]
        storage = _claim_storage(layout, arrays, row_count) if arrays else None
        if storage is None:
            lengths = [
                np.zeros(row_count, np.int32)
                if state is None
                else _read_lengths(name, state[name], row_count)
                for name, _, _ in layout.counters
            ]
            old_max_lengths = [int(array.max()) for array in lengths]
        else:
            lengths, old_max_lengths = arrays[: len(step_counts)], storage.max_lengths
        self.layout = layout
        self._lengths: list[Array] = []
        self._max_lengths: list[int] = []
        for index, count in enumerate(step_counts):
            if isinstance(count, int):
                totals, max_length = lengths[index] + count, old_max_lengths[index] + count
            else:
                totals = (lengths[index] + count).astype(np.int32)
                max_length = int(totals.max())
            if max_length > (limit := layout.counters[index].max_length):
                raise ValueError(
                    f"row {totals.argmax()} would have {max_length} steps with those in state, expected at "
                    f"most max_length={limit}"
                )
            totals.setflags(write=False)
            self._lengths.append(totals)
            self._max_lengths.append(max_length)
        if storage is None or max(self._max_lengths) > storage.capacity:
            storage = self._copy_buffers(arrays[len(lengths) :], row_count, old_max_lengths)
        self._storage, self.capacity = storage, storage.capacity
        self.inputs = lengths + storage.buffers  # of the Program, in the order of `layout.names`

    def _copy_buffers(
        self, arrays: Sequence[Array], row_count: int, old_max_lengths: Sequence[int]
    ) -> _Storage:
        """Return new buffers that start with `arrays`, of which a first step has none."""
        specs = self.layout.buffers
        sources = [
            _read_buffer(spec, array, row_count, old_max_lengths[spec.counter_index])
            for spec, array in zip(specs, arrays, strict=False)
        ]
        capacity = min(
            max(1 << (max(self._max_lengths) - 1).bit_length(), _MIN_CAPACITY),
            max(spec.max_length for spec in self.layout.counters),
        )
        width = sum(spec.head_count * spec.size for spec in specs)
        _native.require_memory(row_count * capacity * width, "the KV cache")
        buffers = [np.zeros((row_count, spec.head_count, capacity, spec.size), np.float32) for spec in specs]
        for buffer, source in zip(buffers, sources, strict=False):
            buffer[:, :, : source.shape[2]] = source
        views = [buffer.view() for buffer in buffers]
        for view in views:
            view.setflags(write=False)
        return _Storage(specs, capacity, buffers, views)

    def create_state(self) -> dict[str, Array]:
        """Return the state after the Program has appended to the buffers."""
        layout, storage = self.layout, self._storage
        keys = [(_ALL, _ALL, slice(length)) for length in self._max_lengths]
        arrays = self._lengths + [
            buffer[keys[spec.counter_index]]
            for spec, buffer in zip(layout.buffers, storage.read_only_buffers, strict=True)
        ]
        storage.specs, storage.max_lengths, storage.other_arrays = (
            layout.buffers,
            self._max_lengths,
            arrays[1:],
        )
        storage.first_array = weakref.ref(arrays[0], partial(_storages.pop, id(arrays[0])))
        _storages[id(arrays[0])] = storage
        return dict(zip(layout.names, arrays, strict=True))


def _claim_storage(layout: CacheLayout, arrays: list[Array], row_count: int) -> _Storage | None:
    """Return the storage of the `arrays` of a state if they are unmodified and no step has claimed it."""
    storage = _storages.pop(id(arrays[0]), None)
    if storage is None:
        return None
    storage.first_array = None
    is_unmodified = (
        storage.specs == layout.buffers
        and len(storage.other_arrays) + 1 == len(arrays)
        and len(arrays[0]) == row_count
        and not arrays[0].flags.writeable
        and all(map(operator.is_, arrays[1:], storage.other_arrays, strict=True))
    )
    return storage if is_unmodified else None


def _read_lengths(name: str, data: object, row_count: int) -> Array:
    lengths = convert_to_numeric(f"state[{name!r}]", data)
    if lengths.shape != (row_count,):
        raise ValueError(
            f"state[{name!r}] must have the shape {(row_count,)} for these rows, got {lengths.shape}"
        )
    is_valid = (lengths >= 0) & (lengths <= MAX_EXACT_FLOAT32) & (lengths == np.floor(lengths))
    if not is_valid.all():
        raise ValueError(
            f"state[{name!r}] must hold integers in [0, 2**24], got {lengths[is_valid.argmin()]}"
        )
    return lengths.astype(np.int32)


def _read_buffer(spec: BufferSpec, data: object, row_count: int, length: int) -> Array:
    array = convert_to_numeric(f"state[{spec.name!r}]", data)
    used = array[:, :, :length] if array.ndim == 4 else array
    if used.shape != (shape := (row_count, spec.head_count, length, spec.size)):
        raise ValueError(
            f"state[{spec.name!r}] must have the shape {shape} for these rows and lengths, got {array.shape}"
        )
    return used
