"""Plots of images, filters and feature maps in a grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..base.arguments import validate_integer
from ..base.arrays import Array, convert_to_numeric
from ..data.images import is_image
from ..model import Model
from .canvas import ensure_axes, escape_text


def images(
    x: Any,
    labels: Sequence[Any] | None = None,
    *,
    count: int = 64,
    columns: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the first `count` grayscale or RGB images of `x` on a shared intensity scale, with `labels`."""
    tiles = convert_to_numeric("x", x[: validate_integer("count", count)]).astype(np.float32)
    tiles = tiles[..., None] if tiles.ndim == 3 else tiles
    if tiles.ndim != 4 or tiles.shape[3] not in (1, 3) or not tiles.size:
        raise ValueError(
            "x must have the shape (images, height, width), or (images, height, width, 1 or 3), got "
            f"{tiles.shape}"
        )
    low, high = min(float(np.nanmin(tiles)), 0), float(np.nanmax(tiles))
    return _draw_grid((tiles - low) / (high - low or 1), labels, columns, ax, "gray")


def filters(
    layer: Any,
    *,
    shape: Sequence[int] | None = None,
    count: int = 64,
    columns: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a convolution's filters, or each unit's weights in a dense layer or RBM as an image of `shape`.

    Three input channels are drawn as RGB. Otherwise the channels are drawn side by side, with positive
    weights in red and negative weights in blue.
    """
    if not hasattr(layer, "weight"):
        raise ValueError(f"layer={layer!r} has no weight, expected a built convolution, dense layer or RBM")
    tiles = np.moveaxis(layer.weight.numpy(), -1, 0)[: validate_integer("count", count)]
    if tiles.ndim == 2:
        side = math.isqrt(tiles.shape[1])
        shape = shape or (layer._input_shape if len(layer._input_shape or ()) in (2, 3) else (side, side))
        if math.prod(shape) != tiles.shape[1]:
            raise ValueError(
                f"shape={tuple(shape)} has {math.prod(shape)} elements, but each unit of layer has "
                f"{tiles.shape[1]} weights: pass the shape of the input images"
            )
        tiles = tiles.reshape(len(tiles), *shape)
    tiles = tiles[..., None] if tiles.ndim == 3 else tiles
    if tiles.ndim != 4:
        raise ValueError(
            f"layer has a weight of the shape {layer.weight.shape}, which cannot be drawn as 2-D filters: "
            "pass a convolution, a dense layer or an RBM"
        )
    tiles = 0.5 + tiles / (2 * np.maximum(np.abs(tiles).max(axis=(1, 2, 3), keepdims=True), 1e-30))
    if tiles.shape[3] not in (1, 3):  # one grid row per filter, for at most 16 filters and 16 channels
        tiles = tiles[:16, ..., :16]
        columns, tiles = tiles.shape[3], np.moveaxis(tiles, 3, 1).reshape(-1, *tiles.shape[1:3], 1)
    return _draw_grid(tiles, None, columns, ax, "RdBu_r")


def feature_maps(
    model: Model,
    image: object,
    layer: object,
    *,
    count: int = 64,
    columns: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each output channel of `layer` for `image`, scaled separately. `layer` is as in `predict`."""
    maps = model.predict([image] if is_image(image) else np.asarray(image)[None], layer=layer)[0]
    if maps.ndim != 3:
        raise ValueError(
            f"the output of layer={layer!r} for one image has the shape {maps.shape}, expected (height, "
            "width, channels)"
        )
    tiles = np.moveaxis(maps, -1, 0)[: validate_integer("count", count), ..., None]
    tiles = tiles - tiles.min(axis=(1, 2), keepdims=True)
    return _draw_grid(
        tiles / np.maximum(tiles.max(axis=(1, 2), keepdims=True), 1e-30), None, columns, ax, "viridis"
    )


def _draw_grid(
    tiles: Array, labels: Sequence[Any] | None, columns: int | None, ax: Axes | None, colormap: str
) -> Axes:
    """Draw `tiles`, of the shape (count, height, width, 1 or 3) and with values from 0 to 1."""
    tile_count, height, width, channels = tiles.shape
    columns = min(
        tile_count,
        math.ceil(math.sqrt(2 * tile_count)) if columns is None else validate_integer("columns", columns),
    )
    row_count, gap = -(-tile_count // columns), max(width // 12, 1)
    top_margin = gap if labels is None else max(height // 3, 2)
    grid = np.full(
        (row_count * (height + top_margin), columns * (width + gap) - gap, channels),
        np.nan if channels == 1 else 1.0,
    )
    scale = min(7 / grid.shape[1], 7 / grid.shape[0], 1.5 / width)
    ax = ensure_axes(ax, (grid.shape[1] * scale + 0.2, grid.shape[0] * scale + 0.2))
    names = None if labels is None else list(labels[:tile_count])
    for index, tile in enumerate(tiles):
        top, left = index // columns * (height + top_margin) + top_margin, index % columns * (width + gap)
        grid[top : top + height, left : left + width] = tile.clip(0, 1)
        if names is not None:
            ax.text(
                left + (width - 1) / 2,
                top - 0.6,
                escape_text(names[index]),
                ha="center",
                va="bottom",
                fontsize=8,
            )
    ax.imshow(grid[..., 0] if channels == 1 else grid, cmap=colormap, vmin=0, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax
