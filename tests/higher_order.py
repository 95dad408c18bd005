"""Functions that apply each differentiable op, and their directional derivatives of any order."""

from functools import partial

import numpy as np
import scipy.sparse

import fastnn as nn
from fastnn import ops
from fastnn.ops.exchange import apply_in_place
from fastnn.ops.losses import compute_weighted_mean
from fastnn.ops.norms import compute_l1_l2_penalty
from fastnn.ops.positions import apply_rotary
from fastnn.ops.sparse import densify_rows
from tiny import generate_normal, generate_sequences

MATRIX, IMAGES, HEADS = (4, 5), (2, 6, 5, 4), (2, 5, 4, 3)
LABELS, ROW_WEIGHTS = np.array([0, 3, 1, 4]), np.array([0.5, 0, 2, 1])
PROBABILITIES = abs(generate_normal(*MATRIX)) / 3
STATISTICS = np.linspace(-1, 1, 4), np.linspace(0.5, 2, 4)
MASK = np.random.default_rng(0).random((2, 1, 5, 7)) < 0.6
MASK[0, 0, 1] = False  # a query without keys
SEQUENCES, CONTEXTS = generate_sequences([3, 9, 5], 4), generate_sequences([6, 4, 11], 4)


def generate_spaced_arrays(shapes):
    """Return arrays in (-1.5, 1.5) whose values are so far apart that a small step crosses no kink or tie."""
    generator = np.random.default_rng(0)
    return tuple(
        np.float32((generator.permutation(size) - size // 2 + 0.3 + index / 5) * 3 / (size + 1)).reshape(
            shape
        )
        for index, shape in enumerate(shapes)
        for size in [int(np.prod(shape))]
    )


def generate_directions(shapes, order):
    generator = np.random.default_rng(order)
    return [np.float32(generator.uniform(-1, 1, shape)) for shape in shapes]


def differentiate_case(function, shapes, order):
    """Return the gradient function of `sum(sin(function))` after `order - 1` directional derivatives."""
    if order == 1:
        return nn.grad(lambda arrays: ops.sum(ops.sin(function(*arrays))), training=True, seed=0)

    def project_gradients(arrays):
        gradients = differentiate_case(function, shapes, order - 1)(arrays)
        pairs = zip(gradients, generate_directions(shapes, order), strict=True)
        return sum(ops.sum(gradient * direction) for gradient, direction in pairs)

    return nn.grad(project_gradients, training=True, seed=0)


def roll_buffer(shift, memory):
    values = np.frombuffer(memory, np.float32)
    values[:] = np.roll(values, shift)


def project_heads(sequences, weight):
    x = ops.dense(sequences, weight)
    return ops.reshape(x, (*x.shape[:2], x.shape[2] // 2, 2))


def attend_to_contexts(query_weight, key_weight, *, has_mask=False, **options):
    key = project_heads(CONTEXTS, key_weight)
    mask = [context[:, 0] > -0.5 for context in CONTEXTS] if has_mask else None
    return ops.attention(project_heads(SEQUENCES, query_weight), key, ops.tanh(key), mask=mask, **options)


def multiply_sparse_rows(weight):
    indices, values = map(ops.calling.convert_to_value, ([[1, 7], [39, 1]], [[0.5, 2.0], [-1.0, 0.3]]))
    return ops.dense(densify_rows(indices, values, 40), weight)


def apply_convolution(x, weight, bias, **options):
    return ops.convolution(x, weight / 4, bias, **options)


UNARY_NAMES = "sin cos erf exp abs relu leaky_relu elu gelu silu softplus sigmoid tanh softmax log_softmax"
ATTENTION_SHAPES = HEADS, (2, 7, 2, 3), (2, 7, 2, 4)
# A function, and the shapes of its arguments.
CASES = {
    **{name: (getattr(ops, name), MATRIX) for name in UNARY_NAMES.split()},
    "gelu_tanh": (partial(ops.gelu, approximate=True), MATRIX),
    "prelu": (ops.leaky_relu, MATRIX, (5,)),
    "log": (lambda x: ops.log(x + 2), MATRIX),
    "sqrt": (lambda x: ops.sqrt(x + 2), MATRIX),
    "power": (lambda x, y: (x + 2) ** 1.3 + (x + 2) ** (y / 3) - y**3, MATRIX, MATRIX),
    "divide": (lambda x, y: x / (y + 2.5), MATRIX, (4, 1)),
    "clip": (lambda x: ops.clip(x, -0.5, 0.7), MATRIX),
    "extrema": (lambda x, y: ops.maximum(x, y) * ops.minimum(x, y * 1.0), MATRIX, MATRIX),
    "where": (lambda x, y: ops.where(x < y, x * x, y) + (x <= 0) + (x == y), MATRIX, MATRIX),
    "softmax over rows": (partial(ops.softmax, axis=0), MATRIX),
    "reductions": (lambda x: ops.sum(x, 0) * ops.mean(x, 1)[:, None] + ops.var(x), MATRIX),
    "max": (lambda x: ops.max(x, (1, 2)) * ops.min(x), (2, 3, 4, 3)),
    "cumsum": (ops.cumsum, MATRIX),
    "penalty": (lambda x: compute_l1_l2_penalty(x, 0.1, 0.05), MATRIX),
    "layout": (lambda x, y: ops.concatenate([ops.pad(x.T[::-2], [(1, 0), (0, 0)]), y]), MATRIX, MATRIX),
    "dense": (ops.dense, (2, 3, 4), MATRIX, (5,)),
    "transposed dense": (lambda x, weight, bias: ops.dense(x, weight.T, bias), (3, 5), MATRIX, (4,)),
    "matmul": (ops.matmul, (2, 3, 4), (2, 4, 5)),
    "embedding": (lambda table: ops.embedding([[0, 3], [3, 1]], table), MATRIX),
    "gather": (lambda x: ops.take(x, [3, 0, 3], 0) * ops.top_k(x, 3, axis=0)[0], MATRIX),
    "scatter_add": (lambda x, y: ops.scatter_add(x, [1, 1, 3, 0], y), MATRIX, MATRIX),
    "segment_max": (lambda x: ops.segment_max(x, [2, 0, 2, 2], 3), MATRIX),
    "logsumexp": (partial(ops.logsumexp, axis=0), MATRIX),
    "einsum": (partial(ops.einsum, "nji,nkj->nik"), (2, 3, 4), (2, 5, 3)),
    "csr_matmul": (partial(ops.matmul, scipy.sparse.csr_array(np.tri(3, 4))), MATRIX),
    "sparse rows": (multiply_sparse_rows, (40, 3)),
    "convolution": (partial(apply_convolution, padding="same"), IMAGES, (3, 3, 4, 3), (3,)),
    "strided convolution": (partial(apply_convolution, stride=2, padding=1), IMAGES, (3, 2, 4, 3), (3,)),
    "dilated convolution": (partial(apply_convolution, dilation=2), IMAGES, (2, 2, 4, 3), (3,)),
    "grouped convolution": (partial(apply_convolution, groups=2), IMAGES, (3, 3, 2, 6), (6,)),
    "depthwise convolution": (partial(apply_convolution, groups=4, stride=2), IMAGES, (3, 3, 1, 4), (4,)),
    "causal convolution": (partial(apply_convolution, padding="causal"), (2, 7, 3), (3, 3, 4), (4,)),
    "ragged convolution": (partial(apply_convolution, SEQUENCES, padding="same"), (3, 4, 2), (2,)),
    "conv_transpose": (partial(ops.conv_transpose, stride=2, padding=1), (2, 3, 2, 2), (4, 3, 3, 2), (3,)),
    "locally_connected": (ops.locally_connected, (2, 3, 3, 2), (2, 2, 2, 2, 2, 3), (2, 2, 3)),
    "max_pool": (partial(ops.max_pool, size=2), IMAGES),
    "overlapping max_pool": (partial(ops.max_pool, size=3, stride=2, padding=1), IMAGES),
    "ragged max_pool": (lambda x: ops.global_max_pool(ops.max_pool(ops.multiply(SEQUENCES, x), 2)), (4,)),
    "global_max_pool": (ops.global_max_pool, IMAGES),
    "avg_pool": (partial(ops.avg_pool, size=3, stride=2, padding=1), IMAGES),
    "upsample": (partial(ops.upsample, size=2), (2, 3, 2, 2)),
    "batch_norm": (ops.batch_norm, (3, 2, 4), (4,), (4,)),
    "fixed batch_norm": (partial(ops.batch_norm, statistics=STATISTICS), (3, 2, 4), (4,), (4,)),
    "ragged batch_norm": (
        lambda w, *rest: ops.batch_norm(ops.dense(SEQUENCES, w), *rest),
        MATRIX,
        (5,),
        (5,),
    ),
    "layer_norm": (partial(ops.layer_norm, epsilon=0.1), (2, *MATRIX), (5,), (5,)),
    "group_norm": (partial(ops.group_norm, group_count=2, epsilon=0.1), (2, 3, 2, 4), (4,), (4,)),
    "ragged group_norm": (
        lambda w, *rest: ops.group_norm(ops.dense(SEQUENCES, w), *rest, group_count=2),
        (4, 4),
        (4,),
        (4,),
    ),
    "hard_swish": (lambda x: ops.hard_swish(x) + ops.hard_swish(x + 5) * ops.hard_swish(x - 5), MATRIX),
    "resize": (partial(ops.resize, size=(4, 7)), IMAGES),
    "warps": (lambda x: ops.random_affine(ops.random_resized_crop(x, 4), degrees=40, fill=1), IMAGES),
    "color_jitter": (partial(ops.color_jitter, contrast=0.5, hue=0.2), (2, 3, 2, 3)),
    "cutout and mixup": (lambda x: ops.mixup(ops.cutout(x, 2, fill=1), 2), IMAGES),
    "rms_norm": (partial(ops.rms_norm, epsilon=0.1), (2, *MATRIX), (5,)),
    "attention": (ops.attention, *ATTENTION_SHAPES),
    "self-attention": (lambda x: ops.attention(x, x, x, causal=True, scale=0.4), HEADS),
    "masked attention": (partial(ops.attention, mask=MASK, causal=True), *ATTENTION_SHAPES),
    "attention with dropout": (partial(ops.attention, causal=True, dropout=0.3), *ATTENTION_SHAPES),
    "ragged attention": (partial(attend_to_contexts, has_mask=True, scale=0.2), (4, 4), (4, 2)),
    "causal ragged attention": (
        partial(attend_to_contexts, causal=True, dropout=0.3, scale=0.2),
        (4, 4),
        (4, 2),
    ),
    "rotary": (lambda x: apply_rotary(x, np.array([1.0, 0.1])), (2, 3, 2, 4)),
    "dropout": (lambda x: ops.dropout(ops.gaussian_noise(x, 0.5), 0.4), MATRIX),
    "augmentation": (lambda x: ops.random_flip(ops.random_crop(x, 4, padding=1)), IMAGES),
    "exchange": (lambda x: apply_in_place(x, partial(roll_buffer, 1), partial(roll_buffer, -1)) * x, MATRIX),
    "cross_entropy": (lambda x: ops.cross_entropy(x, LABELS, ROW_WEIGHTS, label_smoothing=0.1), MATRIX),
    "ignored labels": (lambda x: ops.cross_entropy(x, LABELS, ignore_label=3), MATRIX),
    "soft targets": (lambda x: ops.cross_entropy(x, PROBABILITIES), MATRIX),
    "binary_cross_entropy": (lambda x: ops.binary_cross_entropy(x, PROBABILITIES, ROW_WEIGHTS), MATRIX),
    "mse": (lambda x, y: ops.mse(x, y, ROW_WEIGHTS[:2]), (2, 3, 2), (2, 3, 2)),
    "mae": (ops.mae, MATRIX, MATRIX),
    "huber": (partial(ops.huber, delta=0.8), MATRIX, MATRIX),
    "weighted mean": (lambda x: compute_weighted_mean(x, ROW_WEIGHTS), (4,)),
}
