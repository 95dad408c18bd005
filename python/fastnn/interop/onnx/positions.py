"""The ONNX converters of positions and their encodings."""

import math

import numpy as np

from ...graph.nodes import Node
from .builder import FLOAT, Builder, Tensor, create_int64s

_DOUBLE = 11  # onnx.TensorProto.DataType


def convert_positions(add: Builder, node: Node) -> Tensor:
    shape = node.outputs["y"].shape
    length = add("Cast", add("Squeeze", add.compute_sizes(shape[1])), to=FLOAT)
    positions = add("Unsqueeze", add("Range", 0.0, length, 1.0), create_int64s(0, 2))
    return add("Expand", positions, add.compute_sizes(*shape))


def convert_sinusoids(add: Builder, node: Node) -> Tensor:
    """The angles are reduced in float64, as in the kernel."""
    positions, waves = (add("Cast", item, to=_DOUBLE) for item in add.get_inputs(node, "positions", "waves"))
    high, low, phases = (add("Gather", waves, np.array(row, np.int64), axis=0) for row in range(3))
    turns = add("Mul", add("Unsqueeze", positions, create_int64s(2)), add("Add", high, low))
    turns = add("Add", turns, phases)
    fractions = add("Cast", add("Sub", turns, add("Round", turns)), to=FLOAT)
    return add("Sin", add("Mul", fractions, 2 * math.pi))


def convert_rotary(add: Builder, node: Node) -> Tensor:
    x, table = node.inputs["x"], node.inputs["table"]
    table_shape = (*table.shape[:2], *[1] * (x.ndim - 3), table.shape[2])
    first, second = _split_halves(add, add.get_tensor(x), int(x.shape[-1]))
    cosines, sines = _split_halves(add, add.get_tensor(table, table_shape), int(x.shape[-1]))
    if node.attributes["inverse"]:
        sines = add("Neg", sines)
    return add(
        "Concat",
        add("Sub", add("Mul", first, cosines), add("Mul", second, sines)),
        add("Add", add("Mul", first, sines), add("Mul", second, cosines)),
        axis=-1,
    )


def _split_halves(add: Builder, tensor: Tensor, size: int) -> list[str]:
    return add.add_node("Split", (tensor, create_int64s(size // 2, size // 2)), 2, {"axis": -1})
