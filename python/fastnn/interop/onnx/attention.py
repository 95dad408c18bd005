"""The ONNX converter of attention. It stores all scores, in operators that every runtime has."""

import math

import numpy as np

from ...graph.dim import Size
from ...graph.nodes import Node
from .builder import FLOAT, Builder, Tensor, create_int64s


def _create_positions(add: Builder, start: Size, end: Size) -> Tensor:
    bounds = (add("Squeeze", add.compute_sizes(size)) for size in (start, end))
    return add("Range", *bounds, np.array(1, np.int64))


def _find_allowed_keys(add: Builder, node: Node) -> Tensor | None:
    """Return booleans that broadcast to the scores, or None if every query attends to every key."""
    allowed = None
    if node.attributes["causal"]:
        query_length, key_length = node.inputs["query"].shape[1], node.inputs["key"].shape[1]
        last_keys = _create_positions(add, key_length - query_length, key_length)
        keys = _create_positions(add, 0, key_length)
        allowed = add("LessOrEqual", keys, add("Unsqueeze", last_keys, create_int64s(1)))
    if (mask := add.get_optional_input(node, "mask")) is not None:
        is_attended = add("Greater", mask, 0.0)
        allowed = is_attended if allowed is None else add("And", allowed, is_attended)
    return allowed


def _load_heads(add: Builder, node: Node, name: str, permutation: list[int]) -> Tensor:
    """Return the input `name` with one head for each query head, and its axes in `permutation`."""
    value, head_count = node.inputs[name], int(node.inputs["query"].shape[2])
    tensor = add.get_tensor(value)
    if (group_size := head_count // int(value.shape[2])) > 1:
        tensor = add("Gather", tensor, np.arange(head_count, dtype=np.int64) // group_size, axis=2)
    return add("Transpose", tensor, perm=permutation)


def convert_attention(add: Builder, node: Node) -> Tensor:
    query, value = (_load_heads(add, node, name, [0, 2, 1, 3]) for name in ("query", "value"))
    products = add("MatMul", query, _load_heads(add, node, "key", [0, 2, 3, 1]))
    scores = add("Mul", products, node.attributes["scale"])
    if (allowed := _find_allowed_keys(add, node)) is None:
        weights = add("Softmax", scores)
    else:
        # MatMul would spread a value that is not finite to the queries that do not attend to it.
        add.needs_finite_inputs = True
        # The softmax of a query without keys is NaN, which the second Where replaces.
        weights = add("Where", allowed, add("Softmax", add("Where", allowed, scores, -math.inf)), 0.0)
    y = add("Transpose", add("MatMul", weights, value), perm=[0, 2, 1, 3])
    if (mask := add.get_optional_input(node, "mask")) is not None:
        is_valid = add("ReduceMin", add("Cast", add("GreaterOrEqual", mask, 0.0), to=FLOAT), keepdims=0)
        is_violated = add("Less", is_valid, np.ones(1, np.float32))
        y = add("Mul", y, add.add_checks({is_violated: "an attention mask without negative values or NaN"}))
    return y
