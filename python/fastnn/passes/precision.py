"""Selects the matrix multiplications that take bfloat16 operands: those that it makes faster, if allowed."""

import warnings
from functools import cache
from pathlib import Path

from ..base.arguments import validate_choice
from ..graph.dim import Size
from ..graph.dtypes import Precision
from ..graph.graph import Graph
from ..graph.nodes import Node
from ..graph.op import OpKind
from ..graph.sizes import count_elements
from ..graph.target import Target, detect_host_target
from ..ops.attention import ATTENTION, ATTENTION_GRADIENT
from ..ops.convolution import CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT
from ..ops.dense import DENSE, DENSE_WEIGHT_GRADIENT

# Rounding an operand costs more than it saves unless each of its values is used about this often.
_MIN_USE_COUNT = 32
# A shorter sum is dominated by loading and storing its result.
_MIN_DEPTH = 32
# A smaller multiplication is dominated by the cost of its call.
_MIN_TERM_COUNT = 2**18
# Stands for the length of attention, in which each operand is used once for each key or query.
_TYPICAL_KEY_COUNT = 128


def resolve_precision(name: str) -> Precision:
    """Return the precision called `name`, or float32 with a warning if this CPU has no fast bfloat16."""
    if name == "float32":
        return Precision.FLOAT32
    precision = Precision(validate_choice("precision", name, [member.value for member in Precision]))
    if detect_host_target().has_fast_bfloat16:
        return precision
    _warn_about_float32_fallback()
    return Precision.FLOAT32


@cache
def _warn_about_float32_fallback() -> None:
    warnings.warn(
        "precision='bfloat16' needs the fast AVX512-BF16 instructions of AMD's Zen 4 or later, which are not "
        "available here, so fastnn computes in float32",
        stacklevel=2,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )


def is_bfloat16_profitable(row_count: Size | None, column_count: Size, depth: Size) -> bool:
    """`row_count` is None if the right operand is rounded ahead: no result may depend on the batch size."""
    if column_count < _MIN_USE_COUNT or depth < _MIN_DEPTH:
        return False
    if row_count is None:
        return column_count * depth * 64 >= _MIN_TERM_COUNT
    return row_count >= _MIN_USE_COUNT and row_count * column_count * depth >= _MIN_TERM_COUNT


def _get_gemm_shape(graph: Graph, node: Node) -> tuple[Size | None, Size, Size] | None:
    """Return the arguments of `is_bfloat16_profitable`, or None if `node` has no bfloat16 kernel."""
    if node.op is DENSE:
        x = node.inputs["x"]
        row_count = None if graph.is_constant(node.inputs["weight"]) else count_elements(x.shape[:-1])
        return row_count, node.outputs["y"].shape[-1], x.shape[-1]
    if node.op is DENSE_WEIGHT_GRADIENT:
        x = node.inputs["x"]
        # It counts as half as deep, since its fused update takes equally long in both precisions.
        return x.shape[-1], node.inputs["upstream"].shape[-1], count_elements(x.shape[:-1]) // 2
    if node.op in (CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT):
        # Later passes may still prefer Winograd's algorithm or an argmax gradient, in float32.
        output = node.outputs["y"] if node.op is CONVOLUTION else node.inputs["upstream"]
        group_count, tap_count = node.attributes["groups"], count_elements(node.attributes["size"])
        input_channel_count = node.inputs["x"].shape[-1] // group_count
        if input_channel_count > 1:
            return None, output.shape[-1] // group_count * tap_count, input_channel_count * tap_count
    elif node.op.kernel in (ATTENTION.kernel, ATTENTION_GRADIENT.kernel):
        # The rule reads no length, which would record a guard. It is the same for both passes, since the
        # backward pass must recompute the same scores.
        return None, _TYPICAL_KEY_COUNT, min(node.inputs["key"].shape[-1], node.inputs["value"].shape[-1])
    elif node.op.kind is OpKind.RECURRENT:
        unit_count, width = node.inputs["weight"].shape
        return None, width, unit_count
    return None


def select_precisions(graph: Graph, _: Target) -> None:
    if graph.precision is Precision.FLOAT32:
        return
    for node in graph.nodes:
        if (shape := _get_gemm_shape(graph, node)) is not None and is_bfloat16_profitable(*shape):
            node.fused = node.fused._replace(precision=graph.precision)
