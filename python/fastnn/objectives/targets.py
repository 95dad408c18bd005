"""What losses and metrics know about one output and its targets."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..base.arrays import Array, InvalidValueError
from ..graph.nodes import Value
from .activations import Activation


@dataclass(frozen=True, eq=False)
class Targets:
    """The targets of one output, for validation. They are finite, and any labels are in range."""

    name: str
    values: Array
    are_labels: bool
    activation: Activation  # the model's final one
    lengths: Array | None  # of the sequences in `values`, if they differ
    output_shape: tuple[Any, ...]  # its second size may be an array of lengths

    def check_probabilities(self) -> None:
        extremes = (np.argmin, self.values.min() < 0), (np.argmax, self.values.max() > 1)
        for find_index, is_out_of_range in extremes:
            if is_out_of_range:
                message = f"the probabilities in {self.name} must be in [0, 1], but"
                raise InvalidValueError.from_flat_index(message, self.values, int(find_index(self.values)))


class OutputSpec(Protocol):
    """How an output relates to its targets. A `Loss` and a `LearningRule` both implement it."""

    @property
    def activation(self) -> Activation:
        """The function that converts the output to class probabilities, if there is one."""

    @property
    def is_regression(self) -> bool: ...

    @property
    def pads_targets(self) -> bool:
        """Whether the targets are label sequences that are not aligned with the output's time steps."""

    @property
    def embeds_targets(self) -> bool:
        """Whether the targets are inputs too, and the loss takes the model's outputs for them."""

    @property
    def ignore_label(self) -> int | None: ...

    def check_targets(self, targets: Targets) -> None: ...


@dataclass(frozen=True, eq=False)
class OutputBatch:
    """One traced output of a batch, with its targets and their weights."""

    outputs: Value
    targets: Value
    weights: Value | None
    spec: OutputSpec
    offset: tuple[float, ...] | None = None  # near each column's targets, if they are far from zero
    # Under mixup, the fraction of the loss that these targets have, and the batch that has the remainder.
    mixture: tuple[Value, OutputBatch] | None = None
