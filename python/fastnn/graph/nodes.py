"""The elements of a graph: ops, the nodes that apply them, and the values between nodes."""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

from ..base.arrays import Array
from ..base.csr import create_deferral, is_called_by_sparse_matmul
from .dim import Dim
from .dtypes import DType
from .evaluation import RAGGED_ADVICE
from .fused import FusedWork
from .op import OpSchema
from .sizes import Shape, is_ragged
from .target import Target

# The layers or labels that new nodes belong to, outermost first. Profiles show the last.
current_owners: ContextVar[tuple[object, ...]] = ContextVar("current_owners", default=(None,))
# The function that the user called, such as "ops.transpose". Error messages show it.
current_operation: ContextVar[str | None] = ContextVar("current_operation", default=None)
# True in traced code, where reading a parameter's values would turn them into constants.
hides_parameter_values: ContextVar[bool] = ContextVar("hides_parameter_values", default=False)

# A layer is referenced weakly: nodes form reference cycles, which must not keep a deleted model alive.
type OwnerReference = str | weakref.ref[Any] | None
type Values = Mapping[str, Value]


@contextmanager
def hide_parameter_values(hides: bool) -> Iterator[None]:
    token = hides_parameter_values.set(hides)
    try:
        yield
    finally:
        hides_parameter_values.reset(token)


def require_untraced(action: str) -> None:
    """Raise in traced code, where `action` would turn the values of parameters into constants."""
    if hides_parameter_values.get():
        raise TypeError(
            f"cannot {action} in traced code: the result would be a constant, which is neither trained nor "
            "updated. Compute with fastnn.ops, or call the layer"
        )


def format_error(message: str) -> str:
    """Prefix `message` with the function that the user called, if there is one."""
    operation = current_operation.get()
    return message if operation is None else f"{operation}: {message}"


def resolve_owner(reference: OwnerReference) -> object:
    return reference() if isinstance(reference, weakref.ref) else reference


class OwnerScope:
    """A context manager that makes `owner` the owner of new nodes. A generator would take 3 times as long."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __enter__(self) -> None:
        self._token = current_owners.set((*current_owners.get(), self._owner))

    def __exit__(self, *_: object) -> None:
        current_owners.reset(self._token)


def _create_operator(name: str, *, is_reflected: bool = False) -> Callable[[Operand, object], Value]:
    if is_reflected:
        return lambda self, other: self.operators[name](other, self)
    return lambda self, other: self.operators[name](self, other)


class Operand:
    """The Python operators of values and parameters. `fastnn.ops` supplies their implementations."""

    __slots__ = ()
    __array_priority__ = 100  # NumPy then defers `array * value` to `__rmul__`
    operators: ClassVar[Mapping[str, Callable[..., Value]]] = {}

    __add__ = __radd__ = _create_operator("add")
    __sub__ = _create_operator("subtract")
    __rsub__ = _create_operator("subtract", is_reflected=True)
    __mul__ = __rmul__ = _create_operator("multiply")
    __truediv__ = _create_operator("divide")
    __rtruediv__ = _create_operator("divide", is_reflected=True)
    __pow__ = _create_operator("power")
    __rpow__ = _create_operator("power", is_reflected=True)
    __matmul__ = _create_operator("matmul")
    __rmatmul__ = _create_operator("matmul", is_reflected=True)
    __lt__ = _create_operator("less")
    __gt__ = _create_operator("less", is_reflected=True)
    __le__ = _create_operator("less_equal")
    __ge__ = _create_operator("less_equal", is_reflected=True)
    __getitem__ = _create_operator("index")
    # Logical operators, on the ones and zeros that comparisons return.
    __and__ = __rand__ = _create_operator("minimum")
    __or__ = __ror__ = _create_operator("maximum")

    def __invert__(self) -> Value:
        return 1 - self

    def __neg__(self) -> Value:
        return self * -1.0

    def __abs__(self) -> Value:
        return self.operators["abs"](self)

    @property
    def T(self) -> Value:
        return self.operators["transpose"](self)

    if not TYPE_CHECKING:  # a type checker would otherwise accept every attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a {type(self).__name__} has no {name!r}: use the functions in fastnn.ops")


class Value(Operand):
    """A tensor in a graph. It has a shape and a dtype, and no contents until a Program runs.

    It is a result of `node`, a view of `base` with another shape, or else a leaf of the trace.
    Sequences of different lengths have a ragged second axis, and are stored contiguously.
    Every value that user code receives is float32.
    """

    __slots__ = ("_root", "base", "dtype", "node", "shape")

    def __init__(
        self, shape: Shape, node: Node | None = None, base: Value | None = None, dtype: DType = DType.FLOAT32
    ) -> None:
        if Dim in map(type, shape) and any(map(is_ragged, shape[:1] + shape[2:])):
            reject_ragged_shape(shape)
        self.shape = shape
        self.dtype = dtype
        self.node = node
        self.base = base
        self._root = None if base is None else base.root

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def root(self) -> Value:
        """The value that owns the memory."""
        root = self._root
        if root is None:
            return self
        while root._root is not None:
            root = self._root = root._root
        return root

    def view(self, shape: Shape) -> Value:
        """Return the same elements with another `shape`."""
        return Value(shape, None, self, self.dtype)

    def redirect_to(self, target: Value) -> None:
        """Turn this root value into a view of `target`. Only passes do so, on their copy of a graph."""
        self.node, self.base, self._root = None, target, target.root

    def get_producer(self, *ops: Op) -> Node | None:
        """Return the node that computes this value, if it applies one of `ops`."""
        node = self.root.node
        return node if node is not None and node.op in ops else None

    def __repr__(self) -> str:
        return f"Value(shape={self.shape})"

    def _reject_conversion(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"a traced value has the shape {self.shape} but no contents, so it cannot be branched on or "
            "converted to NumPy. Compute with fastnn.ops, or inspect the array that the model returns"
        )

    def __array__(self, *_: object, **__: object) -> Array:
        return create_deferral() if is_called_by_sparse_matmul() else self._reject_conversion()

    def __len__(self) -> int:
        if not self.shape or type(self.shape[0]) is not int:
            raise TypeError(f"len() needs a fixed first axis, got the shape {self.shape}: use x.shape[0]")
        return self.shape[0]

    __bool__ = __float__ = __int__ = __iter__ = _reject_conversion
    # These compare elementwise. Sets and dicts still work, since they test identity first.
    __eq__ = _create_operator("equal")  # type: ignore[assignment]
    __ne__ = _create_operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


def reject_ragged_shape(shape: Shape) -> NoReturn:
    raise ValueError(
        format_error(
            "sequences of different lengths must keep their rows and their steps as their first two axes, "
            f"and cannot be split or combined across rows, got the shape {shape}. {RAGGED_ADVICE}"
        )
    )


@dataclass(eq=False, repr=False)
class Op(OpSchema):
    """An op's declaration together with its rules. Calling it creates a node."""

    _: KW_ONLY
    # Maps the gradients of the outputs that have one to those of the inputs. Unused results cost nothing.
    gradient: Callable[[Node, Values], Mapping[str, Value | None]] | None = None
    # For a backward op without a `gradient`: computes a node's outputs from its inputs in differentiable ops.
    # Only a higher-order gradient calls it.
    decompose: Callable[[Node], Values] | None = None
    # For an op without a kernel: computes a node's outputs from the given inputs with ops that have one.
    expand: Callable[[Node, Values], Values] | None = None
    # Rewrites a node for the target after fusion. The predicate tells whether a value is constant.
    lower: Callable[[Node, Target, Callable[[Value], bool]], None] | None = None

    def __call__(
        self, inputs: Mapping[str, Value | None], outputs: Mapping[str, Shape], **attributes: object
    ) -> Node:
        """Return a new node. Inputs that are None are omitted."""
        operands = {name: value for name, value in inputs.items() if value is not None}
        self.validate_names(operands, outputs, attributes)
        owner = current_owners.get()[-1]
        reference = owner if owner is None or isinstance(owner, str) else weakref.ref(owner)
        return Node(self, operands, outputs, attributes, reference, current_operation.get())

    def apply(self, shape: Shape, inputs: Mapping[str, Value | None], **attributes: object) -> Value:
        """Return the output "y" of a new node."""
        return self(inputs, {"y": shape}, **attributes).outputs["y"]


@dataclass(eq=False, repr=False, kw_only=True)
class InternalOp(Op):
    """An op that only differentiation or a pass creates, so that it needs no ONNX converter."""

    is_exportable: bool = False


class Write(NamedTuple):
    """An in-place update: the contents of one buffer before and after a node runs."""

    old: Value
    new: Value


NO_FUSED_WORK: FusedWork[Value] = FusedWork()
_serials = itertools.count()


class Node:
    """One application of an op. A traced node never changes: passes rebind the fields of a copy."""

    __slots__ = (
        *("attributes", "fused", "inputs", "op", "operation", "outputs"),
        *("owner_reference", "serial", "writes"),
    )

    def __init__(
        self,
        op: Op,
        inputs: Values,
        output_shapes: Mapping[str, Shape],
        attributes: Mapping[str, Any],
        owner_reference: OwnerReference,
        operation: str | None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.outputs: Values = {
            name: Value(shape, self, None, op.dtypes.get(name, DType.FLOAT32))
            for name, shape in output_shapes.items()
        }
        self.attributes = attributes
        self.owner_reference = owner_reference
        self.operation = operation  # the function that the user called, for error messages
        self.fused = NO_FUSED_WORK
        self.writes: tuple[Write, ...] = ()
        self.serial = next(_serials)

    @property
    def owner(self) -> object:
        """The layer or label that the node belongs to, or None."""
        return resolve_owner(self.owner_reference)

    @property
    def operands(self) -> Collection[Value]:
        """The inputs, and the values that fused work reads."""
        if self.fused is NO_FUSED_WORK:
            return self.inputs.values()
        return [*self.inputs.values(), *self.fused.get_operands()]

    @property
    def results(self) -> Collection[Value]:
        """The outputs, and the updated contents of the buffers that the node writes."""
        if not self.writes:
            return self.outputs.values()
        return [*self.outputs.values(), *(write.new for write in self.writes)]

    @property
    def first_joined_axis(self) -> int | None:
        """The first input axis along which the node may combine positions, or None if it combines none."""
        axis = self.op.joins_from
        return axis(self.attributes) if callable(axis) else axis

    def replace_op(self, op: Op, inputs: Values, **attributes: object) -> None:
        """Apply `op` to `inputs` instead, with `attributes` and the current ones that `op` declares."""
        declared = op.attribute_signature.names
        self.op, self.inputs = op, inputs
        self.attributes = {
            name: item for name, item in self.attributes.items() if name in declared
        } | attributes


get_serial: Callable[[Node], int] = operator.attrgetter("serial")


def allocate_serial() -> int:
    """Return a serial above that of every existing node, and below that of every later one."""
    return next(_serials)


def find_reachable_leaves(values: Iterable[Value], excluded: Collection[Node | None]) -> set[Value]:
    """Return the leaves that `values` depend on through nodes other than `excluded`."""
    visited: set[Value] = set()
    pending = [value.root for value in values]
    while pending:
        if (value := pending.pop()) not in visited:
            visited.add(value)
            if value.node is not None and value.node not in excluded:
                pending += [operand.root for operand in value.node.operands]
    return {value for value in visited if value.node is None}


def find_reachable_nodes(
    values: Iterable[Value], effects: Iterable[Node] = (), *, first_serial: int = 0
) -> list[Node]:
    """Return the nodes from `first_serial` on that `values` and `effects` depend on, in order of creation."""
    visited: set[Node] = set()
    pending = [*effects, *[value.root.node for value in values]]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited and node.serial >= first_serial:
            visited.add(node)
            for value in node.operands:
                pending.append(value.root.node)
    return sorted(visited, key=get_serial)
