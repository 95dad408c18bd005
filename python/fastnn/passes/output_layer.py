"""Rewrites for the vocabulary-sized output layer of a language model."""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.dtypes import DType
from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, OwnerScope, Value, Values, find_reachable_nodes
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import Size, count_elements, get_shape_key
from ..graph.target import Target
from ..ops.casts import cast_to_float32
from ..ops.dense import DENSE, DENSE_WEIGHT_GRADIENT
from ..ops.elementwise import ADD, MULTIPLY
from ..ops.embedding import EMBEDDING_GRADIENT
from ..ops.losses import ACCURACY, BINARY_ACCURACY, CROSS_ENTROPY, WEIGHTED_MEAN
from ..ops.reduction import REPEAT, SUM

# With fewer classes, the logits are about as large as a hidden layer's activations.
_MIN_CLASS_COUNT = 4096
# The rows of one chunk in the kernel. A batch that fits keeps the optimizer update that is fused into Dense.
_MAX_UNFUSED_ROW_COUNT = 256

DENSE_CROSS_ENTROPY = InternalOp(
    "dense_cross_entropy",
    OpKind.LOSS,
    "x weight bias? labels factors?",
    "losses? uniform_losses? ranks? x_gradient? weight_gradient? bias_gradient?",
    "transposed smoothing",
    dtypes={"labels": DType.INT32},
)


class _BackwardPass(NamedTuple):
    """The nodes that backpropagate one loss through the output layer."""

    loss: Node
    scale: Value | None  # the upstream gradient of the loss, unless it is 1
    gradients: Values  # by the output of `DENSE_CROSS_ENTROPY` that replaces each


@match_ops(DENSE)
def fuse_cross_entropy(graph: Graph, node: Node, _: Target) -> bool:
    """Compute large logits in chunks, if only cross-entropy and accuracy on the same labels consume them.

    The fused kernel returns a score for each row. Weights and means are left to the usual loss kernels.
    """
    class_count = node.outputs["y"].shape[-1]
    if not isinstance(class_count, int) or class_count < _MIN_CLASS_COUNT:
        return False
    logits, bias = _match_bias(graph, node)
    scorers = _find_scorers(graph, logits)
    losses = [
        loss for loss in scorers if loss.op is CROSS_ENTROPY and graph.consumers[loss.outputs["gradient"]]
    ]
    backward = _match_backward_pass(graph, node, losses[0]) if len(losses) == 1 else None
    if not scorers or (losses and backward is None):
        return False
    if count_elements(node.outputs["y"].shape[:-1]) <= _MAX_UNFUSED_ROW_COUNT:
        return False
    _replace_output_layer(graph, node, bias, scorers, backward)
    graph.refresh_nodes()
    return True


def _match_bias(graph: Graph, dense: Node) -> tuple[Value, Value | None]:
    """Return the logits and the bias, which a separate node adds in `x @ weight + bias`."""
    product = dense.outputs["y"]
    match graph.consumers[product]:
        case [Node() as addition] if addition.op is ADD and "bias" not in dense.inputs:
            for operand in addition.inputs.values():
                bias = _find_repeated_row(operand, product.shape[-1])
                if bias is not None:
                    return addition.outputs["y"].view(product.shape), bias
    return product, dense.inputs.get("bias")


def _find_repeated_row(value: Value, size: Size) -> Value | None:
    """Return the vector of `size` elements of which `value` is a sequence of copies, if there is one."""
    repeat = value.get_producer(REPEAT)
    if repeat is None or repeat.attributes["mean"]:
        return None
    outer_size, _, inner_size = get_shape_key(repeat.outputs["y"].shape)
    return repeat.inputs["x"].view((size,)) if (outer_size, inner_size) == (1, size) else None


def _find_scorers(graph: Graph, logits: Value) -> list[Node]:
    """Return the consumers of `logits` if the fused kernel can serve all of them, and otherwise none."""
    scorers: list[Node] = []
    for node in graph.consumers[logits.root]:
        if node is None or node.op not in (CROSS_ENTROPY, ACCURACY) or "labels" not in node.inputs:
            return []
        scorers.append(node)
        if not _is_row_view(node.inputs["x"], logits):
            return []
    return scorers if len({node.inputs["labels"].root for node in scorers}) == 1 else []


def _is_row_view(value: Value, rows: Value) -> bool:
    """Return whether `value` is a view of `rows` with the same last axis."""
    return value.root is rows.root and get_shape_key(value.shape[-1:]) == get_shape_key(rows.shape[-1:])


def _match_backward_pass(graph: Graph, dense: Node, loss: Node) -> _BackwardPass | None:
    upstream, scale = loss.outputs["gradient"], None
    product = graph.consumers[upstream][0]
    if product is not None and product.op is MULTIPLY and len(graph.consumers[upstream]) == 1:
        upstream, scale = product.outputs["y"], _find_repeated_row(product.inputs["right"], 1)
        if scale is None:
            return None
    gradients: list[tuple[str, Value]] = []
    for consumer in graph.consumers[upstream]:
        outputs = {} if consumer is None else _match_gradients(dense, upstream, consumer)
        if not outputs:
            return None
        gradients += [(name, value) for name, value in outputs.items() if graph.consumers[value]]
    if len(dict(gradients)) < len(gradients) or _depends_on(loss.inputs.get("weights"), dense):
        return None
    return _BackwardPass(loss, scale, dict(gradients))


def _match_gradients(dense: Node, upstream: Value, node: Node) -> Values:
    """Return the gradients of the inputs of `dense` that `node`, a consumer of `upstream`, computes."""
    x, is_transposed = dense.inputs["x"], dense.attributes["transposed"]
    if node.op is DENSE and node.attributes["transposed"] != is_transposed:
        is_match = _is_row_view(node.inputs["weight"], dense.inputs["weight"]) and "bias" not in node.inputs
        return (
            {"x_gradient": node.outputs["y"]} if is_match and _is_row_view(node.inputs["x"], upstream) else {}
        )
    if node.op is DENSE_WEIGHT_GRADIENT:
        left, right = (upstream, x) if is_transposed else (x, upstream)
        if not (_is_row_view(node.inputs["x"], left) and _is_row_view(node.inputs["upstream"], right)):
            return {}
        # The "bias" of a transposed layer's node sums x, and differentiation never uses it.
        names = ["weight"] if is_transposed else ["weight", "bias"]
        return {f"{name}_gradient": node.outputs[name] for name in names}
    if node.op is SUM and not node.attributes["mean"] and _is_row_view(node.inputs["x"], upstream):
        return {"bias_gradient": node.outputs["y"]} if get_shape_key(node.inputs["x"].shape)[0] == 1 else {}
    return {}


def _apply_weighted_mean(loss: Node, scores: Value) -> Values:
    """Return the outputs of a node that averages `scores`, one for each row, as `loss` does."""
    column = scores.view((*loss.inputs["x"].shape[:-1], 1))
    weights = {name: loss.inputs.get(name) for name in ("weights", "inverse_mean_weight")}
    shapes = {"mean": (), "total": (), "gradient": column.shape}
    return WEIGHTED_MEAN({"x": column, "targets": column, **weights}, shapes).outputs


def _depends_on(value: Value | None, node: Node) -> bool:
    return value is not None and node in find_reachable_nodes([value])


def _compute_row_factors(graph: Graph, dense: Node, backward: _BackwardPass) -> tuple[Value, Value | None]:
    """Return the derivative with respect to each row's loss, and the scale that it does not include."""
    loss, scale = backward.loss, backward.scale
    # The gradient and total weight of a mean do not depend on its scores, so the labels stand in for them.
    statistics = _apply_weighted_mean(loss, cast_to_float32(loss.inputs["labels"]))
    # MPI and sample weights derive the scale from the total weight, which must then precede the logits.
    graph.replace_value(loss.outputs["total"], statistics["total"])
    if scale is None or _depends_on(scale, dense):
        return statistics["gradient"], scale
    return statistics["gradient"] * scale, None


def _replace_output_layer(
    graph: Graph, dense: Node, bias: Value | None, scorers: Sequence[Node], backward: _BackwardPass | None
) -> None:
    factors, remaining_scale = _compute_row_factors(graph, dense, backward) if backward else (None, None)
    gradients, logits_shape = backward.gradients if backward else {}, dense.outputs["y"].shape
    shapes = dict.fromkeys(("losses", "uniform_losses", "ranks"), logits_shape[:-1])
    fused = DENSE_CROSS_ENTROPY(
        {**dense.inputs, "bias": bias, "labels": scorers[0].inputs["labels"], "factors": factors},
        shapes | {name: value.shape for name, value in gradients.items()},
        transposed=dense.attributes["transposed"],
        smoothing=backward.loss.attributes["smoothing"] if backward else 0.0,
    )
    fused.fused = fused.fused._replace(precision=dense.fused.precision)
    for name, value in gradients.items():
        gradient = fused.outputs[name]
        value.redirect_to(gradient if remaining_scale is None else gradient * remaining_scale)
    for scorer in scorers:
        with OwnerScope(scorer.owner):
            replacements = _reduce_row_scores(scorer, fused.outputs)
        for name, value in scorer.outputs.items():
            if name != "gradient" and value.node is scorer:
                value.redirect_to(replacements[name])


def _reduce_row_scores(scorer: Node, scores: Values) -> Values:
    """Return the outputs of the loss or metric `scorer`, computed from the fused kernel's `scores`."""
    if scorer.op is ACCURACY:
        ranks = scores["ranks"].view((*scorer.inputs["x"].shape[:-1], 1))
        # Every target is the negative class, so a row is correct if its rank is below the threshold.
        inputs = {"x": ranks, "targets": -ranks, "weights": scorer.inputs.get("weights")}
        return BINARY_ACCURACY(inputs, {"sums": (2, 2)}, threshold=scorer.attributes["top"] - 0.5).outputs
    losses = scores["losses"]
    if smoothing := scorer.attributes["smoothing"]:
        losses = losses * (1 - smoothing) + scores["uniform_losses"] * smoothing
    return _apply_weighted_mean(scorer, losses)


@match_ops(ADD)
def fuse_tied_gradient(graph: Graph, node: Node, _: Target) -> bool:
    """Add the other gradient of an embedding table in the kernel that computes the lookup's gradient."""
    left, right = node.inputs["left"], node.inputs["right"]
    for value, addend in ((right, left), (left, right)):
        host = graph.get_exclusive_producer(value)
        if host is not None and host.op is EMBEDDING_GRADIENT and "addend" not in host.inputs:
            host.inputs = {**host.inputs, "addend": addend}
            graph.consumers[addend.root] = [
                host if item is node else item for item in graph.consumers[addend.root]
            ]
            graph.replace_value(node.outputs["y"], host.outputs["weight"])
            return True
    return False
