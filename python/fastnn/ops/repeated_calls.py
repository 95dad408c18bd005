"""Repeats an eager call of an op on arrays of the same shapes without tracing it again."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..base.arrays import Array
from ..graph.program import Program
from ..graph.trace import InputKey, Trace, TraceOptions, get_active_trace

_MAX_SESSION_COUNT = 32
_STATIC_TYPES = frozenset({type(None), bool, int, float, str})
_EMPTY_SNAPSHOT: tuple[Any, ...] = ([], ())  # of identities: such an op reads nothing but its arguments


class _Entry(NamedTuple):
    session: _native.StepSession
    returns_tuple: bool


_entries: dict[tuple[object, ...], _Entry] = {}


def cache_eager_calls[**Arguments, Result](
    tensor_count: int,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator for an `operation` whose first `tensor_count` arguments may be tensors.

    Its trace must depend only on their shapes, and not on their dtypes or contents. Boolean arrays, which
    may be masks, are always traced.
    """

    def decorate_operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            if get_active_trace() is not None:
                return function(*args, **kwargs)
            key: list[object] = [function, *kwargs]
            arrays = []
            for item in args[:tensor_count]:
                if type(item) is np.ndarray and item.ndim and item.size and item.dtype.kind != "b":
                    key.append(item.shape)
                    arrays.append(item)
                elif not _add_static(key, item):
                    return function(*args, **kwargs)
            for item in (*args[tensor_count:], *kwargs.values()):
                if not _add_static(key, item):
                    return function(*args, **kwargs)
            entry = _entries.get(tuple(key)) or _add_entry(tuple(key), function, args, kwargs)
            outcome = entry.session.run(_EMPTY_SNAPSHOT, tuple(arrays), True)
            if outcome is None:  # a dtype that needs conversion, or is invalid
                return function(*args, **kwargs)
            return outcome[0] if entry.returns_tuple else outcome[0][0]

        return dispatch_call

    return decorate_operation


def _add_static(key: list[object], item: Any) -> bool:
    """Append `item` to `key` if it is a Python scalar or a tuple of integers, and return whether it is."""
    cls = type(item)
    key += cls, item
    return cls in _STATIC_TYPES or (cls is tuple and all(type(size) is int for size in item))


def _add_entry(
    key: tuple[object, ...], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> _Entry:
    inputs: dict[InputKey, Array] = {
        ("argument", index): item for index, item in enumerate(args) if type(item) is np.ndarray
    }
    with Trace(TraceOptions(is_eager=True)) as trace:
        arguments = [
            trace.add_input(("argument", index), item.shape) if type(item) is np.ndarray else item
            for index, item in enumerate(args)
        ]
        result = function(*arguments, **kwargs)
    returns_tuple = isinstance(result, tuple)
    program = Program.from_trace(trace, result if returns_tuple else [result])
    session = program.create_step_session((), inputs, (), (), [None])
    session.set_coefficients([], 0, [], _EMPTY_SNAPSHOT)
    for oldest_key in list(_entries)[: 1 - _MAX_SESSION_COUNT]:
        _entries.pop(oldest_key, None)
    entry = _entries[key] = _Entry(session, returns_tuple)
    return entry
