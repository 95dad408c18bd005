"""Compares an RBM that is small enough to enumerate with its exact distribution."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp, softmax

import fastnn as nn
from tiny import generate_normal

VISIBLE, HIDDEN = (np.array(list(itertools.product((0.0, 1.0), repeat=count))) for count in (4, 3))
WEIGHT, VISIBLE_BIAS, HIDDEN_BIAS = (
    generate_normal(4, 3),
    generate_normal(4, seed=1) / 2,
    generate_normal(3, seed=2) / 2,
)
DATA = VISIBLE[[1, 3, 3, 6, 12, 15, 15, 15]]
# The negative energy of each pair of states.
NEGATIVE_ENERGY = VISIBLE @ WEIGHT @ HIDDEN.T + (VISIBLE @ VISIBLE_BIAS)[:, None] + HIDDEN @ HIDDEN_BIAS
EXACT_PROBABILITIES = softmax(logsumexp(NEGATIVE_ENERGY, axis=1))


def create_small_rbm(**options):
    rbm = nn.RBM(3, seed=0, **options)
    rbm.transform(VISIBLE)
    parameters = {"weight": WEIGHT, "visible_bias": VISIBLE_BIAS, "hidden_bias": HIDDEN_BIAS}
    rbm.load_state_dict(rbm.state_dict() | parameters)
    return rbm


def compute_frequencies(states):
    return np.bincount((states @ [8, 4, 2, 1]).astype(int), minlength=16) / len(states)


def compute_statistics(visible, weights):
    hidden = expit(visible @ WEIGHT + HIDDEN_BIAS)
    return {
        "weight": visible.T * weights @ hidden,
        "hidden_bias": weights @ hidden,
        "visible_bias": weights @ visible,
    }


def measure_update(rbm, x, optimizer=None):
    before = rbm.state_dict()
    rbm.train_on_batch(x, optimizer=optimizer or nn.SGD(1.0))
    return {name: values - before[name] for name, values in rbm.state_dict().items()}


def assert_contrastive_update(update, model_frequencies):
    data, model = (
        compute_statistics(VISIBLE, compute_frequencies(DATA)),
        compute_statistics(VISIBLE, model_frequencies),
    )
    for name, expected in data.items():
        assert_allclose(update[name], expected - model[name], atol=0.006, err_msg=name)


def test_conditionals_free_energy_and_pseudo_likelihood_are_exact():
    rbm, free_energy = create_small_rbm(), -logsumexp(NEGATIVE_ENERGY, axis=1)
    assert_allclose(rbm.transform(VISIBLE), softmax(NEGATIVE_ENERGY, axis=1) @ HIDDEN, atol=1e-6)
    assert_allclose(
        rbm.reconstruct(VISIBLE), expit(rbm.transform(VISIBLE) @ WEIGHT.T + VISIBLE_BIAS), atol=1e-6
    )
    assert_allclose(rbm.free_energy(VISIBLE), free_energy, atol=1e-5)
    flipped = EXACT_PROBABILITIES[np.arange(16)[:, None] ^ [1, 2, 4, 8]]
    assert_allclose(
        rbm.pseudo_likelihood(VISIBLE),
        np.log(EXACT_PROBABILITIES[:, None] / (EXACT_PROBABILITIES[:, None] + flipped)).sum(1),
        atol=1e-5,
    )


def compute_transition_matrix():
    return softmax(NEGATIVE_ENERGY, axis=1) @ softmax(NEGATIVE_ENERGY, axis=0).T


@pytest.mark.parametrize("steps", [1, 2, 60])
def test_gibbs_steps_follow_the_exact_chain(steps):
    samples = create_small_rbm().gibbs(np.tile(VISIBLE[5], (50_000, 1)), steps)
    assert_allclose(
        compute_frequencies(samples),
        np.linalg.matrix_power(compute_transition_matrix(), steps)[5],
        atol=0.007,
    )


def test_samples_follow_the_exact_distribution_and_differ_between_calls():
    rbm = create_small_rbm()
    samples = rbm.sample(50_000, steps=60)
    assert_allclose(compute_frequencies(samples), EXACT_PROBABILITIES, atol=0.007)
    assert not np.array_equal(rbm.sample(50_000, steps=60), samples)
    assert_array_equal(create_small_rbm().sample(50_000, steps=60), samples)
    assert_allclose(
        rbm.sample(50_000, steps=60, means=True).mean(axis=0), EXACT_PROBABILITIES @ VISIBLE, atol=0.007
    )


@pytest.mark.parametrize("steps", [1, 3])
def test_contrastive_divergence_has_its_exact_expectation(steps):
    update = measure_update(create_small_rbm(steps=steps), np.tile(DATA, (12_500, 1)))
    assert_contrastive_update(
        update, compute_frequencies(DATA) @ np.linalg.matrix_power(compute_transition_matrix(), steps)
    )


def test_long_chain_estimates_the_likelihood_gradient():
    assert_contrastive_update(
        measure_update(create_small_rbm(steps=40), np.tile(DATA, (12_500, 1))), EXACT_PROBABILITIES
    )


def test_persistent_chains_estimate_the_likelihood_gradient_in_one_step():
    rbm = create_small_rbm(persistent=True, chains=100_000)
    rbm.fit(DATA, optimizer=nn.SGD(0.0), epochs=40, verbose=False)
    chains = rbm.chain_states.numpy()
    rbm.evaluate(DATA)
    assert_array_equal(rbm.chain_states, chains)
    assert_contrastive_update(measure_update(rbm, DATA), EXACT_PROBABILITIES)


@pytest.mark.parametrize("options", [{"steps": 5}, {"persistent": True}], ids=str)
def test_training_approaches_the_distribution_of_the_data(options):
    rbm = nn.RBM(12, initializer="he", seed=0, **options)
    data = np.vstack([DATA, DATA, DATA, VISIBLE])  # includes every state, so that the chain mixes
    rbm.fit(
        np.tile(data, (80, 1)),
        optimizer=nn.SGD(nn.CosineDecay(0.15, epochs=300), momentum=0.5),
        epochs=300,
        verbose=False,
    )
    assert_allclose(softmax(-rbm.free_energy(VISIBLE)), compute_frequencies(data), atol=0.02)


def test_gaussian_visible_units_have_their_exact_mixture_and_gradient():
    rbm = create_small_rbm(visible_units="gaussian", steps=200)
    rbm.weight.assign(weight := WEIGHT / 2)
    centers = HIDDEN @ weight.T + VISIBLE_BIAS
    mixture = softmax(HIDDEN @ HIDDEN_BIAS + (centers**2).sum(axis=1) / 2)
    x = generate_normal(20_000, 4) * 2
    density = logsumexp(-((x[:, None] - centers) ** 2).sum(axis=2) / 2, b=mixture, axis=1)
    assert np.ptp(rbm.free_energy(x) + density) < 1e-3
    samples = rbm.sample(50_000, steps=200)
    assert_allclose(np.cov(samples.T), np.eye(4) + np.cov(centers.T, aweights=mixture, ddof=0), atol=0.05)
    expected = x.T @ rbm.transform(x) / len(x) - centers.T * mixture @ HIDDEN
    assert_allclose(measure_update(rbm, x)["weight"], expected, atol=0.04)


def test_gaussian_hidden_units_have_their_exact_marginal():
    rbm = create_small_rbm(hidden_units="gaussian")
    rbm.weight.assign(WEIGHT / 2)
    exact = softmax(VISIBLE @ VISIBLE_BIAS + ((VISIBLE @ WEIGHT / 2 + HIDDEN_BIAS) ** 2).sum(axis=1) / 2)
    assert_allclose(softmax(-rbm.free_energy(VISIBLE)), exact, atol=1e-5)
    assert_allclose(compute_frequencies(rbm.sample(50_000, steps=100)), exact, atol=0.01)


@pytest.mark.parametrize("optimizer", [nn.SGD(1.0), nn.SGD(1.0, clip_value=100)], ids=["fused", "clipped"])
def test_penalty_decays_weights_and_not_biases(optimizer):
    plain, decayed = (
        measure_update(create_small_rbm(penalty=penalty), DATA, optimizer) for penalty in (None, nn.L2(0.05))
    )
    assert_allclose(decayed["weight"] - plain["weight"], -0.1 * WEIGHT, atol=1e-6)
    assert_array_equal(decayed["hidden_bias"], plain["hidden_bias"])


def test_mean_activation_approaches_the_sparsity_target():
    (x, _), _ = nn.datasets.digits()
    means = []
    for sparsity in (None, 0.1):
        rbm = nn.RBM(50, sparsity=sparsity, sparsity_cost=1.0, seed=0)
        rbm.fit(x / 16, epochs=30, verbose=False)
        means.append(rbm.transform(x / 16).mean())
    assert means[0] > 0.25
    assert means[1] == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("value", [-0.01, 1.01, 255])
@pytest.mark.parametrize("method", ["fit", "transform", "reconstruct", "free_energy", "gibbs", "evaluate"])
def test_bernoulli_units_reject_values_outside_0_and_1(method, value):
    x = VISIBLE.copy()
    x[9, 2] = value
    with pytest.raises(ValueError, match=rf"must be in \[0, 1\], but row 9 has {value}.* at \[2\].*gaussian"):
        getattr(rbm := create_small_rbm(), method)(x)
    assert_array_equal(rbm.weight, WEIGHT)
    assert rbm.transform(VISIBLE.astype(np.float32) * np.float32(1 + 2e-7)).shape == (16, 3)
