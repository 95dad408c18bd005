"""The deep belief network of Hinton, Osindero and Teh (2006)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import ops
from ..base.arguments import validate_integer
from ..base.arrays import Array, FloatArray
from ..data.schema import Schema
from ..data.sources import DataSource
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape
from ..graph.trace import require_trace
from ..layers.base import Layer
from ..layers.dense import Dense
from ..layers.weighted import Penalty
from ..model import Model
from ..objectives.learning_rule import LearningRule, StepResult
from ..objectives.objective import Objective
from ..ops.calling import convert_to_value
from ..ops.dense import apply_dense_transposed, compute_weight_gradients
from ..optimizers.algorithms import SGD
from ..optimizers.base import Optimizer
from ..sequential import Sequential
from ..training.history import History
from .encoder_decoder import compute_squared_distance, create_dense
from .learner import count_classes, flatten_labels
from .rbm import RBM, run_chain
from .stack import Stack

_UP_DOWN = "up-down"


class LabelUnits(Layer):
    """The one-hot class units of a top-level RBM. Maps the hidden pre-activations to class logits."""

    _immutable_after_build = ("count",)

    def __init__(self, count: int) -> None:
        self.count = validate_integer("count", count, minimum=2)

    def build(self, input_shape: Shape) -> None:
        self.weight, self.bias = Parameter((self.count, *input_shape)), Parameter((self.count,))

    def forward(self, preactivation: Value) -> Value:
        """Return the negative free energy of each label, up to a term that all labels share."""
        return (
            ops.sum(
                ops.softplus(preactivation[:, None] + self.weight) - ops.softplus(preactivation)[:, None], -1
            )
            + self.bias
        )

    def sample_labels(self, hidden: Value, *, mean_field: bool) -> Value:
        """Return the class probabilities given `hidden` if `mean_field`, and otherwise a one-hot sample.

        Sampling takes the argmax of probability / noise, for exponentially distributed noise.
        """
        probabilities = ops.softmax(apply_dense_transposed(hidden, self.weight, self.bias))
        if mean_field:
            return probabilities
        scores = probabilities / (
            ops.random_normal(probabilities.shape) ** 2 + ops.random_normal(probabilities.shape) ** 2 + 1e-20
        )
        return scores == ops.max(scores, -1, keepdims=True)


class Dreams(Layer):
    """The hidden states of the top RBM's free-running Gibbs chains during up-down training."""

    def __init__(self, units: int) -> None:
        self.states = Parameter((8, validate_integer("units", units)), trainable=False)


class DeepBeliefNetwork(Stack):
    """Directed layers below a top-level RBM, whose visible units may include a label.

    `fit(x)` pretrains the layers greedily, and `fit(x, y)` also adds label units to the top layer. `up_down`
    then fine-tunes all layers as one generative model, or `classifier()` converts them to a network for
    backpropagation. `layers` holds the RBMs. `steps`, `persistent` and `chains` configure the top RBM; the
    others use one step of mean-field contrastive divergence.

    >>> import fastnn as nn
    >>> (x, y), (x_test, y_test) = nn.datasets.digits()
    >>> network = nn.DeepBeliefNetwork([64, 128], seed=0)
    >>> history = network.fit(x / 16, y, epochs=40, verbose=False)
    >>> history = network.up_down(x / 16, y, epochs=20, verbose=False)
    >>> bool((network.predict(x_test / 16) == y_test).mean() > 0.8), network.sample(5, label=3).shape
    (True, (5, 8, 8, 1))
    """

    layers: list[RBM]  # type: ignore[assignment]
    labels: LabelUnits | None = None
    # The top-down weights of each layer below the top, after `up_down` has untied them.
    generative: Sequence[Dense] = ()
    dreams: Dreams | None = None

    def __init__(
        self,
        hidden_sizes: Sequence[int],
        *,
        visible_units: str = "bernoulli",
        steps: int = 1,
        persistent: bool = False,
        chains: int = 32,
        penalty: Penalty | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(hidden_sizes, Sequence | np.ndarray) or not len(hidden_sizes):
            raise TypeError(
                f"hidden_sizes must be a list of sizes, such as [500, 500, 2000], got {hidden_sizes!r}"
            )
        options: list[dict[str, Any]] = [{"mean_field": True, "penalty": penalty} for _ in hidden_sizes]
        options[0] |= {"visible_units": visible_units}
        options[-1] |= {
            "steps": steps,
            "persistent": persistent,
            "chains": chains,
            "mean_field": not persistent,
        }
        super().__init__(
            *(RBM(size, **layer_options) for size, layer_options in zip(hidden_sizes, options, strict=True)),
            seed=seed,
        )

    def forward(self, x: Value) -> Value:
        """Return the top-level features or, with label units, the class logits."""
        features = super().forward(x)
        if self.labels is None:
            return features
        top = self.layers[-1]
        visible = top._convert_to_visible(self._compute_features(x, len(self.layers) - 1))
        logits: Value = self.labels(top._project_to_hidden(visible))
        return logits

    def fit(self, x: Any, y: Any = None, **options: Any) -> History:
        """Pretrain greedily, as `Stack.fit` does. With `y`, the top layer also models the labels."""
        generative = self.generative
        history = super().fit(x, y, **options)
        if not any(history.values()):  # no epoch ran, so the weights stay untied
            self.generative = generative
        return history

    def up_down(self, x: Any, y: Any = None, **options: Any) -> History:
        """Fine-tune by contrastive wake-sleep, with the options of `Model.fit` and by default `SGD(0.02)`.

        The first call unties the generative weights from the recognition weights. Greedy training of a layer
        ties that layer's weights again. The logged loss is the squared reconstruction error of a row.
        """
        if not self._has_input_shape:
            raise ValueError(
                f"up_down needs a pretrained network, but this {type(self).__name__} has no weights yet: "
                "call fit first"
            )
        self._resolve_objective(options.pop("loss", None))
        return Model.fit(self, x, y, loss=self._get_learning_rule(_UP_DOWN), **options)

    def predict(self, x: Any, **options: Any) -> Any:
        """Return each row's class of lowest free energy or, without label units, `transform(x)`."""
        return super().predict(x, **options) if self.labels is None else self.predict_classes(x, **options)

    def predict_classes(self, x: Any, **options: Any) -> Any:
        self._require_label_units()
        return super().predict_classes(x, **options)

    def predict_proba(self, x: Any, **options: Any) -> Any:
        self._require_label_units()
        return super().predict_proba(x, **options)

    def sample(self, count: int, *, label: ArrayLike | None = None, steps: int = 1000) -> FloatArray:
        """Return the visible means of `count` samples, after `steps` Gibbs steps and a top-down pass.

        `label` is one class, or one for each sample. With label units it defaults to uniformly random
        classes.
        """
        top, shape = self.layers[-1], self._get_sample_shape()
        hidden, clamped = top._sample_random_states(self, count), None
        if self.labels is not None or label is not None:
            clamped = self._require_label_units().weight.numpy()[self._get_label_indices(label, count)]
        step = partial(top._run_gibbs_step, clamped=clamped)
        hidden = run_chain(self, step, hidden, validate_integer("steps", steps) - 1)

        def run_top_down_pass() -> Value:
            mean: Value = top._compute_visible_means(convert_to_value(hidden))
            for index in reversed(range(len(self.layers) - 1)):
                mean = self._compute_visible_means(index, ops.bernoulli(mean))
            return mean

        return self._run_sampling(run_top_down_pass).reshape(-1, *shape)

    def classifier(self, classes: int | None = None) -> Sequential:
        """Return a new `Sequential` with copies of the recognition weights, which outputs class logits.

        With label units, `classes` defaults to their count, and the last layer is initialized from their
        weights.
        """
        if classes is None or (self.labels is not None and classes == self.labels.count):
            units = self._require_label_units()
            model = self._create_sequential(create_dense(units.weight.numpy().T, units.bias))
            model.classes = self.classes
            return model
        return super().classifier(classes)

    def _require_label_units(self) -> LabelUnits:
        if self.labels is None:
            raise ValueError(
                f"this {type(self).__name__} has no label units, since it was fitted with y=None or not at "
                "all: call fit(x, y)"
            )
        return self.labels

    def _get_label_indices(self, label: ArrayLike | None, count: int) -> Array | list[int]:
        classes = (
            list(range(self._require_label_units().count)) if self.classes is None else self.classes.tolist()
        )
        if label is None:
            return np.random.default_rng((self.seed, self.draws)).integers(len(classes), size=count)
        labels = np.ravel(label).tolist()
        if len(labels) not in (1, count) or not all(item in classes for item in labels):
            raise ValueError(
                f"label must be one of {classes}, or a sequence of {count} of them, got {label!r}"
            )
        return [classes.index(item) for item in labels]

    def _create_decoder(self, index: int) -> Dense:
        if index < len(self.generative):
            return create_dense(self.generative[index].weight, self.generative[index].bias)
        return super()._create_decoder(index)

    def _compute_visible_means(self, index: int, hidden: Value) -> Value:
        if index < len(self.generative):
            return self.layers[index]._visible_distribution.compute_mean(self.generative[index](hidden))
        return super()._compute_visible_means(index, hidden)

    def _get_learning_rule(self, stage: int | str | None = None) -> LearningRule:
        return LearningRule(super()._get_learning_rule(stage).stage, targets="optional", activation="softmax")

    def _create_default_optimizer(self, rule: LearningRule) -> Optimizer:
        if rule.stage != _UP_DOWN:
            return super()._create_default_optimizer(rule)
        return SGD(0.02 if self.layers[0].visible_units == "bernoulli" else 0.002)

    def _adapt_to_data(self, source: DataSource, schema: Schema, objective: Objective) -> Optimizer:
        assert objective.learning_rule is not None
        stage, lower_layer_count = objective.learning_rule.stage, len(self.layers) - 1
        self._record_attributes()
        if source.get_sample().target_paths and self.labels is None:
            self.labels = LabelUnits(count_classes(source, schema))
        if stage == _UP_DOWN and len(self.generative) < lower_layer_count:
            self.generative = [self._create_decoder(index) for index in range(lower_layer_count)]
        elif stage != _UP_DOWN and int(stage) < len(self.generative):
            self.generative = self.generative[: int(stage)]
        if stage == _UP_DOWN and self.dreams is None and not self.layers[-1].persistent:
            self.dreams = Dreams(self.layers[-1].hidden)
        for layer, generative_layer in zip(self.layers, self.generative, strict=False):
            generative_layer.penalty = layer.penalty
        return super()._adapt_to_data(source, schema, objective)

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult:
        top, labels = self.layers[-1], None
        if targets is not None:
            class_count, indices = self._require_label_units().count, flatten_labels(x, targets)
            require_trace().constrain_indices(indices, class_count, "labels")
            labels = indices[:, None] == np.arange(class_count)
        if rule.stage not in (_UP_DOWN, len(self.layers) - 1):
            return super()._trace_learning_step(rule, x, None)
        if labels is None and self.labels is not None:
            raise ValueError(
                f"this {type(self).__name__} has label units, so its top layer needs y, got y=None"
            )
        if rule.stage == _UP_DOWN:
            return self._compute_up_down_step(self.layers[0]._convert_to_visible(x), labels)
        visible = top._convert_to_visible(self._compute_features(x, len(self.layers) - 1))
        return top._compute_contrastive_divergence(visible, labels, self.labels, mean_field=top.mean_field)[0]

    def _compute_up_down_step(self, x: Value, labels: Value | None) -> StepResult:
        """Train the generative weights on a bottom-up pass, and recognition weights on a top-down pass."""
        *lower_layers, top = self.layers
        gradients: dict[Parameter, Value] = {}
        states, errors = x, []
        for index, (layer, generative_layer) in enumerate(zip(lower_layers, self.generative, strict=True)):
            upper_states = ops.bernoulli(layer._compute_hidden_means(states))
            prediction = self._compute_visible_means(index, upper_states)
            gradients |= _compute_delta_rule_gradients(
                upper_states, prediction, states, generative_layer.weight, generative_layer.bias
            )
            errors.append(compute_squared_distance(prediction, states))
            states = upper_states
        dreams = self.dreams.states if self.dreams is not None and require_trace().options.training else None
        result, states = top._compute_contrastive_divergence(
            states, labels, self.labels, mean_field=False, free_chains=dreams
        )
        for index, layer in reversed(list(enumerate(lower_layers))):
            lower_states = self._compute_visible_means(index, states)
            lower_states = ops.bernoulli(lower_states) if index else lower_states
            gradients |= _compute_delta_rule_gradients(
                lower_states,
                layer._compute_hidden_means(lower_states),
                states,
                layer.weight,
                layer.hidden_bias,
            )
            states = lower_states
        return StepResult(
            {"loss": [*errors, result.scores["loss"]][0]}, {**gradients, **(result.gradients or {})}
        )


def _compute_delta_rule_gradients(
    x: Value, prediction: Value, target: Value, weight: Parameter, bias: Parameter | None
) -> dict[Parameter, Value]:
    assert bias is not None
    gradients = compute_weight_gradients(x, (prediction - target) / x.shape[0])
    return {weight: gradients["weight"], bias: gradients["bias"]}
