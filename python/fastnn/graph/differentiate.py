"""Reverse-mode automatic differentiation: extends a graph with the nodes that compute its gradients.

Those nodes can be differentiated again. A backward op has a `gradient` rule, or `decompose` restates it in
ops that have one. An op with neither raises an error, so a derivative is never silently zero.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from .nodes import Node, OwnerScope, Value, Values, allocate_serial, current_operation, find_reachable_nodes
from .trace import require_trace

_GRADIENT_PREFIX = "the gradient of "


class _DifferentiationState:
    """The state of automatic differentiation in one trace."""

    unit: Value | None = None  # the latest gradient of a scalar with respect to itself
    first_serial = 0  # of the nodes of the innermost function that is being traced for differentiation


def is_unit(value: Value) -> bool:
    """Return whether `value` is the constant 1 with which the backward pass starts."""
    return value.root is require_trace().get_context(_DifferentiationState).unit


@contextmanager
def open_differentiation_scope() -> Iterator[int]:
    """Enclose the call of a function to differentiate, and yield the `first_serial` of its nodes."""
    state = require_trace().get_context(_DifferentiationState)
    outer_serial, state.first_serial = state.first_serial, allocate_serial()
    try:
        yield state.first_serial
    finally:
        state.first_serial = outer_serial


def is_captured(node: Node) -> bool:
    """Return whether `node` precedes the function that is being differentiated, to which it is a constant.

    An op must not bypass such a node and read its operands, since they would then receive a gradient.
    """
    return node.serial < require_trace().get_context(_DifferentiationState).first_serial


def reject_second_derivative(operation: str) -> NoReturn:
    raise ValueError(
        f"{_GRADIENT_PREFIX}{operation.removeprefix(_GRADIENT_PREFIX)} cannot be differentiated again: "
        "pass it through ops.stop_gradient"
    )


def compute_gradients(scalar: Value, leaves: Sequence[Value], first_serial: int = 0) -> list[Value | None]:
    """Return the gradient of `scalar` with respect to each of `leaves`, or None if it is independent.

    The results of the nodes before `first_serial` are constants.
    """
    trace = require_trace()
    unit = trace.get_context(_DifferentiationState).unit = trace.convert_to_value(1.0)
    backward = _BackwardPass(leaves)
    backward.add_outputs([(scalar, unit)], first_serial)
    backward.propagate_gradients()
    gradients = backward.gradients
    return [gradients[leaf.root].view(leaf.shape) if leaf.root in gradients else None for leaf in leaves]


def _describe_operation(node: Node) -> str:
    """Return the name of the function that the user called, or else of the layer that created `node`."""
    if node.operation is not None:
        return node.operation
    owner = node.owner
    return "a built-in layer or metric" if isinstance(owner, str | None) else type(owner).__name__


class _BackwardPass:
    """Visits each node after all its consumers, and accumulates the gradients of its inputs."""

    def __init__(self, leaves: Sequence[Value]) -> None:
        self.gradients: dict[Value, Value] = {}  # by root value
        self._dependents = {leaf.root for leaf in leaves}
        self._pending: list[Node] = []  # a stack

    def add_outputs(self, outputs: Sequence[tuple[Value, Value]], first_serial: int) -> None:
        """Add pairs of a value and its gradient. Their nodes from `first_serial` on are visited next."""
        for node in find_reachable_nodes([value for value, _ in outputs], first_serial=first_serial):
            if any(value.root in self._dependents for value in node.inputs.values()):
                self._dependents.update(node.outputs.values())
                self._pending.append(node)
        for value, gradient in outputs:
            self._accumulate_gradient(value, gradient)

    def propagate_gradients(self) -> None:
        gradients = self.gradients
        while self._pending:
            node = self._pending.pop()
            upstream = {name: gradients[value] for name, value in node.outputs.items() if value in gradients}
            if not upstream:
                continue
            operation = _describe_operation(node)
            token = current_operation.set(_GRADIENT_PREFIX + operation.removeprefix(_GRADIENT_PREFIX))
            try:
                with OwnerScope(node.owner):
                    self._differentiate_node(node, upstream, operation)
            finally:
                current_operation.reset(token)

    def _differentiate_node(self, node: Node, upstream: Values, operation: str) -> None:
        if node.op.gradient is not None:
            for name, gradient in node.op.gradient(node, upstream).items():
                if gradient is not None and name in node.inputs:
                    self._accumulate_gradient(node.inputs[name], gradient)
        elif node.op.decompose is not None:
            first_serial = allocate_serial()
            outputs = node.op.decompose(node)
            self.add_outputs([(outputs[name], gradient) for name, gradient in upstream.items()], first_serial)
        elif operation.startswith(_GRADIENT_PREFIX):
            reject_second_derivative(operation)
        else:
            raise ValueError(f"{operation} has no gradient: pass its result through ops.stop_gradient")

    def _accumulate_gradient(self, value: Value, gradient: Value) -> None:
        if (root := value.root) in self._dependents:
            term = gradient.view(root.shape)
            self.gradients[root] = self.gradients[root] + term if root in self.gradients else term
