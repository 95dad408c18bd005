"""Labels as class indices, and class weights."""

import unicodedata
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..base.arguments import validate_float
from ..base.arrays import Array, FloatArray, InvalidValueError, convert_to_numeric
from ..base.ragged import Rows, convert_to_rows, get_values, locate_errors, replace_values
from ..base.trees import Path
from ..ops.losses import PADDING, pad_labels

# The largest sample or class weight. The product of two still fits in float32.
MAX_WEIGHT = 1e18


def encode_targets(
    name: str, y: Any, classes: Array | None, is_padded: bool, ignored_label: int | None = None
) -> tuple[Rows, Array | None]:
    """Return the targets as numbers, and the classes: `classes` if given, else the strings in `y`."""
    rows = convert_to_rows(name, y)
    if isinstance(rows, np.ndarray) and rows.dtype.kind == "U" and not isinstance(y, np.ndarray):
        rows = np.array(y, object)  # in a list of strings, NumPy would turn NaN into the label "nan"
    values = get_values(rows)
    with locate_errors(rows):
        if _has_strings(name, values):
            encoded, classes = _encode_strings(name, values, classes)
        elif classes is not None and classes.dtype.kind == "i":
            encoded = encode_integers(
                name, convert_to_numeric(name, values), classes, PADDING if is_padded else ignored_label
            )
        else:
            _check_unambiguous(name, values, classes)
            encoded = convert_to_numeric(name, values)
    rows = replace_values(rows, encoded)
    return pad_labels(rows) if is_padded else rows, classes


def _has_strings(name: str, array: Array) -> bool:
    """Whether `array` holds strings. Raise if it mixes them with other values."""
    if array.dtype.kind not in "OT":
        return array.dtype.kind in "US"
    is_string = [isinstance(item, str) for item in array.flat]
    if any(is_string) and not all(is_string):
        message = f"{name} mixes strings with other or missing values:"
        raise InvalidValueError.from_flat_index(message, array, is_string.index(False))
    return any(is_string)


def _check_unambiguous(name: str, array: Array, classes: Array | None) -> None:
    if classes is None or array.ndim != 1:
        return
    names = classes.tolist()
    if all(map(str.isdecimal, names)) and list(map(int, names)) != list(range(len(names))):
        raise ValueError(
            f"{name} has numbers, which could be the names or the indices of the classes {names}: pass "
            "the names as strings"
        )


def _normalize_label(label: Any) -> Any:
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _encode_strings(name: str, array: Array, classes: Array | None) -> tuple[Array, Array]:
    """Strings that differ only in their Unicode normalization are one class."""
    array = np.char.decode(array) if array.dtype.kind == "S" else np.array(array.tolist(), str)
    distinct = np.unique(array)
    labels = distinct.tolist()
    if classes is None:
        classes = np.array(sorted({_normalize_label(label): label for label in labels}.values()), str)
    indices = _index_classes(classes.tolist())
    table = np.array(
        [indices.get(label, indices.get(_normalize_label(label), -1)) for label in labels], np.intp
    )
    class_indices = table[np.searchsorted(distinct, array)]
    _check_labels_known(name, array, class_indices >= 0, classes)
    return class_indices, classes


def _index_classes(classes: Sequence[Any]) -> dict[Any, int]:
    """Return the index of each class, by its normalized and by its exact spelling."""
    exact = {label: index for index, label in enumerate(classes)}
    return {_normalize_label(label): index for label, index in exact.items()} | exact


def encode_integers(name: str, array: Array, classes: Array, ignored_label: int | None) -> Array:
    """Return the index in `classes` of each label. Class probabilities and `ignored_label` pass unchanged."""
    indices = np.searchsorted(classes, array).clip(max=len(classes) - 1)
    is_known = classes[indices] == array
    has_class_axis = array.ndim > 1 and array.shape[-1] == len(classes)
    if has_class_axis and array.min() >= 0 and np.allclose(array.sum(axis=-1), 1, atol=0.05):
        return array
    if ignored_label is not None:
        indices = np.where(array == ignored_label, ignored_label, indices)
        is_known |= array == ignored_label
    _check_labels_known(name, array, is_known, classes)
    return indices


def _check_labels_known(name: str, array: Array, is_known: Array, classes: Array) -> None:
    if not is_known.all():
        message = f"{name} has a label that is not among the classes {classes.tolist()}:"
        advice = ". To train a new head on other classes, set model.classes = None"
        raise InvalidValueError.from_flat_index(message, array, int(is_known.argmin()), advice)


def convert_to_classes(names: Any) -> dict[Path, Array]:
    """Convert a value of `model.classes`: sorted strings or integers, a dict of those by output, or None."""
    by_path: dict[Any, Any] = (
        {(key,): item for key, item in names.items()} if isinstance(names, Mapping) else {(): names}
    )
    return {path: validate_classes(item) for path, item in by_path.items() if item is not None}


def validate_classes(classes: Any, *, allows_any_order: bool = False) -> Array:
    """Return `classes` as an array. `allows_any_order` is for the labels of a pretrained checkpoint."""
    labels = [] if isinstance(classes, str) else list(classes)
    is_text = all(isinstance(label, str) for label in labels)
    if not labels or not (is_text or all(isinstance(label, Integral) for label in labels)):
        raise TypeError(f"classes must be a list of strings or of integers, got {classes!r}")
    array = np.array(labels, str if is_text else np.int64)
    if (sorted(labels) if allows_any_order and is_text else labels) != sorted(set(labels)):
        raise ValueError(
            f"the classes {array.tolist()} are not sorted: the outputs correspond to the classes in sorted "
            "order, so they must be distinct and sorted"
        )
    return array


def compute_class_weights(
    class_weight: str | Mapping[Any, float],
    class_sizes: Array | None,
    classes: Array | None,
    class_count: int,
) -> FloatArray:
    """Return a weight for each class. "balanced" gives every class the same total weight."""
    table = np.ones(class_count, np.float32)
    if isinstance(class_weight, Mapping):
        names = list(range(class_count)) if classes is None else classes.tolist()
        indices = _index_classes(names)
        for name, weight in class_weight.items():
            if (index := indices.get(name, indices.get(_normalize_label(name)))) is None:
                raise ValueError(f"class_weight names {name!r}, but the classes are {names}")
            table[index] = validate_float(f"class_weight[{name!r}]", weight, 0, MAX_WEIGHT)
    elif not isinstance(class_weight, str) or class_weight != "balanced":
        raise ValueError(
            f"class_weight must be 'balanced' or a dict from class to weight, got {class_weight!r}"
        )
    elif class_sizes is None:
        raise ValueError(
            "class_weight='balanced' must count all labels, which an iterable does not allow: pass a dict"
        )
    else:
        table[:] = class_sizes.sum() / (max(np.count_nonzero(class_sizes), 1) * class_sizes.clip(min=1))
    used_weights = table if class_sizes is None else table * (class_sizes > 0)
    check_max_weight("class_weight", "class", float(used_weights.max()))
    return table


def check_max_weight(name: str, unit: str, max_weight: float) -> None:
    """Raise unless the weights in the argument `name`, one for each `unit`, can be summed in float32."""
    if max_weight == 0:
        raise ValueError(f"every {unit} has a weight of zero in {name}")
    if not 1 / MAX_WEIGHT <= max_weight <= MAX_WEIGHT:
        raise ValueError(
            f"the largest weight in {name} is {max_weight:g}, too far from 1 to sum in float32. "
            f"Only the ratios matter: divide each {unit}'s weight by it"
        )
