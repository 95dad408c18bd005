"""Learning rate schedules. An optimizer takes one instead of a number."""

import math
from typing import Any

import numpy as np

from ..base.arguments import validate_choice, validate_float, validate_integer
from ..base.arrays import Array
from ..base.config import Configured


class Schedule(Configured):
    """The learning rate of each step, counted from 0 when the schedule is first used.

    Subclasses write `__call__(self, step)`. If they set `counts_epochs`, it also gets `steps_per_epoch`.
    """

    counts_epochs = False

    def __call__(self, step: Any, steps_per_epoch: int | None = None) -> Any:
        """Return the learning rate at `step`, which is an integer or an array of integers."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(step)")

    def _evaluate_at(self, step: Array, steps_per_epoch: int | None) -> Any:
        return self(step, steps_per_epoch) if self.counts_epochs else self(step)

    def _find_plateau(self) -> ReduceOnPlateau | None:
        return None

    def _get_end_step(self, steps_per_epoch: int) -> float:
        """Return the step from which the rate stays near zero, or infinity."""
        return math.inf


class _FiniteSchedule(Schedule):
    """A schedule with a length, in steps or in epochs."""

    def __init__(self, steps: int | None, epochs: float | None) -> None:
        if (steps is None) == (epochs is None):
            raise TypeError(
                f"{type(self).__name__} needs its length: pass either steps or epochs, got steps={steps} and "
                f"epochs={epochs}"
            )
        self.steps = None if steps is None else validate_integer("steps", steps)
        self.epochs = None if epochs is None else validate_float("epochs", epochs, 1e-30)
        self.counts_epochs = epochs is not None

    def _get_length(self, steps_per_epoch: int | None) -> int:
        if self.steps is not None:
            return self.steps
        if steps_per_epoch is None or self.epochs is None:
            raise ValueError(
                f"{type(self).__name__} has its length in epochs={self.epochs}, but the number of steps in "
                "an epoch is not known here: give the length in steps"
            )
        return max(round(self.epochs * steps_per_epoch), 1)


def _interpolate_cosine(first: float, last: float, progress: Array) -> Any:
    return last + (first - last) * (1 + np.cos(np.pi * np.clip(progress, 0, 1))) / 2


class StepDecay(_FiniteSchedule):
    """Multiplies the learning rate by `factor` every `steps` steps or `epochs` epochs."""

    def __init__(
        self,
        learning_rate: float,
        *,
        steps: int | None = None,
        epochs: float | None = None,
        factor: float = 0.1,
    ) -> None:
        super().__init__(steps, epochs)
        self.learning_rate = validate_float("learning_rate", learning_rate, 0)
        self.factor = validate_float("factor", factor, 0, 1)

    def __call__(self, step: Any, steps_per_epoch: int | None = None) -> Any:
        return self.learning_rate * self.factor ** (np.asarray(step) // self._get_length(steps_per_epoch))


class CosineDecay(_FiniteSchedule):
    """Cosine annealing from `learning_rate` to `final`, which is then constant."""

    def __init__(
        self,
        learning_rate: float,
        *,
        steps: int | None = None,
        epochs: float | None = None,
        final: float = 0.0,
    ) -> None:
        super().__init__(steps, epochs)
        self.learning_rate = validate_float("learning_rate", learning_rate, 0)
        self.final = validate_float("final", final, 0)

    def __call__(self, step: Any, steps_per_epoch: int | None = None) -> Any:
        return _interpolate_cosine(
            self.learning_rate, self.final, np.asarray(step) / self._get_length(steps_per_epoch)
        )

    def _get_end_step(self, steps_per_epoch: int) -> float:
        return self._get_length(steps_per_epoch) if self.final < self.learning_rate / 100 else math.inf


class OneCycle(_FiniteSchedule):
    """The one-cycle policy, with cosine annealing and constant momentum.

    It rises from `learning_rate / 25` to `learning_rate` in the fraction `rising` of its length, and then
    falls to `learning_rate / 250_000`.
    """

    def __init__(
        self,
        learning_rate: float,
        *,
        steps: int | None = None,
        epochs: float | None = None,
        rising: float = 0.3,
    ) -> None:
        super().__init__(steps, epochs)
        self.learning_rate = validate_float("learning_rate", learning_rate, 0)
        self.rising = validate_float("rising", rising, 0, 1)

    def __call__(self, step: Any, steps_per_epoch: int | None = None) -> Any:
        step, length, peak = np.asarray(step), self._get_length(steps_per_epoch), self.learning_rate
        peak_step = max(self.rising * length - 1, 0)
        falling = _interpolate_cosine(
            peak, peak / 250_000, (step - peak_step) / max(length - 1 - peak_step, 1e-9)
        )
        return np.where(
            step < peak_step, _interpolate_cosine(peak / 25, peak, step / max(peak_step, 1e-9)), falling
        )[()]

    def _get_end_step(self, steps_per_epoch: int) -> float:
        return self._get_length(steps_per_epoch)


class WarmUp(_FiniteSchedule):
    """Linear warm-up to `learning_rate`. If that is a schedule, it starts when the warm-up ends."""

    def __init__(
        self, learning_rate: float | Schedule, *, steps: int | None = None, epochs: float | None = None
    ) -> None:
        super().__init__(steps, epochs)
        self.learning_rate = convert_to_learning_rate(learning_rate)
        self.counts_epochs |= getattr(learning_rate, "counts_epochs", False)

    def __call__(self, step: Any, steps_per_epoch: int | None = None) -> Any:
        step, length, inner = np.asarray(step), self._get_length(steps_per_epoch), self.learning_rate
        rate = (
            inner._evaluate_at(np.maximum(step - length, 0), steps_per_epoch)
            if isinstance(inner, Schedule)
            else inner
        )
        return rate * np.minimum((step + 1) / length, 1)

    def _find_plateau(self) -> ReduceOnPlateau | None:
        return self.learning_rate._find_plateau() if isinstance(self.learning_rate, Schedule) else None

    def _get_end_step(self, steps_per_epoch: int) -> float:
        inner = self.learning_rate
        remaining_steps = inner._get_end_step(steps_per_epoch) if isinstance(inner, Schedule) else math.inf
        return self._get_length(steps_per_epoch) + remaining_steps


class ReduceOnPlateau(Schedule):
    """Multiplies the rate by `factor`, down to `minimum`, after more than `patience` epochs in a row that do
    not improve `monitor` by more than `min_delta`. `mode` is as for `EarlyStopping`."""

    def __init__(
        self,
        learning_rate: float,
        *,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 2,
        min_delta: float = 0.0,
        minimum: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.learning_rate = validate_float("learning_rate", learning_rate, 1e-30)
        self.monitor = monitor
        self.factor = validate_float("factor", factor, 0, 1)
        self.patience = validate_integer("patience", patience, minimum=0)
        self.min_delta = validate_float("min_delta", min_delta, 0)
        self.minimum = validate_float("minimum", minimum, 0, self.learning_rate)
        self.mode = validate_mode(mode)

    def __call__(self, step: Any, steps_per_epoch: int | None = None) -> Any:
        return np.full(np.shape(step), self.learning_rate)[()]

    def _find_plateau(self) -> ReduceOnPlateau:
        return self


def validate_mode(mode: object) -> str | None:
    """Return the direction in which a monitored value improves, or None for that of its metric."""
    return None if mode is None else validate_choice("mode", mode, ("min", "max"))


def convert_to_learning_rate(value: object) -> float | Schedule:
    return value if isinstance(value, Schedule) else validate_float("learning_rate", value, 0)
