"""Detects, in about a microsecond, a change to anything that a traced function depends on."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from .. import _native
from ..base.config import Configured, is_fastnn_class
from ..base.locks import Lock
from ..graph.parameter import Parameter
from ..layers.base import find_members
from .read_recorder import Origin, Reads, classify_module, is_builtin_attribute, record_user_code
from .read_snapshot import SCALAR_TYPES, ProbeKind, SnapshotBuilder, get_dict_items, is_bulk_data

# Flat (container, expected) pairs, as cpp/bindings/identity_snapshot.h describes. Two snapshots can be
# concatenated. An empty one is invalid.
type IdentitySnapshot = tuple[Any, ...]

ALWAYS_UNCHANGED: IdentitySnapshot = ([], ())
_ALWAYS_CHANGED: IdentitySnapshot = ([], (None,))  # unlike an empty one, it survives concatenation


class MutationGuard:
    """Covers the attributes of `root` and its layers, and all that user code read in `record_reads`.

    It holds `root` weakly. `snapshot` is current after `is_valid` has returned True.
    """

    def __init__(self, root: object) -> None:
        self._get_root: Callable[[], object] = (
            weakref.ref(root) if type(root).__weakrefoffset__ else lambda: root
        )
        self._lock = Lock()
        self._reads: Reads | None = None
        self._fingerprint: list[Any] | None = None
        self._root_has_user_code = False
        self.snapshot: IdentitySnapshot = ()
        self._store_state(self._capture_state())

    def is_valid(self) -> bool:
        """Whether a fresh trace would give the same graph as the recorded ones."""
        if _native.is_unchanged(self.snapshot):
            return True
        # The snapshot also fails for an equal value or an untraced attribute, so the fingerprint decides.
        with self._lock.current:
            if self._fingerprint is None:
                return False
            state = self._capture_state()
            if not state.is_complete or state.fingerprint != self._fingerprint:
                return False
            self._store_state(state)
            return True

    @contextmanager
    def record_reads(self, *, callees: object = None) -> Iterator[None]:
        """Enclose one trace, and then cover `root` as it is and all that this or an earlier trace read.

        `callees` is a tuple of everything besides `root` that the trace calls, such as losses and metrics.
        If it is given, and neither it nor `root` contains user code, the trace is not monitored, which
        saves a third of its time. Raises RuntimeError if user code drew numbers from NumPy or `random`.
        """
        with self._lock.current:
            if callees is not None and not self._has_user_code(callees):
                yield
                self._store_state(self._capture_state())
                return
            self._reads = self._reads or Reads()
            with record_user_code(self._reads) as recording:
                yield
            state = self._capture_state()
            if recording.add_closures(state.reachable):
                state = self._capture_state()
            recording.validate_draws(state.reachable)
            self._store_state(state)

    @property
    def fingerprint(self) -> list[Any] | None:
        """Equal for equal states, and None if some value could not be captured."""
        return self._fingerprint

    @property
    def covers_step_writes(self) -> bool:
        """Whether a recorded step has code, outside its layers, that may change Python objects."""
        return self._reads is not None and self._reads.has_step_writes

    def has_read_attribute(self, name: str) -> bool:
        """Whether user code has read an attribute called `name` in any recorded trace."""
        return self._reads is not None and name in self._reads.attribute_names

    def _has_user_code(self, callees: object) -> bool:
        if not _native.is_unchanged(self.snapshot):
            callees = callees, self._get_root()
        state = SnapshotBuilder(_NO_READS)
        _add_attributes(state, callees, _NO_READS)
        return self._root_has_user_code or state.has_user_code

    def _store_state(self, state: SnapshotBuilder) -> None:
        self._root_has_user_code = state.has_user_code
        self._fingerprint = state.fingerprint if state.is_complete else None
        self.snapshot = (tuple(state.pairs) or ALWAYS_UNCHANGED) if state.is_complete else _ALWAYS_CHANGED

    def _capture_state(self) -> SnapshotBuilder:
        root, reads = self._get_root(), self._reads or _NO_READS
        state = SnapshotBuilder(reads)
        _add_attributes(state, root, reads)
        if self._reads is not None and (state.has_user_code or reads.codes):
            state.add_reads(root)
        return state


_NO_READS = Reads()


def find_changed_names(snapshot: IdentitySnapshot) -> list[str]:
    """Return the variables and attributes in `snapshot` that were assigned, or whose objects have changed."""
    pairs = list(zip(snapshot[::2], snapshot[1::2], strict=True))
    names_by_id: dict[int, str] = {}
    changes: list[object] = []  # names and objects
    for container, expected in pairs:
        is_changed = not _native.is_unchanged((container, expected))
        if isinstance(container, dict):
            entries = list(zip(expected[::2], expected[1::2], strict=True))
            changes += [key for key, value in entries if is_changed and container.get(key) is not value]
        elif isinstance(container, list):
            entries = []
        else:
            target, key, value = map(_resolve_reference, expected)
            if container is ProbeKind.CLOSURE_CELL and target is not None:
                key = target.__code__.co_freevars[key]
            entries, container = [(key, value)], key if isinstance(key, str) else target  # noqa: PLW2901
        names_by_id |= {id(_resolve_reference(value)): key for key, value in entries if isinstance(key, str)}
        changes += [container] * is_changed
    names = (item if isinstance(item, str) else names_by_id.get(id(item)) for item in changes)
    return list(dict.fromkeys(filter(None, names)))


def _resolve_reference(item: Any) -> Any:
    return item() if type(item) is weakref.ref else item


def _add_attributes(state: SnapshotBuilder, root: object, reads: Reads) -> None:
    """Add the attributes of `root` and of the layers in it to `state`."""
    pairs, fingerprint, covered_ids = state.pairs, state.fingerprint, state.covered_ids
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        cls = type(item)
        if cls in SCALAR_TYPES:
            fingerprint += cls, item.hex() if cls is float else item  # True is not 1, nor -0.0 zero
        elif issubclass(cls, tuple):
            fingerprint += cls, len(item)
            pending += item
        elif id(item) in covered_ids:
            fingerprint.append(id(item))
        elif issubclass(cls, list | dict):
            covered_ids.add(id(item))
            items = tuple(item) if issubclass(cls, list) else get_dict_items(item)
            is_native = cls is dict or issubclass(cls, list)
            pairs += (item, items) if is_native else (get_dict_items, (item, None, items))
            fingerprint += cls, len(items)
            pending += items
        else:
            state.add_identity(item)
            state.has_user_code |= not _is_builtin(item)
            if issubclass(cls, Parameter):
                covered_ids.add(id(item))
                pairs += ProbeKind.DICT_ITEM, (vars(item), "trainable", is_trainable := item.trainable)
                pending.append(is_trainable)
            elif issubclass(cls, Configured) and item._is_fully_guarded:
                covered_ids.add(id(item))
                # Before the values are read, so that the snapshot misses nothing that another thread sets.
                pairs += vars(item), get_dict_items(vars(item))
                is_builtin = is_fastnn_class(cls)
                pending += (
                    item._get_traced_attributes()
                    if is_builtin
                    else _select_user_attributes(state, item, reads)
                )


def _is_builtin(item: object) -> bool:
    """Whether fastnn's use of `item` certainly runs no user code."""
    if isinstance(item, FunctionType):  # a closure may wrap a user's function
        return classify_module(item.__module__) is Origin.FASTNN and "<locals>" not in item.__qualname__
    if isinstance(item, Configured | Parameter):
        return is_fastnn_class(type(item))
    if is_fastnn_class(type(item)):
        return not any(map(callable, getattr(item, "__dict__", {}).values()))
    return type(item) in (np.ndarray, frozenset) or isinstance(item, np.generic)


def _select_user_attributes(state: SnapshotBuilder, item: Configured, reads: Reads) -> Iterable[object]:
    """Omit counters and logs, and the items of data sets. `add_reads` covers those that user code reads."""
    if type(item)._get_traced_attributes is not Configured._get_traced_attributes:
        return item._get_traced_attributes()
    selected: list[object] = []
    for name, value in vars(item).copy().items():
        if name in item._untraced:
            continue
        if is_bulk_data(value) and not is_builtin_attribute(item, name):
            if not reads.is_write_only(name, value, item):
                state.add_identity(value)
        elif not reads.is_write_only(name, value, item) or any(find_members(name, value)):
            selected += name, value
    return selected
