"""Random resampling, recoloring, erasing and mixing of images. `random.py` has crops and flips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..base.arguments import validate_float, validate_per_axis
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import has_ragged_rows
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error, operation
from .comparison import clip
from .random import Augmentation, allocate_stream, get_augmentations
from .resizing import resize_images
from .window import PerAxis, convert_to_images

# A pair (low, high), or the largest deviation from the value that has no effect.
type Spread = float | Sequence[float]
type Bounds = tuple[float, float]
type Fill = float | Literal["reflect"]

# Keeps every bound, and any product of a few, finite in float32.
_MAX_FACTOR = 1e6


def _differentiate_linear_map(node: Node, upstream: Values) -> Values:
    """For a given draw, each op is linear in `x` except for its constant "fill"."""
    attributes = dict(node.attributes)
    if "transposed" in attributes:
        attributes["transposed"] = not attributes["transposed"]
    if "fill" in attributes:
        attributes["fill"] = 0.0
    return {"x": node.op.apply(node.inputs["x"].shape, {**node.inputs, "x": upstream["y"]}, **attributes)}


def _define_augmentation_op(
    name: str, attributes: str, range_names: str = "", *, inputs: str = "x", is_in_place: bool = False
) -> Op:
    bound_names = " ".join(f"min_{name} max_{name}" for name in range_names.split())
    return Op(
        name,
        OpKind.RANDOM,
        inputs,
        attributes=f"stream {attributes} {bound_names}",
        gradient=_differentiate_linear_map,
        overwrites={"y": ("x",)} if is_in_place else {},
        is_exportable=False,
    )


AFFINE_WARP = _define_augmentation_op(
    "random_affine", "transposed nearest reflect fill", "degrees shear scale vertical_shift horizontal_shift"
)
RESIZED_CROP = _define_augmentation_op("random_resized_crop", "transposed nearest", "scale ratio")
COLOR_JITTER = _define_augmentation_op("color_jitter", "transposed", "brightness contrast saturation hue")
CUTOUT = _define_augmentation_op("cutout", "size fill", is_in_place=True)
MIXUP = _define_augmentation_op("mixup", "transposed", inputs="x weight?")
MIXUP_WEIGHT = Op("mixup_weight", OpKind.RANDOM, "", attributes="stream alpha", is_exportable=False)


def validate_bounds(name: str, value: object, minimum: float, maximum: float) -> Bounds:
    """Return `value` as a pair (low, high) in [`minimum`, `maximum`]."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair (low, high), got {value!r}")
    low, high = (validate_float(name, bound) for bound in value)
    if not minimum <= low <= high <= maximum:
        raise ValueError(f"{name} must have {minimum:g} <= low <= high <= {maximum:g}, got {value!r}")
    return low, high


def validate_spread(name: str, value: object, center: float, minimum: float, maximum: float) -> Bounds:
    """Like `validate_bounds`, but a number is the largest deviation from `center`."""
    if isinstance(value, tuple | list):
        return validate_bounds(name, value, minimum, maximum)
    if not 0 <= (deviation := validate_float(name, value)) <= maximum - center:
        raise ValueError(f"{name} must be in [0, {maximum - center:g}] or a pair (low, high), got {value!r}")
    return max(center - deviation, float(minimum)), center + deviation


def _convert_to_attributes(**ranges: Bounds) -> dict[str, float]:
    return {
        f"{prefix}_{name}": bound
        for name, bounds in ranges.items()
        for prefix, bound in zip(("min", "max"), bounds, strict=True)
    }


def validate_affine_arguments(
    degrees: Spread, translate: Spread, scale: Spread, shear: Spread, fill: Fill
) -> dict[str, float]:
    """Return the attributes of `AFFINE_WARP` that the arguments of `random_affine` determine."""
    fractions = translate if isinstance(translate, tuple | list) else (translate, translate)
    if len(fractions) != 2:
        raise ValueError(f"translate must be a fraction or a pair (vertical, horizontal), got {translate!r}")
    vertical, horizontal = (validate_float("translate", fraction, 0, 1) for fraction in fractions)
    if isinstance(fill, str) and fill != "reflect":
        raise ValueError(f"fill must be a number or 'reflect', got {fill!r}")
    return _convert_to_attributes(
        degrees=validate_spread("degrees", degrees, 0, -360, 360),
        shear=validate_spread("shear", shear, 0, -89, 89),
        scale=validate_bounds("scale", scale, 1e-3, 1e3),
        vertical_shift=(-vertical, vertical),
        horizontal_shift=(-horizontal, horizontal),
    ) | {"reflect": fill == "reflect", "fill": 0.0 if fill == "reflect" else validate_float("fill", fill)}


@operation
def random_affine(
    x: Tensor,
    *,
    degrees: Spread = 0.0,
    translate: Spread = 0.0,
    scale: Sequence[float] = (1.0, 1.0),
    shear: Spread = 0.0,
    fill: Fill = 0.0,
    training: bool | None = None,
) -> Value:
    """Scale, shear and rotate each image about its center, and translate it. See `fastnn.RandomAffine`."""
    value, stream = convert_to_images(x), allocate_stream(training)
    attributes = validate_affine_arguments(degrees, translate, scale, shear, fill)
    if not stream:
        return value

    def warp_images(images: Value, **options: float) -> Value:
        return AFFINE_WARP.apply(
            images.shape, {"x": images}, **attributes | options, stream=stream, transposed=False
        )

    augmentation = Augmentation(
        "RandomAffine",
        value,
        warp_images(value, nearest=False),
        lambda targets: warp_images(targets, nearest=True, fill=0.0),
        is_crop=True,
        is_random=True,
        pads=not attributes["reflect"],
        interpolate=lambda targets: warp_images(targets, nearest=False, fill=0.0),
    )
    get_augmentations().append(augmentation)
    return augmentation.output


def validate_crop_arguments(scale: Sequence[float], ratio: Sequence[float]) -> dict[str, float]:
    """Return the attributes of `RESIZED_CROP` that the arguments of `random_resized_crop` determine."""
    return _convert_to_attributes(
        scale=validate_bounds("scale", scale, 1e-6, 1), ratio=validate_bounds("ratio", ratio, 1e-3, 1e3)
    )


@operation
def random_resized_crop(
    x: Tensor,
    size: PerAxis | None = None,
    *,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    training: bool | None = None,
) -> Value:
    """Resize a random box of each image to `size` in training, and otherwise the whole image.

    See `fastnn.RandomResizedCrop`.
    """
    value, stream = convert_to_images(x), allocate_stream(training)
    attributes = validate_crop_arguments(scale, ratio)
    if size is None and not stream:
        return value
    sizes = value.shape[1:3] if size is None else validate_per_axis("size", size, 2)

    def crop_images(images: Value, *, nearest: bool = False) -> Value:
        if not stream:
            return resize_images(images, sizes, nearest=nearest)
        shape = (images.shape[0], *sizes, images.shape[3])
        return RESIZED_CROP.apply(
            shape, {"x": images}, **attributes, stream=stream, nearest=nearest, transposed=False
        )

    augmentation = Augmentation(
        "RandomResizedCrop",
        value,
        crop_images(value),
        lambda targets: crop_images(targets, nearest=True),
        is_crop=True,
        is_random=bool(stream),
        pads=False,
        interpolate=crop_images,
    )
    get_augmentations().append(augmentation)
    return augmentation.output


def validate_color_arguments(
    brightness: Spread, contrast: Spread, saturation: Spread, hue: Spread, value_range: Sequence[float] | None
) -> dict[str, float]:
    """Return the attributes of `COLOR_JITTER` that the arguments of `color_jitter` determine."""
    if value_range is not None:
        validate_bounds("value_range", value_range, -math.inf, math.inf)
    return _convert_to_attributes(
        brightness=validate_spread("brightness", brightness, 1, 0, _MAX_FACTOR),
        contrast=validate_spread("contrast", contrast, 1, 0, _MAX_FACTOR),
        saturation=validate_spread("saturation", saturation, 1, 0, _MAX_FACTOR),
        hue=validate_spread("hue", hue, 0, -0.5, 0.5),
    )


@operation
def color_jitter(
    x: Tensor,
    *,
    brightness: Spread = 0.0,
    contrast: Spread = 0.0,
    saturation: Spread = 0.0,
    hue: Spread = 0.0,
    value_range: Sequence[float] | None = None,
    training: bool | None = None,
) -> Value:
    """Randomly change the brightness, contrast, saturation and hue of images. See `fastnn.ColorJitter`."""
    value, stream = convert_to_images(x), allocate_stream(training)
    attributes = validate_color_arguments(brightness, contrast, saturation, hue, value_range)
    if (saturation or hue) and value.shape[3] not in (1, 3):
        raise create_value_error(
            f"saturation={saturation!r} and hue={hue!r} need RGB or grayscale images, got x of shape "
            f"{value.shape}"
        )
    if not stream:
        return value
    jittered = COLOR_JITTER.apply(value.shape, {"x": value}, **attributes, stream=stream, transposed=False)
    return jittered if value_range is None else clip(jittered, *map(float, value_range))


@operation
def cutout(x: Tensor, size: PerAxis, *, fill: float = 0.0, training: bool | None = None) -> Value:
    """Set a rectangle of `size` pixels in each image to `fill`. Its center is uniform over the image."""
    value, stream = convert_to_images(x), allocate_stream(training)
    attributes = {"size": validate_per_axis("size", size, 2), "fill": validate_float("fill", fill)}
    return CUTOUT.apply(value.shape, {"x": value}, **attributes, stream=stream) if stream else value


def _mix_rows(x: Value, weight: Value, stream: int) -> Value:
    return MIXUP.apply(x.shape, {"x": x, "weight": weight}, stream=stream, transposed=False)


@dataclass(frozen=True, eq=False)
class Mixing:
    """A mixup in a trace: `weight` times each row, plus `1 - weight` times its partner in the batch."""

    output: Value
    weight: Value
    stream: int
    augmentation_count: int  # of those that were traced before it

    def mix_rows(self, x: Value) -> Value:
        return _mix_rows(x, self.weight, self.stream)

    def select_partners(self, x: Value) -> Value:
        return MIXUP.apply(x.shape, {"x": x}, stream=self.stream, transposed=False)


class _MixingLog(list[Mixing]):
    """The mixups of a trace, in order."""


def get_mixings() -> list[Mixing]:
    return require_trace().get_context(_MixingLog)


def validate_alpha(alpha: float) -> float:
    return validate_float("alpha", alpha, 1e-6, _MAX_FACTOR)


@operation
def mixup(x: Tensor, alpha: float = 0.2, *, training: bool | None = None) -> Value:
    """Blend each row with another row of its batch. See `fastnn.MixUp`."""
    value, alpha = convert_to_value(x), validate_alpha(alpha)
    weight_stream, partner_stream = allocate_stream(training), allocate_stream(training)
    if not value.ndim or has_ragged_rows(value.shape):
        raise create_value_error(f"x must have rows of one shape, got the shape {value.shape}")
    if not partner_stream:
        return value
    weight = MIXUP_WEIGHT.apply((), {}, alpha=alpha, stream=weight_stream)
    output = _mix_rows(value, weight, partner_stream)
    get_mixings().append(Mixing(output, weight, partner_stream, len(get_augmentations())))
    return output
