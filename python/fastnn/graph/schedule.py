"""Orders a graph's nodes, so that every reader of a parameter sees the version that it was traced with."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from .graph import Graph
from .nodes import InternalOp, Node, OwnerScope, Value, get_serial
from .op import OpKind

_COPY = InternalOp("copy", OpKind.ELEMENTWISE, "x", "y", "scale offset", kernel="affine", joins_from=None)
# The affine kernel's identity. Only the offset -0.0 preserves a negative zero.
IDENTITY_ATTRIBUTES = {"scale": 1.0, "offset": -0.0}


def copy_value(value: Value) -> Value:
    return _COPY.apply(value.shape, {"x": value}, **IDENTITY_ATTRIBUTES)


def schedule_nodes(graph: Graph) -> list[Node]:
    """Return the nodes in execution order, with each update as early as its dependencies allow.

    An early update frees its gradient at once, and reads it while it is still in cache.
    """
    order = _sort_nodes(graph)
    if order is None:
        _copy_overwritten_values(graph)
        order = _sort_nodes(graph)
        assert order is not None, "the data dependencies have a cycle"
    return order


def _find_producers(node: Node) -> set[Node]:
    return {producer for value in node.operands if (producer := value.root.node) is not None}


def _find_old_value_readers(graph: Graph, node: Node) -> set[Node]:
    """Return the other nodes that read a value which `node` overwrites."""
    readers = (reader for write in node.writes for reader in graph.consumers[write.old])
    return {reader for reader in readers if reader is not None and reader is not node}


def _sort_nodes(graph: Graph) -> list[Node] | None:
    """Return a depth-first topological order, or None if the dependencies have a cycle."""
    dependencies = {node: _find_producers(node) for node in graph.nodes}
    blocked_effects: dict[Node, list[Node]] = defaultdict(list)
    pending_counts: dict[Node, int] = {}
    for effect in graph.effects:
        dependencies[effect] |= _find_old_value_readers(graph, effect)
        pending_counts[effect] = len(dependencies[effect])
        for dependency in dependencies[effect]:
            blocked_effects[dependency].append(effect)

    order: dict[Node, None] = {}
    iterators: dict[Node, Iterator[Node]] = {}
    stack = graph.nodes[::-1]
    while stack:
        node = stack[-1]
        if node in order:
            stack.pop()
            continue
        if node not in iterators:
            missing = dependencies[node].difference(order)
            iterators[node] = iter(sorted(missing, key=get_serial) if missing else ())
        for dependency in iterators[node]:
            if dependency not in order:
                if dependency in iterators:
                    return None
                stack.append(dependency)
                break
        else:
            order[stack.pop()] = None
            for effect in blocked_effects.get(node, ()):
                pending_counts[effect] -= 1
                if not pending_counts[effect]:
                    stack.append(effect)
    return list(order)


def _copy_overwritten_values(graph: Graph) -> None:
    """Break the cycles in which a reader of an old value must also run after the update that overwrites it.

    This simulates execution. When only updates that wait for such readers are left, the oldest one runs
    anyway, and its remaining readers get a copy of the old value.
    """
    producers = {node: _find_producers(node) for node in graph.nodes}
    readers = {effect: _find_old_value_readers(graph, effect) for effect in graph.effects}
    successors: dict[Node, list[Node]] = defaultdict(list)
    for node, dependencies in (*producers.items(), *readers.items()):
        for dependency in dependencies:
            successors[dependency].append(node)
    finished: set[Node] = set()
    candidates = list(graph.nodes)
    stalled: list[tuple[int, Node]] = []
    while candidates or stalled:
        if candidates:
            node = candidates.pop()
            if node in finished or producers[node]:
                continue
            if readers.get(node):
                heapq.heappush(stalled, (node.serial, node))
                continue
        elif (node := heapq.heappop(stalled)[1]) in finished:
            continue
        else:
            _redirect_to_copies(node, readers[node])
        finished.add(node)
        for successor in successors[node]:
            producers[successor].discard(node)
            readers.get(successor, set()).discard(node)
            candidates.append(successor)
    graph.refresh_nodes()


def _redirect_to_copies(writer: Node, readers: set[Node]) -> None:
    with OwnerScope(writer.owner):
        copies = {write.old: copy_value(write.old) for write in writer.writes}

    def redirect_value(value: Value) -> Value:
        return copies[value.root].view(value.shape) if value.root in copies else value

    for reader in readers:
        reader.inputs = {name: redirect_value(value) for name, value in reader.inputs.items()}
        reader.fused = reader.fused.map_operands(redirect_value)
