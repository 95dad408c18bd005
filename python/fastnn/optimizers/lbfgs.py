"""L-BFGS as an optimizer, for `fit` and for custom loops."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array, convert_to_numeric
from ..base.trees import flatten_tree, format_path
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.trace import get_active_trace
from .base import Coefficient, Optimizer
from .quasi_newton import (
    LossFunction,
    StoppingCriteria,
    concatenate_arrays,
    create_pair,
    minimize_loss,
    scatter_values,
)
from .state import OptimizerState
from .update_rules import MOMENTUM_RULE, GradientAdjustment, UpdateRule, trace_update

_MAX_HISTORY_SIZE = 1000


class LBFGS(Optimizer):
    """Limited-memory BFGS with a strong Wolfe line search, for smooth losses on a fixed set of rows.

    A step takes up to `max_iterations` iterations, each of which evaluates the loss at least once. It ends
    earlier if no gradient's magnitude exceeds `tolerance`, or if the loss stops falling. The last
    `history_size` iterations, also of earlier steps, estimate the curvature. In `fit`, an epoch is one step
    on all rows, whatever `batch_size` is.

    >>> import fastnn as nn
    >>> weight = nn.Parameter((2,))
    >>> compute_gradient = nn.value_and_grad(lambda w: nn.ops.sum((w - [1.0, 3.0]) ** 2))
    >>> nn.LBFGS().step(weight, compute_gradient) < 1e-10, weight.numpy().round(3)
    (True, array([1., 3.], dtype=float32))
    """

    _flags: ClassVar = ("max_iterations", "history_size", "tolerance")

    def __init__(self, *, max_iterations: int = 20, history_size: int = 10, tolerance: float = 1e-7) -> None:
        super().__init__(1.0, 0.0, None, None, 0.0)
        self.max_iterations = max_iterations
        self.history_size = history_size
        self.tolerance = tolerance

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_iterations":
            value = validate_integer(name, value)
        elif name == "history_size":
            value = validate_integer(name, value, 1, _MAX_HISTORY_SIZE + 1)
        elif name == "tolerance":
            value = validate_float(name, value, 0)
        elif not name.startswith("_") and "_as_constructed" in vars(self):
            raise AttributeError(
                f"cannot set {name}={value!r}: LBFGS has only the settings {list(self._flags)}"
            )
        super().__setattr__(name, value)

    def step(  # type: ignore[override]
        self, parameters: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> float:
        """Minimize a loss over `parameters`, and return its final value.

        `function(parameters, *args, **kwargs)` returns the loss and its gradients, as a result of
        `value_and_grad` does. A parameter whose gradient is None stays unchanged.
        """
        if get_active_trace() is not None:
            raise RuntimeError(
                "LBFGS.step was called in traced code, but its line search branches on the loss: compile "
                "only its function, as in step(parameters, jit(value_and_grad(compute_loss)))"
            )
        leaves = flatten_tree(parameters)
        if (
            not callable(function)
            or not leaves
            or not all(isinstance(leaf, Parameter) for leaf in leaves.values())
        ):
            raise TypeError(
                "LBFGS.step takes parameters, such as model.trainable_parameters(), and a function such as "
                f"value_and_grad(compute_loss), got parameters={parameters!r:.80} and {function!r:.80}"
            )

        def evaluate_function() -> tuple[float, dict[Parameter, Array]]:
            return _read_result(leaves, function(parameters, *args, **kwargs))

        pending = [evaluate_function()]  # which shows the parameters that have a gradient
        trained = list(pending[0][1])

        def compute_loss() -> tuple[float, list[Array]]:
            loss, gradients = pending.pop() if pending else evaluate_function()
            return loss, [gradients[parameter] for parameter in trained]

        if self._copies:
            self._adopt_copies(trained, self._copies)
        loss = self._minimize_loss(self._state, trained, compute_loss)
        self._state.count_updates(trained, 1)
        return loss

    def _minimize_loss(
        self, state: OptimizerState, parameters: Sequence[Parameter], compute_loss: LossFunction
    ) -> float:
        """Take one step. Between steps the history is stored in the slots of `state`, which files save."""
        rule = self._get_rule()
        _, *slots = zip(*(state.get_slots(parameter, rule).values() for parameter in parameters), strict=True)
        vectors = [concatenate_arrays(slot.memory for slot in group) for group in slots]
        pairs = map(create_pair, vectors[-2::-2], vectors[::-2], strict=True)
        history = deque((pair for pair in pairs if pair.curvature > 0), self.history_size)
        criteria = StoppingCriteria(self.max_iterations, self.tolerance)
        loss = minimize_loss(parameters, compute_loss, history, criteria).loss
        zeros = np.zeros_like(vectors[0])
        vectors = [vector for pair in reversed(history) for vector in (pair.step, pair.gradient_change)]
        for group, vector in zip(slots, vectors + [zeros] * (len(slots) - len(vectors)), strict=True):
            scatter_values(vector, group)
        return loss

    def _get_rule(self) -> UpdateRule:
        return _create_rule(self.history_size)

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        return [0.0, 0.0]

    def _trace_update(
        self,
        parameter: Value,
        gradient: Value,
        slots: Mapping[str, Value],
        coefficients: Value,
        adjustment: GradientAdjustment,
    ) -> None:
        """At a rate and a momentum of zero, this stores the gradient in the first slot, and nothing else."""
        trace_update(MOMENTUM_RULE, parameter, gradient, slots, coefficients, adjustment)


@functools.cache
def _create_rule(history_size: int) -> UpdateRule:
    """Return a rule that also has the slots of the history, from the latest iteration backwards."""
    names = [f"{name}_{index}" for index in range(history_size) for name in ("step", "gradient_change")]
    return replace(MOMENTUM_RULE, slot_names=(*MOMENTUM_RULE.slot_names, *names))


def _read_result(parameters: Mapping[Any, Parameter], result: Any) -> tuple[float, dict[Parameter, Array]]:
    """Return the loss, and the gradient of each trainable one of `parameters`, which are keyed by path."""
    value, tree = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    loss: Any = value[0] if isinstance(value, tuple) else value
    gradients = flatten_tree(tree)
    if np.size(loss) != 1 or not gradients or not parameters.keys() >= gradients.keys():
        raise TypeError(
            "the function of LBFGS.step must return a scalar loss and a gradient for each parameter, as "
            f"value_and_grad(compute_loss) does, got {result!r:.80}"
        )
    arrays = {}
    for path, gradient in gradients.items():
        name, parameter = format_path("gradients", path), parameters[path]
        if (array := convert_to_numeric(name, gradient)).shape != parameter.shape:
            raise ValueError(f"{name} must have the shape {parameter.shape}, got {array.shape}")
        if parameter.trainable:
            arrays[parameter] = array
    if not arrays:
        raise ValueError(f"there is nothing to train: none of the {len(parameters)} parameters is trainable")
    return float(np.ravel(loss)[0]), arrays
