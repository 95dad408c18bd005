"""Matches class labels and `class_weight` with the outputs of a traced model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..base.arrays import Array
from ..base.ragged import replace_values
from ..base.trees import Path, format_path
from ..data.array_source import ArraySource
from ..data.columns import Column, create_column
from ..data.indexed_source import IndexedSource
from ..data.keys import ColumnKey
from ..data.labels import compute_class_weights, encode_integers
from ..data.sources import DataSource
from ..execution.data_checks import check_constraints
from .accumulation import create_update_plan
from .fit_config import FitConfig
from .update_plan import FitContext

_SCAN_CHUNK_ROWS = 256


def resolve_classes(context: FitContext, config: FitConfig) -> FitConfig:
    """Check the classes of each output. Integer labels that are not indices, such as 1..K, become classes."""
    for path in config.source.get_sample().target_paths:
        if config.step.objective.is_custom:  # its loss is unknown
            break
        if path in config.schema.classes:
            _check_classes(config, path, config.schema.classes[path])
        elif (classes := _infer_classes(context, config, path)) is not None:
            ignored_label = config.step.objective.get_output_spec(path).ignore_label
            source = config.source.map_chunks(
                partial(_encode_column, ColumnKey("y", path), classes, ignored_label)
            )
            schema = replace(config.schema, classes=config.schema.classes | {path: classes})
            config = config._replace(source=source, schema=schema)
    return config


def _count_units(config: FitConfig, path: Path) -> int:
    shape = config.get_output_shape(path)
    return shape[-1] if len(shape) > 1 and isinstance(shape[-1], int) else 1


def _has_classes(config: FitConfig, path: Path) -> bool:
    """Whether each target of an output is one class."""
    spec = config.step.objective.get_output_spec(path)
    return not spec.pads_targets and (
        spec.activation == "softmax" or (spec.activation == "sigmoid" and _count_units(config, path) == 1)
    )


def _check_classes(config: FitConfig, path: Path, classes: Array) -> None:
    spec, unit_count = config.step.objective.get_output_spec(path), _count_units(config, path)
    if spec.activation is None:
        raise ValueError(
            f"in {format_path('y', path)}, the class labels {classes.tolist()} need a loss that takes "
            f"classes, such as 'cross_entropy' or 'binary_cross_entropy', got {type(spec).__name__}"
        )
    if classes.dtype.kind == "i" and spec.ignore_label in range(len(classes)):
        raise ValueError(
            f"ignore_label={spec.ignore_label} is also the index of one of the classes "
            f"{classes.tolist()}: mark ignored targets with a negative label"
        )
    if len(classes) != (unit_count - 1 if spec.pads_targets else max(unit_count, 2)):
        raise ValueError(
            f"the labels have the {len(classes)} classes {classes.tolist()}, but the model has {unit_count} "
            "outputs"
            + (", one of them the blank" if spec.pads_targets else "")
            + ". If these are not the intended classes, set model.classes first, or set it to None"
        )


def _infer_classes(context: FitContext, config: FitConfig, path: Path) -> Array | None:
    """Return the distinct labels if there is one for each class, and they are not class indices.

    Once every parameter has trained on class indices, any other label is an error instead.
    """
    update_counts, group, source = (
        context.state.optimizer_state.update_counts,
        config.step.group,
        config.source,
    )
    has_trained = all(map(update_counts.__contains__, context.functions.get_structure().trainable_parameters))
    if group.gather_shards(has_trained)[0] or not _has_classes(config, path):
        return None
    spec, key = config.step.objective.get_output_spec(path), ColumnKey("y", path)
    class_count = max(_count_units(config, path), 2)
    if spec.activation == "softmax" and path not in config.first_step.info.label_paths:
        return None
    if spec.ignore_label is not None and 0 <= spec.ignore_label < class_count:  # it would equal a class index
        return None
    if not group.is_sharded and _has_class_indices(source, key, class_count):
        return None
    local_labels = np.unique((source.read_targets() or source.get_sample()).columns[key].values)
    labels = np.unique(np.concatenate(group.gather_shards(local_labels)))
    labels = labels[labels != spec.ignore_label]
    if len(labels) != class_count or not ((abs(labels) < 2**63) & (labels == labels.round())).all():
        return None
    return None if np.array_equal(labels, np.arange(class_count)) else labels.astype(np.int64)


def _has_class_indices(source: DataSource, key: ColumnKey, class_count: int) -> bool:
    """A data set is read only until a label is 0 or out of range, which is usually in its first rows."""
    for data in _scan_rows(source):
        values = data.columns[key].values
        min_label = values.min()
        if not 0 <= min_label <= values.max() < class_count:
            return False
        if min_label == 0:
            break
    return True


def _scan_rows(source: DataSource) -> Iterator[ArraySource]:
    yield source.get_sample()
    if isinstance(source, IndexedSource):
        for start in range(len(source.get_sample()), source.row_count, _SCAN_CHUNK_ROWS):
            yield source.load_rows(source.row_indices[start : start + _SCAN_CHUNK_ROWS], lambda: True)


def _encode_column(
    key: ColumnKey, classes: Array, ignored_label: int | None, data: ArraySource
) -> ArraySource:
    column = data.columns[key]
    with data.locate_errors(key):
        indices = encode_integers(data.format_name(key), column.values, classes, ignored_label)
    return replace(data, columns=data.columns | {key: create_column(replace_values(column.rows, indices))})


def read_labels(config: FitConfig, path: Path) -> tuple[ArraySource, Column] | None:
    """Return the class index of every target, if the targets are classes and can be read in advance."""
    data = config.source.read_targets() if _has_classes(config, path) else None
    if data is None:
        return None
    column = data.columns[ColumnKey("y", path)]
    if config.step.objective.get_output_spec(path).activation == "sigmoid":
        return (data, column) if np.isin(column.values, (0, 1)).all() else None
    if path not in config.first_step.info.label_paths:
        return data, create_column(replace_values(column.rows, column.values.argmax(axis=-1)))
    if data is not config.source:
        check_constraints(replace(data, row_indices=None), config.first_step)
    return data, column


def add_class_weights(context: FitContext, config: FitConfig, class_weight: Any) -> FitConfig:
    if class_weight is None:
        return config
    if config.step.objective.learning_rule is not None:
        raise ValueError(
            f"{type(context.functions.model).__name__} cannot weigh classes, got "
            f"class_weight={class_weight!r:.60}: repeat the rows of rare classes"
        )
    tables = {
        path: _create_weight_table(config, path, weights)
        for path, weights in _split_by_output(config, class_weight).items()
    }
    step = config.step._replace(class_weighted_paths=tuple(tables))
    first_step = create_update_plan(context, step).specialize(config.source.get_sample(), config.batch_size)
    return config._replace(step=step, first_step=first_step, class_weights=tables)


def _split_by_output(config: FitConfig, class_weight: Any) -> dict[Path, Any]:
    paths = config.source.get_sample().target_paths
    if not paths:
        raise ValueError("class_weight needs class labels as y, got y=None")
    if paths == ((),):
        return {(): class_weight}
    if isinstance(class_weight, str):
        return dict.fromkeys(
            [path for path in paths if _has_classes(config, path)] or paths[:1], class_weight
        )
    items = class_weight.items() if isinstance(class_weight, Mapping) else enumerate(class_weight)
    return {(key,): item for key, item in items if item is not None}


def _create_weight_table(config: FitConfig, path: Path, class_weight: Any) -> Array:
    key, source = ColumnKey("y", path), config.source
    if path not in source.get_sample().target_paths:
        raise ValueError(
            f"with several outputs, class_weight has an entry for each output, but there is no {key}"
        )
    spec, unit_count = config.step.objective.get_output_spec(path), _count_units(config, path)
    counts_labels = isinstance(class_weight, str) or isinstance(source, ArraySource)
    label_column = read_labels(config, path) if counts_labels else None
    if spec.activation == "sigmoid" and unit_count > 1:
        raise ValueError(
            f"class_weight needs one class for each row, but {key} is multilabel, with {unit_count} labels a "
            "row. Pass sample_weight, or a loss that weighs each label"
        )
    if not _has_classes(config, path) or (counts_labels and label_column is None and source.row_count):
        raise ValueError(
            f"class_weight needs a cross-entropy loss, and class labels as {key}, got {type(spec).__name__} "
            f"and targets of type {source.get_sample().columns[key].values.dtype}"
        )
    class_count, local_sizes = max(unit_count, 2), None
    if label_column is not None:
        labels = ArraySource.gather_values(*label_column)
        labels = labels if spec.ignore_label is None else labels[labels != spec.ignore_label]
        local_sizes = np.bincount(labels.ravel().astype(np.intp), minlength=class_count)
    shard_sizes = [sizes for sizes in config.step.group.gather_shards(local_sizes) if sizes is not None]
    class_sizes = np.sum(shard_sizes, axis=0) if shard_sizes else None
    return compute_class_weights(class_weight, class_sizes, config.schema.classes.get(path), class_count)
