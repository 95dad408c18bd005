"""The first pass: copies the traced graph, expands it into kernel ops, and removes redundant nodes."""

from collections.abc import Hashable

from ..graph.compile import get_attribute_key
from ..graph.graph import Graph
from ..graph.nodes import Node, OwnerScope, Value, Values, Write
from ..graph.schedule import copy_value
from ..graph.sizes import get_shape_key
from ..graph.target import Target
from ..ops.casts import CAST_TO_INT32
from ..ops.layout import TRANSPOSE, invert_permutation
from .cast_folding import CastFolder


class SubexpressionTable:
    """Finds an earlier node that computes the same outputs as a given one."""

    def __init__(self) -> None:
        # Most nodes differ in their op or operands, so the full key is computed only after a collision.
        self._first_entries: dict[Hashable, tuple[Node, Values] | None] = {}
        self._nodes_by_key: dict[Hashable, Node] = {}

    def find_equivalent(self, node: Node, inputs: Values) -> Node:
        """Return the first node that is equivalent to `node` applied to `inputs`, which may be `node`."""
        # A weight gradient with two consumers could no longer be fused with its optimizer updates.
        if node.op.is_volatile or node.writes or node.op.has_sinks:
            return node
        coarse_key = (node.op, *[id(value.root) for value in inputs.values()])
        entry = (node, inputs)
        first_entry = self._first_entries.setdefault(coarse_key, entry)
        if first_entry is entry:
            return node
        if first_entry is not None:
            self._nodes_by_key[coarse_key, compute_node_key(*first_entry)] = first_entry[0]
            self._first_entries[coarse_key] = None
        return self._nodes_by_key.setdefault((coarse_key, compute_node_key(node, inputs)), node)


def compute_node_key(node: Node, inputs: Values) -> Hashable:
    """Return a key that is equal for nodes of one op that compute the same outputs from `inputs`."""
    return (
        tuple((name, id(value.root), get_shape_key(value.shape)) for name, value in inputs.items()),
        tuple((name, get_shape_key(value.shape)) for name, value in node.outputs.items()),
        tuple((name, get_attribute_key(attribute)) for name, attribute in node.attributes.items()),
        node.fused.precision,
    )


class _GraphCopier:
    def __init__(self, graph: Graph) -> None:
        self.effects: list[Node] = []
        # The copy of each root value. Leaves are shared with the trace, since no pass modifies one.
        self._copies = {leaf: leaf for leaf in graph.leaves}
        self._subexpressions = SubexpressionTable()
        self._casts = CastFolder(graph)
        self._transposes: dict[Value, tuple[Node, Value]] = {}  # by result: the traced node, and its operand

    def get_copy(self, value: Value) -> Value:
        copy = self._copies.get(value.root)
        if copy is None:
            raise RuntimeError(
                f"a traced value of shape {value.shape} was kept from an earlier call, and has no contents "
                "in this one"
            )
        return copy if copy.shape is value.shape else copy.view(value.shape)

    def copy_node(self, node: Node) -> None:
        inputs = {name: self.get_copy(value) for name, value in node.inputs.items()}
        if node.op is TRANSPOSE and (source := self._cancel_transposes(node, inputs["x"])) is not None:
            outputs: Values = {"y": source}
        elif node.op is CAST_TO_INT32 and (source := self._casts.fold_cast(node, inputs["x"])) is not None:
            outputs = {"y": source}
        elif (equivalent := self._subexpressions.find_equivalent(node, inputs)) is not node:
            outputs = {name: self._copies[value] for name, value in equivalent.outputs.items()}
        elif node.op.expand is not None:
            with OwnerScope(node.owner):
                outputs = node.op.expand(node, inputs)
            if node.op is TRANSPOSE:
                self._transposes[outputs["y"].root] = (node, inputs["x"])
        else:
            outputs = self._clone_node(node, inputs).outputs
        for name, value in node.outputs.items():
            self._copies[value] = outputs[name]

    def _clone_node(self, node: Node, inputs: Values) -> Node:
        shapes = {name: value.shape for name, value in node.outputs.items()}
        clone = Node(node.op, inputs, shapes, node.attributes, node.owner_reference, node.operation)
        if node.writes:
            clone.writes = tuple(
                Write(self._copies[old], Value(new.shape, clone, dtype=new.dtype)) for old, new in node.writes
            )
            self._copies |= {
                write.new: copy.new for write, copy in zip(node.writes, clone.writes, strict=True)
            }
            self.effects.append(clone)
        return clone

    def _cancel_transposes(self, node: Node, x: Value) -> Value | None:
        """Return the operand of the transpose that produces `x`, if `node` is its inverse."""
        if x.root not in self._transposes:
            return None
        inner, source = self._transposes[x.root]
        is_reshaped = get_shape_key(inner.outputs["y"].shape) != get_shape_key(x.shape)
        is_inverse = node.attributes["axes"] == invert_permutation(inner.attributes["axes"])
        return source if is_inverse and not is_reshaped else None


def canonicalize_graph(graph: Graph, _: Target) -> None:
    """Copy the traced nodes, without common subexpressions, inverse transposes or most casts."""
    copier = _GraphCopier(graph)
    for node in graph.nodes:
        copier.copy_node(node)
    # A kernel writes each output directly into its array, so an output must be a node's own, distinct result.
    outputs, roots = [], {write.new for node in copier.effects for write in node.writes}
    for value in map(copier.get_copy, graph.outputs):
        outputs.append(copy_value(value) if value.root.node is None or value.root in roots else value)
        roots.add(value.root)
    graph.set_roots(outputs, copier.effects)


def expand_value(value: Value) -> Value:
    """Return `value`, which a later pass has built from one op, as computed by kernel ops."""
    node = value.root.node
    if node is None or node.op.expand is None:
        return value
    return node.op.expand(node, node.inputs)["y"].view(value.shape)
