"""The interface between the training loop and the computation that it repeats."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, Protocol

from .. import ops
from ..base.trees import Path
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from ..distributed.process_group import ProcessGroup
from ..graph.differentiate import compute_gradients
from ..graph.nodes import OwnerScope, Value
from ..graph.parameter import Parameter
from ..graph.trace import require_trace
from ..layers.base import Layer
from ..layers.trace_context import get_trace_context
from ..ops.losses import drop_ignored
from .metrics import Metric
from .reducers import LogLayout, Reducer
from .targets import OutputBatch, OutputSpec

type TargetMode = Literal["needed", "optional", "ignored"]


@dataclass(frozen=True, eq=False)
class TracedBatch:
    """A batch in the current trace, after the model's forward pass."""

    layer: Layer
    data: ArraySource
    inputs: Mapping[ColumnKey, Value]
    outputs: Any  # a value, or a tuple or dict of values
    class_weighted_paths: Collection[Path] = ()  # the outputs that take a table of class weights as an input

    def count_rows(self, term: Value | None = None) -> Value:
        """Return the number of rows, or of the other items that `term` is a mean over."""
        shape = next(iter(self.inputs.values())).shape[:1]
        if term is not None:
            shape = get_trace_context().reduction_shapes.get(term.root, shape)
        return ops.sum(ops.broadcast_to(1.0, shape))


@dataclass(eq=False)
class StepGraph:
    """The logged values and loss terms that a `TrainStep` adds to a trace."""

    batch: TracedBatch
    results: list[Value] = field(default_factory=list)  # the statistics of all logged values
    label_paths: set[Path] = field(default_factory=set)  # the outputs whose targets are class labels
    loss_weights: dict[str, float] = field(default_factory=dict)  # by logged name
    loss_terms: list[tuple[Value, Value]] = field(default_factory=list)  # each mean, and its total weight
    explicit_gradients: Mapping[Parameter, Value] | None = None  # replace those of the loss terms
    _entries: dict[str, tuple[Reducer, range]] = field(default_factory=dict)

    @property
    def layout(self) -> LogLayout:
        return LogLayout(self._entries, self.loss_weights)

    def add_log(self, name: str, reducer: Reducer, statistics: Sequence[Value]) -> None:
        if name in self._entries:
            raise ValueError(f"two logged values would be named {name!r}: rename an output or a metric")
        self._entries[name] = (reducer, range(len(self.results), len(self.results) + len(statistics)))
        self.results += statistics

    def add_metrics(self, path: Path, batch: OutputBatch, metrics: Sequence[Metric]) -> None:
        if metrics and batch.spec.pads_targets:
            raise ValueError(
                f"the metrics {[metric.name for metric in metrics]} compare step by step, which CTC's "
                "targets do not allow: score predict_classes instead"
            )
        for metric in metrics:
            if self.batch.data.find_weight_key(path) is not None:
                metric._require_weight_support()
            with OwnerScope(name := format_log_prefix(path) + metric.name):
                self.add_log(name, metric, metric._trace_statistics(mask_ignored(batch)))

    def list_loss_terms(self) -> list[tuple[Value, Value]]:
        """Return `loss_terms`, followed by those that layers have added."""
        layer_terms = [(term, self.batch.count_rows(term)) for term in get_trace_context().loss_terms]
        return [*self.loss_terms, *layer_terms]

    def compute_gradients(
        self, parameters: Sequence[Parameter], group: ProcessGroup, *, includes_weight_penalties: bool
    ) -> dict[Parameter, Value]:
        """Return the gradient of each parameter that the loss depends on. A penalty alone gives none."""
        context = get_trace_context()
        gradients: Mapping[Parameter, Value] = differentiate_sum(
            group.scale_loss_terms(self.list_loss_terms()), parameters
        )
        if (explicit := self.explicit_gradients) is not None:
            gradients = {parameter: explicit[parameter] for parameter in parameters if parameter in explicit}
        gradients = group.all_reduce_gradients(gradients)
        penalties = differentiate_sum(
            context.compute_weight_penalties() if includes_weight_penalties else (), parameters
        )
        return {
            parameter: gradient + penalties[parameter] if parameter in penalties else gradient
            for parameter, gradient in gradients.items()
        }


class TrainStep(Protocol):
    """Computes the loss of a batch. `SupervisedStep` is the default, and `LearningRule` the alternative."""

    @property
    def target_mode(self) -> TargetMode: ...

    @property
    def output_specs(self) -> Mapping[Path, OutputSpec]:
        """By output path. The empty path applies to all outputs."""

    def trace_step(
        self,
        batch: TracedBatch,
        metrics: Mapping[Path, Sequence[Metric]],
        offsets: Mapping[Path, tuple[float, ...]],
    ) -> StepGraph: ...


def differentiate_sum(terms: Sequence[Value], parameters: Sequence[Parameter]) -> dict[Parameter, Value]:
    if not terms:
        return {}
    gradients = compute_gradients(
        reduce(ops.add, terms), list(map(require_trace().convert_to_value, parameters))
    )
    pairs = zip(parameters, gradients, strict=True)
    return {parameter: gradient for parameter, gradient in pairs if gradient is not None}


def mask_ignored(batch: OutputBatch) -> OutputBatch:
    """Return `batch` with a weight of zero and a valid label for each ignored target."""
    if batch.spec.ignore_label is None:
        return batch
    targets, weights = drop_ignored(
        batch.outputs,
        batch.targets,
        batch.weights,
        batch.spec.ignore_label,
        are_class_indices=batch.spec.activation == "softmax",
    )
    return replace(batch, targets=targets, weights=weights)


def lookup_setting[Setting](settings: Mapping[Path, Setting], path: Path) -> Setting | None:
    """Return the setting of the output at `path`, or else that of the closest group that contains it."""
    return settings.get(path) if path in settings or not path else lookup_setting(settings, path[:-1])


def format_log_prefix(path: Path) -> str:
    return "output_" * any(isinstance(key, int) for key in path[:1]) + "".join(f"{key}_" for key in path)
