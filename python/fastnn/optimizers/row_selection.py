"""Decides which updates access only some rows of an embedding table."""

import math

from ..execution.row_journal import JournalContext
from ..graph.nodes import Value
from ..graph.trace import require_trace
from ..ops.row_update import create_lookup_inputs, find_lookup_gradients

# A smaller table stays in cache, where updating all of it takes a few microseconds.
_MIN_TABLE_SIZE = 2**16


def select_row_inputs(
    parameter: Value, gradient: Value, *, is_exact: bool
) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return the gradient inputs and the journal for `apply_row_update`, or no inputs to update all rows.

    `is_exact` says that the update would not change a row whose gradient is zero, nor that row's slots.
    """
    trace = require_trace()
    if (table := trace.find_parameter(parameter.root)) is None:
        return {}, {}
    if table.is_sparse or (is_exact and math.prod(table.shape) >= _MIN_TABLE_SIZE):
        inputs = create_lookup_inputs(find_lookup_gradients(gradient, table.shape))
        # The kernel cannot read an operand from the table that it is writing.
        if inputs and not any(trace.find_parameter(value.root) is table for value in inputs.values()):
            return inputs, trace.get_context(JournalContext).open_journal(table)
    return {"gradient": gradient.view(table.shape)} if table.is_sparse else {}, {}
