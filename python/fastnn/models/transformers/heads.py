"""The loss and the classes of a classification head."""

from collections.abc import Sequence

import numpy as np

from ...base.arguments import validate_integer
from ...data.labels import validate_classes
from .config import Config

_LOSSES_BY_PROBLEM_TYPE = {
    "single_label_classification": "cross_entropy",
    "multi_label_classification": "binary_cross_entropy",
    "regression": "mse",
}


def select_loss(config: Config, output_count: int) -> str:
    default = "single_label_classification" if output_count > 1 else "regression"
    loss = _LOSSES_BY_PROBLEM_TYPE[config.get_choice("problem_type", _LOSSES_BY_PROBLEM_TYPE, default)]
    return "binary_cross_entropy" if (loss, output_count) == ("cross_entropy", 1) else loss


def validate_new_classes(classes: int | Sequence[str]) -> tuple[int, tuple[str, ...]]:
    """Return the number of outputs, and their names if `classes` has them."""
    if np.ndim(classes) == 0:
        return validate_integer("classes", classes), ()
    labels = sorted(classes)  # type: ignore[arg-type]
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise ValueError(f"classes must be a number, or at least 2 distinct names, got {classes!r:.80}")
    return len(labels), tuple(validate_classes(labels).tolist())
