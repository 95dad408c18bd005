"""Time normalization, resizing, padding and augmentation layers against PyTorch's, as `layers.py` does.

python bench/image_layers.py                  # all of them
python bench/image_layers.py GroupNorm Pad2D

PyTorch's augmentations are batched, with separate random parameters for each image.
"""

import math
from types import ModuleType
from typing import TYPE_CHECKING

import layers
from layer_cases import FEATURE_MAP_SHAPES, RGB_IMAGE_SHAPES, VECTOR_SHAPES, LayerCase, TorchFunction

if TYPE_CHECKING:
    from torch import Tensor


def _warp_with_torch(torch: ModuleType, x: Tensor, matrices: Tensor) -> Tensor:
    images, functional = x.permute(0, 3, 1, 2), torch.nn.functional
    grid = functional.affine_grid(matrices.view(-1, 2, 3), images.shape, align_corners=False)
    warped: Tensor = functional.grid_sample(images, grid, align_corners=False)
    return warped


def _create_torch_rotation(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    def rotate_images(x: Tensor) -> Tensor:
        angles = (torch.rand(shape[0]) - 0.5) * math.pi / 3
        cosines, sines, zeros = angles.cos(), angles.sin(), 0 * angles
        return _warp_with_torch(torch, x, torch.stack([cosines, -sines, zeros, sines, cosines, zeros], -1))

    return rotate_images


def _create_torch_resized_crop(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    def crop_images(x: Tensor) -> Tensor:
        sizes = 0.3 + 0.7 * torch.rand(shape[0], 2)
        offsets = (1 - sizes) * (2 * torch.rand(shape[0], 2) - 1)
        return _warp_with_torch(torch, x, torch.cat([sizes.diag_embed(), offsets[..., None]], -1))

    return crop_images


def _create_torch_color_jitter(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    luma_weights, identity = torch.tensor([[0.299], [0.587], [0.114]]), torch.eye(3)

    def jitter_colors(x: Tensor) -> Tensor:
        brightness, contrast, saturation = 0.6 + 0.8 * torch.rand(3, shape[0], 1, 1)
        pixels = x.view(shape[0], -1, 3)
        offsets = brightness * (1 - contrast) * (pixels.mean(1, keepdim=True) @ luma_weights)
        matrices = brightness * contrast * (luma_weights + saturation * (identity - luma_weights))
        jittered: Tensor = torch.baddbmm(offsets, pixels, matrices)
        return jittered.view(shape)

    return jitter_colors


def _create_torch_cutout(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    def erase_rectangles(x: Tensor) -> Tensor:
        rows, columns = (
            (torch.arange(size) - torch.randint(size, (shape[0], 1))).abs() < 5 for size in shape[1:3]
        )
        return x.masked_fill(rows[:, :, None, None] & columns[:, None, :, None], 0)

    return erase_rectangles


def _create_torch_mixup(torch: ModuleType, _: tuple[int, ...]) -> TorchFunction:
    beta = torch.distributions.Beta(0.2, 0.2)
    return lambda x: x.roll(1, 0).lerp(x, float(beta.sample()))


def _create_resize_case(shapes: tuple[tuple[int, ...], tuple[int, ...]], size: int) -> LayerCase:
    return LayerCase(
        shapes,
        lambda nn, _: nn.Resize(size),
        lambda torch, _: torch.nn.Upsample(size, mode="bilinear"),
        is_channels_first=True,
    )


# Replaces the cases at import, since each timing process imports this script.
vars(layers)["CASES"] = {
    "GroupNorm": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, _: nn.GroupNorm(2),
        lambda torch, shape: torch.nn.GroupNorm(2, shape[-1]),
        is_channels_first=True,
    ),
    "GroupNorm, 32 groups": LayerCase(
        ((1, 8, 8, 64), (4, 32, 32, 320)),
        lambda nn, _: nn.GroupNorm(32),
        lambda torch, shape: torch.nn.GroupNorm(32, shape[-1]),
        is_channels_first=True,
    ),
    "BatchNorm": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, _: nn.BatchNorm(momentum=0.01, epsilon=1e-3),
        lambda torch, shape: torch.nn.BatchNorm2d(shape[-1], 1e-3, 0.01),
        is_channels_first=True,
    ),
    "HardSwish": LayerCase(
        VECTOR_SHAPES, lambda nn, _: nn.HardSwish(), lambda torch, _: torch.nn.Hardswish()
    ),
    "UpSample2D, bilinear": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, _: nn.UpSample2D(interpolation="bilinear"),
        lambda torch, _: torch.nn.Upsample(scale_factor=2, mode="bilinear"),
        is_channels_first=True,
    ),
    "Resize": _create_resize_case(FEATURE_MAP_SHAPES, 19),
    "Resize, RGB": _create_resize_case(RGB_IMAGE_SHAPES, 48),
    "Pad2D": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, _: nn.Pad2D(((0, 1), (2, 1))),
        lambda torch, _: torch.nn.ZeroPad2d((2, 1, 0, 1)),
        is_channels_first=True,
    ),
    "Conv2D, asymmetric": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, channels: nn.Conv2D(channels, 3, stride=2, padding=((0, 1), (0, 1))),
        lambda torch, shape: torch.nn.Sequential(
            torch.nn.ZeroPad2d((0, 1, 0, 1)), torch.nn.Conv2d(shape[-1], shape[-1], 3, 2)
        ),
        is_channels_first=True,
    ),
    "RandomResizedCrop": LayerCase(
        RGB_IMAGE_SHAPES, lambda nn, _: nn.RandomResizedCrop(), _create_torch_resized_crop
    ),
    "RandomRotation": LayerCase(
        RGB_IMAGE_SHAPES, lambda nn, _: nn.RandomRotation(30), _create_torch_rotation
    ),
    "ColorJitter": LayerCase(
        RGB_IMAGE_SHAPES,
        lambda nn, _: nn.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4),
        _create_torch_color_jitter,
    ),
    "Cutout": LayerCase(RGB_IMAGE_SHAPES, lambda nn, _: nn.Cutout(9), _create_torch_cutout),
    "MixUp": LayerCase(RGB_IMAGE_SHAPES, lambda nn, _: nn.MixUp(), _create_torch_mixup),
}

if __name__ == "__main__":
    layers.main()
