"""Parses the subscripts of `einsum`."""

import re
from collections import Counter
from collections.abc import Sequence

from ..graph.nodes import format_error
from ..graph.sizes import Shape
from .calling import create_value_error

# One for each axis: a letter, or "...1" for the last axis under an ellipsis, "...2" for the one before it.
type Labels = tuple[str, ...]

_TERM = re.compile(r"([a-zA-Z]*)(?:(\.\.\.)([a-zA-Z]*))?")


def parse_subscripts(subscripts: object, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """Return the labels of the operands, which have `shapes`, and of the result."""
    if not isinstance(subscripts, str):
        raise TypeError(format_error(f"subscripts must be a string, got a {type(subscripts).__name__}"))
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes):
        raise create_value_error(f"{subscripts=} names {len(terms)} operands, got {len(shapes)}")
    operand_labels, max_ellipsis_rank = [], 0
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        ellipsis_rank = len(shape) - len(term.replace("...", ""))
        operand_labels.append(_expand_term(subscripts, term, ellipsis_rank))
        if len(operand_labels[-1]) != len(shape):
            raise create_value_error(
                f"the term {term!r} of {subscripts=} must label each axis of operand {position}, got the "
                f"shape {shape}"
            )
        max_ellipsis_rank = max(max_ellipsis_rank, ellipsis_rank)
    counts = Counter(label for labels in operand_labels for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(label for label in counts if counts[label] == len(label) == 1))
    if max_ellipsis_rank and "..." not in output:
        raise create_value_error(f"the output of {subscripts=} must keep the axes of '...'")
    output_labels = _expand_term(subscripts, output, max_ellipsis_rank)
    if len(set(output_labels)) < len(output_labels) or not counts.keys() >= set(output_labels):
        raise create_value_error(
            f"each label in the output of {subscripts=} must occur once there, and also in an operand"
        )
    return operand_labels, output_labels


def _expand_term(subscripts: str, term: str, ellipsis_rank: int) -> Labels:
    if (match := _TERM.fullmatch(term)) is None:
        raise create_value_error(
            f"each term of {subscripts=} must consist of letters and at most one '...', got {term!r}"
        )
    before, ellipsis, after = match.groups("")
    return *before, *(f"...{rank}" for rank in range(ellipsis_rank, 0, -1) if ellipsis), *after
