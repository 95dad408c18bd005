"""The fastnn trainer: `fit` with default settings."""

from importlib.metadata import version

import numpy as np

import fastnn as nn
import networks as net
from frameworks import TrainFunction

VERSION = f"{version('fastnn')} ({nn.runtime_info()['isa']})"


def _create_layer(node: net.Node) -> nn.Layer:
    is_image = len(node.input_shape) == 3
    match node.layer:
        case net.Dense(units):
            return nn.Dense(units)
        case net.Conv(filters, kernel_size, stride, padding, groups, bias):
            layer_class = nn.Conv2D if is_image else nn.Conv1D
            return layer_class(filters, kernel_size, stride=stride, padding=padding, groups=groups, bias=bias)
        case net.MaxPool(size):
            return nn.MaxPool2D(size) if is_image else nn.MaxPool1D(size)
        case net.Embedding(vocabulary_size, size):
            return nn.Embedding(vocabulary_size, size)
        case net.LSTM(units, return_sequences):
            return nn.LSTM(units, return_sequences=return_sequences)
        case net.GRU(units, return_sequences):
            return nn.GRU(units, return_sequences=return_sequences)
        case net.Residual():
            body, shortcut = (
                [_create_layer(child) for child in branch] for branch in node.create_branch_nodes()
            )
            return nn.Residual(*body, shortcut=nn.Sequential(*shortcut) if shortcut else None)
    # Layers without arguments have the same class names in `networks` and in fastnn.
    return getattr(nn, type(node.layer).__name__)()


def build_model(network: net.Network, weights: net.Weights) -> nn.Sequential:
    model = nn.Sequential(*map(_create_layer, net.create_nodes(network.layers, network.input_shape)), seed=0)
    dtype = np.int32 if isinstance(network.layers[0], net.Embedding) else np.float32
    model.predict(np.zeros((1, *network.input_shape), dtype))
    model.load_state_dict(model.state_dict() | weights)
    return model


def create_model_and_data(network: net.Network) -> tuple[nn.Sequential, np.ndarray, np.ndarray]:
    """Return the model, inputs and labels that compare.py times for `network`, e.g. for profiling."""
    return build_model(network, net.create_initial_weights(network)), *net.generate_data(network)


class Trainer:
    def __init__(
        self, network: net.Network, weights: net.Weights, variant: str, precision: str = "float32"
    ) -> None:
        self.precision = precision
        self.model = build_model(network, weights)
        self.batch_size = network.batch_size

    def bind_data(self, x: np.ndarray, y: np.ndarray) -> TrainFunction:
        def train_epochs(epoch_count: int) -> float:
            history = self.model.fit(
                x,
                y,
                loss="cross_entropy",
                epochs=epoch_count,
                batch_size=self.batch_size,
                precision=self.precision,
                verbose=False,
            )
            return float(history["loss"][-1])

        return train_epochs
