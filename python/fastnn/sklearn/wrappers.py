"""Any fastnn model as an estimator."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ..base.arrays import Array
from ..base.dataframes import check_row_order
from ..layers.activations import ReLU
from ..layers.dense import Dense
from ..layers.encoder import _Encoder
from ..layers.normalization import ScaleTargets
from ..layers.shaping import Flatten
from ..model import Model
from ..optimizers.algorithms import Adam
from ..sequential import Sequential
from .inputs import (
    ScoreMixin,
    check_nonzero_weight,
    convert_targets,
    keep_parameters,
    label_numbers,
    merge_repeats,
    validate_features,
    validate_sample_weight,
)
from .pickling import PickleMixin
from .probabilities import _LogitModel, compute_log_probabilities, compute_probabilities


class _OrderedScoreMixin(ScoreMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Return the accuracy of a classifier, or the coefficient of determination of a regressor."""
        check_row_order({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, y, sample_weight)


class _Wrapper(PickleMixin, BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        model: Any = None,
        *,
        loss: Any = None,
        optimizer: Any = None,
        epochs: int = 20,
        batch_size: int = 32,
        validation: Any = None,
        callbacks: Sequence[Any] = (),
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        keep_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def _is_raw(self, X: Any) -> bool:
        """Whether the model itself must read this: text, a table, or sequences of different lengths."""
        if isinstance(X, list) and len({len(row) for row in X if hasattr(row, "__len__")}) > 1:
            return True
        model = getattr(self, "model_", None)
        return model is not None and any(isinstance(layer, _Encoder) for _, layer in model._iter_layers())

    def _validate_targets(self, X: Any, y: Any, sample_weight: Any) -> tuple[Array, Array | None]:
        """Return `y` and `sample_weight` as arrays."""
        check_row_order({"X": X, "y": y, "sample_weight": sample_weight})
        y = convert_targets("y", y)
        y = validate_data(self, y=y, multi_output=True, y_numeric=not is_classifier(self))
        return y, validate_sample_weight(sample_weight, len(y))

    def _train(self, X: Any, y: Array, weights: Array | None, outputs: int, loss: str, **options: Any) -> Any:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        model = self.model
        if model is None:
            ending = [] if is_classifier(self) else [ScaleTargets()]
            model = Sequential(Flatten(), Dense(100), ReLU(), Dense(outputs), *ending)
        elif callable(model) and not isinstance(model, Model):
            model = model(outputs)
        if not isinstance(model, Model):
            raise TypeError(
                "model must be a fastnn model, or a function from the number of outputs to one, got "
                f"{model!r}"
            )
        self.model_ = copy.deepcopy(model)
        if self.random_state is not None or model.seed == model._drawn_seed:
            self.model_.seed = seed
        if is_classifier(self):  # `y` holds class indices, whatever labels the model was trained on before
            self.model_.classes = None
        validation = self.validation
        check_nonzero_weight(weights)
        self.__dict__.pop("n_features_in_", None)
        if not self._is_raw(X):
            X = validate_features(self, X, reset=True, allow_nd=True)
            if (
                X.shape[0] == len(y) <= self.batch_size
                and self.validation is None
                and _treats_rows_alone(model)
            ):
                X, y, weights = merge_repeats(X, y, weights)
        if isinstance(validation, tuple | list):
            rows, targets, *own = validation
            names = ("validation X", "validation y", "validation sample_weight")
            check_row_order(dict(zip(names, validation, strict=False)))
            targets = convert_targets("validation y", targets)
            validation = (
                rows if self._is_raw(rows) else validate_features(self, rows, allow_nd=True),
                label_numbers(self.classes_, column_or_1d(targets)) if is_classifier(self) else targets,
                *own,
            )
        if self.loss is None and is_classifier(self) and self._has_one_logit():
            loss = "binary_cross_entropy"
        self.history_ = self.model_.fit(
            X,
            y,
            loss=self.loss or loss,
            optimizer=copy.deepcopy(self.optimizer) or Adam(),
            callbacks=copy.deepcopy(self.callbacks),
            sample_weight=weights,
            validation=validation,
            **{name: getattr(self, name) for name in ("epochs", "batch_size", "verbose")} | options,
        )
        if is_classifier(self) and np.array_equal(model.classes, self.classes_):
            self.model_.classes = model.classes
        return self

    def _has_one_logit(self) -> bool:
        last = [layer for _, layer in self.model_._iter_layers() if isinstance(layer, Dense)][-1:]
        return bool(last) and last[0].units == 1

    def _inputs(self, X: Any) -> Any:
        check_is_fitted(self, "history_")
        return X if self._is_raw(X) else validate_features(self, X, allow_nd=True)


def _treats_rows_alone(model: Model) -> bool:
    return all(
        type(layer) in (Sequential, Flatten, Dense, ReLU, ScaleTargets) for _, layer in model._iter_layers()
    )


class NetworkClassifier(_OrderedScoreMixin, ClassifierMixin, _Wrapper):  # type: ignore[misc]
    """A fastnn model as a scikit-learn classifier. `fit` trains a copy, `model_`, and keeps `history_`.

    `model` has a logit for each class, or one for two. It may also be a function that makes a model from the
    number of classes, and by default it has one hidden layer of 100. Other parameters are those of
    `Model.fit`.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        loss: Any = None,
        optimizer: Any = None,
        epochs: int = 20,
        batch_size: int = 32,
        validation: Any = None,
        callbacks: Sequence[Any] = (),
        verbose: bool = False,
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        keep_parameters(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Train a new copy of the model."""
        y, weights = self._validate_targets(X, y, sample_weight)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        by_class = None
        if self.class_weight is not None:
            table = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            if self.validation is None:
                weights = table[labels] * (1 if weights is None else weights)
            else:  # which class weights must not reach
                by_class = dict(enumerate(table))
        self._train(X, labels, weights, max(len(self.classes_), 2), "cross_entropy", class_weight=by_class)
        self._logit_model = _LogitModel(self.model_, len(self.classes_))
        return self

    def predict_proba(self, X: Any) -> Any:
        """The probability of each class, in the order of `classes_`."""
        return compute_probabilities(self._predict_logits(X))

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, computed from the logits, so that it does not underflow."""
        return compute_log_probabilities(self._predict_logits(X))

    def predict(self, X: Any) -> Any:
        """The likeliest class of each row."""
        indices = self._predict_logits(X).argmax(axis=1)
        return self.classes_[indices]

    def _predict_logits(self, X: Any) -> Any:
        X = self._inputs(X)
        if not hasattr(self, "_logit_model") or self._logit_model.model is not self.model_:
            self._logit_model = _LogitModel(self.model_, len(self.classes_))
        return self._logit_model.predict(X)


class NetworkRegressor(_OrderedScoreMixin, RegressorMixin, _Wrapper):  # type: ignore[misc]
    """A fastnn model as a scikit-learn regressor, used like `NetworkClassifier`, by default on "mse"."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Train a new copy of the model."""
        y, weights = self._validate_targets(X, y, sample_weight)
        self._target_shape = y.shape[1:]
        return self._train(X, y, weights, y.shape[1] if y.ndim == 2 else 1, "mse")

    def predict(self, X: Any) -> Any:
        """Each row's targets."""
        X = self._inputs(X)
        return self.model_.predict(X).reshape(-1, *self._target_shape).astype(np.float64)
