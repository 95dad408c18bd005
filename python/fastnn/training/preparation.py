"""Converts the arguments of `fit` to a `FitConfig`, and validates them before any weight changes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.array_source import ArraySource
from ..data.iterable_source import require_passes
from ..data.reader import InputConsumer
from ..data.schema import Schema
from ..data.sources import DataSource
from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ..execution.data_checks import check_constraints, check_data, check_weights
from ..execution.evaluation import Evaluator
from ..execution.index_columns import are_index_columns_valid
from ..graph.dtypes import Precision
from ..objectives.objective import Objective
from ..objectives.weights import merge_totals
from ..optimizers.base import Optimizer
from ..optimizers.lbfgs import LBFGS
from ..optimizers.schedules import Schedule
from .accumulation import create_update_plan
from .class_labels import add_class_weights, resolve_classes
from .fit_config import FitConfig, require_logged
from .full_batch import check_full_batch_step
from .metric_checks import check_metric_functions
from .scaling import fit_table_encoders
from .update_plan import FitContext, StepConfig
from .validation_data import add_validation


class TrainingInputs(NamedTuple):
    """The data of a call once it is read, with the objective and the optimizer for it."""

    source: DataSource
    schema: Schema
    objective: Objective
    optimizer: Optimizer


class FitOptions(NamedTuple):
    """The other arguments of a call."""

    batch_size: int = 2**62  # all rows
    precision: Precision = Precision.FLOAT32
    class_weight: object = None
    epoch_count: int | None = None  # None for a single batch
    shuffle: bool = False
    validation: object = None
    group: ProcessGroup = SINGLE_PROCESS
    logs_gradient_norms: bool = False
    ema_decay: float | None = None
    micro_batch_size: int | None = None


def prepare_fit(
    context: FitContext,
    consumer: InputConsumer,
    x: object,
    read_inputs: Callable[[], TrainingInputs],
    options: FitOptions,
) -> FitConfig:
    """Return the config of a `fit`. It builds the model, and fits any `TableEncoder` that is new."""

    def split_data() -> FitConfig:
        config = create_config(context, read_inputs(), options)
        return add_validation(context, consumer, config, options.validation, options.batch_size, epoch_count)

    epoch_count = options.epoch_count or 0
    fit_table_encoders(consumer, x, options.validation, split_data)
    config = add_class_weights(context, split_data(), options.class_weight)
    _check_config(config, options.epoch_count)
    check_metric_functions(context, config)
    return _add_weight_totals(config)


def prepare_batch(context: FitContext, inputs: TrainingInputs, options: FitOptions) -> FitConfig:
    """Return the config of a `train_on_batch`."""
    config = add_class_weights(context, create_config(context, inputs, options), options.class_weight)
    _check_config(config, None)
    check_metric_functions(context, config)
    return config


def create_config(context: FitContext, inputs: TrainingInputs, options: FitOptions) -> FitConfig:
    """Build the model, trace its training step and check the data against it."""
    source, group = inputs.source, options.group
    sample = source.get_sample()
    if inputs.objective.is_custom:
        _check_custom_options(options)
    batch_size = (
        min(options.batch_size, sum(group.gather_shards(source.row_count)))
        if source.row_count
        else len(sample)
    )
    if isinstance(inputs.optimizer, LBFGS):
        batch_size = source.row_count or batch_size
    synchronizes_statistics = group.has_single_row_parts(source, batch_size)
    # Ranks that exchange statistics must run equally many forward passes, and have at most a few rows.
    is_whole_batch = synchronizes_statistics or bool(
        source.row_count and batch_size <= (options.micro_batch_size or 0)
    )
    step = StepConfig(
        inputs.objective.add_offsets(sample, group),
        inputs.optimizer,
        options.precision,
        group,
        options.logs_gradient_norms,
        synchronizes_statistics,
        ema_decay=options.ema_decay,
        micro_batch_size=None if is_whole_batch else options.micro_batch_size,
    )
    is_stateful = context.functions.build_layers(sample, step.objective).is_stateful
    if isinstance(inputs.optimizer, LBFGS):
        check_full_batch_step(step, source, is_stateful=is_stateful)
    if is_stateful and source.row_count:
        _check_stateful_options(options)
    plan = create_update_plan(context, step)
    first_step = plan.specialize(sample, batch_size)
    config = resolve_classes(
        context, FitConfig(step, source, inputs.schema, batch_size, options.shuffle, first_step, plan)
    )
    sample = config.source.get_sample()
    check_data(sample, first_step, step.objective)
    if isinstance(source, ArraySource) and not are_index_columns_valid(sample, first_step.info.index_columns):
        Evaluator(context.functions, sample, step.objective, partial(int, context.seed)).compute_logs()
    return config


def _check_custom_options(options: FitOptions) -> None:
    if options.micro_batch_size is not None or options.logs_gradient_norms:
        option = (
            "GradientNorms" if options.logs_gradient_norms else f"micro_batch_size={options.micro_batch_size}"
        )
        raise ValueError(f"{option} needs the built-in training step, but the model has its own train_step")


def _check_stateful_options(options: FitOptions) -> None:
    if options.shuffle:
        raise ValueError(
            "shuffle=True is incompatible with a stateful layer, in which each row continues the same row "
            "of the previous batch: pass shuffle=False"
        )
    if options.group.is_sharded:
        raise ValueError(
            "with sharded=True, a stateful model needs batches of one size on each rank: pass each shard as "
            "an iterable of batches"
        )


def _check_config(config: FitConfig, epoch_count: int | None) -> None:
    """Run the last checks, for `epoch_count` epochs or, if it is None, for a single batch."""
    source, schedule = config.source, config.step.optimizer.learning_rate
    check_weights(source.get_sample(), is_whole_source=isinstance(source, ArraySource))
    require_passes(source, epoch_count or 1)
    specs = config.step.objective.step.output_specs.values()
    if config.batch_size == 1 and any(spec.embeds_targets for spec in specs):
        raise ValueError(
            "a contrastive loss takes its negatives from the other rows of a batch, so batch_size and the "
            "number of rows must be at least 2, got batches of 1"
        )
    if isinstance(schedule, Schedule):
        has_epochs = epoch_count is not None
        batch_count = config.step.group.count_batches(source, config.batch_size) if has_epochs else None
        schedule._evaluate_at(np.zeros(1, np.int64), batch_count)
        if not has_epochs and (plateau := schedule._find_plateau()) is not None:
            require_logged(type(plateau).__name__, plateau.monitor, [])


def _add_weight_totals(config: FitConfig) -> FitConfig:
    if not config.weighted_paths or (data := config.source.read_targets()) is None:
        return config
    if data is not config.source:
        check_constraints(data, config.first_step)
    return config._replace(
        weight_totals=merge_totals(config.step.group.gather_shards(config.sum_weights(data)))
    )
