"""Draws a token from logits, with a repetition penalty, a temperature, and top-k and top-p truncation."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...base.arguments import validate_float, validate_integer
from ...base.arrays import Array, FloatArray

_BLOCK_SIZE = 256  # about the square root of a vocabulary's size


@dataclass(frozen=True)
class Sampler:
    """Applies `temperature`, `top_k` and `top_p` in this order. Equal logits are kept or dropped together."""

    temperature: float
    top_k: int | None
    top_p: float

    @classmethod
    def create_validated(cls, temperature: object, top_k: object, top_p: object) -> Sampler:
        probability = 1.0 if top_p is None else validate_float("top_p", top_p)
        if not 0 < probability <= 1:
            raise ValueError(f"top_p must be in (0, 1], got {top_p}")
        return cls(
            validate_float("temperature", temperature, 0),
            None if top_k is None else validate_integer("top_k", top_k),
            probability,
        )

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def draw_token(self, logits: FloatArray, generator: np.random.Generator) -> int:
        """Return an index into the vector `logits`, in time linear in its length."""
        if not np.isfinite(max_logit := logits.max()):
            raise ValueError(f"the largest logit of the next token is {max_logit}, expected a finite value")
        if self.is_greedy:
            return int(logits.argmax())
        tokens = None
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - max_logit) / min(max(self.temperature, 1e-30), 1e30))  # in float32
        index = _draw_from_nucleus(weights, self.top_p, generator)
        return index if tokens is None else int(tokens[index])


def penalize_tokens(logits: FloatArray, tokens: Sequence[int], penalty: float) -> FloatArray:
    """Return `logits` with those of `tokens` divided by `penalty` if positive, and otherwise multiplied."""
    indices, result = np.array(tokens), logits.copy()
    indices = indices[indices < len(logits)]  # a network may read tokens that it cannot generate
    result[indices] = np.where(logits[indices] > 0, logits[indices] / penalty, logits[indices] * penalty)
    return result


def _draw_from_nucleus(weights: Array, top_p: float, generator: np.random.Generator) -> int:
    """Draw an index by rejection sampling, which needs no sort.

    An index is in the nucleus if the larger weights sum to less than `top_p` of the total. If it is not,
    the nucleus is among those larger weights. Each round halves the remaining weight on average.
    """
    limit, indices = top_p * float(weights.sum()), np.arange(len(weights))
    while True:
        index = _draw_index(weights, generator)
        if top_p == 1:
            return index
        larger = np.flatnonzero(weights > weights[index])
        weights = weights[larger]
        if float(weights.sum()) < limit:
            return int(indices[index])
        indices = indices[larger]


def _draw_index(weights: Array, generator: np.random.Generator) -> int:
    """Draw a block and then an index in it, since a cumulative sum of all `weights` is not vectorized."""

    def draw_position(values: Array) -> int:
        cumulative = values.cumsum(dtype=np.float64)
        return int(cumulative.searchsorted(generator.random() * cumulative[-1], side="right"))

    start = _BLOCK_SIZE * draw_position(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE)))
    return start + draw_position(weights[start : start + _BLOCK_SIZE])


def create_generators(seed: int, prompts: Sequence[Array]) -> list[np.random.Generator]:
    """Return a generator for each prompt that does not depend on different prompts in the batch.

    Each repetition of a prompt gets another one.
    """
    counts: Counter[int] = Counter()
    generators = []
    for prompt in prompts:
        checksum = zlib.crc32(prompt.astype("<i4").tobytes())
        generators.append(np.random.default_rng((seed, checksum, counts[checksum])))
        counts[checksum] += 1
    return generators
