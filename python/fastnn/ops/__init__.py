"""The differentiable functions that layers and losses are written in.

Inside a layer's `forward` they take and return traced values. Called on plain arrays, they run
eagerly and return arrays.
"""

from ..graph.nodes import Operand
from . import comparison, decompositions, indexing
from .activations import (
    elu,
    gelu,
    hard_swish,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from .attention import attention
from .augmentation import color_jitter, cutout, mixup, random_affine, random_resized_crop
from .comparison import clip, maximum, minimum, where
from .convolution import conv_transpose, convolution
from .dense import dense
from .einsum import einsum
from .elementwise import (
    abs,
    add,
    cos,
    divide,
    erf,
    exp,
    log,
    multiply,
    power,
    sin,
    sqrt,
    stop_gradient,
    subtract,
)
from .embedding import embedding
from .gather import one_hot, scatter_add, scatter_add_along_axis, take, take_along_axis
from .group_norm import group_norm
from .indexing import split
from .indices import arange
from .layout import concatenate, pad, reshape, stack, transpose
from .locally_connected import locally_connected
from .logsumexp import logsumexp
from .losses import binary_cross_entropy, cross_entropy, ctc, huber, mae, mse
from .matmul import matmul
from .normalization import batch_norm, layer_norm, rms_norm
from .pooling import avg_pool, global_avg_pool, global_max_pool, max_pool, upsample
from .positions import get_positions
from .random import bernoulli, dropout, gaussian_noise, random_crop, random_flip, random_normal
from .recurrent import gru, lstm, rnn
from .reduction import argmax, broadcast_to, max, mean, min, sum, var
from .resizing import resize
from .sampling import random_categorical, random_uniform
from .scan import cumsum
from .segments import segment_max, segment_mean, segment_sum
from .top_k import top_k

Operand.operators = {
    function.__name__: function
    for function in (
        *(abs, add, divide, matmul, maximum, minimum, multiply, power, subtract, transpose),
        *(comparison.equal, comparison.less, comparison.less_equal, comparison.not_equal, indexing.index),
    )
}
decompositions.install_decompositions()

__all__ = [
    "abs",
    "add",
    "arange",
    "argmax",
    "attention",
    "avg_pool",
    "batch_norm",
    "bernoulli",
    "binary_cross_entropy",
    "broadcast_to",
    "clip",
    "color_jitter",
    "concatenate",
    "conv_transpose",
    "convolution",
    "cos",
    "cross_entropy",
    "ctc",
    "cumsum",
    "cutout",
    "dense",
    "divide",
    "dropout",
    "einsum",
    "elu",
    "embedding",
    "erf",
    "exp",
    "gaussian_noise",
    "gelu",
    "get_positions",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "gru",
    "hard_swish",
    "huber",
    "layer_norm",
    "leaky_relu",
    "locally_connected",
    "log",
    "log_softmax",
    "logsumexp",
    "lstm",
    "mae",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mixup",
    "mse",
    "multiply",
    "one_hot",
    "pad",
    "power",
    "random_affine",
    "random_categorical",
    "random_crop",
    "random_flip",
    "random_normal",
    "random_resized_crop",
    "random_uniform",
    "relu",
    "reshape",
    "resize",
    "rms_norm",
    "rnn",
    "scatter_add",
    "scatter_add_along_axis",
    "segment_max",
    "segment_mean",
    "segment_sum",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "top_k",
    "transpose",
    "upsample",
    "var",
    "where",
]
