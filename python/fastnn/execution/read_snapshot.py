"""Captures the current values of the locations that user code has read, for `_native.is_unchanged`."""

import argparse
import ctypes
import gc
import io
import itertools
import operator
import pickle
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from enum import IntEnum
from functools import _lru_cache_wrapper, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ..base.config import Configured, is_fastnn_class
from ..graph.nodes import Operand
from ..graph.parameter import Parameter
from ..layers.base import ParameterDict, find_members
from .bytecode import Access, Argument, Subscript, Use
from .read_recorder import (
    RANDOM_TYPES,
    Origin,
    Reads,
    classify_module,
    get_buffer_id,
    get_lookup_scope,
    is_builtin_attribute,
)


class ProbeKind(IntEnum):
    """The locations that cpp/bindings/identity_snapshot.cpp reads without calling Python."""

    DICT_ITEM = 0
    INSTANCE_ATTRIBUTE = 1
    CLASS_ATTRIBUTE = 2
    TYPE = 3
    CODE = 4
    CLOSURE_CELL = 5
    ARRAY = 6
    ATTRIBUTE_COUNT = 7


SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_ABSENT: Any = NotImplemented
_CONTENTS, _MEMBERS, _RECURSIVE = (
    frozenset({access}) for access in (Access.CONTENTS, Access.MEMBERS, Access.RECURSIVE)
)
_WRITES = frozenset({Access.STORE})
_VIEW_TYPES: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# Library classes that hold attributes and do not read them.
_NAMESPACE_TYPES = (object, SimpleNamespace, argparse.Namespace, threading.local)
# Readers of the properties that expose a model's untraced training state. `classes` returns a new array.
_MODEL_PROPERTIES: dict[str, Callable[[Any], object]] = {
    "epochs_trained": operator.attrgetter("epochs_trained"),
    "optimizer": operator.attrgetter("optimizer"),
    "classes": lambda model: pickle.dumps(model.classes),
}
_BULK_ITEM_COUNT = 256
# A smaller array is compared in under 50 ns, so it is compared even if a leaf aliases it.
_MIN_ALIASED_BYTES = 1024


def is_bulk_data(value: object) -> bool:
    """Whether `value` is a large container, such as a data set, that starts with no layer or parameter."""
    pending, item_count = [value], 0
    while pending and item_count <= _BULK_ITEM_COUNT:
        item = pending.pop()
        if issubclass(type(item), Configured | Parameter):
            return False
        if isinstance(item, list | tuple | dict):
            pending += itertools.islice(item.values() if isinstance(item, dict) else item, _BULK_ITEM_COUNT)
            item_count += len(item)
    return item_count > _BULK_ITEM_COUNT and not any(
        isinstance(item, Configured | Parameter) for item in pending
    )


def get_dict_items(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    """Return the keys and values of `mapping` in turn."""
    items = mapping.items() if isinstance(mapping, OrderedDict) else dict.items(mapping)
    return tuple(itertools.chain.from_iterable(list(items)))


def _create_reference(value: Any) -> Any:
    """Return `value` as a weak reference if it supports one, so that a snapshot keeps no model alive."""
    if type(value) is not tuple:
        return weakref.ref(value) if type(value).__weakrefoffset__ else value
    items = tuple(map(_create_reference, value))
    return value if all(map(operator.is_, items, value, strict=True)) else items


def _get_origin(cls: type) -> Origin:
    return classify_module(cls.__module__)


def _find_class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)


def _get_slot(descriptor: MemberDescriptorType, instance: object) -> object:
    try:
        return descriptor.__get__(instance)
    except AttributeError:
        return _ABSENT


def _get_context_value(variable: ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return _ABSENT


def _get_cache_contents(function: object) -> tuple[object, ...]:
    return tuple(sorted(gc.get_referents(function), key=id))  # a hit reorders an LRU cache


class SnapshotBuilder:
    """Collects the pairs of a snapshot, and a fingerprint that is equal while all values are equal."""

    def __init__(self, reads: Reads) -> None:
        self.pairs: list[Any] = []
        self.fingerprint: list[Any] = []
        self.covered_ids: set[int] = set()  # of objects whose attributes or items are all in `pairs`
        self.reachable: dict[int, object] = {}
        self.is_complete = reads.is_complete  # false if a value cannot be captured
        self.has_user_code = False  # whether the root holds a user's class or function
        self._reads = reads
        self._pending: list[tuple[Any, Collection[Use]]] = []
        self._probed: set[tuple[object, int, object]] = set()
        self._attribute_names = sorted(reads.attribute_names)

    def add_reads(self, root: object) -> None:
        """Add what the recorded names reach from `root`, from globals and from the other recorded roots."""
        self._pending += [(item, _CONTENTS) for item in (root, *self._reads.get_roots())]
        for namespace, names in self._reads.namespaces.values():
            self._add_keys(namespace, sorted(names))
        visited: set[tuple[int, int]] = set()
        while self._pending:
            item, uses = self._pending.pop()
            if type(item) not in SCALAR_TYPES and (id(item), id(uses)) not in visited:
                visited.add((id(item), id(uses)))
                self.reachable[id(item)] = item
                self._visit_object(item, uses)

    def add_identity(self, item: object) -> None:
        self.fingerprint.append(_Identity(item))

    def _get_uses(self, name: object) -> Collection[Use]:
        return self._reads.uses.get(name, _CONTENTS)

    def _add_probe(
        self, reader: ProbeKind | Callable[[Any], object], target: object, key: object, value: object
    ) -> None:
        if (reader, id(target), key) not in self._probed:
            self._probed.add((reader, id(target), key))
            self.pairs += reader, (_create_reference(target), key, _create_reference(value))
            self.fingerprint.append(key)
            self._add_to_fingerprint(value)

    def _add_result(self, reader: Callable[[Any], Any], target: object, uses: Collection[Use]) -> None:
        value = reader(target)
        self._add_probe(reader, target, None, value)
        self._pending.append((value, uses))

    def _add_to_fingerprint(self, value: Any) -> None:
        cls = type(value)
        if cls in SCALAR_TYPES:
            self.fingerprint += cls, value.hex() if cls is float else value
        elif cls is tuple:
            self.fingerprint.append(len(value))
            for item in value:
                self._add_to_fingerprint(item)
        else:  # a list or dict counts by its items, which are added when it is visited
            self.fingerprint.append(cls if cls in (list, dict) else _Identity(value))

    def _add_keys(self, mapping: dict[Any, Any], keys: Iterable[object]) -> None:
        for key in keys:
            value = dict.get(mapping, key, _ABSENT)
            if not self._reads.is_write_only(key, value):
                self._add_probe(ProbeKind.DICT_ITEM, mapping, key, value)
                self._pending.append((value, self._get_uses(key)))

    def _visit_object(self, item: Any, uses: Collection[Use]) -> None:
        cls = type(item)
        if cls in weakref.ProxyTypes:
            self._pending.append((item.__repr__.__self__, uses))
        elif issubclass(cls, Parameter):
            if id(item) not in self.covered_ids:
                self._add_probe(ProbeKind.INSTANCE_ATTRIBUTE, item, "trainable", item.trainable)
        elif issubclass(cls, (Operand, io.IOBase, *RANDOM_TYPES)):
            pass
        elif issubclass(cls, list | tuple | dict | set | frozenset | deque):
            self._visit_container(item, uses)
        elif uses is _MEMBERS and not (callable(item) or issubclass(cls, Configured)):
            pass
        elif issubclass(cls, np.ndarray):
            self._visit_array(item, uses)
        elif issubclass(cls, ModuleType):
            self._visit_module(item)
        elif issubclass(cls, type):
            self._visit_class(item)
        elif cls is FunctionType:
            self._visit_function(item)
        elif issubclass(cls, partial):
            self._pending.append(((item.func, item.args, item.keywords), _CONTENTS))
        elif issubclass(
            cls, (MethodType, BuiltinMethodType, property, classmethod, staticmethod, *_VIEW_TYPES)
        ):
            self._pending += [(referent, _CONTENTS) for referent in gc.get_referents(item)]
        elif issubclass(cls, weakref.ref):
            self._pending.append((item(), uses))
        elif cls is ContextVar:
            self._add_result(_get_context_value, item, _CONTENTS)
        elif cls is _lru_cache_wrapper:
            if classify_module(item.__module__) is Origin.USER:
                self._add_result(_get_cache_contents, item, _CONTENTS)
        elif cls is itertools.count:
            self._add_result(repr, item, _CONTENTS)
        elif issubclass(cls, ctypes._SimpleCData | ctypes.Array):  # as in `multiprocessing.Value`
            self._add_result(bytes, item, _CONTENTS)
        elif cls.__name__ == "_lru_list_elem":
            pass  # `_get_cache_contents` has the key and the result of this node
        elif _get_origin(cls) is Origin.IGNORED and cls is not threading.local:
            pass
        elif _has_opaque_state(cls):
            self._add_serialized(item)
        else:
            self._visit_instance(item, uses)

    def _visit_container(self, container: Any, uses: Collection[Use]) -> None:
        cls = type(container)
        item_uses = uses if uses is _MEMBERS or uses is _RECURSIVE else _CONTENTS
        keys = [use.key for use in uses if isinstance(use, Subscript)]
        if cls in (dict, OrderedDict, defaultdict) and len(keys) == len({*uses} - _WRITES):
            self._add_keys(container, sorted(keys, key=repr))
            return
        if _get_origin(cls) is not Origin.USER and self._reads.length_arguments.issuperset(uses):
            self._add_result(len, container, _CONTENTS)
            return
        reader: Callable[[Any], tuple[Any, ...]] = get_dict_items if isinstance(container, dict) else tuple
        items = reader(container)
        if cls in (list, dict, ParameterDict):
            self._add_to_fingerprint(items)
            if id(container) not in self.covered_ids:
                self.covered_ids.add(id(container))
                self.pairs += container, _create_reference(items)
        elif not isinstance(container, tuple | frozenset):
            self._add_probe(reader, container, None, items)
        self._pending += [(item, item_uses) for item in items if type(item) not in SCALAR_TYPES]
        if _get_origin(cls) is Origin.USER:
            self._visit_instance(container, uses)

    def _visit_array(self, array: np.ndarray[Any, Any], uses: Collection[Use]) -> None:
        is_large = array.nbytes >= _MIN_ALIASED_BYTES
        reads_contents = False
        for use in uses:
            if isinstance(use, Subscript) and is_large and array.ndim and not isinstance(use.key, str):
                rows = use.key if isinstance(use.key, slice) else slice(use.key, use.key + 1 or None)
                view = array[rows]
                self._add_array(view, has_contents=True, is_view=True)
            elif use in self._reads.length_arguments:
                continue
            elif isinstance(use, Argument):
                reads_contents |= (
                    not is_large or (use, get_buffer_id(array)) not in self._reads.leaf_arguments
                )
            else:
                reads_contents |= use not in (Access.LAYOUT, Access.STORE)
        self._add_array(array, has_contents=reads_contents, is_view=False)
        if type(array) is not np.ndarray:  # such as the mask of a masked array
            self._visit_instance(array, uses)

    def _add_array(self, array: np.ndarray[Any, Any], *, has_contents: bool, is_view: bool) -> None:
        if has_contents and array.dtype.hasobject and array.dtype.kind != "O":
            self._add_serialized(array)
            return
        contents = np.ndarray.tobytes(array, "A") if has_contents else None
        expected = array.dtype, array.__array_interface__["data"][0], array.shape, array.strides, contents
        # Nothing else refers to a view or to replaced elements, whose addresses must not be reused.
        elements = tuple(array.flat) if has_contents and array.dtype.hasobject else ()
        target = array if is_view else weakref.ref(array)
        self.pairs += ProbeKind.ARRAY, (target, elements, expected)
        self.fingerprint.append(expected)
        self._pending += [(element, _CONTENTS) for element in elements]

    def _add_serialized(self, item: object) -> None:
        try:
            self._add_result(pickle.dumps, item, _CONTENTS)
        except Exception:  # `__reduce__` may raise anything
            self.is_complete = False

    def _visit_module(self, module: ModuleType) -> None:
        attributes, origin = vars(module), classify_module(module.__name__)
        if origin is Origin.USER:
            self._add_named_keys(module)
        elif (
            origin is Origin.LIBRARY
        ):  # only data such as os.environ, and functions that the user has patched
            for name in self._attribute_names:
                value = attributes.get(name)
                is_data = isinstance(value, list) or name == "environ"
                if name in attributes and (is_data or self._has_run(value)):
                    self._add_keys(attributes, [name])
                elif name == "modules" and module.__name__ == "sys":
                    self._add_keys(attributes[name], self._attribute_names)

    def _add_named_keys(self, item: ModuleType | FunctionType) -> None:
        attributes = vars(item)
        names = [name for name in self._get_names(item, attributes.copy()) if name in attributes]
        self._add_keys(attributes, [*names, *sorted(self._reads.optional_names)])

    def _get_names(self, item: object, *namespaces: Iterable[str]) -> list[str]:
        """Return the attributes of `item` that may have been read, which may be all in its `namespaces`."""
        if get_lookup_scope(item) not in self._reads.dynamic_scopes:
            return self._attribute_names
        return sorted({*self._attribute_names, *_iter_public_names(namespaces)})

    def _has_run(self, value: object) -> bool:
        return type(value) is FunctionType and id(value.__code__) in self._reads.codes

    def _visit_function(self, function: FunctionType) -> None:
        has_run, code = self._has_run(function), function.__code__
        for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            value = next(iter(gc.get_referents(cell)), _ABSENT)
            if not has_run:  # a library's decorator may wrap user code
                self._pending += [(value, _CONTENTS)] if type(value) is FunctionType else []
            elif not self._reads.is_write_only(name, value):
                self._add_probe(ProbeKind.CLOSURE_CELL, function, index, value)
                self._pending.append((value, self._get_uses(name)))
        if has_run:
            self._add_probe(ProbeKind.CODE, function, None, code)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._add_result(operator.attrgetter(name), function, _CONTENTS)
        if classify_module(function.__module__) is Origin.USER:
            self._add_named_keys(function)

    def _visit_class(self, cls: type) -> None:
        user_classes = [base for base in cls.__mro__ if _get_origin(base) is Origin.USER]
        for name in self._get_names(cls, *map(vars, user_classes)) if user_classes else ():
            self._add_class_attribute(cls, name, is_optional=name in self._reads.optional_names)
        if cls in self._reads.dynamic_scopes:
            for base in user_classes:
                self._add_result(len, vars(base), _CONTENTS)
        if _get_origin(type(cls)) is Origin.USER:
            self._pending.append((type(cls), _CONTENTS))

    def _add_class_attribute(self, cls: type, name: str, *, is_optional: bool) -> Any:
        """Probe `name` in `cls` and, for `super()`, in its bases. Return the value, or `_ABSENT`."""
        value = _find_class_attribute(cls, name)
        if (value is _ABSENT and not is_optional) or self._reads.is_write_only(name, value, cls):
            return _ABSENT
        for base in cls.__mro__:
            inherited = _find_class_attribute(base, name)
            is_relevant = base is cls or inherited is not _ABSENT
            if is_relevant and (_get_origin(base) is Origin.USER or self._has_run(inherited)):
                self._add_probe(ProbeKind.CLASS_ATTRIBUTE, base, name, inherited)
                self._pending.append((inherited, self._get_uses(name)))
        return value

    def _visit_instance(self, item: Any, uses: Collection[Use]) -> None:
        cls, reads = type(item), self._reads
        attributes: dict[str, Any] = _get_attributes(item) if _has_dict(cls) else {}
        is_configured = issubclass(cls, Configured)
        if _get_origin(cls) is Origin.USER:
            self._add_probe(ProbeKind.TYPE, item, None, cls)
            self._pending.append((cls, _CONTENTS))
        elif _get_origin(cls) is Origin.FASTNN and not is_configured:
            return
        is_recursive = not is_configured and (
            uses is _RECURSIVE or reads.dynamic_scopes.get(cls) is Access.RECURSIVE
        )
        reads_all = is_recursive or cls in reads.dynamic_scopes or "__dict__" in reads.attribute_names
        reads_all |= not is_configured and any(map(_reads_own_attributes, cls.__mro__))
        names = {*reads.attribute_names}
        if "__match_args__" in names:
            names.update(getattr(cls, "__match_args__", ()))
        if reads_all:
            slots = [name for base in cls.__mro__ for name, value in vars(base).items() if _is_slot(value)]
            names.update(attributes, _iter_public_names([slots]))
        is_fully_guarded = is_configured and item._is_fully_guarded
        if (reads_all or is_fully_guarded) and _has_dict(cls) and id(item) not in self.covered_ids:
            if isinstance(item, threading.local):
                self._add_result(_count_attributes, item, _CONTENTS)
            else:
                self._add_probe(ProbeKind.ATTRIBUTE_COUNT, item, None, len(attributes))
        has_fallback = _find_class_attribute(cls, "__getattr__") is not _ABSENT
        if is_configured:
            names -= item._untraced
        for name in sorted({*names, *attributes} - item._untraced if is_fully_guarded else names):
            value = attributes.get(name, _ABSENT)
            if not reads_all and reads.is_write_only(name, value, item):
                continue
            if name not in names:  # fastnn's own code may read it
                if not is_bulk_data(value) and (
                    id(item) in self.covered_ids or _is_visible(item, name, value)
                ):
                    self._add_instance_attribute(item, name, value, _MEMBERS)
                continue
            value_uses = _RECURSIVE if is_recursive else _CONTENTS if reads_all else self._get_uses(name)
            is_optional = has_fallback or name in reads.optional_names
            inherited = self._add_class_attribute(cls, name, is_optional=is_optional)
            if _is_slot(inherited):
                self._add_result(partial(_get_slot, inherited), item, value_uses)
            elif name in _MODEL_PROPERTIES and _is_builtin_property(inherited):
                self._add_result(_MODEL_PROPERTIES[name], item, value_uses)
            elif _has_dict(cls) and (value is not _ABSENT or inherited is not _ABSENT or is_optional):
                self._add_instance_attribute(item, name, value, value_uses)

    def _add_instance_attribute(self, item: object, name: str, value: object, uses: Collection[Use]) -> None:
        if isinstance(item, threading.local):  # its `__dict__` depends on the calling thread
            self._add_result(lambda local: vars(local).get(name, _ABSENT), item, uses)
        elif id(item) not in self.covered_ids:
            self._add_probe(ProbeKind.INSTANCE_ATTRIBUTE, item, name, value)
        self._pending.append((value, uses))


class _Identity:  # noqa: PLW1641
    """Compares objects by identity, and holds them weakly where possible."""

    def __init__(self, item: object) -> None:
        self._reference = _create_reference(item)  # an object has one weak reference without a callback

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._reference is other._reference


def _iter_public_names(namespaces: Iterable[Iterable[str]]) -> Iterator[str]:
    return (name for names in namespaces for name in names if not name.startswith(("__", "_abc_")))


def _is_visible(item: object, name: str, value: object) -> bool:
    """Whether fastnn's code can depend on the attribute `name` of `item`, unlike on a user's counter."""
    is_builtin = is_fastnn_class(type(item)) or is_builtin_attribute(item, name)
    return is_builtin or value is None or any(find_members(name, value))


def _has_dict(cls: type) -> bool:
    return bool(cls.__dictoffset__) or issubclass(cls, threading.local)


def _get_attributes(item: object) -> Any:
    """Return `vars(item)` without running a user's `__getattribute__`."""
    return vars(item) if isinstance(item, threading.local) else object.__getattribute__(item, "__dict__")


def _count_attributes(item: object) -> int:
    return len(_get_attributes(item))


def _is_slot(value: object) -> bool:
    return type(value) is MemberDescriptorType


def _is_builtin_property(value: object) -> bool:
    return type(value) is property and classify_module(value.fget.__module__) is Origin.FASTNN


def _reads_own_attributes(cls: type) -> bool:
    """Whether `cls` has methods that are not recorded, as `ChainMap` and sparse matrices do."""
    is_library = _get_origin(cls) in (Origin.LIBRARY, Origin.NUMERIC)
    has_methods = any(type(value) is FunctionType for value in vars(cls).values())
    return is_library and has_methods and cls not in _NAMESPACE_TYPES


def _has_opaque_state(cls: type) -> bool:
    """Whether instances of `cls` may have mutable state outside their attributes."""
    if cls.__module__.partition(".")[0] in ("pandas", "polars"):
        return True
    if _find_class_attribute(cls, "__call__") is not _ABSENT or hasattr(cls, "__get__"):
        return False
    is_immutable_type = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
    return any(
        (base.__flags__ & is_immutable_type or type(vars(base).get("__new__")) is BuiltinMethodType)
        and base.__basicsize__ > object.__basicsize__
        and base not in _NAMESPACE_TYPES
        # A type that hashes by value is immutable.
        and (_find_class_attribute(base, "__hash__") in (None, object.__hash__) or base is memoryview)
        for base in cls.__mro__
    )
