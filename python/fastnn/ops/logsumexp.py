"""The logarithm of a sum of exponentials."""

import numpy as np

from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from .calling import Tensor, convert_to_value, operation
from .comparison import clip
from .elementwise import exp
from .gather import collapse_indexed_axes
from .layout import collapse_to_3d
from .reduction import Axes, drop_axes, find_runs, normalize_axes
from .repeated_calls import cache_eager_calls

_MIN_FLOAT32 = float(np.finfo(np.float32).min)


def _differentiate_logsumexp(node: Node, upstream: Values) -> Values:
    # With a finite shift, a row that is all -inf gets zeros and not NaN.
    return {"x": exp(node.inputs["x"] - clip(node.outputs["y"], _MIN_FLOAT32)) * upstream["y"]}


# Reduces the middle axis of (outer, middle, inner) to size 1.
LOGSUMEXP = Op("logsumexp", OpKind.REDUCTION, "x", gradient=_differentiate_logsumexp, joins_from=1)


@cache_eager_calls(tensor_count=1)
@operation
def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))` over `axis`, or over all axes, without overflow."""
    value = convert_to_value(x)
    axes = normalize_axes(value.shape, axis)
    for start, stop in find_runs(axes):
        shape = value.shape
        outer, _, inner = view = (collapse_to_3d if stop > 1 else collapse_indexed_axes)(shape, start, stop)
        reduced = LOGSUMEXP.apply((outer, 1, inner), {"x": value.view(view)})
        value = reduced.view((*shape[:start], *(1,) * (stop - start), *shape[stop:]))
    return value if keepdims else drop_axes(value, axes)
