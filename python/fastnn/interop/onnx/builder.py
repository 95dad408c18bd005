"""An ONNX graph under construction. Its tensors are names, or arrays if they are constants."""

import hashlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from ...base.arrays import Array
from ...graph.dim import Size, get_expression
from ...graph.expressions import Expression, Symbol, combine_expressions, fold_expression
from ...graph.nodes import Node, Value
from ...graph.op import ResultRange
from .constants import OnnxNode

type Tensor = str | Array
# Adds the ONNX nodes for one node. It returns the output "y", or a mapping of outputs.
type Converter = Callable[[Builder, Node], Tensor | Mapping[str, Tensor]]

FLOAT, INT64, BOOL = 1, 7, 9  # onnx.TensorProto.DataType
_SIZE_OPERATORS = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "maximum": "Max"}


class Builder:
    """Calling it adds a node with one output, and returns that output's name."""

    def __init__(self, sizes: list[int], free_axes: dict[int, tuple[str, int]]) -> None:
        """`sizes` are those of the trace's variables. `free_axes` has the input and axis of each free one."""
        self.tensors: dict[Value, Tensor] = {}
        self.integer_inputs: dict[Value, Tensor] = {}  # the int64 inputs, before their cast to float32
        self.constants: dict[str, Array] = {}
        self.sizes, self.free_axes = sizes, free_axes
        # The root values that may be NaN or infinite for finite inputs, short of overflow.
        self.non_finite_values: set[Value] = set()
        # Set by converters that differ from the kernels on NaN and infinity. The file then rejects those.
        self.needs_finite_inputs = False
        self._nodes: dict[Hashable, OnnxNode] = {}
        self._constant_names: dict[Hashable, str] = {}
        self._specialized_expressions: dict[Expression, Expression] = {}
        self._size_tensors: dict[Expression, Tensor] = {}

    def __call__(self, op_type: str, *inputs: Tensor | float | None, **attributes: object) -> str:
        return self.add_node(op_type, inputs, 1, attributes)[0]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Tensor | float | None],
        output_count: int,
        attributes: Mapping[str, object],
    ) -> list[str]:
        """Return the output names of a node. An identical earlier node is reused."""
        # ONNX Runtime does not optimize a node that lists an absent input.
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        input_names = list(map(self.get_name, inputs))
        output_names = [f"/{op_type}_{len(self._nodes)}_{index}" for index in range(output_count)]
        node = OnnxNode(op_type, input_names, output_names, attributes)
        return self._nodes.setdefault((op_type, *input_names, repr(attributes)), node).outputs

    def get_name(self, tensor: Tensor | float | None) -> str:
        if tensor is None or isinstance(tensor, str):
            return tensor or ""
        array = tensor if isinstance(tensor, np.ndarray) else np.array(tensor, np.float32)
        return self.add_constant((array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()), array)

    def add_constant(self, key: Hashable, array: Array) -> str:
        """Return the name of the constant for `key`, which is stored once."""
        name = self._constant_names.setdefault(key, f"/constant_{len(self.constants)}")
        self.constants[name] = array
        return name

    def add_checks(self, violations: Mapping[str, str]) -> Tensor:
        """Return the constant [1.0], computed by nodes that fail at run time if a condition is violated.

        `violations` maps booleans of shape (1,), which must be false, to the text of their conditions.
        ONNX has no assertion, but an out-of-range `Gather` is an error that reports the name of the node.
        """
        one: Tensor = np.ones(1, np.float32)
        for is_violated, condition in violations.items():
            index = self("Cast", is_violated, to=INT64)
            one = self("Gather", one, index, axis=0, name=f"check {len(self._nodes)}: expected {condition}")
        return one

    def record_outputs(self, node: Node, tensors: Mapping[str, Tensor]) -> None:
        self.tensors |= {node.outputs[name]: tensor for name, tensor in tensors.items()}
        if (
            node.op.result_range is ResultRange.ANY
            or any(value.root in self.non_finite_values for value in node.inputs.values())
            or any(isinstance(item, float) and not math.isfinite(item) for item in node.attributes.values())
        ):
            self.non_finite_values.update(node.outputs.values())

    def get_tensor(self, value: Value, shape: Sequence[Size] | None = None) -> Tensor:
        """Return the tensor of `value`, with its own shape or with `shape`."""
        shape, root = value.shape if shape is None else shape, value.root
        if list(map(self.specialize_size, shape)) == list(map(self.specialize_size, root.shape)):
            return self.tensors[root]
        return self.reshape_tensor(self.tensors[root], shape)

    def get_inputs(self, node: Node, *names: str) -> list[Tensor]:
        return [self.get_tensor(node.inputs[name]) for name in names]

    def get_optional_input(self, node: Node, name: str) -> Tensor | None:
        return self.get_tensor(node.inputs[name]) if name in node.inputs else None

    def reshape_tensor(self, tensor: Tensor, shape: Sequence[Size]) -> str:
        sizes = [size if isinstance(size, int) else -1 for size in map(self.specialize_size, shape)]
        is_inferable = sizes.count(-1) == 1
        return self("Reshape", tensor, create_int64s(*sizes) if is_inferable else self.compute_sizes(*shape))

    def specialize_size(self, size: Size | Expression) -> Expression:
        """Return the expression of `size`, with the traced value in place of each variable that is fixed."""

        def specialize_leaf(leaf: Expression) -> Expression:
            return leaf if isinstance(leaf, int) or leaf.index in self.free_axes else self.sizes[leaf.index]

        return fold_expression(
            size if isinstance(size, Symbol) else get_expression(size),
            specialize_leaf,
            lambda symbol, left, right: combine_expressions(symbol.operator, left, right),
            self._specialized_expressions,
        )

    def is_constant_size(self, size: Size) -> bool:
        return isinstance(self.specialize_size(size), int)

    def compute_sizes(self, *sizes: Size) -> Tensor:
        """Return `sizes` as an int64 vector."""
        expressions = list(map(self.specialize_size, sizes))
        constants = [expression for expression in expressions if isinstance(expression, int)]
        if len(constants) == len(expressions):
            return create_int64s(*constants)
        return self("Concat", *map(self.compute_expression, expressions), axis=0)

    def compute_expression(self, expression: Expression) -> Tensor:
        """Return a specialized `expression` as an int64 tensor of shape (1,)."""
        return fold_expression(expression, self._compute_leaf, self._compute_symbol, self._size_tensors)

    def _compute_leaf(self, leaf: Expression) -> Tensor:
        if isinstance(leaf, int):
            return create_int64s(leaf)
        name, axis = self.free_axes[leaf.index]
        return self("Shape", name, start=axis, end=axis + 1)

    def _compute_symbol(self, symbol: Symbol, left: Tensor, right: Tensor) -> Tensor:
        if symbol.operator == "divide":  # ONNX's Div rounds towards zero, but its Mod is Python's
            return self("Div", self("Sub", left, self("Mod", left, right)), right)
        return self(_SIZE_OPERATORS[symbol.operator], left, right)

    def get_required_nodes(self, outputs: Sequence[str]) -> list[OnnxNode]:
        """Return the nodes that the tensors `outputs` depend on, in execution order."""
        required, nodes = set(outputs), []
        for node in reversed(self._nodes.values()):
            if not required.isdisjoint(node.outputs):
                nodes.append(node)
                required.update(node.inputs)
        return nodes[::-1]


def create_int64s(*numbers: int) -> Array:
    return np.array(numbers, np.int64)
