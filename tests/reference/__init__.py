"""Float64 NumPy definitions of fastnn's ops, written for clarity and independent of the library.

An operation is `name(*arrays, **options) -> (output, backward)`. `backward(upstream)` returns a
tuple with one gradient for each float array passed, in order: none for tokens or an absent bias,
and for a loss only that of its first argument. Arrays are channels-last and may be of any float
type. Optimizer steps return the new parameter and state. No function mutates its arguments.
"""

from .activations import gelu, gelu_tanh, hard_swish, relu, sigmoid, silu, softmax, tanh
from .attention import attention
from .images import pad, resize
from .indexing import add_to_elements, einsum, logsumexp, reduce_segments, select_elements, top_k
from .linear import conv, dense, embedding
from .losses import binary_cross_entropy, cross_entropy, mse
from .normalization import batch_norm, group_norm, layer_norm, rms_norm
from .optimizers import adam, sgd
from .pooling import avg_pool, global_avg_pool, global_max_pool, max_pool
from .positions import learned_positions, rotary_positions, sinusoidal_positions
from .recurrent import gru, lstm, rnn

__all__ = [
    "adam",
    "add_to_elements",
    "attention",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy",
    "conv",
    "cross_entropy",
    "dense",
    "einsum",
    "embedding",
    "gelu",
    "gelu_tanh",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "gru",
    "hard_swish",
    "layer_norm",
    "learned_positions",
    "logsumexp",
    "lstm",
    "max_pool",
    "mse",
    "pad",
    "reduce_segments",
    "relu",
    "resize",
    "rms_norm",
    "rnn",
    "rotary_positions",
    "select_elements",
    "sgd",
    "sigmoid",
    "silu",
    "sinusoidal_positions",
    "softmax",
    "tanh",
    "top_k",
]
