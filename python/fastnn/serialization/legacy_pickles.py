"""Upgrades the objects in pickles of fastnn 0.2.0, which store each object's `__dict__` as it was.

The upgrade wraps `__setstate__`, so that the classes themselves hold no code for it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from ..base.config import Configured, is_fastnn_class, register_builtin_class, set_object_state
from ..layers.base import Layer
from ..optimizers.base import Optimizer
from .legacy_records import OptimizerStateRecord, convert_training_state, read_record
from .name_resolution import install_stored_names
from .pickling import is_model, restore_step_state
from .stored_names import ADDED_ATTRIBUTES, STORED_ATTRIBUTES

type SetState = Callable[[Any, Any], None]
# Takes the object, its pickled state and the `__setstate__` that it replaces.
type Upgrade = Callable[[Any, Any, SetState], None]


def install_legacy_pickles() -> None:
    """Make pickles of 0.2.0 loadable. Call it once, after the package has imported its exports."""
    _wrap_setstate(Configured, _restore_configured)
    # A subclass's `__setstate__` need not call that of `Configured`, which 0.2.0 lacked.
    Configured._subclass_callbacks.append(lambda cls: _wrap_setstate(cls, _restore_configured))
    install_stored_names(_prepare_class)


def _prepare_class(cls: type, stored_name: str) -> None:
    if issubclass(cls, Configured):
        register_builtin_class(cls, stored_name)
        _wrap_setstate(cls, _restore_configured)
    elif hasattr(cls, "get_params"):  # a scikit-learn estimator
        _wrap_setstate(cls, _restore_estimator)
    elif any(_iter_rows(cls, STORED_ATTRIBUTES)) or any(_iter_rows(cls, ADDED_ATTRIBUTES)):
        _wrap_setstate(cls, _restore_plain_object)


def _wrap_setstate(cls: Any, upgrade: Upgrade) -> None:
    set_state = getattr(cls, "__setstate__", set_object_state)
    if getattr(set_state, "upgrade", None) is upgrade:
        return

    @wraps(set_state)
    def set_upgraded_state(item: object, state: object) -> None:
        upgrade(item, state, set_state)

    vars(set_upgraded_state)["upgrade"] = upgrade
    cls.__setstate__ = set_upgraded_state


def _iter_rows[Value](cls: type, table: Mapping[str, dict[str, Value]]) -> Iterator[dict[str, Value]]:
    """Yield the rows of `table` for `cls` and for each of its base classes."""
    return (table[base.__name__] for base in cls.__mro__ if is_fastnn_class(base) and base.__name__ in table)


def _rename_attributes(attributes: dict[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    renamed = ((names.get(name, name), value) for name, value in attributes.items())
    return {name: value for name, value in renamed if name is not None}


def _get_attribute_names(cls: type) -> dict[str, str | None]:
    return {stored: name for rows in _iter_rows(cls, STORED_ATTRIBUTES) for stored, name in rows.items()}


def _upgrade_attributes(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: copy.copy(value) for rows in _iter_rows(cls, ADDED_ATTRIBUTES) for name, value in rows.items()
    }
    return defaults | _rename_attributes(attributes, _get_attribute_names(cls))


def _restore_plain_object(item: object, state: Any, set_state: SetState) -> None:
    """The state has no version. It is that of 0.2.0 if it has all the stored attributes of the class."""
    attributes = state[0] if isinstance(state, tuple) else state  # a tuple adds a subclass's `__slots__`
    if isinstance(attributes, dict) and attributes.keys() >= _get_attribute_names(type(item)).keys():
        attributes = _upgrade_attributes(type(item), attributes)
        state = (attributes, *state[1:]) if isinstance(state, tuple) else attributes
    set_state(item, state)


def _restore_estimator(estimator: object, state: dict[str, Any], set_state: SetState) -> None:
    if "_state_version" not in state:
        # With its attributes in place, the estimator itself converts them to its versioned state.
        is_fitted = any(name.endswith("_") for name in state)
        vars(estimator).update(_upgrade_attributes(type(estimator), state) if is_fitted else state)
        state = estimator.__getstate__()  # type: ignore[assignment]
        vars(estimator).clear()
    set_state(estimator, state)


def _restore_configured(item: Configured, state: object, set_state: SetState) -> None:
    """A copy or a later pickle has `_arguments` before `__setstate__` runs. One of 0.2.0 has not."""
    if "_arguments" in vars(item):
        set_state(item, state)
        return
    initial_attributes = dict(vars(item))  # from `__new__`
    vars(item)["_arguments"] = None  # so that a base class's wrapper does not upgrade it too
    set_state(item, state)
    if vars(item).get("_arguments") is None:  # a subclass's state that lacks them
        vars(item).pop("_arguments", None)
    else:
        _upgrade_configured(item, initial_attributes)


def _upgrade_configured(item: Any, initial_attributes: dict[str, Any]) -> None:
    attributes = dict(vars(item))
    training_state = attributes.pop("_training") if is_model(item) else None
    step_state = (attributes.pop("_state"), attributes.pop("_steps")) if isinstance(item, Optimizer) else None
    attributes = _upgrade_attributes(type(item), attributes)
    vars(item).clear()
    vars(item).update(initial_attributes | attributes)
    item._as_constructed = _rename_attributes(item._as_constructed, _get_attribute_names(type(item)))
    if isinstance(item, Layer) and item._has_input_shape:
        item._set_by_build = frozenset()  # as in a model file of 0.2.0
    if step_state is not None:
        record = read_record(OptimizerStateRecord, step_state[0])
        restore_step_state(item, record.moments, record.updates, step_state[1])
    if training_state is not None:
        item._training = convert_training_state(training_state)
