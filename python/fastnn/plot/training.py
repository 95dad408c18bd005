"""Plots of a training history."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..objectives.reducers import GRADIENT_NORM_PREFIX
from .canvas import add_legend, ensure_axes, escape_text


def learning_curves(
    history: Mapping[str, Sequence[float]],
    names: str | Sequence[str] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the logged values `names` (by default the loss) by epoch, with validation values dashed."""
    if names is None:
        names = [name for name in history if re.fullmatch(r"(\d+/)?loss", name)] or list(history)
    selected_names = [names] if isinstance(names, str) else list(names)
    if not selected_names or not set(selected_names) <= set(history):
        raise ValueError(f"names must be among the keys of history, {list(history)}, got {selected_names}")
    ax, lines = ensure_axes(ax), {}
    for index, name in enumerate(selected_names):
        for key, style in ((name, "-"), (re.sub(r"^(\d+/)?", r"\1val_", name), "--")):
            if key in history:
                values = history[key]
                marker = "o" if len(values) <= 30 else ""
                (lines[key],) = ax.plot(
                    np.arange(len(values)) + 1, values, style, color=f"C{index}", marker=marker, markersize=3
                )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="epoch", ylabel=escape_text(selected_names[0]) if len(selected_names) == 1 else "")
    ax.grid(alpha=0.25)
    add_legend(ax, list(lines.values()), list(lines))
    return ax


def gradient_norms(source: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each layer's gradient norm at up to five epochs. `source` is a `GradientNorms` or a history."""
    norms = getattr(source, "norms", None)
    if norms is None:
        norms = {
            name.removeprefix(GRADIENT_NORM_PREFIX): values
            for name, values in source.items()
            if name.startswith(GRADIENT_NORM_PREFIX)
        }
    if not norms:
        raise ValueError(
            f"source is a {type(source).__name__} with no gradient norms: fit with "
            "callbacks=[fastnn.GradientNorms()]"
        )
    ax, epoch_count = ensure_axes(ax), min(map(len, norms.values()))
    epochs = np.unique(np.linspace(0, epoch_count - 1, 5).round().astype(int))
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(epochs)))
    lines = [
        ax.semilogy([values[epoch] for values in norms.values()], "o-", color=color, markersize=4)[0]
        for epoch, color in zip(epochs, colors, strict=True)
    ]
    tick_stride = -(-len(norms) // 25)
    ax.set_xticks(
        range(0, len(norms), tick_stride),
        list(map(escape_text, norms))[::tick_stride],
        rotation=90 if max(map(len, norms)) > 3 else 0,
    )
    ax.set(xlabel="layer", ylabel="L2 norm of the gradient")
    ax.grid(alpha=0.25)
    add_legend(ax, lines, [f"epoch {epoch + 1}" for epoch in epochs])
    return ax
