"""Calls Python functions under a `MutationGuard`, as a compiled function does."""

import numpy as np

import fastnn as nn
from fastnn import _native
from fastnn.execution.mutation_guard import MutationGuard

X = np.ones((1, 2), np.float32)


class Apply(nn.Layer):
    """Multiplies its input by the result of `function()`."""

    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return x * self.function()


def record_layer(layer, guard=None):
    """Trace `layer` in a recording, and return its guard, which must be on the fast path."""
    guard = guard or MutationGuard(layer)
    with guard.record_reads():
        layer(X)
    assert guard.is_valid()
    assert _native.is_unchanged(guard.snapshot)
    return guard


def is_detected(layer, mutate):
    """Whether the guard of `layer` becomes invalid through `mutate()`."""
    guard = record_layer(layer)
    mutate()
    is_unchanged = _native.is_unchanged(guard.snapshot)
    is_valid = guard.is_valid()
    assert is_valid or not is_unchanged
    assert _native.is_unchanged(guard.snapshot) == is_valid
    return not is_valid
