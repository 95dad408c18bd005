"""Update rules, written in ops. A rule that names a kernel is lowered to it, and fused into the gradient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import ops
from ..graph.nodes import Value
from ..ops.row_update import apply_row_update
from ..ops.update import apply_update, assign
from .row_selection import select_row_inputs

# From a parameter, its gradient, its slots and the step's coefficients, to the new parameter and new slots.
type UpdateFunction = Callable[[Value, Value, Sequence[Value], Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True, eq=False)
class UpdateRule:
    compute_update: UpdateFunction
    slot_names: tuple[str, ...] = ()
    kernel: str | None = None  # the equivalent rule in cpp/kernels/optimizer/
    ignores_zero_gradient: bool = False  # whether it then changes neither the parameter nor a slot


@dataclass(frozen=True, eq=False)
class GradientAdjustment:
    """Applied in this order: `clip(gradient * scale, limit) + decay * weight + shrinkage * sign(weight)`."""

    scale: Value | None = None
    limit: float | None = None
    decay: float = 0.0
    shrinkage: float = 0.0


def trace_update(
    rule: UpdateRule,
    parameter: Value,
    gradient: Value,
    slots: Mapping[str, Value],
    coefficients: Value,
    adjustment: GradientAdjustment,
) -> Value:
    """Update `parameter` and its `slots` in place, and return it. `coefficients` has the shape (1, count)."""
    ordered_slots = [slots[name] for name in rule.slot_names]
    is_exact = rule.ignores_zero_gradient and not (adjustment.decay or adjustment.shrinkage)
    row_inputs, journal = select_row_inputs(parameter, gradient, is_exact=is_exact)
    if rule.kernel is not None:
        options = {"limit": adjustment.limit, "decay": adjustment.decay, "shrinkage": adjustment.shrinkage}
        used_options = {name: value for name, value in options.items() if value}
        if row_inputs:
            return apply_row_update(
                rule.kernel,
                parameter,
                row_inputs,
                ordered_slots,
                coefficients,
                adjustment.scale,
                journal,
                **used_options,
            )
        return apply_update(
            rule.kernel, parameter, gradient, ordered_slots, coefficients, adjustment.scale, **used_options
        )
    if row_inputs:
        raise ValueError(
            f"this optimizer cannot update single rows of the table of shape {parameter.shape}, whose "
            "Embedding has sparse=True: use SGD, Adam, AdamW, RMSprop or Adagrad, or sparse=False"
        )
    scalars = [coefficients[0, index] for index in range(coefficients.shape[1])]
    gradient = adjust_gradient(gradient, parameter, adjustment)
    new_parameter, *new_slots = rule.compute_update(parameter, gradient, ordered_slots, scalars)
    for slot, new_slot in zip(ordered_slots, new_slots, strict=True):
        assign(slot, new_slot)
    return assign(parameter, new_parameter)


def adjust_gradient(gradient: Value, parameter: Value, adjustment: GradientAdjustment) -> Value:
    if adjustment.scale is not None:
        gradient = gradient * adjustment.scale
    if adjustment.limit is not None:
        gradient = ops.clip(gradient, -adjustment.limit, adjustment.limit)
    if adjustment.decay:
        gradient = gradient + adjustment.decay * parameter
    if adjustment.shrinkage:
        gradient = gradient + adjustment.shrinkage * ((parameter > 0) - (parameter < 0))
    return gradient


def _apply_sgd(
    parameter: Value, gradient: Value, _: Sequence[Value], coefficients: Sequence[Value]
) -> list[Value]:
    return [parameter - coefficients[0] * gradient]


def _apply_momentum(
    parameter: Value, gradient: Value, slots: Sequence[Value], coefficients: Sequence[Value]
) -> list[Value]:
    learning_rate, momentum = coefficients
    velocity = momentum * slots[0] + gradient
    return [parameter - learning_rate * velocity, velocity]


def _apply_nesterov(
    parameter: Value, gradient: Value, slots: Sequence[Value], coefficients: Sequence[Value]
) -> list[Value]:
    learning_rate, momentum = coefficients
    velocity = momentum * slots[0] + gradient
    return [parameter - learning_rate * (momentum * velocity + gradient), velocity]


def _apply_adam(
    parameter: Value, gradient: Value, slots: Sequence[Value], coefficients: Sequence[Value]
) -> list[Value]:
    """The bias corrections are folded into `learning_rate` and `epsilon`."""
    learning_rate, epsilon, mean_weight, square_weight = coefficients
    mean = slots[0] + mean_weight * (gradient - slots[0])
    square = slots[1] + square_weight * (gradient * gradient - slots[1])
    return [parameter - learning_rate * mean / (ops.sqrt(square) + epsilon), mean, square]


def _apply_adamw(
    parameter: Value, gradient: Value, slots: Sequence[Value], coefficients: Sequence[Value]
) -> list[Value]:
    return _apply_adam(parameter * coefficients[-1], gradient, slots, coefficients[:-1])


def _add_rms_scaling(rule: UpdateRule, kernel: str) -> UpdateRule:
    """Return a rule that applies `rule` to the gradient divided by its running root mean square."""

    def apply_scaled(
        parameter: Value, gradient: Value, slots: Sequence[Value], coefficients: Sequence[Value]
    ) -> list[Value]:
        epsilon, decay, weight, *other_coefficients = coefficients
        square = decay * slots[0] + weight * gradient * gradient
        scaled_gradient = gradient / (ops.sqrt(square) + epsilon)
        updated, *other_slots = rule.compute_update(parameter, scaled_gradient, slots[1:], other_coefficients)
        return [updated, square, *other_slots]

    return UpdateRule(apply_scaled, ("square", *rule.slot_names), kernel)


SGD_RULE = UpdateRule(_apply_sgd, (), "sgd", ignores_zero_gradient=True)
MOMENTUM_RULE = UpdateRule(_apply_momentum, ("velocity",), "momentum")
NESTEROV_RULE = UpdateRule(_apply_nesterov, ("velocity",), "nesterov")
ADAM_RULE = UpdateRule(_apply_adam, ("mean", "square"), "adam")
ADAMW_RULE = UpdateRule(_apply_adamw, ("mean", "square"), "adamw")
RMSPROP_RULE = _add_rms_scaling(SGD_RULE, "rmsprop")
ADAGRAD_RULE = replace(RMSPROP_RULE, ignores_zero_gradient=True)  # since its squares do not decay
RMSPROP_MOMENTUM_RULE = _add_rms_scaling(MOMENTUM_RULE, "rmsprop_momentum")
