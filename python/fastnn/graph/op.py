"""What every op declares, and the registry of all ops. `nodes.Op` adds the rules that build nodes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field
from enum import Enum, auto
from string import digits
from types import MappingProxyType
from typing import Any

from .dtypes import DType, Precision


class OpKind(Enum):
    """The category that analyses match on. A gradient op has the kind of its forward op."""

    ELEMENTWISE = auto()  # operands and result have one shape; the kernel can broadcast and slice its inputs
    LAYOUT = auto()  # copies elements without arithmetic
    REDUCTION = auto()
    SCAN = auto()
    POOLING = auto()
    LINEAR = auto()
    CONVOLUTION = auto()
    EMBEDDING = auto()
    NORMALIZATION = auto()  # rescales each element in place, as batch norm and softmax do
    RECURRENT = auto()
    ATTENTION = auto()
    LOSS = auto()
    RANDOM = auto()
    UPDATE = auto()
    CALLBACK = auto()  # calls Python code


class ResultRange(Enum):
    """What is known about the values that an op returns, short of overflow."""

    ANY = auto()  # it may return NaN or infinity for finite inputs
    FINITE = auto()  # finite for finite inputs
    INTEGER = auto()  # also integers for integer inputs and attributes
    BOOLEAN = auto()  # always 0 or 1


class Signature:
    """The names that an op accepts, parsed from a declaration such as "x weight|packed bias? *".

    "?" marks an optional name, "|" requires at least one of several, and "*" allows "0", "1" and so on.
    "x#" allows "x0", "x1" and so on, which have the dtype of "x".
    """

    def __init__(self, declaration: str) -> None:
        words = declaration.split()
        self.declaration = declaration
        self.optional = frozenset(word[:-1] for word in words if word.endswith("?"))
        self._alternatives = [word.split("|") for word in words if word[-1] not in "?*#"]
        self._prefixes = {word[:-1] for word in words if word.endswith("#")} | (
            {""} if "*" in words else set()
        )
        self.names = self.optional.union(*self._alternatives)

    def __contains__(self, name: str) -> bool:
        return name in self.names or (name[-1:].isdigit() and name.rstrip(digits) in self._prefixes)

    def find_error(self, names: Collection[str]) -> str | None:
        """Return the description of the first undeclared or missing name, if there is one."""
        for name in names:
            if name not in self:
                return f"{name!r} is not declared"
        for alternatives in self._alternatives:
            if not any(name in names for name in alternatives):
                return f"{alternatives[0]!r} is missing"
        return None


@dataclass(eq=False, repr=False)
class OpSchema:
    """The declaration of an op. Constructing one registers it under its unique `name`.

    `inputs`, `outputs` and `attributes` are `Signature` declarations with the kernel's names. An optional
    output is removed when nothing consumes it. `annotations` are attributes that the kernel never receives.
    """

    name: str
    kind: OpKind
    inputs: InitVar[str]
    outputs: InitVar[str] = "y"
    attributes: InitVar[str] = ""
    _: KW_ONLY
    annotations: InitVar[str] = ""
    # The kernel's name in C++. It defaults to `name`, and is None for an op that passes replace.
    kernel: str | None = ""
    # The dtype of each input and output that is not float32. That of "packed" follows the node's precision.
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    # The inputs that only order the node after their producers. The kernel never receives them.
    ordering_inputs: tuple[str, ...] = ()
    # For each output, the inputs whose memory it may reuse.
    overwrites: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether the kernel can apply an `Epilogue` to the output "y".
    has_epilogue: bool = False
    # Whether the outputs are gradients that the kernel can pass to a `FusedUpdate`.
    has_sinks: bool = False
    # The first input axis along which the op may combine positions, a function of the attributes that
    # returns that axis, or None if it combines no positions.
    joins_from: int | Callable[[Mapping[str, Any]], int] | None = 0
    result_range: ResultRange = ResultRange.FINITE
    runs_user_code: bool = False
    # False declares that the op has no ONNX converter.
    is_exportable: bool = True

    def __post_init__(self, inputs: str, outputs: str, attributes: str, annotations: str) -> None:
        if self.name in _registry:
            raise ValueError(f"an op named {self.name!r} is already registered: op names must be unique")
        self.kernel = self.name if self.kernel == "" else self.kernel
        self.input_signature, self.output_signature = Signature(inputs), Signature(outputs)
        self.attribute_signature = Signature(f"{attributes} {annotations}".strip())
        self.annotation_names = Signature(annotations).names
        # Whether results may differ between runs, so that they are never cached or merged.
        self.is_volatile = self.kind in (OpKind.RANDOM, OpKind.CALLBACK)
        self._valid_names: set[tuple[str | None, ...]] = set()
        _registry[self.name] = self

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def get_dtype(self, operand_name: str, precision: Precision) -> DType:
        """Return the dtype of an input or output, in a node that computes in `precision`."""
        if operand_name == "packed":
            return precision.packed_dtype
        return self.dtypes.get(operand_name.rstrip(digits), DType.FLOAT32)

    def validate_names(
        self, inputs: Collection[str], outputs: Collection[str], attributes: Collection[str]
    ) -> None:
        """Raise `TypeError` if a name is undeclared or missing."""
        key = (*inputs, None, *outputs, None, *attributes)
        if key in self._valid_names:
            return
        for role, signature, names in (
            ("input", self.input_signature, inputs),
            ("output", self.output_signature, outputs),
            ("attribute", self.attribute_signature, attributes),
        ):
            if error := signature.find_error(names):
                raise TypeError(f"op {self.name!r}: {role} {error}, expected {signature.declaration!r}")
        if len(key) <= _MAX_CACHED_NAME_COUNT:
            self._valid_names.add(key)


# Bounds the validation cache of variadic ops.
_MAX_CACHED_NAME_COUNT = 32
_registry: dict[str, OpSchema] = {}
OP_REGISTRY: Mapping[str, OpSchema] = MappingProxyType(_registry)
