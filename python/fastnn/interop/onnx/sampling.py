"""The ONNX converters of sampling ops. The runtime draws its own numbers, from the same distributions.

Each node is named after its stream, so that the builder does not merge two draws.
"""

from ...graph.nodes import Node
from .builder import FLOAT, INT64, Builder, Tensor


def convert_uniform(add: Builder, node: Node) -> Tensor:
    low, high, stream = (node.attributes[name] for name in ("low", "high", "stream"))
    template = add("Expand", 0.0, add.compute_sizes(*node.outputs["y"].shape))
    samples = add("RandomUniformLike", template, name=f"uniform {stream}")
    return add("Add", add("Mul", samples, high - low), low)


def convert_categorical(add: Builder, node: Node) -> Tensor:
    logits, shape = node.inputs["logits"], node.outputs["y"].shape
    rows = add("Flatten", add.get_tensor(logits), axis=logits.ndim - 1)
    if not add.is_constant_size(shape[-1]):  # Multinomial takes the number of samples as an attribute
        rows = add("Tile", rows, add.compute_sizes(1, shape[-1]))
        rows = add("Reshape", rows, add.compute_sizes(-1, logits.shape[-1]))
    sample_count = add.specialize_size(shape[-1]) if add.is_constant_size(shape[-1]) else 1
    name = f"categorical {node.attributes['stream']}"
    samples = add("Multinomial", rows, dtype=INT64, sample_size=sample_count, name=name)
    return add.reshape_tensor(add("Cast", samples, to=FLOAT), shape)
