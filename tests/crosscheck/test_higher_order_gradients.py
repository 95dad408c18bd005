"""Second and third derivatives match those of PyTorch in float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from checking import assert_close
from higher_order import (
    CASES,
    LABELS,
    MASK,
    PROBABILITIES,
    ROW_WEIGHTS,
    STATISTICS,
    differentiate_case,
    generate_directions,
    generate_spaced_arrays,
)

WEIGHTS = torch.tensor(ROW_WEIGHTS / ROW_WEIGHTS.sum())
TARGETS = torch.tensor(PROBABILITIES).double()


def apply_to_images(function, x, *arguments, **options):
    return function(x.movedim(-1, 1), *arguments, **options).movedim(1, -1)


def convolve_images(x, weight, bias, **options):
    return apply_to_images(functional.conv2d, x, weight.permute(3, 2, 0, 1) / 4, bias, **options)


def attend_heads(query, key, value, mask=None, scale=3**-0.5):
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("nqhd,nkhd->nhqk", query, key) * scale
    weights = scores.softmax(-1) if mask is None else scores.masked_fill(~mask, -1e30).softmax(-1) * mask
    return torch.einsum("nhqk,nkhd->nqhd", weights, value)


def normalize_batch(x, weight, bias, statistics=None):
    """Written in elementary ops, so that the reference does not depend on a fused double backward."""
    mean, variance = statistics or (x.mean((0, 1)), x.var((0, 1), correction=0))
    return (x - mean) / (variance + 1e-5).sqrt() * weight + bias


def normalize_rows(x, weight, bias):
    return functional.rms_norm(x - x.mean(-1, keepdim=True), (5,), weight, 0.1) + bias


REFERENCES = {
    **{name: getattr(torch, name) for name in ("sin", "cos", "erf", "exp", "abs", "sigmoid", "tanh")},
    **{name: getattr(functional, name) for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "softplus")},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "prelu": functional.prelu,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "log": lambda x: (x + 2).log(),
    "sqrt": lambda x: (x + 2).sqrt(),
    "power": CASES["power"][0],
    "divide": CASES["divide"][0],
    "reductions": lambda x: x.sum(0) * x.mean(1)[:, None] + x.var(correction=0),
    "max": lambda x: x.amax((1, 2)) * x.min(),
    "layout": lambda x, y: torch.cat([functional.pad(x.T.flip(0)[::2], (0, 0, 1, 0)), y], -1),
    "dense": lambda x, weight, bias: x @ weight + bias,
    "matmul": torch.matmul,
    "embedding": lambda table: functional.embedding(torch.tensor([[0, 3], [3, 1]]), table),
    "convolution": partial(convolve_images, padding=1),
    "strided convolution": partial(convolve_images, stride=2, padding=1),
    "dilated convolution": partial(convolve_images, dilation=2),
    "grouped convolution": partial(convolve_images, groups=2),
    "depthwise convolution": partial(convolve_images, groups=4, stride=2),
    "conv_transpose": lambda x, weight, bias: apply_to_images(
        functional.conv_transpose2d, x, weight.permute(3, 2, 0, 1), bias, stride=2, padding=1
    ),
    "max_pool": lambda x: apply_to_images(functional.max_pool2d, x, 2),
    "overlapping max_pool": lambda x: apply_to_images(functional.max_pool2d, x, 3, 2, 1),
    "avg_pool": lambda x: apply_to_images(functional.avg_pool2d, x, 3, 2, 1, count_include_pad=False),
    "upsample": lambda x: apply_to_images(functional.interpolate, x, scale_factor=2),
    "batch_norm": normalize_batch,
    "fixed batch_norm": partial(normalize_batch, statistics=tuple(map(torch.tensor, STATISTICS))),
    "layer_norm": normalize_rows,
    "rms_norm": lambda x, weight: functional.rms_norm(x, (5,), weight, 0.1),
    "attention": attend_heads,
    "self-attention": lambda x: attend_heads(x, x, x, torch.ones(5, 5).tril().bool(), 0.4),
    "masked attention": partial(attend_heads, mask=torch.tensor(MASK).tril(2)),
    "cross_entropy": lambda x: (
        WEIGHTS @ functional.cross_entropy(x, torch.tensor(LABELS), reduction="none", label_smoothing=0.1)
    ),
    "ignored labels": lambda x: functional.cross_entropy(x, torch.tensor(LABELS), ignore_index=3),
    "soft targets": lambda x: functional.cross_entropy(x, TARGETS),
    "binary_cross_entropy": lambda x: (
        WEIGHTS @ functional.binary_cross_entropy_with_logits(x, TARGETS, reduction="none").mean(1)
    ),
    "mse": lambda x, y: functional.mse_loss(x[0], y[0]),  # the other row has the weight 0
    "mae": functional.l1_loss,
    "huber": partial(functional.huber_loss, delta=0.8),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_derivatives_match_pytorch(name):
    function, *shapes = CASES[name]
    arrays = generate_spaced_arrays(shapes)
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    scalar = REFERENCES[name](*tensors).sin().sum()
    for order in (1, 2, 3):
        gradients = torch.autograd.grad(scalar, tensors, create_graph=True)
        for actual, expected in zip(
            differentiate_case(function, shapes, order)(arrays), gradients, strict=True
        ):
            assert_close(actual, expected.detach().numpy(), 2e-5)
        pairs = zip(gradients, generate_directions(shapes, order + 1), strict=True)
        scalar = sum((gradient * torch.tensor(direction)).sum() for gradient, direction in pairs)
