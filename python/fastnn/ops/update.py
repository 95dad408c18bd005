"""The ops that update a parameter in place. `Trace.update` defines how they are ordered."""

import math
from collections.abc import Callable, Mapping, Sequence

from numpy.typing import ArrayLike

from ..graph.fused import FusedUpdate, GradientAdjustments
from ..graph.nodes import InternalOp, Node, Op, Operand, Value, current_owners
from ..graph.op import OpKind
from ..graph.parameter import Parameter
from ..graph.sizes import count_elements
from ..graph.target import Target
from ..graph.trace import get_active_trace, require_trace
from .calling import Tensor, convert_to_value


def convert_to_fused_update(node: Node) -> FusedUpdate[Value]:
    """Return the work of an `UPDATE` node in the form that a kernel's gradient sink takes."""
    inputs, attributes = node.inputs, node.attributes
    adjustments = GradientAdjustments(
        attributes.get("limit", math.inf), attributes.get("decay", 0.0), attributes.get("shrinkage", 0.0)
    )
    slots = tuple(value for name, value in inputs.items() if name.isdigit())
    return FusedUpdate(
        attributes["algorithm"],
        inputs["parameter"],
        slots,
        inputs["coefficients"],
        inputs.get("scale"),
        adjustments,
    )


def _lower_update(node: Node, _target: Target, _is_constant: Callable[[Value], bool]) -> None:
    node.fused = node.fused._replace(updates={"gradient": convert_to_fused_update(node)})
    node.replace_op(APPLY_GRADIENT, {"gradient": node.inputs["gradient"]})


ASSIGN = Op("assign", OpKind.UPDATE, "parameter x", "", is_exportable=False)
# The numbered inputs are the optimizer's slots.
UPDATE = Op(
    "update",
    OpKind.UPDATE,
    "gradient coefficients scale? parameter *",
    "",
    "algorithm limit? decay? shrinkage?",
    kernel=None,
    lower=_lower_update,
    is_exportable=False,
)
# Only passes its input to a fused update.
APPLY_GRADIENT = InternalOp("apply_gradient", OpKind.UPDATE, "gradient", "", kernel="update")


def assign(parameter: Tensor, values: Tensor) -> Value:
    """Overwrite `parameter` with `values` at each step, and return the updated parameter."""
    target, source = convert_to_value(parameter, "parameter"), convert_to_value(values, "values")
    if count_elements(source.shape) != count_elements(target.shape):
        raise ValueError(f"values must have the parameter's shape {target.shape}, got {source.shape}")
    return require_trace().update(ASSIGN({"parameter": target, "x": source}, {}), ["parameter"])["parameter"]


def _trace_assignment(parameter: Parameter, values: Operand | ArrayLike, name: str) -> bool:
    trace = require_trace()
    if not trace.options.is_step:
        return False
    if not isinstance(values, Operand):
        values = parameter.validate_values(values, name)
    if (source := convert_to_value(values, name)).shape != parameter.shape:
        raise ValueError(f"{name} must have the shape {parameter.shape}, got {source.shape}")
    if trace.options.applies_updates:
        assign(parameter, source)
        trace.expose_updates([parameter])
    return True


def _reject_augmented_assignment(parameter: Parameter) -> None:
    """Raise unless a layer or a differentiated function is running, where `+=` may rebind a local name."""
    trace = get_active_trace()
    if trace is None or (
        trace.options.is_step and not trace.is_differentiating and current_owners.get()[-1] is None
    ):
        raise TypeError(
            f"an augmented assignment such as -= only rebinds its variable, and would not update "
            f"{parameter!r}: use parameter.assign(parameter - change)"
        )


Parameter._trace_assignment = staticmethod(_trace_assignment)
Parameter._reject_augmented_assignment = staticmethod(_reject_augmented_assignment)


def apply_update(
    algorithm: str,
    parameter: Value,
    gradient: Value,
    slots: Sequence[Value],
    coefficients: Value,
    scale: Value | None = None,
    **adjustments: float,
) -> Value:
    """Apply the optimizer `algorithm` at each step, and return the updated `parameter`.

    The gradient is first multiplied by `scale` and clipped to the adjustment `limit`. It then gains
    `decay * parameter + shrinkage * sign(parameter)`.
    """
    state, attributes = create_update_operands(algorithm, parameter, slots, adjustments)
    inputs = {"gradient": gradient, "coefficients": coefficients, "scale": scale, **state}
    return require_trace().update(UPDATE(inputs, {}, **attributes), state)["parameter"]


def create_update_operands(
    algorithm: str, parameter: Value, slots: Sequence[Value], adjustments: Mapping[str, float]
) -> tuple[dict[str, Value], dict[str, str | float]]:
    """Return the inputs that an update writes, and its attributes."""
    state = {"parameter": parameter, **{str(index): slot for index, slot in enumerate(slots)}}
    return state, {"algorithm": algorithm, **{name: float(amount) for name, amount in adjustments.items()}}
