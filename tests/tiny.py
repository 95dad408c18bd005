"""Tiny data sets and models for the tests of the Python layer."""

import numpy as np

import fastnn as nn

CLASS_NAMES = np.array(["ant", "bee", "cow"])


def generate_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def create_tabular_data(row_count=40):
    """Return `row_count` rows of four features, and labels of three classes derived from them."""
    x = generate_normal(row_count, 4)
    return x, x[:, :3].argmax(axis=1)


def create_mlp(*final_layers, outputs=3, dropout=0.0, seed=0):
    return nn.Sequential(
        nn.Dense(8), nn.Tanh(), nn.Dropout(dropout), nn.Dense(outputs), *final_layers, seed=seed
    )


def fit_quietly(model, x, y, **options):
    """Call `model.fit` with `verbose=False`, and with cross-entropy if `model` has never been fitted."""
    defaults = {"loss": "cross_entropy"} if model.optimizer is None else {}
    return model.fit(x, y, **{"verbose": False, **defaults, **options})


def create_fitted_model(x, y, model=None, **options):
    model = create_mlp() if model is None else model
    fit_quietly(model, x, y, **options)
    return model


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (m if isinstance(m, dict) else m.state_dict() for m in (first, second))
    assert first.keys() == second.keys()
    for name, values in first.items():
        np.testing.assert_allclose(values, second[name], rtol=0, atol=tolerance, err_msg=name)


class EpochCallback(nn.Callback):
    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, model, epoch, logs):
        return self.action(model, epoch)


class LambdaLayer(nn.Layer):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def generate_sequences(lengths, *features, seed=0):
    return [generate_normal(length, *features, seed=seed + row) for row, length in enumerate(lengths)]


def save_and_reload(model, directory, *custom):
    model.save(directory / "model.safetensors")
    return nn.load(directory / "model.safetensors", custom=custom)


def compute_smoke_test_losses():
    """Return the first-epoch losses of networks that cover most kernels and are large enough for threads."""
    tokens = np.random.default_rng(0).integers(50, size=(48, 20))
    networks = [
        (
            generate_normal(48, 100),
            [nn.Dense(800), nn.ReLU(), nn.Dropout(0.5), nn.Dense(800), nn.LayerNorm()],
        ),
        (
            generate_normal(48, 14, 14, 3),
            [
                *(nn.RandomFlip(), nn.Conv2D(16, 3), nn.ReLU(), nn.MaxPool2D(2), nn.GaussianNoise(0.1)),
                *(
                    nn.Residual(nn.Conv2D(16, 3, padding="same"), nn.BatchNorm(), nn.GELU()),
                    nn.GlobalAvgPool(),
                ),
            ],
        ),
        (tokens, [nn.Embedding(50, 24), nn.LSTM(40, return_sequences=True), nn.GRU(24)]),
        (generate_sequences(range(5, 53), 8), [nn.Conv1D(32, 3), nn.ReLU(), nn.GlobalMaxPool()]),
    ]
    return [
        fit_quietly(nn.Sequential(*layers, nn.Dense(3), seed=0), x, tokens[:, 0] % 3, batch_size=16)["loss"][
            0
        ]
        for x, layers in networks
    ]
