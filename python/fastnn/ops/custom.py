"""Ops that the user implements in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.arrays import FloatArray, convert_to_numeric
from ..graph.dim import Size
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from .calling import Tensor, convert_to_value, name_operation

type Arrays = Mapping[str, FloatArray]
type Shapes = Mapping[str, list[int]]


def _differentiate_custom_op(node: Node, upstream: Values) -> Values:
    if "backward" not in node.attributes:
        raise ValueError(
            f"{node.operation} has no gradient: pass backward to custom_op, or use ops.stop_gradient"
        )
    inputs = {"upstream": upstream["y"], "output": node.outputs["y"], **node.inputs}
    shapes = {name: value.shape for name, value in node.inputs.items()}
    return _CUSTOM_GRADIENT(inputs, shapes, function=node.attributes["backward"]).outputs


# All custom ops share these two, with the user's functions as attributes, so none enters the registry.
CUSTOM = Op(
    "custom",
    OpKind.CALLBACK,
    "*",
    attributes="function",
    annotations="backward?",
    kernel="callback",
    gradient=_differentiate_custom_op,
    runs_user_code=True,
    is_exportable=False,
)
_CUSTOM_GRADIENT = InternalOp(
    "custom_gradient",
    OpKind.CALLBACK,
    "upstream output *",
    "*",
    "function",
    kernel="callback",
    runs_user_code=True,
)


def custom_op(
    forward: Callable[..., ArrayLike],
    backward: Callable[..., ArrayLike | tuple[ArrayLike | None, ...]] | None = None,
    *,
    shape: Callable[..., Sequence[Size]] | None = None,
) -> Callable[..., Any]:
    """Create an op from `forward(*inputs)` and `backward(upstream, output, *inputs)` on NumPy arrays.

    `backward` returns the gradient of the input, or a tuple with a gradient or None for each input. The
    output has the first input's shape, unless `shape(*input_shapes)` returns another. Sequences of different
    lengths arrive concatenated, with their steps along the first axis.

    >>> import numpy as np, fastnn as nn
    >>> sin = nn.custom_op(np.sin, lambda upstream, output, x: upstream * np.cos(x))
    >>> nn.value_and_grad(lambda x: nn.ops.sum(sin(x)))(np.zeros(2))[1]
    array([1., 1.], dtype=float32)
    """
    name = getattr(forward, "__name__", type(forward).__name__)

    def run_forward(arrays: Arrays, shapes: Shapes) -> Arrays:
        result = forward(*(arrays[str(index)] for index in range(len(arrays))))
        advice = " Pass shape= to custom_op"
        return {"y": _validate_result(f"the result of {name}", result, shapes["y"], advice)}

    def run_backward(arrays: Arrays, shapes: Shapes) -> Arrays:
        assert backward is not None
        keys = [str(index) for index in range(len(shapes))]
        result = backward(arrays["upstream"], arrays["output"], *(arrays[key] for key in keys))
        gradients = result if isinstance(result, tuple) else (result,)
        if len(gradients) != len(keys):
            raise ValueError(
                f"the backward of {name} must return {len(keys)} gradients, got {len(gradients)}"
            )
        return {
            key: np.zeros(shapes[key], np.float32)
            if gradient is None
            else _validate_result(f"gradient {key} of {name}", gradient, shapes[key])
            for key, gradient in zip(keys, gradients, strict=True)
        }

    functions = {"function": run_forward} | ({} if backward is None else {"backward": run_backward})

    @name_operation(f"the custom_op {name}")
    def apply_custom_op(*tensors: Tensor) -> Value:
        inputs = {str(index): convert_to_value(tensor) for index, tensor in enumerate(tensors)}
        shapes = [value.shape for value in inputs.values()]
        return CUSTOM.apply(shapes[0] if shape is None else tuple(shape(*shapes)), inputs, **functions)

    return apply_custom_op


def _validate_result(name: str, result: object, shape: list[int], advice: str = "") -> FloatArray:
    array = convert_to_numeric(name, result)
    if array.shape != tuple(shape):
        raise ValueError(f"{name} must have the shape {tuple(shape)}, got {array.shape}.{advice}")
    return np.require(array, np.float32, ["C", "A"])
