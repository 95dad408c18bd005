"""Distinguishes boolean masks from the indices 0 and 1, although both are float32 in a graph."""

import numpy as np

from ..base.ragged import Ragged, get_values
from ..graph.nodes import Value
from ..graph.op import OpKind, ResultRange
from ..graph.trace import is_input_key, require_trace
from .comparison import MAXIMUM, MINIMUM, WHERE
from .elementwise import AFFINE, MULTIPLY, STOP_GRADIENT


def is_mask(value: Value) -> bool:
    """Whether `value` would be a boolean array in NumPy: a comparison or boolean input, or made of them.

    An input that makes the result false is added to the trace's `index_inputs`.
    """
    trace, pending, visited = require_trace(), [value.root], set()
    while pending:
        root = pending.pop()
        if root in visited:
            continue
        visited.add(root)
        if (node := root.node) is None:
            source = trace.leaves.get(root)
            is_boolean = isinstance(source, np.ndarray | Ragged) and get_values(source).dtype.kind == "b"
            if not (is_boolean or root in trace.boolean_inputs):
                if is_input_key(source):
                    trace.index_inputs.add(source)
                return False
        elif node.op.result_range is not ResultRange.BOOLEAN:
            is_negation = node.op is AFFINE and node.attributes == {"scale": -1, "offset": 1}
            is_logical = is_negation or node.op in (MINIMUM, MAXIMUM, MULTIPLY, STOP_GRADIENT, WHERE)
            if not (is_logical or node.op.kind is OpKind.LAYOUT):
                return False
            pending += (
                operand.root for name, operand in node.inputs.items() if name not in ("indices", "condition")
            )
    return True
