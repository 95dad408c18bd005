"""The eleven standard workloads, and the blocks that they share with generated networks."""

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
    Layer,
    MaxPool,
    Network,
    ReLU,
    Residual,
)

type Layers = tuple[Layer, ...]


def create_dense_stack(*widths: int) -> Layers:
    """Return one dense layer per entry of `widths`, with ReLU between them."""
    return tuple(layer for width in widths for layer in (Dense(width), ReLU()))[:-1]


def create_conv_batch_norm(filters: int, kernel_size: int, stride: int = 1, groups: int = 1) -> Layers:
    return Conv(filters, kernel_size, stride, groups=groups, bias=False), BatchNorm()


def create_residual_block(channels: int, filters: int, stride: int, bottleneck: bool = False) -> Layers:
    if bottleneck:
        bottleneck_filters = filters // 4
        body = (
            *create_conv_batch_norm(bottleneck_filters, 1),
            ReLU(),
            *create_conv_batch_norm(bottleneck_filters, 3, stride),
        )
    else:
        body = create_conv_batch_norm(filters, 3, stride)
    body += (ReLU(), *create_conv_batch_norm(filters, 1 if bottleneck else 3))
    preserves_shape = stride == 1 and channels == filters
    return Residual(body, () if preserves_shape else create_conv_batch_norm(filters, 1, stride)), ReLU()


def create_residual_stages(channels: int, widths: list[int], depth: int, bottleneck: bool) -> Layers:
    """Return a stage of `depth` blocks per entry of `widths`. All but the first downsample by 2."""
    layers: Layers = ()
    for stage_index, width in enumerate(widths):
        for block_index in range(depth):
            layers += create_residual_block(
                channels, width, 2 if stage_index and not block_index else 1, bottleneck
            )
            channels = width
    return layers


def _create_conv_pool_stages(*convolutions: Conv) -> Layers:
    return (*(layer for conv in convolutions for layer in (conv, ReLU(), MaxPool())), Flatten())


def _create_vgg_stage(filters: int) -> Layers:
    return (*(*create_conv_batch_norm(filters, 3), ReLU()) * 2, MaxPool())


_LENET = (
    *_create_conv_pool_stages(Conv(6, 5), Conv(16, 5, padding="valid")),
    *create_dense_stack(120, 84, 10),
)
_CNN = (*_create_conv_pool_stages(Conv(32, 3), Conv(64, 3)), *create_dense_stack(128, 10))
_VGG = (*_create_vgg_stage(64), *_create_vgg_stage(128), *_create_vgg_stage(256), Flatten(), Dense(10))
_RESNET20 = (
    *create_conv_batch_norm(16, 3),
    ReLU(),
    *create_residual_stages(16, [16, 32, 64], depth=3, bottleneck=False),
    GlobalAvgPool(),
    Dense(10),
)
_TEXT_CNN = (Embedding(20000, 128), Conv(100, 5, padding="valid"), ReLU(), GlobalMaxPool(), Dense(2))
_CHAR_LSTM = (
    Embedding(65, 64),
    LSTM(256, return_sequences=True),
    LSTM(256, return_sequences=True),
    Dense(65),
)

WORKLOADS = {
    network.name: network
    for network in (
        Network("mlp-tiny", (64,), 32, create_dense_stack(64, 32, 10)),
        Network("mlp", (784,), 128, create_dense_stack(256, 128, 10)),
        Network("mlp-wide", (1024,), 256, create_dense_stack(2048, 2048, 10)),
        Network("lenet", (28, 28, 1), 64, _LENET),
        Network("cnn", (28, 28, 1), 64, _CNN),
        Network("vgg", (32, 32, 3), 64, _VGG),
        Network("resnet20", (32, 32, 3), 64, _RESNET20),
        Network("text-cnn", (56,), 50, _TEXT_CNN),
        Network("lstm", (28, 28), 64, (LSTM(128), Dense(10))),
        Network("char-lstm", (64,), 32, _CHAR_LSTM),
        Network("gru", (100, 16), 32, (GRU(64), Dense(5))),
    )
}
