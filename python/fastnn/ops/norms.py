"""L1 and L2 norms, for penalties, gradient clipping and embeddings of unit length."""

from collections.abc import Iterable

from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from . import reduction
from .comparison import maximum
from .elementwise import sqrt
from .layout import concatenate
from .maps import apply_elementwise, define_gradient_op

L1_L2_PENALTY_GRADIENT = define_gradient_op(
    "l1_l2_penalty_gradient", "input", lambda _, l1, l2: 2 * l2, "l1 l2"
)


def _differentiate_penalty(node: Node, upstream: Values) -> Values:
    return {
        "x": apply_elementwise(
            L1_L2_PENALTY_GRADIENT, {"upstream": upstream["y"], "input": node.inputs["x"]}, **node.attributes
        )
    }


L1_L2_PENALTY = Op(
    "l1_l2_penalty",
    OpKind.REDUCTION,
    "x",
    attributes="l1 l2",
    gradient=_differentiate_penalty,
    is_exportable=False,
)


def compute_l1_l2_penalty(x: Value, l1: float, l2: float) -> Value:
    """Return `l1 * sum(abs(x)) + l2 * sum(x ** 2)`, in one pass."""
    return L1_L2_PENALTY.apply((), {"x": x}, l1=float(l1), l2=float(l2))


L2_NORM = Op("l2_norm", OpKind.REDUCTION, "x", is_exportable=False)


def compute_global_norm(values: Iterable[Value]) -> Value:
    """Return the L2 norm of the concatenation of `values`. It has no gradient."""
    norms = [L2_NORM.apply((1,), {"x": value}) for value in values]
    return L2_NORM.apply((), {"x": concatenate(norms)})


def normalize_rows(x: Value) -> Value:
    """Divide `x` by its L2 norm along the last axis, or by 1e-12 if that is larger."""
    return x / sqrt(maximum(reduction.sum(x * x, axis=-1, keepdims=True), 1e-24))
