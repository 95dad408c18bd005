"""Decodes a model's outputs to class labels."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array
from ..base.ragged import Ragged, Rows, convert_to_numeric_rows, get_values, replace_values, unpack_rows
from ..base.trees import Path
from ..objectives.activations import Activation, require_feature_axis
from ..objectives.losses import CTC
from ..objectives.objective import Objective
from ..objectives.targets import OutputSpec
from .predictions import Predictions, concatenate_predictions


def decode_classes(
    chunks: Iterable[Predictions],
    objective: Objective,
    classes: Mapping[Path, Array],
    threshold: float | None,
) -> Predictions:
    """Return the most probable class of each row or time step.

    Outputs that are not classes pass unchanged.
    """
    decoded_chunks, row_offset = [], 0
    for chunk in chunks:
        outputs = dict(chunk.outputs)
        for path, rows in chunk.outputs.items():
            spec, activation = objective.find_output_spec(path), chunk.info.activations[path]
            if not path or activation or (spec is not None and spec.activation):
                _require_no_nan(rows, row_offset)
                output_threshold = threshold if not path or activation == "sigmoid" else None
                indices = _select_classes(rows, activation, spec, output_threshold)
                # The classes of a multilabel output name its columns, whose values stay 0 or 1.
                is_multilabel = activation == "sigmoid" and len(rows.shape) > 1 and rows.shape[-1] > 1
                outputs[path] = (
                    replace_values(indices, classes[path][get_values(indices)])
                    if path in classes and not is_multilabel
                    else indices
                )
        decoded_chunks.append(Predictions(chunk.info, outputs))
        row_offset += len(rows)
    return concatenate_predictions(decoded_chunks)


def _require_no_nan(rows: Rows, row_offset: int) -> None:
    if (is_nan := np.isnan(get_values(rows))).any():
        index = int(np.argwhere(is_nan)[0, 0])
        row = row_offset + (rows.locate_index(index)[0] if isinstance(rows, Ragged) else index)
        raise ValueError(f"the output for row {row} is NaN: does x hold NaN or infinity there?")


def _select_classes(
    rows: Rows, activation: Activation, spec: OutputSpec | None, threshold: float | None
) -> Rows:
    values = get_values(rows)
    if values.ndim == 1:
        require_feature_axis((len(rows), "steps"), isinstance(rows, Ragged))
        values = values[:, None]
    if activation == "sigmoid":
        is_positive = values > validate_float(
            "threshold", 0.5 if threshold is None else threshold, 0, 1 + 1e-12
        )
        return replace_values(
            rows, (is_positive[..., 0] if values.shape[-1] == 1 else is_positive).astype(np.int64)
        )
    if threshold is not None or values.shape[-1] == 1:
        cause = "a single output" if threshold is None else f"threshold={threshold}"
        raise ValueError(f"{cause} needs a final Sigmoid or the loss 'binary_cross_entropy'")
    if isinstance(spec, CTC):
        sequences = ctc_decode(unpack_rows(rows), blank=spec.blank)
        return Ragged(np.concatenate(sequences), np.array([len(sequence) for sequence in sequences]))
    return replace_values(rows, values.argmax(axis=-1))


def ctc_decode(outputs: Any, *, blank: int = -1) -> list[Array]:
    """Decode greedily: take the most probable class at each time step, merge repeats, and drop blanks.

    `outputs` are logits or probabilities: (N, T, classes + 1), or a list of (T, classes + 1).

    >>> import numpy as np, fastnn as nn
    >>> nn.ctc_decode(np.eye(3)[[[0, 0, 2, 0, 1, 1]]])
    [array([0, 0, 1])]
    """
    rows = convert_to_numeric_rows("outputs", outputs)
    if len(rows.shape) != 3:
        raise ValueError(
            f"outputs must have the shape (rows, steps, classes + 1), got {len(rows.shape)} axes"
        )
    class_count = rows.shape[-1]
    blank = validate_integer("blank", blank, -class_count, class_count) % class_count
    best_paths = unpack_rows(replace_values(rows, get_values(rows).argmax(axis=-1)))
    return [path[(np.diff(path, prepend=blank) != 0) & (path != blank)] for path in best_paths]
