"""The training step of a model that overrides `Model.train_step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

from .. import ops
from ..base.config import get_signature
from ..base.trees import Path, flatten_tree, format_path
from ..data.keys import ColumnKey
from ..graph.nodes import Operand, Value
from ..graph.parameter import Parameter
from ..graph.trace import require_trace
from ..layers.trace_context import get_trace_context
from ..ops.losses import is_label_shape
from .augmentation import reject_untransformed_targets
from .learning_rule import LearningRule
from .metrics import Metric
from .reducers import MEAN
from .step import StepGraph, TracedBatch, lookup_setting
from .targets import OutputBatch

_OPTION_NAMES = ("sample_weight", "training")


class SteppedModel(Protocol):
    train_step: Callable[..., object]

    def _get_seeded_parameters(self) -> dict[str, Parameter]: ...

    def _seed_parameters(self, seeded_parameters: set[Parameter]) -> None: ...


class CustomStep(LearningRule):
    """A `TrainStep` that calls the model's `train_step`, which applies its own updates.

    The batch has had no forward pass, since `forward` need not accept `x`: that of a GAN takes noise.
    """

    @classmethod
    def from_method(cls, train_step: Callable[..., object]) -> CustomStep:
        parameters = get_signature(train_step).parameters
        data_parameters = [item for name, item in parameters.items() if name not in _OPTION_NAMES]
        if len(data_parameters) not in (1, 2):
            raise TypeError(
                f"train_step must take x, and may take y, sample_weight and training, got {list(parameters)}"
            )
        if len(data_parameters) == 1:
            return cls(targets="ignored")
        return cls(targets="needed" if data_parameters[1].default is data_parameters[1].empty else "optional")

    def trace_step(
        self,
        batch: TracedBatch,
        metrics: Mapping[Path, Sequence[Metric]],
        offsets: Mapping[Path, tuple[float, ...]],
    ) -> StepGraph:
        model, x = cast(SteppedModel, batch.layer), batch.data.arrange_inputs(dict(batch.inputs))
        targets = _arrange_columns(batch, "y")
        seeded_parameters = set(model._get_seeded_parameters().values())
        try:
            # Without metrics, the targets stand for the outputs that they would be compared with.
            graph = StepGraph(
                replace(batch, outputs=_trace_outputs(batch, x) if any(metrics.values()) else targets)
            )
            arguments = (x,) if targets is None else (x, targets)
            _add_logs(graph, model.train_step(*arguments, **_select_options(model, batch)))
        finally:
            model._seed_parameters(seeded_parameters)
        for path in batch.data.target_paths:
            reject_untransformed_targets(graph.results, batch.inputs[ColumnKey("y", path)])
        if any(metrics.values()):
            self._add_metrics(graph, metrics, offsets)
        return graph

    def _add_metrics(
        self,
        graph: StepGraph,
        metrics: Mapping[Path, Sequence[Metric]],
        offsets: Mapping[Path, tuple[float, ...]],
    ) -> None:
        batch, outputs = graph.batch, flatten_tree(graph.batch.outputs)
        if not batch.data.target_paths or not outputs.keys() >= set(batch.data.target_paths):
            raise ValueError(
                f"metrics compare the model's outputs {[format_path('outputs', path) for path in outputs]} "
                f"with y, got {[format_path('y', path) for path in batch.data.target_paths]}. To log "
                "another value, return it from train_step"
            )
        for path in batch.data.target_paths:
            targets, weight_key = batch.inputs[ColumnKey("y", path)], batch.data.find_weight_key(path)
            if is_label_shape(outputs[path].shape, targets.shape):
                graph.label_paths.add(path)
            weights = None if weight_key is None else batch.inputs[weight_key]
            output_batch = OutputBatch(outputs[path], targets, weights, self, offsets.get(path))
            graph.add_metrics(path, output_batch, lookup_setting(metrics, path) or ())


def _trace_outputs(batch: TracedBatch, x: object) -> object:
    """Trace the forward pass of the metrics, which must not affect training."""
    with require_trace().borrow_random_streams():
        outputs = batch.layer(x)
    get_trace_context().statistics_inputs.clear()
    return outputs


def _select_options(model: SteppedModel, batch: TracedBatch) -> dict[str, object]:
    """Return the keyword arguments that `train_step` declares."""
    names, weights = get_signature(model.train_step).parameters, _arrange_columns(batch, "sample_weight")
    if weights is not None and "sample_weight" not in names:
        raise ValueError(
            f"the data has sample weights, but train_step takes only {list(names)}: add sample_weight"
        )
    options = {"sample_weight": weights, "training": require_trace().options.applies_updates}
    return {name: value for name, value in options.items() if name in names}


def _arrange_columns(batch: TracedBatch, role: str) -> Any:
    return _nest_values({key.path: value for key, value in batch.inputs.items() if key.role == role})


def _nest_values(values: Mapping[Path, Value]) -> Any:
    """Return the tuples and dicts that have `values` at their paths, or None if there are none."""
    if not values or () in values:
        return values.get(())
    children = {
        key: _nest_values({path[1:]: value for path, value in values.items() if path[0] == key})
        for key, *_ in values
    }
    indices = [key for key in children if isinstance(key, int)]
    return tuple(map(children.get, range(max(indices) + 1))) if len(indices) == len(children) else children


def _add_logs(graph: StepGraph, result: object) -> None:
    """Log the mean of each value. The loss is the one named so, or else the sum of all that end in "loss"."""
    logs: Mapping[Any, Any] = result if isinstance(result, Mapping) else {"loss": result}
    if not all(
        isinstance(name, str) and isinstance(value, Operand | float | int) for name, value in logs.items()
    ):
        raise TypeError(f"train_step must return its loss, or a dict of values by name, got {result!r:.120}")
    loss_names = ["loss"] if "loss" in logs else [name for name in logs if name.endswith("loss")]
    if not loss_names:
        raise ValueError(f"train_step must return a value whose name is or ends in 'loss', got {list(logs)}")
    graph.loss_weights |= dict.fromkeys(loss_names, 1.0)
    row_count = graph.batch.count_rows()
    for name, value in logs.items():
        graph.add_log(name, MEAN, [ops.mean(value), row_count])
