"""Threshold neurons, Hebb's and Oja's rules, and the perceptron."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from checking import widths
from tiny import CLASS_NAMES, generate_normal, save_and_reload

PAIRS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = [0, 1, 1, 0]


@pytest.mark.parametrize("inputs", [1, 2, 5])
def test_gates_match_their_truth_tables(inputs):
    x = np.array(list(itertools.product((0, 1), repeat=inputs)))
    assert_array_equal(nn.McCullochPitts.AND(inputs).predict(x)[:, 0], x.all(axis=1))
    assert_array_equal(nn.McCullochPitts.OR(inputs)(x)[:, 0], x.any(axis=1))
    assert_array_equal(nn.McCullochPitts.NOT().predict(x[:, :1]), 1 - x[:, :1])


def test_two_neuron_layers_compute_xor_after_save_and_load(tmp_path):
    circuit = nn.Sequential(nn.McCullochPitts([[1, -1], [-1, 1]], 1), nn.McCullochPitts.OR())
    assert save_and_reload(circuit, tmp_path).predict(PAIRS).ravel().tolist() == XOR
    with pytest.raises(ValueError, match="nothing to train"):
        circuit.fit(PAIRS, XOR, loss="mse")


@pytest.mark.parametrize(
    ("weights", "threshold", "message"),
    [
        ([], 1, "weights must have"),
        ([1, 1], [1, 1], r"threshold must be a scalar or have the shape \(1,\)"),
        ([1, np.nan], 1, "finite"),
    ],
)
def test_invalid_neuron_arguments_are_rejected(weights, threshold, message):
    with pytest.raises(ValueError, match=message):
        nn.McCullochPitts(weights, threshold)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (1e3, 1e5)])
def test_ojas_rule_finds_the_principal_components_at_any_scale(scale, offset):
    x = (generate_normal(2000, 6) * [5, 3, 2, 1, 1, 0]) @ np.linalg.qr(generate_normal(6, 6, seed=1))[
        0
    ] * scale + offset
    x = np.hstack([x, np.full((2000, 1), offset)])
    components = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[2]
    for units in (1, 3):
        model = nn.Hebbian(units, seed=0)
        model.fit(x, epochs=20, verbose=False)
        assert_allclose(np.abs(components[:units] @ model.weight.numpy()), np.eye(units), atol=0.1)
        assert_allclose(np.linalg.norm(model.weight, axis=0), 1, atol=0.02)


def test_the_plain_rule_adds_input_times_output_and_grows_without_bound():
    x, model = generate_normal(8, 5), nn.Hebbian(2, rule="plain", seed=0)
    y, before = model.predict(x), model.weight.numpy()
    model.train_on_batch(x, optimizer=nn.SGD(0.5))
    assert_allclose(model.weight, before + 0.5 * x.T @ y / 8, atol=1e-5)
    with pytest.raises(nn.DivergenceError):
        model.fit(x, epochs=1000, verbose=False)


def test_with_targets_the_plain_rule_stores_associations():
    keys, values = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1]]), np.sign(generate_normal(3, 7))
    memory = nn.Hebbian(7, rule="plain")
    memory.fit(keys, values, optimizer=nn.SGD(3 / 4), verbose=False)
    assert_allclose(memory.predict(keys), values, atol=1e-6)


@pytest.mark.parametrize("activation", ["step", "sigmoid"])
@pytest.mark.parametrize(
    ("x", "y"), [(PAIRS, [0, 0, 0, 1]), (PAIRS, [0, 1, 1, 1]), ([[0], [1]], [1, 0])], ids=["and", "or", "not"]
)
def test_perceptron_learns_linearly_separable_functions(x, y, activation):
    model = nn.Perceptron(activation=activation, seed=0)
    history = model.fit(x, y, verbose=False)
    assert model.converged
    assert history["mistakes"].count(0) == 1 or activation == "sigmoid"
    weights, bias = model.hyperplane
    assert model.predict(x).tolist() == (x @ weights + bias > 0).tolist() == y
    assert_allclose(model.decision_function(x), x @ weights + bias, atol=1e-5)


@pytest.mark.parametrize("activation", ["step", "sigmoid"])
def test_perceptron_reports_non_convergence_on_xor_which_two_layers_learn(activation, capsys, tmp_path):
    model = nn.Perceptron(activation=activation, seed=0)
    model.fit(PAIRS, [0, 1, 1, 1], verbose=False)
    assert save_and_reload(model, tmp_path).converged
    assert len(model.fit(PAIRS, XOR)["loss"]) == 100
    assert not model.converged
    assert "no hyperplane separates" in capsys.readouterr().err
    result = nn.random_restarts(
        lambda seed: nn.Sequential(nn.Dense(2), nn.Sigmoid(), nn.Dense(1), seed=seed),
        *(PAIRS, XOR),
        **{"loss": "binary_cross_entropy", "optimizer": nn.Adam(0.2), "epochs": 150, "seed": 0},
    )
    assert result.model.predict_classes(PAIRS).tolist() == XOR


def train_reference_perceptron(x, y, class_count, activation, rate):
    x, units = np.hstack([x, np.ones((len(x), 1))]), 1 if class_count == 2 else class_count
    weights = np.zeros((x.shape[1], units))
    for row, label in zip(x, y, strict=True):
        scores, targets = row @ weights, np.eye(class_count)[label][-units:]
        competitor = np.where(targets, -np.inf, scores).argmax()
        if activation == "sigmoid":
            output = 1 / (1 + np.exp(-scores))
            weights += rate * np.outer(row, (targets - output) * output * (1 - output))
        elif units == 1:
            weights[:, 0] += rate * row * (2 * label - 1) * ((2 * label - 1) * scores[0] <= 0)
        elif scores[label] <= scores[competitor]:
            weights += rate * np.outer(row, targets - np.eye(class_count)[competitor])
    return weights


@settings(max_examples=30)
@given(widths, st.sampled_from([2, 3, 9, 20]), st.sampled_from(["step", "sigmoid"]), st.integers(1, 50))
def test_perceptron_updates_per_row_for_any_batch_size(feature_count, class_count, activation, batch_size):
    x, y = generate_normal(40, feature_count).round(), np.arange(40) * 7 % class_count
    model = nn.Perceptron(activation=activation, learning_rate=0.25, class_count=class_count)
    model.fit(x, y, epochs=1, shuffle=False, batch_size=batch_size, verbose=False)
    assert_allclose(
        np.vstack([model.weight, model.bias]),
        train_reference_perceptron(x, y, class_count, activation, 0.25),
        atol=1e-4,
    )


def test_converged_perceptron_classifies_all_training_rows_despite_rounding():
    for seed in range(30):
        x = np.random.default_rng(seed).integers(-3, 4, (12, 3)) / 10
        model, y = nn.Perceptron(learning_rate=0.1, seed=0), x @ [1, 2, -1] > 0.05
        model.fit(x, y, epochs=2000, verbose=False)
        assert model.converged
        assert_array_equal(model.predict(x), y)


@pytest.mark.parametrize("scale", [1 / 16, 1, 100])
def test_the_delta_rule_learns_pixels_of_any_scale(scale):
    (x, y), (x_test, y_test) = nn.datasets.digits()
    model = nn.Perceptron(activation="sigmoid", seed=0)
    model.fit(x * float(scale), y, epochs=20, verbose=False)
    assert (model.predict(x_test * float(scale)) == y_test).mean() > 0.93


def test_converged_describes_the_current_weights():
    model, y = nn.Perceptron(seed=0), [0, 0, 0, 1]
    stopping = nn.EarlyStopping(patience=99)
    assert model.fit(PAIRS, y, validation=(PAIRS, [1, 1, 1, 0]), callbacks=[stopping])["mistakes"][-1] == 0
    assert not model.converged
    model.fit(PAIRS, y)
    assert model.converged
    model.train_on_batch(PAIRS, XOR)
    assert not model.converged


def test_multiclass_perceptron_predicts_string_labels():
    x = generate_normal(90, 3)
    x[np.arange(90), y := x.argmax(axis=1)] += 1
    step_model, sigmoid_model = nn.Perceptron(), nn.Perceptron(activation="sigmoid")
    for model in (step_model, sigmoid_model):
        model.fit(x, CLASS_NAMES[y], verbose=False)
        assert_array_equal(model.predict(x), CLASS_NAMES[y])
    outputs = 1 / (1 + np.exp(-sigmoid_model.decision_function(x)))
    assert_allclose(sigmoid_model.predict_proba(x), outputs / outputs.sum(axis=1, keepdims=True), atol=1e-5)
    with pytest.raises(ValueError, match="needs activation='sigmoid', got 'step'"):
        step_model.predict_proba(x)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([-1, -1, -1, -1], "row 0 has -1"),
        ([0, 0.5, 1, 1], "row 1 has 0.5"),
        (np.eye(4), "one label for each row"),
        (None, "y is missing"),
    ],
)
def test_invalid_labels_raise_and_leave_class_count_unset(y, message):
    model = nn.Perceptron()
    with pytest.raises(ValueError, match=message):
        model.fit(PAIRS, y)
    model.fit(PAIRS, [0, 1, 2, 3], verbose=False)
    assert model.predict(PAIRS).tolist() == [0, 1, 2, 3]
