"""Convolutions of random geometry, and their references."""

from functools import partial
from unittest import mock

from hypothesis import strategies as st

import reference
from fastnn import ops
from fastnn.passes import algorithms

WINOGRAD_VARIANTS = [
    (tuple(n for n in size if n > 1), tile) for size, tiles in algorithms.TILES.items() for tile in tiles
]


def force_algorithm(tile):
    """Force Winograd with `tile` (direct convolution if None), and argmax gradients under any max pool."""
    return mock.patch.object(algorithms, "estimate_dense_cost", return_value=(2**60, tile))


def compute_explicit_padding(padding, lengths, size, stride, dilation):
    pairs = []
    for axis, length in enumerate(lengths):
        kernel_span = (size[axis] - 1) * dilation[axis]
        if padding == "same":
            total = max((-(-length // stride[axis]) - 1) * stride[axis] + kernel_span + 1 - length, 0)
            pairs.append((total // 2, total - total // 2))
        elif padding == "causal":
            pairs.append((kernel_span, 0))
        else:
            pairs.append((0, 0) if padding == "valid" else (padding[axis],) * 2)
    return tuple(pairs)


def create_convolution_pair(shape, size, stride=1, padding="same", dilation=1, groups=1):
    """Return the convolution op and its reference, with the same options."""
    stride, dilation = (n if isinstance(n, tuple) else (n,) * len(size) for n in (stride, dilation))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    explicit_padding = compute_explicit_padding(padding, shape[1:-1], size, stride, dilation)
    return partial(ops.convolution, padding=padding, **options), partial(
        reference.conv, padding=explicit_padding, **options
    )


@st.composite
def generate_geometries(draw):
    axis_count = draw(st.integers(1, 2))

    def draw_per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axis_count))

    size, stride, dilation = draw_per_axis(1, 5), draw_per_axis(1, 4), draw_per_axis(1, 3)
    padding_modes = ["valid", "same", "causal"] if axis_count == 1 else ["valid", "same"]
    padding = draw(st.sampled_from([*padding_modes, draw_per_axis(0, 4)]))
    kernel_spans = [
        (k - 1) * d if padding not in ("same", "causal") else 0 for k, d in zip(size, dilation, strict=True)
    ]
    lengths = tuple(span + extra for span, extra in zip(kernel_spans, draw_per_axis(1, 11), strict=True))
    return (
        (draw(st.integers(1, 4)), *lengths),
        size,
        {"stride": stride, "padding": padding, "dilation": dilation},
    )
