"""Keeps the ranks of a process group in one state. Ranks with different settings would hang or diverge."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.config import is_builtin
from ..data.schema import Schema
from ..data.sources import compute_digest
from ..distributed.process_group import ProcessGroup
from ..graph.parameter import Parameter
from ..layers.base import Layer
from ..layers.encoder import _Encoder
from ..optimizers.attached import find_optimizers, get_step_counts, reserve_slots, set_step_counts
from .fit_config import FitConfig
from .state import TrainingProgress
from .update_plan import FitContext

_MAX_MESSAGE_VALUE_LENGTH = 400
# For the settings that are compared by checksum.
_ADVICE = {
    "data": "Give all ranks the same rows in the same order, such as by seeding what splits or shuffles "
    "them, or pass sharded=True if each rank has different rows",
    "Vocabulary or TableEncoder": "Create it from the same rows on all ranks: fit(x, y, loss=..., epochs=0) "
    "without comm fits a TableEncoder",
}


def merge_classes(group: ProcessGroup, schema: Schema) -> Schema | None:
    """Return `schema` with the classes of all shards, or None if it has them already."""
    if not group.is_sharded:
        return None
    shards = group.gather_shards(schema.classes)
    classes = {path: np.unique(np.concatenate([shard[path] for shard in shards])) for path in shards[0]}
    is_incomplete = any(len(labels) > len(schema.classes[path]) for path, labels in classes.items())
    return replace(schema, classes=classes) if is_incomplete else None


def synchronize_state(context: FitContext, config: FitConfig, epoch_count: int) -> None:
    """Check that all ranks have the same config, and give them the weights and training state of rank 0."""
    group, optimizer, state = config.step.group, config.step.optimizer, context.state
    if group.size == 1:
        return
    _require_same_config(context, config, epoch_count)
    parameters, optimizer_state = context.functions.model.parameters(), state.optimizer_state
    local_counts = optimizer_state.update_counts
    update_counts, progress, schedule_state, is_running, weight_totals = group.broadcast_object(
        (
            {
                name: local_counts[parameter]
                for name, parameter in parameters.items()
                if parameter in local_counts
            },
            state.progress,
            replace(state.schedule_state, schedule=None),
            state.schedule_state.schedule is optimizer.learning_rate,
            state.weight_totals,
        )
    )
    if group.rank:
        optimizer_state.reset_slots()
        progress = progress._replace(sums={})
    if group.is_sharded or progress.carried_state:  # an interrupted epoch cannot be divided from its middle
        progress = TrainingProgress(progress.step_count, progress.epoch_count)
    optimizer_state.set_update_counts({parameters[name]: count for name, count in update_counts.items()})
    state.restore_progress(
        progress, replace(schedule_state, schedule=optimizer.learning_rate if is_running else None)
    )
    state.set_weight_totals(weight_totals)
    rule = optimizer._get_rule()
    slot_counts = group.broadcast_object(
        {name: len(optimizer_state.list_slots(parameters[name], rule)) for name in update_counts}
    )
    for name, slot_count in slot_counts.items():
        _broadcast_parameters(group, optimizer_state.reserve_slots(parameters[name], slot_count))
    for attached in find_optimizers(context.functions.model).values():
        counts = group.broadcast_object(get_step_counts(attached, parameters))
        if group.rank:
            set_step_counts(attached, counts, parameters)
        _broadcast_parameters(group, reserve_slots(attached, counts, parameters))
    _synchronize_weights(context, group)


def _synchronize_weights(context: FitContext, group: ProcessGroup) -> None:
    """Give all ranks the parameters of rank 0 and, if those are averages, the trained weights behind them."""
    parameters, average = context.functions.model.parameters(), context.state.weight_average
    local_weights = average.get_trained_weights()
    names, update_count = group.broadcast_object(
        ([name for name, parameter in parameters.items() if parameter in local_weights], average.update_count)
    )
    _broadcast_parameters(group, parameters.values())
    trained_weights = {
        parameter: np.array(local_weights.get(parameter, parameter.memory), np.float32, order="C")
        for parameter in (parameters[name] for name in names)
    }
    for values in trained_weights.values():
        group.broadcast_array(values)
    average.set_trained_weights(trained_weights, update_count)


def _broadcast_parameters(group: ProcessGroup, parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        group.broadcast_array(parameter.memory)
        parameter.mark_modified()


def synchronize_after_callbacks(context: FitContext, config: FitConfig, has_set_weights: bool) -> None:
    """Callbacks may have done something different on each rank."""
    if any(config.step.group.all_gather(has_set_weights)):
        synchronize_state(context, config, 0)
    elif config.step.group.size > 1:
        _require_same_config(context, config, 0)


def synchronize_within_epoch(context: FitContext, config: FitConfig, has_set_weights: bool) -> None:
    """The same after step hooks. Each rank keeps its own progress through the epoch."""
    group = config.step.group
    if group.size > 1:
        _require_same_config(context, config, 0)
        if any(group.all_gather(has_set_weights)):
            _synchronize_weights(context, group)


def _require_same_config(context: FitContext, config: FitConfig, epoch_count: int) -> None:
    expected, *others = config.step.group.all_gather(
        _describe_config(context.functions.model, config, epoch_count)
    )
    for rank, actual in enumerate(others, 1):
        for name, value in expected.items():
            if actual[name] != value:
                values = (
                    f": {value} and {actual[name]}" if len(str(value)) < _MAX_MESSAGE_VALUE_LENGTH else ""
                )
                detail = f". {_ADVICE[name]}" if name in _ADVICE else values
                raise ValueError(f"the ranks 0 and {rank} differ in their {name}{detail}")


def _describe_config(model: Layer, config: FitConfig, epoch_count: int) -> dict[str, object]:
    step, trainable = config.step, model.trainable_parameters()
    sources = [config.source, *([config.validation.source] if config.validation else [])]
    layers = dict(model._iter_layers())
    encoders = [
        (layer._arguments, layer._get_settings()) for layer in layers.values() if isinstance(layer, _Encoder)
    ]
    return {
        "choice of sharded": step.group.is_sharded,
        "logged values": config.log_names,
        "kind of data": [source.row_count is None for source in sources],
        "data": None if step.group.is_sharded else list(map(compute_digest, sources)),
        "Vocabulary or TableEncoder": zlib.crc32(ascii(encoders).encode()),
        "columns": {str(key): names for key, names in config.schema.columns.items()},
        "classes": {path: labels.tolist() for path, labels in config.schema.classes.items()},
        "parameters": {
            name: (parameter.shape, name in trainable) for name, parameter in model.parameters().items()
        },
        "epochs": epoch_count,
        "batch_size": config.source.row_count and config.batch_size,
        "shuffle": config.shuffle,
        "ema_decay": step.ema_decay,
        "micro_batch_size": step.micro_batch_size,
        "optimizer": _describe_settings(step.optimizer),
        "optimizers in attributes": _describe_settings(find_optimizers(model)),
        "losses": _describe_settings([step.objective.step.output_specs, step.objective.loss_weights]),
        "class weights": {path: table.tolist() for path, table in config.class_weights.items()},
        "layers": list(layers),
        **{f"layer {name!r}": _describe_settings(layer) for name, layer in layers.items() if name},
    }


def _describe_settings(item: Any) -> object:
    """A custom object may hold anything, such as its rank, so only its class is compared."""
    if isinstance(item, bool | int | float | str | None):
        return item
    if isinstance(item, list | tuple | dict):
        return list(map(_describe_settings, item.items() if isinstance(item, dict) else item))
    if not is_builtin(item) or isinstance(item, _Encoder):
        return type(item).__name__
    settings = {
        name: _describe_settings(value)
        for name, value in sorted(item._get_settings().items())
        if name not in ("seed", "layers", *item._initializer_arguments)
        and not isinstance(value, Layer | Parameter)
    }
    return type(item).__name__, settings
