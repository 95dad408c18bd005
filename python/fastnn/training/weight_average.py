"""An exponential moving average of the weights.

Whenever user code can run, the parameters hold the average, so predictions, callbacks, files and exports need
no code for it. They hold the trained weights only while steps run.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ..base.arrays import FloatArray
from ..graph.nodes import OwnerScope
from ..graph.parameter import Parameter
from ..graph.program import Feed
from ..graph.trace import InputKey, require_trace
from ..layers.base import Layer
from ..layers.normalization import BatchNorm
from ..ops.update import apply_update

_COEFFICIENT_KEY = "average coefficient"


def select_averaged_parameters(model: Layer) -> list[Parameter]:
    """Return the trainable parameters, and the running statistics, which must lag as much as the weights."""
    frozen = model._get_frozen_parameters()
    statistics = [
        parameter
        for _, layer in model._iter_layers()
        if isinstance(layer, BatchNorm) and layer._has_input_shape
        for parameter in (layer.running_mean, layer.running_variance)
        if parameter not in frozen
    ]
    return [*model.trainable_parameters().values(), *statistics]


class WeightAverage:
    """The first update copies the weights, and each later one is `average += (1 - decay) * difference`."""

    def __init__(self) -> None:
        self.update_count = 0
        self._slots: dict[Parameter, Parameter] = {}  # the averages, which the training step updates
        self._trained_weights: dict[Parameter, FloatArray] = {}  # while the parameters hold the average
        self._training_parameters: Sequence[Parameter] = ()  # those that hold their trained weights now

    def get_slot(self, parameter: Parameter) -> Parameter:
        if parameter not in self._slots:
            self._slots[parameter] = Parameter(parameter.shape, trainable=False)
        return self._slots[parameter]

    def get_trained_weights(self) -> dict[Parameter, FloatArray]:
        """A parameter that has been assigned other values than its average continues from those instead."""
        return {
            parameter: values
            for parameter, values in self._trained_weights.items()
            if np.array_equal(parameter.memory, self._slots[parameter].memory)
        }

    def set_trained_weights(self, trained_weights: Mapping[Parameter, FloatArray], update_count: int) -> None:
        """Take the current values of the parameters as the average of `update_count` updates."""
        self._trained_weights, self.update_count = dict(trained_weights), update_count
        for parameter in trained_weights:
            _copy_values(parameter.memory, self.get_slot(parameter))

    def swap_in_trained_weights(self, parameters: Sequence[Parameter]) -> None:
        """Prepare `parameters` for steps. Any other parameter keeps its average as its weights."""
        if not (parameters or self._slots):
            return
        trained_weights = self.get_trained_weights()
        self._slots = {parameter: self.get_slot(parameter) for parameter in parameters}
        self._trained_weights, self._training_parameters = {}, parameters
        if trained_weights.keys().isdisjoint(parameters):
            self.update_count = 0
        for parameter, slot in self._slots.items():
            if parameter in trained_weights:
                _copy_values(trained_weights[parameter], parameter)
            else:
                _copy_values(parameter.memory, slot)

    def swap_in_average(self) -> Sequence[Parameter]:
        """Return the parameters that held their trained weights."""
        parameters, self._training_parameters = self._training_parameters, ()
        for parameter in parameters:
            self._trained_weights[parameter] = parameter.memory.copy()
            _copy_values(self._slots[parameter].memory, parameter)
        return parameters

    def suspend_training(self) -> Callable[[], None]:
        """Swap in the average, and return the function that undoes it."""
        parameters = self.swap_in_average()
        return partial(self.swap_in_trained_weights, parameters) if parameters else lambda: None

    def discard_average(self) -> None:
        """Leave the parameters as they are."""
        self._trained_weights, self._training_parameters, self.update_count = {}, (), 0

    def trace_updates(self, parameters: Sequence[Parameter]) -> None:
        """Update the averages of the weights that the current trace has updated, and of all statistics.

        With `micro_batch_size`, another Program has updated the statistics.
        """
        trace = require_trace()
        coefficient, updated = trace.add_input(_COEFFICIENT_KEY, (1, 1)), trace.get_updated_parameters()
        with OwnerScope("weight average"):
            for parameter in (item for item in parameters if item in updated or not item.trainable):
                # SGD computes `average -= (decay - 1) * (weights - average)` in one pass.
                average = trace.convert_to_value(self.get_slot(parameter))
                apply_update("sgd", average, trace.get_latest_value(parameter), [], coefficient, decay=-1)

    def create_feeds(self, decay: float, step_count: int) -> dict[InputKey, Feed]:
        table = np.full((step_count, 1), decay - 1)
        if not self.update_count:
            table[0] = -1
        return {_COEFFICIENT_KEY: (table, None)}


def _copy_values(values: FloatArray, destination: Parameter) -> None:
    destination.memory[...] = values
    destination.mark_modified()
