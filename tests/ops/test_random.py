import numpy as np
import pytest
from scipy import stats

import fastnn as nn
from checking import generate_normal_arrays, run_on_each_thread_count
from fastnn import ops
from tiny import LambdaLayer


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_preserves_mean_with_independent_samples(rate):
    output = ops.dropout(np.ones((400, 501)), rate, training=True)
    np.testing.assert_allclose(np.unique(output), [0, 1 / (1 - rate)], rtol=1e-6)
    assert output.mean() == pytest.approx(1, abs=0.05)
    for first, second in (
        (output[1:], output[:-1]),
        (output[:, 1:], output[:, :-1]),
        (output[:, 16:], output[:, :-16]),
    ):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


def test_dropout_gradient_uses_the_same_mask():
    (x,) = generate_normal_arrays((9, 37))
    value, gradient = nn.value_and_grad(lambda x: ops.sum(ops.dropout(x, 0.4, training=True)))(x)
    assert 0 < np.count_nonzero(gradient) < x.size
    assert value == pytest.approx((gradient * x).sum(), abs=1e-3)


def test_dropout_is_independent_of_thread_count():
    x, y = generate_normal_arrays((50, 37), (50, 3))

    def train_model():
        model = nn.Sequential(nn.Dense(21), nn.Dropout(0.5), nn.Dense(3), seed=0)
        model.fit(x, y, loss="mse", verbose=False)
        return list(model.state_dict().values())

    assert run_on_each_thread_count(train_model)


def run_random_op(function, x, seed=0):
    """Return the training output of `function`, and its gradient for an upstream equal to that output."""

    def compute_half_squared_norm(x):
        y = function(x)
        return ops.sum(y * y) / 2, y

    def compute_output_and_gradient():
        (_, y), gradient = nn.value_and_grad(compute_half_squared_norm, training=True, seed=seed)(x)
        return y, gradient

    return run_on_each_thread_count(compute_output_and_gradient)


def test_noise_is_normal_and_independent():
    y, gradient = run_random_op(lambda x: ops.gaussian_noise(x, 3), np.ones((300, 203)))
    assert stats.kstest((y.ravel() - 1) / 3, "norm").pvalue > 0.01
    np.testing.assert_array_equal(gradient, y)
    for lag in (1, 4, 8, 16):
        assert abs(np.corrcoef(np.abs(y - 1)[:, lag:].ravel(), np.abs(y - 1)[:, :-lag].ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("channels", [1, 3, 19])
def test_crop_offsets_are_uniformly_distributed(channels):
    (x,) = generate_normal_arrays((900, 5, 4, channels))
    y, gradient = run_random_op(lambda x: ops.random_crop(x, (4, 4), padding=(1, 1)), x)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (4, 4), (1, 2)
    )
    matches = (np.moveaxis(windows, 3, -1) == y[:, None, None]).all(axis=(3, 4, 5))
    assert (matches.sum(axis=(1, 2)) == 1).all()
    assert stats.chisquare(matches.sum(axis=0).ravel()).pvalue > 0.01
    np.testing.assert_array_equal(gradient, x * np.array([np.isin(*pair) for pair in zip(x, y, strict=True)]))


@pytest.mark.parametrize("channels", [1, 3, 19])
@pytest.mark.parametrize("vertical", [False, True])
def test_flips_are_uniformly_distributed(channels, vertical):
    (x,) = generate_normal_arrays((400, 3, 5, channels))
    y, gradient = run_random_op(lambda x: ops.random_flip(x, vertical=vertical), x)
    counts = [
        (np.flip(x, axes) == y).all(axis=(1, 2, 3)).sum() for axes in [(), 2, 1, (1, 2)][: 2 + 2 * vertical]
    ]
    assert sum(counts) == len(x)
    assert stats.chisquare(counts).pvalue > 0.001
    np.testing.assert_array_equal(gradient, x)


def test_random_layers_are_deterministic_in_inference():
    (x,) = generate_normal_arrays((3, 6, 7, 2))
    for layer in (nn.GaussianNoise(1), nn.RandomFlip(), nn.RandomCrop(padding=2)):
        np.testing.assert_array_equal(layer(x), x)
    np.testing.assert_array_equal(nn.RandomCrop((4, 3))(x), x[:, 1:5, 2:5])
    layer = nn.DropConnect(4, 0.5)
    np.testing.assert_array_equal(layer(x), ops.dense(x, layer.weight))


def test_drop_connect_drops_weights_and_not_units():
    y, _ = run_random_op(nn.DropConnect(200, 0.25, initializer=lambda _, shape: np.ones(shape)), np.eye(100))
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert y.any(axis=0).all()


def test_each_call_draws_new_reproducible_samples():
    def draw_samples():
        function = nn.value_and_grad(lambda x: ops.sum(x * ops.random_normal(x.shape)), seed=4)
        return [function(np.ones(5))[1] for _ in "ab"]

    np.testing.assert_array_equal(first := draw_samples(), draw_samples())
    assert not np.array_equal(*first)


def test_bernoulli_matches_probabilities_and_propagates_nan():
    probabilities = np.array([0, 1e-3, 0.1, 0.5, 0.9, 1, np.nan] * 3, np.float32)

    def draw_samples():
        model = nn.Sequential(LambdaLayer(nn.ops.bernoulli), seed=0)  # each `predict` advances its generator
        return [model.predict(np.tile(probabilities, (40_000, 1)))]

    (samples,) = run_on_each_thread_count(draw_samples)
    assert set(np.unique(samples[:, :6])) == {0, 1}
    assert (samples[:, 0].max(), samples[:, 5].min()) == (0, 1)
    np.testing.assert_allclose(samples.mean(0), probabilities, atol=0.01)
    assert abs(np.corrcoef(samples[:, 3], samples[:, 10])[0, 1]) < 0.02
