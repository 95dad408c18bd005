"""The line search of Moré and Thuente (1994), with the constants that L-BFGS-B uses."""

import math
from collections.abc import Callable
from typing import NamedTuple

# The strong Wolfe conditions: the loss falls by this fraction of its linear prediction, and the magnitude of
# the slope falls to this fraction of its initial value.
_SUFFICIENT_DECREASE, _CURVATURE_RATIO = 1e-3, 0.9
_MIN_RELATIVE_WIDTH = 0.1  # of the interval that brackets a minimum
_SHRINK_FACTOR = 0.66  # unless two trials shrink that interval by this factor, it is bisected
_MIN_EXTRAPOLATION, _MAX_EXTRAPOLATION = 1.1, 4.0
_MAX_STEP_LENGTH = 1e10
_MAX_TRIAL_COUNT = 20


class Trial(NamedTuple):
    """The loss and its directional derivative at a step `length` along the search direction."""

    length: float
    loss: float
    slope: float

    def subtract_line(self, slope: float) -> Trial:
        return Trial(self.length, self.loss - self.length * slope, self.slope - slope)


def search_line(evaluate: Callable[[float], Trial], origin: Trial, length: float) -> bool:
    """Call `evaluate` on step lengths, first on `length`, and return whether the last one is acceptable.

    It is if it satisfies the strong Wolfe conditions, or if rounding prevents a better one.
    """
    required_slope = _SUFFICIENT_DECREASE * origin.slope
    best = other = origin  # the ends of the interval
    low, high = 0.0, length + _MAX_EXTRAPOLATION * length
    widths = (2 * _MAX_STEP_LENGTH, _MAX_STEP_LENGTH)
    is_bracketed = is_stalled = has_passed_minimum = False
    for _ in range(_MAX_TRIAL_COUNT):
        trial = evaluate(length)
        has_decreased = trial.loss <= origin.loss + length * required_slope
        is_flat = abs(trial.slope) <= -_CURVATURE_RATIO * origin.slope
        if is_stalled or (has_decreased and (is_flat or length == _MAX_STEP_LENGTH)):
            return True
        has_passed_minimum |= has_decreased and trial.slope >= 0
        # Until then, the search minimizes the loss's excess over the sufficient decrease.
        tilt = 0.0 if has_passed_minimum or has_decreased or trial.loss > best.loss else required_slope
        tilted_best, tilted_other, tilted = (item.subtract_line(tilt) for item in (best, other, trial))
        length = _choose_length(tilted_best, tilted_other, tilted, None if is_bracketed else (low, high))
        if tilted.loss > tilted_best.loss:
            other, is_bracketed = trial, True
        elif tilted.slope * tilted_best.slope < 0:
            best, other, is_bracketed = trial, best, True
        else:
            best = trial
        if is_bracketed:
            low, high = sorted((best.length, other.length))
            if high - low >= _SHRINK_FACTOR * widths[0]:
                length = (low + high) / 2
            widths = (widths[1], high - low)
            is_stalled = not low < length < high or high - low <= _MIN_RELATIVE_WIDTH * high
        else:
            distance = length - best.length
            low, high = length + _MIN_EXTRAPOLATION * distance, length + _MAX_EXTRAPOLATION * distance
        length = best.length if is_stalled else min(length, _MAX_STEP_LENGTH)
    return False


def _interpolate_cubic(start: Trial, end: Trial) -> float:
    """Return the local minimizer of the cubic through two trials, or NaN if it has none."""
    span = end.length - start.length
    theta = 3 * (start.loss - end.loss) / span + start.slope + end.slope
    if not (discriminant := theta * theta - start.slope * end.slope) > 0:
        return math.nan
    gamma = math.copysign(math.sqrt(discriminant), span)
    divisor = 2 * gamma - start.slope + end.slope
    return start.length + span * (gamma - start.slope + theta) / divisor if divisor else math.nan


def _choose_length(best: Trial, other: Trial, trial: Trial, limits: tuple[float, float] | None) -> float:
    """Return the next step length. `limits` bound an extrapolation, and are None inside a bracket."""
    span = trial.length - best.length
    if trial.loss > best.loss:
        quadratic = best.length + span * best.slope / ((best.loss - trial.loss) / span + best.slope) / 2
        cubic = _interpolate_cubic(best, trial)
        return cubic if abs(cubic - best.length) < abs(quadratic - best.length) else (cubic + quadratic) / 2
    has_sign_change = trial.slope * best.slope < 0
    if not has_sign_change and abs(trial.slope) >= abs(best.slope):
        return _interpolate_cubic(trial, other) if limits is None else limits[1]
    cubic = _interpolate_cubic(trial, best)
    secant = trial.length - span * trial.slope / (trial.slope - best.slope)
    if not has_sign_change and not (cubic - trial.length) * span > 0:  # the cubic falls without bound
        cubic = math.copysign(math.inf, span)
    nearer, farther = sorted((secant, cubic), key=lambda length: abs(length - trial.length))
    if has_sign_change:
        return farther
    if limits is not None:
        return min(max(farther, limits[0]), limits[1])
    bound = trial.length + _SHRINK_FACTOR * (other.length - trial.length)
    return min(bound, nearer) if span > 0 else max(bound, nearer)
