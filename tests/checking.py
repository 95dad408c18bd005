"""Compares an op with its float64 reference, in value and gradients, on 1, 2 and 3 threads."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import fastnn as nn
from fastnn import _native
from fastnn.base.lru_cache import LRUCache
from fastnn.graph import compile, eager
from fastnn.graph.trace import Trace
from fastnn.ops.calling import operation

# Sizes around the vector, panel and tile boundaries of every instruction set.
widths = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100])
rows = st.sampled_from([1, 2, 3, 5, 6, 7, 8, 9, 13, 24, 25, 29, 50])


def generate_normal_arrays(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(np.float32) for shape in shapes]


def run_on_each_thread_count(compute):
    """Return the arrays from `compute`, and assert that they are bit-identical on 1, 2 and 3 threads."""
    results = []
    for thread_count in (1, 2, 3):
        _native.set_threading(thread_count, True)
        results.append(compute())
    for other_result in results[1:]:
        for first, second in zip(results[0], other_result, strict=True):
            np.testing.assert_array_equal(first, second)
    return results[0]


def assert_close(actual, expected, tolerance=1e-5, term_norm=0):
    """Assert `tolerance` relative to the maximum of `expected`, which grows with the length of the sums.

    A result of very few values may be small only because its terms cancel, which does not reduce their
    rounding errors. `term_norm`, the largest L2 norm of the terms of one sum, is the scale in that case.
    """
    assert actual.shape == np.shape(expected)
    assert actual.dtype == np.float32
    scale = max(np.abs(expected).max(), term_norm, 1e-2)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def compute_product_norms(reference, arrays, upstream):
    """Return the `term_norm` of the output and of each gradient of a sum of products of `arrays`."""
    output, backward = reference(*map(np.square, arrays))
    return [np.sqrt(squares.max()) for squares in (output, *backward(np.square(upstream)))]


def check_op(function, reference, *arrays, tolerance=1e-5, get_term_norms=None):
    """Compare `function` with `reference`, which takes the same `arrays` and returns (output, backward)."""
    expected, backward = reference(*arrays)
    (upstream,) = generate_normal_arrays(np.shape(expected), seed=1)
    differentiate = nn.value_and_grad(lambda values: nn.ops.sum(function(*values) * upstream))
    results = run_on_each_thread_count(lambda: (operation(function)(*arrays), *differentiate(arrays)[1]))
    term_norms = get_term_norms(reference, arrays, upstream) if get_term_norms else [0] * len(results)
    for actual, expected_result, term_norm in zip(
        results, (expected, *backward(upstream)), term_norms, strict=True
    ):
        assert_close(actual, expected_result, tolerance, term_norm)


def reduce_to_shape(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(a for a, size in enumerate(shape) if size == 1), keepdims=True)


def compose_references(*references):
    """Return the sequential composition of `references`, each a (function, count of extra arrays) pair."""

    def apply_references(x, *arrays):
        arrays, backward_functions = list(arrays), []
        for function, array_count in references:
            x, backward = function(x, *arrays[:array_count])
            backward_functions.append(backward)
            del arrays[:array_count]

        def backward(upstream):
            gradients = []
            for backward_function in reversed(backward_functions):
                upstream, *array_gradients = backward_function(upstream)
                gradients[:0] = array_gradients
            return upstream, *gradients

        return x, backward

    return apply_references


def force_precision(precision):
    """Return a context manager in which every trace has `precision`."""
    initialize = Trace.__init__
    return mock.patch.object(
        Trace, "__init__", lambda trace, options: initialize(trace, replace(options, precision=precision))
    )


@contextmanager
def record_calls():
    """Yield a list that collects the op and the description of each kernel call compiled in the block."""
    calls, describe_call = [], compile.describe_call

    def record_call(node):
        info = describe_call(node)
        calls.append((node.op, info.description))
        return info

    with (
        mock.patch.object(compile, "describe_call", record_call),
        mock.patch.object(eager, "_eager_cache", LRUCache(8)),
    ):
        yield calls


@contextmanager
def expect_kernels(*names):
    """Assert that each of `names` is the description of a kernel call compiled in the block."""
    with record_calls() as calls:
        yield
    descriptions = {description for _, description in calls}
    assert set(names) <= descriptions, descriptions
