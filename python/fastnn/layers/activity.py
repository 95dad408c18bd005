"""Activity regularizers: identity layers that add a penalty on their input to the loss."""

from .. import ops
from ..base.arguments import validate_float
from ..graph.nodes import Value
from ..ops.norms import compute_l1_l2_penalty
from .base import Layer
from .trace_context import get_trace_context


class ActivityPenalty(Layer):
    """Returns `x` (N, ..., features), and adds `l1 * sum(abs(x)) + l2 * sum(x ** 2)` to the loss.

    The sums run over the last axis, and are averaged over the other axes.
    """

    def __init__(self, *, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1 = validate_float("l1", l1, 0)
        self.l2 = validate_float("l2", l2, 0)

    def forward(self, x: Value) -> Value:
        term = compute_l1_l2_penalty(x, self.l1, self.l2) / ops.sum(ops.broadcast_to(1.0, x.shape[:-1]))
        self.add_loss(term)
        get_trace_context().reduction_shapes[term.root] = x.shape[:-1]
        return x


class SparsityPenalty(Layer):
    """Returns `x` (N, ..., units), and adds `strength * sum(KL(target, mean(x)))` to the loss.

    `mean(x)` is the mean activation of each unit over the batch, and KL is the Kullback-Leibler divergence
    between Bernoulli distributions. `x` must be in [0, 1], like the output of a sigmoid.
    """

    def __init__(self, strength: float, *, target: float = 0.05) -> None:
        self.strength = validate_float("strength", strength, 0)
        self.target = validate_float("target", target, 1e-6, 1)

    def forward(self, x: Value) -> Value:
        self.add_loss(compute_sparsity_divergence(x, self.target) * self.strength)
        return x


def compute_sparsity_divergence(x: Value, target: float) -> Value:
    mean = ops.clip(ops.mean(x, range(x.ndim - 1)), 1e-6, 1 - 1e-6)
    return ops.sum(target * ops.log(target / mean) + (1 - target) * ops.log((1 - target) / (1 - mean)))
