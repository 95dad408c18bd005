"""Ops that draw random numbers. Most are active only in training, unless `training` says otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..base.arguments import validate_float, validate_per_axis
from ..graph.dim import Size
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error, operation
from .layout import slice_pad
from .maps import block_gradient
from .window import PerAxis, convert_to_images


def _differentiate_with_same_draw(node: Node, upstream: Values) -> Values:
    attributes = dict(node.attributes)
    if node.op is CROP:
        attributes["transposed"] = not attributes["transposed"]
    return {"x": node.op.apply(node.inputs["x"].shape, {"x": upstream["y"]}, **attributes)}


def _define_random_op(
    name: str,
    inputs: str,
    attributes: str,
    gradient: Callable[[Node, Values], Values],
    *,
    is_elementwise: bool,
) -> Op:
    return Op(
        name,
        OpKind.RANDOM,
        inputs,
        attributes=f"stream {attributes}",
        gradient=gradient,
        overwrites={"y": ("x",)} if is_elementwise else {},
        joins_from=None if is_elementwise else 0,
        is_exportable=False,
    )


DROPOUT = _define_random_op("dropout", "x", "rate", _differentiate_with_same_draw, is_elementwise=True)
NOISE = _define_random_op(
    "noise", "x?", "deviation", lambda _, upstream: {"x": upstream["y"]}, is_elementwise=True
)
BERNOULLI = _define_random_op("bernoulli", "x", "", block_gradient, is_elementwise=True)
CROP: Op = _define_random_op(
    "random_crop", "x", "padding transposed", _differentiate_with_same_draw, is_elementwise=False
)
FLIP = _define_random_op(
    "random_flip", "x", "horizontal vertical", _differentiate_with_same_draw, is_elementwise=False
)


@dataclass(frozen=True, eq=False)
class Augmentation:
    """A geometric transformation in a trace. `apply` moves the pixels of another image batch in the same way.

    It pads with zeros, and never blends pixels. A transformation that resamples can also `interpolate`.
    """

    name: str
    input: Value
    output: Value
    apply: Callable[[Value], Value]
    is_crop: bool  # whether it depends on the image size
    is_random: bool
    pads: bool
    interpolate: Callable[[Value], Value] | None = None


class _AugmentationLog(list[Augmentation]):
    """The geometric transformations of a trace, in order."""


def get_augmentations() -> list[Augmentation]:
    return require_trace().get_context(_AugmentationLog)


def _apply_augmentation(name: str, x: Value, apply: Callable[[Value], Value], **properties: bool) -> Value:
    if (output := apply(x)) is not x:
        get_augmentations().append(Augmentation(name, x, output, apply, interpolate=None, **properties))
    return output


def allocate_stream(training: bool | None) -> int | None:
    """Return a new random stream, or None if the op is inactive. Later streams do not depend on that."""
    trace = require_trace()
    stream = trace.allocate_random_stream()
    return stream if (trace.options.training if training is None else training) else None


@operation
def dropout(x: Tensor, rate: float, *, training: bool | None = None) -> Value:
    """Zero each value with probability `rate`, and scale the others by `1 / (1 - rate)`."""
    value, rate, stream = convert_to_value(x), validate_float("rate", rate, 0, 1), allocate_stream(training)
    return DROPOUT.apply(value.shape, {"x": value}, rate=rate, stream=stream) if rate and stream else value


@operation
def gaussian_noise(x: Tensor, deviation: float, *, training: bool | None = None) -> Value:
    """Add Gaussian noise with the standard deviation `deviation`."""
    value, deviation, stream = (
        convert_to_value(x),
        validate_float("deviation", deviation, 0),
        allocate_stream(training),
    )
    return NOISE.apply(value.shape, {"x": value}, deviation=deviation, stream=stream) if stream else value


@operation
def random_normal(shape: Sequence[Size]) -> Value:
    """Standard normal numbers, in training and in prediction."""
    return NOISE.apply(tuple(shape), {}, deviation=1.0, stream=allocate_stream(True))


@operation
def bernoulli(probabilities: Tensor) -> Value:
    """Draw 1 with each of `probabilities`, else 0, in training and in prediction. It has no gradient."""
    value = convert_to_value(probabilities, "probabilities")
    return BERNOULLI.apply(value.shape, {"x": value}, stream=allocate_stream(True))


@operation
def random_crop(
    x: Tensor, size: PerAxis | None = None, *, padding: PerAxis = 0, training: bool | None = None
) -> Value:
    """Crop each zero-padded image: at a random offset in training, and otherwise at the centre.

    `size` defaults to the size of the images.
    """
    value, margins, stream = (
        convert_to_images(x),
        validate_per_axis("padding", padding, 2, minimum=0),
        allocate_stream(training),
    )
    sides = value.shape[1:3]
    sizes = sides if size is None else validate_per_axis("size", size, 2)
    if any(length > side + 2 * margin for length, side, margin in zip(sizes, sides, margins, strict=True)):
        raise create_value_error(
            f"a window of size={sizes} does not fit the shape {value.shape} with padding={margins}"
        )

    def crop_images(images: Value) -> Value:
        if stream:
            shape = (images.shape[0], *sizes, images.shape[3])
            return CROP.apply(shape, {"x": images}, padding=margins, stream=stream, transposed=False)
        for axis, (size, side) in enumerate(zip(sizes, sides, strict=True), 1):
            images = slice_pad(images, axis, (side - size) // 2, size)
        return images

    pads = any(margins) if stream else any(size > side for size, side in zip(sizes, sides, strict=True))
    return _apply_augmentation(
        "RandomCrop", value, crop_images, is_crop=True, is_random=bool(stream), pads=pads
    )


@operation
def random_flip(
    x: Tensor, *, horizontal: bool = True, vertical: bool = False, training: bool | None = None
) -> Value:
    """Mirror each image with probability one half, along each chosen axis."""
    value, stream = convert_to_images(x), allocate_stream(training)
    axes = {"horizontal": bool(horizontal), "vertical": bool(vertical)}

    def flip_images(images: Value) -> Value:
        return FLIP.apply(images.shape, {"x": images}, **axes, stream=stream) if stream else images

    return _apply_augmentation("RandomFlip", value, flip_images, is_crop=False, is_random=True, pads=False)
