"""The base class of the MLP estimators: their weights, training and forward pass."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ..base.arguments import validate_choice, validate_float
from ..base.arrays import Array, InvalidValueError
from ..execution.batching import MAX_CHUNK_VALUES
from ..graph.program import DivergenceError
from ..objectives.losses import Loss
from ..optimizers.base import Optimizer
from .inputs import (
    Features,
    ScoreMixin,
    check_float32_range,
    check_nonzero_weight,
    get_float_dtype,
    merge_duplicate_rows,
    validate_features,
    validate_sample_weight,
    validate_samples,
)
from .network import _Network, _Poisson, load_attribute
from .pickling import PickleMixin
from .solvers import (
    EpochMonitor,
    LossGetter,
    center_features,
    create_stochastic_optimizer,
    is_stochastic_optimizer,
    minimize_lbfgs,
    warn_unconverged,
)

_LOSSES: dict[str, str | Loss] = {
    "softmax": "cross_entropy",
    "logistic": "binary_cross_entropy",
    "identity": "mse",
    "exp": _Poisson(),
}

# Each change of the mean weight retraces the network, so `partial_fit` ignores smaller relative changes.
_MEAN_WEIGHT_TOLERANCE = 0.01

# scikit-learn's message, which programs match to detect divergence.
_NON_FINITE_MESSAGE = (
    "Solver produced non-finite parameter weights. The input data may contain large values and need to be "
    "preprocessed."
)


class BaseMLP(PickleMixin, ScoreMixin, BaseEstimator):  # type: ignore[misc]
    """`coefs_` and `intercepts_` are the master copy of the weights, so users may read and assign them."""

    out_activation_: str
    coefs_: list[Array]
    intercepts_: list[Array]
    loss_curve_: list[float]
    validation_scores_: list[float] | None
    best_validation_score_: float | None
    _no_improvement_count = 0
    # Totals over the calls of `partial_fit` since the last `fit`, for the running mean of the row weights.
    _weight_sum, _row_count, _mean_weight = 0.0, 0, 0.0

    def fit(self, X: object, y: object, sample_weight: object = None) -> Self:
        """Train until a stopping criterion is met, or for `max_iter` epochs."""
        self._weight_sum, self._row_count, self._mean_weight = 0.0, 0, 0.0
        return self._train(X, y, sample_weight, is_partial=False)

    def _train(
        self, X: object, y: object, sample_weight: object, *, is_partial: bool, classes: object = None
    ) -> Self:
        self._validate_params()
        if validate_float("dropout", self.dropout, 0, 1) and self.solver == "lbfgs":
            raise ValueError(
                f"dropout={self.dropout} requires solver='adam' or 'sgd', got solver={self.solver!r}"
            )
        if self.early_stopping and is_partial:
            raise ValueError("partial_fit does not support early_stopping=True: set early_stopping=False")
        is_first_fit = not hasattr(self, "coefs_") or not (self.warm_start or is_partial)
        X, y = validate_samples(self, X, y, reset=is_first_fit)
        if y.ndim == 2 and y.shape[1] == 1:
            y = np.asarray(column_or_1d(y, warn=True))
        sample_weight = validate_sample_weight(sample_weight, len(y))
        targets, output_count, out_activation = self._encode_targets(y, is_partial, classes)
        weights = self._apply_class_weight(targets, sample_weight)
        random_state = check_random_state(self.random_state)
        if is_first_fit:
            self._initialize_weights(X, output_count, random_state)
        self._initialize_attributes(out_activation, reset=is_first_fit)
        try:
            check_float32_range("X", X)
            check_float32_range("y", targets)
            if self.solver == "lbfgs":
                self._solve_lbfgs(X, targets, weights, is_first_fit)
            else:
                self._solve_stochastic(X, targets, weights, sample_weight, random_state, is_partial)
        except InvalidValueError as error:
            raise ValueError(f"{_NON_FINITE_MESSAGE} Cause: {error}") from None
        except DivergenceError as error:
            remedy = f" Otherwise, lower learning_rate_init={self.learning_rate_init:g}."
            context = f" With solver={self.solver!r}, max(abs(X)) is {abs(X).max():g}."
            raise ValueError(
                _NON_FINITE_MESSAGE + context + ("" if self.solver == "lbfgs" else remedy)
            ) from error
        self._store_weights()
        return self

    def _apply_class_weight(self, targets: Array, sample_weight: Array | None) -> Array | None:
        return sample_weight

    def _initialize_weights(
        self, X: Features, output_count: int, random_state: np.random.RandomState
    ) -> None:
        """Draw the weights as scikit-learn does, so that a `random_state` gives the same initial values."""
        hidden_sizes = list(np.atleast_1d(self.hidden_layer_sizes))
        if any(size <= 0 for size in hidden_sizes):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {[int(size) for size in hidden_sizes]}.")
        self.coefs_, self.intercepts_ = [], []
        for shape in pairwise([X.shape[1], *hidden_sizes, output_count]):
            bound = np.sqrt((2 if self.activation == "logistic" else 6) / sum(shape))
            self.coefs_.append(random_state.uniform(-bound, bound, shape).astype(get_float_dtype(X)))
            self.intercepts_.append(random_state.uniform(-bound, bound, shape[1]).astype(get_float_dtype(X)))
        self.__dict__.pop("_network", None)

    def _initialize_attributes(self, out_activation: str, *, reset: bool) -> None:
        """Set the attributes that training updates: all if `reset`, and otherwise the missing ones.

        Some are missing after users have assigned weights, or changed `solver` or `early_stopping`.
        """
        initial_values = {
            "out_activation_": out_activation,
            "n_iter_": 0,
            "t_": 0,
            "_no_improvement_count": 0,
        }
        if self.solver != "lbfgs":
            initial_values |= {
                "loss_curve_": [],
                "best_loss_": None if self.early_stopping else np.inf,
                "validation_scores_": [] if self.early_stopping else None,
                "best_validation_score_": -np.inf if self.early_stopping else None,
            }
        for name, value in initial_values.items():
            if reset or getattr(self, name, None) is None:
                setattr(self, name, value)
        validate_choice("out_activation_", self.out_activation_, _LOSSES)
        self.n_layers_, self.n_outputs_ = len(self.coefs_) + 1, self._load_weights().weights[-1].shape[0]

    def _prepare_objective(
        self, X: Features, y: Array, weights: Array | None, batch_size: int, weight_scale: float = 1.0
    ) -> tuple[dict[str, Any], LossGetter]:
        """Return the data and loss arguments of `Model.fit`, and a function from logs to the reported loss.

        The objective is `(sum(weights * losses) + alpha / 2 * sum(coefs ** 2)) / sum(weights)` on each batch,
        with the batch's expected sum of weights as the divisor, times `weight_scale`.
        """
        check_nonzero_weight(weights)
        if len(y) <= min(batch_size, 200) and not self.dropout:
            X, y, weights = merge_duplicate_rows(X, y, weights)
        mean_weight = 1.0 if weights is None else float(weights.mean())
        # Rounded, so that a difference in the last bits does not retrace the network.
        self._network.alpha = float(np.float32(self.alpha * weight_scale / mean_weight))
        self._network.dropout = self.dropout
        # scikit-learn's gradients are sums over the outputs, and of half the squared error.
        scale = {"softmax": 1, "identity": self.n_outputs_ / 2}.get(self.out_activation_, self.n_outputs_)
        reported_scale = (0.5 if self.out_activation_ == "identity" else scale) * weight_scale
        arguments = {
            "x": X,
            "y": y,
            "loss": _LOSSES[self.out_activation_],
            "loss_weights": scale * weight_scale,
            # With a mean of 1, the objective does not depend on the weights of the network's earlier batches.
            "sample_weight": None if weights is None else weights / mean_weight,
        }
        return arguments, lambda logs: float(logs["data_loss"] * reported_scale + logs.get("penalty", 0))

    def _solve_lbfgs(self, X: Features, y: Array, weights: Array | None, is_first_fit: bool) -> None:
        network = self._network
        arguments, get_loss = self._prepare_objective(X, y, weights, len(y))
        with center_features(arguments.pop("x"), network, is_new=is_first_fit) as centered_features:
            minimize_lbfgs(
                self, network, partial(network.train_on_batch, centered_features, **arguments), get_loss
            )

    def _solve_stochastic(
        self,
        X: Features,
        y: Array,
        weights: Array | None,
        sample_weight: Array | None,
        random_state: np.random.RandomState,
        is_partial: bool,
    ) -> None:
        """`weights` includes the class weights. Validation uses `sample_weight`, which does not."""
        network, compute_score = self._network, None
        if self.early_stopping:
            indices, compute_score = self._split_validation(X, y, sample_weight, random_state)
            X, y, weights = X[indices], y[indices], None if weights is None else weights[indices]
        weight_scale = self._update_mean_weight(weights, len(y)) if is_partial else 1.0
        if not weight_scale:
            return
        batch_size = 200 if self.batch_size == "auto" else self.batch_size
        arguments, get_loss = self._prepare_objective(X, y, weights, batch_size, weight_scale)
        if not is_partial or not is_stochastic_optimizer(self._optimizer):
            network.seed = int(random_state.randint(2**31 - 1))
            arguments["optimizer"] = create_stochastic_optimizer(self)
        self.n_iter_, monitor = 0, EpochMonitor(self, len(y), get_loss, compute_score)
        arguments |= {
            "epochs": 1 if is_partial else self.max_iter,
            "batch_size": batch_size,
            "shuffle": self.shuffle and len(y) > batch_size,
        }
        try:
            network.fit(callbacks=[monitor], verbose=False, **arguments)
            if not monitor.has_stopped and not is_partial:
                warn_unconverged(self)
        except KeyboardInterrupt:
            network._training.restart_epoch()
            warnings.warn("Training interrupted by user.", stacklevel=2)
        except DivergenceError:
            if not self.early_stopping:
                raise
            monitor.record_divergence()
        if monitor.best_weights:
            network.assign_weights(monitor.best_weights)

    def _update_mean_weight(self, weights: Array | None, row_count: int) -> float:
        """Add a `partial_fit` call's weights to the running mean, and return their mean relative to it.

        If each call were divided by its own mean, the weight of a single row would cancel out.
        """
        weight_sum = row_count if weights is None else float(weights.sum())
        self._weight_sum += weight_sum
        self._row_count += row_count
        running_mean = self._weight_sum / self._row_count
        if not math.isclose(running_mean, self._mean_weight, rel_tol=_MEAN_WEIGHT_TOLERANCE):
            self._mean_weight = running_mean
        return weight_sum / row_count / self._mean_weight if weight_sum else 0.0

    def _split_validation(
        self, X: Features, y: Array, weights: Array | None, random_state: np.random.RandomState
    ) -> tuple[Array, Callable[[], float]]:
        """Return the indices of the training rows, and a function that computes the validation score."""
        is_binary = is_classifier(self) and self.n_outputs_ == 1
        strata = np.where(y, "True", "False") if is_binary else None  # scikit-learn's labels
        training_indices, validation_indices = train_test_split(
            np.arange(len(y)), test_size=self.validation_fraction, stratify=strata, random_state=random_state
        )
        if len(validation_indices) < 2:
            raise ValueError(
                f"The validation set is too small: validation_fraction={self.validation_fraction} selects "
                f"{len(validation_indices)} of {len(y)} rows, expected at least 2. Increase it, or pass more "
                "rows"
            )
        validation_features = X[validation_indices]
        validation_weights = None if weights is None else weights[validation_indices]

        def compute_score() -> float:
            chunks = []
            for outputs in self._iter_outputs(validation_features):
                if not np.isfinite(outputs).all():
                    return np.nan
                chunks.append(self._decode_outputs(outputs.astype(np.float64)))
            metric = accuracy_score if is_classifier(self) else r2_score
            return float(
                metric(y[validation_indices], np.concatenate(chunks), sample_weight=validation_weights)
            )

        return training_indices, compute_score

    @property
    def _optimizer(self) -> Optimizer | None:
        return self._network.optimizer

    @staticmethod
    def _create_network(shapes: Sequence[tuple[int, ...]]) -> _Network:
        return _Network(shapes)

    def _load_weights(self) -> _Network:
        """Return the network with `coefs_` and `intercepts_`, which users may have assigned or resized."""
        shapes, network = list(map(np.shape, self.coefs_)), getattr(self, "_network", None)
        layer_count = len(shapes)
        if len(self.intercepts_) != layer_count:
            raise ValueError(f"intercepts_ has {len(self.intercepts_)} arrays, but coefs_ has {layer_count}")
        if network is None or [p.shape for p in network.weights[: len(network.weights) // 2]] != shapes:
            if set(map(len, shapes)) != {2} or any(left[1] != right[0] for left, right in pairwise(shapes)):
                raise ValueError(
                    f"coefs_ has the shapes {shapes}, expected matrices that each have one row per column of "
                    "the previous one"
                )
            network = self._network = self._create_network(shapes + [shape[1:] for shape in shapes])
        for index in range(layer_count):
            load_attribute(network.weights[index], f"coefs_[{index}]", self.coefs_[index])
            load_attribute(
                network.weights[layer_count + index], f"intercepts_[{index}]", self.intercepts_[index]
            )
        output_activation = self._get_output_activation(shapes[-1][1])
        if (network.activation, network.output_activation) != (self.activation, output_activation):
            network.activation, network.output_activation = self.activation, output_activation
        return network

    def _get_output_activation(self, output_count: int) -> str:
        """Return the name of the function that the network applies to its last layer in prediction."""
        return self.out_activation_

    def _store_weights(self) -> None:
        """Copy the network's weights to `coefs_` and `intercepts_`."""
        dtype = get_float_dtype(self.coefs_[0])
        arrays = [parameter.memory.astype(dtype) for parameter in self._network.weights]
        self.coefs_, self.intercepts_ = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]

    def _predict_outputs(self, X: object) -> tuple[Array, np.dtype[np.floating]]:
        """Return the network's float32 outputs, and the dtype that scikit-learn's results have for `X`."""
        X = self._prepare_prediction(X)
        return self._network.predict(X), np.promote_types(get_float_dtype(X), get_float_dtype(self.coefs_[0]))

    def _prepare_prediction(self, X: object) -> Features:
        """Load the weights into the network, and return the validated `X`."""
        if not hasattr(self, "coefs_"):  # skips the slow lookup of the tags
            check_is_fitted(self, "coefs_")
        X = validate_features(self, X)
        self._load_weights()
        return X

    def _iter_outputs(self, X: Features) -> Iterator[Array]:
        """Yield the outputs in chunks of rows, so that decoding many classes takes bounded memory."""
        chunk_size = max(1, MAX_CHUNK_VALUES // self._network.weights[-1].shape[0])
        for start in range(0, X.shape[0], chunk_size):
            yield self._network.predict(X if X.shape[0] <= chunk_size else X[start : start + chunk_size])
