"""With `micro_batch_size`, training equals that on whole batches."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from fastnn.execution.runs import Run
from tiny import (
    LambdaLayer,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    generate_sequences,
    save_and_reload,
)

X, Y = create_tabular_data(43)


def assert_matches_whole_batches(model, x, y=None, micro_batch_size=3, skipped_names=(), **options):
    options = {"epochs": 2, "batch_size": 10, "optimizer": nn.SGD(0.1, momentum=0.9)} | options
    reference = copy.deepcopy(model)
    expected = fit_quietly(reference, x, y, **copy.deepcopy(options))
    history = fit_quietly(model, x, y, micro_batch_size=micro_batch_size, **options)
    assert list(history) == list(expected)
    for name in expected.keys() - skipped_names:
        assert_allclose(history[name], expected[name], rtol=2e-5, err_msg=name)
    assert_same_weights(model, reference, 5e-6)


@pytest.mark.parametrize("micro_batch_size", [1, 3, 5, 9, 10, 99])
def test_any_micro_batch_size(micro_batch_size):
    options = {"metrics": ["accuracy", "roc_auc"], "validation": (X, Y)}
    assert_matches_whole_batches(create_mlp(), X, Y, micro_batch_size, **options)


def test_weights_penalties_clipping_schedule_norms_and_average():
    assert_matches_whole_batches(
        nn.Sequential(nn.Normalize(), nn.Dense(8, penalty=nn.Penalty(l1=0.01, l2=0.1)), nn.Dense(3), seed=0),
        X,
        Y,
        optimizer=nn.SGD(nn.OneCycle(0.1, epochs=2), clip_norm=0.5, gradient_noise=1e-3),
        sample_weight=np.abs(generate_normal(43)) * (np.arange(43) % 10 > 3),
        class_weight="balanced",
        shuffle=False,
        callbacks=[nn.GradientNorms()],
        ema_decay=0.7,
    )


def test_muon_with_groups():
    optimizer = nn.Muon(0.02, groups=[nn.ParameterGroup("*.bias", learning_rate_scale=0.1)])
    assert_matches_whole_batches(create_mlp(), X, Y, optimizer=optimizer)


@pytest.mark.parametrize("has_second_term", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_rows_with_different_target_counts(has_second_term, is_ragged):
    x = generate_sequences([1, 9, 2, 7, 3, 3, 12, 1, 5, 2, 4, 6] if is_ragged else [5] * 12, 3)
    y = [np.where((row[:, 0] > 0) | (index < 4), -1, row.argmax(axis=1)) for index, row in enumerate(x)]
    layers = [nn.GRU(4, return_sequences=True), *[nn.ActivityPenalty(l2=0.1)] * has_second_term, nn.Dense(3)]
    options = {"loss": nn.CrossEntropy(ignore_label=-1), "shuffle": False}
    if has_second_term and is_ragged:  # the log weighs the penalty of each pass by its rows, not its steps
        options["skipped_names"] = "penalty", "loss"
    assert_matches_whole_batches(nn.Sequential(*layers, seed=0), x, y, **options)


def test_batches_of_an_iterable_are_split():
    def generate_batches():
        return ((X[start:end], Y[start:end]) for start, end in ((0, 2), (2, 30), (30, 43)))

    assert_matches_whole_batches(create_mlp(), generate_batches)


def test_train_on_batch():
    model, reference, options = create_mlp(), create_mlp(), {"loss": "cross_entropy", "metrics": "accuracy"}
    logs = model.train_on_batch(X, Y, optimizer=nn.SGD(0.1), micro_batch_size=8, **options)
    assert logs == pytest.approx(reference.train_on_batch(X, Y, optimizer=nn.SGD(0.1), **options))
    assert_same_weights(model, reference, 1e-6)


def test_no_pass_takes_more_rows_than_a_micro_batch(monkeypatch):
    def record_size(run, *arguments, **options):
        sizes.add(run.batch_size)
        return execute_steps(run, *arguments, **options)

    sizes, execute_steps = set(), Run.execute_steps
    monkeypatch.setattr(Run, "execute_steps", record_size)
    fit_quietly(create_mlp(), X, Y, batch_size=43, micro_batch_size=20, validation=(X, Y))
    assert sizes == {15, 14, 20}


def test_batch_norm_counts_each_micro_batch_once():
    model = nn.Sequential(nn.Dense(4), nn.BatchNorm(), nn.ActivityPenalty(l2=0.1), nn.Dense(3), seed=0)
    fit_quietly(model, X, Y, batch_size=43, micro_batch_size=15)
    assert model[1].batches.numpy() == 3


def test_micro_batches_and_steps_draw_different_random_numbers():
    def record_outputs(targets, outputs):
        draws[:] = outputs.ravel()
        return 0

    draws = []
    model = nn.Sequential(nn.Dense(1), LambdaLayer(lambda x: 0 * x + nn.ops.random_normal(x.shape)), seed=0)
    fit_quietly(model, X, X[:, 0], loss="mse", batch_size=10, micro_batch_size=3, metrics=[record_outputs])
    assert len(set(draws)) == 43


def test_saved_model_continues_bit_identically(tmp_path):
    options = {"batch_size": 10, "micro_batch_size": 4}
    expected = create_fitted_model(X, Y, create_mlp(dropout=0.3), epochs=4, **options)
    model = save_and_reload(create_fitted_model(X, Y, create_mlp(dropout=0.3), epochs=2, **options), tmp_path)
    assert_same_weights(create_fitted_model(X, Y, model, epochs=2, **options), expected)


def test_divergence_restores_the_weights():
    model = create_fitted_model(X, Y)
    with pytest.raises(nn.DivergenceError):
        fit_quietly(model, X, Y, optimizer=nn.SGD(1e38, weight_decay=10), micro_batch_size=4)
    assert_same_weights(model, create_fitted_model(X, Y))


def test_invalid_uses_are_rejected():
    with pytest.raises(ValueError, match="micro_batch_size must be at least 1"):
        fit_quietly(create_mlp(), X, Y, micro_batch_size=0)
    with pytest.raises(ValueError, match="micro_batch_size=2 is incompatible with a stateful"):
        fit_quietly(
            nn.Sequential(nn.GRU(3, stateful=True)), X[..., None], Y, shuffle=False, micro_batch_size=2
        )
    for model, y in (nn.RBM(3), None), (nn.Perceptron(), Y):
        with pytest.raises(ValueError, match="computes its own updates"):
            model.fit(X > 0, y, micro_batch_size=2)
