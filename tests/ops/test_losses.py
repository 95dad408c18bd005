import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference
from checking import check_op, generate_normal_arrays, rows, run_on_each_thread_count, widths
from fastnn import ops
from fastnn.ops.calling import convert_to_value, operation
from fastnn.ops.losses import count_correct_binary

leading_shapes = st.tuples(rows) | st.tuples(rows, st.integers(1, 20))


def check_loss(name, x, targets, is_weighted):
    weights = np.random.default_rng(2).uniform(0.1, 2, x.shape[:-1]) if is_weighted else None
    options = {"targets": targets, "weights": weights}
    check_op(partial(getattr(ops, name), **options), partial(getattr(reference, name), **options), x)


@given(leading_shapes, widths.filter(lambda n: n > 1) | st.just(5000), st.booleans(), st.booleans())
def test_cross_entropy(leading_shape, class_count, as_labels, is_weighted):
    generator = np.random.default_rng(0)
    targets = (
        generator.integers(class_count, size=leading_shape)
        if as_labels
        else generator.dirichlet(np.ones(class_count), leading_shape)
    )
    check_loss(
        "cross_entropy", 3 * generate_normal_arrays((*leading_shape, class_count))[0], targets, is_weighted
    )


@pytest.mark.parametrize("name", ["binary_cross_entropy", "mse"])
@given(leading_shapes, widths, st.booleans())
def test_elementwise_losses(name, leading_shape, width, is_weighted):
    targets = np.random.default_rng(0).random((*leading_shape, width))
    check_loss(name, 3 * generate_normal_arrays((*leading_shape, width))[0], targets, is_weighted)


def test_sample_weight_broadcasts_over_time_steps():
    x, targets = generate_normal_arrays((4, 6, 3), (4, 6, 3))
    weights = np.array([1, 0, 2, 0.5])
    expected, _ = reference.mse(x, targets, np.repeat(weights[:, None], 6, axis=1))
    assert ops.mse(x, targets, weights) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "targets", "expected_loss", "expected_gradient"),
    [
        ("cross_entropy", [1], 2e4, [1, -1]),
        ("cross_entropy", [[0, 1]], 2e4, [1, -1]),
        ("binary_cross_entropy", [[0, 1]], 1e4, [0.5, -0.5]),
    ],
)
def test_large_logits_give_finite_loss(name, targets, expected_loss, expected_gradient):
    value, gradient = nn.value_and_grad(getattr(ops, name))(np.array([[1e4, -1e4]]), targets)
    assert value == pytest.approx(expected_loss)
    np.testing.assert_allclose(gradient, [expected_gradient])


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan])
def test_invalid_labels_are_rejected(label):
    with pytest.raises(ValueError, match="from 0 to 2, but row 1"):
        ops.cross_entropy(np.zeros((2, 3)), [0, label])


@pytest.mark.parametrize("name", ["mae", "huber"])
@given(leading_shapes, widths)
def test_robust_losses(name, leading_shape, width):
    def compute_reference(x, targets):
        error = x.astype(float) - targets
        derivative = np.sign(error) if name == "mae" else error.clip(-0.7, 0.7)
        losses = derivative * (error if name == "mae" else error - derivative / 2)
        return losses.mean(), lambda upstream: (
            upstream * derivative / error.size,
            -upstream * derivative / error.size,
        )

    function = ops.mae if name == "mae" else partial(ops.huber, delta=0.7)
    check_op(
        function, compute_reference, *generate_normal_arrays((*leading_shape, width), (*leading_shape, width))
    )


@given(leading_shapes, widths.filter(lambda n: n > 1), st.booleans())
def test_label_smoothing_mixes_in_the_uniform_distribution(leading_shape, class_count, as_labels):
    labels = np.random.default_rng(0).integers(class_count, size=leading_shape)
    one_hot = np.eye(class_count)[labels]
    check_op(
        lambda x: ops.cross_entropy(x, labels if as_labels else one_hot, label_smoothing=0.2),
        partial(reference.cross_entropy, targets=one_hot * 0.8 + 0.2 / class_count, weights=None),
        3 * generate_normal_arrays((*leading_shape, class_count))[0],
    )


@given(st.lists(st.lists(st.integers(0, 1), max_size=3), min_size=1, max_size=3), st.integers(5, 6))
def test_ctc_sums_over_every_alignment(labels, step_count):
    alignments = np.array(list(itertools.product(range(3), repeat=step_count)))
    decoded = [[label for label, _ in itertools.groupby(path) if label != 2] for path in alignments]

    def compute_reference(x):
        losses, gradient = [], []
        for probabilities, label_sequence in zip(reference.softmax(x)[0], labels, strict=True):
            matching_alignments = alignments[[path == label_sequence for path in decoded]]
            path_probabilities = probabilities[np.arange(step_count), matching_alignments].prod(axis=1)
            scale = 1 / max(len(label_sequence), 1) / len(labels)
            losses.append(-np.log(path_probabilities.sum()) * scale)
            posterior = path_probabilities / path_probabilities.sum()
            occupancy = np.tensordot(posterior, np.eye(3)[matching_alignments], 1)
            gradient.append((probabilities - occupancy) * scale)
        return np.sum(losses), lambda upstream: [upstream * np.array(gradient)]

    check_op(
        lambda x: ops.ctc(x, labels),
        compute_reference,
        2 * generate_normal_arrays((len(labels), step_count, 3))[0],
    )


def test_ctc_is_infinite_without_valid_alignment():
    assert ops.ctc(np.zeros((1, 2, 3)), [[1, 1]]) == np.inf


@given(leading_shapes, widths, st.sampled_from([0.0, 0.5]))
def test_binary_accuracy_is_weighted_fraction_of_matches(leading_shape, width, threshold):
    logits, scores = generate_normal_arrays((*leading_shape, width), (*leading_shape, width))
    logits, targets = logits.round(1), (scores > 0).astype(np.float32)  # some logits equal `threshold`
    weights = np.random.default_rng(2).uniform(0.1, 2, leading_shape)
    count_matches = operation(lambda *arrays: count_correct_binary(*map(convert_to_value, arrays), threshold))
    (sums,) = run_on_each_thread_count(lambda: [count_matches(logits, targets, weights)])
    correct_weight, total_weight = sums.sum(0, float)
    expected = np.average(((logits > threshold) == targets).mean(-1), weights=weights)
    assert correct_weight / total_weight == pytest.approx(expected, abs=1e-6)
