"""Splits the arguments of a compiled function into arrays and a key, and rebuilds its results."""

import copy
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..base.arrays import Array, convert_to_numeric, is_array
from ..base.csr import convert_to_csr, is_sparse_matrix, is_spmatrix
from ..execution.read_recorder import Origin, classify_module
from ..graph.nodes import Operand, Value
from ..graph.trace import require_trace
from ..layers.base import ParameterDict
from ..ops.csr_matmul import create_fed_matrix

_NUMBER_TYPES = frozenset({int, float})
_CONSTANT_TYPES = frozenset({type(None), bool, str, bytes})


def _is_branch(item: object) -> bool:
    return isinstance(item, tuple | list | dict) or _is_array_record(item)


def _is_array_record(item: object) -> bool:
    """Whether `item` is a dataclass of arrays and numbers, such as a batch, and not an agent or settings."""
    if not is_dataclass(item) or isinstance(item, type):
        return False
    values = [value for value in _get_children(item).values() if not (value is None or _is_number(value))]
    return bool(values) and all(isinstance(value, np.ndarray | Value | _Output) for value in values)


def _get_children(branch: Any) -> Mapping[Any, Any]:
    if isinstance(branch, tuple | list):
        return dict(enumerate(branch))
    return (
        branch
        if isinstance(branch, dict)
        else {item.name: getattr(branch, item.name) for item in fields(branch)}
    )


def _is_list_of_numbers(item: object) -> bool:
    return isinstance(item, list) and bool(item) and (_is_number(item[0]) or _is_list_of_numbers(item[0]))


def _is_number(item: object) -> bool:
    return isinstance(item, Real | np.bool_)


def _is_traced(item: object) -> bool:
    """Whether `item` becomes one input of the Program."""
    if isinstance(item, Operand | type) or type(item) in _CONSTANT_TYPES:
        return False
    return type(item) in _NUMBER_TYPES or is_array(item) or _is_list_of_numbers(item)


def map_leaves(
    function: Callable[[str, Any], Any], tree: Any, name: str, is_leaf: Callable[[object], bool]
) -> Any:
    """Return a copy of the containers in `tree`, with `function(name, leaf)` in place of each leaf."""
    if is_leaf(tree) or not _is_branch(tree):
        return function(name, tree)
    items = {
        key: map_leaves(function, item, f"{name}[{key!r}]", is_leaf)
        for key, item in _get_children(tree).items()
    }
    is_unchanged = isinstance(tree, ParameterDict) and all(
        map(operator.is_, items.values(), tree.values(), strict=True)
    )
    return tree if is_unchanged else _create_container(tree, items)


def _create_container(template: Any, items: dict[Any, Any]) -> Any:
    if isinstance(template, dict):
        return items
    if isinstance(template, list):
        return list(items.values())
    if isinstance(template, tuple):
        return getattr(template, "_make", tuple)(items.values())
    record = copy.copy(template)  # `__init__` may validate or convert arrays
    for name, item in items.items():
        object.__setattr__(record, name, item)
    return record


class Signature:
    """The arrays of one call, in order, and a key that is equal for calls that trace alike.

    Numbers and arrays are traced, and the key has their shapes. Other leaves are static: it has their values
    or their ids. `objects` are those of them whose contents a trace may read.
    """

    __slots__ = ("arrays", "key", "objects")

    def __init__(self) -> None:
        self.arrays: list[Array] = []  # each has at least one axis
        self.key: list[object] = []
        self.objects: list[object] = []

    def add_items(self, items: Any) -> None:
        """Add traced arguments. It runs at every call, so common types are tested first."""
        key, arrays = self.key, self.arrays
        for item in items:
            cls = type(item)
            if cls is np.ndarray:
                key.append(shape := item.shape)
                arrays.append(item if shape else item[None])
            elif cls in _NUMBER_TYPES:
                key.append(())
                arrays.append(np.array([item], np.float64))
            elif is_sparse_matrix(item):
                key += "sparse", item.shape, is_spmatrix(item)
                for rows in convert_to_csr("an argument", item):
                    self.add_items(rows)
            elif _is_traced(item):
                self.add_items([convert_to_numeric("an argument", item)])
            elif _is_branch(item):
                self.add_items(self._open_branch(item))
            else:
                self.add_static("an argument", item)

    def add_static(self, name: str, item: Any) -> None:
        cls = type(item)
        if cls in _CONSTANT_TYPES or _is_number(item):
            self.key += cls, item.hex() if cls is float else item
        elif _is_branch(item):
            for child in self._open_branch(item):
                self.add_static(name, child)
        elif cls is np.ndarray or issubclass(cls, Value):
            raise TypeError(
                f"{name} must be a Python value or a layer, got an array of shape {item.shape}"
                if cls is np.ndarray
                else f"{name} is a traced value of shape {item.shape} from an earlier call, expected an array"
            )
        else:
            self.key += cls, get_object_key(item)
            self.objects.append(item)

    def _open_branch(self, branch: Any) -> Any:
        """Add the structure of `branch`, and return its children."""
        if isinstance(branch, tuple | list):
            self.key += type(branch), len(branch)
            return branch
        children = _get_children(branch)
        self.key += type(branch), tuple(children)
        return children.values()


def get_object_key(item: object) -> Hashable:
    """Return `item` itself if it hashes by value, and else its id."""
    if type(item).__hash__ in (None, object.__hash__):
        return id(item)
    try:
        hash(item)
    except TypeError:  # a frozen dataclass with a mutable field
        return id(item)
    return item


class _NumberArgument(Value):
    """A traced number. It hashes by identity, so a lookup in the user's set or dict would always miss."""

    __slots__ = ()

    def __hash__(self) -> int:
        if classify_module(sys._getframe(1).f_globals.get("__name__")) is Origin.USER:
            raise TypeError("a numeric argument is a traced value, so it cannot be a key of a set or dict")
        return super().__hash__()


class ArgumentTracer:
    """Replaces the arrays of a `Signature`, in the same order, by inputs of the current trace."""

    def __init__(self, signature: Signature) -> None:
        self._arrays = signature.arrays
        self.names: list[str] = []  # of the inputs, whose keys are `get_input_key` of their indices

    def trace_argument(self, name: str, argument: object) -> Any:
        return map_leaves(self._trace_leaf, argument, name, _is_traced)

    def _trace_leaf(self, name: str, leaf: Any) -> Any:
        if not _is_traced(leaf):
            return leaf
        if is_sparse_matrix(leaf):  # three arrays for the matrix, and three for its transpose
            arrays = self._arrays[len(self.names) :][:6]
            return create_fed_matrix(leaf, [self._trace_leaf(name, array) for array in arrays])
        array = convert_to_numeric(name, self._arrays[len(self.names)])
        if not array.size:
            raise ValueError(f"{name} has no rows, or no values in them: its shape is {array.shape}")
        key = get_input_key(len(self.names))
        self.names.append(name)
        value = require_trace().add_input(key, array.shape if np.ndim(leaf) else ())
        if not value.ndim:
            value.__class__ = _NumberArgument  # the trace refers to this leaf by identity
        if array.dtype.kind == "b":
            require_trace().mark_boolean(value)
        return value


def get_input_key(index: int) -> tuple[str, int]:
    return "argument", index


@dataclass(frozen=True)
class _Output:
    """Stands for a result of the Program."""

    index: int


class ResultLayout:
    """The structure of a function's result, with its static leaves."""

    def __init__(self, result: object) -> None:
        self._values: list[Value] = []
        self._template = map_leaves(self._add_leaf, result, "result", lambda _: False)
        self._is_flat = type(self._template) is tuple and all(
            type(item) is _Output for item in self._template
        )

    def pop_values(self) -> list[Value]:
        """Return the traced leaves, which the layout must not keep alive."""
        values, self._values = self._values, []
        return values

    def _add_leaf(self, name: str, leaf: object) -> object:
        if isinstance(leaf, Value | np.ndarray):
            self._values.append(require_trace().convert_to_value(leaf, name))
            return _Output(len(self._values) - 1)
        attributes = getattr(leaf, "__dict__", None) or {
            slot: getattr(leaf, slot, None) for slot in getattr(type(leaf), "__slots__", ())
        }
        if any(isinstance(item, Value) for item in attributes.values()):
            raise TypeError(
                f"the function's {name} is a {type(leaf).__name__} that holds traced values, expected arrays "
                "in tuples, named tuples, lists or dicts"
            )
        return leaf

    def create_result(self, arrays: Sequence[Array]) -> Any:
        return arrays if self._is_flat else _fill_template(self._template, arrays)


def _fill_template(template: Any, arrays: Sequence[Array]) -> Any:
    if type(template) is _Output:
        return arrays[template.index]
    if not _is_branch(template):
        return template
    items = _get_children(template).items()
    return _create_container(template, {key: _fill_template(item, arrays) for key, item in items})
