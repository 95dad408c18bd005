"""A table of a model's layers, with their output shapes and parameter counts."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..base.trees import map_paths, map_shapes
from ..data.reader import DataReader
from ..data.schema import Schema
from ..graph.parameter import Parameter
from ..graph.trace import Trace, TraceOptions
from ..layers.base import Layer
from ..layers.trace_context import get_trace_context
from .tracing import get_layer_names, trace_model

SUMMARY_ALIGNMENTS = "<<>"


def _count_parameter_values(members: Iterable[object]) -> int:
    return sum(math.prod(member.shape) for member in members if isinstance(member, Parameter))


def trace_shapes(model: Layer, input_shape: Any, *, training: bool = False) -> tuple[Trace, dict[Layer, Any]]:
    """Return a trace without data, and each layer's output.

    `input_shape` is one sample's, or a tree of them.
    """
    inputs = map_shapes(lambda shape: np.broadcast_to(np.float32(0), (2, *shape)), input_shape)
    data = DataReader(Schema()).read_arrays(inputs)
    with Trace(TraceOptions(training=training, is_shape_only=True)) as trace:
        trace_model(model, data, 2)
        return trace, get_trace_context().outputs


def summarize_layers(model: Layer, input_shape: Any) -> tuple[list[tuple[str, str, str]], str]:
    """Return the rows of the table and a line of totals. If `input_shape` is None, no shapes are listed."""
    has_shapes = input_shape is not None
    outputs = trace_shapes(model, input_shape)[1] if has_shapes else dict.fromkeys(get_layer_names(model))
    names = {**get_layer_names(model), model: type(model).__name__}
    rows = [("layer", "output", "parameters"), *[("input", str(input_shape), "")] * has_shapes]
    for layer, output in outputs.items():
        assert isinstance(layer, Layer)
        value_count = _count_parameter_values(member for _, member in layer._iter_members())
        if layer in names and (value_count or layer is not model):
            shape = map_paths(lambda _, value: getattr(value, "shape", ())[1:], output)
            rows.append(
                (names[layer], str(shape) if has_shapes else "", f"{value_count:,}" if value_count else "")
            )
    total_count = _count_parameter_values(model.parameters().values())
    trainable_count = _count_parameter_values(model.trainable_parameters().values())
    return (
        rows,
        f"{total_count:,} parameters, {trainable_count:,} of them trainable"
        if has_shapes
        else "not built yet",
    )
