"""The solvers of the MLP estimators, with scikit-learn's stopping criteria."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from ..base.arrays import Array
from ..graph.program import DivergenceError
from ..model import Model
from ..optimizers.algorithms import SGD
from ..optimizers.base import Optimizer
from ..optimizers.quasi_newton import StoppingCriteria, minimize_loss
from ..training.callbacks import Callback
from .inputs import Features
from .network import _Adam, _Gradient, _Network

# Converts the logs of a step or an epoch to the loss that scikit-learn reports.
type LossGetter = Callable[[dict[str, float]], float]

# SciPy's defaults, which scikit-learn uses.
_LBFGS_HISTORY_SIZE, _LBFGS_LOSS_TOLERANCE = 10, 1e7 * 2.0**-52


def create_stochastic_optimizer(mlp: BaseEstimator) -> Optimizer:
    if mlp.solver == "adam":
        return _Adam(mlp.learning_rate_init, beta1=mlp.beta_1, beta2=mlp.beta_2, epsilon=mlp.epsilon)
    momentum = min(mlp.momentum, 1 - 1e-9)
    return SGD(mlp.learning_rate_init, momentum=momentum, nesterov=bool(mlp.nesterovs_momentum and momentum))


def is_stochastic_optimizer(optimizer: Optimizer | None) -> bool:
    """Return False before the first step, and after L-BFGS, whose optimizer only computes gradients."""
    return type(optimizer) in (_Adam, SGD)


class EpochMonitor(Callback):
    """Updates the estimator's training attributes and learning rate, and applies its stopping criteria.

    `compute_score` returns the validation score. It is None without early stopping.
    """

    best_weights: list[Array] | None = None

    def __init__(
        self,
        mlp: BaseEstimator,
        row_count: int,
        get_loss: LossGetter,
        compute_score: Callable[[], float] | None,
    ) -> None:
        self._mlp = mlp
        self._row_count = row_count
        self._get_loss = get_loss
        self._compute_score = compute_score
        self.has_stopped = False
        if compute_score is not None:  # a warm start's initial weights are the best ones of the previous fit
            self._store_best_weights()

    def on_epoch_end(self, model: Model, epoch: int, logs: dict[str, float]) -> bool:
        mlp = self._mlp
        self._record_loss(self._get_loss(logs))
        mlp._no_improvement_count = 0 if self._update_best() else mlp._no_improvement_count + 1
        schedule = mlp.learning_rate if isinstance(mlp._optimizer, SGD) else "constant"
        learning_rate = mlp._optimizer.learning_rate
        if schedule == "invscaling":
            _set_learning_rate(model, mlp.learning_rate_init / (mlp.t_ + 1) ** mlp.power_t)
        if mlp._no_improvement_count <= mlp.n_iter_no_change:
            return False
        self.has_stopped = schedule != "adaptive" or learning_rate <= 1e-6
        if not self.has_stopped:
            _set_learning_rate(model, learning_rate / 5)
            mlp._no_improvement_count = 0
        action = "stopping" if self.has_stopped else f"the learning rate is now {learning_rate / 5:g}"
        self._log_message(
            f"No improvement above tol={mlp.tol:g} in more than {mlp.n_iter_no_change} epochs: {action}"
        )
        return self.has_stopped

    def record_divergence(self) -> None:
        """Record the epoch that diverged, with NaN as its loss and validation score, and warn."""
        mlp = self._mlp
        self._record_loss(np.nan)
        mlp.validation_scores_.append(np.nan)
        warnings.warn(
            f"{mlp.solver} diverged in iteration {mlp.n_iter_}, and early_stopping restored the best "
            f"weights: scale the data, or lower learning_rate_init={mlp.learning_rate_init:g}",
            ConvergenceWarning,
            stacklevel=2,
        )

    def _record_loss(self, loss: float) -> None:
        mlp = self._mlp
        mlp.n_iter_ += 1
        mlp.t_ += self._row_count
        mlp.loss_ = loss
        mlp.loss_curve_.append(loss)
        self._log_message(f"Iteration {mlp.n_iter_}, loss = {loss:.8f}")

    def _store_best_weights(self) -> None:
        self.best_weights = [parameter.memory.copy() for parameter in self._mlp._network.weights]

    def _update_best(self) -> bool:
        """Update the best loss or validation score, and return whether it improved by at least `tol`."""
        mlp = self._mlp
        if self._compute_score is None:
            previous_best, mlp.best_loss_ = mlp.best_loss_, min(mlp.best_loss_, mlp.loss_)
            return bool(mlp.loss_ <= previous_best - mlp.tol)
        previous_best, score = mlp.best_validation_score_, self._compute_score()
        mlp.validation_scores_.append(score)
        self._log_message(f"Validation score: {score:f}")
        if score > previous_best:
            mlp.best_validation_score_ = score
            self._store_best_weights()
        return bool(score >= previous_best + mlp.tol)

    def _log_message(self, message: str) -> None:
        if self._mlp.verbose:
            print(message)


def _set_learning_rate(model: Model, learning_rate: float) -> None:
    """Also rescale the momentum buffers: scikit-learn's velocity includes the earlier learning rates."""
    assert model.optimizer is not None
    for moments in model._training.optimizer_state.slots.values():
        for moment in moments:
            moment.memory[...] *= model.optimizer.learning_rate / learning_rate
    model.optimizer.learning_rate = learning_rate


@contextmanager
def center_features(X: Features, network: _Network, *, is_new: bool) -> Iterator[Features]:
    """Yield `X` with offset columns (such as years) centered, then fold the shift into the first bias.

    The loss function is unchanged, but without centering float32 is too imprecise for the line search.
    """
    means = X.mean(axis=0, dtype=np.float64) if isinstance(X, np.ndarray) else np.zeros(1)
    shift = means * (np.abs(means) > 10 * X.std(axis=0)) if means.any() else means
    if not shift.any():
        yield X
        return
    weight, bias = network.weights[:: len(network.weights) // 2]
    if not is_new:
        bias.assign(bias.memory + shift @ weight.memory)
    yield X - shift
    bias.assign(bias.memory - shift @ weight.memory)


def minimize_lbfgs(
    mlp: BaseEstimator, network: _Network, train_step: Callable[..., dict[str, float]], get_loss: LossGetter
) -> None:
    """Run L-BFGS on the loss and gradient that `train_step` computes over all rows."""
    optimizer = _Gradient(0.0)
    reported_losses: dict[float, float] = {}

    def compute_loss() -> tuple[float, list[Array]]:
        try:
            logs = train_step(optimizer=optimizer)
        except DivergenceError:
            if not reported_losses:
                raise
            return np.inf, []
        reported_losses[logs["loss"]] = get_loss(logs)
        slots = network._training.optimizer_state.slots
        return logs["loss"], [slots[parameter][0].memory for parameter in network.weights]

    criteria = StoppingCriteria(mlp.max_iter, mlp.tol, _LBFGS_LOSS_TOLERANCE, mlp.max_fun)
    solution = minimize_loss(network.weights, compute_loss, deque(maxlen=_LBFGS_HISTORY_SIZE), criteria)
    mlp.n_iter_, mlp.loss_ = solution.iteration_count, reported_losses[solution.loss]
    if not solution.has_converged:
        warn_unconverged(mlp)


def warn_unconverged(mlp: BaseEstimator) -> None:
    message = (
        f"solver={mlp.solver!r} has not converged after {mlp.n_iter_} iterations: increase "
        f"max_iter={mlp.max_iter}, or scale the data"
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=2)
