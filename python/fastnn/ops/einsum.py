"""Einstein summation, as a sequence of pairwise products that run on the GEMM kernels."""

import itertools
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ..graph.dim import Size
from ..graph.evaluation import RAGGED_ADVICE
from ..graph.nodes import Value
from ..graph.sizes import Shape, count_elements, get_example_size, has_ragged_rows, is_ragged
from .array_indexing import index_by_arrays
from .calling import Tensor, convert_to_value, create_value_error, operation
from .dense import apply_dense_transposed, dense
from .indices import arange
from .layout import transpose
from .matmul import multiply_matrices
from .reduction import drop_axes, sum
from .repeated_calls import cache_eager_calls
from .subscripts import Labels, parse_subscripts

# Writing an intermediate result and reading it again takes about 2 cycles an element from memory, in which a
# GEMM does 32 multiplications.
_COST_PER_STORED_ELEMENT = 32


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    value: Value
    labels: Labels

    @property
    def is_ragged(self) -> bool:
        return has_ragged_rows(self.value.shape)

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def get_shape(self, labels: Iterable[str]) -> Shape:
        """Return the size of each of `labels`, or 1 for one that the term lacks."""
        sizes = self.sizes
        return tuple(sizes.get(label, 1) for label in labels)

    def arrange_axes(self, labels: Sequence[str]) -> Value:
        """Return the tensor with an axis for each of `labels`, which include all its own."""
        axes = [self.labels.index(label) for label in labels if label in self.labels]
        return transpose(self.value, axes).view(self.get_shape(labels))

    def merge_axes(self, *groups: Labels) -> Value:
        """Return the tensor with an axis for each group of labels."""
        value = self.arrange_axes([*itertools.chain(*groups)])
        return value.view(tuple(count_elements(self.get_shape(group)) for group in groups))

    def sum_others(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(sum(self.value, axes), _select_labels(self.labels, kept)) if axes else self


def _select_labels(labels: Iterable[str], selection: Collection[str]) -> Labels:
    return tuple(dict.fromkeys(label for label in labels if label in selection))


@cache_eager_calls(tensor_count=sys.maxsize)
@operation
def einsum(subscripts: str, *operands: Tensor) -> Value:
    """The sum of products that `subscripts` describes, as in NumPy: "ij,jk->ik" is a matrix product."""
    values = [convert_to_value(operand, f"operand {position}") for position, operand in enumerate(operands)]
    operand_labels, output = parse_subscripts(subscripts, [value.shape for value in values])
    terms = _drop_broadcast_axes(
        [_take_diagonals(_Term(*pair)) for pair in zip(values, operand_labels, strict=True)]
    )
    terms = [term.sum_others(_find_kept_labels(terms, output, index)) for index, term in enumerate(terms)]
    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=partial(_estimate_cost, terms, output))
        product = _contract_pair(terms[pair[0]], terms[pair[1]], _find_kept_labels(terms, output, *pair))
        terms = [product, *(term for index, term in enumerate(terms) if index not in pair)]
    return terms[0].arrange_axes(output)


def _take_diagonals(term: _Term) -> _Term:
    """Return `term` with one axis for each repeated label."""
    for label in dict.fromkeys(term.labels):
        axes = [axis for axis, other in enumerate(term.labels) if other == label]
        if len(axes) == 1:
            continue
        size, *other_sizes = (term.value.shape[axis] for axis in axes)
        if any(is_ragged(other) or is_ragged(size) or other != size for other in other_sizes):
            raise create_value_error(
                f"the axes {axes} of the shape {term.value.shape} have the label {label!r}, expected one size"
            )
        labels = [other for other in term.labels if other != label]
        labels.insert(axes[0] if axes[-1] - axes[0] < len(axes) else 0, label)
        diagonal = index_by_arrays(term.value, dict.fromkeys(axes, arange(size)), axes, leads=False)
        term = _Term(diagonal, tuple(labels))
    return term


def _drop_broadcast_axes(terms: Sequence[_Term]) -> list[_Term]:
    """Remove each axis of size 1 whose label has another size elsewhere, and reject all other mismatches."""
    sizes: dict[str, Size] = {}
    for position, term in enumerate(terms):
        for label, size in term.sizes.items():
            known = sizes.setdefault(label, size)
            if known != size and size != 1:
                if known != 1:
                    raise create_value_error(
                        f"the label {label.rstrip('0123456789')!r} has the size {size} in operand {position} "
                        f"and {known} in an earlier one, expected one size or 1"
                    )
                sizes[label] = size
    results = []
    for term in terms:
        axes = [axis for axis, (label, size) in enumerate(term.sizes.items()) if size != sizes[label]]
        labels = tuple(label for axis, label in enumerate(term.labels) if axis not in axes)
        results.append(_Term(drop_axes(term.value, axes), labels) if axes else term)
    return results


def _find_kept_labels(terms: Sequence[_Term], output: Labels, *excluded: int) -> Labels:
    """Return the labels of `output`, and then those of the terms whose indices are not `excluded`."""
    others = (term.labels for index, term in enumerate(terms) if index not in excluded)
    return tuple(dict.fromkeys(itertools.chain(output, *others)))


def _estimate_cost(terms: Sequence[_Term], output: Labels, pair: tuple[int, int]) -> tuple[bool, int]:
    """Order pairs of indices into `terms` by the time of their product, with outer products last."""
    left, right = (terms[index] for index in pair)
    sizes, kept = left.sizes | right.sizes, _find_kept_labels(terms, output, *pair)
    result_size = _estimate_size(sizes[label] for label in _select_labels(kept, sizes))
    is_outer_product = bool(left.labels and right.labels) and set(left.labels).isdisjoint(right.labels)
    return is_outer_product, _estimate_size(sizes.values()) + _COST_PER_STORED_ELEMENT * result_size


def _estimate_size(shape: Iterable[Size]) -> int:
    return math.prod(map(get_example_size, shape))


def _contract_pair(left: _Term, right: _Term, kept: Labels) -> _Term:
    """Return the product of two terms, summed over the labels that are not `kept`."""
    shared = set(left.labels) & set(right.labels)
    if _should_swap(left, right, kept):
        left, right = right, left
    # The order of the larger operand saves more copying.
    order = max(left, right, key=lambda term: (term.is_ragged, _estimate_size(term.value.shape))).labels
    batch, inner = _select_labels(order, shared & set(kept)), _select_labels(order, shared - set(kept))
    rows, columns = (_select_labels(term.labels, set(term.labels) - shared) for term in (left, right))
    # The rows and steps of ragged sequences must merge into the first axis of a matrix.
    leading_groups = (batch,) if batch else (rows, inner)
    can_merge = all(
        any(group[:2] == term.labels[:2] for group in leading_groups)
        for term in (left, right)
        if term.is_ragged
    )
    if not (inner and (rows or columns or batch) and can_merge):
        return _multiply_elementwise(left, right, order if inner else kept).sum_others(kept)
    is_left_transposed = not _ends_with_group(left, inner, rows)
    is_right_transposed = _ends_with_group(right, inner, columns)
    left_matrices = left.merge_axes(batch, *(rows, inner)[:: -1 if is_left_transposed else 1])
    right_matrices = right.merge_axes(batch, *(inner, columns)[:: -1 if is_right_transposed else 1])
    if batch or is_left_transposed:
        product = multiply_matrices(
            left_matrices,
            right_matrices,
            left_transposed=is_left_transposed,
            right_transposed=is_right_transposed,
        )
    else:  # packs constant weights once, and fuses what follows
        x = left_matrices.view((*left.get_shape(rows), left_matrices.shape[2]))
        weight = right_matrices.view(right_matrices.shape[1:])
        product = (apply_dense_transposed if is_right_transposed else dense)(x, weight)
    shape = left.get_shape(batch + rows) + right.get_shape(columns)
    return _Term(product.view(shape), batch + rows + columns)


def _ends_with_group(term: _Term, group: Labels, other_group: Labels) -> bool:
    """Whether the matrices of `term` need fewer copies with `group` as their last axis than `other_group`."""
    labels = _select_labels(term.labels, group + other_group)
    return not other_group or (labels[0] in other_group if term.is_ragged else labels[-1] in group)


def _should_swap(left: _Term, right: _Term, kept: Labels) -> bool:
    """Whether `right` should supply the rows of the product."""
    if left.is_ragged != right.is_ragged:
        return right.is_ragged
    free = _select_labels(kept, set(left.labels) ^ set(right.labels))
    if not free:
        return False
    is_swapped = free[0] in right.labels
    matrix = right if is_swapped else left
    # Beside a vector, a matrix that is contiguous along its free axis supplies the columns.
    return is_swapped != (set(free) <= set(matrix.labels) and matrix.labels[-1] in free)


def _multiply_elementwise(left: _Term, right: _Term, order: Labels) -> _Term:
    """Return the broadcast product, with the labels in `order` as far as ragged sequences allow."""
    leading = {term.labels[:2] for term in (left, right) if term.is_ragged}
    if len(leading) > 1:
        raise create_value_error(
            "sequences of different lengths must have the same labels for their rows and steps, got "
            f"{''.join(left.labels)!r} and {''.join(right.labels)!r}. {RAGGED_ADVICE}"
        )
    present = left.labels + right.labels
    labels = _select_labels(itertools.chain(*leading, order, present), present)
    return _Term(left.arrange_axes(labels) * right.arrange_axes(labels), labels)
