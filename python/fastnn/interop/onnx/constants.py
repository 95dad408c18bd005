"""Folds the nodes that rearrange weights, since many runtimes need weights as plain initializers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...base.arrays import Array

_FOLDING_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Reshape": np.reshape,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Gather": lambda x, indices, axis: x.take(indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
}


class OnnxNode(NamedTuple):
    """The arguments of `onnx.helper.make_node`."""

    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, object]


def fold_constants(
    nodes: Sequence[OnnxNode], constants: dict[str, Array]
) -> tuple[list[OnnxNode], dict[str, Array]]:
    """Return the nodes that remain, and the constants that they read.

    A weight with several consumers, such as a tied one, stays unfolded so that the file stores it once.
    """
    consumer_counts = Counter(name for node in nodes for name in set(node.inputs))
    constants, remaining = dict(constants), []

    def is_foldable(name: str) -> bool:
        array = constants.get(name)
        return array is not None and (
            consumer_counts[name] == 1 or array.dtype.kind != "f" or not array.any()
        )

    for node in nodes:
        if node.op_type in _FOLDING_FUNCTIONS and all(map(is_foldable, node.inputs)):
            operands = (constants[name] for name in node.inputs)
            constants[node.outputs[0]] = _FOLDING_FUNCTIONS[node.op_type](*operands, **node.attributes)
        else:
            remaining.append(node)
    return remaining, {
        name: constants[name] for node in remaining for name in node.inputs if name in constants
    }
