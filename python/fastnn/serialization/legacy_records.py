"""Records for the training state in pickles of fastnn 0.2.0, and their conversion to today's state.

`pickle` creates the records and fills their `__dict__`. Their fields are those of 0.2.0, and never change.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.arrays import Array
from ..base.encoding import Decoder, Encoder
from ..base.trees import Path
from ..graph.parameter import Parameter
from ..training.state import TrainingState
from .migrations import migrate_description
from .model_files import get_moments
from .training_state import restore_training

_FORMAT_VERSION = 2  # of the model files of 0.2.0


class OptimizerStateRecord:
    moments: dict[Parameter, list[Parameter]]
    updates: dict[Parameter, int]


class TrainingStateRecord(OptimizerStateRecord):
    objective: ObjectiveRecord
    optimizer: Any
    schema: SchemaRecord
    position: PositionRecord
    clock: ClockRecord
    records: dict[str, float]


class PositionRecord:
    steps: int
    epochs: int
    rows: int
    rows_done: int
    sums: dict[str, tuple[Array, ...]]
    carried: dict[str, Array]


class ClockRecord:
    schedule: object
    steps: int
    epochs: int
    best: float | None
    stale: int
    scale: float


class SchemaRecord:
    classes: dict[Path, Array]
    columns: dict[str, tuple[str, ...]]
    images: dict[str, object]


class ObjectiveRecord:
    losses: dict[Path, object]
    weights: dict[Path, float]
    metrics: dict[Path, tuple[object, ...]]


class FingerprintRecord(dict[int, object]):
    """Part of an objective's cached key, which the conversion drops."""


class FunctionLossRecord:
    function: object


class MetricRecord:
    """A metric of a private class, which its name identifies."""

    name: str


class BalancedAccuracyRecord(MetricRecord):
    name = "balanced_accuracy"


class R2Record(MetricRecord):
    name = "r2"


def read_record[Record](record_class: type[Record], item: object) -> Record:
    """Return the `__dict__` of `item` as a record.

    If a stored name is still that of a class in its module, `pickle` fills an instance of that class instead.
    """
    record = record_class()
    vars(record).update(vars(item))
    return record


def convert_training_state(stored_state: object) -> TrainingState:
    """Return today's state for that of 0.2.0. It is described as in a model file, and loaded as one is."""
    record = read_record(TrainingStateRecord, stored_state)
    parameters = {str(index): parameter for index, parameter in enumerate(record.updates)}
    externals: list[object] = []
    encode, encode_reference = Encoder(), Encoder(externals)
    description = {
        "layers": {},
        "data": _describe_schema(read_record(SchemaRecord, record.schema)),
        "training": {
            **_describe_objective(read_record(ObjectiveRecord, record.objective), encode_reference),
            "optimizer": encode_reference(record.optimizer, "the optimizer"),
            "position": _describe_position(read_record(PositionRecord, record.position), encode),
            "schedule": _describe_schedule(read_record(ClockRecord, record.clock), record.optimizer),
            "records": {name: float(value) for name, value in record.records.items()},
            "updates": {name: record.updates[parameter] for name, parameter in parameters.items()},
        },
    }
    migrated = migrate_description(description, encode.arrays, _FORMAT_VERSION)
    decode = Decoder((), encode.arrays, externals)
    state = restore_training(migrated["training"], migrated["data"], parameters, decode)
    stored_moments = {
        f"moment{index}/{name}": moment
        for name, parameter in parameters.items()
        for index, moment in enumerate(record.moments.get(parameter, ()))
    }
    for name, moment in get_moments(state, parameters).items():
        if name in stored_moments:
            moment.adopt_memory(stored_moments[name].memory)
    return state


def _describe_by_output[Value](
    values: dict[Path, Value], describe: Callable[[Value], object]
) -> list[object]:
    return [[list(path), describe(value)] for path, value in values.items()]


def _describe_schema(schema: SchemaRecord) -> dict[str, object]:
    return {
        "classes": _describe_by_output(schema.classes, np.ndarray.tolist),
        "columns": {name: list(labels) for name, labels in schema.columns.items()},
        "images": {name: dict(vars(image_format)) for name, image_format in schema.images.items()},
    }


def _describe_objective(objective: ObjectiveRecord, encode: Encoder) -> dict[str, object]:
    def describe_loss(loss: object) -> object:
        return encode(loss.function if isinstance(loss, FunctionLossRecord) else loss, "the loss")

    def describe_metrics(metrics: tuple[object, ...]) -> list[object]:
        return [encode(item.name if isinstance(item, MetricRecord) else item, "a metric") for item in metrics]

    return {
        "loss": _describe_by_output(objective.losses, describe_loss),
        "loss_weights": _describe_by_output(objective.weights, float),
        "metrics": _describe_by_output(objective.metrics, describe_metrics),
    }


def _describe_position(position: PositionRecord, encode: Encoder) -> dict[str, object]:
    return vars(position) | {
        "sums": {name: encode(np.concatenate(chunks), name) for name, chunks in position.sums.items()},
        "carried": {name: encode(array, name) for name, array in position.carried.items()},
    }


def _describe_schedule(clock: ClockRecord, optimizer: Any) -> dict[str, object] | None:
    if clock.schedule is None or optimizer is None or clock.schedule is not optimizer.learning_rate:
        return None
    return {name: value for name, value in vars(clock).items() if name != "schedule"}
