"""LeNet-5 (LeCun et al. 1998) and the ResNets (He et al. 2016)."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..base.arguments import validate_integer
from ..data.keys import INPUT_KEY
from ..execution.summary import trace_shapes
from ..interop.torch.weights import load_torch_weights
from ..layers.activations import ReLU
from ..layers.base import Layer
from ..layers.convolution import Conv2D
from ..layers.dense import Dense
from ..layers.normalization import BatchNorm, Normalize
from ..layers.pooling import GlobalAvgPool, MaxPool2D
from ..layers.residual import Residual
from ..layers.shaping import Flatten, Rescale
from ..sequential import Classifier, Sequential
from .checkpoint import ARCHITECTURES, Checkpoint, read_checkpoint

type Weights = str | os.PathLike[str] | None


def _create_classifier(
    body: Sequence[Layer], classes: int, seed: int | None, *, min_classes: int = 2
) -> Classifier:
    head = Dense(validate_integer("classes", classes, minimum=min_classes), initializer="glorot")
    model = Classifier(Sequential(*body), head, seed=seed)
    model._training.set_objective(
        model._resolve_objective("cross_entropy" if classes > 1 else "binary_cross_entropy")
    )
    return model


def lenet5(*, classes: int = 10, seed: int | None = None) -> Classifier:
    """Return LeNet-5 for 28x28 images, in its modern form with ReLU and max pooling."""
    stem = Rescale(1 / 255), Conv2D(6, 5, padding="same"), ReLU(), MaxPool2D(2)
    return _create_classifier(
        [*stem, Conv2D(16, 5), ReLU(), MaxPool2D(2), Flatten(), Dense(120), ReLU(), Dense(84), ReLU()],
        classes,
        seed,
    )


class _ResNetBuilder:
    """Creates a ResNet's layers, and records the name of each in timm and torchvision."""

    def __init__(self) -> None:
        self.torch_names: dict[Layer, str] = {}

    def create_conv_batch_norm(
        self, names: tuple[str, str], filter_count: int, kernel_size: int, stride: int = 1
    ) -> list[Layer]:
        layers: list[Layer] = [
            Conv2D(filter_count, kernel_size, stride=stride, padding=kernel_size // 2, bias=False),
            BatchNorm(),
        ]
        self.torch_names |= zip(layers, names, strict=True)
        return layers

    def create_block(
        self, name: str, channel_count: int, convolutions: Sequence[tuple[int, int, int]]
    ) -> list[Layer]:
        """Return a residual block. `convolutions` has a (filter count, kernel size, stride) for each."""
        body: list[Layer] = []
        for index, convolution in enumerate(convolutions, 1):
            body += [
                *self.create_conv_batch_norm((f"{name}.conv{index}", f"{name}.bn{index}"), *convolution),
                ReLU(),
            ]
        filter_count = convolutions[-1][0]
        stride = max(convolution[2] for convolution in convolutions)
        shortcut = None
        if (filter_count, stride) != (channel_count, 1):
            shortcut = Sequential(
                *self.create_conv_batch_norm(
                    (f"{name}.downsample.0", f"{name}.downsample.1"), filter_count, 1, stride
                )
            )
        return [Residual(*body[:-1], shortcut=shortcut), body[-1]]

    def create_stages(
        self, channel_count: int, depths: Sequence[int], *, is_bottleneck: bool = False
    ) -> list[Layer]:
        layers, base_width = [], channel_count
        for stage, depth in enumerate(depths):
            for index in range(depth):
                width, stride = base_width << stage, 2 if stage and not index else 1
                convolutions = (
                    [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                    if is_bottleneck
                    else [(width, 3, stride), (width, 3, 1)]
                )
                layers += self.create_block(f"layer{stage + 1}.{index}", channel_count, convolutions)
                channel_count = convolutions[-1][0]
        return [*layers, GlobalAvgPool()]


def cifar_resnet(depth: int = 20, *, classes: int = 10, seed: int | None = None) -> Classifier:
    """Return a ResNet for 32x32 images, with a `depth` of 6n + 2.

    Its first `fit` computes the mean and variance of each input channel.
    """
    if validate_integer("depth", depth, minimum=8) % 6 != 2:
        raise ValueError(f"depth must be 6n + 2, such as 20, 32 or 56, got {depth}")
    builder = _ResNetBuilder()
    stem = Normalize(), *builder.create_conv_batch_norm(("conv1", "bn1"), 16, 3), ReLU()
    return _create_classifier([*stem, *builder.create_stages(16, [depth // 6] * 3)], classes, seed)


def resnet18(weights: Weights = None, classes: int | None = None, *, seed: int | None = None) -> Classifier:
    """Return ResNet-18, for RGB images of any size. `predict` also resizes and crops image files.

    `weights` is a model on huggingface.co, such as "timm/resnet18.a1_in1k", or a safetensors file with timm's
    names, or its directory. Its config.json defines the preprocessing and the class names. `classes` defaults
    to the size of the checkpoint's head, or else 1000. With another value, the head is newly initialized.
    """
    return _create_resnet("resnet18", weights, classes, seed)


def resnet34(weights: Weights = None, classes: int | None = None, *, seed: int | None = None) -> Classifier:
    """Return ResNet-34. The parameters are those of `resnet18`."""
    return _create_resnet("resnet34", weights, classes, seed)


def resnet50(weights: Weights = None, classes: int | None = None, *, seed: int | None = None) -> Classifier:
    """Return ResNet-50. The parameters are those of `resnet18`."""
    return _create_resnet("resnet50", weights, classes, seed)


def _create_resnet(architecture: str, weights: Weights, classes: int | None, seed: int | None) -> Classifier:
    checkpoint = Checkpoint() if weights is None else read_checkpoint(weights, architecture, classes)
    has_head = "fc.weight" in checkpoint.state
    if classes is None:
        classes = len(checkpoint.state["fc.weight"]) if has_head else 1000
    depths, is_bottleneck = ARCHITECTURES[architecture]
    builder, normalization = _ResNetBuilder(), Normalize()
    stem = (
        normalization,
        *builder.create_conv_batch_norm(("conv1", "bn1"), 64, 7, 2),
        ReLU(),
        MaxPool2D(3, stride=2, padding=1),
    )
    body = [*stem, *builder.create_stages(64, depths, is_bottleneck=is_bottleneck)]
    model = _create_classifier(body, classes, seed, min_classes=1 if has_head else 2)
    trace_shapes(model, checkpoint.image_format.shape)
    normalization._set_statistics(1, np.array(checkpoint.mean) * 255, (np.array(checkpoint.std) * 255) ** 2)
    model._training.set_schema(
        replace(
            model._training.schema,
            images={INPUT_KEY: checkpoint.image_format},
            classes={(): np.array(checkpoint.class_names)} if checkpoint.class_names else {},
        )
    )
    if has_head:
        builder.torch_names[model.head] = "fc"
    if weights is not None:
        layers_by_name = {name: layer for layer, name in builder.torch_names.items()}
        try:
            load_torch_weights(model, checkpoint.state, names=layers_by_name)
        except ValueError as error:
            raise ValueError(f"weights={str(weights)!r} does not match {architecture}: {error}") from error
    return model
