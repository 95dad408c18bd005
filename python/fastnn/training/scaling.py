"""Fits `Normalize`, `ScaleTargets` and `TableEncoder` layers to the training rows."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..base.arrays import Array
from ..base.dataframes import is_frame
from ..base.trees import flatten_tree
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from ..data.reader import InputConsumer
from ..data.validation import Tail
from ..execution.inference import InferencePass
from ..execution.model_functions import ModelInfo
from ..graph.nodes import Value
from ..graph.trace import TraceOptions
from ..layers.base import begin_build_transaction
from ..layers.table import TableEncoder
from ..layers.trace_context import get_trace_context
from ..objectives.reducers import LogLayout
from ..objectives.regression_metrics import MomentReducer, sum_columns, trace_moments
from ..objectives.step import TracedBatch
from ..ops.reduction import create_filled
from ..ops.residuals import MAX_OFFSET_RATIO, get_residual, subtract_offset
from .accumulation import create_update_plan
from .fit_config import FitConfig
from .update_plan import FitContext


def fit_table_encoders(
    consumer: InputConsumer, x: object, validation: object, split_data: Callable[[], FitConfig]
) -> None:
    """Fit new encoders to the training rows. `split_data` needs fitted ones, so a dry run uses all rows."""
    unfitted = []
    for path, frame in flatten_tree(x).items():
        encoder = consumer._find_encoder(key := ColumnKey("x", path), frame) if is_frame(frame) else None
        if isinstance(encoder, TableEncoder) and encoder.columns is None:
            unfitted.append((encoder, str(key), frame))
    training_rows = None
    if unfitted and isinstance(validation, Real | Tail):
        with begin_build_transaction(keep=False):
            for encoder, name, frame in unfitted:
                encoder._fit_columns(name, frame, None)
            source = split_data().source
            assert isinstance(source, ArraySource)
            training_rows = source.row_indices
    for encoder, name, frame in unfitted:
        encoder._fit_columns(name, frame, training_rows)


def fit_scalers(context: FitContext, config: FitConfig, *, can_read_all_rows: bool) -> FitConfig:
    """Fit each new layer that standardizes by the training rows, and return `config` traced with them."""
    for layer in config.first_step.info.scalers:
        if layer.is_fitted:
            continue
        if not can_read_all_rows:
            raise ValueError(
                f"{type(layer).__name__} must see all training rows before the first step, which single "
                "batches do not allow: call fit(x, y, loss=..., epochs=0) on some typical rows first"
            )
        _fit_scaler(context, config, layer)
        first_step = create_update_plan(context, config.step).specialize(
            config.source.get_sample(), config.batch_size
        )
        config = config._replace(first_step=first_step)  # a fitted layer may trace differently
    return config


def _fit_scaler(context: FitContext, config: FitConfig, layer: Any) -> None:
    """Features that are far from zero are measured again, relative to the mean of the first pass."""
    total_weight, mean, variance, has_residuals = _measure_features(context, config, layer, None)
    if (mean**2 > MAX_OFFSET_RATIO**2 * variance).any():
        offset = mean.astype(np.float32)
        total_weight, mean, variance, has_residuals = _measure_features(context, config, layer, offset)
        mean = mean + offset
    try:
        layer._set_statistics(total_weight, mean, variance, has_residuals)
    except ValueError as error:
        raise ValueError(
            f"{type(layer).__name__} got values too large to square in float32, with a mean of up to "
            f"{np.max(np.abs(mean)):g}: scale them down first"
        ) from error


def _measure_features(
    context: FitContext, config: FitConfig, layer: Any, offset: Array | None
) -> tuple[float, Array, Array, Array]:
    """Return the total weight, each feature's mean and variance, and whether it has rounding residuals.

    The values are those that `layer` standardizes, minus `offset`. Residuals are read only with an offset.
    """
    functions, objective = context.functions, config.step.objective

    def trace_statistics(batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        label_paths = objective.trace_step(batch).label_paths
        results: list[Value] = []
        entries = {}
        sample_weight = batch.inputs.get(ColumnKey("sample_weight"))
        for x, weights in get_trace_context().statistics_inputs[layer]:
            is_by_row = (
                sample_weight is not None and sample_weight.ndim == 1 and x.shape[0] is sample_weight.shape[0]
            )
            weights = sample_weight if weights is None and is_by_row else weights  # noqa: PLW2901
            start = len(results)
            results += trace_moments(x if offset is None else subtract_offset(x, offset), weights)
            results.append(
                create_filled(layer.mean.shape, 0.0) if offset is None else sum_columns(abs(get_residual(x)))
            )
            entries[str(start)] = MomentReducer(), range(start, len(results))
        return results, ModelInfo.from_outputs(
            batch.outputs, layout=LogLayout(entries), label_paths=label_paths
        )

    key = (layer, objective.key, None if offset is None else offset.tobytes())
    specialize = partial(
        functions.specialize,
        functions.evaluate,
        key,
        objective.adapt_options(TraceOptions()),
        None,
        trace_statistics,
        callees=objective.callees,
    )
    inference = InferencePass(config.source, specialize, None, partial(int, context.seed), config.step.group)
    sums: Any = sum(parts[0] for parts in inference.accumulate_statistics(objective).sums.values())
    mean, mean_square, residual = sums[1:].reshape(3, -1) / sums[0]
    return sums[0], mean, mean_square - mean**2, residual > 0
