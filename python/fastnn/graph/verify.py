"""Checks the invariants that every pass must preserve."""

import graphlib
import math
from collections.abc import Collection, Sequence

from .dim import get_traced_value
from .dtypes import DType
from .nodes import Node, Value, find_reachable_nodes
from .op import OpKind


class InvalidGraphError(RuntimeError):
    """A pass or an op definition has produced a malformed graph."""


def verify_nodes(
    nodes: Sequence[Node],
    outputs: Collection[Value],
    effects: Collection[Node],
    leaves: Collection[Value],
    parameters: Collection[Value],
) -> None:
    if list(nodes) != find_reachable_nodes(outputs, effects):
        raise InvalidGraphError(
            f"the node list is stale: its {len(nodes)} entries are not the reachable nodes, in order"
        )
    defined = {*leaves, *(value for node in nodes for value in node.results)}
    writable = {*parameters, *(write.new for node in nodes for write in node.writes)}
    for node in nodes:
        error = (
            _find_signature_error(node)
            or _find_dtype_error(node)
            or _find_value_error(node.operands, defined)
        )
        if any(value.node is not node for value in node.results):
            error = "a result names another node as its producer"
        if bool(node.writes) != (node in effects):
            error = f"it has {len(node.writes)} writes, which disagrees with the graph's effects"
        for old, _ in node.writes:
            if old not in writable or not any(value.root is old for value in node.operands):
                error = "it writes a value that is not a parameter operand, or that another node writes"
            writable.discard(old)
        if error:
            raise InvalidGraphError(f"invalid node of op {node.op.name!r}: {error}")
    if error := _find_value_error(outputs, defined):
        raise InvalidGraphError(f"invalid graph output: {error}")
    producers = {node: [value.root.node for value in node.operands] for node in nodes}
    try:
        graphlib.TopologicalSorter[Node | None](producers).prepare()
    except graphlib.CycleError as cycle:
        names = [node.op.name for node in cycle.args[1]]
        raise InvalidGraphError(f"the graph has a cycle through the ops {names}") from None


def _find_signature_error(node: Node) -> str | None:
    op, fused = node.op, node.fused
    if any(item is not None and item is not False for item in fused.epilogue) and not op.has_epilogue:
        return "the kernel has no epilogue"
    if fused.input_views and (op.kind is not OpKind.ELEMENTWISE or fused.input_views.keys() - node.inputs):
        return f"the kernel cannot broadcast or slice the inputs {list(fused.input_views)}"
    if (fused.pool or fused.has_statistics) and op.kind is not OpKind.CONVOLUTION:
        return "only a convolution can fuse pooling or statistics"
    if fused.updates and not (op.has_sinks or op.kind is OpKind.UPDATE):
        return "the kernel cannot apply an optimizer update"
    fused_outputs = {"argmax"} if fused.pool else {"mean", "variance"} if fused.has_statistics else set()
    consumed_outputs = fused.updates.keys() - node.inputs
    try:
        op.validate_names(
            node.inputs, node.outputs.keys() - fused_outputs | consumed_outputs, node.attributes
        )
    except TypeError as error:
        return str(error)
    return None


def _find_dtype_error(node: Node) -> str | None:
    for name, value in (*node.inputs.items(), *node.outputs.items()):
        if value.dtype is not (expected := node.op.get_dtype(name, node.fused.precision)):
            return f"{name!r} has dtype {value.dtype}, expected {expected}"
    for value in node.fused.get_operands():
        if value.dtype is not DType.FLOAT32:
            return f"an operand of its fused work has dtype {value.dtype}, expected float32"
    return None


def _find_value_error(values: Collection[Value], defined: Collection[Value]) -> str | None:
    for value in values:
        if value.root not in defined:
            return "it reads a value that is neither a leaf nor the result of a node"
        if value.dtype is not value.root.dtype:
            return f"it reads {value.root.dtype} through a view of dtype {value.dtype}"
        counts = [_count_traced_elements(item) for item in (value, value.root)]
        if None not in counts and counts[0] != counts[1]:
            return f"it reads {counts[1]} elements through a view of {counts[0]}"
    return None


def _count_traced_elements(value: Value) -> int | None:
    """Return the element count at the traced sizes, or None if it depends on the batch."""
    sizes = [size for size in map(get_traced_value, value.shape) if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == value.ndim else None
