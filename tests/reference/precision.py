"""Evaluates the reference functions in float64, for any floating-point input dtype."""

import functools

import numpy as np


def cast_arguments_to_float64(function):
    """Wrap `function` to receive float64 copies of its float arrays. Labels and options are unchanged."""

    def cast_to_float64(value):
        is_float_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
        return value.astype(np.float64) if is_float_array else value

    @functools.wraps(function)
    def call_in_float64(*arrays, **options):
        return function(
            *map(cast_to_float64, arrays), **{name: cast_to_float64(options[name]) for name in options}
        )

    return call_in_float64


def wrap_float64_op(function):
    """Run both passes of `function(...) -> (output, backward)` in float64."""

    @functools.wraps(function)
    def call_in_float64(*arrays, **options):
        output, backward = cast_arguments_to_float64(function)(*arrays, **options)
        return output, cast_arguments_to_float64(backward)

    return call_in_float64


def round_to_bfloat16(values):
    """Round `values` to float32, then to eight significant bits, with ties to even."""
    fraction, exponent = np.frexp(np.asarray(values, np.float32).astype(np.float64))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)
