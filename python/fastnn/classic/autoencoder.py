"""Autoencoders with one hidden layer: plain, tied, sparse and denoising."""

from .. import ops
from ..base.arguments import validate_float
from ..graph.nodes import Value
from ..graph.sizes import Shape
from ..graph.trace import require_trace
from ..layers.activity import compute_sparsity_divergence
from ..layers.dense import Dense
from ..layers.initializers import InitializerSpec
from ..layers.weighted import Penalty
from ..objectives.learning_rule import LearningRule, StepResult
from ..optimizers.algorithms import Adam
from ..optimizers.base import Optimizer
from .encoder_decoder import _EncoderDecoder, compute_squared_distance, create_dense


class Autoencoder(_EncoderDecoder):
    """Reconstructs rows from `hidden` units. `transform` returns the code, and `predict` the reconstruction.

        code = f(x @ weight + hidden_bias)                          (N, hidden)
        reconstruction = g(code @ weight_decoder + visible_bias)    in the shape of x

    f and g are the sigmoid for Bernoulli units and the identity for Gaussian units. Bernoulli visible units
    take values in [0, 1] and use the cross-entropy loss; Gaussian ones use the squared error. The loss is
    summed over a row.

    `tied` uses `weight.T` as `weight_decoder`. `sparsity` is the target mean activation of each hidden unit;
    the KL divergence from it, times `sparsity_cost`, is added to the loss. In training, a denoising
    autoencoder zeroes each input with probability `corruption`, or adds Gaussian noise with standard
    deviation `noise`.
    """

    _immutable_after_build = ("hidden", "tied")

    def __init__(
        self,
        hidden: int,
        *,
        visible_units: str = "bernoulli",
        hidden_units: str = "bernoulli",
        tied: bool = False,
        sparsity: float | None = None,
        sparsity_cost: float = 3.0,
        corruption: float = 0.0,
        noise: float = 0.0,
        initializer: InitializerSpec = "glorot",
        penalty: Penalty | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            hidden, (visible_units, hidden_units), (sparsity, sparsity_cost), initializer, penalty, seed
        )
        self.tied = bool(tied)
        self.corruption = validate_float("corruption", corruption, 0, 1)
        self.noise = validate_float("noise", noise, 0)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if not self.tied:
            self.weight_decoder = self._create_weight(self.weight.shape[::-1])

    def forward(self, x: Value) -> Value:
        return self._compute_reconstruction(x)

    def _project_to_visible(self, hidden: Value) -> Value:
        if self.tied:
            return super()._project_to_visible(hidden)
        return ops.dense(hidden, self._register_penalty(self.weight_decoder), self.visible_bias)

    def _create_decoder(self) -> Dense:
        return (
            super()._create_decoder() if self.tied else create_dense(self.weight_decoder, self.visible_bias)
        )

    def _create_default_optimizer(self, rule: LearningRule) -> Optimizer:
        return Adam(3e-3)

    def _compute_step(self, visible: Value) -> StepResult:
        corrupted = ops.gaussian_noise(visible, self.noise) if self.noise else visible
        if require_trace().options.training:  # cancel dropout's rescaling of the remaining inputs
            corrupted = ops.dropout(corrupted, self.corruption) * (1 - self.corruption)
        hidden = self._hidden_distribution.compute_mean(self._project_to_hidden(corrupted))
        preactivation = self._project_to_visible(hidden)
        if self.visible_units == "bernoulli":
            loss = ops.binary_cross_entropy(preactivation, visible) * visible.shape[1]
        else:
            loss = ops.mse(preactivation, visible) * visible.shape[1]
        if self.sparsity is not None:
            loss = loss + compute_sparsity_divergence(hidden, self.sparsity) * self.sparsity_cost
        return StepResult(
            {
                "loss": loss,
                "squared_error": compute_squared_distance(
                    visible, self._visible_distribution.compute_mean(preactivation)
                ),
            }
        )
