"""Rewrites a trace under `Model.step`, so that its attention and positions continue from earlier calls.

Only the complete graph shows which axes are time and which belong to a fixed context, so layers cannot do it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..graph.dim import get_expression
from ..graph.dtypes import DType
from ..graph.expressions import Expression
from ..graph.nodes import Node, OwnerScope, Value
from ..graph.trace import require_trace
from ..layers.trace_context import RecurrentState
from ..ops.decoding import CACHE_APPEND, CACHED_ATTENTION
from ..ops.positions import POSITIONS
from .kv_cache import BufferSpec, CacheLayout, CounterSpec


def insert_caches(
    state: RecurrentState, nodes: Sequence[Node], max_lengths: Mapping[Expression, int]
) -> CacheLayout:
    """Connect the attention and position `nodes` to new inputs. The capacity is the trace's last variable."""
    if not nodes:
        return CacheLayout()
    trace = require_trace()
    batch_size, capacity = trace.variables[0], trace.add_variable(1)
    step_counts = list(dict.fromkeys(map(_get_step_count, nodes)))
    counters = [CounterSpec(f"lengths{index or ''}", count) for index, count in enumerate(step_counts)]
    counters = [
        spec._replace(max_length=max_lengths.get(spec.step_count, spec.max_length)) for spec in counters
    ]
    lengths = [trace.add_input(spec.name, (batch_size,), dtype=DType.INT32) for spec in counters]
    buffers: list[BufferSpec] = []
    call_counts: Counter[str] = Counter()  # a layer may be called twice
    for node in nodes:
        counter_index = step_counts.index(_get_step_count(node))
        if node.op is POSITIONS:
            node.inputs = {"starts": lengths[counter_index]}
            continue
        layer_name, inputs = state.names.get(node.owner, ""), {"lengths": lengths[counter_index]}
        for role in ("key", "value"):
            steps = node.inputs[role]
            head_count, size = map(int, steps.shape[2:])
            name = f"{layer_name}/{role}s{call_counts[layer_name]}"
            buffers.append(BufferSpec(name, counter_index, head_count, size))
            inputs[role] = steps.view((*steps.shape[:2], head_count * size))
            inputs[f"{role}_cache"] = trace.add_mutable_input(name, (batch_size, head_count, capacity, size))
        call_counts[layer_name] += 1
        trace.update(_create_writer(node, inputs, state), ("key_cache", "value_cache"))
    return CacheLayout(tuple(counters), tuple(buffers))


def _get_step_count(node: Node) -> Expression:
    return get_expression(node.outputs["y"].shape[1])


def _create_writer(attention: Node, inputs: dict[str, Value], state: RecurrentState) -> Node:
    """Return the node that appends to the caches. A prompt needs no cache, and keeps the fused kernel."""
    if state.mode == "first step":
        with OwnerScope(attention.owner):
            return CACHE_APPEND(inputs, {})
    scale = attention.attributes["scale"]
    attention.replace_op(CACHED_ATTENTION, {"query": attention.inputs["query"], **inputs}, scale=scale)
    attention.outputs = {"y": attention.outputs["y"]}
    return attention
