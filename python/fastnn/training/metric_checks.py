"""Calls new metric functions once before training, since they would otherwise first fail after an epoch."""

import warnings
from functools import partial

import numpy as np

from ..data.sources import DataSource
from ..execution.evaluation import Evaluator
from .fit_config import FitConfig
from .update_plan import FitContext

_TRIAL_ROW_COUNT = 256


def check_metric_functions(context: FitContext, config: FitConfig) -> None:
    """A function may need more rows than the trial has, so only a failure on all rows is raised."""
    step, source = config.step, config.source
    metrics = [metric for metrics in step.objective.metrics.values() for metric in metrics]
    if all(metric._get_score_function() is None for metric in metrics):
        return
    if step.objective.metrics == context.state.objective.metrics or step.objective.learning_rule is not None:
        return

    def evaluate_rows(rows: DataSource) -> None:
        batch_size = step.micro_batch_size or config.batch_size
        Evaluator(
            context.functions, rows, step.objective, partial(int, context.seed), batch_size
        ).compute_logs()

    sample = source.get_sample()
    with warnings.catch_warnings(action="ignore"):  # such as those about classes that are never predicted
        try:
            evaluate_rows(sample.select_rows(np.arange(min(len(sample), _TRIAL_ROW_COUNT))))
        except Exception:
            if source.row_count is None or step.group.is_sharded:  # which cannot provide all rows
                return
        else:
            return
        evaluate_rows(source)
