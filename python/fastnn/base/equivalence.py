"""Structural comparison of arbitrary Python objects."""

from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .config import Configured


class EquivalenceChecker:
    """A memoized deep comparison. `counterparts` maps an object's id to its only equivalent object.

    With `as_constructed`, `Configured` objects are compared without the changes made after construction.
    """

    def __init__(
        self, counterparts: Mapping[int, object] | None = None, *, as_constructed: bool = False
    ) -> None:
        self._as_constructed = as_constructed
        self._counterparts = counterparts or {}
        # The pairs that are being compared, or are equivalent. They are kept alive, so that ids stay unique.
        self._visited_pairs: dict[tuple[int, int], tuple[object, object]] = {}

    def is_equivalent(self, left: Any, right: Any) -> bool:
        if id(left) in self._counterparts:
            return self._counterparts[id(left)] is right or left is right
        if left is right or (key := (id(left), id(right))) in self._visited_pairs:
            return True
        if isinstance(left, np.ndarray) and isinstance(right, np.ndarray) and left.dtype.kind != "O":
            return np.array_equal(left, right, equal_nan=left.dtype.kind == right.dtype.kind == "f")
        if type(left) is not type(right):
            return False
        if isinstance(left, int | float | complex | str | bytes | set | frozenset):
            return bool(left == right) or repr(left) == repr(right)  # NaN is equivalent to NaN
        self._visited_pairs[key] = left, right
        left_components, right_components = (
            _get_components(item, self._as_constructed) for item in (left, right)
        )
        if len(left_components) == len(right_components) and all(
            map(self.is_equivalent, left_components, right_components, strict=True)
        ):
            return True
        del self._visited_pairs[key]
        return False


def _get_components(item: Any, as_constructed: bool) -> list[Any]:
    """Return the components of `item`. A resource that `pickle` rejects, such as a lock, has none."""
    if type(item) in (list, tuple):
        return list(item)
    if type(item) is dict:
        return list(item.items())
    if isinstance(item, Configured):
        return sorted((item._as_constructed if as_constructed else item._copy_attributes()).items())
    if isinstance(item, FunctionType):
        closure_values = [cell.cell_contents for cell in item.__closure__ or ()]
        return [id(item.__code__), item.__defaults__, item.__kwdefaults__, *closure_values]
    if isinstance(item, type | ModuleType | BuiltinFunctionType):
        return [getattr(item, "__qualname__", item.__name__), getattr(item, "__self__", None)]
    try:
        reduction = item.__reduce_ex__(4)
    except TypeError:
        return []
    return (
        [reduction]
        if isinstance(reduction, str)
        else [*reduction[:3], *(list(iterator or ()) for iterator in reduction[3:5])]
    )
