"""Uniform and categorical samples, which are random in training and in prediction."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from ..base.arguments import validate_float
from ..graph.dim import Dim, Size
from ..graph.dtypes import MAX_EXACT_FLOAT32
from ..graph.nodes import Op, Value, format_error
from ..graph.op import OpKind
from ..graph.sizes import is_any_below, is_ragged
from .activations import SOFTMAX
from .calling import Tensor, convert_to_value, create_value_error, operation
from .elementwise import subtract
from .indices import validate_size
from .losses import get_activation_input
from .maps import block_gradient
from .random import allocate_stream
from .repeated_calls import cache_eager_calls

UNIFORM = Op("uniform", OpKind.RANDOM, "", attributes="stream low high", joins_from=None)
CATEGORICAL = Op(
    "categorical", OpKind.RANDOM, "logits", attributes="stream", gradient=block_gradient, joins_from=-1
)
_MAX_BOUND = float(np.finfo(np.float32).max) / 2  # so that `high - low` is finite


@cache_eager_calls(tensor_count=0)
@operation
def random_uniform(shape: Sequence[Size], low: Tensor = 0.0, high: Tensor = 1.0) -> Value:
    """Uniform numbers in `[low, high)`. Each bound is a number, or a tensor that broadcasts to `shape`."""
    if not isinstance(shape, Sequence):
        raise TypeError(format_error(f"shape must be a sequence of sizes, got {shape!r}"))
    sizes = tuple(size if is_ragged(size) else validate_size("each size in shape", size) for size in shape)
    if not (isinstance(low, Real | Dim) and isinstance(high, Real | Dim)):
        start, width = convert_to_value(low, "low"), subtract(high, low)
        if (samples := start + width * random_uniform(sizes)).shape != sizes:
            raise create_value_error(f"low and high must broadcast to the shape {sizes}, got {width.shape}")
        return samples
    bounds = {
        name: validate_float(format_error(name), bound, -_MAX_BOUND, _MAX_BOUND)
        for name, bound in (("low", low), ("high", high))
    }
    if bounds["low"] > bounds["high"]:
        raise create_value_error(f"low must be at most high, got {low=} and {high=}")
    return UNIFORM.apply(sizes, {}, stream=allocate_stream(True), **bounds)


@cache_eager_calls(tensor_count=1)
@operation
def random_categorical(logits: Tensor, sample_count: Size | None = None) -> Value:
    """Draw an index of the last axis with the probabilities `softmax(logits)`, as a float.

    The result lacks the last axis or, with `sample_count`, has that many independent samples along it.
    """
    value = convert_to_value(logits, "logits")
    if not value.ndim or is_ragged(value.shape[-1]) or is_any_below(MAX_EXACT_FLOAT32, value.shape[-1]):
        raise create_value_error(
            f"logits must have a last axis of one size, at most 2**24, got the shape {value.shape}"
        )
    source = get_activation_input(value, SOFTMAX)
    count = 1 if sample_count is None else validate_size("sample_count", sample_count)
    inputs = {"logits": value if source is None else source}
    samples = CATEGORICAL.apply((*value.shape[:-1], count), inputs, stream=allocate_stream(True))
    return samples.view(value.shape[:-1]) if sample_count is None else samples
