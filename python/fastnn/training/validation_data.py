"""Resolves the `validation` argument of `fit`."""

from functools import partial
from numbers import Real
from typing import Any

from ..base.arrays import Array, is_array
from ..data.array_source import ArraySource
from ..data.iterable_source import require_passes
from ..data.reader import InputConsumer
from ..data.sources import DataSource, open_source
from ..data.validation import Tail, split_rows
from ..execution.evaluation import Evaluator
from ..execution.index_columns import are_index_columns_valid
from .class_labels import read_labels
from .fit_config import FitConfig
from .update_plan import FitContext


def add_validation(
    context: FitContext,
    consumer: InputConsumer,
    config: FitConfig,
    validation: object,
    requested_batch_size: int,
    epoch_count: int,
) -> FitConfig:
    """Return `config` with an evaluator for `validation`, and without any rows that it takes."""
    if validation is None:
        return config
    is_stateful = context.functions.get_structure().is_stateful
    if isinstance(validation, Real | Tail):
        config, source = _split_source(config, validation, is_stateful, context.seed)
    else:
        source = _open_validation_data(config, consumer, validation)
    require_passes(source, epoch_count)
    batch_size = config.batch_size if is_stateful or not config.source.row_count else requested_batch_size
    step, draw_seed = config.step, partial(int, context.seed)
    batch_size = min(batch_size, step.micro_batch_size or batch_size)
    try:
        evaluator = Evaluator(
            context.functions, source, step.objective, draw_seed, batch_size, step.precision, step.group
        )
    except ValueError as error:
        raise ValueError(f"in the validation data: {error}") from error
    if not isinstance(validation, Real | Tail):
        evaluator.check_sample()
        index_columns = config.first_step.info.index_columns
        if isinstance(source, ArraySource) and not are_index_columns_valid(source, index_columns):
            evaluator.compute_logs()
    return config._replace(validation=evaluator)


def _split_source(
    config: FitConfig, validation: Real | Tail, is_stateful: bool, seed: int
) -> tuple[FitConfig, DataSource]:
    """Return `config` with only the training rows, and the validation rows."""
    source, batch_size = config.source, config.batch_size
    fraction = validation.fraction if isinstance(validation, Tail) else validation
    if source.row_count is None:
        raise ValueError(
            f"a validation fraction of {fraction} cannot be held out of an iterable: pass the validation "
            "data itself"
        )
    if is_stateful and not isinstance(validation, Tail):
        raise ValueError(
            f"validation={fraction} selects random rows, which cannot be held out of a stateful model's: "
            "pass a Tail, or the validation data"
        )
    if isinstance(source, ArraySource) and source.split is not None:
        training_rows, validation_rows = source.split(validation)
    else:
        labels = None if isinstance(validation, Tail) else _find_strata(config)
        training_rows, validation_rows = split_rows(source.row_count, validation, labels, seed)
    if is_stateful:  # each row must keep its offset in its batch
        training_rows = training_rows[: len(training_rows) // batch_size * batch_size]
        validation_rows = validation_rows[-validation_rows[0] % batch_size :]
        if not len(training_rows) or not len(validation_rows):
            raise ValueError(
                f"a stateful model needs whole batches on both sides of Tail({fraction}), but got "
                f"{source.row_count} rows and batch_size={batch_size}"
            )
    batch_size = min(batch_size, sum(config.step.group.gather_shards(len(training_rows))))
    training_config = config._replace(source=source.select_rows(training_rows), batch_size=batch_size)
    return training_config, source.select_rows(validation_rows)


def _find_strata(config: FitConfig) -> Array | None:
    """Return the labels of the first output that has one class for each row."""
    for path in config.source.get_sample().target_paths:
        has_one_label = all(
            isinstance(size, int) and size == 1 for size in config.get_output_shape(path)[1:-1]
        )
        if has_one_label and (labels := read_labels(config, path)):
            _, column = labels
            return column.values
    return None


def _open_validation_data(config: FitConfig, consumer: InputConsumer, validation: Any) -> DataSource:
    reader = config.step.objective.create_reader(config.schema, consumer, "validation ")
    if (is_array(validation) and not reader.requires_targets) or (
        isinstance(validation, list) and not reader.reads_targets
    ):
        validation = (validation,)
    is_argument_tuple = isinstance(validation, tuple) or (
        isinstance(validation, list) and not isinstance(validation[0], tuple)
    )
    if (
        (is_argument_tuple and len(validation) not in (1, 2, 3))
        or is_array(validation)
        or isinstance(validation, str)
    ):
        length = f" of length {len(validation)}" if is_argument_tuple else ""
        raise TypeError(
            "validation must be a fraction, a Tail, (x, y), (x, y, sample_weight) or a data set, got a "
            f"{type(validation).__name__}{length}"
        )
    source = open_source(reader, *(validation if is_argument_tuple else (validation,)))
    if new_paths := reader.schema.classes.keys() - config.schema.classes.keys():
        labels = reader.schema.classes[new_paths.pop()][:3].tolist()
        raise ValueError(f"validation y holds strings, such as {labels}, but y holds numbers")
    return source
