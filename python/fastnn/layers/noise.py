"""Layers that add noise to their input or augment it in training."""

from .. import ops
from ..base.arguments import validate_float, validate_per_axis
from ..graph.nodes import Value
from ..ops.window import PerAxis
from .base import Layer


class Dropout(Layer):
    """In training, `y = x * mask / (1 - rate)`, where each element of `mask` is 0 with probability `rate`.

    Inference returns `x` unchanged.
    """

    def __init__(self, rate: float) -> None:
        self.rate = validate_float("rate", rate, 0, 1)

    def forward(self, x: Value) -> Value:
        return ops.dropout(x, self.rate)


class GaussianNoise(Layer):
    """In training, `y = x + deviation * noise`, with standard normal `noise` of the shape of `x`.

    Inference returns `x` unchanged.
    """

    def __init__(self, deviation: float) -> None:
        self.deviation = validate_float("deviation", deviation, 0)

    def forward(self, x: Value) -> Value:
        return ops.gaussian_noise(x, self.deviation)


class RandomCrop(Layer):
    """Crops zero-padded images: (N, H, W, C) to (N, *size, C).

    Each image's offset is random in training, and centered in inference. `size` defaults to (H, W), so
    `RandomCrop(padding=4)` shifts each training image by up to four pixels and is the identity in inference.
    Per-pixel targets are cropped with the images, and the padding is excluded from the loss.
    """

    def __init__(self, size: PerAxis | None = None, *, padding: PerAxis = 0) -> None:
        self.size = None if size is None else validate_per_axis("size", size, 2)
        self.padding = validate_per_axis("padding", padding, 2, minimum=0)
        if size is None and not any(self.padding):
            raise ValueError(
                f"RandomCrop needs a size or a positive padding, got size=None and padding={padding!r}"
            )

    def forward(self, x: Value) -> Value:
        return ops.random_crop(x, self.size, padding=self.padding)


class RandomFlip(Layer):
    """In training, flips each image of (N, H, W, C) with probability 0.5 along each selected axis.

    Per-pixel targets are flipped with the images.
    """

    def __init__(self, *, horizontal: bool = True, vertical: bool = False) -> None:
        self.horizontal = bool(horizontal)
        self.vertical = bool(vertical)

    def forward(self, x: Value) -> Value:
        return ops.random_flip(x, horizontal=self.horizontal, vertical=self.vertical)
