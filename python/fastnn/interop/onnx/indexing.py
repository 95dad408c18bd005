"""The ONNX converters of the ops that create indices, and that read or write at them."""

import math
from collections.abc import Mapping

import numpy as np

from ...graph.dtypes import MAX_EXACT_FLOAT32, MAX_INT32
from ...graph.nodes import Node, Value
from ...ops.casts import CAST_TO_INT32
from .builder import FLOAT, INT64, Builder, Tensor, create_int64s


def _create_filled(add: Builder, fill: Tensor | float, value: Value) -> str:
    """Return a tensor with the shape of `value`."""
    return add("Expand", fill, add.compute_sizes(*value.shape))


def convert_arange(add: Builder, node: Node) -> Tensor:
    start, step = node.attributes["start"], node.attributes["step"]
    sizes = start, start + node.outputs["y"].shape[0] * step, step
    return add("Cast", add("Range", *(add("Squeeze", add.compute_sizes(size)) for size in sizes)), to=FLOAT)


def _read_integers(add: Builder, node: Node) -> Tensor:
    """Return the user's indices as int64, with a fraction or an inexact float out of range."""
    shape, x = node.outputs["y"].shape, node.inputs["x" if "x" in node.inputs else "integers"]
    if (cast := x.get_producer(CAST_TO_INT32)) is not None:  # its converter rejects negative integers
        x = cast.inputs["x"]
    if x.root in add.integer_inputs:
        return add.reshape_tensor(add.integer_inputs[x.root], shape)
    values, limit = add.get_tensor(x, shape), MAX_EXACT_FLOAT32 - 1.0
    is_valid = add("Equal", values, add("Floor", add("Clip", values, -limit, limit)))
    return add("Cast", add("Where", is_valid, values, float(MAX_INT32)), to=INT64)


def convert_resolve_indices(add: Builder, node: Node) -> Tensor:
    """An invalid index stays out of range in the flat index, where the operator that reads it fails."""
    indices, bound = _read_integers(add, node), add.compute_sizes(node.attributes["bound"])
    zero, out_of_range = create_int64s(0), create_int64s(MAX_INT32)
    if node.attributes["wraps"]:
        indices = add("Where", add("Less", indices, zero), add("Add", indices, bound), indices)
    is_valid = add("And", add("GreaterOrEqual", indices, zero), add("Less", indices, bound))
    if "base" in node.inputs:
        base = add.get_tensor(node.inputs["base"], node.outputs["y"].shape)
        indices = add("Add", add("Mul", base, bound), indices)
    return add("Where", is_valid, indices, out_of_range)


def _expand_indices(add: Builder, node: Node, items: Value) -> str:
    return _create_filled(add, add.get_tensor(node.inputs["indices"]), items)


def convert_gather(add: Builder, node: Node) -> Tensor:
    x, indices = add.get_tensor(node.inputs["x"]), node.inputs["indices"]
    outer, count, inner = indices.shape
    if add.specialize_size(outer) == add.specialize_size(inner) == 1:
        return add("Gather", x, add.get_tensor(indices, (count,)), axis=1)
    return add("GatherElements", x, _expand_indices(add, node, node.outputs["y"]), axis=1)


def _scatter_items(add: Builder, node: Node, initial: Tensor | float, items: Tensor, reduction: str) -> str:
    table = _create_filled(add, initial, node.outputs["y"])
    indices = _expand_indices(add, node, node.inputs["x"])
    return add("ScatterElements", table, indices, items, axis=1, reduction=reduction)


def convert_scatter_add(add: Builder, node: Node) -> Tensor:
    addend = add.get_optional_input(node, "addend")
    return _scatter_items(
        add, node, 0.0 if addend is None else addend, add.get_tensor(node.inputs["x"]), "add"
    )


def convert_segment_max(add: Builder, node: Node) -> Mapping[str, Tensor]:
    x = add.get_tensor(node.inputs["x"])
    maxima = _scatter_items(add, node, -math.inf, x, "max")
    # 0 for an empty segment, 2 for one with NaN, which the reduction may ignore, and otherwise 1.
    states = _scatter_items(add, node, 0.0, add("Add", add("Cast", add("IsNaN", x), to=FLOAT), 1.0), "max")
    y = add(
        "Where", add("Equal", states, 1.0), maxima, add("Where", add("Equal", states, 0.0), 0.0, math.nan)
    )
    row_count = node.inputs["x"].shape[1]
    rows = add("Unsqueeze", _create_range(add, add.compute_sizes(row_count)), create_int64s(0, 2))
    row_maxima = add("GatherElements", y, _expand_indices(add, node, node.inputs["x"]), axis=1)
    is_maximum = add("Or", add("Equal", x, row_maxima), add("IsNaN", x))
    absent = add.compute_sizes(row_count)
    first_rows = _scatter_items(add, node, absent, add("Where", is_maximum, rows, absent), "min")
    return {"y": y, "argmax": add("Mod", first_rows, absent)}


def _create_range(add: Builder, count: Tensor) -> str:
    return add("Range", np.array(0, np.int64), add("Squeeze", count), np.array(1, np.int64))


def convert_top_k(add: Builder, node: Node) -> Tensor:
    x, is_smallest = add.get_tensor(node.inputs["x"]), node.attributes["smallest"]
    keys = add("Where", add("IsNaN", x), math.inf if is_smallest else -math.inf, x)
    inputs = keys, add.compute_sizes(node.attributes["k"])
    return add.add_node("TopK", inputs, 2, {"axis": 1, "largest": int(not is_smallest)})[1]


def convert_csr_matmul(add: Builder, node: Node) -> Tensor:
    x, values, columns, starts = add.get_inputs(node, "x", "values", "columns", "starts")
    (entry_count,), (outer, row_count, inner) = node.inputs["values"].shape, node.outputs["y"].shape
    # The row of an entry is the number of rows that end at or before it. Padding gets an extra row.
    ends = add("Slice", starts, create_int64s(1), add.compute_sizes(row_count + 1))
    zeros = add("Expand", create_int64s(0), add.compute_sizes(entry_count + 1))
    ones = add("Expand", create_int64s(1), add.compute_sizes(row_count))
    rows = add("CumSum", add("ScatterElements", zeros, ends, ones, reduction="add"), np.array(0, np.int64))
    rows = add("Slice", rows, create_int64s(0), add.compute_sizes(entry_count))
    other_axes = create_int64s(0, 2)
    terms = add("Mul", add("Gather", x, columns, axis=1), add("Unsqueeze", values, other_axes))
    indices = add("Expand", add("Unsqueeze", rows, other_axes), add("Shape", terms))
    sums = add("Expand", 0.0, add.compute_sizes(outer, row_count + 1, inner))
    sums = add("ScatterElements", sums, indices, terms, axis=1, reduction="add")
    return add("Slice", sums, create_int64s(0), add.compute_sizes(row_count), create_int64s(1))
