"""The mean sample and class weight of the training data.

A batch's gradient is divided by its row count times the mean weight of a row. Dividing by the batch's own
total weight would cancel the weights in small batches.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..base.arrays import Array
from ..base.ragged import Ragged
from ..base.trees import Path
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from .targets import OutputSpec

# Bounds the temporary arrays, since the targets may be a memory map.
_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class WeightTotal:
    weight: float
    target_count: float
    row_count: float
    key: int  # identifies the class weights, and whether there are sample weights

    @property
    def inverse_means(self) -> list[float]:
        """The reciprocal of the mean weight of a target, and of a row."""
        counts = self.target_count, self.row_count
        return [count / self.weight if self.weight > 1e-30 * count else 1.0 for count in counts]


def merge_totals(parts: Iterable[Mapping[Path, WeightTotal]]) -> dict[Path, WeightTotal]:
    """Add the totals of each output. A total with another key replaces those before it."""
    merged: dict[Path, WeightTotal] = {}
    for part in parts:
        for path, total in part.items():
            earlier = merged.get(path)
            merged[path] = (
                total
                if earlier is None or earlier.key != total.key
                else WeightTotal(
                    earlier.weight + total.weight,
                    earlier.target_count + total.target_count,
                    earlier.row_count + total.row_count,
                    total.key,
                )
            )
    return merged


def sum_weights(
    data: ArraySource, path: Path, spec: OutputSpec, class_weights: Array | None, *, has_labels: bool
) -> WeightTotal:
    """Return the total weight of one output's targets, without the ignored ones."""
    weight_key = data.find_weight_key(path)
    key = zlib.crc32(b"" if class_weights is None else class_weights.tobytes(), weight_key is not None)
    weight = count = 0.0
    targets = data.columns[ColumnKey("y", path)]
    chunk_rows = max(_CHUNK_VALUES * targets.shape[0] // targets.values.size, 1)
    for start in range(0, 0 if data.is_padding_batch else len(data), chunk_rows):
        selection = data.get_selection(start, start + chunk_rows)
        factors = is_counted = None
        if class_weights is not None or spec.ignore_label is not None:
            labels = targets.gather_values(selection)
            labels = labels if has_labels or spec.activation == "sigmoid" else labels.argmax(axis=-1)
            is_counted = None if spec.ignore_label is None else labels != spec.ignore_label
            factors = (
                is_counted
                if class_weights is None
                else class_weights.take(labels.astype(np.intp), mode="clip")
            )
        if weight_key is not None:
            column = data.columns[weight_key]
            sample_weights = column.gather_values(selection).astype(np.float64)
            is_aligned = not (spec.pads_targets or spec.embeds_targets)
            if isinstance(targets.rows, Ragged) and len(column.shape) == 1 and is_aligned:
                sample_weights = sample_weights.repeat(targets.rows.lengths[selection])
            factors = sample_weights if factors is None else _multiply_leading(factors, sample_weights)
        assert factors is not None
        if is_counted is not None:
            factors = _multiply_leading(factors, is_counted)
        weight += float(factors.sum(dtype=np.float64))
        count += factors.size if is_counted is None else np.count_nonzero(is_counted)
    return WeightTotal(weight, float(count), 0 if data.is_padding_batch else len(data), key)


def _multiply_leading(left: Array, right: Array) -> Array:
    """Multiply arrays that broadcast along their first axes."""
    return np.asarray((left.T * right.T).T)
