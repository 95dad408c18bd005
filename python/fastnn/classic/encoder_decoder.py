"""The base class of RBMs and autoencoders: one layer that maps rows to a hidden code, and back."""

from .. import ops
from ..base.arguments import validate_choice, validate_float, validate_integer
from ..base.arrays import PROBABILITIES, FloatArray
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape, count_elements
from ..graph.trace import require_trace
from ..layers.base import Layer
from ..layers.dense import Dense
from ..layers.initializers import InitializerSpec
from ..layers.weighted import Penalty, _WeightedLayer
from ..objectives.learning_rule import LearningRule, StepResult
from ..ops.dense import apply_dense_transposed
from .learner import _Learner, flatten_rows
from .units import DISTRIBUTIONS, Bernoulli


class _EncoderDecoder(_Learner, _WeightedLayer):
    def __init__(
        self,
        hidden: int,
        units: tuple[str, str],
        sparsity: tuple[float | None, float],
        initializer: InitializerSpec,
        penalty: Penalty | None,
        seed: int | None,
    ) -> None:
        _Learner.__init__(self, seed=seed)
        _WeightedLayer.__init__(self, initializer, penalty)
        self.hidden = validate_integer("hidden", hidden)
        self.visible_units = validate_choice("visible_units", units[0], DISTRIBUTIONS)
        self.hidden_units = validate_choice("hidden_units", units[1], DISTRIBUTIONS)
        self.sparsity = None if sparsity[0] is None else validate_float("sparsity", sparsity[0], 1e-6, 1)
        self.sparsity_cost = validate_float("sparsity_cost", sparsity[1], 0)
        if self.sparsity is not None and self.hidden_units != "bernoulli":
            raise ValueError(
                f"sparsity={self.sparsity} is an activation probability, and needs hidden_units='bernoulli', "
                f"got {self.hidden_units!r}"
            )

    def build(self, input_shape: Shape) -> None:
        self.weight = self._create_weight((count_elements(input_shape), self.hidden))
        self.hidden_bias = Parameter((self.hidden,))
        self.visible_bias = Parameter((count_elements(input_shape),))

    def transform(self, x: object) -> FloatArray:
        """Return the hidden means (N, hidden). For Bernoulli units, they are activation probabilities."""
        return self._map_batches(x, self._compute_hidden_means)

    def reconstruct(self, x: object) -> FloatArray:
        """Return the visible means given the hidden means of `x`, in the shape of `x`."""
        return self._map_batches(x, self._compute_reconstruction)

    @property
    def _visible_distribution(self) -> Bernoulli:
        return DISTRIBUTIONS[self.visible_units]

    @property
    def _hidden_distribution(self) -> Bernoulli:
        return DISTRIBUTIONS[self.hidden_units]

    def _convert_to_visible(self, x: Value) -> Value:
        """Flatten `x` to visible states. Only model inputs are range-checked, not the outputs of layers."""
        if self.visible_units == "bernoulli" and x.root.node is None:
            require_trace().add_constraint(x, PROBABILITIES)
        return flatten_rows(x)

    def _project_to_hidden(self, visible: Value) -> Value:
        return ops.dense(visible, self._register_penalty(self.weight), self.hidden_bias)

    def _project_to_visible(self, hidden: Value) -> Value:
        return apply_dense_transposed(hidden, self.weight, self.visible_bias)

    def _compute_hidden_means(self, x: Value) -> Value:
        return self._hidden_distribution.compute_mean(self._project_to_hidden(self._convert_to_visible(x)))

    def _compute_visible_means(self, hidden: Value) -> Value:
        return self._visible_distribution.compute_mean(self._project_to_visible(hidden))

    def _compute_reconstruction(self, x: Value) -> Value:
        return self._compute_visible_means(self._compute_hidden_means(x)).view(x.shape)

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult:
        return self._compute_step(self._convert_to_visible(x))

    def _compute_step(self, visible: Value) -> StepResult:
        raise NotImplementedError

    def _create_encoder(self) -> list[Layer]:
        """Return standard layers that compute `transform`, with copies of the weights."""
        return [
            create_dense(self.weight, self.hidden_bias),
            *self._hidden_distribution.create_activation_layers(),
        ]

    def _create_decoder(self) -> Dense:
        """Return a `Dense` that computes the visible pre-activations, with copies of the weights."""
        return create_dense(self.weight.numpy().T, self.visible_bias)


def create_dense(weight: Parameter | FloatArray, bias: Parameter | None) -> Dense:
    assert bias is not None
    layer = Dense(weight.shape[1])
    layer._build_for_shape(weight.shape[:1])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def compute_squared_distance(left: Value, right: Value) -> Value:
    return ops.sum((left - right) ** 2, -1)
