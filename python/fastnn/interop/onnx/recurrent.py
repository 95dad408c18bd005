"""Converts recurrent ops to ONNX, whose layout is time-major and whose gates have another order."""

from collections.abc import Mapping

import numpy as np

from ...graph.nodes import Node
from ...ops.dense import DENSE
from ...ops.recurrent import GRU, LSTM, RNN
from .builder import Builder, Tensor, create_int64s
from .subgraphs import compute_any

# fastnn's gate for each of ONNX's: input, output, forget, cell; and update, reset, candidate.
GATE_ORDERS = {LSTM.op: (0, 3, 1, 2), GRU.op: (1, 0, 2), RNN.op: (0,)}


def _propagate_nan(add: Builder, node: Node, x: Tensor, initial_state: list[Tensor]) -> tuple[str, str]:
    """Return NaN from a row's first NaN input on, and 0 before: for each step, and for the final state.

    ONNX Runtime clips the gates, which turns NaN into numbers. Infinity gives NaN in some gates only, so
    the file rejects it.
    """
    magnitudes = add("ReduceL1", x, create_int64s(2))
    for part in initial_state:
        part_magnitudes = add("Transpose", add("ReduceL1", part, create_int64s(2)), perm=[1, 0, 2])
        magnitudes = add("Add", magnitudes, part_magnitudes)
    has_infinity = compute_any(add, add("IsInf", magnitudes))
    check = add.add_checks({has_infinity: f"no infinity in the input of {node.op.name}"})
    flags = add("Mul", magnitudes, add("Sub", check, 1.0))
    by_step = add("CumSum", flags, np.array(1, np.int64), reverse=int(node.attributes["reverse"]))
    return by_step, add("ReduceSum", flags, create_int64s(1), keepdims=0)


def convert_recurrence(add: Builder, node: Node) -> Mapping[str, Tensor]:
    row_count, width = node.inputs["input"].shape[0], int(node.inputs["input"].shape[2])
    unit_count = width // len(GATE_ORDERS[node.op])
    order = np.arange(width).reshape(-1, unit_count)[list(GATE_ORDERS[node.op])].ravel()
    projection = node.inputs["input"].get_producer(DENSE)
    assert projection is not None
    x, input_weight, bias = add.get_inputs(projection, "x", "weight", "bias")
    if projection.attributes["transposed"]:
        input_weight = add("Transpose", input_weight, perm=[1, 0])

    def reorder_gates(matrix: Tensor) -> str:
        rows = add("Gather", add("Transpose", matrix, perm=[1, 0]), order, axis=0)
        return add("Reshape", rows, create_int64s(1, width, -1))

    candidate_bias = add.get_optional_input(node, "bias_candidate")
    hidden_bias: list[Tensor] = [np.zeros(width, np.float32)]
    if candidate_bias is not None:
        hidden_bias = [np.zeros(2 * unit_count, np.float32), candidate_bias]
    biases = add("Concat", add("Gather", bias, order, axis=0), *hidden_bias, axis=0)
    initial_state = [
        add.get_tensor(node.inputs[name], (1, row_count, unit_count))
        for name in ("first_hidden", "first_cell")
        if name in node.inputs
    ]
    inputs = [
        add("Transpose", x, perm=[1, 0, 2]),
        reorder_gates(input_weight),
        reorder_gates(add.get_tensor(node.inputs["weight"])),
        add("Reshape", biases, create_int64s(1, -1)),
        None,
        *initial_state,
    ]
    attributes = {
        "hidden_size": unit_count,
        "direction": "reverse" if node.attributes["reverse"] else "forward",
    }
    if node.op is GRU.op:
        attributes["linear_before_reset"] = 1
    sequence, *final_state = add.add_node(
        node.op.name.upper(), inputs, 3 if node.op is LSTM.op else 2, attributes
    )
    nan_by_step, nan_by_row = _propagate_nan(add, node, x, initial_state)
    outputs = {
        name: add("Add", add("Squeeze", state, create_int64s(0)), nan_by_row)
        for name, state in zip(("last", "last_cell"), final_state, strict=False)
    }
    sequence = add("Transpose", add("Squeeze", sequence, create_int64s(1)), perm=[1, 0, 2])
    return {"sequence": add("Add", sequence, nan_by_step), **outputs}
