"""Traces a model's forward pass on some data, and adds context to its errors."""

from typing import Any

from ..base.config import get_signature, is_builtin
from ..base.trees import flatten_tree, is_shape_branch
from ..data.array_source import ArraySource
from ..data.columns import Column, SequenceColumn
from ..data.keys import ColumnKey
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.trace import Trace, TraceOptions, require_trace
from ..layers.base import Layer, begin_build_transaction

_CHANNELS_HINT = (
    "If these images are channels-first, pass x.transpose(0, 2, 3, 1): "
    "fastnn takes (rows, height, width, channels)"
)


def build_model(model: Layer, data: ArraySource) -> None:
    is_first_use = not model._has_input_shape
    with begin_build_transaction(), Trace(TraceOptions(training=True)):
        trace_model(model, data, len(data))
        if is_first_use:
            _reject_channels_first(model, data)


def _reject_channels_first(model: Layer, data: ArraySource) -> None:
    """Such images would train without an error, as a few rows of pixels with very many channels."""
    for key, column in data.get_input_columns().items():
        shape = column.shape[1:]
        is_channels_first = _has_images(column) and shape[0] in (1, 3) and shape[1] == shape[2] >= 24
        if is_channels_first and any(len(parameter.shape) == 4 for parameter in model.parameters().values()):
            raise ValueError(
                f"the rows of {key} have the shape {shape}. {_CHANNELS_HINT}. If the shape is intended, call "
                f"model.summary({shape}) first"
            )


def trace_inputs(data: ArraySource, batch_size: int) -> dict[ColumnKey, Value]:
    row_count = require_trace().add_variable(batch_size)
    return {key: column.trace_input(key, row_count) for key, column in data.columns.items()}


def trace_model(model: Layer, data: ArraySource, batch_size: int) -> tuple[dict[ColumnKey, Value], Any]:
    """Add the columns of `data` and the model's forward pass to the current trace, and return both."""
    inputs = trace_inputs(data, batch_size)
    row_count = require_trace().variables[0]
    if isinstance(data.input_structure, str) and not is_builtin(model):
        _require_one_argument(model)
    try:
        outputs = model(data.arrange_inputs(inputs))
    except (ValueError, IndexError) as error:
        raise ValueError(_format_trace_error(model, data, error)) from error
    values = flatten_tree(outputs).values()
    if not values or not all(
        isinstance(value, Value) and value.shape[:1] == (row_count,) for value in values
    ):
        raise ValueError(
            "forward() must return a value with a row for each row of x, or a tuple or dict of them, got "
            f"{outputs!r}"
        )
    return inputs, outputs


def check_parameters(model_parameters: set[Parameter]) -> None:
    """Raise if the current trace uses a trainable parameter that is not among `model_parameters`."""
    for parameter in require_trace().get_parameters():
        if parameter.trainable and parameter not in model_parameters:
            raise ValueError(
                f"forward() or the loss uses a {parameter} that the model does not hold, so it would be "
                "neither trained nor saved. Create layers in __init__ or build, and store them in "
                "attributes, lists or dicts"
            )


def get_layer_names(model: Layer) -> dict[object, str]:
    members = model.named_members().items()
    return {layer: f"{name} ({type(layer).__name__})" for name, layer in members if isinstance(layer, Layer)}


def _require_one_argument(model: Layer) -> None:
    signature = get_signature(model.forward)
    try:
        signature.bind(None, **({"training": False} if "training" in signature.parameters else {}))
    except TypeError:
        raise ValueError(
            f"forward takes {list(signature.parameters)}, but x is one input. Pass several as a tuple or a "
            "dict: a list holds samples"
        ) from None


def _has_images(column: Column) -> bool:
    return len(column.shape) == 4 and not isinstance(column, SequenceColumn)


def _format_trace_error(model: Layer, data: ArraySource, error: Exception) -> str:
    """Return the message of `error` with the layer that raised it, the shapes of the inputs, and any hint."""
    layer_name = get_layer_names(model).get(vars(error).get("layer"))
    message = f"layer {layer_name}: {error}" if layer_name else str(error)
    built_shapes, hint = flatten_tree(model._input_shape, is_shape_branch), ""
    for key, column in data.get_input_columns().items():
        shape = column.shape[1:]
        if isinstance(column, SequenceColumn):
            lengths, indices = shape[0], data.reported_indices
            extremes = [
                f"row {row if indices is None else indices[row]} has {(int(lengths[row]), *shape[1:])}"
                for row in (int(lengths.argmin()), int(lengths.argmax()))
            ]
            message += f". The rows of {key} differ in shape: {' and '.join(extremes)}"
            continue
        message += f". The rows of {key} have the shape {shape}"
        if built_shapes.get(key.path, shape) != shape:
            message += f", and the model was built for {built_shapes[key.path]}"
        if built_shapes.get(key.path) == column.shape:
            hint = f". For one sample, pass {key}[None]"
        elif _has_images(column) and shape[0] <= 4 < shape[2]:
            hint = f". {_CHANNELS_HINT}"
    return message + hint
