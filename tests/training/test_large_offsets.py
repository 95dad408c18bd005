"""64-bit values far from zero are centred before they are rounded to float32."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import mean_absolute_error, r2_score

import fastnn as nn
from tiny import LambdaLayer, create_fitted_model, generate_normal

RAMP = np.arange(300)[:, None]


def fit_statistics(x, *layers):
    model = nn.Sequential(
        *layers, nn.Normalize(), nn.GlobalAvgPool() if isinstance(x, list) else nn.Tanh(), nn.Dense(1)
    )
    return create_fitted_model(x, np.zeros(len(x)), model, loss="mse", epochs=0)


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"),
    [
        (1_700_000_000, 1, np.int32),
        (1_700_000_000, 1, ">f8"),
        (1_700_000_000 * 10**9, 10**6, np.int64),
        (2**63, 10**7, np.uint64),
        (-48.85, 1e-7, np.float64),
    ],
)
def test_normalize_matches_float64(offset, scale, dtype, tmp_path):
    x = (np.array(offset, dtype) + (RAMP * scale).astype(dtype)).astype(dtype)
    expected = (RAMP - RAMP.mean()) / RAMP.std()
    fit_statistics(x).save(tmp_path / "model")
    model = nn.load(tmp_path / "model")
    assert_allclose(model.predict(x, layer=0), expected, atol=1e-4)
    assert_allclose(model[0](x), expected, atol=1e-4)
    for _ in range(3):  # later calls could take the native fast path
        assert_allclose(model.predict(x), model[2](np.tanh(expected)), atol=1e-3)


def test_normalize_keeps_precision_through_slices_and_sequences():
    rows = [np.hstack([chunk, 1.7e9 + chunk]) for chunk in np.split(RAMP, [100, 130])]
    model = fit_statistics(rows, LambdaLayer(lambda x: x[..., 1:]))
    assert_allclose(np.vstack(model.predict(rows, layer=1)), (RAMP - RAMP.mean()) / RAMP.std(), atol=1e-4)


@pytest.mark.parametrize("values", [[0.3, 0.1 + 0.2], [np.float32(0.3), np.nextafter(np.float32(0.3), 1)]])
def test_rounding_noise_is_not_amplified(values):
    x = np.resize(np.array(values, np.float64), (40, 1))
    assert_allclose(fit_statistics(x).predict(x, layer=0), 0, atol=1e-6)


def test_assigned_mean_replaces_float64_mean():
    model = fit_statistics(1.7e9 + RAMP)
    model[0].mean.assign([0])
    model[0].variance.assign([1])
    assert_array_equal(model.predict(RAMP, layer=0), RAMP)


def test_scale_targets_predicts_and_scores_in_float64():
    x = generate_normal(200, 1)
    y = 1.7e9 + 50 * x.astype(np.float64)
    model = nn.Sequential(nn.Dense(1), nn.ScaleTargets(), seed=0)
    create_fitted_model(x, y, model, loss="mse", optimizer=nn.SGD(0.05), epochs=8, metrics=["mae", "r2"])
    predicted, scores = model.predict(x), model.evaluate(x, y)
    assert abs(predicted - y).max() < 2
    assert scores["mae"] == pytest.approx(mean_absolute_error(y, predicted), abs=1e-4)
    assert scores["r2"] == pytest.approx(r2_score(y, predicted), abs=1e-6)


def test_small_targets_keep_float32():
    x = generate_normal(40, 1)
    model = create_fitted_model(
        x, 100.1 + x.astype(np.float64), nn.Sequential(nn.Dense(1), nn.ScaleTargets()), loss="mse"
    )
    assert model.predict(x).dtype == np.float32


@pytest.mark.parametrize("batch_size", [7, None])
def test_metrics_use_unrounded_targets(batch_size):
    x = generate_normal(200, 2)
    y = 1.7e9 + 50 * x.astype(np.float64)
    model = nn.Sequential(nn.Rescale(50, offset=1.7e9))
    scores = model.evaluate(x, y, loss="mse", metrics=["mae", "r2"], batch_size=batch_size)
    predicted = model.predict(x).astype(np.float64)
    assert scores["mae"] == pytest.approx(mean_absolute_error(y, predicted), rel=1e-5)
    assert scores["r2"] == pytest.approx(r2_score(y, predicted), abs=1e-5)


def test_first_fit_trains_on_centred_values():
    x = 1.7e9 + RAMP[:100]
    model = nn.Sequential(nn.Normalize(), nn.Dense(1), nn.ScaleTargets(), seed=0)
    create_fitted_model(x, x, model, loss="mse", optimizer=nn.SGD(0.2), epochs=20)
    assert_allclose(model.predict(x), x, rtol=0, atol=1e-3)


def test_sparse_input_is_centred_like_dense_input():
    x = 1.7e9 + np.hstack([RAMP, -RAMP])
    model = fit_statistics(x)
    assert_array_equal(model.predict(scipy.sparse.csr_array(x)), model.predict(x))
