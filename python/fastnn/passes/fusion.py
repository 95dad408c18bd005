"""Rewrites that fuse cheap ops into a neighbouring kernel, which saves one pass over memory each."""

from ..graph.fused import BroadcastInput, SlicedInput
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, find_reachable_nodes
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import has_ragged_rows
from ..graph.target import Target
from ..ops.activations import RELU, RELU_GRADIENT
from ..ops.elementwise import ADD
from ..ops.layout import SLICE_PAD
from ..ops.maps import TRIPLE_PRODUCT
from ..ops.pooling import MAX_POOL, MAX_POOL_GRADIENT
from ..ops.reduction import MAX, MAX_GRADIENT, REPEAT
from ..ops.update import UPDATE, convert_to_fused_update
from .canonicalize import compute_node_key


@match_ops(OpKind.LOSS)
def merge_rescaled_loss(graph: Graph, node: Node, _: Target) -> bool:
    """Merge the node from `attach_inverse_mean_weight` with the original, whose gradient is unused."""
    if "inverse_mean_weight" not in node.inputs:
        return False
    inputs = {name: value for name, value in node.inputs.items() if name != "inverse_mean_weight"}
    key = compute_node_key(node, inputs)
    for original in graph.consumers[inputs["x"].root]:
        if (
            original is not None
            and original.op is node.op
            and compute_node_key(original, original.inputs) == key
            and not graph.consumers[original.outputs["gradient"]]
        ):
            original.inputs = node.inputs
            for name, value in node.outputs.items():
                graph.consumers[original.outputs[name]] += graph.consumers.pop(value, [])
                value.redirect_to(original.outputs[name])
            return True
    return False


@match_ops(RELU_GRADIENT)
def mask_before_unpooling(graph: Graph, node: Node, _: Target) -> bool:
    """Only a window's maximum gets a gradient, so ReLU's mask can be computed from the pooled values."""
    unpool = graph.get_exclusive_producer(node.inputs["upstream"])
    if unpool is None or unpool.op not in (MAX_POOL_GRADIENT, MAX_GRADIENT):
        return False
    pool = unpool.inputs["argmax"].get_producer(MAX_POOL, MAX)
    if pool is None or pool.inputs["x"].root is not node.inputs["output"].root:
        return False
    upstream = unpool.inputs["upstream"]
    masked = RELU_GRADIENT.apply(upstream.shape, {"upstream": upstream, "output": pool.outputs["y"]})
    unpool.inputs = {**unpool.inputs, "upstream": masked}
    graph.replace_value(node.outputs["y"], unpool.outputs["y"])
    return True


def get_operand_orders(node: Node) -> list[tuple[Value, Value]]:
    """Return the operands of a commutative op in both orders, or nothing if it reads one through a view."""
    left, right = node.inputs["left"], node.inputs["right"]
    return [] if node.fused.input_views else [(left, right), (right, left)]


def can_add_operand(host: Node, value: Value) -> bool:
    """Return whether `host` can read `value` without creating a cycle."""
    return host not in find_reachable_nodes([value])


def _find_epilogue_host(graph: Graph, value: Value, stage: str) -> Node | None:
    """Return the producer of `value`, if `stage` of its epilogue and all later stages are unused."""
    host = graph.get_exclusive_producer(value)
    if host is None or not host.op.has_epilogue:
        return None
    stages = host.fused.epilogue[host.fused.epilogue._fields.index(stage) :]
    return host if all(item is None or item is False for item in stages) else None


@match_ops(ADD)
def fuse_addition(graph: Graph, node: Node, _: Target) -> bool:
    candidates = [
        (host, addend)
        for value, addend in get_operand_orders(node)
        if (host := _find_epilogue_host(graph, value, "addend"))
    ]
    if not candidates:
        return False
    host, addend = max(candidates, key=lambda candidate: candidate[0].serial)
    host.fused = host.fused._replace(epilogue=host.fused.epilogue._replace(addend=addend))
    graph.replace_value(node.outputs["y"], host.outputs["y"])
    return True


@match_ops(ADD)
def fuse_curvature_addition(graph: Graph, node: Node, _: Target) -> bool:
    """Accumulate the terms that higher-order gradients give to the operand of a unary function."""
    for value, addend in get_operand_orders(node)[::-1]:
        host = graph.get_exclusive_producer(value)
        if host is not None and host.op is TRIPLE_PRODUCT and "addend" not in host.inputs:
            host.inputs = {**host.inputs, "addend": addend}
            graph.replace_value(node.outputs["y"], host.outputs["y"])
            return True
    return False


@match_ops(RELU)
def fuse_relu(graph: Graph, node: Node, _: Target) -> bool:
    if host := _find_epilogue_host(graph, node.inputs["x"], "has_relu"):
        host.fused = host.fused._replace(epilogue=host.fused.epilogue._replace(has_relu=True))
        graph.replace_value(node.outputs["y"], host.outputs["y"])
    return host is not None


@match_ops(RELU_GRADIENT)
def fuse_relu_gradient(graph: Graph, node: Node, _: Target) -> bool:
    if host := _find_epilogue_host(graph, node.inputs["upstream"], "mask"):
        host.fused = host.fused._replace(epilogue=host.fused.epilogue._replace(mask=node.inputs["output"]))
        graph.replace_value(node.outputs["y"], host.outputs["y"])
    return host is not None


def _convert_to_input_view(producer: Node) -> BroadcastInput | SlicedInput | None:
    """Describe a broadcast, or a contiguous slice of constant size, as a view of its operand."""
    shape, attributes = producer.outputs["y"].shape, producer.attributes
    if producer.op is REPEAT:
        return None if has_ragged_rows(shape) else BroadcastInput(shape[1], shape[2], attributes["mean"])
    if attributes["step"] != 1 or attributes["transposed"]:
        return None
    match attributes["start"], shape[1], shape[2], producer.inputs["x"].shape[1]:
        case int(start), int(length), int(inner), int(source_length) if 0 <= start <= source_length - length:
            return SlicedInput(length * inner, source_length * inner, start * inner)
    return None


@match_ops(OpKind.ELEMENTWISE)
def fuse_input_views(_graph: Graph, node: Node, _: Target) -> bool:
    """Read a broadcast operand, or a slice such as a concatenation's gradient, without materializing it."""
    views = {}
    for name, value in node.inputs.items():
        producer = value.get_producer(REPEAT, SLICE_PAD)
        if producer is not None and (view := _convert_to_input_view(producer)) is not None:
            node.inputs, views[name] = {**node.inputs, name: producer.inputs["x"]}, view
    if views:
        node.fused = node.fused._replace(input_views=views)
    return bool(views)


def _can_apply_update(graph: Graph, host: Node, update: Node) -> bool:
    """Return whether the kernel of `host`, which computes the gradient, can also perform `update`."""
    consumers = [consumer for output in host.outputs.values() for consumer in graph.consumers[output]]
    # The host must run after the parameter's other readers, so none of them may depend on the host.
    if any(consumer is None or consumer.op is not UPDATE for consumer in consumers):
        return False
    if any(value.root in graph.buffers for value in host.inputs.values()):
        return False
    # A computed operand could depend on the result of another update that the same host performs.
    if all(value.root.node is None for name, value in update.inputs.items() if name != "gradient"):
        return True
    siblings = [node for node in (host, *consumers) if node and node is not update]
    return not any(graph.consumers[write.new] for node in siblings for write in node.writes)


@match_ops(UPDATE)
def fuse_optimizer_update(graph: Graph, node: Node, _: Target) -> bool:
    """Apply a gradient that only the optimizer consumes while it is in cache, and never store it."""
    gradient = node.inputs["gradient"].root
    host = graph.get_exclusive_producer(gradient)
    if host is None or not host.op.has_sinks or not _can_apply_update(graph, host, node):
        return False
    gradient_name = next(name for name, value in host.outputs.items() if value is gradient)
    host.outputs = {name: value for name, value in host.outputs.items() if name != gradient_name}
    updates = {**host.fused.updates, gradient_name: convert_to_fused_update(node)}
    host.fused = host.fused._replace(updates=updates)
    host.writes += node.writes
    for write in node.writes:
        write.new.node = host
    del graph.effects[node]
    graph.effects[host] = None
    return True
