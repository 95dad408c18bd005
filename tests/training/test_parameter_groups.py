"""Parameter groups and Muon, in `fit` and in `Optimizer.step`."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import fastnn as nn
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    save_and_reload,
)

X, Y = create_tabular_data()


def create_classifier():
    body = nn.Sequential(nn.Dense(8), nn.Tanh(), nn.Residual(nn.Dense(8)))
    model = nn.Classifier(body, nn.Dense(3), seed=0)
    model.predict(X)
    return model


def compute_gradients(model, x=X, y=Y):
    compute_loss = nn.value_and_grad(lambda _: nn.ops.cross_entropy(model(x), y), training=True)
    return compute_loss(model.trainable_parameters())[1]


def list_changed_names(model, optimizer, x=X):
    before = model.state_dict()
    model.train_on_batch(x, Y, loss="cross_entropy", optimizer=optimizer)
    return [name for name, values in model.state_dict().items() if (values != before[name]).any()]


def orthogonalize_reference(matrix):
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize(
    ("names", "expected_prefixes"),
    [
        ("body", ("0.",)),
        ("head", ("1.",)),
        ("0", ("0.",)),
        ("body.0", ("0.0.",)),
        ("body.2", ("0.2.",)),
        ("head.weight", ("1.weight",)),
        ("body.*.weight", ("0.0.weight", "0.2.0.weight", "0.2.layers.0.weight")),
        (["head.bias", "0.0"], ("1.bias", "0.0.")),
    ],
)
def test_names_select_parameters(names, expected_prefixes):
    model = create_classifier()
    groups = [nn.ParameterGroup("*", learning_rate_scale=0), nn.ParameterGroup(names, learning_rate_scale=1)]
    expected = [name for name in model.parameters() if name.startswith(expected_prefixes)]
    assert list_changed_names(model, nn.SGD(0.1, groups=groups)) == expected


def test_shared_layer_is_selected_by_its_second_name():
    shared = nn.Dense(4)
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Dense(3), seed=0)
    model.predict(X)
    optimizer = nn.SGD(0.1, groups=[nn.ParameterGroup("2", learning_rate_scale=0)])
    assert list_changed_names(model, optimizer) == ["3.weight", "3.bias"]


@pytest.mark.parametrize("optimizer_class", [nn.SGD, nn.AdamW])
def test_overlapping_groups_combine_their_settings(optimizer_class):
    model = create_classifier()
    before, gradients = model.state_dict(), compute_gradients(model)
    groups = [
        nn.ParameterGroup("body", learning_rate_scale=0.25),
        nn.ParameterGroup("*.weight", weight_decay=2),
    ]
    optimizer = optimizer_class(nn.WarmUp(0.2, steps=2), weight_decay=0.5, groups=groups)
    model.train_on_batch(X, Y, loss="cross_entropy", optimizer=optimizer)
    for name, values in model.state_dict().items():
        rate, decay = 0.025 if name.startswith("0") else 0.1, 2 if name.endswith("weight") else 0.5
        direction = gradients[name] if optimizer_class is nn.SGD else np.sign(gradients[name])
        assert_allclose(values, before[name] - rate * (direction + decay * before[name]), atol=2e-5)


def create_optimizers():
    groups = [nn.ParameterGroup("body", learning_rate_scale=0.3), nn.ParameterGroup("*.bias", weight_decay=0)]
    return [
        nn.SGD(0.1, momentum=0.9, weight_decay=0.1, clip_norm=0.5, groups=groups),
        nn.AdamW(nn.CosineDecay(0.01, steps=9), groups=copy.deepcopy(groups)),
        nn.Muon(0.02, adamw_scale=0.1, clip_norm=0.5, groups=copy.deepcopy(groups)),
    ]


@pytest.mark.parametrize("index", range(3))
def test_step_matches_fit(index):
    model, expected, optimizer = create_classifier(), create_classifier(), create_optimizers()[index]
    fit_quietly(expected, X, Y, optimizer=create_optimizers()[index], epochs=4, batch_size=40, shuffle=False)
    for _ in range(4):
        optimizer.step(model.trainable_parameters(), compute_gradients(model))
    assert_same_weights(model, expected, 2e-6)


@pytest.mark.parametrize("index", range(3))
def test_saved_model_continues_bit_identically(index, tmp_path):
    expected = create_fitted_model(X, Y, create_classifier(), optimizer=create_optimizers()[index], epochs=4)
    model = create_fitted_model(X, Y, create_classifier(), optimizer=create_optimizers()[index], epochs=2)
    for replica in save_and_reload(model, tmp_path), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert_same_weights(create_fitted_model(X, Y, replica, epochs=2), expected)
    # A script that is run again passes an equal optimizer.
    rerun = save_and_reload(model, tmp_path)
    assert_same_weights(
        create_fitted_model(X, Y, rerun, optimizer=create_optimizers()[index], epochs=2), expected
    )


def test_step_takes_names_from_the_keys_of_a_tree():
    parameters = {"body": {"w": nn.Parameter((2,))}, "head": (nn.Parameter((2,)),)}
    optimizer = nn.SGD(1, groups=[nn.ParameterGroup("head", learning_rate_scale=3)])
    optimizer.step(parameters, {"body": {"w": np.ones(2)}, "head": (np.ones(2),)})
    assert (parameters["body"]["w"].numpy()[0], parameters["head"][0].numpy()[0]) == (-1, -3)


def test_step_takes_names_from_the_keys_of_an_extended_dict():
    parameters = create_classifier().trainable_parameters()
    parameters["temperature"] = nn.Parameter((1,))
    optimizer = nn.SGD(1, groups=[nn.ParameterGroup("temperature", learning_rate_scale=3)])
    optimizer.step(parameters, {"temperature": np.ones(1)})
    assert parameters["temperature"].numpy() == -3


def test_callback_changes_a_group():
    def unfreeze_body(model, _):
        snapshots.append(model.state_dict()["0.0.weight"])
        model.optimizer.groups[0].learning_rate_scale = 1

    model = create_classifier()
    snapshots = [model.state_dict()["0.0.weight"]]
    optimizer = nn.Adam(groups=[nn.ParameterGroup("body", learning_rate_scale=0)])
    fit_quietly(model, X, Y, optimizer=optimizer, epochs=2, callbacks=[EpochCallback(unfreeze_body)])
    assert [(values == snapshots[0]).all() for values in snapshots[1:]] == [True, False]


@pytest.mark.parametrize("name", ["tail", "bias", "body.1", "head.weights", "bod"])
def test_name_without_parameters_is_rejected_before_training(name):
    model, optimizer = create_classifier(), nn.SGD(0.1, groups=[nn.ParameterGroup(["head", name])])
    with pytest.raises(ValueError, match=rf"groups\[0\] has the name '{name}'.*'0.0.weight'"):
        fit_quietly(model, X, Y, optimizer=optimizer)
    with pytest.raises(ValueError, match="selects no parameter"):
        optimizer.step(model.trainable_parameters(), compute_gradients(model))
    assert_same_weights(model, create_classifier())
    assert model.optimizer is None


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: nn.ParameterGroup(nn.Dense(1)), TypeError, "names must be a name"),
        (lambda: nn.ParameterGroup([]), ValueError, "at least one name"),
        (lambda: nn.ParameterGroup("a", learning_rate_scale=-1), ValueError, "learning_rate_scale"),
        (lambda: nn.ParameterGroup("a", learning_rate=1), TypeError, "learning_rate_scale"),
        (lambda: setattr(nn.ParameterGroup("a"), "lr", 1), AttributeError, "'lr'"),
        (lambda: nn.Adam(groups={"head": 0.1}), TypeError, "groups must be a list"),
        (lambda: nn.Adam(groups=[nn.ParameterGroup("a", orthogonalize=True)]), ValueError, "only to Muon"),
        (lambda: nn.Muon(scaling="rms"), ValueError, "scaling must be one of"),
        (lambda: nn.Muon(iteration_count=0), ValueError, "iteration_count"),
        (lambda: nn.Muon(momentum=1), ValueError, "momentum"),
    ],
)
def test_invalid_settings_are_rejected(create, error, message):
    with pytest.raises(error, match=message):
        create()


@pytest.mark.parametrize("shape", [(7, 19), (19, 7), (16, 16), (3, 3, 4, 5), (1, 1, 2, 9), (6, 1)])
@pytest.mark.parametrize("nesterov", [False, True])
def test_muon_matches_reference(shape, nesterov):
    expected = generate_normal(*shape).astype(np.float64)
    parameter, velocity = nn.Parameter(shape, expected), 0
    optimizer = nn.Muon(0.1, momentum=0.8, nesterov=nesterov, weight_decay=0.3)
    for step in range(1, 4):
        gradient = generate_normal(*shape, seed=step)
        optimizer.step(parameter, gradient)
        velocity = 0.8 * velocity + 0.2 * gradient.astype(np.float64)
        direction = (0.8 * velocity + 0.2 * gradient if nesterov else velocity).reshape(-1, shape[-1])
        scale = max(1, shape[-1] / len(direction)) ** 0.5
        expected = 0.97 * expected - 0.1 * scale * orthogonalize_reference(direction).reshape(shape)
    assert_allclose(parameter.numpy(), expected, atol=1e-5)


def test_muon_leaves_a_matrix_with_zero_gradient_unchanged():
    parameter = nn.Parameter((3, 4), 1.0)
    nn.Muon(weight_decay=0).step(parameter, np.zeros((3, 4)))
    assert (parameter.numpy() == 1).all()


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([], ["2.weight", "5.weight"]),
        ([("6", True), ("2", False)], ["5.weight", "6.weight"]),
    ],
)
def test_muon_orthogonalizes_only_hidden_matrices(groups, expected, tmp_path):
    layers = nn.Embedding(5, 4), nn.PositionalEmbedding(4), nn.Conv1D(6, 3), nn.LayerNorm(), nn.Flatten()
    model, tokens = nn.Sequential(*layers, nn.Dense(4), nn.Dense(3), seed=0), np.abs(X).astype(int)
    model.predict(tokens)
    groups = [nn.ParameterGroup(name, orthogonalize=choice) for name, choice in groups]
    assert list_changed_names(model, nn.Muon(0.1, adamw_scale=0, groups=groups), tokens) == expected
    model.save(tmp_path / "model")
    tensors = safetensors.numpy.load_file(tmp_path / "model")
    assert [name for name in model.parameters() if f"moment1/{name}" not in tensors] == expected


def test_muon_detects_divergence():
    model = create_mlp()
    with pytest.raises(nn.DivergenceError):
        fit_quietly(model, X, Y, optimizer=nn.Muon(1e38, adamw_scale=0, weight_decay=100), batch_size=40)
    assert all(np.isfinite(values).all() for values in model.state_dict().values())
