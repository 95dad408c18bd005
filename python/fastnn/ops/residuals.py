"""Subtracts a large offset from 64-bit data before it is rounded to float32."""

import numpy as np

from ..base.arrays import Array
from ..graph.nodes import Value, Values
from ..graph.op import OpKind
from ..graph.trace import require_trace
from .reduction import create_filled

# Rounding to float32 changes a value by up to 2^-24 of its magnitude. Above this ratio of magnitude to
# spread, that is more than 2^-14 of the spread.
MAX_OFFSET_RATIO = 2**10


class _ResidualCache(dict[Value, Value]):
    """The residual of each root value of a trace that has been requested."""


def _get_data_inputs(value: Value) -> Values:
    """Return the inputs whose elements a layout op copies into `value`."""
    node = value.node
    if node is None or node.op.kind is not OpKind.LAYOUT:
        return {}
    return {name: operand for name, operand in node.inputs.items() if name != "indices"}


def get_residual(x: Value) -> Value:
    """Return the rounding error of `x`. It is tracked through layout ops, and is zero after any other op."""
    trace = require_trace()
    cache, pending = trace.get_context(_ResidualCache), [x.root]
    while pending:
        root = pending.pop()
        if root in cache:
            continue
        inputs = _get_data_inputs(root)
        if unresolved := [value.root for value in inputs.values() if value.root not in cache]:
            pending += (root, *reversed(unresolved))
        elif inputs and (node := root.node) is not None:
            residuals = {name: cache[value.root].view(value.shape) for name, value in inputs.items()}
            attributes = {name: 0.0 if name == "fill" else item for name, item in node.attributes.items()}
            cache[root] = node.op.apply(root.shape, {**node.inputs, **residuals}, **attributes)
        else:
            residual = trace.read_residual(root)
            cache[root] = create_filled(root.shape, 0.0) if residual is None else residual
    return cache[x.root].view(x.shape)


def split_float64(values: Array) -> tuple[Array, Array]:
    """Return `values` rounded to float32, and their rounding residuals."""
    rounded = values.astype(np.float32)
    return rounded, (values - rounded).astype(np.float32)


def subtract_offset(x: Value, offset: object, offset_residual: object = 0.0) -> Value:
    """Return `x - (offset + offset_residual)` to 48 bits of `x`. `offset` must be exact in float32."""
    return (x - offset) + (get_residual(x) - offset_residual)
