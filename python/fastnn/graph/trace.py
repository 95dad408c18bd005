"""Records the leaves, guards and in-place updates of a graph while Python code builds it from ops."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from random import SystemRandom
from typing import Any, Self, TypeIs, cast

from ..base.arrays import Array, ValueConstraint
from ..base.ragged import Ragged, Rows, convert_to_numeric_rows, require_nonempty
from .dim import Dim, Size
from .dtypes import DType, Precision
from .evaluation import Guards, SizeValue
from .expressions import create_variable
from .nodes import Node, Value, Write, current_owners, hides_parameter_values
from .parameter import Parameter
from .sizes import Shape

# Identifies an array that is passed at each run.
type InputKey = str | tuple[Any, ...]
type LeafSource = Parameter | Rows | InputKey | Residual | MutableInput

_active_trace: ContextVar[Trace | None] = ContextVar("active_trace", default=None)
_seed_generator = SystemRandom()
_STREAMS_PER_RANK = 2**14
# The quotient of a stream by this is the index of its random source, and kernels receive the remainder.
STREAMS_PER_SOURCE = 2**32


def is_input_key(source: object) -> TypeIs[InputKey]:
    return isinstance(source, (str, tuple))


@dataclass(frozen=True, eq=False)
class Residual:
    """The source of a leaf that holds the float32 rounding error of an array or an input."""

    source: Rows | InputKey


@dataclass(frozen=True, eq=False)
class MutableInput:
    """The source of a leaf whose contiguous array is passed at each run, and is updated in place."""

    key: InputKey


@dataclass(frozen=True)
class TraceOptions:
    """The settings that traced code may depend on."""

    training: bool = False
    seed: int | None = None  # None draws one from the operating system
    precision: Precision = Precision.FLOAT32  # the lowest that passes may choose
    rank: int = 0  # of the process; each rank has its own random streams
    is_eager: bool = False  # whether the trace runs once on arrays, and not as the Program of a model
    is_shape_only: bool = False  # whether the trace has no data, and stands for all sizes
    is_step: bool = False  # whether it records the user's own step, with `assign` and `Optimizer.step`
    applies_updates: bool = True  # false in the evaluation of such a step, which changes no state


class Trace:
    """The graph under construction, as a context manager. Its fields change only through its methods.

    Each leaf has a source: a parameter, an array that is read at every run, or the key of an input.
    """

    def __init__(self, options: TraceOptions = TraceOptions()) -> None:
        self.options = options
        self.seed = _seed_generator.getrandbits(63) if options.seed is None else options.seed
        self.leaves: dict[Value, LeafSource] = {}
        self.variables: list[Dim] = []
        self.variable_values: list[SizeValue] = []
        self.guards: Guards = {}
        self.effects: list[Node] = []
        self.constraints: dict[tuple[Value, ValueConstraint], None] = {}  # an ordered set
        self.frozen: set[Parameter] = set()  # the parameters that frozen layers have used
        self.boolean_inputs: set[Value] = set()  # traced on boolean arrays, so they are masks and not indices
        self.index_inputs: set[InputKey] = set()  # read as indices, which boolean arrays would not have been
        # The Program is valid only while these return True.
        self.preconditions: list[Callable[[], bool]] = []
        self.is_differentiating = False  # whether a gradient scope is open
        self._parameter_leaves: dict[Parameter, Value] = {}
        self._exposed_values: dict[Parameter, Value] = {}  # the results of updates that replace a leaf
        self._encoded_leaves: set[Value] = set()
        # For derived indices: the original values, and the label in them that is ignored.
        self._index_sources: dict[Value, tuple[Value, int | None]] = {}
        self._buffers: dict[Value, Value] = {}  # the leaf that each result of an update aliases
        self._latest_values: dict[Value, Value] = {}  # the latest result for each updated leaf
        self._contexts: dict[type, object] = {}
        self._stream_count = 0
        self._stream_offset = options.rank * _STREAMS_PER_RANK
        self._tokens: list[tuple[Token[Trace | None], Token[bool]]] = []

    def __enter__(self) -> Self:
        self._tokens.append((_active_trace.set(self), hides_parameter_values.set(True)))
        return self

    def __exit__(self, *_: object) -> None:
        trace_token, hiding_token = self._tokens.pop()
        _active_trace.reset(trace_token)
        hides_parameter_values.reset(hiding_token)

    def get_context[Context](self, context_class: type[Context]) -> Context:
        """Return this trace's instance of `context_class`, which is constructed at the first call."""
        if context_class not in self._contexts:
            self._contexts[context_class] = context_class()
        return cast("Context", self._contexts[context_class])

    def add_variable(self, example: SizeValue) -> Dim:
        """Return a size that is passed at each run, and has the value `example` while tracing."""
        variable = create_variable(len(self.variables), is_ragged=not isinstance(example, int))
        self.variables.append(Dim(variable, example, self.guards))
        self.variable_values.append(example)
        return self.variables[-1]

    def add_input(
        self, key: InputKey, shape: Sequence[Size], *, dtype: DType = DType.FLOAT32, is_encoded: bool = False
    ) -> Value:
        """Return a leaf that is passed at each run. `is_encoded` marks one that a layer's encoder made."""
        leaf = self._add_leaf(tuple(shape), key, dtype)
        if is_encoded:
            self._encoded_leaves.add(leaf)
        return leaf

    def mark_boolean(self, leaf: Value) -> None:
        self.boolean_inputs.add(leaf)

    def add_mutable_input(self, key: InputKey, shape: Sequence[Size]) -> Value:
        """Return a leaf that is passed at each run, and that `update` must be called for."""
        return self._add_leaf(tuple(shape), MutableInput(key))

    def is_encoded(self, value: Value) -> bool:
        return self.options.is_shape_only or value in self._encoded_leaves

    def convert_to_value(self, operand: object, name: str = "an operand") -> Value:
        """Return a value, a parameter or an array-like `operand` as a value. `name` labels it in errors."""
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Parameter):
            rows = convert_to_numeric_rows(name, int(operand) if isinstance(operand, Dim) else operand)
            require_nonempty(name, rows)
            if isinstance(rows, Ragged):
                return self._add_leaf((len(rows), self.add_variable(rows.lengths), *rows.shape[2:]), rows)
            return self._add_leaf(rows.shape, rows)
        for owner in current_owners.get():
            if getattr(owner, "frozen", False):
                self.frozen.add(operand)
        if operand not in self._parameter_leaves:
            if operand.seed is None:
                operand.seed = (self.seed, len(self._parameter_leaves))
            self._parameter_leaves[operand] = self._add_leaf(operand.shape, operand, operand.dtype)
        return self._exposed_values.get(operand, self._parameter_leaves[operand])

    def substitute_leaf(self, leaf: Value, array: Array) -> None:
        """Read `leaf` from `array` in later runs, in place of its current source."""
        self.leaves[leaf] = array

    def read_residual(self, leaf: Value) -> Value | None:
        """Return the rounding residual of an input or array, or None if `leaf` is neither."""
        source = self.leaves.get(leaf)
        if source is None or isinstance(source, Parameter | Residual | MutableInput):
            return None
        return self._add_leaf(leaf.shape, Residual(source))

    def is_parameter(self, value: Value) -> bool:
        """Return whether `value` stands for a whole parameter, before or after an update."""
        return self.find_parameter(value) is not None

    def find_parameter(self, value: Value) -> Parameter | None:
        """Return the parameter that `value` stands for, before or after an update."""
        source = self.leaves.get(self._buffers.get(value, value))
        return source if isinstance(source, Parameter) else None

    def get_parameters(self) -> list[Parameter]:
        """Return the parameters that the traced code has used, in order of first use."""
        return list(self._parameter_leaves)

    def get_updated_parameters(self) -> set[Parameter]:
        return {
            parameter for parameter, leaf in self._parameter_leaves.items() if leaf in self._latest_values
        }

    def get_latest_value(self, parameter: Parameter) -> Value:
        """Return `parameter` after the updates that have been traced so far."""
        leaf = self.convert_to_value(parameter)
        return self._latest_values.get(leaf, leaf).view(leaf.shape)

    def update(self, node: Node, input_names: Collection[str]) -> dict[str, Value]:
        """Declare that the new `node` updates the parameters in `input_names` in place.

        Return their updated values, which alias the same buffers. Every earlier value keeps its contents for
        the nodes that read it. Updates of one buffer apply in trace order, each to the result of the last,
        and no gradient flows through them.
        """
        inputs, writes, results = dict(node.inputs), [], {}
        for name in input_names:
            value = inputs[name]
            buffer = self._buffers.get(value.root, value.root)
            if not isinstance(self.leaves.get(buffer), Parameter | MutableInput):
                raise ValueError(f"{name} must be a Parameter or the result of updating one, got {value!r}")
            old, new = self._latest_values.get(buffer, buffer), Value(value.shape, node, dtype=value.dtype)
            if old is not value.root:
                inputs[name] = old.view(value.shape)
            writes.append(Write(old, new))
            self._buffers[new], self._latest_values[buffer], results[name] = buffer, new, new
        node.inputs, node.writes = inputs, tuple(writes)
        self.effects.append(node)
        return results

    def expose_updates(self, parameters: Iterable[Parameter]) -> None:
        """Make later uses of `parameters` read the results of their updates so far."""
        for parameter in parameters:
            if (latest := self._latest_values.get(self._parameter_leaves[parameter])) is not None:
                self._exposed_values[parameter] = latest

    @contextmanager
    def open_gradient_scope(self, random_source_index: int) -> Iterator[None]:
        """Trace the block like an eager call of `value_and_grad`, whose updates are visible after it.

        Its random streams are those of a new trace, unless `random_source_index` is 0.
        """
        frozen, streams = self.frozen, (self._stream_count, self._stream_offset)
        self.frozen, self.is_differentiating = set(), True
        if random_source_index:
            self._stream_count, self._stream_offset = 0, random_source_index * STREAMS_PER_SOURCE
        try:
            yield
        finally:
            self.frozen, self.is_differentiating = frozen, False
            if random_source_index:
                self._stream_count, self._stream_offset = streams
        self.expose_updates(self._parameter_leaves)

    def add_constraint(self, value: Value, constraint: ValueConstraint) -> None:
        """Require the elements of `value` to satisfy `constraint`. Inputs are checked before a run."""
        self.constraints[value.root, constraint] = None

    def record_index_source(self, value: Value, original: Value, *, ignored: int | None = None) -> None:
        """Record that `value` holds the indices of `original`, rearranged or without the label `ignored`."""
        source, source_ignored = self._index_sources.get(original.root, (original, None))
        self._index_sources[value.root] = (source, source_ignored if ignored is None else ignored)

    def constrain_indices(self, value: Value, count: int, meaning: str) -> None:
        """Require `value` to hold integers in `[0, count)`. `meaning` names them in errors."""
        original, ignored = self._index_sources.get(value.root, (value, None))
        self.add_constraint(original, ValueConstraint(count, meaning, ignored))

    def allocate_random_stream(self) -> int:
        self._stream_count += 1
        return self._stream_count + self._stream_offset

    @contextmanager
    def borrow_random_streams(self) -> Iterator[None]:
        """Leave the random streams of this block to later ops too, whose numbers then do not depend on it."""
        stream_count = self._stream_count
        yield
        self._stream_count = stream_count

    @contextmanager
    def use_shared_random_streams(self) -> Iterator[None]:
        """Make the random ops that are traced in this block draw the same numbers on every rank."""
        offset, self._stream_offset = self._stream_offset, 0
        try:
            yield
        finally:
            self._stream_offset = offset

    @contextmanager
    def override_training(self, training: bool | None) -> Iterator[None]:
        """Trace this block with the option `training`, unless it is None."""
        options = self.options
        if training is not None:
            self.options = replace(options, training=training and options.applies_updates)
        try:
            yield
        finally:
            self.options = options

    def _add_leaf(self, shape: Shape, source: LeafSource, dtype: DType = DType.FLOAT32) -> Value:
        value = Value(shape, dtype=dtype)
        self.leaves[value] = source
        return value


def get_active_trace() -> Trace | None:
    return _active_trace.get()


def require_trace() -> Trace:
    trace = _active_trace.get()
    if trace is None:
        raise RuntimeError("a traced value was used after the call that traced it had returned")
    return trace
