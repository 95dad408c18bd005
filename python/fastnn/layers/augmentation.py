"""Layers that resample, recolor, erase or mix their input in training. `noise.py` has crops and flips."""

from collections.abc import Sequence

from .. import ops
from ..base.arguments import validate_float, validate_per_axis
from ..graph.nodes import Value
from ..ops.augmentation import (
    Fill,
    Spread,
    validate_affine_arguments,
    validate_alpha,
    validate_color_arguments,
    validate_crop_arguments,
)
from ..ops.window import PerAxis
from .base import Layer


class RandomResizedCrop(Layer):
    """Resizes a random box of each training image, bilinearly: (N, H, W, C) to (N, *size, C).

    The box has a uniform fraction of the image's area in `scale`, and a log-uniform width / height in
    `ratio`. Inference resizes the whole image. `size` defaults to (H, W). Per-pixel targets follow the
    images.
    """

    def __init__(
        self,
        size: PerAxis | None = None,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
    ) -> None:
        validate_crop_arguments(scale, ratio)
        self.size = None if size is None else validate_per_axis("size", size, 2)
        self.scale = scale
        self.ratio = ratio

    def forward(self, x: Value) -> Value:
        return ops.random_resized_crop(x, self.size, scale=self.scale, ratio=self.ratio)


class RandomAffine(Layer):
    """In training, scales, shears and rotates each image of (N, H, W, C) about its center, and shifts it.

    `degrees` is the counterclockwise rotation, and `shear` the horizontal shear angle. Each is a range (low,
    high), or a number `d` for (-d, d). `scale` is a range of magnifications. `translate` is the largest shift
    as a fraction of the image, or a pair (vertical, horizontal) of them. Interpolation is bilinear.

    Pixels from outside the image are `fill`, and are excluded from a per-pixel loss. With `fill="reflect"`,
    the image is mirrored at its edges instead. Per-pixel targets follow the images.
    """

    def __init__(
        self,
        *,
        degrees: Spread = 0.0,
        translate: Spread = 0.0,
        scale: Sequence[float] = (1.0, 1.0),
        shear: Spread = 0.0,
        fill: Fill = 0.0,
    ) -> None:
        validate_affine_arguments(degrees, translate, scale, shear, fill)
        self.degrees = degrees
        self.translate = translate
        self.scale = scale
        self.shear = shear
        self.fill = fill

    def forward(self, x: Value) -> Value:
        return ops.random_affine(
            x,
            degrees=self.degrees,
            translate=self.translate,
            scale=self.scale,
            shear=self.shear,
            fill=self.fill,
        )


class RandomRotation(RandomAffine):
    """A `RandomAffine` that only rotates, by up to `degrees` in either direction or within (low, high)."""

    def __init__(self, degrees: Spread, *, fill: Fill = 0.0) -> None:
        super().__init__(degrees=degrees, fill=fill)


class ColorJitter(Layer):
    """In training, randomly changes the colors of each image of (N, H, W, C).

    `brightness` scales the pixels, `contrast` their distance from the image's mean luma, and `saturation`
    their distance from their own luma. Each is a range of factors, or a number `d` for (max(1 - d, 0), 1 +
    d). `hue` rotates colors about the gray axis at constant luma, by a range of turns or up to `d` in either
    direction. Saturation and hue need RGB, and leave grayscale unchanged.

    Pixels may have any scale on which black is 0. They are clipped only to a given `value_range`, such as
    (0, 255).
    """

    def __init__(
        self,
        *,
        brightness: Spread = 0.0,
        contrast: Spread = 0.0,
        saturation: Spread = 0.0,
        hue: Spread = 0.0,
        value_range: Sequence[float] | None = None,
    ) -> None:
        validate_color_arguments(brightness, contrast, saturation, hue, value_range)
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue
        self.value_range = value_range

    def forward(self, x: Value) -> Value:
        return ops.color_jitter(
            x,
            brightness=self.brightness,
            contrast=self.contrast,
            saturation=self.saturation,
            hue=self.hue,
            value_range=self.value_range,
        )


class Cutout(Layer):
    """In training, sets a rectangle of `size` pixels in each image of (N, H, W, C) to `fill`.

    Its center is uniform over the image, so it may extend past the edges (DeVries and Taylor 2017). Targets
    are unchanged.
    """

    def __init__(self, size: PerAxis, *, fill: float = 0.0) -> None:
        self.size = validate_per_axis("size", size, 2)
        self.fill = validate_float("fill", fill)

    def forward(self, x: Value) -> Value:
        return ops.cutout(x, self.size, fill=self.fill)


class MixUp(Layer):
    """In training, `y = t * x + (1 - t) * partner`, where `partner` is another sample of the batch.

    Each batch has one `t`: the larger of `s` and `1 - s`, for `s` from Beta(alpha, alpha) (Zhang et al.
    2018). `fit` mixes the targets in the same proportion. Its training metrics compare classes with the
    labels of `x`.
    """

    def __init__(self, alpha: float = 0.2) -> None:
        self.alpha = validate_alpha(alpha)

    def forward(self, x: Value) -> Value:
        return ops.mixup(x, self.alpha)
