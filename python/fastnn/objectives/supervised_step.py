"""The default training step: a weighted sum of one loss for each output, and of the layers' penalties."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .. import ops
from ..base.trees import Path, flatten_tree, format_path
from ..data.keys import ColumnKey
from ..graph.nodes import OwnerScope, Value
from ..graph.sizes import has_ragged_rows, is_ragged
from ..graph.trace import require_trace
from ..layers.trace_context import get_trace_context
from ..ops.activations import SOFTMAX
from ..ops.embedding import look_up_rows
from ..ops.losses import (
    attach_inverse_mean_weight,
    broadcast_weights,
    ensure_last_axis,
    get_positions,
    get_total_weight,
    has_labels,
    is_label_shape,
    pair_targets,
)
from ..ops.reduction import create_filled
from .activations import require_feature_axis
from .augmentation import augment_targets
from .losses import Loss
from .metrics import Metric
from .reducers import MEAN
from .step import StepGraph, TargetMode, TracedBatch, format_log_prefix, lookup_setting, mask_ignored
from .targets import OutputBatch

NO_LOSS_MESSAGE = (
    "loss is None, and the model has no loss yet: pass one, such as loss='cross_entropy' or 'mse'"
)


@dataclass(frozen=True)
class SupervisedStep:
    """A loss and a loss weight by output path. The empty path applies to all outputs."""

    losses: Mapping[Path, Loss] = field(default_factory=dict)
    loss_weights: Mapping[Path, float] = field(default_factory=dict)

    @property
    def target_mode(self) -> TargetMode:
        """A model whose layers add all of its loss needs no targets."""
        return "needed" if self.losses else "optional"

    @property
    def output_specs(self) -> Mapping[Path, Loss]:
        return self.losses

    def trace_step(
        self,
        batch: TracedBatch,
        metrics: Mapping[Path, Sequence[Metric]],
        offsets: Mapping[Path, tuple[float, ...]],
    ) -> StepGraph:
        context = get_trace_context()
        if not self.losses and not context.loss_terms:
            raise ValueError(NO_LOSS_MESSAGE)
        outputs, graph = flatten_tree(batch.outputs), StepGraph(batch)
        self._check_paths(outputs, batch.data.target_paths, metrics)
        penalties = context.compute_named_penalties()
        for path, output in outputs.items():
            if (loss := lookup_setting(self.losses, path)) is None:
                continue
            weight_key = batch.data.find_weight_key(path)
            weights = None if weight_key is None else batch.inputs[weight_key]
            targets = batch.inputs[ColumnKey("y", path)]
            if loss.embeds_targets:
                targets = _embed_targets(batch, path, targets)
            output_batch = OutputBatch(output, targets, weights, loss, offsets.get(path))
            try:
                output_batch = self._add_loss_term(graph, path, loss, output_batch, bool(penalties))
                graph.add_metrics(path, output_batch, lookup_setting(metrics, path) or ())
            except ValueError as error:
                if not path:
                    raise
                raise ValueError(f"for {format_path('y', path)}: {error}") from error
        for name, penalty in penalties.items():
            graph.loss_weights[name] = 1.0
            graph.add_log(name, MEAN, [penalty, batch.count_rows()])
        return graph

    def _add_loss_term(
        self, graph: StepGraph, path: Path, loss: Loss, batch: OutputBatch, has_penalty: bool
    ) -> OutputBatch:
        """Add the loss of one output to `graph`, and return `batch` with its targets augmented."""
        loss_weight = lookup_setting(self.loss_weights, path)
        is_total = loss_weight is None and not has_penalty
        name = f"{format_log_prefix(path)}loss" if path or is_total else "data_loss"
        augmented = augment_targets(batch)
        mean, total_weight = _log_loss(graph, name, path, loss, augmented)
        graph.loss_weights[name] = 1.0 if loss_weight is None else loss_weight
        has_weights = batch.weights is not None or path in graph.batch.class_weighted_paths
        if has_weights and require_trace().options.training:
            mean, total_weight = _rescale_to_mean_weight(path, batch, mean, total_weight)
        graph.loss_terms.append((mean * graph.loss_weights[name], total_weight))
        return augmented

    def _check_paths(
        self, output_paths: Collection[Path], target_paths: Collection[Path], metrics: Mapping[Path, object]
    ) -> None:
        """Raise unless every setting applies to an output, and the targets match the outputs with a loss."""
        scored_paths = [path for path in output_paths if lookup_setting(self.losses, path) is not None]
        arguments: list[tuple[str, Mapping[Path, object], Collection[Path]]] = [
            ("loss", self.losses, output_paths),
            ("loss_weights", self.loss_weights, scored_paths),
            ("metrics", metrics, scored_paths),
        ]
        for name, settings, paths in arguments:
            for key, setting in settings.items():
                if setting != () and not any(path[: len(key)] == key for path in paths):
                    raise ValueError(
                        f"{format_path(name, key)} is for no output with a loss: the model returns "
                        f"{format_paths('outputs', output_paths)}"
                    )
        if set(scored_paths) != set(target_paths):
            raise ValueError(
                f"the outputs that have a loss need the targets {format_paths('y', scored_paths)}, got "
                f"{format_paths('y', target_paths)}"
            )


def format_paths(name: str, paths: Iterable[Path]) -> str:
    return ", ".join(format_path(name, path) for path in paths)


def _embed_targets(batch: TracedBatch, path: Path, targets: Value) -> Value:
    if path or not isinstance(batch.data.input_structure, str):
        raise ValueError(
            "a contrastive loss needs a model with one input and one output, got "
            f"{', '.join(map(str, batch.inputs))}"
        )
    try:
        embeddings: Value = batch.layer(targets)
    except ValueError as error:
        raise ValueError(f"with a contrastive loss, y must hold inputs like x: {error}") from error
    return embeddings


def _log_loss(graph: StepGraph, name: str, path: Path, loss: Loss, batch: OutputBatch) -> tuple[Value, Value]:
    """Log the weighted mean of `loss`, and return it with its total weight."""
    outputs, targets = batch.outputs, batch.targets
    require_feature_axis(outputs.shape, is_ragged(outputs.shape[-1]))
    softmax = outputs.get_producer(SOFTMAX)
    if softmax is not None and require_trace().options.training and softmax.outputs["y"].shape[-1] == 1:
        raise ValueError(
            f"the model ends in a Softmax over the shape {softmax.outputs['y'].shape}, which gives 1 for "
            "every input: use Sigmoid for one unit, or a unit for each class"
        )
    with OwnerScope(name):
        if is_label_shape(outputs.shape, targets.shape):
            graph.label_paths.add(path)
        mean, total_weight = _compute_loss(graph, path, loss, batch)
        if batch.mixture is not None:  # both batches have the same weights, in different rows
            fraction, partners = batch.mixture
            mean = fraction * mean + (1 - fraction) * _compute_loss(graph, path, loss, partners)[0]
        graph.add_log(name, MEAN, [mean, total_weight])
    return mean, total_weight


def _compute_loss(graph: StepGraph, path: Path, loss: Loss, batch: OutputBatch) -> tuple[Value, Value]:
    """Return the weighted mean of `loss`, and its total weight."""
    outputs, targets, weights = batch.outputs, batch.targets, batch.weights
    if (unscaled := get_trace_context().scaled_outputs.get(outputs.root)) is not None:
        if loss.activation is not None:
            raise ValueError(f"ScaleTargets is for regression, but {type(loss).__name__} scores classes")
        layer, outputs = unscaled
        paired_targets = pair_targets("ScaleTargets", outputs, targets)[1]
        targets = layer._standardize_values(paired_targets, weights).view(targets.shape)
    if path in graph.batch.class_weighted_paths:
        weights = _apply_class_weights(path, batch)
    mean = loss(outputs, targets, weights)
    if not isinstance(mean, Value) or mean.ndim:
        raise TypeError(f"{type(loss).__name__} must return a scalar, got {mean!r}")
    return mean, get_total_weight(mean, outputs)


def _rescale_to_mean_weight(path: Path, batch: OutputBatch, mean: Value, total: Value) -> tuple[Value, Value]:
    """Divide a batch's loss by its row count times the data set's mean row weight, and not by `total`.

    Return a value with that gradient, and the row count. `batch` has the targets before any augmentation.
    """
    positions, row_count = (
        get_positions(total, batch.outputs),
        ops.sum(create_filled(batch.outputs.shape[:1], 1.0)),
    )
    has_equal_rows = batch.spec.ignore_label is None and not has_ragged_rows(positions)
    key = ColumnKey("inverse_target_weight" if has_equal_rows else "inverse_row_weight", path)
    inverse_mean = require_trace().add_input(key, (1,)).view(())
    if has_equal_rows and mean.node is not None and "total" in mean.node.outputs:
        return attach_inverse_mean_weight(mean, inverse_mean), row_count
    divisor = ops.sum(create_filled(positions, 1.0)) if has_equal_rows else row_count
    if batch.spec.ignore_label is not None:  # a crop or a custom loss may score fewer positions
        divisor = (
            divisor
            * ops.sum(create_filled(positions, 1.0))
            / ops.sum(create_filled(batch.targets.shape, 1.0))
        )
    return mean * ops.stop_gradient(total * inverse_mean / divisor), row_count


def _apply_class_weights(path: Path, batch: OutputBatch) -> Value:
    """Return each target's sample weight times the weight of its class."""
    batch = mask_ignored(batch)
    outputs = ensure_last_axis(batch.outputs)
    class_count = max(int(outputs.shape[-1]), 2)
    if batch.spec.activation == "sigmoid":
        labels = pair_targets("class_weight", outputs, batch.targets)[1]
        require_trace().constrain_indices(labels, 2, "labels")
    else:
        labels = (
            batch.targets if has_labels("class_weight", outputs, batch.targets) else ops.argmax(batch.targets)
        )
    table = require_trace().add_input(ColumnKey("class_weight", path), (class_count, 1))
    weights = look_up_rows(labels, table).view(outputs.shape[:-1])
    return weights if batch.weights is None else weights * broadcast_weights(batch.weights, weights.shape)
