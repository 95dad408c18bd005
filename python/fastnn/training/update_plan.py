"""What a training step updates, and how it is traced."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..base.arrays import FloatArray
from ..base.trees import Path
from ..data.array_source import ArraySource
from ..distributed.process_group import ProcessGroup
from ..execution.evaluation import describe_step
from ..execution.model_functions import (
    ModelFunctions,
    ModelInfo,
    ModelSpecialization,
    TraceResults,
    get_trace_options,
)
from ..execution.runs import Run
from ..graph.dtypes import Precision
from ..graph.nodes import OwnerScope, Value
from ..graph.parameter import Parameter
from ..graph.program import Feed
from ..graph.trace import InputKey, require_trace
from ..layers.trace_context import get_trace_context
from ..objectives.objective import Objective
from ..objectives.reducers import GRADIENT_NORM_PREFIX, MEAN
from ..objectives.step import StepGraph, TracedBatch
from ..ops.norms import compute_global_norm
from ..optimizers.base import Coefficient, Optimizer
from ..optimizers.groups import DEFAULT_ROLE, ParameterRole
from .state import TrainingState
from .weight_average import select_averaged_parameters


class FitContext(NamedTuple):
    """The parts of a model that training uses."""

    functions: ModelFunctions
    state: TrainingState
    seed: int


class StepConfig(NamedTuple):
    """The settings of a call that its training step depends on."""

    objective: Objective
    optimizer: Optimizer
    precision: Precision
    group: ProcessGroup
    logs_gradient_norms: bool
    synchronizes_statistics: bool  # whether batch norm on vectors takes its statistics from all ranks
    class_weighted_paths: tuple[Path, ...] = ()
    ema_decay: float | None = None
    micro_batch_size: int | None = None  # None if no batch is split


class UpdatePlan:
    """The training step for the model as it is now. Create another after user code has run.

    Parameters with equal update counts and roles form an update group, and share their coefficients.
    """

    def __init__(self, context: FitContext, config: StepConfig) -> None:
        self.config = config
        self._functions, self._optimizer_state = context.functions, context.state.optimizer_state
        structure = context.functions.get_structure()
        counts = self._optimizer_state.update_counts if config.optimizer is context.state.optimizer else {}
        self._roles = config.optimizer._assign_roles(context.functions.model)
        groups: dict[tuple[int, ParameterRole], list[Parameter]] = {}
        for parameter in structure.trainable_parameters:
            key = counts.get(parameter, 0), self._roles.get(parameter, DEFAULT_ROLE)
            groups.setdefault(key, []).append(parameter)
        self._update_groups = [(role, group) for (_, role), group in groups.items()]
        self._average = context.state.weight_average
        self.averaged_parameters = (
            [] if config.ema_decay is None else select_averaged_parameters(context.functions.model)
        )
        self._is_stateful = structure.is_stateful
        self._options = get_trace_options(True, config.precision, config.group.rank)
        self._key: object = (
            config.objective.key,
            config.optimizer._get_key(),
            tuple([(role, *map(id, group)) for role, group in self._update_groups]),  # the Program holds them
            tuple([id(self._average.get_slot(parameter)) for parameter in self.averaged_parameters]),
            config.class_weighted_paths,
            config.logs_gradient_norms,
            config.group,
            config.synchronizes_statistics,
            config.micro_batch_size is None,
        )

    def specialize(self, data: ArraySource, batch_size: int) -> ModelSpecialization:
        return self._specialize_trace(self._key, self._trace_step, data, batch_size)

    def _specialize_trace(
        self, key: object, trace_results: TraceResults, data: ArraySource, batch_size: int
    ) -> ModelSpecialization:
        functions, config = self._functions, self.config
        return functions.specialize(
            functions.train,
            key,
            self._options,
            "stateful" if self._is_stateful else None,
            trace_results,
            data,
            batch_size,
            callees=config.objective.callees,
            all_reduce=config.group.all_reduce if config.synchronizes_statistics else None,
        )

    def create_coefficient_feeds(self, learning_rate: Coefficient, step_count: int) -> dict[InputKey, Feed]:
        """Return the optimizer's coefficients for the next `step_count` steps."""
        feeds: dict[InputKey, Feed] = {}
        counts, optimizer = self._optimizer_state.update_counts, self.config.optimizer
        for index, (role, group) in enumerate(self._update_groups):
            first_count = max([counts.get(parameter, 0) for parameter in group]) + 1
            table = optimizer._create_variant(role)._create_coefficient_table(
                learning_rate, np.arange(first_count, first_count + step_count)
            )
            feeds["coefficients", index] = table, None
        return feeds

    def create_run_feeds(self, run: Run, batches_per_epoch: int | None) -> dict[InputKey, Feed]:
        """Return the coefficients of any optimizers besides that of the config."""
        return {}

    def count_updates(self, run: Run, step_count: int) -> None:
        self._optimizer_state.count_updates(run.specialization.info.updated_parameters, step_count)

    def roll_back(self, run: Run, step_count: int) -> None:
        """Reset any optimizers besides that of the config, after `step_count` steps have been undone."""

    def execute_run(
        self,
        run: Run,
        feeds: Mapping[InputKey, Feed],
        carried_state: dict[str, FloatArray],
        seed: int,
        first_step: int,
    ) -> tuple[list[FloatArray], int | None]:
        """Return the statistics of the run's steps and, if one has diverged, its number, counted from 1."""
        results = run.allocate_statistics()
        result = run.execute_steps(
            results, feeds, carried_state=carried_state, seed=seed, first_step=first_step
        )
        if (
            index := run.specialization.info.layout.find_invalid_loss(results, result.step_count)
        ) is not None:
            return results, index + 1
        return results, result.step_count if result.has_diverged else None

    def _list_parameters(self) -> list[Parameter]:
        return [parameter for _, group in self._update_groups for parameter in group]

    def _trace_objective(self, batch: TracedBatch) -> StepGraph:
        config = self.config
        return config.objective.trace_step(replace(batch, class_weighted_paths=config.class_weighted_paths))

    def _trace_step(self, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        graph = self._trace_objective(batch)
        with require_trace().use_shared_random_streams():  # gradient noise must be equal on all ranks
            self._trace_updates(graph)
        return describe_step(graph)

    def _trace_updates(self, graph: StepGraph) -> None:
        config, optimizer = self.config, self.config.optimizer
        # The update adds the gradient of a weight's penalty itself, unless the sum must be clipped or logged.
        needs_sum = bool(optimizer.clip_norm or optimizer.clip_value or config.logs_gradient_norms)
        gradients = graph.compute_gradients(
            self._list_parameters(), config.group, includes_weight_penalties=needs_sum
        )
        self._require_gradients(gradients)
        for name, norm in self._trace_gradient_norms(gradients).items():
            graph.add_log(GRADIENT_NORM_PREFIX + name, MEAN, [norm])
        self._apply_gradients(gradients, {} if needs_sum else get_trace_context().penalties)

    def _require_gradients(self, gradients: Mapping[Parameter, Value]) -> None:
        parameters = self._list_parameters()
        if not gradients and require_trace().get_updated_parameters().isdisjoint(parameters):
            raise ValueError(
                f"there is nothing to train: the loss depends on none of the {len(parameters)} parameters "
                f"of this {type(self._functions.model).__name__} that are not frozen"
            )

    def _apply_gradients(
        self, gradients: Mapping[Parameter, Value], penalties: Mapping[Parameter, tuple[float, float]]
    ) -> None:
        optimizer = self.config.optimizer
        coefficients: dict[Parameter, Value] = {}
        for index, (role, group) in enumerate(self._update_groups):
            coefficients |= dict.fromkeys(group, optimizer._create_variant(role)._trace_coefficients(index))
        updates = {
            parameter: (gradient, coefficients[parameter]) for parameter, gradient in gradients.items()
        }
        optimizer._trace_updates(self._optimizer_state, updates, penalties, self._roles)
        if self.averaged_parameters:
            self._average.trace_updates(self.averaged_parameters)

    def _group_logged_parameters(self, parameters: Collection[Parameter]) -> dict[str, list[Parameter]]:
        """Return `parameters` by the name of their layer if gradient norms are logged, and else nothing."""
        groups: dict[str, list[Parameter]] = {}
        for name, parameter in (
            self._functions.model.parameters().items() if self.config.logs_gradient_norms else ()
        ):
            if parameter in parameters:
                groups.setdefault(name.rpartition(".")[0] or name, []).append(parameter)
        return groups

    def _trace_gradient_norms(self, gradients: Mapping[Parameter, Value]) -> dict[str, Value]:
        with OwnerScope("gradient norms"):
            return {
                name: compute_global_norm(gradients[parameter] for parameter in parameters)
                for name, parameters in self._group_logged_parameters(gradients).items()
            }
