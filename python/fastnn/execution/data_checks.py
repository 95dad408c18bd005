"""Finds the values in a data source that a traced model cannot take."""

from ..base.arrays import ValueConstraint, check_values
from ..base.ragged import Ragged
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from ..data.labels import check_max_weight
from ..data.sources import DataSource
from ..objectives.objective import Objective
from ..objectives.targets import Targets
from .model_functions import ModelSpecialization


def check_constraints(data: ArraySource, specialization: ModelSpecialization) -> set[ColumnKey]:
    """Raise for a label or token that is out of range. Return the keys of the columns that were checked."""
    checked_keys = set()
    for key, constraint in specialization.program.constraints:
        if isinstance(key, ColumnKey) and key in data.columns:
            _check_column(data, key, constraint)
            checked_keys.add(key)
    return checked_keys


def _check_column(data: ArraySource, key: ColumnKey, constraint: ValueConstraint | None) -> None:
    with data.locate_errors(key):
        check_values(data.format_name(key), data.columns[key].values, constraint)


def check_data(data: ArraySource, specialization: ModelSpecialization, objective: Objective) -> None:
    """Raise for any value that the traced objective cannot take."""
    checked_keys, info = check_constraints(data, specialization), specialization.info
    for key in data.columns:
        if key not in checked_keys:
            _check_column(data, key, None)
    for path in data.target_paths:
        key, spec = ColumnKey("y", path), objective.get_output_spec(path)
        column = data.columns[key]
        targets = Targets(
            data.format_name(key),
            column.values,
            path in info.label_paths,
            info.activations[path],
            column.rows.lengths if isinstance(column.rows, Ragged) else None,
            info.get_output_shape(path, [len(data), *data.symbolic_sizes]),
        )
        with data.locate_errors(key):
            spec.check_targets(targets)
            for metric in objective.get_metrics(path):
                metric._check_targets(targets, spec)


def check_weights(data: ArraySource, *, is_whole_source: bool) -> None:
    """Raise for sample weights that cannot be summed. All may be zero only in a chunk of a source."""
    for key, column in data.columns.items():
        if key.role == "sample_weight":
            max_weight = float(data.gather_values(column).max())
            if max_weight or is_whole_source:
                check_max_weight(str(key), f"{data.name_prefix}row", max_weight)


def check_chunk(
    source: DataSource, chunk: ArraySource, specialization: ModelSpecialization, objective: Objective
) -> None:
    """Check a chunk of a data set as it is loaded. Arrays are checked once, in advance."""
    if not isinstance(source, ArraySource):
        check_data(chunk, specialization, objective)
        check_weights(chunk, is_whole_source=False)
