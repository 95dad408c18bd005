"""Generates random models from a seed, each as fastnn layers and as float64 reference functions.

A value is a list of chunks: the full batch, or one chunk per sequence if their lengths differ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse

import fastnn as nn
import reference as ref
from tiny import LambdaLayer

WIDTHS = [1, 2, 3, 4, 6, 8, 9, 15, 16, 17, 24, 32, 33, 48, 65]
MAX_ELEMENT_COUNT = 150_000


class Merge(nn.Layer):
    def __init__(self, function):
        self.function = function

    def forward(self, left, right):
        return self.function(left, right)


@dataclass
class Node:
    layer: nn.Layer
    # Takes the inputs, then the layer's trainable parameters, and returns (output, backward).
    reference: Callable
    inputs: tuple = ()
    # If true, a rounding error in the input could change the gradient by a large amount.
    has_discontinuous_gradient: bool = False

    def get_trainable_parameters(self):
        return [parameter for parameter in self.layer.parameters().values() if parameter.trainable]

    def run_reference(self, values, training):
        """Return the output and the backward function for each chunk."""
        weights = [np.array(parameter, np.float64) for parameter in self.get_trainable_parameters()]
        function = self.reference
        if isinstance(self.layer, nn.BatchNorm) and (self.layer.frozen or not training):
            function = apply_initial_batch_norm
        return [function(*xs, *weights) for xs in zip(*(values[index] for index in self.inputs), strict=True)]


class GraphModel(nn.Model):
    def __init__(self, layers, input_indices):
        super().__init__(seed=0)
        self.layers, self.input_indices = layers, input_indices

    def forward(self, x):
        values = [x]
        for layer, inputs in zip(self.layers, self.input_indices, strict=True):
            values.append(layer(*(values[index] for index in inputs)))
        return values[-1]


def apply_initial_batch_norm(x, weight, bias):
    """Normalize with a new layer's running statistics. The parameter gradients are not needed."""
    scale = weight / np.sqrt(1 + 1e-5)
    return x * scale + bias, lambda upstream: (upstream * scale, 0, 0)


def flatten(x):
    return x.reshape(len(x), -1), lambda upstream: (upstream.reshape(x.shape),)


def add(left, right):
    return left + right, lambda upstream: (upstream, upstream)


def multiply(left, right):
    return left * right, lambda upstream: (upstream * right, upstream * left)


def concatenate(left, right):
    return np.concatenate([left, right], -1), lambda upstream: np.split(upstream, [left.shape[-1]], -1)


def subtract_logsumexp(x):
    y, backward = ref.logsumexp(x, -1)
    return x - y[..., None], lambda upstream: (upstream - backward(upstream.sum(-1))[0],)


def split_heads(x, size):
    return nn.ops.reshape(x, (*x.shape[:2], x.shape[2] // size, size))


def attend_to_context(size, options, x, context):
    heads = split_heads(context, size)
    return nn.ops.reshape(nn.ops.attention(split_heads(x, size), heads, heads, **options), x.shape)


def compute_reference_attention(size, options, x, context):
    query, heads = (array.reshape(*array.shape[:2], -1, size) for array in (x, context))
    y, attention_backward = ref.attention(query, heads, heads, **options)

    def backward(upstream):
        d_query, d_key, d_value = attention_backward(upstream.reshape(y.shape))
        return d_query.reshape(x.shape), (d_key + d_value).reshape(context.shape)

    return y.reshape(x.shape), backward


def apply_to_last_time_step(function, *arrays):
    y, backward = function(*arrays)
    return y[:, -1], lambda upstream: backward(
        upstream[:, None] * (np.arange(y.shape[1]) == y.shape[1] - 1)[:, None]
    )


def apply_bidirectionally(function, x, *weights):
    weight_count = len(weights) // 2
    (y_forward, forward_backward), (y_reverse, reverse_backward) = (
        function(x, *weights[:weight_count]),
        function(x, *weights[weight_count:], reverse=True),
    )
    y, split = concatenate(y_forward, y_reverse)

    def backward(upstream):
        (d_x_forward, *d_forward_weights), (d_x_reverse, *d_reverse_weights) = (
            direction_backward(part)
            for direction_backward, part in zip(
                (forward_backward, reverse_backward), split(upstream), strict=True
            )
        )
        return d_x_forward + d_x_reverse, *d_forward_weights, *d_reverse_weights

    return y, backward


def apply_with_padding(function, padding, spans, strides, x, *weights):
    pairs = padding if isinstance(padding, tuple) else [(padding, padding)] * len(spans)
    if padding == "causal":
        pairs = [(spans[0] - 1, 0)]
    if padding == "same":
        sizes = zip(x.shape[1:-1], spans, strides, strict=True)
        totals = [
            max((-(-length // stride) - 1) * stride + span - length, 0) for length, span, stride in sizes
        ]
        pairs = [(total // 2, total - total // 2) for total in totals]
    return function(x, *weights, stride=strides, padding=pairs)


class RandomModelCase:
    """A random model, its data, and the reference gradients of its loss."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.values, self._backwards = [], [self._generate_input()], []
        self._has_exact_zeros = {0: False}
        if self.values[0][0].dtype.kind == "i":
            self._add_node(
                Node(nn.Embedding(self._vocabulary_size, self.choose_option(*WIDTHS)), ref.embedding, (0,))
            )
        for _ in range(self.choose_option(1, 2, 3, 4, 6, 9)):
            self._add_block()
        class_count = self.choose_option(1, 2, 10, 17)
        self._add_node(Node(nn.Dense(class_count), ref.dense, (len(self.nodes),)))
        self.nodes[-1].layer.frozen = False
        self.loss = self.choose_option("mse", "cross_entropy") if class_count > 1 else "mse"
        self.targets = [
            self.random.normal(size=y.shape)
            if self.loss == "mse"
            else self.random.integers(class_count, size=y.shape[:-1])
            for y in self.values[-1]
        ]

    def choose_option(self, *options):
        return options[self.random.integers(len(options))]

    def create_model(self):
        return GraphModel([node.layer for node in self.nodes], [node.inputs for node in self.nodes])

    def convert_to_user_format(self, chunks):
        if len(chunks) == 1:
            return chunks[0]
        rows = [chunk[0] for chunk in chunks]
        return rows if self._is_sequence(self.values[-1]) or chunks is self.values[0] else np.array(rows)

    def compute_predictions(self):
        values = self.values[:1]
        for node in self.nodes:
            values.append([y for y, _ in node.run_reference(values, training=False)])
        return values[-1]

    def compute_loss_and_gradients(self):
        outputs = self.values[-1]
        row_counts = np.array([y[..., 0].size for y in outputs])
        losses = [getattr(ref, self.loss)(*pair) for pair in zip(outputs, self.targets, strict=True)]
        gradients = {parameter: 0 for node in self.nodes for parameter in node.get_trainable_parameters()}
        for chunk_index, ((_, backward), loss_weight) in enumerate(
            zip(losses, row_counts / row_counts.sum(), strict=True)
        ):
            upstream = {len(self.nodes): backward(loss_weight)[0]}
            for index, node in reversed(list(enumerate(self.nodes))):
                if index + 1 in upstream:
                    node_gradients = list(self._backwards[index][chunk_index](upstream[index + 1]))
                    for input_index in () if isinstance(node.layer, nn.Embedding) else node.inputs:
                        upstream[input_index] = upstream.get(input_index, 0) + node_gradients.pop(0)
                    for parameter, gradient in zip(
                        node.get_trainable_parameters(), node_gradients, strict=True
                    ):
                        gradients[parameter] = gradients[parameter] + gradient * (not node.layer.frozen)
        return np.average([loss for loss, _ in losses], weights=row_counts), gradients

    @staticmethod
    def _is_sequence(chunks):
        return chunks[0].ndim == 3

    def _generate_input(self):
        input_type, row_count = (
            self.choose_option("rows", "images", "images", "sequences", "tokens"),
            self.choose_option(1, 2, 5, 8, 13, 32),
        )
        self._vocabulary_size = self.choose_option(2, 11, 300)
        if input_type == "rows":
            shapes = [(self.choose_option(row_count, 70, 300), self.choose_option(*WIDTHS, 130, 400))]
        elif input_type == "images":
            shapes = [
                (
                    row_count,
                    *self.random.integers(*self.choose_option((1, 9), (6, 16), (14, 30)), 2),
                    self.choose_option(1, 1, 3, 3, 8, 16, 20),
                )
            ]
        else:
            lengths = self.random.integers(self.choose_option(1, 6), 25, min(row_count, 8))
            features = () if input_type == "tokens" else (self.choose_option(*WIDTHS),)
            is_ragged = self.choose_option(False, True) and len(set(lengths)) > 1
            shapes = (
                [(1, n, *features) for n in lengths] if is_ragged else [(row_count, lengths[0], *features)]
            )
        if input_type == "tokens":
            return [self.random.integers(self._vocabulary_size, size=shape) for shape in shapes]
        return [self.random.standard_normal(shape, np.float32).astype(np.float64) for shape in shapes]

    def _add_block(self):
        """Add a common block, a single layer, or a merge with an earlier value."""
        parametric_layer = self.choose_option(
            self._create_dense,
            self._create_convolution,
            self._create_convolution,
            self._create_recurrent,
            self._create_shared_layer,
        )
        fast_convolution = partial(self._create_convolution, use_fast_path=True)
        blocks = [
            [parametric_layer],
            [self._create_attention],
            [parametric_layer, self._create_activation],
            [self._create_convolution, self._create_activation, self._create_pool],
            [fast_convolution, self._create_activation, partial(self._create_pool, use_fast_path=True)],
            [
                fast_convolution,
                self._create_batch_norm,
                self._create_activation,
                fast_convolution,
                self._create_merge,
                self._create_activation,
            ],
            [parametric_layer, self._create_batch_norm, self._create_activation],
            [parametric_layer, self._create_batch_norm, self._create_merge, self._create_activation],
            [parametric_layer, self._create_merge],
            [parametric_layer, self._create_positions],
            [self._create_feed_forward],
            [self._create_indexing],
            [parametric_layer, self._create_group_norm, self._create_hard_swish],
            [self._create_resizing, parametric_layer],
            [
                self.choose_option(
                    self._create_pool,
                    self._create_reduction,
                    self._create_merge,
                    self._create_activation,
                    self._create_batch_norm,
                )
            ],
        ]
        for create_node in self.choose_option(*blocks):
            if node := create_node(self.values[-1]):
                node.inputs = (len(self.nodes), *node.inputs)
                self._add_node(node)

    def _add_node(self, node):
        if not node.layer._has_input_shape and not isinstance(node.layer, Merge):
            node.layer._build_for_shape(self.values[node.inputs[0]][0].shape[1:])
            node.layer.frozen = self.random.random() < 0.1
            for parameter in node.get_trainable_parameters():
                fan_in = np.prod(parameter.shape[:-1]) if not isinstance(node.layer, nn.Embedding) else 1
                parameter.assign(self.random.normal(0, 1 / np.sqrt(fan_in), parameter.shape))
        outputs, backwards = zip(*node.run_reference(self.values, training=True), strict=True)
        if node.has_discontinuous_gradient and not self._is_stable(node, outputs, backwards):
            return
        self._has_exact_zeros[len(self.values)] = isinstance(node.layer, nn.ReLU) or (
            node.has_discontinuous_gradient and self._has_exact_zeros[node.inputs[0]]
        )
        self.nodes.append(node)
        self.values.append(list(outputs))
        self._backwards.append(backwards)

    def _is_stable(self, node, outputs, backwards):
        """Return whether input perturbations well above float32 rounding leave the gradient unchanged."""
        for x, y, backward in zip(self.values[node.inputs[0]], outputs, backwards, strict=True):
            upstream = self.random.normal(size=y.shape)
            perturbation_scale = (
                1e-5 * np.abs(x).max() * ((x != 0) | (not self._has_exact_zeros[node.inputs[0]]))
            )
            for error in (perturbation_scale * self.random.uniform(-1, 1, x.shape) for _ in range(2)):
                for perturbed in (x + error, x - error):
                    if not np.array_equal(node.reference(perturbed)[1](upstream)[0], backward(upstream)[0]):
                        return False
        return True

    def _choose_width(self, x, *extra_widths):
        """Return a channel count, often that of a recent value, so that merges find matching shapes."""
        recent_widths = [value[0].shape[-1] for value in self.values[-3:]]
        position_count = sum(chunk[..., 0].size for chunk in x)
        return max(
            min(
                self.choose_option(
                    self.choose_option(*recent_widths), self.choose_option(*WIDTHS, *extra_widths)
                ),
                MAX_ELEMENT_COUNT // position_count,
            ),
            1,
        )

    def _create_dense(self, x):
        return Node(
            nn.Dense(self._choose_width(x, 130, 800), bias=self.choose_option(True, True, False)), ref.dense
        )

    def _create_activation(self, _):
        name = self.choose_option("ReLU", "ReLU", "ReLU", "ReLU", "Tanh", "Sigmoid", "Softmax")
        return Node(
            getattr(nn, name)(), getattr(ref, name.lower()), has_discontinuous_gradient=name == "ReLU"
        )

    def _create_feed_forward(self, x):
        """Add the MLP of a transformer block, which may be gated, and return its final norm, if any."""
        residual_index = len(self.nodes)

        def add_layer(layer, reference, *inputs):
            self._add_node(Node(layer, reference, inputs or (len(self.nodes),)))
            return len(self.nodes)

        # A large epsilon bounds the amplification of rounding errors in narrow or constant rows.
        norm_class, norm = self.choose_option((nn.LayerNorm, ref.layer_norm), (nn.RMSNorm, ref.rms_norm))
        norm_node = Node(norm_class(epsilon=0.1), partial(norm, epsilon=0.1))
        is_norm_first, hidden_size = self.choose_option(False, True), self._choose_width(x, 130, 300)
        input_index = add_layer(norm_node.layer, norm_node.reference) if is_norm_first else residual_index
        add_layer(nn.Dense(hidden_size), ref.dense)
        gate_index = add_layer(
            *self.choose_option(
                (nn.GELU(), ref.gelu), (nn.GELU(approximate=True), ref.gelu_tanh), (nn.SiLU(), ref.silu)
            )
        )
        if self.choose_option(False, True):
            hidden_index = add_layer(nn.Dense(hidden_size, bias=False), ref.dense, input_index)
            add_layer(Merge(nn.ops.multiply), multiply, gate_index, hidden_index)
        add_layer(nn.Dense(x[0].shape[-1]), ref.dense)
        add_layer(Merge(nn.ops.add), add, residual_index, len(self.nodes))
        return None if is_norm_first else norm_node

    def _create_indexing(self, x):
        width = x[0].shape[-1]
        indices = self.random.integers(-width, width, self._choose_width(x))
        matrix = scipy.sparse.random_array((width, len(indices)), density=0.5, rng=self.random) / width**0.5
        dense = matrix.toarray()
        multiply_matrix = lambda x: (x @ dense, lambda upstream: (upstream @ dense.T,))  # noqa: E731
        k = min(width, 3)
        function, reference, is_discontinuous = self.choose_option(
            (lambda x: x[..., indices], partial(ref.select_elements, lambda x: x[..., indices]), False),
            (lambda x: nn.ops.top_k(x, k)[0], partial(ref.top_k, k=k), True),
            (lambda x: x - nn.ops.logsumexp(x, -1, keepdims=True), subtract_logsumexp, False),
            (lambda x: nn.ops.einsum("dc,...c->...d", dense.T, x), multiply_matrix, False),
            (lambda x: x @ matrix, multiply_matrix, False),
        )
        return Node(LambdaLayer(function), reference, has_discontinuous_gradient=is_discontinuous)

    def _create_batch_norm(self, x):
        rows = x[0].reshape(-1, x[0].shape[-1])
        if len(x) == 1 and len(rows) >= 8 and rows.std(0).min() > 0.03 * np.abs(rows).max():
            return Node(nn.BatchNorm(), ref.batch_norm)
        return None

    def _create_group_norm(self, x):
        # A large epsilon bounds the amplification of rounding errors in small or constant groups.
        options = {
            "group_count": np.gcd(x[0].shape[-1], self.choose_option(1, 2, 3, 48)).item(),
            "epsilon": 0.1,
        }
        return Node(nn.GroupNorm(**options), partial(ref.group_norm, **options))

    def _create_hard_swish(self, x):
        """Return None if a value is close to a discontinuity of the gradient."""
        is_stable = all(abs(abs(chunk) - 3).min() > 1e-4 for chunk in x)
        return Node(nn.HardSwish(), ref.hard_swish) if is_stable else None

    def _create_resizing(self, x):
        if not (axis_count := x[0].ndim - 2):
            return None
        if axis_count == 2 and self.random.random() < 0.7:
            size = tuple(self.random.integers(1, 16, 2).tolist())
            options = {"size": size, "align_corners": self.choose_option(False, True)}
            return Node(nn.Resize(**options), partial(ref.resize, **options))
        options = {"padding": self.random.integers(3, size=(axis_count, 2)).tolist(), "value": 0.5}
        return Node((nn.Pad1D, nn.Pad2D)[axis_count - 1](**options), partial(ref.pad, **options))

    def _choose_padding(self, x, spans):
        """Return a padding that is valid for the smallest chunk of `x`."""
        lengths = np.min([chunk.shape[1:-1] for chunk in x], axis=0)
        valid_paddings = [
            padding
            for padding in (0, 0, 1)
            if (lengths + 2 * padding >= spans).all() and 2 * padding <= min(spans)
        ]
        asymmetric = tuple(self.choose_option((0, span - 1), (span - 1, 0)) for span in spans)
        return self.choose_option("same", asymmetric, *valid_paddings)

    def _choose_per_axis(self, axis_count, *options):
        return self.choose_option(
            *[(self.choose_option(*options),) * axis_count] * 3,
            tuple(self.choose_option(*options) for _ in range(axis_count)),
        )

    def _create_convolution(self, x, use_fast_path=False):
        """Return a convolution node. `use_fast_path` selects a geometry with a specialized algorithm."""
        axis_count, channels = x[0].ndim - 2, x[0].shape[-1]
        if not axis_count or channels > 70:
            return self._create_dense(x)
        sizes, strides = (
            self._choose_per_axis(axis_count, 1, 2, 3, 3, 3, 3, 5, 7),
            self._choose_per_axis(axis_count, 1, 1, 1, 1, 2, 3),
        )
        dilations = self._choose_per_axis(axis_count, *[1] * 7, 2)
        if use_fast_path:
            sizes, strides, dilations = (
                (self.choose_option(3, 3, 5),) * axis_count,
                (1,) * axis_count,
                (1,) * axis_count,
            )
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
        padding = (
            "causal" if axis_count == 1 and self.random.random() < 0.2 else self._choose_padding(x, spans)
        )
        groups = (
            1
            if use_fast_path
            else self.choose_option(*[1] * 6, np.gcd(channels, 6).item(), channels if max(sizes) < 5 else 1)
        )
        filters = max(min(self._choose_width(x, *[16, 32, 40] * 5 * use_fast_path), 70) // groups, 1) * groups
        options = {"stride": strides, "padding": padding, "dilation": dilations, "groups": groups}
        layer = (nn.Conv1D, nn.Conv2D)[axis_count - 1](
            filters, sizes, bias=self.choose_option(True, False), **options
        )
        return Node(
            layer,
            partial(
                apply_with_padding,
                partial(ref.conv, dilation=dilations, groups=groups),
                padding,
                spans,
                strides,
            ),
        )

    def _create_pool(self, x, use_fast_path=False):
        if not (axis_count := x[0].ndim - 2):
            return None
        sizes, reduction = (
            self._choose_per_axis(axis_count, 2, 2, 2, 3),
            self.choose_option("Max", "Max", "Avg"),
        )
        strides, padding = (
            self.choose_option(sizes, sizes, self._choose_per_axis(axis_count, 1, 2)),
            self._choose_padding(x, sizes),
        )
        if use_fast_path and min(min(chunk.shape[1:-1]) for chunk in x) > 1:
            sizes, strides, padding, reduction = (2,) * axis_count, (2,) * axis_count, 0, "Max"
        if axis_count == 1 and self.random.random() < 0.3:
            return self._create_reduction(x)
        layer = getattr(nn, f"{reduction}Pool{axis_count}D")(sizes, stride=strides, padding=padding)
        pool = partial(getattr(ref, f"{reduction.lower()}_pool"), size=sizes)
        return Node(
            layer,
            partial(apply_with_padding, pool, padding, sizes, strides),
            has_discontinuous_gradient=reduction == "Max",
        )

    def _create_reduction(self, x):
        nodes = [
            Node(nn.GlobalMaxPool(), ref.global_max_pool, has_discontinuous_gradient=True),
            Node(nn.GlobalAvgPool(), ref.global_avg_pool),
        ]
        if len(x) == 1 and x[0][0].size < 3000:
            nodes.append(Node(nn.Flatten(), flatten))
        return self.choose_option(*nodes) if x[0].ndim > 2 else None

    def _create_recurrent(self, x):
        if not self._is_sequence(x):
            return self._create_convolution(x)
        name, output_mode = (
            self.choose_option("LSTM", "GRU", "RNN"),
            self.choose_option("last", "all", "all", "both"),
        )
        layer = getattr(nn, name)(
            min(self._choose_width(x), 130),
            return_sequences=output_mode != "last",
            bidirectional=output_mode == "both",
        )
        cell = getattr(ref, name.lower())
        return Node(
            layer,
            {
                "last": partial(apply_to_last_time_step, cell),
                "all": cell,
                "both": partial(apply_bidirectionally, cell),
            }[output_mode],
        )

    def _create_positions(self, x):
        if not self._is_sequence(x):
            return None
        nodes = [
            Node(nn.PositionalEmbedding(max(chunk.shape[1] for chunk in x) + 3), ref.learned_positions),
            Node(nn.SinusoidalEmbedding(), ref.sinusoidal_positions),
        ]
        if x[0].shape[-1] % 2 == 0:
            nodes.append(Node(nn.RotaryEmbedding(), ref.rotary_positions))
        return self.choose_option(*nodes)

    def _create_shared_layer(self, x):
        for node in self.nodes[::-1]:
            has_same_shapes = [chunk.shape for chunk in self.values[node.inputs[0]]] == [
                chunk.shape for chunk in x
            ]
            if (
                has_same_shapes
                and node.get_trainable_parameters()
                and not isinstance(node.layer, nn.BatchNorm | nn.Embedding)
            ):
                return Node(node.layer, node.reference)
        return self._create_dense(x)

    def _create_attention(self, x):
        """Add a projection of any earlier sequence, and the attention of `x` to it."""
        if not self._is_sequence(x):
            return self._create_dense(x)
        query_index, width = len(self.nodes), x[0].shape[-1]
        head_count = np.gcd(width, self.choose_option(1, 2, 3, 4)).item()
        size, key_head_count = width // head_count, self.choose_option(1, head_count)
        source_indices = [index for index, value in enumerate(self.values) if self._is_sequence(value)]
        self._add_node(
            Node(nn.Dense(key_head_count * size), ref.dense, (self.choose_option(*source_indices),))
        )
        # Bounded scores limit the amplification of rounding errors.
        magnitudes = [max(np.abs(chunk).max() for chunk in value) for value in (x, self.values[-1])]
        scale = float(4 / max(np.prod(magnitudes) * size**0.5, 1))
        arguments = size, {"causal": self.choose_option(False, True), "scale": scale}
        layer, reference = (
            Merge(partial(attend_to_context, *arguments)),
            partial(compute_reference_attention, *arguments),
        )
        self._add_node(Node(layer, reference, (query_index, len(self.nodes))))
        return None

    def _create_merge(self, x):
        for op_name, shape_end in self.choose_option(
            [("add", None)], [("multiply", None)], [("add", None), ("concatenate", -1)]
        ):
            for index, value in reversed(list(enumerate(self.values[:-1]))):
                if value[0].dtype.kind == "f" and [v.shape[:shape_end] for v in value] == [
                    v.shape[:shape_end] for v in x
                ]:
                    function = (
                        (lambda *pair: nn.ops.concatenate(pair)) if shape_end else getattr(nn.ops, op_name)
                    )
                    return Node(Merge(function), globals()[op_name], (index,))
        return None
