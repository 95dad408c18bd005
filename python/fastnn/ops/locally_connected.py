"""A convolution without shared weights."""

from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import has_ragged_rows
from .calling import Tensor, convert_bias, convert_to_value, create_value_error, operation
from .layout import slice_pad
from .reduction import sum
from .window import GEOMETRY_ATTRIBUTES, LAYOUTS, Padding, PerAxis, Window


def _compute_adjoints(node: Node, x: Value, weight: Value, upstream: Value) -> Values:
    """Return the gradients of `sum(locally_connected(x, weight) * upstream)`, which is linear in each."""
    attributes = node.attributes
    return {
        "x": INPUT_GRADIENT.apply(x.shape, {"upstream": upstream, "weight": weight}, **attributes),
        **WEIGHT_GRADIENT({"x": x, "upstream": upstream}, {"weight": weight.shape}, **attributes).outputs,
        "upstream": LOCALLY_CONNECTED.apply(upstream.shape, {"x": x, "weight": weight}, **attributes),
    }


def _differentiate_locally_connected(node: Node, upstream: Values) -> Values:
    gradients = _compute_adjoints(node, node.inputs["x"], node.inputs["weight"], upstream["y"])
    return {**gradients, "bias": sum(upstream["y"], axis=0)}


INPUT_GRADIENT: Op = InternalOp(
    "locally_connected_input_gradient",
    OpKind.CONVOLUTION,
    "upstream weight",
    attributes=GEOMETRY_ATTRIBUTES,
    gradient=lambda node, upstream: _compute_adjoints(node, x=upstream["y"], **node.inputs),
)
WEIGHT_GRADIENT: Op = InternalOp(
    "locally_connected_weight_gradient",
    OpKind.CONVOLUTION,
    "x upstream",
    "weight",
    GEOMETRY_ATTRIBUTES,
    gradient=lambda node, upstream: _compute_adjoints(node, weight=upstream["weight"], **node.inputs),
    has_sinks=True,
)
LOCALLY_CONNECTED: Op = Op(
    "locally_connected",
    OpKind.CONVOLUTION,
    "x weight bias?",
    attributes=GEOMETRY_ATTRIBUTES,
    gradient=_differentiate_locally_connected,
)


@operation
def locally_connected(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: PerAxis = 1, padding: Padding = "valid"
) -> Value:
    """Like `convolution` on (N, H, W, C) images, with separate filters for each output pixel.

    `weight` has the shape (H', W', height, width, C, filters), and `bias` (H', W', filters).
    """
    value, filters = convert_to_value(x), convert_to_value(weight, "weight")
    if value.ndim != 4 or filters.ndim != 6 or has_ragged_rows(value.shape):
        raise create_value_error(
            f"expected the shape {LAYOUTS[2]} for x and six axes for weight, "
            f"got {value.shape} and {filters.shape}"
        )
    window = Window.from_arguments(2, tuple(map(int, filters.shape[2:4])), stride, padding)
    sizes, geometry = window.compute_geometry("locally_connected", value.shape)
    if (*sizes, value.shape[-1]) != (*filters.shape[:2], filters.shape[4]):
        raise create_value_error(
            f"weight of shape {filters.shape} is incompatible with the shape {value.shape} of x: expected "
            f"{(*sizes, *window.size, value.shape[-1], filters.shape[-1])}"
        )
    for axis in (0, 1) if window.padding != "valid" else ():
        span = (sizes[axis] - 1) * window.stride[axis] + window.size[axis]
        value = slice_pad(value, axis + 1, -geometry["padding"][axis], span)
    shape = (value.shape[0], *sizes, filters.shape[-1])
    inputs = {"x": value, "weight": filters, "bias": convert_bias(bias, shape[1:])}
    return LOCALLY_CONNECTED.apply(shape, inputs, **geometry | {"padding": (0, 0)})
