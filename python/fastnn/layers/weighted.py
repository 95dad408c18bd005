"""Weight penalties, and the base class of layers with an initializer and a penalty."""

from collections.abc import Sequence
from typing import SupportsIndex

from ..base.arguments import validate_float
from ..base.config import Configured
from ..graph.parameter import Parameter
from .base import Layer
from .initializers import InitializerSpec, resolve_initializer
from .trace_context import get_trace_context


class Penalty(Configured):
    """Adds `l1 * sum(abs(weight)) + l2 * sum(weight ** 2)` to the loss. Biases are not penalized."""

    def __init__(self, *, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1 = validate_float("l1", l1, 0)
        self.l2 = validate_float("l2", l2, 0)


class L1(Penalty):
    """Adds `strength * sum(abs(weight))` to the loss, which drives weights to zero."""

    def __init__(self, strength: float) -> None:
        super().__init__(l1=strength)


class L2(Penalty):
    """Adds `strength * sum(weight ** 2)` to the loss."""

    def __init__(self, strength: float) -> None:
        super().__init__(l2=strength)


class _WeightedLayer(Layer):
    _initializer_arguments = ("initializer", "hidden_initializer")
    penalty: Penalty | None = None

    def __init__(self, initializer: InitializerSpec, penalty: Penalty | None) -> None:
        resolve_initializer(initializer)
        self.initializer = initializer
        self.penalty = penalty

    def __setattr__(self, name: str, value: object) -> None:
        if name == "penalty" and not isinstance(value, Penalty | None):
            raise TypeError(f"penalty must be a Penalty such as fastnn.L2(1e-4), or None, got {value!r}")
        super().__setattr__(name, value)

    def _create_weight(self, shape: Sequence[SupportsIndex]) -> Parameter:
        return Parameter(shape, resolve_initializer(self.initializer))

    def _register_penalty(self, weight: Parameter) -> Parameter:
        """Register `penalty` for `weight` in the current trace, and return `weight`."""
        if self.penalty is not None:
            if weight.is_sparse:
                raise ValueError(
                    f"penalty={self.penalty!r} changes every row of a table at each step, but its "
                    "Embedding has sparse=True: use weight_decay, an ActivityPenalty, or sparse=False"
                )
            get_trace_context().penalties[weight] = (float(self.penalty.l1), float(self.penalty.l2))
        return weight
