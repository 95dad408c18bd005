"""The restricted Boltzmann machine, trained by contrastive divergence (Hinton 2002; Tieleman 2008)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from .. import ops
from ..base.arguments import validate_integer
from ..base.arrays import FloatArray
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape
from ..graph.trace import require_trace
from ..layers.initializers import InitializerSpec
from ..layers.weighted import Penalty
from ..objectives.learning_rule import LearningRule, StepResult
from ..ops.calling import convert_to_value
from ..ops.dense import compute_weight_gradients
from ..ops.update import assign
from ..optimizers.algorithms import SGD
from ..optimizers.base import Optimizer
from .encoder_decoder import _EncoderDecoder, compute_squared_distance
from .learner import _Learner

# The number of Gibbs steps in one Program. A longer chain runs it repeatedly.
_STEPS_PER_CALL = 25
# The mean number of updates between restarts of a free-running chain.
_MEAN_RESTART_INTERVAL = 300


class LabelDistribution(Protocol):
    """Additional one-hot visible units, one per class."""

    weight: Parameter
    bias: Parameter

    def sample_labels(self, hidden: Value, *, mean_field: bool) -> Value: ...


@dataclass(frozen=True)
class _Phase:
    """The unit states of the positive (data) or negative (model) phase. `hidden` holds means."""

    visible: Value
    labels: Value | None  # one-hot or probabilities, if there are label units
    hidden: Value


class RBM(_EncoderDecoder):
    """A restricted Boltzmann machine. `fit(x)` learns a distribution, and `transform` returns features.

        energy(v, h) = -v @ weight @ h - v @ visible_bias - h @ hidden_bias, for Bernoulli units

    Each update contrasts the data with a Gibbs chain after `steps` steps. The chain starts at the data or, if
    `persistent`, `chains` chains continue from update to update. With `mean_field` the visible units of the
    chain take their means, which gives less noisy features and a worse generative model.

    Bernoulli visible units take values in [0, 1]. Gaussian units have a variance of 1, so standardize their
    data. `sparsity` is the target activation probability of each hidden unit. The default optimizer is
    `SGD(0.1)`, or `SGD(0.005)` with Gaussian units. The logged loss is the squared reconstruction error of a
    row.

    >>> import fastnn as nn
    >>> (x, _), _ = nn.datasets.digits()
    >>> rbm = nn.RBM(32, seed=0)
    >>> history = rbm.fit(x / 16, epochs=5, verbose=False)
    >>> rbm.transform(x / 16).shape, rbm.sample(3).shape
    ((1437, 32), (3, 8, 8, 1))
    """

    _immutable_after_build = ("hidden", "persistent", "chains")

    def __init__(
        self,
        hidden: int,
        *,
        visible_units: str = "bernoulli",
        hidden_units: str = "bernoulli",
        steps: int = 1,
        persistent: bool = False,
        chains: int = 32,
        mean_field: bool = False,
        sparsity: float | None = None,
        sparsity_cost: float = 0.1,
        initializer: InitializerSpec = "tiny",
        penalty: Penalty | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            hidden, (visible_units, hidden_units), (sparsity, sparsity_cost), initializer, penalty, seed
        )
        self.steps = validate_integer("steps", steps, limit=1001)
        self.persistent = bool(persistent)
        self.chains = validate_integer("chains", chains)
        self.mean_field = bool(mean_field)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if self.persistent:
            self.chain_states = Parameter((self.chains, self.hidden), trainable=False)

    def forward(self, x: Value) -> Value:
        return self._compute_hidden_means(x)

    def free_energy(self, x: object) -> FloatArray:
        """Return the negative log-probability of each row, up to a constant."""
        return self._map_batches(x, self._compute_free_energy)

    def pseudo_likelihood(self, x: object) -> FloatArray:
        """Return for each row the sum of the log-probabilities of each visible unit given all others.

        Values are binarized at 0.5. The result is exact, so the cost is proportional to rows times weights.
        """
        if self.visible_units != "bernoulli":
            raise ValueError(
                "pseudo_likelihood flips each visible unit, so it needs visible_units='bernoulli', got "
                f"{self.visible_units!r}"
            )
        return self._map_batches(x, self._compute_pseudo_likelihood)

    def gibbs(self, x: object, steps: int = 1, *, means: bool = False) -> FloatArray:
        """Return the visible states, or their `means`, after `steps` Gibbs steps from each row of `x`.

        Each call uses new random numbers, derived from the seed and the number of earlier sampling calls.
        """
        hidden = self._run_sampling(partial(self._sample_hidden, self.transform(x)))
        return self._sample_visible(hidden, validate_integer("steps", steps), means)

    def sample(self, count: int, *, steps: int = 1000, means: bool = False) -> FloatArray:
        """Return `count` samples, each after `steps` Gibbs steps from random hidden states."""
        return self._sample_visible(
            self._sample_random_states(self, count), validate_integer("steps", steps), means
        )

    def _sample_hidden(self, means: FloatArray) -> Value:
        return self._hidden_distribution.sample_states(convert_to_value(means))

    def _sample_from_preactivation(self, preactivation: Value) -> Value:
        return self._hidden_distribution.sample_states(self._hidden_distribution.compute_mean(preactivation))

    def _sample_random_states(self, owner: _Learner, count: int) -> FloatArray:
        preactivations = np.zeros((validate_integer("count", count), self.hidden), np.float32)
        return owner._run_sampling(lambda: self._sample_from_preactivation(convert_to_value(preactivations)))

    def _sample_visible(self, hidden: FloatArray, steps: int, means: bool) -> FloatArray:
        final_hidden = run_chain(self, self._run_gibbs_step, hidden, steps - 1)

        def compute_visible_states() -> Value:
            mean = self._compute_visible_means(convert_to_value(final_hidden))
            return mean if means else self._visible_distribution.sample_states(mean)

        return self._run_sampling(compute_visible_states).reshape(-1, *self._get_sample_shape())

    def _run_gibbs_step(self, hidden: Value, clamped: FloatArray | None = None) -> Value:
        """Return the next hidden states. `clamped` is added to their pre-activations."""
        visible = self._visible_distribution.sample_states(self._compute_visible_means(hidden))
        preactivation = self._project_to_hidden(visible)
        return self._sample_from_preactivation(preactivation if clamped is None else preactivation + clamped)

    def _compute_free_energy(self, x: Value) -> Value:
        visible = self._convert_to_visible(x)
        visible_term = self._visible_distribution.compute_energy(visible, self.visible_bias)
        return visible_term + self._hidden_distribution.compute_free_energy(self._project_to_hidden(visible))

    def _compute_pseudo_likelihood(self, x: Value) -> Value:
        return self._compute_binary_pseudo_likelihood(self._convert_to_visible(x) >= 0.5)

    def _compute_binary_pseudo_likelihood(self, visible: Value) -> Value:
        preactivation, flip_signs = self._project_to_hidden(visible), 1 - 2 * visible
        flipped_energy = self._hidden_distribution.compute_free_energy(
            preactivation[:, None] + flip_signs[:, :, None] * self.weight
        )
        energy_increase = (
            flipped_energy
            - self._hidden_distribution.compute_free_energy(preactivation)[:, None]
            - flip_signs * self.visible_bias
        )
        return -ops.sum(ops.softplus(-energy_increase), -1)

    def _create_default_optimizer(self, rule: LearningRule) -> Optimizer:
        return SGD(0.1 if self.visible_units == self.hidden_units == "bernoulli" else 0.005)

    def _compute_step(self, visible: Value) -> StepResult:
        return self._compute_contrastive_divergence(visible, mean_field=self.mean_field)[0]

    def _compute_contrastive_divergence(
        self,
        visible: Value,
        labels: Value | None = None,
        units: LabelDistribution | None = None,
        *,
        mean_field: bool,
        free_chains: Parameter | None = None,
    ) -> tuple[StepResult, Value]:
        """Return the contrastive divergence result, and the visible states at the end of the chain.

        `free_chains` holds the hidden states of additional persistent chains, which occasionally restart from
        random states, as in `sample`. They find spurious modes that chains from the data never reach.
        """

        def create_phase(visible: Value, labels: Value | None) -> _Phase:
            preactivation = self._project_to_hidden(visible)
            if units is not None and labels is not None:
                preactivation = preactivation + ops.dense(labels, units.weight)
            return _Phase(visible, labels, self._hidden_distribution.compute_mean(preactivation))

        positive = negative = create_phase(visible, labels)
        hidden = self._hidden_distribution.sample_states(positive.hidden)
        scored_rows, uses_persistent_chains = visible, self.persistent and require_trace().options.training
        if uses_persistent_chains:
            # Only the logged loss needs reconstructions, so a few rows join the matmul of the chains.
            row_count = (visible.shape[0] + 7) // 8
            means = self._compute_visible_means(ops.concatenate([hidden[:row_count], self.chain_states], 0))
            scored_rows, reconstruction, mean = visible[:row_count], means[:row_count], means[row_count:]
            hidden = convert_to_value(self.chain_states)
        elif free_chains is not None:
            hidden = ops.concatenate([hidden, free_chains], 0)
            mean = self._compute_visible_means(hidden)
            reconstruction = mean[: visible.shape[0]]
        else:
            reconstruction = mean = self._compute_visible_means(hidden)
        for _ in range(self.steps):
            negative = create_phase(
                mean if mean_field else self._visible_distribution.sample_states(mean),
                None if units is None else units.sample_labels(hidden, mean_field=mean_field),
            )
            hidden = self._hidden_distribution.sample_states(negative.hidden)
            mean = self._compute_visible_means(hidden)
        if uses_persistent_chains:
            assign(convert_to_value(self.chain_states), hidden)
        result = StepResult(
            {"loss": compute_squared_distance(scored_rows, reconstruction)},
            self._compute_gradients(positive, negative, units),
        )
        if free_chains is None:
            return result, negative.visible
        should_restart = ops.bernoulli(
            np.full((free_chains.shape[0], 1), 1 / _MEAN_RESTART_INTERVAL, np.float32)
        )
        random_states = ops.bernoulli(np.full(free_chains.shape, 0.5, np.float32))
        assign(
            convert_to_value(free_chains),
            ops.where(should_restart, random_states, hidden[visible.shape[0] :]),
        )
        return result, negative.visible[: visible.shape[0]]

    def _compute_gradients(
        self, positive: _Phase, negative: _Phase, units: LabelDistribution | None
    ) -> dict[Parameter, Value]:
        """Compute both phases in one matmul, so that the optimizer update can be fused into it."""
        target_hidden = positive.hidden
        if self.sparsity is not None:
            target_hidden = target_hidden + self.sparsity_cost * (self.sparsity - ops.mean(target_hidden, 0))
        hidden = ops.concatenate(
            [target_hidden / -target_hidden.shape[0], negative.hidden / negative.hidden.shape[0]], 0
        )
        dense_gradients = compute_weight_gradients(
            ops.concatenate([positive.visible, negative.visible], 0), hidden
        )
        gradients = {
            self.weight: dense_gradients["weight"],
            self.hidden_bias: dense_gradients["bias"],
            self.visible_bias: ops.mean(negative.visible, 0) - ops.mean(positive.visible, 0),
        }
        if units is not None:
            assert positive.labels is not None
            assert negative.labels is not None
            labels = ops.concatenate([positive.labels, negative.labels], 0)
            gradients[units.weight] = compute_weight_gradients(labels, hidden)["weight"]
            gradients[units.bias] = ops.mean(negative.labels, 0) - ops.mean(positive.labels, 0)
        return gradients


def run_chain(
    owner: _Learner, gibbs_step: Callable[[Value], Value], states: FloatArray, step_count: int
) -> FloatArray:
    """Return `states` after `step_count` applications of `gibbs_step`."""

    def run_steps(count: int) -> Value:
        value = convert_to_value(states)
        for _ in range(count):
            value = gibbs_step(value)
        return value

    for start in range(0, step_count, _STEPS_PER_CALL):
        states = owner._run_sampling(partial(run_steps, min(_STEPS_PER_CALL, step_count - start)))
    return states
