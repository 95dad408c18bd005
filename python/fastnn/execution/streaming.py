"""Checks that a model gives the same outputs on chunks of time steps as on whole sequences."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

from ..graph.dim import Size, get_expression
from ..graph.expressions import Expression, Symbol, get_variable_indices
from ..graph.nodes import Node, Value, find_reachable_nodes
from ..graph.trace import require_trace
from ..layers.trace_context import RecurrentState
from ..ops.attention import ATTENTION
from ..ops.indices import ARANGE, RESOLVE_INDICES
from ..ops.layout import SLICE
from ..ops.positions import POSITIONS


def find_streamed_nodes(state: RecurrentState, outputs: Sequence[Value]) -> list[Node]:
    """Return the attention and position nodes that continue from earlier calls, or raise ValueError."""
    nodes = find_reachable_nodes([*outputs, *state.final_values.values()])
    time_variables = _find_time_variables(state, nodes)
    streamed = [
        node
        for node in nodes
        if (node.op is POSITIONS or _is_causal_attention(node))
        and _has_time_axis(node.outputs["y"].shape[1:2], time_variables)
    ]
    if reason := _find_obstacle(state, nodes, streamed, time_variables):
        raise ValueError(
            f"{reason}, so step() cannot run the model incrementally: call predict on the whole sequence"
        )
    return streamed


def _is_causal_attention(node: Node) -> bool:
    return node.op is ATTENTION and bool(node.attributes["causal"])


def _collect_variables(sizes: Iterable[Size]) -> set[int]:
    return {index for size in sizes for index in get_variable_indices(get_expression(size))}


def _find_time_variables(state: RecurrentState, nodes: Sequence[Node]) -> set[int]:
    """Return the size variables that count time steps. Other lengths are those of a fixed context."""
    # A causal convolution's output is as long as its input, but has another size expression.
    variables = _collect_variables(length for _, length in state.lengths)
    variables |= _collect_variables(
        node.outputs["y"].shape[1] for node in nodes if _is_causal_attention(node)
    )
    # Positions along an axis that no op joins belong to a stream too.
    positions = _collect_variables(node.outputs["y"].shape[1] for node in nodes if node.op is POSITIONS)
    variables |= {index for index in positions if not any(_joins_time_steps(node, {index}) for node in nodes)}
    # So do the lengths of other inputs that are combined with a stream step by step.
    equal_pairs = [
        {left.index, right.index}
        for (predicate, left, right), result in require_trace().guards.items()
        if result and predicate == "equal" and _is_variable(left) and _is_variable(right)
    ]
    operand_variables = [
        _collect_variables(size for value in node.inputs.values() for size in value.shape)
        for node in (nodes if equal_pairs else ())
        if node.op is not ATTENTION or _is_causal_attention(node)
    ]
    pairs = [
        pair for pair in equal_pairs if 0 not in pair and any(pair <= item for item in operand_variables)
    ]
    while linked := [pair for pair in pairs if len(pair & variables) == 1]:
        variables.update(*linked)
    return variables - {0}  # the batch size


def _is_variable(expression: Expression) -> TypeGuard[Symbol]:
    return isinstance(expression, Symbol) and expression.operator == "variable"


def _find_obstacle(
    state: RecurrentState, nodes: Sequence[Node], streamed: Sequence[Node], time_variables: set[int]
) -> str | None:
    if not time_variables and any(node.op is POSITIONS or _is_causal_attention(node) for node in nodes):
        return "forward has attention or positions, but no causal layer along the second axis of an input"
    if not state.lengths and not streamed:
        return "no recurrent layer, causal convolution or causal attention has a state to pass on"
    if _has_fixed_length(time_variables) or any(
        _slices_by_length(node, time_variables) or _counts_time_steps(node, time_variables) for node in nodes
    ):
        return "forward uses the number of steps, as for positions without ops.get_positions"
    if reason := next(filter(None, (_find_cache_obstacle(node, time_variables) for node in streamed)), None):
        return reason
    stateful_layers = {layer for layer, _ in state.lengths}
    summaries: set[Value] = set()  # values that depend on all time steps so far, such as the last output
    for node in nodes:
        if (
            node.owner not in stateful_layers
            and node not in streamed
            and _joins_time_steps(node, time_variables)
        ):
            if node.op is ATTENTION:
                return "in forward, attention to the steps of x is not causal self attention"
            verb = "may join" if node.op.runs_user_code else "joins"
            return f"in forward, {node.operation or 'a layer'} {verb} steps"
        reduced = [
            value for value in node.outputs.values() if not _has_time_axis(value.shape, time_variables)
        ]
        reads_summary = any(value.root in summaries for value in node.inputs.values())
        if reads_summary and len(reduced) < len(node.outputs):
            return "forward gives each step a value that depends on the last"
        if reads_summary or any(
            _has_time_axis(value.shape, time_variables) for value in node.inputs.values()
        ):
            summaries.update(reduced)
    return None


def _find_cache_obstacle(node: Node, time_variables: set[int]) -> str | None:
    shape = node.outputs["y"].shape
    if get_expression(shape[0]) != get_expression(require_trace().variables[0]):
        return f"in forward, attention or positions have the shape {shape}, whose rows are not those of x"
    if node.op is POSITIONS:
        return None
    if "mask" in node.inputs:
        return "causal attention has a mask (pass a list of sequences in place of a padding mask)"
    key_length = node.inputs["key"].shape[1]
    if not _has_time_axis([key_length], time_variables) or key_length != shape[1]:
        return "the keys of causal attention are not the steps of its queries"
    return None


def _has_fixed_length(time_variables: set[int]) -> bool:
    """Whether a guard of the current trace fixes one of `time_variables` to an integer."""
    return any(
        result
        and predicate == "equal"
        and isinstance(right, int)
        and _is_variable(left)
        and left.index in time_variables
        for (predicate, left, right), result in require_trace().guards.items()
    )


def _slices_by_length(node: Node, time_variables: set[int]) -> bool:
    """Whether `node` slices an axis other than time by the number of steps, as `table[: x.shape[1]]` does."""
    if node.op is not SLICE:
        return False
    axis = node.attributes["axis"]
    bounds = [node.attributes["start"], node.outputs["y"].shape[axis]]
    return _has_time_axis(bounds, time_variables) and not _has_time_axis(
        [node.inputs["x"].shape[axis]], time_variables
    )


def _counts_time_steps(node: Node, time_variables: set[int]) -> bool:
    """Whether `node` is a range, or indices into an axis, that depends on the number of steps."""
    if node.op is ARANGE:
        return _has_time_axis([node.attributes["start"], *node.outputs["y"].shape], time_variables)
    return node.op is RESOLVE_INDICES and _has_time_axis([node.attributes["bound"]], time_variables)


def _has_time_axis(sizes: Sequence[Size], time_variables: set[int]) -> bool:
    return any(get_variable_indices(get_expression(size)) & time_variables for size in sizes)


def _joins_time_steps(node: Node, time_variables: set[int]) -> bool:
    if node.op is ATTENTION:  # each query of cross attention is independent of the others
        return _has_time_axis(node.inputs["key"].shape[1:], time_variables)
    if node.op is SLICE:
        shape = node.outputs["y"].shape[node.attributes["axis"] :]
        if _has_time_axis([node.attributes["start"]], time_variables) and not _has_time_axis(
            shape, time_variables
        ):
            return get_expression(shape[0]) != 1  # the last time step alone is the same either way
    axis = node.first_joined_axis
    return axis is not None and any(
        _has_time_axis(value.shape[axis:], time_variables) for value in node.inputs.values()
    )
