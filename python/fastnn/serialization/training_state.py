"""A model's training state as a part of its file. See docs/model-files.md."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import FloatArray
from ..base.config import is_builtin, is_fastnn_class
from ..base.encoding import Decoder, Encoder, require_type
from ..base.trees import Path
from ..data.images import ImageFormat
from ..data.keys import ColumnKey
from ..data.labels import validate_classes
from ..data.schema import Schema
from ..graph.parameter import Parameter
from ..objectives.learning_rule import LearningRule
from ..objectives.losses import Loss, _FunctionLoss
from ..objectives.metric_names import METRICS, convert_to_metrics
from ..objectives.metrics import Metric, _FunctionMetric
from ..objectives.objective import Objective
from ..objectives.supervised_step import SupervisedStep
from ..objectives.weights import WeightTotal
from ..optimizers.base import Optimizer
from ..optimizers.schedules import Schedule
from ..optimizers.state import OptimizerState
from ..training.state import BestEpoch, PendingFit, ScheduleState, TrainingProgress, TrainingState
from ..training.weight_average import WeightAverage
from .stored_names import PROGRESS_COUNT_FIELDS, SCHEDULE_COUNT_FIELDS

type Json = Any


def _encode_table[Item](table: Mapping[Path, Item], encode_item: Callable[[Item], Json]) -> list[Json]:
    return [[list(path), encode_item(item)] for path, item in table.items()]


def _decode_table[Item](pairs: Json, decode_item: Callable[[Json], Item]) -> dict[Path, Item]:
    return {
        tuple(require_type("key", key, int | str) for key in require_type("path", path, list)): decode_item(
            item
        )
        for path, item in require_type("table", pairs, list)
    }


def _validate_count(name: str, value: object) -> int:
    return validate_integer(name, value, minimum=0, limit=2**62)


def parse_column_key(text: str) -> ColumnKey:
    """Return the key that is stored as `text`, such as "x['image'][0]"."""
    path: list[int | str] = []
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(
            f"the column key {text!r:.60} is invalid, expected one such as \"x['image']\""
        ) from error
    while isinstance(node, ast.Subscript):
        path.insert(0, require_type("key", ast.literal_eval(node.slice), int | str))
        node = node.value
    if not isinstance(node, ast.Name) or node.id not in ("x", "y"):
        raise ValueError(f"the column key {text!r:.60} is invalid, expected it to begin with x or y")
    return ColumnKey("x" if node.id == "x" else "y", tuple(path))


def describe_schema(schema: Schema) -> dict[str, Json]:
    return {
        "classes": _encode_table(schema.classes, np.ndarray.tolist),
        "columns": {str(key): list(names) for key, names in schema.columns.items()},
        "images": {str(key): vars(image_format).copy() for key, image_format in schema.images.items()},
    }


def restore_schema(entry: dict[str, Json]) -> Schema:
    def decode_names(names: Json) -> tuple[str, ...]:
        return tuple(require_type("name", name, str) for name in require_type("list of names", names, list))

    return Schema(
        _decode_table(entry["classes"], partial(validate_classes, allows_any_order=True)),
        {parse_column_key(key): decode_names(names) for key, names in entry["columns"].items()},
        {
            parse_column_key(key): ImageFormat.create_validated(**fields)
            for key, fields in entry.get("images", {}).items()
        },
    )


def create_objective(
    losses: Mapping[Path, Any], loss_weights: Mapping[Path, float], metrics: Mapping[Path, tuple[Metric, ...]]
) -> Objective:
    """Files store a learning rule as the loss of all outputs."""
    rule = losses.get(())
    return Objective(
        rule if isinstance(rule, LearningRule) else SupervisedStep(losses, loss_weights), metrics
    )


def describe_training(
    state: TrainingState, parameters: Mapping[str, Parameter], encode: Encoder
) -> dict[str, Json]:
    """Objects are encoded in the order in which `restore_training` decodes them."""
    objective, progress, schedule_state = state.objective, state.progress, state.schedule_state

    def encode_metrics(metrics: tuple[Metric, ...]) -> list[Json]:
        """Only a pickle can hold a function."""
        can_hold_functions = encode.externals is not None
        return [
            encode_metric(item)
            for item in metrics
            if can_hold_functions or not isinstance(item, _FunctionMetric)
        ]

    def encode_metric(metric: Metric) -> Json:
        if isinstance(metric, _FunctionMetric):
            return encode(metric.function, "a metric")
        is_named = METRICS.get(metric.name) is metric or (
            is_fastnn_class(type(metric)) and not is_builtin(metric)
        )
        return metric.name if is_named else encode(metric, "a metric")

    def encode_loss(loss: object) -> Json:
        if isinstance(loss, _FunctionLoss):  # which only a pickle can hold
            return None if encode.externals is None else encode(loss.function, "the loss")
        return encode(loss, "the loss")

    is_running = state.optimizer is not None and schedule_state.schedule is state.optimizer.learning_rate
    counts = state.optimizer_state.update_counts
    return {
        "loss": _encode_table(objective.step.output_specs, encode_loss),
        "optimizer": encode(state.optimizer, "the optimizer"),
        "loss_weights": _encode_table(objective.loss_weights, float),
        "metrics": _encode_table(objective.metrics, encode_metrics),
        "position": {
            **{key: getattr(progress, name) for key, name in PROGRESS_COUNT_FIELDS.items()},
            "sums": {name: encode(np.concatenate(parts), "a sum") for name, parts in progress.sums.items()},
            "carried": {name: encode(array, "a state") for name, array in progress.carried_state.items()},
        },
        "schedule": _describe_schedule_state(schedule_state, encode) if is_running else None,
        "records": {name: encode(value, name) for name, value in state.checkpoint_values.items()},
        "updates": {name: counts[parameter] for name, parameter in parameters.items() if parameter in counts},
        "moment_counts": _describe_moment_counts(state, parameters),
        "average": _describe_average(state.weight_average, parameters, encode),
        "data_checksum": state.data_checksum,
        "weight_totals": _encode_table(state.weight_totals, astuple),
        "pending_fit": state.pending_fit and _describe_pending_fit(state.pending_fit, parameters, encode),
    }


def restore_training(
    entry: dict[str, Json],
    schema_entry: dict[str, Json],
    parameters: Mapping[str, Parameter],
    decode: Decoder,
) -> TrainingState:
    """`parameters` must have their values already."""

    def decode_loss(item: Json) -> object:
        loss = decode(item)
        is_function = item is None or ("external" in item and not isinstance(loss, Loss | LearningRule))
        return _FunctionLoss(loss) if is_function else require_type("loss", loss, Loss | LearningRule)

    losses = _decode_table(entry["loss"], decode_loss)
    optimizer = require_type("optimizer", decode(entry["optimizer"]), Optimizer | None)
    loss_weights = _decode_table(entry["loss_weights"], lambda item: validate_float("a loss weight", item, 0))
    metrics = _decode_table(entry["metrics"], lambda item: convert_to_metrics(decode(item))[()])
    counts = {parameters[name]: _validate_count("updates", count) for name, count in entry["updates"].items()}
    pending = entry["pending_fit"]
    state = TrainingState(
        objective=create_objective(losses, loss_weights, metrics),
        optimizer=optimizer,
        optimizer_state=OptimizerState({}, counts),
        schema=restore_schema(schema_entry),
        progress=_restore_progress(entry["position"], decode),
        schedule_state=_restore_schedule_state(entry["schedule"], optimizer, decode),
        checkpoint_values={
            name: require_type("record", decode(value), float) for name, value in entry["records"].items()
        },
        weight_totals=_decode_table(entry["weight_totals"], _restore_weight_total),
        pending_fit=None if pending is None else _restore_pending_fit(pending, parameters, decode),
        data_checksum=require_type("data checksum", entry["data_checksum"], int | None),
    )
    _reserve_moments(state, entry.get("moment_counts", {}), parameters)
    if (average := entry.get("average")) is not None:
        _restore_average(state.weight_average, average, parameters, decode)
    state.record_pause(is_loaded=True)
    return state


def _describe_moment_counts(state: TrainingState, parameters: Mapping[str, Parameter]) -> dict[str, int]:
    """Return the slot counts that are below that of the optimizer's rule."""
    if state.optimizer is None:
        return {}
    rule, optimizer_state = state.optimizer._get_rule(), state.optimizer_state
    return {
        name: count
        for name, parameter in parameters.items()
        if parameter in optimizer_state.update_counts
        and (count := len(optimizer_state.list_slots(parameter, rule))) < len(rule.slot_names)
    }


def _reserve_moments(state: TrainingState, counts: Json, parameters: Mapping[str, Parameter]) -> None:
    max_count = 0 if state.optimizer is None else len(state.optimizer._get_rule().slot_names)
    for name, parameter in parameters.items():
        if parameter in state.optimizer_state.update_counts:
            count = validate_integer("moment_counts", counts.get(name, max_count), 0, max_count + 1)
            state.optimizer_state.reserve_slots(parameter, count)


def _describe_average(average: WeightAverage, parameters: Mapping[str, Parameter], encode: Encoder) -> Json:
    trained_weights = average.get_trained_weights()
    weights = {
        name: encode(trained_weights[parameter], name)
        for name, parameter in parameters.items()
        if parameter in trained_weights
    }
    return {"updates": average.update_count, "trained_weights": weights} if weights else None


def _restore_average(
    average: WeightAverage, entry: dict[str, Json], parameters: Mapping[str, Parameter], decode: Decoder
) -> None:
    weights = {
        parameters[name]: parameters[name].validate_values(decode(item), f"the trained weights of {name!r}")
        for name, item in entry["trained_weights"].items()
    }
    average.set_trained_weights(weights, _validate_count("updates", entry["updates"]))


def _restore_progress(entry: dict[str, Json], decode: Decoder) -> TrainingProgress:
    progress = TrainingProgress(
        **{name: _validate_count(key, entry[key]) for key, name in PROGRESS_COUNT_FIELDS.items()},
        sums={name: (np.array(decode(item), np.float64, ndmin=1),) for name, item in entry["sums"].items()},
        carried_state={
            name: np.array(decode(item), np.float32, ndmin=2) for name, item in entry["carried"].items()
        },
    )
    if progress.completed_row_count > progress.row_count:
        raise ValueError(
            f"its position exceeds the end of an epoch: rows_done is {progress.completed_row_count}, and "
            f"rows is {progress.row_count}"
        )
    return progress


def _describe_schedule_state(state: ScheduleState, encode: Encoder) -> dict[str, Json]:
    counts = {key: getattr(state, name) for key, name in SCHEDULE_COUNT_FIELDS.items()}
    return {**counts, "best": encode(state.best_value, "best"), "scale": encode(state.scale, "scale")}


def _restore_schedule_state(
    entry: dict[str, Json] | None, optimizer: Optimizer, decode: Decoder
) -> ScheduleState:
    if entry is None:
        return ScheduleState()
    return ScheduleState(
        schedule=require_type("learning rate", optimizer.learning_rate, Schedule),
        **{name: _validate_count(key, entry[key]) for key, name in SCHEDULE_COUNT_FIELDS.items()},
        best_value=require_type("best value", decode(entry["best"]), float | None),
        scale=validate_float("a scale", decode(entry["scale"]), 0),
    )


def _restore_weight_total(entry: list[Json]) -> WeightTotal:
    weight, target_count, row_count = (validate_float("a weight total", item, 0) for item in entry[:3])
    return WeightTotal(weight, target_count, row_count, _validate_count("a key", entry[3]))


def _describe_pending_fit(
    pending: PendingFit, parameters: Mapping[str, Parameter], encode: Encoder
) -> dict[str, Json]:
    def encode_weights(name: str, values: FloatArray | None) -> Json:
        is_current = values is None or (
            name in parameters and np.array_equal(values, parameters[name].memory)
        )
        return None if is_current else encode(values, name)

    best_epochs = {
        key: {
            "value": encode(best.value, key),
            "epoch": best.epoch,
            "weights": {name: encode_weights(name, values) for name, values in best.weights.items()},
            "stale_count": best.stale_count,
        }
        for key, best in pending.best_epochs.items()
    }
    return {**vars(pending), "best_epochs": best_epochs}


def _restore_pending_fit(
    entry: dict[str, Json], parameters: Mapping[str, Parameter], decode: Decoder
) -> PendingFit:
    def decode_weights(name: str, item: Json) -> FloatArray:
        return (
            parameters[name].memory.copy()
            if item is None
            else require_type("weight", decode(item), np.ndarray)
        )

    best_epochs = {
        key: BestEpoch(
            require_type("best value", decode(best["value"]), float | None),
            require_type("best epoch", best["epoch"], int | None),
            {name: decode_weights(name, item) for name, item in best["weights"].items()},
            _validate_count("stale_count", best["stale_count"]),
        )
        for key, best in entry["best_epochs"].items()
    }
    return PendingFit(
        validate_integer("epoch_count", entry["epoch_count"], minimum=0),
        validate_integer("end_epoch", entry["end_epoch"], minimum=0),
        _validate_count("checksum", entry["checksum"]),
        require_type("has_stopped", entry["has_stopped"], bool),
        best_epochs,
    )
