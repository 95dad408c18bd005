"""Plots of a classifier's predictions."""

from collections.abc import Sequence
from typing import Any

import narwhals
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from numpy.typing import ArrayLike

from ..base.arrays import convert_to_numeric
from ..base.dataframes import get_column_names, is_frame, wrap_frame
from ..classic.perceptron import Perceptron
from .canvas import add_legend, ensure_axes, escape_text


def decision_boundary(
    model: Any, x: object, y: ArrayLike, *, resolution: int = 300, ax: Axes | None = None
) -> Axes:
    """Plot the class regions of a model or estimator, and the rows `x` (two features) with labels `y`."""
    points, labels = convert_to_numeric("x", x).astype(np.float64), np.ravel(y)
    if points.shape != (len(labels), 2):
        raise ValueError(
            f"x must have the shape (rows, 2) and y one label per row, got the shapes {points.shape} and "
            f"{np.shape(y)}"
        )
    margins = 0.15 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    low, high = points.min(axis=0) - margins, points.max(axis=0) + margins
    grid: Any = np.stack(np.meshgrid(*np.linspace(low, high, resolution).T), axis=-1).reshape(-1, 2)
    feature_names = get_column_names("x", x) if is_frame(x) else []
    if feature_names:
        columns = dict(zip(feature_names, grid.T, strict=True))
        grid = narwhals.from_dict(columns, backend=wrap_frame("x", x).implementation).to_native()
    grid_labels = np.ravel(getattr(model, "predict_classes", model.predict)(grid))
    classes = np.union1d(labels, grid_labels)
    colors = colormaps["tab10" if len(classes) <= 10 else "turbo"](
        np.arange(len(classes)) / max(len(classes) - 1, 9.99)
    )
    ax, regions = ensure_axes(ax), np.searchsorted(classes, grid_labels).reshape(resolution, -1)
    options: dict[str, Any] = {
        "origin": "lower",
        "aspect": "auto",
        "interpolation": "nearest",
        "alpha": 0.25,
        "vmin": -0.5,
        "vmax": len(classes) - 0.5,
    }
    ax.imshow(regions, extent=(low[0], high[0], low[1], high[1]), cmap=ListedColormap(colors), **options)
    style: dict[str, Any] = {"s": 70 if len(labels) < 20 else 18, "edgecolors": "white", "linewidths": 0.5}
    markers = [
        ax.scatter(*points[labels == label].T, color=color, **style)
        for label, color in zip(classes, colors, strict=True)
    ]
    if feature_names:
        ax.set(xlabel=escape_text(feature_names[0]), ylabel=escape_text(feature_names[1]))
    add_legend(ax, markers, classes.tolist(), loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def hyperplane(perceptron: Perceptron, x: object, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the decision line and weight vector of a binary `perceptron` with two input features."""
    weights, bias = perceptron.hyperplane
    if weights.shape != (2,):
        raise ValueError(
            f"perceptron has weights of the shape {weights.shape}, expected (2,) for two features and two "
            "classes. For more classes, use decision_boundary"
        )
    ax = decision_boundary(perceptron, x, y, ax=ax)
    if weight_norm := np.hypot(*weights):
        limits = np.array([ax.get_xlim(), ax.get_ylim()])
        normal, center = weights / weight_norm, limits.mean(axis=1)
        nearest_point = center - (center @ weights + bias) / weight_norm * normal
        ax.axline(nearest_point, nearest_point + normal[::-1] * [-1, 1], color="black", linewidth=1.2)
        ax.annotate(
            "",
            nearest_point + normal * np.ptp(limits, axis=1).min() / 8,
            nearest_point,
            arrowprops={"arrowstyle": "-|>", "color": "black"},
        )
        ax.set(xlim=limits[0], ylim=limits[1])
    ax.set_title(f"{weights[0]:.3g} x\u2081 {weights[1]:+.3g} x\u2082 {bias:+.3g} = 0")
    return ax


def confusion_matrix(
    y: ArrayLike,
    predicted: ArrayLike,
    *,
    classes: Sequence[object] | None = None,
    normalize: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the count of each true class (row) and predicted class (column).

    `classes` has the names of integer labels. With `normalize`, each row is divided by its sum.
    """
    true_labels, predicted_labels = np.ravel(y), np.ravel(predicted)
    if (
        true_labels.shape != predicted_labels.shape
        or not true_labels.size
        or (true_labels.dtype.kind in "OUT") != (predicted_labels.dtype.kind in "OUT")
    ):
        raise ValueError(
            "y and predicted must be non-empty labels of the same length and type, as from predict_classes, "
            f"got {np.shape(y)} of {true_labels.dtype} and {np.shape(predicted)} of {predicted_labels.dtype}"
        )
    labels = np.union1d(true_labels, predicted_labels)
    if classes is not None and true_labels.dtype.kind not in "OUT":
        if not np.isin(labels, np.arange(len(classes))).all():
            raise ValueError(
                f"y and predicted have the labels {labels}, expected indices into the {len(classes)} names "
                "in classes"
            )
        labels = np.arange(len(classes))
    else:
        classes = labels.tolist()
    class_count = len(labels)
    if class_count > 1000:
        raise ValueError(
            f"y and predicted have {class_count:,} classes, expected at most 1,000: pass class labels, not "
            "scores"
        )
    counts = np.bincount(
        np.searchsorted(labels, true_labels) * class_count + np.searchsorted(labels, predicted_labels),
        minlength=class_count**2,
    ).reshape(class_count, -1)
    matrix = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) if normalize else counts
    ax = ensure_axes(ax, (5.6, 5.2))
    ax.imshow(matrix, cmap="Blues", vmin=0)
    if class_count <= 40:
        names = list(map(escape_text, classes))
        has_long_names = max(map(len, names)) > 3
        rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(class_count), names, **(rotation if has_long_names else {}))
        ax.set_yticks(range(class_count), names)
    for row, column in np.argwhere(counts).tolist() if class_count <= 20 else ():
        value, color = matrix[row, column], "white" if matrix[row, column] > matrix.max() / 2 else "black"
        ax.text(
            column,
            row,
            f"{value:.2f}" if normalize else str(value),
            ha="center",
            va="center",
            color=color,
            fontsize=min(11, 90 / class_count),
        )
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax
