"""Objects that record their constructor arguments, and detect changes to their attributes."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, Self, cast

import numpy as np

_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = (list, tuple, dict)
_MAX_PLAIN_DEPTH = 16


# The classes that a file can name, in both directions.
_builtin_classes: dict[str, type[Configured]] = {}
_stored_names: dict[type, str] = {}
# By stored name, functions that import the classes of packages that `import fastnn` does not load.
_class_importers: dict[str, Callable[[], object]] = {}


class _ConfiguredMeta(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        arguments = copy_containers((args, kwargs))
        try:
            instance = super().__call__(*args, **kwargs)
        except TypeError:
            try:  # Python's message names a private base class, and omits the constructor's parameters
                cls.__signature__.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"{cls.__name__} takes {list(cls.__signature__.parameters)}: {error}"
                ) from None
            raise
        instance._arguments = arguments
        instance._as_constructed = instance._copy_attributes()
        return instance

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """The constructor's signature. `help` and editors would otherwise show that of `__call__`."""
        if cls.__init__ is object.__init__:
            return inspect.Signature()
        return inspect.Signature(list(get_signature(cls.__init__).parameters.values())[1:])


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without evaluating annotations, which may name types that are not imported."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def copy_containers(value: Any) -> Any:
    """Return `value` with its nested lists, tuples and dicts copied, and all other objects shared."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    is_flat = _SCALARS.issuperset(map(type, value))  # such as a long list of tokens
    return type(value)(value if is_flat else map(copy_containers, value))


def is_fastnn_class(cls: type) -> bool:
    return cls.__module__.startswith("fastnn.")


def is_builtin(item: object) -> bool:
    """Return whether the class of `item` is a public class of fastnn, which a file can name."""
    return type(item) in _stored_names


def register_builtin_class(cls: type[Configured], stored_name: str) -> None:
    """Set the name under which files store `cls`. A private `stored_name` means that they cannot name it."""
    if (previous_name := _stored_names.pop(cls, None)) and _builtin_classes.get(previous_name) is cls:
        del _builtin_classes[previous_name]
    if not stored_name.startswith("_"):
        _builtin_classes[stored_name], _stored_names[cls] = cls, stored_name


def register_class_importer(stored_name: str, import_class: Callable[[], object]) -> None:
    _class_importers[stored_name] = import_class


def find_builtin_class(stored_name: str) -> type[Configured] | None:
    if stored_name in _class_importers:
        _class_importers[stored_name]()
    return _builtin_classes.get(stored_name)


def get_stored_name(cls: type) -> str:
    return _stored_names.get(cls, cls.__name__)


def is_plain_data(value: object, depth: int = 0) -> bool:
    """Return whether `value` consists of numbers, strings and numeric arrays, which files store exactly."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.itemsize <= 8 and not hasattr(value, "mask")
    if type(value) not in _CONTAINERS or depth > _MAX_PLAIN_DEPTH:
        return type(value) in _SCALARS
    items = cast(Iterable[object], value.items() if isinstance(value, dict) else value)
    return all(is_plain_data(item, depth + 1) for item in items)


def get_state_attributes(item: Configured) -> dict[str, Any]:
    """Return the attributes that count as state, from which model files and `state_dict` select.

    They hold plain data, and exclude initializer arguments and the private attributes of fastnn's classes.
    """
    attributes = item._get_settings() if is_fastnn_class(type(item)) else item._copy_attributes()
    return {
        name: value
        for name, value in attributes.items()
        if name not in item._initializer_arguments and is_plain_data(value)
    }


def copy_object[Item](item: Item, memo: dict[int, Any] | None) -> Item:
    """Copy `item` through `__getstate__`, as `copy` does by default. With a `memo`, the copy is deep."""
    clone = type(item).__new__(type(item))
    state = item.__getstate__()
    if isinstance(item, Configured) and "_arguments" in vars(item):
        vars(clone)["_arguments"] = item._arguments  # set before `__setstate__`, as when unpickling
    if memo is not None:
        memo[id(item)] = clone
        state = copy.deepcopy(state, memo)
    clone.__setstate__(state)  # type: ignore[attr-defined]
    return clone


class Configured(metaclass=_ConfiguredMeta):
    """An object that can be recreated from its class, constructor arguments and changed attributes."""

    # Internal attributes, which neither invalidate a trace nor count as state.
    _untraced: ClassVar[frozenset[str]] = frozenset({"_arguments", "_as_constructed", "_set_by_build"})
    # Whether a mutation guard covers all other attributes, and not only those that user code reads.
    _is_fully_guarded: ClassVar[bool] = True
    # Implements `__reduce__`. serialization/pickling.py sets it.
    _reduce_instance: ClassVar[Callable[[Any], tuple[Any, ...]]]
    # Called with each new subclass.
    _subclass_callbacks: ClassVar[list[Callable[[type], None]]] = []
    # Whether a file stores changed attributes with the constructor call. It stores a layer's by layer name.
    _stores_changes_inline: ClassVar[bool] = True
    # Initializer arguments. Once the layer is built, a file omits those that are functions or arrays.
    _initializer_arguments: ClassVar[tuple[str, ...]] = ()
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _as_constructed: dict[str, Any]

    def __init_subclass__(cls) -> None:
        if is_fastnn_class(cls):
            register_builtin_class(cls, cls.__name__)
        for callback in Configured._subclass_callbacks:
            callback(cls)

    def _get_settings(self) -> dict[str, Any]:
        """Return the public attributes, with containers copied so that later mutations are detectable."""
        return {name: copy_containers(item) for name, item in vars(self).items() if not name.startswith("_")}

    def _copy_attributes(self) -> dict[str, Any]:
        """Return the public attributes and the private ones that are not internal to fastnn."""
        return {
            name: copy_containers(item)
            for name, item in merge_slots(object.__getstate__(self)).items()
            if not (name.startswith("_") and name in self._untraced) and name != "_input_shape"
        }

    def _get_traced_attributes(self) -> Iterable[object]:
        return [value for name, value in vars(self).items() if name not in self._untraced]

    def _get_changes(self, *, include_private: bool = False) -> dict[str, Any]:
        attributes = self._copy_attributes() if include_private else self._get_settings()
        return select_changed(attributes, self._as_constructed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Configured._reduce_instance(self)

    def __setstate__(self, state: Any) -> None:
        set_object_state(self, state)

    def __copy__(self) -> Self:
        return copy_object(self, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if is_fastnn_class(type(self)):
            return copy_object(self, memo)
        # `_as_constructed` may hold objects that the subclass's `__getstate__` omits, so it is rebuilt.
        memo[id(self._as_constructed)] = {}
        clone = copy_object(self, memo)
        clone._mark_changed(self._get_changes(include_private=True))
        return clone

    def _mark_changed(self, names: Collection[str]) -> None:
        """Mark exactly the attributes in `names` as changed since construction."""
        self._as_constructed = {
            name: item for name, item in self._copy_attributes().items() if name not in names
        }

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(parts)})"


def set_object_state(item: object, state: Any) -> None:
    """Apply the result of `object.__getstate__`, as `pickle` does for a class without `__setstate__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(item).update(attributes or {})
    for name, value in slots.items():
        object.__setattr__(item, name, value)


def merge_slots(state: Any) -> dict[str, Any]:
    """Return the result of `object.__getstate__` as one new dict, which includes any `__slots__`."""
    return dict(state or {}) if not isinstance(state, tuple) else {**(state[0] or {}), **state[1]}


def select_changed(attributes: dict[str, Any], baseline: dict[str, Any]) -> dict[str, Any]:
    """Return the `attributes` that are absent from `baseline` or differ from it."""
    return {
        name: value
        for name, value in attributes.items()
        if name not in baseline
        or compute_fingerprint(value, deep=False) != compute_fingerprint(baseline[name], deep=False)
    }


def compute_fingerprint(value: object, *, deep: bool = True) -> list[Any]:
    """Return a list that stays equal until anything in `value` that a trace can read is assigned."""
    objects = _StrongReferences()
    fingerprint: list[Any] = [objects]
    pending: list[Any] = [value]
    while pending:
        item = pending.pop()
        cls = type(item)
        if cls in _SCALARS:
            fingerprint += (cls, item.hex() if cls is float else item)  # True != 1 and -0.0 != 0.0
        elif isinstance(item, _CONTAINERS):
            fingerprint += (cls, len(item))
            pending += item.items() if isinstance(item, dict) else item
        else:
            fingerprint += (id(item), getattr(item, "trainable", None))
            if deep and isinstance(item, Configured) and id(item) not in objects:
                pending += item._get_traced_attributes()
            objects[id(item)] = item
    return fingerprint


def collect_objects(value: object) -> dict[int, object]:
    """Return the non-scalar objects in `value` and in their attributes, by id."""
    return dict(compute_fingerprint(value)[0])


class _StrongReferences(dict[int, object]):  # noqa: PLW1641  (like any dict, it has no hash)
    """Keeps a fingerprint's objects alive, so that their ids are not reused. All instances are equal."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StrongReferences)
