"""Lets fastnn's own Python code, such as an MPI collective, modify a value in place."""

from collections.abc import Callable

from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.trace import require_trace

type InPlace = Callable[[memoryview], None]


class _LatestExchange:
    """The result of the trace's latest exchange."""

    value: Value | None = None


def _differentiate_exchange(node: Node, upstream: Values) -> Values:
    adjoint = node.attributes.get("adjoint")
    return (
        {} if adjoint is None else {"x": apply_in_place(upstream["y"], adjoint, node.attributes["function"])}
    )


EXCHANGE = Op(
    "exchange",
    OpKind.CALLBACK,
    "x after?",
    attributes="function",
    annotations="adjoint?",
    ordering_inputs=("after",),
    gradient=_differentiate_exchange,
    overwrites={"y": ("x",)},
    is_exportable=False,
)


def apply_in_place(x: Value, function: InPlace, adjoint: InPlace | None = None) -> Value:
    """Return `x` as `function` modifies it, in the memory of `x` if nothing else reads that.

    `adjoint` modifies the gradient likewise. Each exchange of a trace depends on the previous one, so that
    ranks with different kernels keep the same order.
    """
    latest = require_trace().get_context(_LatestExchange)
    attributes = {"function": function} | ({"adjoint": adjoint} if adjoint else {})
    latest.value = EXCHANGE.apply(x.shape, {"x": x, "after": latest.value}, **attributes)
    return latest.value
