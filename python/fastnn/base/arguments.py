"""Validation of scalar arguments. Each error names the parameter, the expected values and the actual one."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np


def validate_integer(name: str, value: object, minimum: int = 1, limit: float = math.inf) -> int:
    """Return `value` as an int in [`minimum`, `limit`). Errors refer to it as `name`."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):  # `int` first: an ABC check is slow
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if int(value) >= limit:
        raise ValueError(f"{name} must be below {limit}, got {value}")
    return int(value)


def validate_float(name: str, value: object, minimum: float = -math.inf, limit: float = math.inf) -> float:
    """Return `value` as a finite float in [`minimum`, `limit`). Errors refer to it as `name`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    if not minimum <= number < limit:
        raise ValueError(f"{name} must be in [{minimum:g}, {limit:g}), got {value}")
    return number


def validate_bool(name: str, value: object) -> bool:
    """Return `value` if it is a Python or NumPy boolean. Errors refer to it as `name`."""
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`. Errors refer to it as `name`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
    return value


def validate_per_axis(name: str, value: object, axis_count: int, minimum: int = 1) -> tuple[int, ...]:
    """Return a tuple of `axis_count` integers from `value`, which is one integer or one for each axis."""
    values = value if isinstance(value, tuple | list) else (value,) * axis_count
    if len(values) != axis_count:
        raise ValueError(f"{name} must be an integer or {axis_count} of them, got {value!r}")
    return tuple(validate_integer(name, item, minimum) for item in values)
