"""Computes the loss and the metrics of a data source."""

from collections.abc import Callable
from functools import partial

from ..data.array_source import ArraySource
from ..data.sources import DataSource
from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ..graph.dtypes import Precision
from ..graph.nodes import Value
from ..layers.trace_context import get_trace_context
from ..objectives.objective import Objective
from ..objectives.step import StepGraph, TracedBatch
from .data_checks import check_data, check_weights
from .inference import InferencePass, get_carry_mode
from .model_functions import ModelFunctions, ModelInfo, get_trace_options


def describe_step(graph: StepGraph) -> tuple[list[Value], ModelInfo]:
    """Return the results and the info of a traced evaluation or training step."""
    context = get_trace_context()
    for layer, _ in context.scaled_outputs.values():
        if layer not in context.statistics_inputs and not layer.is_fitted:
            raise ValueError(f"{layer!r} must be the last layer of an output that has targets")
    return graph.results, ModelInfo.from_outputs(
        graph.batch.outputs,
        layout=graph.layout,
        label_paths=graph.label_paths,
        scalers=list(context.statistics_inputs),
    )


def _trace_evaluation(objective: Objective, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
    return describe_step(objective.trace_step(batch))


class Evaluator:
    """Evaluates one data source any number of times, with the same random numbers."""

    def __init__(
        self,
        functions: ModelFunctions,
        source: DataSource,
        objective: Objective,
        draw_seed: Callable[[], int],
        batch_size: int | None = None,
        precision: Precision = Precision.FLOAT32,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.source, self._objective = source, objective
        self.replace_objective = partial(
            Evaluator,
            functions,
            source,
            draw_seed=draw_seed,
            batch_size=batch_size,
            precision=precision,
            group=group,
        )
        specialize = partial(
            functions.specialize,
            functions.evaluate,
            objective.key,
            objective.adapt_options(get_trace_options(False, precision)),
            get_carry_mode(functions.get_structure(), source, batch_size),
            partial(_trace_evaluation, objective),
            callees=objective.callees,
        )
        self._pass = InferencePass(source, specialize, batch_size, draw_seed, group)
        self.specialization = specialize(source.get_sample(), self._pass.batch_size)
        check_weights(source.get_sample(), is_whole_source=isinstance(source, ArraySource))

    def check_sample(self) -> None:
        check_data(self.source.get_sample(), self.specialization, self._objective)

    def compute_logs(self) -> dict[str, float]:
        return self._pass.accumulate_statistics(self._objective).compute_logs()
