"""Axes, legends and text escaping for all plots."""

from collections.abc import Sequence
from typing import Any

from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes


def ensure_axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    """Return `ax`, or if it is None the axes of a new figure of `size` inches."""
    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def escape_text(label: object) -> str:
    """Return `label` with its dollar signs escaped, so that Matplotlib does not parse it as mathtext."""
    return str(label).replace("$", r"\$")


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[object], **options: Any) -> None:
    """Add a legend with literal `labels`. Matplotlib would omit those that start with an underscore."""
    entries = ax.legend(handles, ["-"] * len(labels), **options).get_texts()
    for entry, label in zip(entries, labels, strict=True):
        entry.set_text(escape_text(label))
