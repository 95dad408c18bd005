"""The L-BFGS algorithm (Liu and Nocedal 1989), which `LBFGS` and the scikit-learn estimators share.

It works on the concatenated parameters in float64. Without bounds, SciPy's L-BFGS-B takes the same steps.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..base.arrays import Array
from ..graph.parameter import Parameter
from .line_search import Trial, search_line

# Returns the loss at the parameters' current values, and the gradient of each.
type LossFunction = Callable[[], tuple[float, Iterable[ArrayLike]]]

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class CurvaturePair(NamedTuple):
    """The change of the parameters and that of the gradient in one iteration, and their dot product."""

    step: Array
    gradient_change: Array
    curvature: float


class StoppingCriteria(NamedTuple):
    max_iterations: int
    gradient_tolerance: float  # for the largest magnitude in the gradient
    loss_tolerance: float = 0.0  # for the decrease in one iteration, relative to a loss of at least 1
    max_evaluations: float = math.inf


class Point(NamedTuple):
    values: Array
    loss: float
    gradient: Array


class Solution(NamedTuple):
    loss: float
    iteration_count: int
    has_converged: bool  # to a tolerance, or as far as float32 allows


def concatenate_arrays(arrays: Iterable[ArrayLike]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


def scatter_values(values: Array, parameters: Iterable[Parameter]) -> None:
    """Assign consecutive parts of the finite `values` to `parameters`."""
    offset = 0
    for parameter in parameters:
        memory = parameter.memory
        memory[...] = values[offset : offset + memory.size].reshape(memory.shape)
        parameter.mark_modified()
        offset += memory.size


def _compute_dot_product(left: Array, right: Array) -> float:
    """BLAS would make the result depend on its thread count."""
    return float(np.einsum("i,i", left, right))


def create_pair(step: Array, gradient_change: Array) -> CurvaturePair:
    return CurvaturePair(step, gradient_change, _compute_dot_product(step, gradient_change))


def _compute_direction(gradient: Array, history: Sequence[CurvaturePair]) -> Array:
    """Multiply `-gradient` by the estimate of the inverse Hessian, with the two-loop recursion."""
    direction, coefficients = -gradient, []
    for step, change, curvature in reversed(history):
        coefficients.append(_compute_dot_product(step, direction) / curvature)
        direction -= coefficients[-1] * change
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / _compute_dot_product(change, change)
    for step, change, curvature in history:
        direction += (coefficients.pop() - _compute_dot_product(change, direction) / curvature) * step
    return direction


class _Problem:
    """Evaluates a loss at values of its parameters."""

    def __init__(self, parameters: Sequence[Parameter], compute_loss: LossFunction) -> None:
        self._parameters, self._compute_loss = parameters, compute_loss
        self.evaluation_count = 0
        self._max_loss = 0.0  # in magnitude

    def evaluate_point(self, values: Array) -> Point | None:
        """Return None if a parameter, the loss or a gradient is not finite in float32."""
        if not np.abs(values).max() <= _MAX_FLOAT32:
            return None
        scatter_values(values, self._parameters)
        loss, gradients = self._compute_loss()
        self.evaluation_count += 1
        if not math.isfinite(loss) or not np.isfinite(gradient := concatenate_arrays(gradients)).all():
            return None
        self._max_loss = max(self._max_loss, abs(loss))
        return Point(values, loss, gradient)

    def search_direction(self, start: Point, direction: Array, length: float) -> Point | None:
        """Return a point along `direction` whose loss is no higher, or None if the line search fails."""
        latest: Point | None = None

        def evaluate_trial(length: float) -> Trial:
            nonlocal latest
            latest = self.evaluate_point(start.values + length * direction)
            if latest is None:  # a finite, higher loss makes the search backtrack
                return Trial(length, 2 * self._max_loss + 1, 0.0)
            return Trial(length, latest.loss, _compute_dot_product(latest.gradient, direction))

        origin = Trial(0.0, start.loss, _compute_dot_product(start.gradient, direction))
        return latest if origin.slope < 0 and search_line(evaluate_trial, origin, length) else None


def minimize_loss(
    parameters: Sequence[Parameter],
    compute_loss: LossFunction,
    history: deque[CurvaturePair],
    criteria: StoppingCriteria,
) -> Solution:
    """Move `parameters` towards a minimum, and add each iteration to `history`, which has a `maxlen`.

    If `compute_loss` raises, the parameters keep the values of the last completed iteration.
    """
    problem = _Problem(parameters, compute_loss)
    point = problem.evaluate_point(concatenate_arrays(parameter.memory for parameter in parameters))
    if point is None:
        raise FloatingPointError(
            "L-BFGS needs a finite loss and finite gradients at the initial parameters, got NaN or infinity"
        )
    iteration_count = 0
    try:
        while np.abs(point.gradient).max() > criteria.gradient_tolerance:
            direction = _compute_direction(point.gradient, history)
            is_scaled = history or iteration_count
            length = 1.0 if is_scaled else 1 / math.sqrt(_compute_dot_product(direction, direction))
            if (new_point := problem.search_direction(point, direction, length)) is None:
                if not history:
                    break
                history.clear()  # try again along the gradient
                continue
            previous, point, iteration_count = point, new_point, iteration_count + 1
            pair = create_pair(point.values - previous.values, point.gradient - previous.gradient)
            if pair.curvature > -math.ulp(1.0) * _compute_dot_product(previous.gradient, pair.step):
                history.append(pair)
            if (
                iteration_count >= criteria.max_iterations
                or problem.evaluation_count > criteria.max_evaluations
            ):
                return Solution(point.loss, iteration_count, has_converged=False)
            scale = max(abs(previous.loss), abs(point.loss), 1)
            if previous.loss - point.loss <= criteria.loss_tolerance * scale:
                history.clear()  # a later call would otherwise repeat this search
                break
        return Solution(point.loss, iteration_count, has_converged=True)
    finally:
        scatter_values(point.values, parameters)
