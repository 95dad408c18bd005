"""Brings model files and pickles of earlier releases up to the current format.

Pickles of format 3 or later pass through `migrate` too, one object at a time. Their descriptions have
`model` and `layers`, but `data` and `training` only if the object is a model.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ..base.arrays import Array
from ..base.config import Configured
from ..data.labels import validate_classes
from ..objectives.objective import Objective
from ..optimizers.algorithms import Optimizer
from ..training.state import TrainingState

_RANKING_METRICS = ("roc_auc", "average_precision")


def _from_version_1(description: dict[str, Any], _: dict[str, Array]) -> None:
    """A model had one output, no schedule and no carried state."""
    data, training = description["data"], description["training"]
    for part, key in ((data, "classes"), (training, "loss"), (training, "metrics")):
        part[key] = [[[], part[key]]] if part[key] else []
    training |= {"loss_weights": [], "schedule": None, "records": {}}
    training["position"]["carried"] = {}


def _from_version_2(description: dict[str, Any], tensors: dict[str, Array]) -> None:
    """Of a layer's attributes, only the changed public ones were saved. No `fit` could be pending."""
    for _, classes in description["data"]["classes"]:
        validate_classes(classes)  # which were always sorted
    description["training"] |= {"weight_totals": [], "pending_fit": None, "data_checksum": None}
    for entry in description["layers"].values():
        entry["built"] = {}
    for name, rows in description["training"]["position"]["sums"].items():
        if name.endswith(_RANKING_METRICS):
            tensors[rows["array"]] = _convert_to_log_odds(tensors[rows["array"]])


def _convert_to_log_odds(rows: Array) -> Array:
    """A ranking metric kept the rows of an unfinished epoch with probabilities, if any, as their scores."""
    scores, others = np.hsplit(rows, [rows.shape[1] // 2])
    if not ((scores >= 0) & (scores <= 1)).all():
        return rows
    with np.errstate(divide="ignore"):
        return np.hstack([np.log(scores) - np.log1p(-scores), others])


_STEPS: list[Callable[[dict[str, Any], dict[str, Array]], None]] = [_from_version_1, _from_version_2]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(description: dict[str, Any], tensors: dict[str, Array], version: int) -> dict[str, Any]:
    for step in _STEPS[version - 1 :]:
        step(description, tensors)
    return description


def migrate_pickle(item: Configured) -> None:
    """Complete an object whose attributes come from a pickle of 0.2.0, which held them as they were."""
    if isinstance(item, Optimizer) and "_copies" not in vars(item):
        item._copies, item._is_unpickled = list(item._state.updates), True
    old = vars(item).get("_training")
    if isinstance(old, TrainingState) and vars(old).keys() != {field.name for field in fields(TrainingState)}:
        objective = Objective(old.objective.losses, old.objective.weights, old.objective.metrics)
        state = TrainingState(**vars(old))
        sums = {
            name: (_convert_to_log_odds(np.concatenate(parts)),) if name.endswith(_RANKING_METRICS) else parts
            for name, parts in old.position.sums.items()
        }
        state.objective, state.position = objective, replace(old.position, sums=sums)
        state.record_pause(is_loaded=True)
        vars(item)["_training"] = state
