"""Greedy layer-wise pretraining (Hinton and Salakhutdinov 2006; Bengio and others 2007)."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .. import ops
from ..base.access import lock_parameters
from ..base.arguments import validate_integer
from ..base.arrays import FloatArray
from ..data.iterable_source import REITERABLE_ADVICE
from ..data.schema import Schema
from ..data.sources import DataSource
from ..graph.nodes import OwnerScope, Value
from ..layers.base import Layer, begin_build_transaction
from ..layers.dense import Dense
from ..layers.shaping import Flatten, Reshape
from ..layers.trace_context import get_trace_context
from ..objectives.learning_rule import LearningRule, StepResult
from ..objectives.objective import Objective
from ..optimizers.base import Optimizer
from ..sequential import Sequential
from ..training.history import History
from ..training.preparation import FitOptions, create_config
from .encoder_decoder import _EncoderDecoder
from .learner import _Learner


class Stack(_Learner):
    """RBMs or autoencoders, each of which trains on the features of the layers below it.

    >>> import fastnn as nn
    >>> (x, y), _ = nn.datasets.digits()
    >>> stack = nn.Stack(nn.RBM(48), nn.Autoencoder(24, corruption=0.2), seed=0)
    >>> list(stack.fit(x / 16, epochs=3, verbose=False))
    ['0/loss', '1/loss']
    >>> history = stack.classifier(10).fit(x / 16, y, loss="cross_entropy", verbose=False)
    """

    _untraced = _Learner._untraced | {"stages"}
    # The training stages so far: a layer index or "up-down", and the stage's first epoch.
    stages: Sequence[tuple[int | str, int]] = ()

    def __init__(self, *layers: _EncoderDecoder, seed: int | None = None) -> None:
        super().__init__(seed=seed)
        if not layers or not all(isinstance(layer, _EncoderDecoder) for layer in layers):
            raise TypeError(f"Stack takes RBMs and Autoencoders as separate arguments, got {layers}")
        for index, (lower_layer, upper_layer) in enumerate(pairwise(layers), 1):
            if (lower_layer.hidden_units, upper_layer.visible_units) == ("gaussian", "bernoulli"):
                raise ValueError(
                    f"layer {index} needs visible_units='gaussian', since layer {index - 1} has "
                    "Gaussian hidden units, got 'bernoulli'"
                )
        self.layers = list(layers)

    def forward(self, x: Value) -> Value:
        return self._compute_features(x, len(self.layers))

    @property
    def stage_epochs(self) -> dict[int | str, int]:
        """The completed epochs of each layer, by index, and of `up_down`."""
        counts: dict[int | str, int] = dict.fromkeys(range(len(self.layers)), 0)
        for (stage, start), (_, end) in pairwise([*self.stages, (0, self._training.progress.epoch_count)]):
            counts[stage] = counts.get(stage, 0) + end - start
        return counts

    @property
    def epochs_trained(self) -> int:
        """The number of epochs that every layer has completed."""
        return min(self.stage_epochs[index] for index in range(len(self.layers)))

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        layer: int | None = None,
        optimizer: Optimizer | Sequence[Optimizer | None] | None = None,
        **options: Any,
    ) -> History:
        """Train each layer for `epochs`, from the bottom up, or only the one at the index `layer`.

        Other options are those of `Model.fit` and apply to each layer, whose history keys are prefixed as in
        `"0/loss"`. Each layer starts with a copy of `optimizer`, with its entry if that is a list, or with
        its default. The epochs that a layer has beyond `epochs_trained` count towards `epochs`, so an
        interrupted fit can be resumed.
        """
        layer_count = len(self.layers)
        indices = (
            range(layer_count)
            if layer is None
            else [validate_integer("layer", layer, -layer_count, layer_count) % layer_count]
        )
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        if not isinstance(optimizer, Sequence) and len(indices) > 1:
            optimizers = [copy.deepcopy(optimizer) for _ in indices]
        if len(optimizers) != len(indices) or not all(
            isinstance(item, Optimizer | None) for item in optimizers
        ):
            raise TypeError(
                f"optimizer must be an Optimizer or a list of {len(indices)}, one per layer, got "
                f"{optimizer!r}"
            )
        self._resolve_objective(options.pop("loss", None))
        completed_epochs, history = self.stage_epochs, History()
        target_epochs = validate_integer("epochs", epochs, minimum=0) + min(
            completed_epochs[index] for index in indices
        )
        if len(indices) > 1:
            require_repeatable(x=x, validation=options.get("validation"))
            # Validate the data for the top layer before any update.
            with lock_parameters(self, "train"), begin_build_transaction(keep=False):
                inputs = self._read_training_inputs(
                    self._resolve_objective(self._get_learning_rule(layer_count - 1)), None, x, y
                )
                create_config(self._get_fit_context(), inputs, FitOptions(batch_size=1))
        for index, layer_optimizer in zip(indices, optimizers, strict=True):
            if completed_epochs[index] < target_epochs or not epochs:
                is_resumed = len(indices) > 1 and self._is_stage_in_progress(index)
                settings = {
                    "loss": self._get_learning_rule(index),
                    "optimizer": None if is_resumed else layer_optimizer,
                    **options,
                }
                layer_history = super().fit(
                    x, y, epochs=max(target_epochs - completed_epochs[index], 0), **settings
                )
                history |= {f"{index}/{name}": values for name, values in layer_history.items()}
        return history

    def _is_stage_in_progress(self, stage: int) -> bool:
        """Return whether `stage` has started, and is the most recent stage."""
        progress = self._training.progress
        return (
            bool(self.stages)
            and self.stages[-1][0] == stage
            and (progress.epoch_count, progress.completed_row_count) > (self.stages[-1][1], 0)
        )

    def transform(self, x: object) -> FloatArray:
        """Return the hidden means of the top layer."""
        return self._map_batches(x, self._compute_features, len(self.layers))

    def reconstruct(self, x: object) -> FloatArray:
        """Return the reconstruction of `x` by a bottom-up and a top-down pass, without sampling."""
        return self._map_batches(x, self._compute_reconstruction)

    def classifier(self, classes: int) -> Sequential:
        """Return a new `Sequential` with copies of the encoders, followed by `classes` logits."""
        return self._create_sequential(Dense(validate_integer("classes", classes), initializer="glorot"))

    def unrolled(self) -> Sequential:
        """Return a new deep autoencoder: a `Sequential` of copies of the encoders, then of the decoders.

        Fine-tune it with `fit(x, x)`, using the loss `"binary_cross_entropy"` for Bernoulli visible units and
        `"mse"` otherwise.
        """
        shape, layers = self._get_sample_shape(), []
        for index, layer in reversed(list(enumerate(self.layers))):
            reshape_layers = [Reshape(shape)] if index == 0 and len(shape) > 1 else []
            layers += [
                self._create_decoder(index),
                *reshape_layers,
                *layer._visible_distribution.create_activation_layers(),
            ]
        return self._create_sequential(*layers)

    def _create_sequential(self, *output_layers: Layer) -> Sequential:
        with lock_parameters(self, "read"):
            input_layers = [Flatten()] if len(self._get_sample_shape()) > 1 else []
            model = Sequential(
                *input_layers,
                *(sublayer for layer in self.layers for sublayer in layer._create_encoder()),
                *output_layers,
                seed=self.seed,
            )
        model._training.set_schema(replace(self._training.schema, classes={}))
        return model

    def _create_decoder(self, index: int) -> Dense:
        return self.layers[index]._create_decoder()

    def _compute_visible_means(self, index: int, hidden: Value) -> Value:
        return self.layers[index]._compute_visible_means(hidden)

    def _compute_features(self, x: Value, layer_count: int) -> Value:
        """Return the hidden means after the first `layer_count` layers."""
        for layer in self.layers[:layer_count]:
            if not layer._has_input_shape:
                layer._build_for_shape(x.shape[1:])
            with OwnerScope(layer):
                x = get_trace_context().outputs[layer] = layer._compute_hidden_means(x)
        return x

    def _compute_reconstruction(self, x: Value) -> Value:
        value = self._compute_features(x, len(self.layers))
        for index in reversed(range(len(self.layers))):
            value = self._compute_visible_means(index, value)
        return value.view(x.shape)

    def _get_learning_rule(self, stage: int | str | None = None) -> LearningRule:
        """Return the rule of `stage`, which defaults to the stage of the last `fit`."""
        previous_rule = self._training.objective.learning_rule
        return LearningRule(stage if stage is not None else previous_rule.stage if previous_rule else 0)

    def _adapt_to_data(self, source: DataSource, schema: Schema, objective: Objective) -> Optimizer:
        assert objective.learning_rule is not None
        if not self.stages or self.stages[-1][0] != objective.learning_rule.stage:
            self._record_attributes()
            self.stages = [*self.stages, (objective.learning_rule.stage, self._training.progress.epoch_count)]
        return super()._adapt_to_data(source, schema, objective)

    def _create_default_optimizer(self, rule: LearningRule) -> Optimizer:
        return self.layers[int(rule.stage)]._create_default_optimizer(rule)

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult:
        layer = self.layers[index := int(rule.stage)]
        result = layer._compute_step(
            ops.stop_gradient(self._compute_features(x, index)) if index else layer._convert_to_visible(x)
        )
        return StepResult({"loss": result.scores["loss"]}, result.gradients, has_outputs=False)


def require_repeatable(**sources: object) -> None:
    for name, source in sources.items():
        if isinstance(source, Iterator):
            raise ValueError(
                f"{name} is an iterator ({type(source).__name__}), which the first layer would exhaust. "
                f"{REITERABLE_ADVICE}"
            )
