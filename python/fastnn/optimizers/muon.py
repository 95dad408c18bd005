"""Muon (Jordan and others 2024): momentum that is orthogonalized by Newton-Schulz iterations."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, Self

from .. import ops
from ..base.arguments import validate_bool, validate_choice, validate_integer
from ..base.arrays import Array
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import count_elements
from ..layers.base import Layer
from ..ops.dense import compute_weight_gradients
from ..ops.norms import compute_global_norm
from ..ops.update import apply_update, assign
from .algorithms import AdamW
from .base import Coefficient
from .groups import DEFAULT_ROLE, ParameterGroup, ParameterRole, get_named_parameters
from .schedules import Schedule
from .update_rules import MOMENTUM_RULE, GradientAdjustment, UpdateRule, adjust_gradient

# Each iteration maps a singular value s to a * s + b * s**3 + c * s**5.
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_MIN_NORM = 1e-7
_SCALINGS = ("original", "match_rms_adamw", "spectral_unclamped")


class Muon(AdamW):
    """Updates hidden weight matrices by their orthogonalized momentum, and other parameters by `AdamW`.

    A weight is a matrix with its last axis as the outputs, so a convolution has a column for each filter.
    Biases, normalization weights, embedding tables and the model's last matrix, its output layer, take
    AdamW at `adamw_scale` times the rate. A group's `orthogonalize` overrides that choice.

    `scaling` is `adjust_lr_fn` of `torch.optim.Muon`. It multiplies the rate of a matrix by
    `sqrt(max(1, outputs / inputs))` if "original", by `0.2 * sqrt(max(inputs, outputs))` if
    "match_rms_adamw", which suits AdamW's rates, and by `sqrt(outputs / inputs)` if "spectral_unclamped".
    """

    _ranges: ClassVar = {**AdamW._ranges, "momentum": (0, 1), "adamw_scale": (0, math.inf)}
    _flags = ("nesterov", "scaling", "iteration_count")
    _can_orthogonalize = True
    _is_orthogonalized = False  # true in the variants for matrices

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        scaling: str = "original",
        iteration_count: int = 5,
        adamw_scale: float = 1.0,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_noise: float = 0.0,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(
            learning_rate,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
            clip_value=clip_value,
            gradient_noise=gradient_noise,
            groups=groups,
        )
        self.momentum = momentum
        self.nesterov = nesterov
        self.scaling = scaling
        self.iteration_count = iteration_count
        self.adamw_scale = adamw_scale

    def __setattr__(self, name: str, value: object) -> None:
        if name == "nesterov":
            value = validate_bool(name, value)
        elif name == "scaling":
            value = validate_choice(name, value, _SCALINGS)
        elif name == "iteration_count":
            value = validate_integer(name, value, 1, 100)
        super().__setattr__(name, value)

    def _assign_roles(self, owner: object) -> dict[Parameter, ParameterRole]:
        roles = super()._assign_roles(owner)
        matrices = [item for item in get_named_parameters(owner).values() if len(item.shape) >= 2]
        # A tree of parameters has no layers, and so neither tables nor an output layer.
        excluded = {*_find_tables(owner), *matrices[-1:]} if isinstance(owner, Layer) else set()
        for parameter in matrices:
            group_indices = roles.get(parameter, DEFAULT_ROLE).group_indices
            roles[parameter] = ParameterRole(
                group_indices, True, not (parameter in excluded or parameter.is_sparse)
            )
        return roles

    def _create_variant(self, role: ParameterRole) -> Self:
        choice = self._find_group_setting(role, "orthogonalize")
        is_orthogonalized = role.is_matrix and (role.is_hidden_matrix if choice is None else choice)
        variant = self._copy_for_groups(role)
        variant._is_orthogonalized = is_orthogonalized
        variant._learning_rate_scale *= 1.0 if is_orthogonalized else self.adamw_scale
        return variant

    def _get_rule(self) -> UpdateRule:
        """Of the rule for matrices, only the slot is used."""
        return MOMENTUM_RULE if self._is_orthogonalized else super()._get_rule()

    def _get_key(self) -> Hashable:
        return super()._get_key(), self.nesterov, self.scaling, self.iteration_count, self.weight_decay

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        if self._is_orthogonalized:
            return [learning_rate, 1 - self.momentum]
        return super()._compute_coefficients(learning_rate, update_counts)

    def _trace_sparse_coefficients(self, coefficients: Value) -> Value:
        if self._is_orthogonalized:
            raise ValueError(
                "Muon cannot orthogonalize the table of an Embedding with sparse=True, since that changes "
                "every row: put the table in a ParameterGroup with orthogonalize=False"
            )
        return super()._trace_sparse_coefficients(coefficients)

    def _trace_update(
        self,
        parameter: Value,
        gradient: Value,
        slots: Mapping[str, Value],
        coefficients: Value,
        adjustment: GradientAdjustment,
    ) -> None:
        if not self._is_orthogonalized:
            super()._trace_update(parameter, gradient, slots, coefficients, adjustment)
            return
        gradient = adjust_gradient(gradient, parameter, adjustment)
        difference = gradient - slots["velocity"]
        velocity = assign(slots["velocity"], slots["velocity"] + coefficients[0, 1] * difference)
        direction = velocity + coefficients[0, 1] * (gradient - velocity) if self.nesterov else velocity
        input_count, output_count = int(count_elements(parameter.shape[:-1])), int(parameter.shape[-1])
        update = _orthogonalize_matrix(direction.view((input_count, output_count)), self.iteration_count)
        # SGD's kernel detects divergence. Its decay is multiplied by the scaled rate, which the decoupled
        # decay is not.
        scale = self._compute_shape_scale(input_count, output_count)
        rate, decay = coefficients[:, :1] * scale, self.weight_decay / scale
        apply_update("sgd", parameter, update.view(parameter.shape), [], rate, decay=decay)

    def _compute_shape_scale(self, input_count: int, output_count: int) -> float:
        if self.scaling == "match_rms_adamw":
            return 0.2 * math.sqrt(max(input_count, output_count))
        ratio = output_count / input_count
        return math.sqrt(max(ratio, 1) if self.scaling == "original" else ratio)


def _orthogonalize_matrix(matrix: Value, iteration_count: int) -> Value:
    """Return `matrix` with its singular values near 1. The Gram matrix is that of its shorter axis."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    is_wide = matrix.shape[0] < matrix.shape[1]
    x = (ops.transpose(matrix) if is_wide else matrix) / ops.maximum(compute_global_norm([matrix]), _MIN_NORM)
    for _ in range(iteration_count):
        gram = compute_weight_gradients(x, x)["weight"]
        x = ops.dense(x, ops.dense(gram, quintic * gram) + cubic * gram) + linear * x
    return ops.transpose(x) if is_wide else x


def _find_tables(model: Layer) -> list[Layer | Parameter]:
    layers = (layer for _, layer in model._iter_layers() if layer._has_table_parameters)
    return [member for layer in layers for _, member in layer._iter_members()]
