"""Gradient accumulation: a step that adds the gradients of several micro-batches, and then applies the sum.

The training loop sees only whole batches, so no partial sum outlives a step. Each loss term is a weighted
mean over the batch, of which a micro-batch contributes its own mean times its share of the total weight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from .. import ops
from ..base.arrays import Array, FloatArray
from ..data.array_source import ArraySource
from ..execution.evaluation import describe_step
from ..execution.model_functions import ModelInfo, ModelSpecialization
from ..execution.runs import Run
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.program import Feed, Program
from ..graph.trace import InputKey, require_trace
from ..layers.trace_context import get_trace_context
from ..objectives.reducers import GRADIENT_NORM_PREFIX, MEAN
from ..objectives.step import StepGraph, TracedBatch, differentiate_sum
from ..ops.norms import compute_l1_l2_penalty
from ..ops.row_update import mark_looked_up_rows
from ..ops.update import apply_update
from .custom_plan import CustomPlan
from .update_plan import FitContext, StepConfig, UpdatePlan

_TERM_FACTORS, _GRADIENT_FACTOR = "term factors", "gradient factor"
# Micro-batch i of step t draws the random numbers of the step `t * _MAX_MICRO_BATCHES + i`.
_MAX_MICRO_BATCHES = 2**24

# Every step zeroes them first, so they are no part of the training state.
_gradient_sums: WeakKeyDictionary[Parameter, Parameter] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class _AccumulationInfo(ModelInfo):
    term_count: int = 1
    summed_parameters: Sequence[Parameter] = ()
    penalties: Mapping[Parameter, tuple[float, float]] = field(default_factory=dict)


def create_update_plan(context: FitContext, config: StepConfig) -> UpdatePlan:
    if config.objective.is_custom:
        return CustomPlan(context, config)
    return (UpdatePlan if config.micro_batch_size is None else AccumulationPlan)(context, config)


class AccumulationPlan(UpdatePlan):
    """Its specializations only add gradients. `execute_run` also runs the Program that applies them."""

    def specialize(self, data: ArraySource, batch_size: int) -> ModelSpecialization:
        if self._is_stateful:
            raise ValueError(
                f"micro_batch_size={self.config.micro_batch_size} is incompatible with a stateful layer, in "
                "which each row continues the same row of the previous batch: expected None"
            )
        return super().specialize(data, self._split_batch(batch_size)[0][0])

    def execute_run(
        self,
        run: Run,
        feeds: Mapping[InputKey, Feed],
        carried_state: dict[str, FloatArray],
        seed: int,
        first_step: int,
    ) -> tuple[list[FloatArray], int | None]:
        """`run` is one batch, and the results have an entry for each of its micro-batches."""
        info, data = _get_info(run), run.data
        runs, start = [], run.start
        for size, count in self._split_batch(run.batch_size):
            runs.append(Run(self.specialize(data, size), data, start, size, count))
            start += size * count
        execute_runs = partial(_execute_runs, runs, seed, first_step * _MAX_MICRO_BATCHES)
        # The total weight of a single term can divide the sum afterwards. Those of several must be known.
        factors = np.ones(1)
        if info.term_count > 1:
            factors = self._invert_total_weights(self._measure_weights(runs, feeds, seed, first_step), data)
        parameters = list(dict.fromkeys(item for run in runs for item in _get_info(run).summed_parameters))
        for parameter in parameters:
            _get_gradient_sum(parameter).memory.fill(0)
        factors = factors * (not data.is_padding_batch)
        results, weights, has_diverged = execute_runs({**feeds, _TERM_FACTORS: (factors[None], None)})
        factor = np.ones(1) if info.term_count > 1 else self._invert_total_weights(weights, data)
        program = self._specialize_update(parameters, info)
        norms = [np.empty(1, np.float32) for _ in program.compute_output_shapes()]
        feeds = {**feeds, _GRADIENT_FACTOR: (factor, None)}
        has_diverged |= program.run((), feeds, norms, seed=seed, first_step=first_step).has_diverged
        for name, norm in zip(self._group_logged_parameters(parameters), norms, strict=True):
            value_index, weight_index = info.layout.entries[GRADIENT_NORM_PREFIX + name][1]
            results[value_index][0], results[weight_index][0] = norm[0], 1
        has_diverged |= info.layout.find_invalid_loss(results, len(weights)) is not None
        return results, 1 if has_diverged else None

    def _split_batch(self, row_count: int) -> list[tuple[int, int]]:
        """Return sizes that differ by at most one, each with its count, so that no remainder is tiny."""
        count = -(-row_count // (self.config.micro_batch_size or row_count))
        size, remainder = divmod(row_count, count)
        return [(size + 1, remainder), (size, count - remainder)][not remainder :]

    def _invert_total_weights(self, weights: FloatArray, data: ArraySource) -> Array:
        """Return the reciprocal of each term's weight in the batch of all ranks, or zero if it has none."""
        local_totals = weights.sum(axis=0, dtype=np.float64) * (not data.is_padding_batch)
        totals = np.sum(self.config.group.all_gather(local_totals), axis=0)
        return np.asarray((totals > 0) / np.where(totals > 0, totals, 1))

    def _measure_weights(
        self, runs: Sequence[Run], feeds: Mapping[InputKey, Feed], seed: int, step: int
    ) -> FloatArray:
        """Return the terms' weights from a forward pass, and undo its updates of running statistics."""
        specialize = partial(self._specialize_trace, (self._key, "term weights"), self._trace_weights)
        runs = [
            Run(specialize(run.data, run.batch_size), run.data, run.start, run.batch_size, run.step_count)
            for run in runs
        ]
        copies = {item: item.memory.copy() for run in runs for item in run.specialization.program.written}
        try:
            return _execute_runs(runs, seed, step * _MAX_MICRO_BATCHES, feeds)[1]
        finally:
            for parameter, values in copies.items():
                parameter.memory[...] = values

    def _trace_weights(self, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        weights = _stack_weights(self._trace_objective(batch))
        return [weights], _AccumulationInfo.from_outputs(batch.outputs, term_count=weights.shape[0])

    def _trace_step(self, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        graph, trace, parameters = self._trace_objective(batch), require_trace(), self._list_parameters()
        if graph.explicit_gradients is not None or not trace.get_updated_parameters().isdisjoint(parameters):
            raise ValueError(
                f"micro_batch_size={self.config.micro_batch_size} needs a model that trains by the gradient "
                f"of a loss, but {type(batch.layer).__name__} computes its own updates: expected None"
            )
        weights, means = _stack_weights(graph), [mean for mean, _ in graph.list_loss_terms()]
        shares = ops.stop_gradient(weights * trace.add_input(_TERM_FACTORS, (1, len(means)))[0])
        gradients = differentiate_sum([mean * shares[index] for index, mean in enumerate(means)], parameters)
        self._require_gradients(gradients)
        # SGD at a rate of -1 adds a gradient to its sum, in the kernel that computes the gradient.
        rate = trace.convert_to_value(np.full((1, 1), -1.0))
        for parameter, gradient in gradients.items():
            addend = mark_looked_up_rows(gradient, ops.sum(shares)) if parameter.is_sparse else gradient
            apply_update("sgd", trace.convert_to_value(_get_gradient_sum(parameter)), addend, [], rate)
        for name in self._group_logged_parameters(gradients):  # `execute_run` sets their values and weights
            graph.add_log(GRADIENT_NORM_PREFIX + name, MEAN, [trace.convert_to_value(0.0) for _ in range(2)])
        results, info = describe_step(graph)
        return [*results, weights], _AccumulationInfo(
            **vars(replace(info, updated_parameters=list(gradients))),
            term_count=len(means),
            summed_parameters=list(gradients),
            penalties=get_trace_context().penalties,
        )

    def _specialize_update(self, parameters: Sequence[Parameter], info: _AccumulationInfo) -> Program:
        def trace_update() -> tuple[list[Value], ModelInfo]:
            trace = require_trace()
            factor = trace.add_input(_GRADIENT_FACTOR, (1,)).view(())
            gradients = self.config.group.all_reduce_gradients(
                {parameter: factor * _get_gradient_sum(parameter) for parameter in parameters}
            )
            terms = [
                compute_l1_l2_penalty(trace.convert_to_value(weight), *coefficients)
                for weight, coefficients in info.penalties.items()
            ]
            penalties = differentiate_sum(terms, parameters)
            gradients = {
                parameter: gradient + penalties[parameter] if parameter in penalties else gradient
                for parameter, gradient in gradients.items()
            }
            with trace.use_shared_random_streams():
                self._apply_gradients(gradients, {})
            return list(self._trace_gradient_norms(gradients).values()), info

        key = self._key, "update", tuple(map(id, parameters)), tuple(info.penalties.values())
        return self._functions.train.specialize(key, (), trace_update, self._options).program


def _get_info(run: Run) -> _AccumulationInfo:
    info = run.specialization.info
    assert isinstance(info, _AccumulationInfo)
    return info


def _get_gradient_sum(parameter: Parameter) -> Parameter:
    if parameter not in _gradient_sums:
        _gradient_sums[parameter] = Parameter(parameter.shape, trainable=False)
    return _gradient_sums[parameter]


def _stack_weights(graph: StepGraph) -> Value:
    return ops.stack([weight.view(()) for _, weight in graph.list_loss_terms()])


def _execute_runs(
    runs: Sequence[Run], seed: int, first_step: int, feeds: Mapping[InputKey, Feed]
) -> tuple[list[FloatArray], FloatArray, bool]:
    """Return the statistics and the terms' weights of all micro-batches, and whether one has diverged."""
    parts, has_diverged = [], False
    for run in runs:
        parts.append(
            [*run.allocate_statistics(), np.zeros((run.step_count, _get_info(run).term_count), "f4")]
        )
        has_diverged |= run.execute_steps(parts[-1], feeds, seed=seed, first_step=first_step).has_diverged
        first_step += run.step_count
    *results, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return results, weights, has_diverged
