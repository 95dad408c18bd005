"""Generate seeded random networks of common architectures, with realistic, irregular shapes.

python bench/network_generator.py 30 7    # list the 30 networks of seed 7
"""

import argparse
import math
from functools import partial
from random import Random

from networks import (
    GRU,
    LSTM,
    BatchNorm,
    Conv,
    Dense,
    Embedding,
    Flatten,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool,
    Network,
    ReLU,
    Shape,
    compute_output_shape,
    count_step_flops,
    create_nodes,
    get_parameter_shapes,
    iterate_leaf_nodes,
)
from workloads import Layers, create_conv_batch_norm, create_dense_stack, create_residual_stages

# Networks above these limits are resampled, so that a run of 30 networks stays practical.
MAX_STEP_FLOPS = 15e9
MAX_PARAMETER_COUNT = 20e6
# Batch norm over fewer values than this amplifies rounding error until no two frameworks agree.
MIN_BATCH_NORM_VALUE_COUNT = 8

BATCH_SIZES = (1, 4, 8, 10, 16, 20, 25, 32, 32, 50, 64, 64, 100, 128, 200)
CLASS_COUNTS = (2, 2, 3, 5, 7, 10, 10, 26, 43, 100, 1000)
WIDTHS = (20, 30, 50, 64, 75, 100, 128, 150, 200, 256, 300, 500, 512, 1000)
INITIAL_FILTER_COUNTS = (3, 6, 8, 10, 12, 16, 20, 24, 32, 48, 50, 64)
IMAGE_SIZES = (20, 27, 28, 31, 32, 45, 48, 50, 64, 75, 96, 100)

type Architecture = tuple[Shape, Layers]  # the input shape and the layers


def _sample_mlp(rng: Random) -> Architecture:
    feature_count = rng.choice((4, 13, 20, 30, 54, 100, 108, 300, 561, 784, 1000, 3072))
    normalization = (BatchNorm(),) if rng.random() < 0.25 else ()
    layers: Layers = ()
    for width in sorted(rng.choices(WIDTHS, k=rng.randint(1, 4)), reverse=True):
        layers += (Dense(width), *normalization, ReLU())
    return (feature_count,), (*layers, Dense(rng.choice((*CLASS_COUNTS, 5000))))


def _sample_image_shape(rng: Random) -> Shape:
    height = rng.choice(IMAGE_SIZES)
    width = height if rng.random() < 0.75 else rng.choice(IMAGE_SIZES)
    return height, width, rng.choice((1, 3, 3))


def _sample_sequence_input(rng: Random, lengths: tuple[int, ...]) -> Architecture:
    """Return a real-valued input shape and no layers, or a token input shape and its embedding layer."""
    length = rng.choice(lengths)
    if rng.random() < 0.6:
        return (length, rng.choice((1, 3, 6, 9, 13, 20, 40, 100))), ()
    vocabulary_size = rng.choice((50, 100, 1000, 5000, 10000, 30000))
    return (length,), (Embedding(vocabulary_size, rng.choice((16, 32, 50, 100, 128, 300))),)


def _sample_convolutional_network(rng: Random, shape: Shape, layers: Layers, filters: int) -> Architecture:
    """Extend `layers` with stages that each downsample by pooling or stride, and a classifier head."""
    has_batch_norm = rng.random() < 0.5
    is_strided = rng.random() < 0.35
    is_separable = rng.random() < 0.25
    padding = rng.choice(("same", "same", "valid"))

    def create_conv_block(filters: int, kernel_size: int, stride: int = 1, groups: int = 1) -> Layers:
        following_layers = (BatchNorm(), ReLU()) if has_batch_norm else (ReLU(),)
        return Conv(filters, kernel_size, stride, padding, groups, bias=not has_batch_norm), *following_layers

    for stage in range(rng.randint(2, 4)):
        kernel_size = rng.choice((3, 3, 3, 5) if stage else (3, 3, 5, 7))
        stride = 2 if is_strided else 1
        if is_separable and stage:
            channels = compute_output_shape(layers, shape)[-1]
            layers += create_conv_block(channels, kernel_size, stride, groups=channels) + create_conv_block(
                filters, 1
            )
        else:
            layers += create_conv_block(filters, kernel_size, stride)
            if rng.random() < 0.35:
                layers += create_conv_block(filters, rng.choice((1, 3, 3)))
        if not is_strided:
            layers += (MaxPool(rng.choice((2, 2, 2, 3))),)
        filters = int(filters * rng.choice((1, 1.5, 2, 2)))
    reduction = rng.choice((Flatten(), Flatten(), GlobalAvgPool(), GlobalMaxPool()))
    hidden_widths = rng.choices(WIDTHS, k=rng.randint(0, 1))
    return shape, (*layers, reduction, *create_dense_stack(*hidden_widths, rng.choice(CLASS_COUNTS)))


def _sample_cnn1d(rng: Random) -> Architecture:
    shape, layers = _sample_sequence_input(rng, (50, 100, 128, 187, 250, 400, 1000, 2000))
    return _sample_convolutional_network(rng, shape, layers, rng.choice((8, 16, 20, 32, 50, 64, 100, 128)))


def _sample_cnn2d(rng: Random) -> Architecture:
    return _sample_convolutional_network(rng, _sample_image_shape(rng), (), rng.choice(INITIAL_FILTER_COUNTS))


def _sample_resnet(rng: Random) -> Architecture:
    shape = _sample_image_shape(rng)
    channels = rng.choice(INITIAL_FILTER_COUNTS[2:])
    if min(shape[:2]) >= 64:
        stem = (*create_conv_batch_norm(channels, 7, stride=2), ReLU(), MaxPool())
    else:
        stem = (*create_conv_batch_norm(channels, rng.choice((3, 3, 5))), ReLU())
    bottleneck = rng.random() < 0.3
    first_width = channels * (4 if bottleneck else 1)
    widths = [first_width << stage for stage in range(rng.randint(2, 4))]
    stages = create_residual_stages(channels, widths, rng.randint(1, 2), bottleneck)
    return shape, (*stem, *stages, GlobalAvgPool(), Dense(rng.choice(CLASS_COUNTS)))


def _sample_recurrent_network(layer_class: type[LSTM] | type[GRU], rng: Random) -> Architecture:
    shape, layers = _sample_sequence_input(rng, (10, 20, 24, 35, 50, 80, 100, 200, 500))
    units = rng.choice(WIDTHS[:-1])
    predicts_every_time_step = rng.random() < 0.35
    class_count = rng.choice(CLASS_COUNTS)
    match layers:
        case (Embedding(vocabulary_size),) if predicts_every_time_step:
            class_count = vocabulary_size  # a language model
    layers += (layer_class(units, return_sequences=True),) * rng.choice((0, 0, 1, 1, 2))
    return shape, (*layers, layer_class(units, return_sequences=predicts_every_time_step), Dense(class_count))


FAMILY_SAMPLERS = {
    "mlp": _sample_mlp,
    "cnn1d": _sample_cnn1d,
    "cnn2d": _sample_cnn2d,
    "resnet": _sample_resnet,
    "lstm": partial(_sample_recurrent_network, LSTM),
    "gru": partial(_sample_recurrent_network, GRU),
}


def _is_within_limits(network: Network) -> bool:
    parameter_count = 0
    for node in iterate_leaf_nodes(create_nodes(network.layers, network.input_shape)):
        if min(node.output_shape) < 1:
            return False
        value_count = network.batch_size * math.prod(node.input_shape[:-1])
        if isinstance(node.layer, BatchNorm) and value_count < MIN_BATCH_NORM_VALUE_COUNT:
            return False
        parameter_count += sum(map(math.prod, get_parameter_shapes(node).values()))
    return parameter_count <= MAX_PARAMETER_COUNT and count_step_flops(network) <= MAX_STEP_FLOPS


def generate_networks(count: int, seed: int) -> list[Network]:
    """Return `count` networks, cycling through the families.

    With the same `seed`, a smaller `count` returns a prefix of the list.
    """
    rng = Random(seed)
    networks: list[Network] = []
    while len(networks) < count:
        family = list(FAMILY_SAMPLERS)[len(networks) % len(FAMILY_SAMPLERS)]
        shape, layers = FAMILY_SAMPLERS[family](rng)
        name = f"{family}-{seed}-{len(networks)}"
        network = Network(name, shape, rng.choice(BATCH_SIZES), layers)
        if _is_within_limits(network):
            networks.append(network)
    return networks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="List generated networks.")
    parser.add_argument("count", type=int)
    parser.add_argument("seed", type=int)
    for network in generate_networks(**vars(parser.parse_args())):
        print(f"{count_step_flops(network) / 1e9:.3f} GFLOP: {network}")
