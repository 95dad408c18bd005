"""Resizing of images."""

from collections.abc import Sequence

from ..base.arguments import validate_bool, validate_integer
from ..graph.dim import Dim, Size
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import Shape
from .calling import Tensor, operation
from .window import convert_to_images


def _differentiate_resize(node: Node, upstream: Values) -> Values:
    attributes = {**node.attributes, "transposed": not node.attributes["transposed"]}
    return {"x": RESIZE.apply(node.inputs["x"].shape, {"x": upstream["y"]}, **attributes)}


RESIZE: Op = Op(
    "resize",
    OpKind.POOLING,
    "x",
    attributes="align_corners nearest transposed",
    gradient=_differentiate_resize,
    joins_from=1,
)


def resize_images(images: Value, size: Shape, *, align_corners: bool = False, nearest: bool = False) -> Value:
    """Interpolate bilinearly or, if `nearest`, select the pixel that contains each output pixel's center."""
    shape = (images.shape[0], *size, images.shape[3])
    return RESIZE.apply(shape, {"x": images}, align_corners=align_corners, nearest=nearest, transposed=False)


@operation
def resize(x: Tensor, size: int | Sequence[Size], *, align_corners: bool = False) -> Value:
    """Resize (N, H, W, C) images to `size`, which is (height, width), by bilinear interpolation.

    It equals PyTorch's `interpolate(mode="bilinear")` with the same `align_corners`, and has no antialiasing.
    """
    sizes = size if isinstance(size, tuple | list) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"size must be an integer or 2 of them, got {size!r}")
    return resize_images(
        convert_to_images(x),
        tuple(length if type(length) is Dim else validate_integer("size", length) for length in sizes),
        align_corners=validate_bool("align_corners", align_corners),
    )
