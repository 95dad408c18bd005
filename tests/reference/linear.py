"""Operations that are linear in their weight: dense, convolution and embedding."""

import numpy as np

from .precision import wrap_float64_op


def round_operand(values):
    """Return the GEMM operand `values` unchanged. The bfloat16 tests patch this to round it."""
    return values


@wrap_float64_op
def dense(x, weight, bias=None):
    """x (..., in) @ weight (in, out) + bias (out)."""
    leading_axes = tuple(range(x.ndim - 1))
    x, weight = round_operand(x), round_operand(weight)

    def backward(upstream):
        upstream = round_operand(upstream)
        return upstream @ weight.T, np.tensordot(x, upstream, (leading_axes, leading_axes))

    return _add_bias(x @ weight, backward, bias)


@wrap_float64_op
def conv(x, weight, bias=None, *, stride, padding, dilation, groups):
    """Cross-correlate x (N, *space, in) with weight (*kernel, in / groups, out).

    `stride` and `dilation` hold one integer per axis, `padding` one (before, after) pair per axis.
    """
    *kernel, group_inputs, filters = weight.shape
    group_outputs = filters // groups
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    # Along each axis, the indices of `padded` at which a window starts.
    starts = [
        np.arange(0, length - (size - 1) * tap_spacing, axis_stride)
        for length, size, tap_spacing, axis_stride in zip(
            padded.shape[1:-1], kernel, dilation, stride, strict=True
        )
    ]
    y = np.zeros((len(x), *map(len, starts), filters))

    # Each tap of each group is a matrix multiplication with a shifted copy of the input.
    terms = []
    for *tap, group in np.ndindex(*kernel, groups):
        positions = np.ix_(
            *(start + i * tap_spacing for start, i, tap_spacing in zip(starts, tap, dilation, strict=True))
        )
        inputs = slice(group * group_inputs, (group + 1) * group_inputs)
        outputs = slice(group * group_outputs, (group + 1) * group_outputs)
        x_index = (slice(None), *positions, inputs)
        weight_index = (*tap, slice(None), outputs)
        term, term_backward = dense(padded[x_index], weight[weight_index])
        y[..., outputs] += term
        terms.append((x_index, weight_index, outputs, term_backward))

    def backward(upstream):
        d_padded, d_weight = np.zeros_like(padded), np.zeros_like(weight)
        for x_index, weight_index, outputs, term_backward in terms:
            d_input, d_weight[weight_index] = term_backward(upstream[..., outputs])
            d_padded[x_index] += d_input
        interior = [
            slice(before, before + length) for (before, _), length in zip(padding, x.shape[1:-1], strict=True)
        ]
        return d_padded[(slice(None), *interior)], d_weight

    return _add_bias(y, backward, bias)


@wrap_float64_op
def embedding(tokens, weight):
    """Return the row of `weight` (vocabulary, size) for each integer in `tokens`."""

    def backward(upstream):
        d_weight = np.zeros_like(weight)
        np.add.at(d_weight, tokens, upstream)
        return (d_weight,)

    return weight[tokens], backward


def _add_bias(y, backward, bias):
    if bias is None:
        return y, backward
    leading_axes = tuple(range(y.ndim - 1))
    return y + bias, lambda upstream: (*backward(upstream), upstream.sum(leading_axes))
