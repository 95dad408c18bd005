"""Conversion of constructor arguments and attributes to JSON values and back. See docs/model-files.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import Any

import numpy as np

from .arguments import validate_integer
from .arrays import Array
from .config import (
    Configured,
    collect_objects,
    find_builtin_class,
    get_state_attributes,
    get_stored_name,
    is_builtin,
    is_fastnn_class,
    is_plain_data,
)

# A file that nests deeper than this is treated as damaged.
MAX_DEPTH = 100
_SCALAR_TYPES = {np.dtype(code).name: np.dtype(code).type for code in "?bhiqBHIQefd"}


class Encoder:
    """Converts objects to JSON values. An object is encoded once, and later referred to by its index.

    Given a list `externals`, it appends everything but scalars to that list instead, for `pickle` to write.
    """

    def __init__(self, externals: list[Any] | None = None) -> None:
        self.arrays: dict[str, Array] = {}  # stored beside the JSON, as tensors
        self.custom_classes: dict[str, type[Configured]] = {}
        self.externals = externals
        self._indices_by_id: dict[int, int] = {}

    def __call__(self, value: object, name: str, depth: int = 0) -> Any:
        """Return `value` as a JSON value. Errors refer to it as `name`."""
        if self.externals is not None and type(value) not in (type(None), bool, int, float, str):
            self.externals.append(value)
            return {"external": len(self.externals) - 1}
        if depth > MAX_DEPTH:
            raise ValueError(f"cannot save {name}: it nests more than {MAX_DEPTH} levels deep")
        if isinstance(value, np.generic):
            item = self(value.item(), name, depth + 1)
            return {"scalar": [value.dtype.name, item]} if is_plain_data(value) else item
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return [self(item, name, depth + 1) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self(list(value), name, depth + 1)}
        if isinstance(value, dict):
            return {"dict": self([list(pair) for pair in value.items()], name, depth + 1)}
        if isinstance(value, np.ndarray) and is_plain_data(value):
            tensor_name = f"array/{len(self.arrays)}"
            self.arrays[tensor_name] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
            return {"array": tensor_name}
        if isinstance(value, Configured):
            return self._encode_object(value, depth)
        raise TypeError(
            f"cannot save {name}: it holds a {type(value).__name__}, and a model file holds only "
            "numbers, strings, numeric arrays, layers and containers of them"
        )

    def has_encoded(self, value: object) -> bool:
        return id(value) in self._indices_by_id

    def encode_attributes(
        self, attributes: Mapping[str, object], owner: object, depth: int = 0
    ) -> dict[str, Any]:
        class_name = type(owner).__name__
        return {
            name: self(value, f"'{name}' of {class_name}", depth + 1) for name, value in attributes.items()
        }

    def encode_arguments(self, item: Configured, depth: int = 0) -> dict[str, Any]:
        args, kwargs = item._arguments
        if getattr(item, "_has_input_shape", False):
            kwargs = {
                name: value
                for name, value in kwargs.items()
                if isinstance(value, str) or name not in item._initializer_arguments
            }
        return {
            "args": self(list(args), f"the arguments of {type(item).__name__}", depth),
            "kwargs": self.encode_attributes(kwargs, item, depth),
        }

    def _encode_object(self, item: Configured, depth: int) -> dict[str, Any]:
        if id(item) in self._indices_by_id:
            return {"same_as": self._indices_by_id[id(item)]}
        name, is_custom = get_stored_name(type(item)), not is_builtin(item)
        if is_custom and self.custom_classes.setdefault(name, type(item)) is not type(item):
            raise ValueError(f"cannot save two different classes that are both named {name}: rename one")
        entry = {"class": name, "custom": is_custom, **self.encode_arguments(item, depth)}
        self._indices_by_id[id(item)] = len(self._indices_by_id)
        if item._stores_changes_inline:
            entry["changes"] = self.encode_attributes(get_saved_attributes(item), item, depth)
        return entry


def get_saved_attributes(item: Configured, *, is_made_by_user_code: bool = False) -> dict[str, Any]:
    """Return the attributes that a file stores in addition to the constructor arguments.

    Those are the public attributes that have changed. User code may be random or read global state, so a
    file also stores all state attributes of a user's class, and of a layer that `is_made_by_user_code`.
    """
    if is_fastnn_class(type(item)) and not is_made_by_user_code:
        return item._get_changes()
    attributes = get_state_attributes(item)
    if attributes.get("seed") == vars(item).get("_drawn_seed"):  # equivalent to `seed=None`
        attributes.pop("seed", None)
    argument_ids = () if is_made_by_user_code else collect_objects(item._arguments)
    attributes = {name: value for name, value in attributes.items() if id(value) not in argument_ids}
    return attributes | item._get_changes()


class UnknownClassError(ValueError):
    """A file names a class that is neither built in nor listed in `custom`."""


class Decoder:
    """The inverse of `Encoder`. It constructs only built-in classes and `custom_classes`."""

    def __init__(
        self,
        custom_classes: Iterable[type[Configured]],
        arrays: Mapping[str, Array],
        externals: Sequence[object] = (),
    ) -> None:
        self._externals = externals
        self._custom_classes = {cls.__name__: cls for cls in custom_classes}
        self._arrays = dict(arrays)
        self._objects: list[Configured] = []

    def require_classes(self, names: list[str]) -> None:
        if missing_names := [name for name in names if name not in self._custom_classes]:
            raise UnknownClassError(
                f"the file uses classes that are not fastnn's: {', '.join(missing_names)}. "
                f"Load it with fastnn.load(path, custom=[{', '.join(names)}])"
            )

    def __call__(self, value: Any, depth: int = 0) -> Any:
        """Return the object that the JSON value `value` encodes."""
        if depth > MAX_DEPTH:
            raise ValueError(f"the description nests more than {MAX_DEPTH} levels deep")
        if isinstance(value, list):
            return [self(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        for tag, cls in (("tuple", tuple), ("dict", dict), ("float", float)):
            if tag in value:
                return cls(self(value[tag], depth + (cls is not float)))
        if "array" in value:
            return self._arrays.pop(value["array"])  # used once, so that copies cannot multiply its memory
        if "scalar" in value:
            dtype, item = value["scalar"]
            return _SCALAR_TYPES[dtype](require_type("scalar", self(item, depth + 1), int | float))
        if "external" in value:
            return self._externals[value["external"]]
        if "same_as" in value:
            return self._objects[validate_integer("same_as", value["same_as"], minimum=0)]
        return self._decode_object(value, depth)

    def decode_attributes(self, attributes: Mapping[str, object], depth: int = 0) -> dict[str, Any]:
        return {name: self(value, depth + 1) for name, value in attributes.items()}

    def _decode_object(self, entry: dict[str, Any], depth: int) -> Configured:
        name = entry["class"]
        cls = self._custom_classes.get(name) if entry["custom"] else find_builtin_class(name)
        if cls is None:
            raise UnknownClassError(f"the file uses the class {name!r}, which needs a newer fastnn")
        item: Configured = cls(*self(entry["args"], depth), **self.decode_attributes(entry["kwargs"], depth))
        self._objects.append(item)
        set_attributes(item, self.decode_attributes(entry.get("changes", {}), depth))
        return item


def set_attributes(target: Configured, values: Mapping[str, object]) -> None:
    """Set attributes of `target`. Raise for a name that shadows a method, or is private to fastnn."""
    for name, value in values.items():
        is_reserved = name.startswith("_") and (
            is_fastnn_class(type(target))
            or name.startswith("__")
            or name in {*target._untraced, "_input_shape"}
        )
        if is_reserved or (callable(getattr(type(target), name, None)) and name not in vars(target)):
            raise ValueError(
                f"the stored state sets the attribute {name!r} of {type(target).__name__}, "
                "which is a method or is reserved"
            )
        setattr(target, name, value)


def require_type(name: str, value: object, expected_type: type | UnionType) -> Any:
    """Return `value`, the field `name` of a file, or raise if it is not an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        expected_name = getattr(expected_type, "__name__", expected_type)
        raise TypeError(f"its {name} is a {type(value).__name__}, expected {expected_name}")
    return value
