"""The output layer that is fused into its cross-entropy, and the gradient of a tied embedding."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import fastnn as nn
from checking import (
    assert_close,
    force_precision,
    generate_normal_arrays,
    record_calls,
    run_on_each_thread_count,
    widths,
)
from fastnn import _native, ops
from fastnn.graph.dtypes import Precision
from fastnn.ops.dense import DENSE
from fastnn.ops.elementwise import ADD
from fastnn.passes import precision
from fastnn.passes.output_layer import DENSE_CROSS_ENTROPY
from output_layers import TokenModel, select_for_all_sizes

# Each maps x, a weight of the shape (inputs, classes) or, if the flag is set, its transpose, and a bias.
LAYERS = [
    (False, ops.dense),
    (False, lambda x, weight, bias: x @ weight + bias),
    (True, lambda x, weight, bias: ops.dense(x, weight.T, bias)),
    (True, lambda x, weight, bias: bias + x @ weight.T),
]


def compute_reference(x, weight, bias, labels, weights, smoothing):
    """Return the loss and its gradients in float64."""
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    log_probabilities = log_softmax(x @ weight + bias, axis=-1)
    targets = (labels[:, None] == np.arange(len(bias))) * (1 - smoothing) + smoothing / len(bias)
    factors = (weights / weights.sum())[:, None]
    upstream = (np.exp(log_probabilities) - targets) * factors
    return (
        -(factors * targets * log_probabilities).sum(),
        upstream @ weight.T,
        x.T @ upstream,
        upstream.sum(0),
    )


def check_gradients(shape, layer, smoothing=0.0, tolerance=1e-5):
    (row_count, depth, class_count), (is_transposed, compute_logits) = shape, layer
    x, weight, bias = generate_normal_arrays((row_count, depth), (depth, class_count), (class_count,))
    weight /= depth**0.5
    generator = np.random.default_rng(0)
    labels, weights = generator.integers(class_count, size=row_count), generator.uniform(0.1, 2, row_count)
    differentiate = nn.value_and_grad(
        lambda values: ops.cross_entropy(compute_logits(*values), labels, weights, label_smoothing=smoothing)
    )

    def compute_results():
        loss, (x_gradient, weight_gradient, bias_gradient) = differentiate(
            (x, weight.T if is_transposed else weight, bias)
        )
        return (
            np.float32(loss),
            x_gradient,
            weight_gradient.T if is_transposed else weight_gradient,
            bias_gradient,
        )

    with record_calls() as calls:
        results = run_on_each_thread_count(compute_results)
    assert DENSE_CROSS_ENTROPY in dict(calls)
    assert DENSE not in dict(calls)
    for actual, expected in zip(
        results, compute_reference(x, weight, bias, labels, weights, smoothing), strict=True
    ):
        assert_close(actual, expected, tolerance)
    return results


@given(
    st.tuples(st.sampled_from([2, 7, 50, 515]), widths, widths.map(lambda size: size + 1) | st.just(1101)),
    st.sampled_from(LAYERS),
    st.sampled_from([0.0, 0.2]),
)
def test_loss_and_gradients(shape, layer, smoothing):
    with select_for_all_sizes():
        check_gradients(shape, layer, smoothing)


@pytest.mark.parametrize("shape", [(301, 5, 4099), (3, 1031, 5)])
@pytest.mark.parametrize("layer", LAYERS[::2])
@pytest.mark.skipif(not _native.has_bfloat16, reason="needs bfloat16 instructions")
def test_bfloat16(shape, layer):
    with select_for_all_sizes():
        exact = check_gradients(shape, layer)
        with force_precision(Precision.BFLOAT16), mock.patch.object(precision, "is_bfloat16_profitable"):
            rounded = check_gradients(shape, layer, tolerance=2e-2)
    assert not np.array_equal(exact[2], rounded[2])


@pytest.mark.parametrize(
    ("combine", "is_fused"),
    [
        (lambda loss, logits, weight: loss * 3, True),
        (lambda loss, logits, weight: ops.log(loss), True),
        (lambda loss, logits, weight: loss * ops.sum(weight**2), True),
        (lambda loss, logits, weight: loss + ops.mean(logits**2), False),
        (lambda loss, logits, weight: loss + ops.cross_entropy(logits, np.zeros(6)), False),
        (lambda loss, logits, weight: ops.cross_entropy(ops.reshape(logits, (12, 5)), np.ones(12)), False),
        (lambda loss, logits, weight: ops.cross_entropy(logits, np.full((6, 10), 0.1)), False),
    ],
)
def test_loss_within_a_larger_expression(combine, is_fused):
    def compute_loss(values):
        logits = ops.dense(*values)
        return combine(ops.cross_entropy(logits, np.arange(6)), logits, values[1])

    arrays = tuple(generate_normal_arrays((6, 4), (4, 10), (10,)))
    expected_loss, expected_gradients = nn.value_and_grad(compute_loss)(arrays)
    with select_for_all_sizes(), record_calls() as calls:
        loss, gradients = nn.value_and_grad(compute_loss)(arrays)
    assert (DENSE_CROSS_ENTROPY in dict(calls)) == is_fused
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": nn.CrossEntropy(label_smoothing=0.1, ignore_label=3)},
        {"sample_weight": np.arange(8.0), "loss_weights": 0.5},
        {"class_weight": {0: 3.0, 1: 0.0}, "loss": nn.CrossEntropy(ignore_label=2)},
        {"clip_norm": 0.1},
        {"is_frozen": True},
    ],
)
def test_training_matches_the_unfused_graph(is_tied, is_ragged, options):
    generator = np.random.default_rng(0)
    lengths = range(2, 10) if is_ragged else [5] * 8
    tokens, labels = ([generator.integers(11, size=length) for length in lengths] for _ in range(2))

    def train_model():
        arguments = {
            "loss": "cross_entropy",
            "metrics": ["accuracy", "top_3_accuracy", "perplexity"],
            **options,
        }
        model = TokenModel(11, 6, is_tied=is_tied)
        model.predict(tokens)
        if arguments.pop("is_frozen", False) and not is_tied:
            model.head.weight.trainable = False
        optimizer = nn.SGD(0.5, clip_norm=arguments.pop("clip_norm", None))
        history = model.fit(
            tokens, labels, epochs=2, batch_size=4, optimizer=optimizer, verbose=False, **arguments
        )
        return (
            model.state_dict(),
            {name: history[name][-1] for name in history},
            model.evaluate(tokens, labels),
        )

    expected_weights, *expected_logs = train_model()
    with select_for_all_sizes(), record_calls() as calls:
        weights, *logs = train_model()
    assert [op for op, _ in calls].count(DENSE_CROSS_ENTROPY) >= 2
    assert [op for op, _ in calls].count(DENSE) == 1  # in `predict`
    for actual, expected in zip(logs, expected_logs, strict=True):
        assert actual == pytest.approx(expected, rel=1e-5)
    for name, expected in expected_weights.items():
        assert_close(weights[name], expected)


@pytest.mark.parametrize(
    ("row_count", "class_count", "is_fused"), [(257, 4096, True), (256, 4096, False), (257, 4095, False)]
)
def test_selection_by_size(row_count, class_count, is_fused):
    tokens = np.arange(row_count)[None]
    with record_calls() as calls:
        TokenModel(class_count, 4, is_tied=True).evaluate(tokens, tokens, loss="cross_entropy")
    assert (DENSE_CROSS_ENTROPY in dict(calls)) == is_fused


def test_computed_label_is_validated():
    with select_for_all_sizes(), pytest.raises(ValueError, match=r"index 5, expected an integer in \[0, 5\)"):
        nn.value_and_grad(lambda weight: ops.cross_entropy(np.ones((1, 2)) @ weight, ops.add([2.0], [3.0])))(
            np.ones((2, 5))
        )


@pytest.mark.parametrize("shape", [(7, 3), (3000, 33), (40, 300)])
def test_tied_gradients_are_added_by_the_lookup_kernel(shape):
    tokens = np.random.default_rng(0).integers(shape[0], size=50)
    table, upstream = generate_normal_arrays(shape, (50, shape[0]))
    differentiate = nn.value_and_grad(
        lambda weight: ops.sum((ops.tanh(ops.embedding(tokens, weight)) @ weight.T) * upstream)
    )
    with record_calls() as calls:
        (gradient,) = run_on_each_thread_count(lambda: differentiate(table)[1:])
    assert ADD not in dict(calls)
    hidden = np.tanh(table[tokens].astype(np.float64))
    expected = upstream.T @ hidden
    np.add.at(expected, tokens, upstream @ table.astype(np.float64) * (1 - hidden**2))
    assert_close(gradient, expected)


def test_perplexity_is_the_exponential_of_the_unsmoothed_loss():
    (logits,), labels = generate_normal_arrays((9, 5)), np.arange(9) % 5
    loss = nn.CrossEntropy(label_smoothing=0.3, ignore_label=4)
    logs = nn.Sequential(nn.Softmax()).evaluate(
        logits, labels, loss=loss, metrics=["perplexity"], batch_size=4
    )
    losses = -log_softmax(logits, axis=-1)[np.arange(9), labels]
    assert logs["perplexity"] == pytest.approx(np.exp(losses[labels != 4].mean()), rel=1e-5)
    with pytest.raises(ValueError, match="'perplexity' needs outputs that pick one of several classes"):
        nn.Sequential(nn.Sigmoid()).evaluate(
            logits, logits > 0, loss="binary_cross_entropy", metrics=["perplexity"]
        )
