"""Compiles a traced graph into a native Program."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _native
from .._native import Storage
from .descriptor import CallInfo, DescriptorBuilder, describe_call
from .dim import Dim, allow_estimates
from .evaluation import Guard, SizeValue, are_guards_satisfied
from .expressions import Expression
from .graph import Graph
from .nodes import Node, Value, find_reachable_nodes
from .op import OpKind
from .parameter import Parameter
from .plan import assign_slots
from .rewrite import Pass
from .schedule import schedule_nodes
from .sizes import Shape, count_elements, get_example_size, get_shape_key
from .target import Target, detect_host_target
from .trace import STREAMS_PER_SOURCE, Trace, TraceOptions

_MAX_CACHED_SIZE_COUNT = 16
_PASS_OPTIONS = TraceOptions(seed=0)
_pipeline: list[Pass] = []


def install_pipeline(passes: Iterable[Pass]) -> None:
    """Set the passes that `compile_trace` runs. The first must replace the traced nodes with copies."""
    _pipeline[:] = passes


@dataclass(frozen=True)
class CompiledGraph:
    """A native Program, and the role of each leaf of the trace, by index. It references no leaf's source."""

    native: _native.Program
    states: list[int]
    feeds: list[int]
    written: list[int]
    fixed: list[int]  # the states from which cached values are computed
    calls: list[CallInfo]
    max_row_size: int  # the maximum number of floats that one value takes for each row of the batch
    functions: list[Callable[..., Any]]  # the Python functions that kernels call
    runs_user_code: bool  # whether any of them is a custom op
    is_volatile: bool
    random_source_indices: list[int]  # for each call of a step
    guards: list[tuple[Guard, bool]]
    shapes: list[list[Expression]]  # of the outputs
    _accepted_sizes: set[object] = field(default_factory=set)

    def accepts_sizes(self, variables: Sequence[SizeValue]) -> bool:
        """Return whether the sizes in `variables` satisfy every guard."""
        sizes = None if np.ndarray in map(type, variables) else tuple(variables)
        if sizes in self._accepted_sizes:
            return True
        if not are_guards_satisfied(self.guards, variables):
            return False
        if sizes is not None and len(self._accepted_sizes) < _MAX_CACHED_SIZE_COUNT:
            self._accepted_sizes.add(sizes)
        return True

    def call_back(self, index: int, *arguments: object) -> object:
        return self.functions[index](*arguments)


def optimize_graph(graph: Graph, target: Target, *, fused: bool = True) -> None:
    """Run the installed pipeline on `graph`. Without `fused`, skip the passes that only optimize."""
    with Trace(_PASS_OPTIONS), allow_estimates():  # passes may call ops, which need an active trace
        for graph_pass in _pipeline:
            if fused or not graph_pass.is_optimization:
                graph_pass.run(graph, target)


def compile_trace(
    trace: Trace, outputs: Sequence[Value], *, fused: bool = True, target: Target | None = None
) -> CompiledGraph:
    """Compile the graph of `outputs` and of the updates in `trace`. Neither is modified."""
    graph, traced_guards = Graph(trace, outputs), dict(trace.guards)
    try:
        optimize_graph(graph, target or detect_host_target(), fused=fused)
        return _build_program(graph, trace)
    finally:  # the guards of algorithm selection belong to this Program only
        trace.guards.clear()
        trace.guards.update(traced_guards)


def _build_program(graph: Graph, trace: Trace) -> CompiledGraph:
    order = schedule_nodes(graph)
    results = [value.root for value in graph.outputs]
    constant_nodes = _find_constant_nodes(graph, order, set(results))
    step_nodes = [node for node in order if node not in constant_nodes]
    leaves = [value for value, consumers in graph.consumers.items() if value.node is None and consumers]
    states = [leaf for leaf in leaves if leaf in graph.parameters]
    feeds = [leaf for leaf in leaves if leaf not in graph.parameters]
    cached = [value for node in constant_nodes for value in node.outputs.values()]
    locations = {
        value: (storage, index)
        for storage, values in ((Storage.state, states), (Storage.cached, cached), (Storage.result, results))
        for index, value in enumerate(values)
    }
    locations |= {value: locations[buffer] for value, buffer in graph.buffers.items()}
    slots = assign_slots(step_nodes, feeds, locations, preserves_feeds=not (graph.effects and graph.outputs))
    locations |= {value: (Storage.arena, slot) for value, slot in slots.items()}

    builder, nodes = DescriptorBuilder(locations), [*constant_nodes, *step_nodes]
    calls = list(map(builder.encode_call, nodes))
    feed_tensors = list(map(builder.add_tensor, feeds))
    cached_sources = {value.root for node in constant_nodes for value in node.operands}
    return CompiledGraph(
        native=_native.Program(builder.sizes, builder.tensors, feed_tensors, calls, len(constant_nodes)),
        states=[graph.leaves[leaf] for leaf in states],
        feeds=[graph.leaves[leaf] for leaf in feeds],
        written=[graph.leaves[leaf] for leaf in states if leaf in graph.buffers],
        fixed=[graph.leaves[leaf] for leaf in states if leaf in cached_sources],
        calls=list(map(describe_call, nodes)),
        max_row_size=max(map(_estimate_row_size, locations), default=1),
        functions=builder.functions,
        runs_user_code=any(node.op.runs_user_code for node in order),
        is_volatile=any(node.op.is_volatile for node in order),
        random_source_indices=[node.attributes.get("stream", 0) // STREAMS_PER_SOURCE for node in step_nodes],
        guards=list(trace.guards.items()),
        shapes=[list(get_shape_key(value.shape)) for value in graph.outputs],
    )


def _find_constant_nodes(graph: Graph, order: Iterable[Node], results: set[Value]) -> dict[Node, None]:
    """Return the nodes that need to run only after a parameter has changed, such as packing for `predict`."""
    nodes: dict[Node, None] = {}
    constants = graph.parameters.difference(graph.buffers)
    for node in order:
        if constants.issuperset([value.root for value in node.operands]) and all(
            graph.is_constant(value) and value not in results for value in node.outputs.values()
        ):
            nodes[node] = None
            constants.update(node.outputs.values())
    return nodes


def _estimate_row_size(value: Value) -> int:
    shape = value.shape
    return get_example_size(count_elements(shape[1:])) if shape and isinstance(shape[0], Dim) else 1


def compute_structure_key(
    trace: Trace, outputs: Sequence[Value], wrap_callback: Callable[[Any], Hashable] | None = None
) -> tuple[object, ...]:
    """Return a key that is equal for traces that compile to the same Program, if they satisfy its guards.

    The key holds the Python functions that kernels call, or the results of `wrap_callback` for them.
    """
    indices = {leaf: index for index, leaf in enumerate(trace.leaves)}
    get_key: Callable[[Shape], object] = get_shape_key if trace.variables else tuple

    def get_value_key(value: Value) -> object:
        return indices.get(value.root), get_key(value.shape)

    key: list[object] = [
        (get_key(leaf.shape), leaf.dtype, isinstance(source, Parameter))
        for leaf, source in trace.leaves.items()
    ]
    for node in find_reachable_nodes(outputs, trace.effects):
        attributes: Iterable[object] = node.attributes.values()
        if wrap_callback is not None and node.op.kind is OpKind.CALLBACK:
            attributes = map(wrap_callback, attributes)
        elif trace.variables:
            attributes = map(get_attribute_key, attributes)
        inputs = (*node.inputs, *map(get_value_key, node.inputs.values()))
        shapes = []
        for value in node.results:
            indices[value] = len(indices)
            shapes.append(get_key(value.shape))
        key.append((node.op, inputs, shapes, *node.attributes, *attributes))
    return (*key, *map(get_value_key, outputs), trace.options.precision)


def get_attribute_key(attribute: object) -> Hashable:
    """Return a form of `attribute` that can be hashed and compared without recording guards."""
    if isinstance(attribute, tuple):
        return tuple(map(get_attribute_key, attribute))
    if isinstance(attribute, float):
        return attribute.hex()  # 0.0 and -0.0 compare equal
    return attribute.expression if isinstance(attribute, Dim) else attribute
