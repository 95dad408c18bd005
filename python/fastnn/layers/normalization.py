"""Normalization layers."""

import numpy as np

from .. import ops
from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array
from ..graph.nodes import Value, current_owners
from ..graph.parameter import Parameter
from ..graph.sizes import Shape, count_elements
from ..graph.trace import require_trace
from ..ops.calling import convert_to_value
from ..ops.losses import ensure_last_axis
from ..ops.normalization import standardize, standardize_across_ranks, track_statistics
from ..ops.reduction import create_filled
from ..ops.residuals import MAX_OFFSET_RATIO, split_float64, subtract_offset
from .base import Layer, require_features
from .trace_context import get_trace_context


class BatchNorm(Layer):
    """Batch normalization of each channel: (N, ..., channels) to the same shape.

        y = (x - mean) / sqrt(variance + epsilon) * weight + bias

    Training uses the mean and variance of the batch, and moves `running_mean` and `running_variance` towards
    them by the fraction `momentum`, as in PyTorch. By default that is `max(0.1, 1 / batches)`, so their
    initial values have no effect. Inference, a frozen layer, and a batch with one value per channel use the
    running statistics and do not update them.
    """

    # The values for a subclass whose constructor does not call this one.
    momentum: float | None = None
    epsilon = 1e-5

    def __init__(self, *, momentum: float | None = None, epsilon: float = 1e-5) -> None:
        self.momentum = None if momentum is None else validate_float("momentum", momentum, 0, 1 + 1e-12)
        self.epsilon = validate_float("epsilon", epsilon, 1e-30)

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[-1:]
        self.weight = Parameter(channels, 1.0)
        self.bias = Parameter(channels)
        self.running_mean = Parameter(channels, trainable=False)
        self.running_variance = Parameter(channels, 1.0, trainable=False)
        self.batches = Parameter((), trainable=False)

    def forward(self, x: Value) -> Value:
        is_frozen = any(isinstance(owner, Layer) and owner.frozen for owner in current_owners.get())
        running = (self.running_mean, self.running_variance, self.batches)
        is_training = require_trace().options.training and not is_frozen
        has_one_position = all(isinstance(size, int) and size == 1 for size in x.shape[1:-1])
        if is_training and has_one_position and (all_reduce := get_trace_context().all_reduce) is not None:
            standardized = standardize_across_ranks(x, all_reduce, running, self.momentum, self.epsilon)
            return standardized * self.weight + self.bias
        if not is_training or count_elements(x.shape[:-1]) == 1:
            return ops.batch_norm(x, self.weight, self.bias, statistics=running[:2], epsilon=self.epsilon)
        y = ops.batch_norm(x, self.weight, self.bias, epsilon=self.epsilon)
        track_statistics(y, running, self.momentum)
        return y


class GroupNorm(Layer):
    """Group normalization: (N, ..., channels) to the same shape.

        y = (x - mean) / sqrt(variance + epsilon) * weight + bias

    The channels form `group_count` consecutive groups. Each sample has a mean and a variance for each group,
    over all positions. `weight` and `bias` have the shape (channels,). One group for each channel gives
    instance normalization.
    """

    def __init__(self, group_count: int, *, epsilon: float = 1e-5) -> None:
        self.group_count = validate_integer("group_count", group_count)
        self.epsilon = validate_float("epsilon", epsilon, 1e-30)

    def build(self, input_shape: Shape) -> None:
        self.weight = Parameter(input_shape[-1:], 1.0)
        self.bias = Parameter(input_shape[-1:])

    def forward(self, x: Value) -> Value:
        return ops.group_norm(x, self.weight, self.bias, group_count=self.group_count, epsilon=self.epsilon)


class LayerNorm(Layer):
    """Layer normalization over the last axis: (N, ..., features) to the same shape.

    y = (x - mean(x)) / sqrt(var(x) + epsilon) * weight + bias
    """

    def __init__(self, *, epsilon: float = 1e-5) -> None:
        self.epsilon = validate_float("epsilon", epsilon, 1e-30)

    def build(self, input_shape: Shape) -> None:
        self.weight = Parameter(input_shape[-1:], 1.0)
        self.bias = Parameter(input_shape[-1:])

    def forward(self, x: Value) -> Value:
        return ops.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)


class RMSNorm(Layer):
    """Root mean square normalization over the last axis: (N, ..., features) to the same shape.

    y = x / sqrt(mean(x**2) + epsilon) * weight
    """

    def __init__(self, *, epsilon: float = 1e-6) -> None:
        self.epsilon = validate_float("epsilon", epsilon, 1e-30)

    def build(self, input_shape: Shape) -> None:
        self.weight = Parameter(input_shape[-1:], 1.0)

    def forward(self, x: Value) -> Value:
        return ops.rms_norm(x, self.weight, epsilon=self.epsilon)


class _StatisticsLayer(Layer):
    """Holds the `mean` and `variance` of each feature, and the `count` of values that they summarize."""

    # `mean` in float64, if the features vary too little to be centered in float32.
    precise_mean: Array | None = None

    def build(self, input_shape: Shape) -> None:
        features = input_shape[-1:] or (1,)
        self.mean = Parameter(features, trainable=False)
        self.variance = Parameter(features, 1.0, trainable=False)
        self.count = Parameter((), trainable=False)

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` has computed the statistics, or values other than 0 and 1 have been assigned."""
        return self._has_input_shape and bool(
            self.count.memory or self.mean.memory.any() or (self.variance.memory != 1).any()
        )

    def _set_statistics(
        self, count: float, mean: Array, variance: Array, has_residuals: Array | bool = False
    ) -> None:
        """Set the statistics. `has_residuals` is true for features with more precision than float32."""
        # The variance of a constant feature is rounding error, which scaling must not amplify.
        resolution = np.where(has_residuals, 2.0**-46, np.finfo(np.float32).eps)
        is_constant = variance <= np.maximum((mean * resolution) ** 2, 1e-36)
        variance = np.where(is_constant, 1, variance)
        self.variance.assign(variance)
        self.mean.assign(mean)
        self.count.assign(count)
        if (has_residuals & (abs(mean) > MAX_OFFSET_RATIO * np.sqrt(variance))).any():
            self.precise_mean = np.array(mean, np.float64)

    def _get_mean_residual(self) -> Value:
        """Return the rounding error of `mean`, or zero where `mean` has been reassigned since fitting."""
        assert self.precise_mean is not None
        rounded, residual = split_float64(self.precise_mean)
        return (convert_to_value(self.mean) == rounded) * residual

    def _standardize_values(self, x: Value, weights: Value | None = None) -> Value:
        rows, trace = ensure_last_axis(x), require_trace()
        if trace.options.training and trace.options.is_eager and not self.is_fitted:
            raise ValueError(
                f"{type(self).__name__} has not been fitted: call fit(x, y, loss=..., epochs=0) first"
            )
        get_trace_context().statistics_inputs.setdefault(self, []).append((rows, weights))
        if self.precise_mean is None or rows.shape[-1:] != self.mean.shape:  # which `standardize` rejects
            return standardize(rows, self.mean, self.variance).view(x.shape)
        centered = subtract_offset(rows, self.mean, self._get_mean_residual())
        return standardize(centered, create_filled(self.mean.shape, 0.0), self.variance).view(x.shape)

    def _get_extra_state(self) -> dict[str, object]:
        return super()._get_extra_state() | (
            {} if self.precise_mean is None else {"precise_mean": self.precise_mean}
        )


class Normalize(_StatisticsLayer):
    """`y = (x - mean) / sqrt(variance)` for each feature: (N, ..., features) to the same shape.

    The first `fit` computes `mean` and `variance` from the training rows and their sample weights, before any
    update. They are constant afterwards, and are saved with the model. A constant feature is only centered.
    64-bit inputs, such as timestamps, are centered before they are rounded to float32.
    """

    def forward(self, x: Value) -> Value:
        require_features(x.shape)
        return self._standardize_values(x)


class ScaleTargets(_StatisticsLayer):
    """`y = x * sqrt(variance) + mean`, as the last layer of a regression model. It preserves the shape.

    `mean` and `variance` are fitted to the training targets, as those of `Normalize` are to the inputs. The
    loss is computed on standardized targets, while `predict` and metrics use the original units. If float32
    cannot resolve the spread of the targets around their mean, `predict` returns float64.
    """

    def forward(self, x: Value) -> Value:
        y = standardize(ensure_last_axis(x), self.mean, self.variance, inverse=True).view(x.shape)
        get_trace_context().scaled_outputs[y.root] = (self, x)
        return y

    def _split_output(self, x: Value) -> tuple[Value, Parameter]:
        """Return the output for the input `x` as two terms, to be added in float64. The second is `mean`."""
        deviation = standardize(
            ensure_last_axis(x), create_filled(self.mean.shape, 0.0), self.variance, inverse=True
        )
        return deviation.view(x.shape) + self._get_mean_residual(), self.mean
