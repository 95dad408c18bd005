"""A network as a diagram: neurons and their connections if they are few, and otherwise blocks."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from ..base.arguments import validate_choice
from ..base.arrays import Array
from ..base.trees import format_path, get_leaves
from ..execution.summary import trace_shapes
from ..graph.nodes import Value, find_reachable_nodes
from ..graph.op import OpKind
from ..graph.parameter import Parameter
from ..graph.sizes import get_example_size
from ..graph.trace import InputKey, Trace, is_input_key
from ..layers.base import Layer
from ..model import Model
from ..ops.dense import DENSE
from ..ops.layout import SLICE
from .canvas import add_legend, ensure_axes, escape_text

_COLORS = {"input": "#8fce8f", "hidden": "#9ec5ea", "output": "#f5b971"}
_POSITIVE, _NEGATIVE = "#c0392b", "#2a5fa5"
_MAX_NEURON_COUNT = 16  # in a layer
_MAX_BLOCK_COUNT = 24


def network(
    model: Model, input_shape: Any = None, *, direction: str = "right", ax: Axes | None = None
) -> Axes:
    """Draw the model, flowing to the `"right"` or `"up"`. A connection's width and color show its weight.

    A deep model shows each of its outer layers as one block.
    """
    is_up = validate_choice("direction", direction, ("right", "up")) == "up"
    trace, outputs = trace_shapes(model, model._resolve_input_shape(input_shape))
    model._get_seeded_parameters()
    weights = _find_dense_chain(trace, get_leaves(outputs[model]))
    ax = (
        _draw_neurons(weights, is_up, ax)
        if weights
        else _draw_blocks(*_build_layer_graph(model, trace, outputs), is_up, ax)
    )
    ax.set_axis_off()
    return ax


def _find_dense_chain(trace: Trace, results: list[Value]) -> list[Array]:
    """Return the weights if the model is only a chain of small dense layers and activations, or else []."""
    input_dependents = {leaf for leaf, source in trace.leaves.items() if is_input_key(source)}
    for reached in find_reachable_nodes(results):
        if any(operand.root in input_dependents for operand in reached.inputs.values()):
            input_dependents.update(reached.outputs.values())
    weights, value = [], results[0]
    while len(results) == 1 and (node := value.root.node) is not None:
        operands = [operand for operand in node.inputs.values() if operand.root in input_dependents]
        if node.op is DENSE and isinstance(source := trace.leaves.get(node.inputs["weight"].root), Parameter):
            weights.append(source.numpy().T if node.attributes["transposed"] else source.numpy())
        elif node.op.kind not in (OpKind.ELEMENTWISE, OpKind.NORMALIZATION) and node.op is not SLICE:
            return []
        if len({operand.root for operand in operands}) != 1 or operands[0].ndim > 2:
            return []
        value = operands[0]
    is_connected = all(left.shape[0] == right.shape[1] for left, right in pairwise(weights))
    return (
        weights[::-1]
        if is_connected
        and len(weights) <= 10
        and all(max(weight.shape) <= _MAX_NEURON_COUNT for weight in weights)
        else []
    )


def _draw_neurons(weights: list[Array], is_up: bool, ax: Axes | None) -> Axes:
    sizes = [len(weights[0]), *(weight.shape[1] for weight in weights)]
    extent = (max(1.6 * len(sizes), 4.5), 0.42 * max(sizes) + 1.4)
    ax, axis_order = (
        ensure_axes(ax, (max(extent[1], 4.5), 0.8 * extent[0]) if is_up else extent),
        slice(None, None, -1 if is_up else 1),
    )
    positions = [
        np.column_stack([np.full(size, depth), ((size - 1) / 2 - np.arange(size)) * (-1 if is_up else 1)])[
            :, axis_order
        ]
        for depth, size in enumerate(sizes)
    ]
    largest = max(float(np.abs(weight).max()) for weight in weights) or 1
    for weight, sources, targets in zip(weights, positions, positions[1:], strict=False):
        segments = [(sources[i], targets[j]) for i, j in np.ndindex(weight.shape)]
        colors = np.where(weight.ravel() > 0, _POSITIVE, _NEGATIVE).tolist()
        ax.add_collection(
            LineCollection(
                segments, linewidths=0.15 + 3 * np.abs(weight.ravel()) / largest, colors=colors, alpha=0.7
            )
        )
    roles = ["input", *["hidden"] * (len(sizes) - 2), "output"]
    handles: dict[str, Artist] = {}
    for role, points in zip(roles, positions, strict=True):
        handles[role] = ax.scatter(
            points[:, 0],
            points[:, 1],
            s=330,
            color=_COLORS[role],
            edgecolors="black",
            zorder=3,
            clip_on=False,
        )
    handles |= {
        sign: Line2D([], [], color=color)
        for sign, color in (("positive", _POSITIVE), ("negative", _NEGATIVE))
    }
    add_legend(
        ax,
        list(handles.values()),
        list(handles),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=3,
        frameon=False,
        markerscale=0.5,
    )
    ax.margins(0.1)
    return ax


def _build_layer_graph(
    model: Model, trace: Trace, outputs: Mapping[Layer, Any]
) -> tuple[dict[object, tuple[str, str]], dict[object, set[object]]]:
    """Return each block's label and role, in order, and the blocks that it reads from."""
    names: dict[object, str] = {layer: name for name, layer in model._iter_layers() if layer in outputs}
    by_name = {name: layer for name, layer in model._iter_layers() if layer in outputs}
    results = get_leaves(outputs[model])
    nodes = find_reachable_nodes(results)

    def find_block(owner: object, depth: int) -> Layer:
        parts = names.get(owner, "").split(".")
        return next(
            by_name[key]
            for end in range(min(depth, len(parts)), len(parts) + 1)
            if (key := ".".join(parts[:end])) in by_name
        )

    counts = {depth: len({find_block(node.owner, depth) for node in nodes}) for depth in range(1, 12)}
    valid_depths = [depth for depth, count in counts.items() if count <= _MAX_BLOCK_COUNT]
    depth = max(valid_depths, default=1)
    if counts[depth] <= 3 and depth + 1 in counts:  # too many blocks are more informative than so few
        depth += 1
    labels: dict[object, tuple[str, str]] = {}
    predecessors: dict[object, set[object]] = {}
    origins: dict[Value, set[object]] = {}
    for leaf, source in trace.leaves.items():
        if is_input_key(source):
            labels[source] = (_format_label(_format_input_key(source), leaf), "input")
            predecessors[source], origins[leaf] = set(), {source}
    indices = {block: index for index, block in enumerate(labels)}
    for node in nodes:
        sources = set[object]().union(*(origins.get(value.root, ()) for value in node.inputs.values()))
        layer = find_block(node.owner, depth)
        block: object = layer
        is_container = (
            any(name.startswith(f"{names[layer]}.".lstrip(".")) and name for name in by_name)
            and layer is node.owner
        )
        is_expanded = is_container and (layer is model or names[layer].count(".") + 1 < depth)
        if sources and is_expanded and len(sources) > 1:  # a join that no layer stands for
            block = node
            labels[block] = ((node.operation or node.op.name).removeprefix("ops."), "hidden")
        elif sources and not is_expanded:
            labels.setdefault(
                block, (_format_label(type(layer).__name__, get_leaves(outputs[layer])[0]), "hidden")
            )
        else:
            origins |= dict.fromkeys(node.outputs.values(), sources)
            continue
        indices.setdefault(block, len(indices))
        predecessors.setdefault(block, set()).update(
            source for source in sources if indices[source] < indices[block]
        )
        origins |= {value: {block} for value in node.outputs.values()}
    for block in set().union(*(origins.get(value.root, ()) for value in results)):
        labels[block] = (labels[block][0], "output")
    return labels, predecessors


def _format_input_key(key: InputKey) -> str:
    return key if isinstance(key, str) else format_path(key[0], key[1])


def _format_label(name: str, value: Value) -> str:
    return name + "\n" + "\u00d7".join(str(get_example_size(size)) for size in value.shape[1:])


def _draw_blocks(
    labels: dict[object, tuple[str, str]],
    predecessors: dict[object, set[object]],
    is_up: bool,
    ax: Axes | None,
) -> Axes:
    depths: dict[object, int] = {}
    for block in labels:
        depths[block] = 1 + max((depths[source] for source in predecessors[block]), default=-1)
    levels = [
        [block for block in labels if depths[block] == depth] for depth in range(max(depths.values()) + 1)
    ]
    max_level_size = max(map(len, levels))
    ax = ensure_axes(
        ax,
        (1.7 * max_level_size + 1, 0.62 * len(levels))
        if is_up
        else (0.62 * len(levels) + 0.4, 1.4 * max_level_size + 0.8),
    )
    boxes = {}
    for depth, level in enumerate(levels):
        for index, block in enumerate(level):
            position, (label, role) = (depth, index - (len(level) - 1) / 2), labels[block]
            box = {"boxstyle": "round,pad=0.35", "facecolor": _COLORS[role], "edgecolor": "#444444"}
            x, y = position[:: -1 if is_up else 1]
            boxes[block] = ax.text(
                x,
                y,
                escape_text(label),
                ha="center",
                va="center",
                fontsize=8,
                bbox=box,
                rotation=0 if is_up else 90,
            )
    for block, sources in predecessors.items():
        for source in sources:
            curvature = (
                0.9 / (depths[block] - depths[source]) ** 0.5 if depths[block] - depths[source] > 1 else 0
            )
            patches = {"patchA": boxes[source].get_bbox_patch(), "patchB": boxes[block].get_bbox_patch()}
            arrow = {
                "arrowstyle": "-|>",
                "color": "#444444",
                "shrinkA": 0,
                "shrinkB": 0,
                "connectionstyle": f"arc3,rad={curvature}",
                **patches,
            }
            ax.annotate(
                "", boxes[block].get_position(), boxes[source].get_position(), arrowprops=arrow, zorder=4
            )
    limits = [(-0.6, len(levels) - 0.4), (-max_level_size / 2 - 0.2, max_level_size / 2 + 0.2)][
        :: -1 if is_up else 1
    ]
    ax.set(xlim=limits[0], ylim=limits[1])
    return ax
