"""The JAX trainer, with optax and donated buffers: a jitted step, or a full epoch in `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import networks as net
from frameworks import ADAM_EPSILON, BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM, LEARNING_RATE, TrainFunction

VERSION = jax.__version__

type Arrays = dict[str, Array]
type TrainingState = tuple[Arrays, Arrays, optax.OptState]  # weights, running statistics, optimizer state


def _apply_conv(layer: net.Conv, layer_weights: Arrays, x: Array) -> Array:
    rank = x.ndim - 2
    axes = "HW"[:rank]
    y = lax.conv_general_dilated(
        x,
        layer_weights["weight"],
        (layer.stride,) * rank,
        layer.padding.upper(),
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=layer.groups,
    )
    return y + layer_weights["bias"] if layer.bias else y


def _apply_max_pool(window: net.Shape, x: Array, follows_batch_norm: bool) -> Array:
    """Apply max pooling as a reshape and a maximum, which is faster on a CPU than `reduce_window`.

    That is incorrect if `follows_batch_norm`: its gradient locates the maximum by equality, which fails
    when XLA recomputes `x` with different rounding.
    """
    if follows_batch_norm:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, *window, 1), (1, *window, 1), "VALID")
    splits = [(extent // size, size) for extent, size in zip(x.shape[1:-1], window, strict=True)]
    x = x[(slice(None), *(slice(count * size) for count, size in splits))]
    x = x.reshape(len(x), *(length for split in splits for length in split), -1)
    return x.max(axis=range(2, x.ndim - 1, 2))


def _apply_lstm_cell(layer_weights: Arrays, state: tuple[Array, ...], projected: Array) -> tuple[Array, ...]:
    hidden, cell = state
    input_gate, forget_gate, candidate, output_gate = jnp.split(
        projected + hidden @ layer_weights["weight_hidden"], 4, 1
    )
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell


def _apply_gru_cell(layer_weights: Arrays, state: tuple[Array, ...], projected: Array) -> tuple[Array, ...]:
    (hidden,) = state
    input_terms = jnp.split(projected, 3, 1)
    hidden_terms = jnp.split(hidden @ layer_weights["weight_hidden"], 3, 1)
    reset_gate = jax.nn.sigmoid(input_terms[0] + hidden_terms[0])
    update_gate = jax.nn.sigmoid(input_terms[1] + hidden_terms[1])
    candidate = jnp.tanh(input_terms[2] + reset_gate * (hidden_terms[2] + layer_weights["bias_candidate"]))
    return (candidate + update_gate * (hidden - candidate),)


def _apply_recurrent_layer(layer: net.LSTM | net.GRU, layer_weights: Arrays, x: Array) -> Array:
    """Apply `layer` to `x`, projecting all time steps in one matrix multiplication outside the loop."""
    apply_cell, state_count = (_apply_lstm_cell, 2) if isinstance(layer, net.LSTM) else (_apply_gru_cell, 1)

    def apply_time_step(state: tuple[Array, ...], projected: Array) -> tuple[tuple[Array, ...], Array]:
        state = apply_cell(layer_weights, state, projected)
        return state, state[0]

    initial_state = (jnp.zeros((len(x), layer.units)),) * state_count
    final_state, outputs = lax.scan(
        apply_time_step,
        initial_state,
        _apply_affine(x.swapaxes(0, 1), layer_weights["weight_input"], layer_weights),
    )
    return outputs.swapaxes(0, 1) if layer.return_sequences else final_state[0]


def _apply_affine(x: Array, weight: Array, layer_weights: Arrays) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ weight + layer_weights["bias"]).reshape(*x.shape[:-1], -1)


def _apply_nodes(nodes: list[net.Node], weights: Arrays, statistics: Arrays, x: Array) -> Array:
    """Apply `nodes` to `x`, and store each batch norm's batch mean and variance in `statistics`."""
    for node in nodes:
        layer_weights = net.get_node_weights(node, weights)
        spatial_axes = tuple(range(1, x.ndim - 1))
        match node.layer:
            case net.Dense():
                x = _apply_affine(x, layer_weights["weight"], layer_weights)
            case net.Conv():
                x = _apply_conv(node.layer, layer_weights, x)
            case net.BatchNorm():
                mean = x.mean((0, *spatial_axes))
                variance = jnp.maximum(jnp.square(x).mean((0, *spatial_axes)) - jnp.square(mean), 0)
                statistics[node.prefix] = jnp.stack([mean, variance])
                scale = layer_weights["weight"] * lax.rsqrt(variance + BATCH_NORM_EPSILON)
                x = (x - mean) * scale + layer_weights["bias"]
            case net.ReLU():
                x = jax.nn.relu(x)
            case net.MaxPool(size):
                x = _apply_max_pool((size,) * len(spatial_axes), x, follows_batch_norm=bool(statistics))
            case net.GlobalMaxPool():
                x = _apply_max_pool(x.shape[1:-1], x, follows_batch_norm=bool(statistics)).squeeze(
                    spatial_axes
                )
            case net.GlobalAvgPool():
                x = x.mean(spatial_axes)
            case net.Flatten():
                x = x.reshape(len(x), -1)
            case net.Embedding():
                x = layer_weights["weight"][x]
            case net.LSTM() | net.GRU():
                x = _apply_recurrent_layer(node.layer, layer_weights, x)
            case net.Residual():
                body, shortcut = (
                    _apply_nodes(branch, weights, statistics, x) for branch in node.create_branch_nodes()
                )
                x = body + shortcut
    return x


class Trainer:
    def __init__(self, network: net.Network, weights: net.Weights, variant: str) -> None:
        self.nodes = net.create_nodes(network.layers, network.input_shape)
        self.batch_size = network.batch_size
        self.uses_scan = variant == "scan"
        self.optimizer = optax.adam(LEARNING_RATE, eps=ADAM_EPSILON)
        running_statistics = {
            node.prefix: np.repeat(np.float32([[0], [1]]), node.input_shape[-1], axis=1)
            for node in net.iterate_leaf_nodes(self.nodes)
            if isinstance(node.layer, net.BatchNorm)
        }
        self.state = jax.tree.map(jnp.array, (weights, running_statistics, self.optimizer.init(weights)))
        function = partial(lax.scan, self._run_training_step) if self.uses_scan else self._run_training_step
        self.jitted_function = jax.jit(function, donate_argnums=0)

    def _compute_loss(self, weights: Arrays, x: Array, y: Array) -> tuple[Array, Arrays]:
        statistics: Arrays = {}
        logits = _apply_nodes(self.nodes, weights, statistics, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), statistics

    def _run_training_step(
        self, state: TrainingState, batch: tuple[Array, Array]
    ) -> tuple[TrainingState, Array]:
        weights, running_statistics, optimizer_state = state
        (loss, statistics), gradient = jax.value_and_grad(self._compute_loss, has_aux=True)(weights, *batch)
        updates, optimizer_state = self.optimizer.update(gradient, optimizer_state)
        running_statistics = optax.incremental_update(statistics, running_statistics, BATCH_NORM_MOMENTUM)
        return (optax.apply_updates(weights, updates), running_statistics, optimizer_state), loss

    def bind_data(self, x: np.ndarray, y: np.ndarray) -> TrainFunction:
        stacked = tuple(array.reshape(-1, self.batch_size, *array.shape[1:]) for array in (x, y))
        call_inputs = jax.device_put([stacked] if self.uses_scan else list(zip(*stacked, strict=True)))
        compiled_function = self.jitted_function.lower(self.state, call_inputs[0]).compile()

        def train_epochs(epoch_count: int) -> float:
            state = self.state
            for data in call_inputs * epoch_count:
                state, loss = compiled_function(state, data)
            self.state = jax.block_until_ready(state)
            return float(np.mean(np.asarray(loss)))

        return train_epochs
