"""The ops that update single rows of an embedding table, and the lookups that determine those rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..graph.dtypes import DType
from ..graph.nodes import InternalOp, Node, Value
from ..graph.op import OpKind
from ..graph.sizes import Shape
from ..graph.target import Target
from ..graph.trace import require_trace
from .elementwise import ADD, AFFINE, apply_affine
from .embedding import EMBEDDING_GRADIENT
from .reduction import broadcast_to
from .update import convert_to_fused_update, create_update_operands

_LOOKUP_INPUTS = "tokens# upstream# scales#"
_JOURNAL_INPUTS = "journal_length? journal_flags? journal_indices? journal_values?"
_DTYPES = dict.fromkeys(("tokens", "journal_length", "journal_flags", "journal_indices"), DType.INT32)
# Rounding removes it from any gradient above 1e-25, and a mean over many batches does not flush it to zero.
_ROW_MARKER = 2.0**-108

# The L2 norm of the sum of the lookups' gradients.
ROW_GRADIENT_NORM = InternalOp(
    "row_gradient_norm", OpKind.EMBEDDING, _LOOKUP_INPUTS, "y", "vocabulary", dtypes=_DTYPES
)
# The gradient "weight" is never stored: a fused update always consumes it.
APPLY_ROW_GRADIENT = InternalOp(
    "apply_row_gradient",
    OpKind.UPDATE,
    f"{_LOOKUP_INPUTS} {_JOURNAL_INPUTS}",
    "weight",
    "vocabulary",
    kernel="update_rows",
    dtypes=_DTYPES,
)
APPLY_NONZERO_ROWS = InternalOp(
    "apply_nonzero_rows", OpKind.UPDATE, "gradient", "", kernel="update_nonzero_rows"
)


def _lower_row_update(node: Node, _target: Target, _is_constant: Callable[[Value], bool]) -> None:
    op, gradient_name = (
        (APPLY_NONZERO_ROWS, "gradient") if "gradient" in node.inputs else (APPLY_ROW_GRADIENT, "weight")
    )
    node.fused = node.fused._replace(updates={gradient_name: convert_to_fused_update(node)})
    node.replace_op(op, {name: value for name, value in node.inputs.items() if name in op.input_signature})


# `UPDATE` for the rows of the lookups, or else for the rows in which "gradient" is not zero.
UPDATE_ROWS = InternalOp(
    "update_rows",
    OpKind.UPDATE,
    f"gradient? {_LOOKUP_INPUTS} {_JOURNAL_INPUTS} coefficients scale? parameter *",
    "",
    "algorithm vocabulary limit? decay? shrinkage?",
    kernel=None,
    dtypes=_DTYPES,
    lower=_lower_row_update,
)


class LookupGradient(NamedTuple):
    """`factor` times the result of `node`, which applies `EMBEDDING_GRADIENT`."""

    node: Node
    factor: float


def find_lookup_gradients(gradient: Value, shape: Shape) -> list[LookupGradient]:
    """Return the terms whose sum is `gradient`, or none if the table of `shape` has any other gradient."""
    terms: list[LookupGradient] = []
    visited: set[Node] = set()
    pending = [(gradient, 1.0)]
    while pending:
        value, factor = pending.pop()
        node = value.get_producer(ADD, AFFINE, EMBEDDING_GRADIENT)
        if node is None or node in visited:  # repeated doubling would give exponentially many terms
            return []
        visited.add(node)
        if node.op is ADD:
            pending += ((node.inputs["right"], factor), (node.inputs["left"], factor))
        elif node.op is AFFINE and node.attributes["offset"] == 0:
            pending.append((node.inputs["x"], factor * node.attributes["scale"]))
        elif node.op is EMBEDDING_GRADIENT and value.root.shape == shape:
            terms.append(LookupGradient(node, factor))
        else:
            return []
    return terms


def create_lookup_inputs(terms: Sequence[LookupGradient]) -> dict[str, Value]:
    """Return the operands of all `terms`, by their names in a kernel that takes several lookups."""
    return {
        f"{name}{index}": apply_affine(value, factor) if name == "upstream" else value
        for index, (node, factor) in enumerate(terms)
        for name, value in node.inputs.items()
    }


def apply_row_update(
    algorithm: str,
    parameter: Value,
    gradient_inputs: Mapping[str, Value],
    slots: Sequence[Value],
    coefficients: Value,
    scale: Value | None,
    journal: Mapping[str, Value],
    **adjustments: float,
) -> Value:
    """Like `apply_update`, for some rows of `parameter` and of `slots`.

    `gradient_inputs` is the result of `create_lookup_inputs`, or has only the input "gradient". `journal` is
    empty, or has the inputs to which the previous values of those rows are appended.
    """
    state, attributes = create_update_operands(algorithm, parameter, slots, adjustments)
    inputs = {**gradient_inputs, "coefficients": coefficients, "scale": scale, **state, **journal}
    node = UPDATE_ROWS(inputs, {}, vocabulary=parameter.shape[0], **attributes)
    return require_trace().update(node, [*state, *journal])["parameter"]


def mark_looked_up_rows(gradient: Value, share: Value) -> Value:
    """Return `gradient` with no row of zeros among those that were looked up, unless `share` is 0.

    A sum of gradients over ranks or batches then still shows which rows a sparse update must change.
    `share` is the factor by which `gradient` has been scaled for that sum, or 1.
    """
    for node, _ in find_lookup_gradients(gradient, gradient.shape):
        markers = broadcast_to(share * _ROW_MARKER, node.inputs["upstream"].shape)
        inputs = {**node.inputs, "upstream": markers}
        gradient += EMBEDDING_GRADIENT(inputs, {"weight": gradient.shape}, **node.attributes).outputs[
            "weight"
        ]
    return gradient
