"""Recognizes a model's final softmax or sigmoid, so that losses and metrics can use its logits."""

from typing import Literal

import numpy as np

from .. import ops
from ..graph.nodes import Op, Value
from ..graph.op import OpKind
from ..graph.sizes import is_ragged
from ..ops.activations import SIGMOID, SOFTMAX
from ..ops.losses import ensure_last_axis, get_activation_input
from ..ops.random import DROPOUT

type Activation = Literal["softmax", "sigmoid"] | None

_ACTIVATION_OPS: dict[Activation, Op] = {"softmax": SOFTMAX, "sigmoid": SIGMOID}


def require_feature_axis(shape: tuple[object, ...], is_last_axis_ragged: bool) -> None:
    """Raise for a ragged last axis: where all sequences had one length, it would be read as the classes."""
    if is_last_axis_ragged:
        raise ValueError(
            f"the output of forward has the shape {shape}, with one number for each time step: keep a last "
            "axis for it, as in (rows, steps, 1)"
        )


def get_final_activation(outputs: Value) -> Activation:
    for name, op in _ACTIVATION_OPS.items():
        if get_activation_input(outputs, op) is not None:
            return name
    return None


def get_logits(outputs: Value) -> Value:
    """Return the input of a final softmax or sigmoid, or else `outputs`. Both rank the classes equally."""
    activation = get_final_activation(outputs)
    logits = None if activation is None else get_activation_input(outputs, _ACTIVATION_OPS[activation])
    return outputs if logits is None else logits


def find_inner_activation(outputs: Value) -> Activation:
    """Return a softmax or sigmoid whose results `outputs` only rearranges, pools or drops."""
    node = outputs.root.node
    while node is not None and (
        node.op.kind in (OpKind.LAYOUT, OpKind.REDUCTION, OpKind.POOLING) or node.op is DROPOUT
    ):
        node = node.inputs["x"].root.node if "x" in node.inputs else None
    return next((name for name, op in _ACTIVATION_OPS.items() if node is not None and node.op is op), None)


def convert_to_probabilities(outputs: Value, activation: Activation) -> Value:
    """Apply `activation` to `outputs`, unless they are probabilities already."""
    if activation is None or get_final_activation(outputs) is not None:
        return outputs
    return ops.softmax(outputs) if activation == "softmax" else ops.sigmoid(outputs)


def add_complement(outputs: Value) -> Value:
    """Return `(1 - p, p)` for a single final sigmoid. Both come from the logit, so neither rounds to 0."""
    if get_final_activation(outputs) != "sigmoid":
        return outputs
    require_feature_axis(outputs.shape, is_ragged(outputs.shape[-1]))
    logits = ensure_last_axis(get_logits(outputs))
    return ops.sigmoid(logits * np.array([-1.0, 1.0])) if logits.shape[-1] == 1 else outputs
