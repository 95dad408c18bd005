"""Token positions, and the sinusoidal and rotary encodings of them."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ..base.arrays import Array
from ..graph.dtypes import DType
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind, ResultRange
from ..graph.sizes import get_shape_key
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error, operation


def _differentiate_rotary(node: Node, upstream: Values) -> Values:
    inputs = {"x": upstream["y"], "table": node.inputs["table"]}
    return {"x": ROTARY.apply(node.inputs["x"].shape, inputs, inverse=not node.attributes["inverse"])}


# y[n, t, 0] = starts[n] + t. Only `Model.step` passes `starts`.
POSITIONS = Op(
    "positions",
    OpKind.SCAN,
    "starts?",
    dtypes={"starts": DType.INT32},
    joins_from=None,
    result_range=ResultRange.INTEGER,
)
# For each column, `waves` holds a frequency in turns per position as two float32 terms, and a phase in turns.
SINUSOIDS = Op("sinusoids", OpKind.EMBEDDING, "positions waves", joins_from=None)
# `table` holds the cosines and then the sines of each token's angles.
ROTARY: Op = Op(
    "rotary",
    OpKind.LINEAR,
    "x table",
    attributes="inverse",
    gradient=_differentiate_rotary,
    overwrites={"y": ("x",)},
    joins_from=2,
)


@dataclass(eq=False)
class PositionContext:
    """The positions and tables of one trace, which all its layers share."""

    values: dict[Hashable, Value] = field(default_factory=dict)


@operation
def get_positions(x: Tensor) -> Value:
    """The index of each time step in its sequence: (N, T, ...) to (N, T).

    Under `Model.step`, the indices continue from the previous call.
    """
    shape = convert_to_value(x).shape
    if len(shape) < 2:
        raise create_value_error(f"x must have the shape (rows, steps, ...), got {shape}")
    context, key = require_trace().get_context(PositionContext), get_shape_key(shape[:2])
    if key not in context.values:
        context.values[key] = POSITIONS.apply((*shape[:2], 1), {}).view(shape[:2])
    return context.values[key]


def compute_sinusoids(x: Value, frequencies: Array, is_cosine: Array) -> Value:
    """Return the sine or cosine of `position * frequencies` for each time step of `x`: (N, T, columns)."""
    turns = frequencies.astype(np.float64) / (2 * np.pi)
    waves = np.array([turns, turns - turns.astype(np.float32), is_cosine / 4], np.float32)
    positions, values = get_positions(x), require_trace().get_context(PositionContext).values
    key = (get_shape_key(positions.shape), waves.tobytes())
    if key not in values:
        inputs = {"positions": positions, "waves": convert_to_value(waves)}
        values[key] = SINUSOIDS.apply((*positions.shape, len(turns)), inputs)
    return values[key]


def apply_rotary(x: Value, frequencies: Array) -> Value:
    """Rotate the two halves of the last axis of `x` by the angles `position * frequencies`."""
    table = compute_sinusoids(x, np.tile(frequencies, 2), np.repeat([True, False], len(frequencies)))
    return ROTARY.apply(x.shape, {"x": x, "table": table}, inverse=False)
