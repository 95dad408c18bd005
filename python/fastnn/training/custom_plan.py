"""Connects a model's own `train_step`, and the optimizers that it calls, to `fit`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

from ..distributed.process_group import ProcessGroup
from ..execution.evaluation import describe_step
from ..execution.model_functions import ModelInfo
from ..execution.runs import Run
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.program import Feed
from ..graph.trace import InputKey, require_trace
from ..objectives.step import TracedBatch
from ..optimizers.attached import find_optimizers
from ..optimizers.traced_steps import TracedSteps
from .update_plan import FitContext, StepConfig, UpdatePlan


class CustomPlan(UpdatePlan):
    """The optimizer of its config updates nothing. The state of the model's optimizers is their own."""

    def __init__(self, context: FitContext, config: StepConfig) -> None:
        super().__init__(context, config)
        self._update_groups = []
        self._options = config.objective.adapt_options(self._options)
        self._key = (
            config.objective.key,
            tuple([id(self._average.get_slot(parameter)) for parameter in self.averaged_parameters]),
            config.group,
            config.synchronizes_statistics,
        )

    def create_run_feeds(self, run: Run, batches_per_epoch: int | None) -> dict[InputKey, Feed]:
        steps = _get_steps(run)
        tables = steps.create_tables(run.step_count, batches_per_epoch)
        return {key: (table, None) for key, table in zip(steps.table_keys, tables, strict=True)}

    def count_updates(self, run: Run, step_count: int) -> None:
        _get_steps(run).count_runs(step_count)

    def roll_back(self, run: Run, step_count: int) -> None:
        _get_steps(run).roll_back(step_count)

    def _trace_step(self, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        trace, model = require_trace(), batch.layer
        steps = trace.get_context(TracedSteps)
        steps.reduce_gradients = partial(_average_gradients, self.config.group, batch.count_rows())
        graph = self._trace_objective(batch)
        steps.reduce_gradients = dict  # `steps` outlives the trace
        for optimizer in steps.optimizers:
            if optimizer not in find_optimizers(model).values():
                raise ValueError(
                    f"train_step uses {optimizer!r}, which the model does not hold, so its state would not "
                    f"be saved: store it in an attribute of {type(model).__name__}"
                )
        if trace.get_updated_parameters().isdisjoint(model.parameters().values()):
            raise ValueError(
                f"train_step updates no parameter of {type(model).__name__}: call an optimizer's step, "
                "or assign"
            )
        if self.averaged_parameters:
            self._average.trace_updates(self.averaged_parameters)
        results, info = describe_step(graph)
        return results, replace(info, optimizer_steps=steps)


def _get_steps(run: Run) -> TracedSteps:
    return cast(TracedSteps, run.specialization.info.optimizer_steps)


def _average_gradients(
    group: ProcessGroup, row_count: Value, gradients: Mapping[Parameter, Value]
) -> Mapping[Parameter, Value]:
    """Each rank's gradient is that of a mean over its rows, and is weighted by their number."""
    if not gradients:
        return gradients
    terms = group.scale_loss_terms([(gradient, row_count) for gradient in gradients.values()])
    return group.all_reduce_gradients(dict(zip(gradients, terms, strict=True)))
