"""Replacements for scikit-learn's multi-layer perceptrons."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy.special import expit, log_expit
from sklearn import neural_network
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from ..base.arrays import Array
from .inputs import (
    ClassWeight,
    Seed,
    convert_targets,
    encode_labels,
    store_parameters,
)
from .mlp_base import BaseMLP
from .probabilities import compute_log_probabilities, compute_probabilities


def _require_stochastic_solver(mlp: BaseMLP) -> bool:
    if mlp.solver == "lbfgs":
        raise AttributeError(f"partial_fit requires solver='adam' or 'sgd', got solver={mlp.solver!r}")
    return True


class MLPClassifier(BaseMLP, neural_network.MLPClassifier):  # type: ignore[misc]
    """scikit-learn's `MLPClassifier`, trained by fastnn, with two additional parameters.

    `dropout` is the fraction of each hidden layer's units that a training step sets to zero. `class_weight`
    is a dict of weights by class, or "balanced".
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Seed = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: int = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        class_weight: ClassWeight = None,
    ) -> None:
        store_parameters(locals())

    @available_if(_require_stochastic_solver)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: object, y: object, sample_weight: object = None, classes: object = None) -> Self:
        """Train for one epoch. The first call requires `classes`, the list of all class labels."""
        if classes is None and not hasattr(self, "classes_"):
            raise ValueError(
                "classes must be passed on the first call to partial_fit. Got classes=None, expected all "
                "class labels"
            )
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight={self.class_weight!r} requires all rows, but partial_fit receives one batch: "
                "pass a dict of weights by class"
            )
        return self._train(X, y, sample_weight, is_partial=True, classes=classes)

    def predict(self, X: object) -> Array:
        """Return the class of each row of `X`, or an indicator matrix for multilabel classification."""
        chunks = list(map(self._decode_outputs, self._iter_outputs(self._prepare_prediction(X))))
        indices = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        return indices if indices.ndim == 2 else np.take(self.classes_, indices, mode="clip")

    def predict_proba(self, X: object) -> Array:
        """Return the probability of each class, in the order of `classes_`."""
        outputs, dtype = self._predict_outputs(X)
        if self._network.output_activation == "shifted_logits":
            return compute_probabilities(outputs).astype(dtype, copy=False)
        outputs = outputs.astype(dtype, copy=False)
        if self.out_activation_ == "logistic":
            return np.asarray(expit(outputs))
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def predict_log_proba(self, X: object) -> Array:
        """Return the logarithm of `predict_proba`, computed from the logits to avoid underflow."""
        if getattr(self, "out_activation_", None) not in ("softmax", "logistic"):
            return np.log(self.predict_proba(X))
        outputs, dtype = self._predict_outputs(X)
        if self._network.output_activation == "shifted_logits":
            return compute_log_probabilities(outputs).astype(dtype, copy=False)
        # Multilabel: near probability 1, scikit-learn requires the same ties as in `predict_proba`.
        logits = outputs.astype(dtype, copy=False)
        return np.asarray(np.log(expit(logits), out=log_expit(logits), where=logits > 0))

    def _get_output_activation(self, output_count: int) -> str:
        """Softmax and logistic outputs stay logits. Users may assign another `out_activation_`."""
        if self.out_activation_ == "logistic" and output_count > 1:
            return "identity"
        return "shifted_logits" if self.out_activation_ in ("softmax", "logistic") else self.out_activation_

    def _decode_outputs(self, outputs: Array) -> Array:
        if self._network.output_activation == "shifted_logits":
            return outputs.argmax(axis=1)
        if self.out_activation_ == "logistic":
            return (outputs > 0).astype(int)
        return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0.5).astype(int)

    def _apply_class_weight(self, targets: Array, sample_weight: Array | None) -> Array | None:
        if not self.class_weight:
            return sample_weight
        if targets.ndim == 2:
            weights: Array = compute_sample_weight(self.class_weight, targets.astype(int))
        else:  # uses `classes_`, since a batch of `partial_fit` may lack some classes
            labels = self.classes_[targets]
            weights = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)[targets]
        return weights if sample_weight is None else weights * sample_weight

    def _encode_targets(self, y: Array, is_partial: bool, classes: object) -> tuple[Array, int, str]:
        """Return the training targets, the number of outputs and the output activation. Set `classes_`."""
        is_first_fit = not hasattr(self, "classes_") or not (self.warm_start or is_partial)
        if is_first_fit or y.ndim == 2:
            check_classification_targets(y)
        if y.ndim == 2 and type_of_target(y) != "multilabel-indicator":
            raise ValueError(
                f"Multioutput target data is not supported: y has the shape {y.shape} and the type "
                f"{type_of_target(y)!r}, expected a multilabel indicator matrix of zeros and ones"
            )
        labels = unique_labels(y if classes is None or y.ndim == 2 else convert_targets("classes", classes))
        if is_first_fit:
            self.classes_ = labels
        elif not is_partial and not np.array_equal(labels, self.classes_):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous call to fit. "
                f"Previously got {self.classes_}, `y` has {labels}"
            )
        elif classes is not None and not np.array_equal(labels, self.classes_):
            raise ValueError(f"classes is {labels}, expected the same classes as before: {self.classes_}")
        self.classes_ = np.asarray(self.classes_)  # users may have assigned a list
        if y.ndim == 2:
            return y > 0, y.shape[1], "logistic"
        class_count = len(self.classes_)
        return (
            encode_labels(self.classes_, y),
            *((class_count, "softmax") if class_count > 2 else (1, "logistic")),
        )


class MLPRegressor(BaseMLP, neural_network.MLPRegressor):  # type: ignore[misc]
    """scikit-learn's `MLPRegressor`, trained by fastnn, with the additional parameter `dropout`."""

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Seed = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: int = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
    ) -> None:
        store_parameters(locals())

    @available_if(_require_stochastic_solver)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: object, y: object, sample_weight: object = None) -> Self:
        """Train for one epoch."""
        return self._train(X, y, sample_weight, is_partial=True)

    def predict(self, X: object) -> Array:
        """Return the predicted targets for each row of `X`."""
        outputs, dtype = self._predict_outputs(X)
        return self._decode_outputs(outputs.astype(dtype, copy=False))

    def _decode_outputs(self, outputs: Array) -> Array:
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _encode_targets(self, y: Array, *_: object) -> tuple[Array, int, str]:
        if self.loss == "poisson" and (y < 0).any():
            raise ValueError(f"loss='poisson' requires non-negative targets, but y contains {y.min()}")
        return y, y.shape[1] if y.ndim == 2 else 1, "exp" if self.loss == "poisson" else "identity"
