"""The distributions that weights start from. The last axis of a weight runs over its outputs."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..base.arrays import Array, FloatArray
from ..graph.parameter import Initializer

# A name from `BY_NAME`, a function of a NumPy generator and a shape, or the values themselves.
type Choice = str | Initializer | Array


def _uniform(generator: np.random.Generator, shape: tuple[int, ...], variance: float) -> FloatArray:
    values = generator.random(shape, np.float32)
    values -= np.float32(0.5)
    values *= np.float32(math.sqrt(12 * variance))
    return values


def he(generator: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """Variance 2 / inputs, which keeps the signal's size through any depth of ReLU layers."""
    return _uniform(generator, shape, 2 / math.prod(shape[:-1]))


def glorot(generator: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """Variance 2 / (inputs + outputs)."""
    return _uniform(generator, shape, 2 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))


def lecun(generator: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """Variance 1 / inputs."""
    return _uniform(generator, shape, 1 / math.prod(shape[:-1]))


def small(generator: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """Variance 1 / outputs, so that each row of an embedding has a length of about 1."""
    return _uniform(generator, shape, 1 / shape[-1])


def tiny(generator: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """A deviation of 0.01, with which stochastic units start undecided."""
    return _uniform(generator, shape, 1e-4)


def orthogonal(generator: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """A matrix of inputs by outputs whose columns, or rows if there are fewer, are orthonormal."""
    inputs, outputs = math.prod(shape[:-1]), shape[-1]
    basis, triangle = np.linalg.qr(generator.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    basis *= np.sign(np.diag(triangle))  # without this, not every such matrix is equally likely
    return (basis if inputs >= outputs else basis.T).reshape(shape).astype(np.float32)


BY_NAME: dict[str, Initializer] = {
    each.__name__: each for each in (he, glorot, lecun, orthogonal, small, tiny)
}


def _given(values: Array, _generator: np.random.Generator, _shape: tuple[int, ...]) -> Array:
    return values


def choose(choice: Choice, adapter: Callable[..., Array] | None = None) -> Initializer:
    """`adapter(initializer, generator, shape)` draws a weight whose last axes are not inputs and outputs."""
    if isinstance(choice, np.ndarray):
        return partial(_given, choice.copy())
    if adapter is not None:
        return partial(adapter, choose(choice))
    if callable(choice):
        return choice
    if not isinstance(choice, str) or choice not in BY_NAME:
        raise ValueError(
            f"an initializer must be one of {list(BY_NAME)}, an array, or a function of a generator and a "
            f"shape, got {choice!r}"
        )
    return BY_NAME[choice]
