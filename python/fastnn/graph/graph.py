"""A graph as passes see it: its live nodes, and the consumers of each value."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from .dtypes import DType, Precision
from .nodes import Node, Value, find_reachable_nodes
from .parameter import Parameter
from .printing import format_graph
from .trace import MutableInput, Trace
from .verify import verify_nodes


class Graph:
    """The nodes that `outputs` and the updates of `trace` depend on.

    It starts as a view of the traced nodes. The first pass replaces them with copies for later passes.
    """

    def __init__(self, trace: Trace, outputs: Iterable[Value]) -> None:
        self.leaves = {leaf: index for index, leaf in enumerate(trace.leaves)}
        self.parameters = {
            leaf for leaf, source in trace.leaves.items() if isinstance(source, Parameter | MutableInput)
        }
        self.precision: Precision = trace.options.precision
        self.set_roots(outputs, trace.effects)

    def set_roots(self, outputs: Iterable[Value], effects: Iterable[Node]) -> None:
        self.outputs = list(outputs)
        self.effects = dict.fromkeys(effects)  # an ordered set of the nodes that update parameters
        # The parameter leaf that each value aliases, for the values before and after every update.
        self.buffers: dict[Value, Value] = {}
        for node in self.effects:
            for old, new in node.writes:
                self.buffers[new] = self.buffers.setdefault(old, old)
        self.refresh_nodes()

    def add_feed_alias(self, feed: Value, dtype: DType) -> Value:
        """Return a new leaf that the runtime fills from the array of the leaf `feed`, as `dtype`."""
        alias = Value(feed.shape, dtype=dtype)
        self.leaves[alias] = self.leaves[feed]
        return alias

    def refresh_nodes(self) -> None:
        """Drop dead nodes and discard the analyses, after a pass has changed the graph."""
        self.nodes = find_reachable_nodes(self.outputs, self.effects)
        self._constant_nodes: dict[Node, bool] = {}
        vars(self).pop("consumers", None)

    @cached_property
    def consumers(self) -> dict[Value, list[Node | None]]:
        """The nodes that read each root value, once for each use. None stands for the graph's caller."""
        consumers: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.operands:
                consumers[value.root].append(node)
        for value in self.outputs:
            consumers[value.root].append(None)
        return consumers

    def get_exclusive_producer(self, value: Value) -> Node | None:
        """Return the node that outputs `value`, if `value` has exactly one consumer."""
        root = value.root
        return root.node if len(self.consumers[root]) == 1 and root not in self.buffers else None

    def replace_value(self, old: Value, new: Value) -> None:
        """Make the consumers of `old` read `new`, which must have had no other live consumer."""
        self.consumers[new.root] = self.consumers.pop(old.root, [])
        old.root.redirect_to(new)

    def is_constant(self, value: Value) -> bool:
        """Return whether `value` depends only on parameters that the graph does not update."""
        root = value.root
        if root.node is None or root in self.buffers:
            return root in self.parameters and root not in self.buffers
        cache, pending = self._constant_nodes, [root.node]
        while pending:
            node = pending.pop()
            if node in cache:
                continue
            producers = [producer for value in node.operands if (producer := value.root.node) is not None]
            if not self._may_be_constant(node) or any(cache.get(producer) is False for producer in producers):
                cache[node] = False
            elif unresolved := [producer for producer in producers if producer not in cache]:
                pending += (node, *unresolved)
            else:
                cache[node] = True
        return cache[root.node]

    def _may_be_constant(self, node: Node) -> bool:
        roots: Collection[Value] = [value.root for value in node.operands]
        return (
            not node.op.is_volatile
            and all(root not in self.buffers and (root.node or root in self.parameters) for root in roots)
            and all(isinstance(size, int) for value in node.outputs.values() for size in value.shape)
        )

    def verify(self) -> None:
        """Raise `InvalidGraphError` if an invariant of the IR is violated."""
        verify_nodes(self.nodes, self.outputs, self.effects, self.leaves, self.parameters)

    def __str__(self) -> str:
        return format_graph(self.nodes, self.outputs, self.leaves, self.parameters)
