"""Finds the weights whose features have another order in PyTorch, where images have their channels first.

Each element of an image is labelled with its channel, and the labels follow the ops that move elements.
Where a reshape has merged channels with pixels, PyTorch's order is the stable sort by label.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from ...base.arrays import Array
from ...graph.nodes import Node, Value, find_reachable_nodes
from ...graph.op import OpKind
from ...graph.parameter import Parameter
from ...graph.sizes import get_example_size
from ...graph.trace import Trace, is_input_key
from ...layers.convolution import Conv1D, Conv2D, ConvTranspose2D
from ...ops.convolution import CONVOLUTION
from ...ops.dense import DENSE
from ...ops.embedding import EMBEDDING
from ...ops.layout import CONCATENATE, PAD, SLICE, TRANSPOSE
from ...ops.reduction import REDUCE, REPEAT

# For each feature, its index in PyTorch.
type Permutation = tuple[int, ...]
# A value, the permutation of its features if that is known, and whether it leads to a result of the model.
type _Request = tuple[Value, Permutation | None, bool]


class FeatureOrders:
    """The permutations between a trace's features and PyTorch's, and the parameter axes that they apply to.

    `conventions` tells for each whether PyTorch models usually have it, or is None if they differ.
    `ambiguous_owners` are the layers whose weights depend on such a choice.
    """

    def __init__(self, trace: Trace, results: Sequence[Value]) -> None:
        self.conventions: dict[Permutation, bool | None] = {}
        self.ambiguous_owners: list[object] = []
        self._trace = trace
        self._uses: dict[tuple[Parameter, int], set[Permutation | None]] = defaultdict(set)
        self._labels = {
            leaf: _label_channels(leaf)
            for leaf, source in trace.leaves.items()
            if is_input_key(source) and leaf.ndim == 4
        }
        self._convolved: set[Value] = set()
        self._visited: set[tuple[Value, Permutation | None]] = set()
        for node in find_reachable_nodes(results):
            self._visit_node(node)
        for value in results:
            if value.ndim == 4:
                self._propagate_backward([(value, None, True)])

    def permute_weights(
        self, weights: Mapping[Parameter, Array], enabled: Collection[Permutation]
    ) -> dict[Parameter, Array]:
        """Return `weights`, which have PyTorch's feature order, with the `enabled` permutations applied."""
        permuted = dict(weights)
        for (parameter, axis), uses in self._uses.items():
            permutation, *others = {use if use in enabled else None for use in uses}
            if parameter in weights and others:
                raise ValueError(
                    f"the shared {parameter!r} is applied to features in several orders, such as those of "
                    "a flattened image and of a vector, so no arrangement of PyTorch's values suits all"
                )
            if parameter in weights and permutation is not None:
                permuted[parameter] = permuted[parameter].take(permutation, axis)
        return permuted

    def _visit_node(self, node: Node) -> None:
        labelled = [value for value in node.inputs.values() if value.root in self._labels]
        if node.op in (DENSE, CONVOLUTION):
            axis = -1 if node.attributes["transposed"] else -2
            self._record_use(node, "weight", axis, self._get_permutation(node.inputs["x"]))
        elif _preserves_positions(node):
            permutation = self._get_permutation(labelled[0]) if labelled else None
            if permutation is not None:
                self._propagate_backward(self._permute_operands(node, permutation))
        if _is_spatial_op(node):
            self._propagate_backward([(node.inputs.get("x", next(iter(node.inputs.values()))), None, False)])
        if _is_spatial_op(node) or (node.op is DENSE and labelled and labelled[0].ndim == 4):
            self._labels[node.outputs["y"]] = _label_channels(node.outputs["y"])
        elif labelled and (labels := self._move_labels(node, labelled[0])) is not None:
            self._labels[node.outputs["y"]] = np.reshape(labels, _get_shape(node.outputs["y"]))
        if _is_spatial_op(node) or any(value.root in self._convolved for value in labelled):
            self._convolved.update(node.outputs.values())

    def _get_labels(self, value: Value) -> Array:
        shape = _get_shape(value)
        return self._labels[value.root].reshape(shape) if value.root in self._labels else np.zeros(shape, int)

    def _move_labels(self, node: Node, source: Value) -> Array | None:
        """Return the labels of the output "y", or None if the op creates new features."""
        labels, op, attributes = self._get_labels(source), node.op, node.attributes
        if op is TRANSPOSE:
            return labels.transpose(attributes["axes"])
        if op is REDUCE:
            return labels[
                tuple(0 if axis in attributes["axes"] else slice(None) for axis in range(labels.ndim))
            ]
        if op is REPEAT:
            outer, _, inner = shape = _get_shape(node.outputs["y"])
            return np.broadcast_to(labels.reshape(outer, 1, inner), shape)
        if op in (SLICE, PAD):
            start = get_example_size(attributes["start"] if op is SLICE else -attributes["before"])
            offsets = np.arange(_get_shape(node.outputs["y"])[attributes["axis"]]) * attributes.get("step", 1)
            return np.asarray(labels.take(start + offsets, attributes["axis"], mode="clip"))
        if op is CONCATENATE:
            return self._concatenate_labels(list(node.inputs.values()), source)
        return labels if _preserves_positions(node) or op.kind is OpKind.SCAN else None

    def _concatenate_labels(self, parts: Sequence[Value], source: Value) -> Array:
        labels = list(map(self._get_labels, parts))
        if all(
            part.base is not None and _get_shape(part)[1:] == (_get_shape(part.base)[-1], 1) for part in parts
        ):
            # Along the feature axis, PyTorch has each part after the one before.
            offsets = np.cumsum([0, *(part.max() + 1 for part in labels[:-1])])
            return np.concatenate([part + offset for part, offset in zip(labels, offsets, strict=True)], 1)
        first = self._get_labels(source)[:, :1]
        return np.broadcast_to(first, (len(first), sum(part.shape[1] for part in labels), first.shape[2]))

    def _get_permutation(self, value: Value) -> Permutation | None:
        """Return the permutation of the last axis of `value`, or None for the identity."""
        if value.root not in self._labels:
            return None
        shape = _get_shape(value)
        row_counts = (get_example_size(self._trace.variables[0]), get_example_size(value.root.shape[0]))
        is_whole_image = np.prod(shape[:-1]) in row_counts
        convention = True if is_whole_image else None if value.root in self._convolved else False
        return self._add_permutation(self._get_labels(value)[(0,) * (len(shape) - 1)], convention)

    def _add_permutation(self, labels: Array, convention: bool | None) -> Permutation | None:
        if (np.diff(labels) >= 0).all():
            return None
        permutation = tuple(labels.argsort(stable=True).argsort().tolist())
        self.conventions.setdefault(permutation, convention)
        return permutation

    def _record_use(self, node: Node, name: str, axis: int, permutation: Permutation | None) -> None:
        """Record the order of the features along `axis` of the input `name`, if that is a parameter."""
        value = node.inputs[name].root
        while value.node is not None and value.node.op is REPEAT:
            value = value.node.inputs["x"].root
        parameter = self._trace.leaves.get(value)
        if not isinstance(parameter, Parameter) or len(parameter.shape) < -axis:
            return
        is_applicable = permutation is None or parameter.shape[axis] == len(permutation)
        if is_applicable:
            self._uses[parameter, axis].add(permutation)
        is_grouped = not is_applicable and node.op is CONVOLUTION
        if permutation is not None and (
            is_grouped or (is_applicable and self.conventions[permutation] is None)
        ):
            self.ambiguous_owners.append(node.owner)

    def _permute_operands(self, node: Node, permutation: Permutation) -> list[_Request]:
        """Give all operands of an elementwise op or a normalization one feature order."""
        for name in node.inputs:
            self._record_use(node, name, -1, permutation)
        return [
            (value, permutation, False)
            for value in node.inputs.values()
            if not value.get_producer(REPEAT) or _get_shape(value.root)[2] > 1
        ]

    def _propagate_backward(self, requests: list[_Request]) -> None:
        pending = requests[::-1]
        while pending:
            pending += reversed(self._permute_producer(*pending.pop()))

    def _permute_producer(
        self, value: Value, permutation: Permutation | None, is_result: bool
    ) -> list[_Request]:
        """Permute the outputs of the producer of `value`, by default if they are reshaped into an image.

        Return the requests for its operands.
        """
        if value.root in self._labels:
            return []
        permutation = permutation or self._find_unflattening(value, is_result)
        node = value.root.node
        if node is None or (value.root, permutation) in self._visited:
            return []
        self._visited.add((value.root, permutation))
        if permutation is None:
            mixes_features = node.op.kind in (OpKind.LINEAR, OpKind.RECURRENT) or node.op is TRANSPOSE
            return [] if mixes_features else [(source, None, is_result) for source in node.inputs.values()]
        if _preserves_positions(node) or node.op is REPEAT:
            return self._permute_operands(node, permutation)
        if node.op in (DENSE, EMBEDDING):
            self._record_use(node, "weight", -2 if node.attributes.get("transposed") else -1, permutation)
            if "bias" in node.inputs:
                self._record_use(node, "bias", -1, permutation)
        else:  # such as the units of a recurrent layer, or a slice, which are not rearranged
            self.ambiguous_owners.append(node.owner)
        return []

    def _find_unflattening(self, value: Value, is_result: bool) -> Permutation | None:
        """Return the permutation of a feature axis that a view splits into pixels and channels."""
        for image, rows in pairwise(_iterate_views(value)):
            outer = _get_shape(rows)[:-1]
            # These two ops return an (outer, middle, inner) tensor, whose view is not the user's reshape.
            is_internal = rows.node is not None and rows.node.op in (CONCATENATE, REPEAT)
            is_split = image.ndim > rows.ndim >= 2 and _get_shape(image)[: len(outer)] == outer
            if is_split and not is_internal and (rows.ndim == 2 or not is_result):
                labels = _label_channels(image)[(0,) * len(outer)].ravel()
                return self._add_permutation(labels, True if rows.ndim == 2 else None)
        return None


def _is_spatial_op(node: Node) -> bool:
    """A convolution of size 1 is traced as a dense op."""
    return node.op.kind in (OpKind.CONVOLUTION, OpKind.POOLING) or isinstance(
        node.owner, Conv1D | Conv2D | ConvTranspose2D
    )


def _preserves_positions(node: Node) -> bool:
    return node.op.kind in (OpKind.ELEMENTWISE, OpKind.NORMALIZATION)


def _iterate_views(value: Value | None) -> Iterator[Value]:
    while value is not None:
        yield value
        value = value.base


def _get_shape(value: Value) -> tuple[int, ...]:
    return tuple(map(get_example_size, value.shape))


def _label_channels(image: Value) -> Array:
    shape = _get_shape(image)
    return np.broadcast_to(np.arange(shape[-1]), shape)
