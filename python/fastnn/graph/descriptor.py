"""Builds the tables of sizes, tensors and kernel calls from which the extension constructs a Program."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import _native
from .._native import SizeKind, Storage
from .dim import Size, get_expression
from .dtypes import DType, Precision
from .expressions import Expression, Symbol, fold_expression
from .fused import BroadcastInput, FusedUpdate, FusedWork
from .nodes import NO_FUSED_WORK, Node, OwnerReference, Value, resolve_owner
from .sizes import count_elements, has_ragged_rows
from .trace import STREAMS_PER_SOURCE

type Attribute = Size | tuple[Size, ...] | float | str | Callable[..., Any]
type EncodedAttribute = list[int] | float | str


_MAX_SIZE = 2**48
_NATIVE_DTYPES = {dtype: _native.DType[dtype.value] for dtype in DType}
_NATIVE_PRECISIONS = {precision: _native.Precision[precision.value] for precision in Precision}


class CallInfo(NamedTuple):
    """What a profile shows of one kernel call. It keeps neither the graph nor the layer alive."""

    kernel: str
    description: str  # the kernel, its modes and its fused work
    owner_reference: OwnerReference

    @property
    def owner(self) -> object:
        """A label, a layer that is still alive, or None."""
        return resolve_owner(self.owner_reference)


def describe_call(node: Node) -> CallInfo:
    kernel, fused = node.op.kernel or node.op.name, node.fused
    modes = [mode for mode in ("transposed", "sparse", "pixels_per_vector") if node.attributes.get(mode)]
    if fused.precision is not Precision.FLOAT32:
        modes.append(fused.precision.value)
    description = f"{kernel} ({', '.join(modes)})" if modes else kernel
    if fused is not NO_FUSED_WORK:
        stages = {
            "add": fused.epilogue.addend is not None,
            "relu": fused.epilogue.has_relu,
            "relu_gradient": fused.epilogue.mask is not None,
            "max_pool": fused.pool is not None,
            "moments": fused.has_statistics,
            "update": bool(fused.updates) and node.op.has_sinks,
        }
        description += "".join(f" + {stage}" for stage, is_fused in stages.items() if is_fused)
    return CallInfo(kernel, description, node.owner_reference)


class DescriptorBuilder:
    """Appends sizes, tensors and callbacks to their tables, and returns their indices."""

    def __init__(self, locations: Mapping[Value, tuple[Storage, int]]) -> None:
        self.sizes: list[tuple[SizeKind, int, int]] = []
        self.tensors: list[_native._TensorDescriptor] = []
        self.functions: list[Callable[..., Any]] = []
        self._locations = locations
        self._size_indices: dict[Expression, int] = {}

    def add_size(self, size: Size) -> int:
        expression = size if type(size) is int else get_expression(size)
        index = self._size_indices.get(expression)
        if index is not None:
            return index
        if isinstance(expression, int):
            return self._size_indices.setdefault(expression, self._add_leaf_size(expression))
        return fold_expression(expression, self._add_leaf_size, self._add_symbol, self._size_indices)

    def _add_leaf_size(self, leaf: Expression) -> int:
        if isinstance(leaf, int) and abs(leaf) > _MAX_SIZE:
            raise ValueError(f"a size of {leaf} is past the limit of 2**48")
        self.sizes.append(
            (SizeKind.constant, leaf, 0) if isinstance(leaf, int) else (SizeKind.variable, leaf.index, 0)
        )
        return len(self.sizes) - 1

    def _add_symbol(self, symbol: Symbol, left_index: int, right_index: int) -> int:
        self.sizes.append((SizeKind[symbol.operator], left_index, right_index))
        return len(self.sizes) - 1

    def add_tensor(self, value: Value) -> int:
        shape, lengths_index = value.shape, -1
        if has_ragged_rows(shape):
            shape, lengths_index = (count_elements(shape[:2]), *shape[2:]), self.add_size(shape[1])
        size_indices = list(map(self.add_size, shape))
        self.tensors.append(
            (*self._locations[value.root], size_indices, lengths_index, _NATIVE_DTYPES[value.dtype])
        )
        return len(self.tensors) - 1

    def _encode_attribute(self, attribute: Attribute) -> EncodedAttribute:
        if isinstance(attribute, (float, str)):
            return attribute
        if callable(attribute):
            self.functions.append(attribute)
            attribute = len(self.functions) - 1
        return list(map(self.add_size, attribute if isinstance(attribute, tuple) else (attribute,)))

    def _add_optional_tensor(self, value: Value | None) -> int | None:
        return None if value is None else self.add_tensor(value)

    def _encode_update(self, update: FusedUpdate[Value]) -> _native._UpdateDescriptor:
        return (
            update.algorithm,
            self.add_tensor(update.parameter),
            list(map(self.add_tensor, update.slots)),
            self.add_tensor(update.coefficients),
            self._add_optional_tensor(update.scale),
            update.adjustments,
        )

    def _encode_fused_work(self, fused: FusedWork[Value]) -> _native._FusedWork:
        """Statistics need no field: the kernel computes them if it has their outputs."""
        add_size, (addend, has_relu, mask) = self.add_size, fused.epilogue
        broadcasts, slices, pool = {}, {}, None
        for name, view in fused.input_views.items():
            if isinstance(view, BroadcastInput):
                broadcasts[name] = add_size(view.repeat_count), add_size(view.inner_size), view.is_mean
            else:
                slices[name] = add_size(view.run_length), add_size(view.stride), add_size(view.offset)
        if fused.pool is not None:
            pool = list(map(add_size, fused.pool.window_size)), list(map(add_size, fused.pool.unpooled_size))
        return (
            (self._add_optional_tensor(addend), has_relu, self._add_optional_tensor(mask)),
            broadcasts,
            slices,
            pool,
            {name: self._encode_update(update) for name, update in fused.updates.items()},
            _NATIVE_PRECISIONS[fused.precision],
        )

    def encode_call(self, node: Node) -> _native._CallDescriptor:
        op = node.op
        assert op.kernel is not None, f"no pass replaced the op {op.name!r}"
        return (
            op.kernel,
            {
                name: self.add_tensor(value)
                for name, value in node.inputs.items()
                if name not in op.ordering_inputs
            },
            {name: self.add_tensor(value) for name, value in node.outputs.items()},
            {
                name: self._encode_attribute(
                    attribute % STREAMS_PER_SOURCE if name == "stream" else attribute
                )
                for name, attribute in node.attributes.items()
                if name not in op.annotation_names
            },
            None if node.fused is NO_FUSED_WORK else self._encode_fused_work(node.fused),
        )
