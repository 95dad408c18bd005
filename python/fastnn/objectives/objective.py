"""What a model is trained and evaluated by: a training step, and metrics for each output."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..base.arguments import validate_float
from ..base.config import compute_fingerprint
from ..base.trees import Path, flatten_tree, format_path, is_container
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from ..data.reader import DataReader, InputConsumer, TargetFormat
from ..data.schema import Schema
from ..distributed.process_group import ProcessGroup
from ..graph.trace import TraceOptions
from .custom_step import CustomStep
from .learning_rule import LearningRule
from .losses import convert_to_loss
from .metric_names import convert_to_metrics
from .metrics import Metric
from .regression_metrics import REGRESSION_METRICS, find_offset
from .step import StepGraph, TracedBatch, TrainStep, lookup_setting
from .supervised_step import NO_LOSS_MESSAGE, SupervisedStep, format_paths
from .targets import OutputSpec

_REGRESSION_NAMES = frozenset(metric.name for metric in REGRESSION_METRICS)
_PLAIN_TARGETS = TargetFormat()


@dataclass(frozen=True)
class Objective:
    """`metrics` and `offsets` are by output path. The empty path applies to all outputs."""

    step: TrainStep = field(default_factory=SupervisedStep)
    metrics: Mapping[Path, tuple[Metric, ...]] = field(default_factory=dict)
    offsets: Mapping[Path, tuple[float, ...]] = field(default_factory=dict)  # see `OutputBatch.offset`

    @property
    def learning_rule(self) -> LearningRule | None:
        return self.step if isinstance(self.step, LearningRule) else None

    @property
    def is_custom(self) -> bool:
        """Whether the step is the model's own `train_step`."""
        return isinstance(self.step, CustomStep)

    def adapt_options(self, options: TraceOptions) -> TraceOptions:
        """In `train_step`, as under `jit`, only `value_and_grad` selects training mode."""
        if not self.is_custom:
            return options
        return replace(options, training=False, is_step=True, applies_updates=options.training)

    @property
    def loss_weights(self) -> Mapping[Path, float]:
        return self.step.loss_weights if isinstance(self.step, SupervisedStep) else {}

    @cached_property
    def key(self) -> object:
        """Compares equal for objectives that trace alike.

        It is cached, so use `copy` after user code has run.
        """
        return compute_fingerprint([self.step.output_specs, self.loss_weights, self.metrics, self.offsets])

    @property
    def callees(self) -> object:
        """The objects whose code runs when the objective is traced."""
        return self.step.output_specs, self.metrics

    def copy(self) -> Objective:
        return Objective(self.step, self.metrics, self.offsets)

    def merge_arguments(self, loss: Any = None, loss_weights: Any = None, metrics: Any = None) -> Objective:
        """Return a copy with those arguments of `fit` that are not None."""
        step = self.step
        if loss is not None or loss_weights is not None:
            previous = step if isinstance(step, SupervisedStep) else SupervisedStep()
            losses = {path: convert_to_loss(item) for path, item in flatten_tree(loss, is_container).items()}
            weights = {
                path: validate_float(format_path("loss_weights", path), item, 0)
                for path, item in flatten_tree(loss_weights, is_container).items()
            }
            step = SupervisedStep(
                previous.losses if loss is None else losses,
                previous.loss_weights if loss_weights is None else weights,
            )
        return Objective(step, self.metrics if metrics is None else convert_to_metrics(metrics))

    def add_offsets(self, sample: ArraySource, group: ProcessGroup) -> Objective:
        """Return a copy with the offsets that its regression metrics need for the targets in `sample`."""
        offsets = {
            path: find_offset(sample.columns[ColumnKey("y", path)].values)
            for path in sample.target_paths
            if any(metric.name in _REGRESSION_NAMES for metric in self.get_metrics(path))
        }
        if not (offsets := group.all_gather(offsets)[0]):
            return self
        return replace(self, offsets={path: offset for path, offset in offsets.items() if offset})

    def get_metrics(self, path: Path) -> tuple[Metric, ...]:
        return lookup_setting(self.metrics, path) or ()

    def find_output_spec(self, path: Path) -> OutputSpec | None:
        return lookup_setting(self.step.output_specs, path)

    def get_output_spec(self, path: Path) -> OutputSpec:
        if (spec := self.find_output_spec(path)) is None:
            losses = format_paths("loss", self.step.output_specs)
            raise ValueError(f"{format_path('y', path)} has no loss: {losses} are given")
        return spec

    def create_reader(self, schema: Schema, consumer: InputConsumer, name_prefix: str = "") -> DataReader:
        mode = self.step.target_mode
        return DataReader(
            schema,
            consumer,
            name_prefix=name_prefix,
            get_target_format=None if mode == "ignored" else self._get_target_format,
            requires_targets=mode == "needed",
        )

    def _get_target_format(self, path: Path) -> TargetFormat:
        if not self.step.output_specs:
            raise ValueError(NO_LOSS_MESSAGE)
        spec = self.find_output_spec(path)
        if spec is not None and spec.embeds_targets:
            return TargetFormat(is_input=True)
        if spec is None or (not spec.pads_targets and spec.ignore_label is None):
            return _PLAIN_TARGETS
        return TargetFormat(spec.pads_targets, spec.ignore_label)

    def trace_step(self, batch: TracedBatch) -> StepGraph:
        return self.step.trace_step(batch, self.metrics, self.offsets)
