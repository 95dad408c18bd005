"""The training step of a model that defines its own learning algorithm, such as an RBM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from .. import ops
from ..base.config import Configured
from ..base.trees import Path
from ..data.keys import INPUT_KEY, TARGET_KEY
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..ops.calling import convert_to_value
from ..ops.losses import is_label_shape
from .activations import Activation
from .metrics import Metric
from .reducers import MEAN
from .step import StepGraph, TargetMode, TracedBatch
from .targets import OutputBatch, OutputSpec, Targets


@dataclass(frozen=True)
class StepResult:
    """What a learning algorithm computes from one batch."""

    # The values to log, each a mean or a number for each row. One is named "loss".
    scores: Mapping[str, Value]
    # The gradients for the optimizer. None selects those of the loss.
    gradients: Mapping[Parameter, Value] | None = None
    # Whether the model's outputs are meaningful at this stage. If not, its metrics are NaN.
    has_outputs: bool = True


class Learner(Protocol):
    """A model that trains by a `LearningRule`."""

    def _trace_learning_step(self, rule: LearningRule, x: Value, targets: Value | None) -> StepResult: ...


class LearningRule(Configured):
    """A `TrainStep` that delegates to the model, and tells it the `stage` of its training."""

    is_regression = False
    pads_targets = False
    embeds_targets = False
    ignore_label = None

    def __init__(
        self, stage: int | str = 0, *, targets: TargetMode = "ignored", activation: Activation = None
    ) -> None:
        self.stage = stage
        self.targets = targets
        self.activation = activation

    @property
    def target_mode(self) -> TargetMode:
        return self.targets

    @property
    def output_specs(self) -> Mapping[Path, OutputSpec]:
        return {(): self}

    def check_targets(self, targets: Targets) -> None:
        """The model constrains its labels while it is traced, and takes no other targets."""

    def trace_step(
        self,
        batch: TracedBatch,
        metrics: Mapping[Path, Sequence[Metric]],
        offsets: Mapping[Path, tuple[float, ...]],
    ) -> StepGraph:
        targets = batch.inputs.get(TARGET_KEY)
        result = cast(Learner, batch.layer)._trace_learning_step(self, batch.inputs[INPUT_KEY], targets)
        graph = StepGraph(batch, loss_weights={"loss": 1.0}, explicit_gradients=result.gradients)
        means = {name: ops.mean(scores) for name, scores in result.scores.items()}
        row_count = batch.count_rows()
        for name, mean in means.items():
            graph.add_log(name, MEAN, [mean, row_count])
        if result.gradients is None:
            graph.loss_terms.append((means["loss"], row_count))
        if targets is None:
            return graph
        if self.activation and is_label_shape(batch.outputs.shape, targets.shape):
            graph.label_paths.add(())
        if result.has_outputs:
            graph.add_metrics((), OutputBatch(batch.outputs, targets, None, self), metrics.get((), ()))
        else:
            for metric in metrics.get((), ()):
                graph.add_log(metric.name, MEAN, [convert_to_value(math.nan)])
        return graph
