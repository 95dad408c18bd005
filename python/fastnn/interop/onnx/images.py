"""Converts resizing and group normalization to ONNX."""

from ...graph.nodes import Node
from .builder import Builder, Tensor, create_int64s
from .subgraphs import move_channels_first, move_channels_last


def convert_resize(add: Builder, node: Node) -> Tensor:
    if node.attributes["transposed"]:
        raise ValueError("forward computes the gradient of ops.resize, which has no ONNX operator")
    row_count, height, width, channel_count = node.outputs["y"].shape
    resized = add(
        "Resize",
        move_channels_first(add, add.get_tensor(node.inputs["x"]), 4),
        None,
        None,
        add.compute_sizes(row_count, channel_count, height, width),
        mode="linear",
        coordinate_transformation_mode="align_corners" if node.attributes["align_corners"] else "half_pixel",
    )
    return move_channels_last(add, resized, 4)


def convert_group_norm(add: Builder, node: Node) -> Tensor:
    """ONNX deprecates the GroupNormalization of opset 18, whose weight has one value for each group."""
    shape, group_count = node.inputs["x"].shape, node.attributes["groups"]
    x = add.get_tensor(node.inputs["x"], (*shape[:2], group_count, shape[2] // group_count))
    centered = add("Sub", x, add("ReduceMean", x, create_int64s(1, 3)))
    variance = add("ReduceMean", add("Mul", centered, centered), create_int64s(1, 3))
    standardized = add("Div", centered, add("Sqrt", add("Add", variance, node.attributes["epsilon"])))
    weight, bias = add.get_inputs(node, "weight", "bias")
    return add("Add", add("Mul", add.reshape_tensor(standardized, shape), weight), bias)
