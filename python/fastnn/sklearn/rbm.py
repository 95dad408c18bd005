"""A replacement for scikit-learn's restricted Boltzmann machine."""

import time
from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn import neural_network
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from ..base.arrays import Array
from ..classic.learner import flatten_rows
from ..classic.rbm import RBM
from ..graph.nodes import Value
from ..optimizers.algorithms import SGD
from .inputs import Features, convert_input, get_float_dtype, validate_features
from .network import load_attribute
from .pickling import PickleMixin


class _Machine(RBM):
    def _convert_to_visible(self, x: Value) -> Value:
        return flatten_rows(x)  # scikit-learn accepts values of any range


class BernoulliRBM(PickleMixin, neural_network.BernoulliRBM):  # type: ignore[misc]
    """scikit-learn's `BernoulliRBM`, trained by fastnn: persistent contrastive divergence, no shuffling."""

    def fit(self, X: object, y: object = None) -> Self:
        """Initialize the weights, and train for `n_iter` epochs."""
        self._validate_params()
        X = validate_features(self, X, reset=True)
        for name in ("components_", "intercept_hidden_", "intercept_visible_", "h_samples_", "_network"):
            self.__dict__.pop(name, None)
        if not self.verbose:
            self._train(X, self.n_iter, self.batch_size)
            return self
        self._train(X, 0, self.batch_size)
        for epoch in range(1, self.n_iter + 1):
            start_time = time.perf_counter()
            self._train(X, 1, self.batch_size)
            elapsed_seconds = time.perf_counter() - start_time
            print(
                f"[{type(self).__name__}] Iteration {epoch}, pseudo-likelihood = "
                f"{self._compute_pseudo_likelihood(X[:1000]).mean():.2f}, time = {elapsed_seconds:.2f}s"
            )
        return self

    def partial_fit(self, X: object, y: object = None) -> Self:
        """Perform one update with `X` as the batch."""
        self._validate_params()
        X = validate_features(self, X, reset=not hasattr(self, "components_"))
        self._train(X, 1, X.shape[0])
        return self

    def transform(self, X: object) -> Array:
        """Return the activation probability of each hidden unit for each row of `X`."""
        check_is_fitted(self, "components_")
        X = validate_features(self, X)
        return np.asarray(self._load_weights().transform(X), get_float_dtype(X))

    def score_samples(self, X: object) -> Array:
        """Return each row's exact pseudo-likelihood, which scikit-learn estimates from one random feature."""
        check_is_fitted(self, "components_")
        return self._compute_pseudo_likelihood(validate_features(self, X))

    def gibbs(self, v: object) -> Array:
        """Return the visible states after one Gibbs step from `v`, which is one row or several."""
        visible = check_array(convert_input("v", v), "csr", ensure_2d=False, input_name="v")
        return np.asarray(super().gibbs(visible))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _compute_pseudo_likelihood(self, X: Features) -> Array:
        network = self._load_weights()
        load_attribute(network.visible_bias, "intercept_visible_", self.intercept_visible_)
        return np.asarray(
            network._map_batches(X, network._compute_binary_pseudo_likelihood), get_float_dtype(X)
        )

    @staticmethod
    def _create_network(shapes: Sequence[tuple[int, ...]]) -> _Machine:
        """`shapes` starts with that of the weight matrix and ends with that of the chain states."""
        (feature_count, component_count), *_, (chain_count, _) = shapes
        network = _Machine(component_count, persistent=True, chains=chain_count)
        network._build_for_shape((feature_count,))
        return network

    def _load_weights(self) -> _Machine:
        """Return the network with `components_` and `intercept_hidden_`, which users may have assigned."""
        weight = np.transpose(self.components_)
        if weight.ndim != 2:
            raise ValueError(f"components_ must have the shape (components, features), got {weight.T.shape}")
        chain_count = len(self.h_samples_) if hasattr(self, "h_samples_") else self.batch_size
        network: _Machine | None = getattr(self, "_network", None)
        if network is None or (network.weight.shape, network.chains) != (weight.shape, chain_count):
            network = self._network = self._create_network([weight.shape, (chain_count, weight.shape[1])])
        load_attribute(network.weight, "components_.T", weight)
        load_attribute(network.hidden_bias, "intercept_hidden_", self.intercept_hidden_)
        return network

    def _initialize_weights(self, X: Features, random_state: np.random.RandomState | None) -> None:
        """Create the weight attributes that are missing, and make assigned ones writable float arrays."""
        if not hasattr(self, "components_"):
            assert random_state is not None
            components = random_state.normal(0, 0.01, (self.n_components, X.shape[1]))
            self.components_ = components.astype(get_float_dtype(X), order="F")
        component_count, dtype = len(self.components_), get_float_dtype(self.components_)
        # The chains restart if the number of components has changed.
        if np.shape(getattr(self, "h_samples_", ()))[1:] != (component_count,):
            self.h_samples_ = np.zeros((self.batch_size, component_count), dtype)
        self.__dict__.setdefault("intercept_hidden_", np.zeros(component_count, dtype))
        self.__dict__.setdefault("intercept_visible_", np.zeros(X.shape[1], dtype))
        for name in ("components_", "intercept_hidden_", "intercept_visible_", "h_samples_"):
            array = getattr(self, name)
            setattr(self, name, np.require(array, get_float_dtype(array), ["WRITEABLE", "ENSUREARRAY"]))

    def _train(self, X: Features, epochs: int, batch_size: int) -> None:
        has_started = hasattr(self, "components_") and hasattr(self, "_network")
        random_state = None if has_started else check_random_state(self.random_state)
        self._initialize_weights(X, random_state)
        network = self._load_weights()
        load_attribute(network.visible_bias, "intercept_visible_", self.intercept_visible_)
        load_attribute(network.chain_states, "h_samples_", self.h_samples_)
        if network.optimizer is None:
            network.seed = int((random_state or check_random_state(self.random_state)).randint(2**31 - 1))
        optimizer = SGD(self.learning_rate)
        network.fit(
            X, optimizer=optimizer, epochs=epochs, batch_size=batch_size, shuffle=False, verbose=False
        )
        self.components_.T[...] = network.weight.memory
        self.intercept_hidden_[...] = network.hidden_bias.memory
        self.intercept_visible_[...] = network.visible_bias.memory
        self.h_samples_[...] = network.chain_states.memory
