"""Autoencoders, greedy pretraining and the deep belief network."""

import copy
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp, softmax

import fastnn as nn
from tiny import EpochCallback, assert_same_weights, generate_normal

(X, Y), (X_TEST, Y_TEST) = ((x / 16, y) for x, y in nn.datasets.digits())
QUIET = {"verbose": False}


def compute_reconstruction_error(model, x):
    return ((model.reconstruct(x) - X_TEST) ** 2).sum() / len(x)


def fit_model(model, *y, **options):
    model.fit(X, *y, **{"epochs": 30, **QUIET, **options})
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_autoencoder_update_matches_the_loss_gradient(tied):
    model = nn.Autoencoder(5, tied=tied, sparsity=0.2, sparsity_cost=0.7, seed=0)
    x = X[:9].reshape(9, -1)
    model.transform(x)

    def compute_loss(state):
        code = expit(x @ state["weight"] + state["hidden_bias"])
        preactivation, mean = (
            code @ state.get("weight_decoder", state["weight"].T) + state["visible_bias"],
            code.mean(0),
        )
        divergence = 0.2 * np.log(0.2 / mean) + 0.8 * np.log(0.8 / (1 - mean))
        return (np.logaddexp(0, preactivation) - x * preactivation).sum() / 9 + 0.7 * divergence.sum()

    before = {name: values.astype(np.float64) for name, values in model.state_dict().items()}
    assert ("weight_decoder" in before) != tied
    assert model.train_on_batch(x, optimizer=nn.SGD(1.0))["loss"] == pytest.approx(
        compute_loss(before), rel=1e-5
    )
    for name, values in before.items():
        direction = generate_normal(*values.shape).astype(np.float64)
        slope = (
            compute_loss(before | {name: values + 1e-6 * direction})
            - compute_loss(before | {name: values - 1e-6 * direction})
        ) / 2e-6
        assert ((values - model.state_dict()[name]) * direction).sum() == pytest.approx(
            slope, rel=1e-3, abs=1e-4
        )


def test_linear_autoencoder_matches_the_pca_error():
    model = fit_model(nn.Autoencoder(8, visible_units="gaussian", hidden_units="gaussian", seed=0), epochs=60)
    pca_error = np.linalg.eigvalsh(np.cov(X.reshape(len(X), -1).T))[:-8].sum()
    assert model.evaluate(X)["squared_error"] == pytest.approx(pca_error, rel=0.03)


def test_sparse_autoencoder_has_sparse_codes():
    assert fit_model(nn.Autoencoder(60, sparsity=0.05, seed=0)).transform(X).mean() == pytest.approx(
        0.05, abs=0.02
    )


@pytest.mark.parametrize("options", [{"corruption": 0.4}, {"noise": 0.4}], ids=str)
def test_denoising_autoencoder_removes_noise_better_than_a_plain_one(options):
    corrupted = X_TEST * (np.random.default_rng(0).random(X_TEST.shape) > 0.4)
    if "noise" in options:
        corrupted = (X_TEST + 0.4 * generate_normal(*X_TEST.shape)).clip(0, 1)
    plain, denoising = (
        fit_model(nn.Autoencoder(100, seed=0, **model_options)) for model_options in ({}, options)
    )
    assert compute_reconstruction_error(denoising, corrupted) < 0.8 * compute_reconstruction_error(
        plain, corrupted
    )


def test_layer_trains_on_lower_features_without_updating_lower_layers():
    stack = fit_model(nn.Stack(nn.RBM(30), nn.Autoencoder(10), seed=0), layer=0, epochs=3)
    lower_layer, reference = copy.deepcopy(stack.layers)
    options = {"shuffle": False, "epochs": 2, **QUIET}
    history = stack.fit(X, layer=-1, **options)
    assert_allclose(history["1/loss"], reference.fit(lower_layer.transform(X), **options)["loss"], rtol=1e-5)
    assert_same_weights(stack.layers[0], lower_layer)
    assert_same_weights(stack.layers[1], reference, 1e-4)


def test_each_layer_has_a_separate_schedule():
    stack = nn.Stack(nn.RBM(5), nn.RBM(5))
    history = stack.fit(X, epochs=2, optimizer=nn.SGD(nn.StepDecay(0.1, epochs=1)), **QUIET)
    assert history["0/learning_rate"] == history["1/learning_rate"] == pytest.approx([0.1, 0.01])
    with pytest.raises(
        ValueError, match=r"x is an iterator \(list_iterator\), which the first layer would exhaust"
    ):
        stack.fit(iter([X]))


def test_unrolled_and_classifier_match_the_stack_and_fine_tune():
    stack = fit_model(nn.Stack(nn.Autoencoder(60), nn.RBM(40), nn.RBM(10, hidden_units="gaussian"), seed=0))
    before, unrolled, classifier = stack.state_dict(), stack.unrolled(), stack.classifier(10)
    assert {type(layer) for layer in unrolled} == {nn.Flatten, nn.Dense, nn.Sigmoid, nn.Reshape}
    assert_allclose(unrolled.predict(X), stack.reconstruct(X), atol=1e-5)
    assert_allclose(classifier.predict(X, layer=-2), stack.transform(X), atol=1e-5)
    fit_model(unrolled, X, loss="binary_cross_entropy", optimizer=nn.Adam(3e-3))
    assert ((unrolled.predict(X_TEST) - X_TEST) ** 2).sum() / len(
        X_TEST
    ) < 0.7 * compute_reconstruction_error(stack, X_TEST)
    fit_model(classifier, Y, loss="cross_entropy", optimizer=nn.Adam(3e-3))
    assert (classifier.predict_classes(X_TEST) == Y_TEST).mean() > 0.9
    assert_same_weights(stack, before)


@pytest.fixture(scope="module")
def pretrained_network():
    return fit_model(nn.DeepBeliefNetwork([100, 200], seed=0), Y.astype(str), epochs=40)


def test_up_down_improves_accuracy_and_samples_match_their_labels(pretrained_network):
    network = copy.deepcopy(pretrained_network)
    network.up_down(X, Y.astype(str), epochs=150, optimizer=nn.SGD(0.1), **QUIET)
    before, after = (
        (model.predict(X_TEST) == Y_TEST.astype(str)).mean() for model in (pretrained_network, network)
    )
    assert 0.8 < before < after
    assert after > 0.93
    assert not np.allclose(network.generative[0].weight, network.layers[0].weight.numpy().T, atol=0.01)
    reference_classifier = fit_model(
        nn.Sequential(nn.Flatten(), nn.Dense(10), seed=0), Y, loss="cross_entropy"
    )
    labels = np.arange(200) % 10
    assert (
        reference_classifier.predict_classes(network.sample(200, label=labels.astype(str), steps=200))
        == labels
    ).mean() > 0.7
    assert (
        fit_model(network.classifier(), Y.astype(str), loss="cross_entropy").predict_classes(X)
        == Y.astype(str)
    ).mean() > 0.97


def test_up_down_needs_no_labels():
    network = fit_model(nn.DeepBeliefNetwork([60, 60, 60], seed=0), epochs=10)
    before = compute_reconstruction_error(network, X_TEST)
    network.up_down(X, epochs=60, **QUIET)
    assert compute_reconstruction_error(network, X_TEST) < before
    assert network.transform(X_TEST).shape == (360, 60)
    assert_allclose(network.sample(500, steps=100).mean(axis=0), X.mean(axis=0), atol=0.2)
    assert_allclose(network.unrolled().predict(X), network.reconstruct(X), atol=1e-5)
    for call in (lambda: network.sample(1, label=3), lambda: network.predict_classes(X), network.classifier):
        with pytest.raises(ValueError, match="no label units"):
            call()


def test_failed_up_down_unties_no_weights_and_adds_no_labels():
    network = fit_model(nn.DeepBeliefNetwork([6, 6], seed=0), epochs=1)
    before = network.state_dict()
    with pytest.raises(ValueError, match=r"must be in \[0, 1\]"):
        network.up_down(X * 16, Y)
    assert_same_weights(network, before)


def test_invalid_belief_network_calls_raise_descriptive_errors(pretrained_network):
    with pytest.raises(ValueError, match="needs y"):
        pretrained_network.up_down(X)
    with pytest.raises(ValueError, match="label must be one of"):
        pretrained_network.sample(2, label=3)
    with pytest.raises(ValueError, match="call fit first"):
        nn.DeepBeliefNetwork([5]).up_down(X)


@pytest.mark.parametrize("stop_epoch", [2, 4, 6])
def test_interrupted_greedy_fit_resumes_from_its_checkpoint(stop_epoch, tmp_path):
    def train_network(model, *callbacks):
        optimizer = nn.SGD(nn.CosineDecay(0.1, epochs=4), momentum=0.5)
        return fit_model(model, Y, epochs=4 - model.epochs_trained, optimizer=optimizer, callbacks=callbacks)

    with pytest.raises(ZeroDivisionError):
        train_network(
            nn.DeepBeliefNetwork([9, 9], seed=0),
            nn.Checkpoint(tmp_path / "a"),
            EpochCallback(lambda _, n: 1 / (n - stop_epoch) > 1),
        )
    resumed = train_network(nn.load(tmp_path / "a"))
    assert resumed.stage_epochs == {0: 4, 1: 4}
    assert_same_weights(resumed, train_network(nn.DeepBeliefNetwork([9, 9], seed=0)))


def test_callbacks_monitor_each_stage_separately(tmp_path):
    callbacks = [nn.Checkpoint(tmp_path / "a", monitor="loss"), nn.CSVLog(tmp_path / "log")]
    stack = fit_model(nn.Stack(nn.RBM(64), nn.Autoencoder(20), seed=0), epochs=3, callbacks=callbacks)
    assert_same_weights(nn.load(tmp_path / "a"), stack)
    stopping = nn.EarlyStopping(monitor="val_accuracy", patience=2)
    history = nn.DeepBeliefNetwork([30, 30], seed=0).fit(
        X, Y, epochs=6, validation=0.1, metrics=["accuracy"], callbacks=[stopping], **QUIET
    )
    assert np.isnan(history["0/val_accuracy"]).tolist() == [True] * 6
    assert np.isfinite(history["1/val_accuracy"]).all()


def test_failed_or_zero_epoch_fit_keeps_fine_tuned_weights(pretrained_network):
    network = copy.deepcopy(pretrained_network)
    network.up_down(X, Y.astype(str), **QUIET)
    before = network.state_dict()
    with pytest.raises(ValueError, match="needs y"):
        network.fit(X)
    network.fit(X, Y.astype(str), epochs=0)
    assert_same_weights(network, before)
    assert network.unrolled().classes is network.classifier(2).classes is None


def test_autoencoder_rejects_targets_that_differ_from_x():
    with pytest.raises(ValueError, match="corruption="):
        nn.Autoencoder(4).fit(X * 0.5, X)


def enumerate_states(count):
    return np.array(list(itertools.product((0.0, 1.0), repeat=count)))


def compute_state_probabilities(means, states):
    """Return the probability of each of `states`, for each row of Bernoulli `means`."""
    return np.where(states, means[:, None], 1 - means[:, None]).prod(axis=2)


def test_small_network_matches_exact_enumeration():
    x, y = enumerate_states(3)[[1, 2, 7, 4]], np.array([0, 1, 1, 0])
    network = nn.DeepBeliefNetwork([2, 3], steps=30, seed=0)
    network.fit(x, y, epochs=0)
    network.up_down(x, y, epochs=0)
    state = {
        name: generate_normal(*values.shape, seed=index) / 2
        for index, (name, values) in enumerate(network.state_dict().items())
    }
    network.load_state_dict(state)
    middle_states, top_states = enumerate_states(2), enumerate_states(3)
    preactivation = (middle_states @ state["layers.1.weight"] + state["layers.1.hidden_bias"])[
        :, None
    ] + state["labels.weight"]
    negative_energy = (
        logsumexp(preactivation @ top_states.T, axis=2)
        + (middle_states @ state["layers.1.visible_bias"])[:, None]
        + state["labels.bias"]
    )

    def compute_hidden_means(visible):
        return expit(visible @ state["layers.0.weight"] + state["layers.0.hidden_bias"])

    mean_field_preactivation = (
        compute_hidden_means(x) @ state["layers.1.weight"] + state["layers.1.hidden_bias"]
    )[:, None] + state["labels.weight"]
    assert_allclose(
        network.predict_proba(x),
        softmax(logsumexp(mean_field_preactivation @ top_states.T, axis=2) + state["labels.bias"], axis=1),
        atol=1e-5,
    )
    visible_means = expit(middle_states @ state["generative.0.weight"] + state["generative.0.bias"])
    assert_allclose(
        network.sample(40_000, label=1, steps=30).mean(0),
        softmax(negative_energy[:, 1]) @ visible_means,
        atol=0.005,
    )

    network.up_down(
        np.tile(x, (25_000, 1)), np.tile(y, 25_000), batch_size=100_000, optimizer=nn.SGD(1.0), **QUIET
    )
    update = {name: values - state[name] for name, values in network.state_dict().items()}
    wake_probabilities, sleep_probabilities = (
        compute_state_probabilities(compute_hidden_means(x), middle_states) / len(x),
        softmax(negative_energy),
    )
    assert_allclose(
        update["generative.0.weight"],
        np.einsum("rs,si,rsj->ij", wake_probabilities, middle_states, x[:, None] - visible_means),
        atol=0.006,
    )
    assert_allclose(
        update["layers.0.weight"],
        visible_means.T * sleep_probabilities.sum(1) @ (middle_states - compute_hidden_means(visible_means)),
        atol=0.01,
    )
    joint = wake_probabilities.T @ np.eye(2)[y] - sleep_probabilities
    assert_allclose(
        update["layers.1.weight"],
        np.einsum("sl,si,slj->ij", joint, middle_states, expit(preactivation)),
        atol=0.01,
    )
    assert_allclose(update["labels.weight"], np.einsum("sl,slj->lj", joint, expit(preactivation)), atol=0.01)
    assert_array_equal(update["layers.0.visible_bias"], 0)
