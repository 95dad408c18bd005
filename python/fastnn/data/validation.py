"""Splits rows into a training and a validation set."""

from numbers import Real

import numpy as np

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array


class Tail:
    """Validate on the last `fraction` of the rows, and skip the `gap` rows before them.

    Use it for rows in time order. Overlapping windows need a gap of their length.
    """

    def __init__(self, fraction: float, *, gap: int = 0) -> None:
        self.fraction = validate_float("fraction", fraction, 0, 1)
        self.gap = validate_integer("gap", gap, minimum=0)


def split_rows(
    row_count: int, validation: float | Real | Tail, labels: Array | None, seed: int
) -> tuple[Array, Array]:
    """Return the indices of the training and of the validation rows.

    Given `labels`, the split is stratified, and every class keeps at least one training row.
    """
    tail = validation if isinstance(validation, Tail) else None
    fraction = tail.fraction if tail else validate_float("validation", validation, 0, 1)
    validation_count = max(round(row_count * fraction), 1)
    training_count = row_count - validation_count - (tail.gap if tail else 0)
    if fraction == 0 or training_count < 1:
        raise ValueError(
            f"a validation fraction of {fraction:g} leaves the training or the validation set of {row_count} "
            "rows empty"
        )
    if tail:
        return np.arange(training_count), np.arange(row_count - validation_count, row_count)
    order = np.random.default_rng((seed, 0, 1)).permutation(row_count)
    if labels is not None:
        # With the rows sorted by class, evenly spaced indices take each class's proportion, to within a row.
        order = order[np.argsort(labels.ravel()[order], kind="stable")]
    is_validation = np.zeros(row_count, bool)
    spacing = row_count / validation_count
    is_validation[order[((np.arange(validation_count) + 0.5) * spacing).astype(np.intp)]] = True
    if labels is not None:
        flat_labels = labels.ravel()
        untrained_rows = np.flatnonzero(~np.isin(flat_labels, flat_labels[~is_validation]))
        is_validation[untrained_rows[np.unique(flat_labels[untrained_rows], return_index=True)[1]]] = False
        if not is_validation.any():
            raise ValueError(
                f"the classes are too small for validation={fraction:g}, since each needs a training row: "
                f"y has {len(np.unique(flat_labels))} classes in {row_count} rows. Pass validation=(x, y)"
            )
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
