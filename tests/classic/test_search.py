"""Random restarts, gradient noise and the genetic algorithm."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    save_and_reload,
)

X, Y = create_tabular_data()
PAIRS, XOR = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0]


def run_restarts(**options):
    settings = {"loss": "cross_entropy", "restarts": 4, "seed": 0, "verbose": False, **options}
    return nn.random_restarts(lambda seed: create_mlp(seed=seed), X, Y, **settings)


@pytest.mark.parametrize(("monitor", "select_best"), [(None, min), ("val_accuracy", max)])
def test_restarts_select_the_best_run_by_its_final_weights(monitor, select_best):
    validation = X[:20] + 1, Y[20:]
    options = {"validation": validation, "metrics": ["accuracy"], "epochs": 6, "optimizer": nn.Adam(0.05)}
    model, history, scores = run_restarts(monitor=monitor, callbacks=[nn.EarlyStopping()], **options)
    assert len(set(scores)) > 1
    assert model.evaluate(*validation)[(monitor or "val_loss")[4:]] == select_best(scores)
    rerun_model = create_mlp(seed=model.seed)
    assert fit_quietly(rerun_model, X, Y, callbacks=[nn.EarlyStopping()], **options) == history
    assert run_restarts(monitor=monitor, callbacks=[nn.EarlyStopping()], **options).scores == scores


def test_restarts_skip_diverged_runs():
    scales = iter([1e30, 1, 1e30])
    options = {"loss": "mse", "optimizer": nn.SGD(0.1), "verbose": False}
    result = nn.random_restarts(
        lambda seed: nn.Sequential(nn.Rescale(next(scales)), nn.Dense(1), seed=seed),
        X,
        Y,
        restarts=3,
        **options,
    )
    assert np.isnan(result.scores).tolist() == [True, False, True]
    with pytest.raises(nn.DivergenceError, match="all 10 runs"):
        nn.random_restarts(lambda seed: nn.Sequential(nn.Dense(1), seed=seed), X * 1e30, Y, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"validation": 0.2}, "validation=0.2 would hold out different rows"), ({"monitor": "f1"}, "logs only")],
)
def test_incomparable_restarts_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        run_restarts(**options)


def test_runs_share_no_optimizer_and_no_layers():
    halve_learning_rate = EpochCallback(
        lambda model, _: setattr(model.optimizer, "learning_rate", model.optimizer.learning_rate / 2)
    )
    assert (
        run_restarts(optimizer=nn.SGD(1.0), callbacks=[halve_learning_rate]).model.optimizer.learning_rate
        == 0.5
    )
    layer = nn.Dense(3)
    for build in (lambda seed: nn.Sequential(layer, seed=seed), lambda _: create_mlp()):
        with pytest.raises(TypeError, match="new layers, with the seed"):
            nn.random_restarts(build, X, Y, loss="cross_entropy")
    result = nn.random_restarts(lambda seed: nn.DeepBeliefNetwork([3, 3], seed=seed), X > 0, restarts=2)
    assert min(result.scores) == result.history["1/loss"][-1]


def test_gradient_noise_has_the_annealed_variance():
    model = nn.Sequential(nn.Dense(300, bias=False), seed=0)
    x, y = np.zeros((1, 300)), np.zeros((1, 300))  # so that the gradient itself is zero
    model.fit(x, y, loss="mse", optimizer=nn.SGD(0.5, gradient_noise=0.3), epochs=0)
    weight_changes = []
    for update in range(1, 11):
        before = model[0].weight.numpy()
        model.train_on_batch(x, y)
        weight_changes.append((model[0].weight.numpy() - before).ravel())
        assert weight_changes[-1].var() == pytest.approx(0.25 * 0.3 / update**0.55, rel=0.02)
    assert_allclose(np.corrcoef(weight_changes), np.eye(10), atol=0.02)


@pytest.mark.parametrize("optimizer_class", [nn.SGD, nn.Adam, nn.AdamW, nn.RMSprop, nn.Adagrad])
def test_gradient_noise_is_reproducible_across_save_and_load(optimizer_class, tmp_path):
    model = save_and_reload(
        create_fitted_model(X, Y, optimizer=optimizer_class(0.01, gradient_noise=0.1)), tmp_path
    )
    assert_same_weights(
        create_fitted_model(X, Y, model),
        create_fitted_model(X, Y, optimizer=optimizer_class(0.01, gradient_noise=0.1), epochs=2),
    )
    assert not np.allclose(
        model[0].weight,
        create_fitted_model(X, Y, optimizer=optimizer_class(0.01), epochs=2)[0].weight,
        atol=1e-3,
    )


def test_evolution_solves_xor_with_a_non_differentiable_fitness():
    def evolve_xor_model():
        model = nn.Sequential(nn.Dense(2), nn.Tanh(), nn.Dense(1), seed=0)
        return model, nn.evolve(
            model, lambda m: ((m.predict(PAIRS)[:, 0] > 0) == XOR).sum(), target=4, verbose=False
        )

    model, history = evolve_xor_model()
    assert (model.predict(PAIRS)[:, 0] > 0).tolist() == XOR
    assert history["best_fitness"].count(4) == 1
    assert_same_weights(evolve_xor_model()[0], model)


def test_best_fitness_is_monotonic_and_frozen_layers_are_unchanged(capsys):
    model = create_fitted_model(X, Y)
    model[0].frozen = True
    frozen_state, initial_loss = model[0].state_dict(), model.evaluate(X, Y)["loss"]
    best_fitness = nn.evolve(model, lambda m: -m.evaluate(X, Y)["loss"], generations=25, population=20)[
        "best_fitness"
    ]
    assert best_fitness == sorted(best_fitness)
    assert model.evaluate(X, Y)["loss"] == -best_fitness[-1] < initial_loss / 2
    assert_same_weights(model[0], frozen_state)
    assert "generation 25/25  best_fitness" in capsys.readouterr().err


def test_interrupted_evolution_keeps_the_best_weights():
    model, calls, scores = create_fitted_model(X, Y), itertools.count(), []

    def compute_fitness(model):
        if next(calls) == 70:
            raise KeyboardInterrupt
        scores.append(-model.evaluate(X, Y)["loss"] if len(scores) % 7 != 3 else np.nan)
        return scores[-1]

    with pytest.raises(KeyboardInterrupt):
        nn.evolve(model, compute_fitness, verbose=False)
    assert -model.evaluate(X, Y)["loss"] == np.nanmax(scores)
    with pytest.raises(TypeError, match="must return one number"):
        nn.evolve(model, lambda model: model.evaluate(X, Y))
