"""The compiled functions of one model, and the part of their traces that they share."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from .. import _native
from ..base.trees import Path, flatten_tree, map_paths
from ..data.array_source import ArraySource
from ..graph.dim import get_expression
from ..graph.dtypes import Precision
from ..graph.evaluation import SizeValue, evaluate_expression
from ..graph.expressions import Expression
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.trace import TraceOptions, require_trace
from ..layers.base import Layer
from ..layers.encoder import select_encoders
from ..layers.trace_context import CarryMode, RecurrentState, get_trace_context
from ..objectives.activations import Activation, get_final_activation
from ..objectives.objective import Objective
from ..objectives.reducers import LogLayout
from ..objectives.step import TracedBatch
from .cache_insertion import insert_caches
from .compiled_function import CompiledFunction, GuardScope
from .index_columns import IndexColumns, find_index_columns
from .kv_cache import CacheLayout
from .row_journal import JournalContext, RowJournal, find_complete_journals
from .specialization import Specialization
from .streaming import find_streamed_nodes
from .tracing import build_model, check_parameters, trace_inputs, trace_model


@cache
def get_trace_options(is_training: bool, precision: Precision, rank: int = 0) -> TraceOptions:
    """Equal options are one object, so that comparing the keys of a cache is quick."""
    return TraceOptions(training=is_training, precision=precision, rank=rank)


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What a trace has shown about a model."""

    output_structure: Any  # its tuples and dicts, with the string "output" for each leaf
    shapes: Mapping[Path, list[Expression]]
    activations: Mapping[Path, Activation]  # that end the model, or were appended to it
    offsets: Mapping[Path, Parameter] = field(default_factory=dict)  # to add to predictions in float64
    layout: LogLayout = field(default_factory=LogLayout)
    label_paths: Collection[Path] = ()  # the outputs whose targets are class labels
    scalers: Sequence[Any] = ()  # the layers that are fitted to the statistics of the training data
    updated_parameters: Sequence[Parameter] = ()  # the model's, without optimizer slots
    journals: Mapping[Parameter, RowJournal] = field(default_factory=dict)  # of the tables updated by rows
    index_columns: Sequence[IndexColumns] | None = None  # None if only a run can validate the indices
    carried_names: Sequence[str] = ()  # of recurrent state, whose final values are the last results
    cache_layout: CacheLayout = field(default_factory=CacheLayout)  # of `Model.step`
    optimizer_steps: object = None  # the `TracedSteps` of a model's own `train_step`

    @classmethod
    def from_outputs(cls, outputs: object, **fields: Any) -> ModelInfo:
        values = flatten_tree(outputs)
        return cls(
            map_paths(lambda *_: "output", outputs),
            {path: list(map(get_expression, value.shape)) for path, value in values.items()},
            {path: get_final_activation(value) for path, value in values.items()},
            **fields,
        )

    def get_output_shape(self, path: Path, variables: Sequence[SizeValue]) -> tuple[Any, ...]:
        return tuple([evaluate_expression(size, variables) for size in self.shapes[path]])


type ModelSpecialization = Specialization[ModelInfo]
# Returns the specialization for a chunk of data and a batch size.
type Specializer = Callable[[ArraySource, int], ModelSpecialization]
# Continues a trace after the forward pass, and returns the Program's results.
type TraceResults = Callable[[TracedBatch], tuple[Sequence[Value], ModelInfo]]


@dataclass(eq=False)
class ModelStructure:
    """What a walk over a model's layers finds. It is cached until the model changes."""

    parameters: list[Parameter]
    trainable_parameters: list[Parameter]
    encoders: list[Layer]
    is_stateful: bool
    is_initialized: bool  # whether all layers are built and all parameters have a seed


class StepPlan(NamedTuple):
    """What the fast path of `Model.step` needs before it runs a session, for one shape of `x`."""

    names: frozenset[str]  # of all arrays in the state
    carried_names: Sequence[str]
    cache_layout: CacheLayout
    step_counts: Sequence[SizeValue]


class CallSeeds:
    """The seeds of successive inference calls that have random ops.

    They are derived from the model's seed.
    """

    def __init__(self, model: Layer) -> None:
        self._model: weakref.ref[Any] = weakref.ref(model)
        self._seed: int | None = None
        self._call_indices = itertools.count()

    def draw_seed(self) -> int:
        model: Any = self._model()
        seed: int = model.seed
        if seed != self._seed:
            self._seed, self._call_indices = seed, itertools.count()
        call_index = next(self._call_indices)
        return hash((seed, call_index)) % 2**64 if call_index else seed


class ModelFunctions:
    """It refers to its model weakly, so that deleting the model frees both at once."""

    def __init__(self, model: Layer) -> None:
        self._model = weakref.ref(model)
        self._scope = GuardScope(model)
        self._structure: ModelStructure | None = None
        self._is_built = False
        self._scope.add_clear_callback(self._clear_structure)
        self.lock = self._scope.lock
        # The recent input shapes for which `model(x)` works eagerly, but not as a prediction.
        self.eager_signatures: deque[object] = deque(maxlen=32)
        self.step_plans: dict[Hashable, StepPlan] = {}
        self.draw_seed = CallSeeds(model).draw_seed
        self.predict: CompiledFunction[ModelInfo] = CompiledFunction(self._scope, draw_seed=self.draw_seed)
        self.evaluate: CompiledFunction[ModelInfo] = CompiledFunction(self._scope)
        self.train: CompiledFunction[ModelInfo] = CompiledFunction(self._scope)

    @property
    def model(self) -> Layer:
        model = self._model()
        assert model is not None
        return model

    def get_structure(self) -> ModelStructure:
        with self.lock.current:
            self._scope.validate_guard()
            if self._structure is None:
                model = self.model
                members = [model, *model.named_members().values()]
                layers = [member for member in members if isinstance(member, Layer)]
                parameters = [member for member in members if isinstance(member, Parameter)]
                frozen = model._get_frozen_parameters() if any(layer.frozen for layer in layers) else ()
                self._structure = ModelStructure(
                    parameters,
                    [
                        parameter
                        for parameter in parameters
                        if parameter.trainable and parameter not in frozen
                    ],
                    select_encoders(layers),
                    is_stateful=any(getattr(layer, "stateful", False) is True for layer in layers),
                    is_initialized=all(layer._has_input_shape for layer in layers)
                    and all(parameter.seed is not None for parameter in parameters),
                )
            return self._structure

    def get_encoders(self) -> list[Layer]:
        """Return the layers that encode raw inputs. It takes no lock, since prefetching threads call it."""
        structure, guard = self._structure, self._scope.guard
        if self._is_built and structure and guard and _native.is_unchanged(guard.snapshot):
            return structure.encoders
        return select_encoders(layer for _, layer in self.model._iter_layers())

    def has_read_attribute(self, name: str) -> bool:
        return (guard := self._scope.guard) is not None and guard.has_read_attribute(name)

    def _clear_structure(self) -> None:
        self._structure, self._is_built = None, False
        self.eager_signatures.clear()
        self.step_plans.clear()

    def build_layers(self, data: ArraySource, objective: Objective | None = None) -> ModelStructure:
        """Build any new layers for `data`. Call it whenever user code may have run.

        An `objective` that is the model's own `train_step` builds them when it is traced instead.
        """
        if objective is not None and objective.is_custom:
            return self.get_structure()
        with self.lock.current:
            if self._is_built:
                structure = self.get_structure()
                if self._is_built:  # which a change to the model has not reset
                    return structure
            if not all(layer._has_input_shape for _, layer in self.model._iter_layers()):
                build_model(self.model, data)
            structure = self.get_structure()
            self._is_built = True  # even if `forward` does not call every layer
            return structure

    def specialize(
        self,
        function: CompiledFunction[ModelInfo],
        key: object,
        options: TraceOptions,
        carry_mode: CarryMode | None,
        trace_results: TraceResults,
        data: ArraySource,
        batch_size: int,
        *,
        callees: object = (),
        all_reduce: Callable[[Value], Value] | None = None,
    ) -> ModelSpecialization:
        """Return `function` for the forward pass followed by `trace_results`, which `key` must identify."""

        def trace_function() -> tuple[list[Value], ModelInfo]:
            model, context = self.model, get_trace_context()
            context.all_reduce = all_reduce
            require_trace().get_context(JournalContext).is_enabled = True
            if carry_mode:
                names = {layer: name for name, layer in model._iter_layers()}
                context.recurrent_state = RecurrentState(carry_mode, names)
            traced = (
                (trace_inputs(data, batch_size), None)
                if options.is_step
                else trace_model(model, data, batch_size)
            )
            results, info = trace_results(TracedBatch(model, data, *traced))
            parameters = set(model.parameters().values())
            if self._structure is not None and parameters != set(self._structure.parameters):
                self._structure = None  # the trace has built layers
            check_parameters(parameters)
            updated_parameters = require_trace().get_updated_parameters().union(info.updated_parameters)
            info = replace(
                info,
                updated_parameters=list(parameters & updated_parameters),
                journals=find_complete_journals(require_trace()),
                index_columns=find_index_columns(require_trace()),
            )
            if (state := context.recurrent_state) is None:
                return list(results), info
            if state.is_streaming:
                nodes = find_streamed_nodes(state, results)
                info = replace(info, cache_layout=insert_caches(state, nodes, context.max_lengths))
            return [*results, *state.final_values.values()], replace(
                info, carried_names=list(state.final_values)
            )

        sizes = [batch_size, *data.symbolic_sizes]
        return function.specialize((key, carry_mode, data.signature), sizes, trace_function, options, callees)
