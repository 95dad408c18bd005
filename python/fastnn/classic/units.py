"""The distributions of stochastic units, as functions of their pre-activation."""

from .. import ops
from ..graph.nodes import Value
from ..layers.activations import Sigmoid
from ..layers.base import Layer
from ..ops.calling import Tensor


class Bernoulli:
    """Binary units that are 1 with probability `sigmoid(preactivation)`."""

    def compute_mean(self, preactivation: Value) -> Value:
        return ops.sigmoid(preactivation)

    def sample_states(self, mean: Value) -> Value:
        return ops.bernoulli(mean)

    def compute_energy(self, states: Value, bias: Tensor) -> Value:
        """Return the term of each row's energy that does not depend on the weights."""
        return -ops.sum(states * bias, -1)

    def compute_free_energy(self, preactivation: Value) -> Value:
        """Return the term that marginalizing these units adds to the free energy, up to a constant."""
        return -ops.sum(ops.softplus(preactivation), -1)

    def create_activation_layers(self) -> list[Layer]:
        """Return the layers that are equivalent to `compute_mean`."""
        return [Sigmoid()]


class Gaussian(Bernoulli):
    """Gaussian units with the mean `preactivation` and a variance of 1."""

    def compute_mean(self, preactivation: Value) -> Value:
        return preactivation

    def sample_states(self, mean: Value) -> Value:
        return ops.gaussian_noise(mean, 1.0, training=True)

    def compute_energy(self, states: Value, bias: Tensor) -> Value:
        return ops.sum((states - bias) ** 2, -1) / 2

    def compute_free_energy(self, preactivation: Value) -> Value:
        return ops.sum(preactivation**2, -1) / -2

    def create_activation_layers(self) -> list[Layer]:
        return []


DISTRIBUTIONS = {"bernoulli": Bernoulli(), "gaussian": Gaussian()}
