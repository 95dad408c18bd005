"""The built-in optimizers, as PyTorch defines them."""

import math
from collections.abc import Hashable, Sequence
from typing import ClassVar

import numpy as np

from .. import ops
from ..base.arrays import Array
from ..graph.nodes import Value
from .base import Coefficient, Optimizer
from .groups import ParameterGroup
from .schedules import Schedule
from .update_rules import (
    ADAGRAD_RULE,
    ADAM_RULE,
    ADAMW_RULE,
    MOMENTUM_RULE,
    NESTEROV_RULE,
    RMSPROP_MOMENTUM_RULE,
    RMSPROP_RULE,
    SGD_RULE,
    UpdateRule,
)


class SGD(Optimizer):
    """`velocity = momentum * velocity + gradient; weight -= learning_rate * velocity`.

    With `nesterov`, the update is `momentum * velocity + gradient` instead.
    """

    _ranges: ClassVar = {**Optimizer._ranges, "momentum": (0, 1)}
    _flags = ("nesterov",)

    def __init__(
        self,
        learning_rate: float | Schedule,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_noise: float = 0.0,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(learning_rate, weight_decay, clip_norm, clip_value, gradient_noise, groups)
        self.momentum = momentum
        self.nesterov = bool(nesterov)
        if nesterov and not momentum:
            raise ValueError(f"nesterov=True needs a positive momentum, such as 0.9, got momentum={momentum}")

    def _get_rule(self) -> UpdateRule:
        if not self.momentum:
            return SGD_RULE
        return NESTEROV_RULE if self.nesterov else MOMENTUM_RULE

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        return [learning_rate, self.momentum] if self.momentum else [learning_rate]


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015): the update is the gradient's running mean divided by its running RMS."""

    _ranges: ClassVar = {**Optimizer._ranges, "beta1": (0, 1), "beta2": (0, 1), "epsilon": (1e-30, math.inf)}

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_noise: float = 0.0,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(learning_rate, weight_decay, clip_norm, clip_value, gradient_noise, groups)
        self.beta1 = beta1
        self.beta2 = beta2
        self.epsilon = epsilon

    def _get_rule(self) -> UpdateRule:
        return ADAM_RULE

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        correction = np.sqrt(1 - self.beta2**update_counts)
        return [
            learning_rate * correction / (1 - self.beta1**update_counts),
            self.epsilon * correction,
            1 - self.beta1,
            1 - self.beta2,
        ]

    def _trace_sparse_coefficients(self, coefficients: Value) -> Value:
        """PyTorch's SparseAdam adds `epsilon` to the RMS before its bias correction, and not after."""
        epsilon = coefficients[:, 1:2] * 0.0 + self.epsilon
        return ops.concatenate([coefficients[:, :1], epsilon, coefficients[:, 2:]], axis=1)

    def _get_key(self) -> Hashable:
        return super()._get_key(), self.epsilon


class AdamW(Adam):
    """`Adam` with decoupled weight decay: each step scales weights by `1 - learning_rate * weight_decay`."""

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_noise: float = 0.0,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon, groups=groups)
        self.weight_decay, self.clip_norm, self.clip_value = weight_decay, clip_norm, clip_value
        self.gradient_noise = gradient_noise

    def _get_rule(self) -> UpdateRule:
        return ADAMW_RULE

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        return [
            *super()._compute_coefficients(learning_rate, update_counts),
            1 - learning_rate * self.weight_decay,
        ]

    def _get_coupled_decay(self) -> float:
        return 0.0


class RMSprop(Optimizer):
    """The update is the gradient divided by its running RMS, whose square decays by `beta` at each step."""

    _ranges: ClassVar = {
        **Optimizer._ranges,
        "beta": (0, 1),
        "momentum": (0, 1),
        "epsilon": (1e-30, math.inf),
    }

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        beta: float = 0.99,
        momentum: float = 0.0,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_noise: float = 0.0,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(learning_rate, weight_decay, clip_norm, clip_value, gradient_noise, groups)
        self.beta = beta
        self.momentum = momentum
        self.epsilon = epsilon

    def _get_rule(self) -> UpdateRule:
        return RMSPROP_MOMENTUM_RULE if self.momentum else RMSPROP_RULE

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        return [
            self.epsilon,
            self.beta,
            1 - self.beta,
            learning_rate,
            *([self.momentum] if self.momentum else []),
        ]


class Adagrad(Optimizer):
    """The update is the gradient divided by the square root of the sum of all its squares so far."""

    _ranges: ClassVar = {**Optimizer._ranges, "epsilon": (1e-30, math.inf)}

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-2,
        *,
        epsilon: float = 1e-10,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_noise: float = 0.0,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(learning_rate, weight_decay, clip_norm, clip_value, gradient_noise, groups)
        self.epsilon = epsilon

    def _get_rule(self) -> UpdateRule:
        return ADAGRAD_RULE

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        return [self.epsilon, 1.0, 1.0, learning_rate]
