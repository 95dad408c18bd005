"""Framework-independent network descriptions: layers, shapes, weights, data and FLOP counts.

Shapes are channels-last and omit the batch axis. Parameters have fastnn's names and layouts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

type Shape = tuple[int, ...]
type Weights = dict[str, np.ndarray]

# These keep the dataset small relative to the process's memory, and an epoch short enough to time repeatedly.
MAX_DATA_BYTES = 16 << 20
MAX_EPOCH_FLOPS = 20e9
MIN_BATCH_COUNT, MAX_BATCH_COUNT = 2, 1024


@dataclass(frozen=True)
class Dense:
    units: int


@dataclass(frozen=True)
class Conv:
    """A 1-D or 2-D convolution, depending on the input's rank."""

    filters: int
    kernel_size: int
    stride: int = 1
    padding: Literal["same", "valid"] = "same"
    groups: int = 1
    bias: bool = True


@dataclass(frozen=True)
class BatchNorm:
    pass


@dataclass(frozen=True)
class ReLU:
    pass


@dataclass(frozen=True)
class MaxPool:
    """Max pooling over non-overlapping windows. An incomplete last window is dropped."""

    size: int = 2


@dataclass(frozen=True)
class GlobalMaxPool:
    pass


@dataclass(frozen=True)
class GlobalAvgPool:
    pass


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Embedding:
    vocabulary_size: int
    size: int


@dataclass(frozen=True)
class LSTM:
    units: int
    return_sequences: bool = False


@dataclass(frozen=True)
class GRU:
    units: int
    return_sequences: bool = False


@dataclass(frozen=True)
class Residual:
    """layers(x) + shortcut(x), where an empty shortcut is the identity."""

    layers: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()


type Layer = (
    Dense | Conv | BatchNorm | ReLU | MaxPool | GlobalMaxPool | GlobalAvgPool | Flatten
    | Embedding | LSTM | GRU | Residual
)  # fmt: skip


@dataclass(frozen=True)
class Network:
    name: str
    input_shape: Shape
    batch_size: int
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Node:
    """A layer with its shapes in a network. `prefix` is the prefix of its parameter names."""

    layer: Layer
    prefix: str
    input_shape: Shape
    output_shape: Shape

    def create_branch_nodes(self) -> tuple[list[Node], list[Node]]:
        """Return the nodes of a residual block's main path and those of its shortcut."""
        assert isinstance(self.layer, Residual)
        return (
            create_nodes(self.layer.layers, self.input_shape, f"{self.prefix}layers."),
            create_nodes(self.layer.shortcut, self.input_shape, f"{self.prefix}shortcut."),
        )


def create_nodes(layers: tuple[Layer, ...], shape: Shape, prefix: str = "") -> list[Node]:
    """Return a node for each of the sequential `layers`, given the input `shape` of the first."""
    nodes = []
    for index, layer in enumerate(layers):
        nodes.append(Node(layer, f"{prefix}{index}.", shape, compute_output_shape((layer,), shape)))
        shape = nodes[-1].output_shape
    return nodes


def iterate_leaf_nodes(nodes: list[Node]) -> Iterator[Node]:
    """Yield each of `nodes`, with residual blocks replaced by their contents."""
    for node in nodes:
        if isinstance(node.layer, Residual):
            for branch in node.create_branch_nodes():
                yield from iterate_leaf_nodes(branch)
        else:
            yield node


def compute_output_shape(layers: tuple[Layer, ...], shape: Shape) -> Shape:
    for layer in layers:
        *spatial_shape, channels = shape
        match layer:
            case Dense(units):
                shape = (*spatial_shape, units)
            case Conv(filters, kernel_size, stride, padding):
                window_size = kernel_size if padding == "valid" else 1
                shape = (*((extent - window_size) // stride + 1 for extent in spatial_shape), filters)
            case MaxPool(size):
                shape = (*(extent // size for extent in spatial_shape), channels)
            case GlobalMaxPool() | GlobalAvgPool():
                shape = (channels,)
            case Flatten():
                shape = (math.prod(shape),)
            case Embedding(_, size):
                shape = (*shape, size)
            case LSTM(units, return_sequences) | GRU(units, return_sequences):
                shape = (*spatial_shape, units) if return_sequences else (units,)
            case Residual(body):
                shape = compute_output_shape(body, shape)
    return shape


def get_parameter_shapes(node: Node) -> dict[str, Shape]:
    *spatial_shape, channels = node.input_shape
    match node.layer:
        case Dense(units):
            return {"weight": (channels, units), "bias": (units,)}
        case Conv(filters, kernel_size, groups=groups, bias=bias):
            weight = {"weight": (*[kernel_size] * len(spatial_shape), channels // groups, filters)}
            return weight | ({"bias": (filters,)} if bias else {})
        case BatchNorm():
            return {"weight": (channels,), "bias": (channels,)}
        case Embedding(vocabulary_size, size):
            return {"weight": (vocabulary_size, size)}
        case LSTM(units) | GRU(units):
            is_gru = isinstance(node.layer, GRU)
            gate_width = (3 if is_gru else 4) * units
            weights = {"weight_input": (channels, gate_width), "weight_hidden": (units, gate_width)}
            return weights | {"bias": (gate_width,)} | ({"bias_candidate": (units,)} if is_gru else {})
    return {}


def get_node_weights(node: Node, weights: Weights) -> Weights:
    """Return the entries of `weights` that belong to `node`, keyed by name without the prefix."""
    return {name: weights[node.prefix + name] for name in get_parameter_shapes(node)}


def create_initial_weights(network: Network, seed: int = 0) -> Weights:
    """Return random weights and biases, so that a parameter mapped incorrectly changes the loss."""
    rng = np.random.default_rng(seed)
    weights = {}
    for node in iterate_leaf_nodes(create_nodes(network.layers, network.input_shape)):
        for name, shape in get_parameter_shapes(node).items():
            values = rng.standard_normal(shape, dtype=np.float32)
            if len(shape) == 1:
                values *= 0.1
            elif not isinstance(node.layer, Embedding):
                values /= math.sqrt(math.prod(shape[:-1]))
            if isinstance(node.layer, BatchNorm) and name == "weight":
                values += 1
            weights[node.prefix + name] = values
    return weights


def count_step_flops(network: Network) -> int:
    """Return the FLOPs of a training step, as three times the direct algorithm's forward pass."""
    multiplication_count = 0
    for node in iterate_leaf_nodes(create_nodes(network.layers, network.input_shape)):
        if isinstance(node.layer, Embedding):
            continue
        shape = node.output_shape if isinstance(node.layer, Conv) else node.input_shape
        matrix_shapes = [
            matrix_shape for matrix_shape in get_parameter_shapes(node).values() if len(matrix_shape) > 1
        ]
        multiplication_count += math.prod(shape[:-1]) * sum(map(math.prod, matrix_shapes))
    return 3 * 2 * network.batch_size * multiplication_count


def generate_data(network: Network, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return random inputs (float32, or int32 tokens) and int32 labels, for a number of full batches."""
    batch_bytes = 4 * network.batch_size * math.prod(network.input_shape)
    batch_count = min(
        MAX_DATA_BYTES // batch_bytes, int(MAX_EPOCH_FLOPS / count_step_flops(network)), MAX_BATCH_COUNT
    )
    sample_count = network.batch_size * max(batch_count, MIN_BATCH_COUNT)
    rng = np.random.default_rng([seed, 1])
    first_layer = network.layers[0]
    if isinstance(first_layer, Embedding):
        x = rng.integers(
            first_layer.vocabulary_size, size=(sample_count, *network.input_shape), dtype=np.int32
        )
    else:
        x = rng.standard_normal((sample_count, *network.input_shape), dtype=np.float32)
    *sequence_shape, class_count = compute_output_shape(network.layers, network.input_shape)
    return x, rng.integers(class_count, size=(sample_count, *sequence_shape), dtype=np.int32)
