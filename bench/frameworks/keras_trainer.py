"""The Keras trainer: `fit` on TensorFlow with many steps per execution, with or without XLA."""

import math
from functools import partial
from unittest import mock

import numpy as np

import networks as net
from frameworks import ADAM_EPSILON, BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM, LEARNING_RATE, TrainFunction

# TensorFlow 2.22 sets attributes on this function at import, and in NumPy 2.6 it is a built-in.
with mock.patch.object(np, "issubdtype", partial(np.issubdtype)):
    import keras
    import tensorflow as tf
    from keras import KerasTensor, layers

VERSION = f"{keras.__version__} on TensorFlow {tf.__version__}"

STEPS_PER_EXECUTION = 256


class DenseAdam(keras.optimizers.Adam):
    """Adam as the other frameworks compute it, with a dense gradient for embeddings too."""

    def __init__(self) -> None:
        # Keras adds epsilon before the bias correction, which amplifies it in the first steps.
        super().__init__(LEARNING_RATE, epsilon=ADAM_EPSILON * math.sqrt(1 - 0.999))

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        super().update_step(tf.convert_to_tensor(gradient), variable, learning_rate)


def _create_gru(layer: net.GRU, layer_weights: net.Weights) -> tuple[keras.Layer, list[np.ndarray]]:
    """Return a GRU and its weights, with the update gate first and the extra recurrent biases fixed at 0."""
    gate_order = np.arange(3 * layer.units).reshape(3, -1)[[1, 0, 2]].ravel()
    bias = np.stack([layer_weights["bias"], np.pad(layer_weights["bias_candidate"], (2 * layer.units, 0))])
    trainable_mask = np.ones_like(bias)
    trainable_mask[1, : 2 * layer.units] = 0
    gru = layers.GRU(
        layer.units,
        return_sequences=layer.return_sequences,
        bias_constraint=lambda bias: bias * trainable_mask,
    )
    return gru, [
        value[:, gate_order]
        for value in (layer_weights["weight_input"], layer_weights["weight_hidden"], bias)
    ]


def _create_layer(node: net.Node, layer_weights: net.Weights) -> tuple[keras.Layer, list[np.ndarray]]:
    """Return the Keras layer for `node`, and `layer_weights` in Keras's layout."""
    *spatial_shape, channels = node.input_shape
    is_image = len(spatial_shape) == 2
    values = list(layer_weights.values())
    match node.layer:
        case net.Dense(units):
            layer = layers.Dense(units)
        case net.Conv(filters, kernel_size, stride, padding, groups, bias) if 1 < groups == channels:
            layer_class = layers.DepthwiseConv2D if is_image else layers.DepthwiseConv1D
            layer = layer_class(kernel_size, stride, padding, filters // groups, use_bias=bias)
            values[0] = values[0].reshape(*values[0].shape[:-2], channels, -1)
        case net.Conv(filters, kernel_size, stride, padding, groups, bias):
            layer_class = layers.Conv2D if is_image else layers.Conv1D
            layer = layer_class(filters, kernel_size, stride, padding, groups=groups, use_bias=bias)
        case net.BatchNorm():
            layer = layers.BatchNormalization(-1, 1 - BATCH_NORM_MOMENTUM, BATCH_NORM_EPSILON)
            values += [np.zeros(channels), np.ones(channels)]
        case net.ReLU():
            layer = layers.ReLU()
        case net.MaxPool(size):
            layer = layers.MaxPool2D(size) if is_image else layers.MaxPool1D(size)
        case net.GlobalMaxPool():
            layer = layers.GlobalMaxPool2D() if is_image else layers.GlobalMaxPool1D()
        case net.GlobalAvgPool():
            layer = layers.GlobalAvgPool2D() if is_image else layers.GlobalAvgPool1D()
        case net.Flatten():
            layer = layers.Flatten()
        case net.Embedding(vocabulary_size, size):
            layer = layers.Embedding(vocabulary_size, size)
        case net.LSTM(units, return_sequences):
            layer = layers.LSTM(units, return_sequences=return_sequences)
        case net.GRU():
            return _create_gru(node.layer, layer_weights)
    return layer, values


def _apply_nodes(nodes: list[net.Node], weights: net.Weights, x: KerasTensor) -> KerasTensor:
    for node in nodes:
        if isinstance(node.layer, net.Residual):
            x = layers.add([_apply_nodes(branch, weights, x) for branch in node.create_branch_nodes()])
        else:
            layer, values = _create_layer(node, net.get_node_weights(node, weights))
            x = layer(x)
            layer.set_weights(values)
    return x


class Trainer:
    def __init__(self, network: net.Network, weights: net.Weights, variant: str) -> None:
        self.batch_size = network.batch_size
        dtype = "int32" if isinstance(network.layers[0], net.Embedding) else "float32"
        inputs = keras.Input(network.input_shape, self.batch_size, dtype)
        outputs = _apply_nodes(net.create_nodes(network.layers, network.input_shape), weights, inputs)
        self.model = keras.Model(inputs, outputs)
        self.model.compile(
            DenseAdam(),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            steps_per_execution=STEPS_PER_EXECUTION,
            jit_compile=variant == "xla",
        )

    def bind_data(self, x: np.ndarray, y: np.ndarray) -> TrainFunction:
        samples = tf.data.Dataset.from_tensor_slices((x, y))
        batches = samples.batch(self.batch_size, drop_remainder=True).cache()
        # With autotuning, the end of a fit can wait for the tuner, whose sleep interval keeps growing.
        options = tf.data.Options()
        options.autotune.enabled = False
        batches = batches.with_options(options)

        def train_epochs(epoch_count: int) -> float:
            # Run one long epoch, because Keras has milliseconds of overhead per epoch.
            history = self.model.fit(batches.repeat(epoch_count), shuffle=False, verbose=0)
            return history.history["loss"][-1]

        return train_epochs
