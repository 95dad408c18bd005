"""The optimizers that a model holds in attributes, and their state by parameter name."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..graph.parameter import Parameter
from ..layers.base import Layer
from .base import Optimizer


class StepCounts(NamedTuple):
    """The state of `Optimizer.step`, except for the values of its slots."""

    step_count: int
    parameter_counts: dict[str, tuple[int, int]]  # the update count and the slot count, by parameter name


def find_optimizers(model: Layer) -> dict[str, Optimizer]:
    """Return the optimizers in the attributes of `model` and its layers, each under its first name."""
    names: dict[Optimizer, str] = {}
    for prefix, layer in model._iter_layers():
        for attribute, value in vars(layer).copy().items():
            if attribute not in layer._untraced:
                for name, optimizer in _iter_optimizers(f"{prefix}.{attribute}".lstrip("."), value):
                    names.setdefault(optimizer, name)
    return {name: optimizer for optimizer, name in names.items()}


def _iter_optimizers(name: str, value: object) -> Iterator[tuple[str, Optimizer]]:
    if isinstance(value, Optimizer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Optimizer | list | tuple | dict):
                yield from _iter_optimizers(f"{name}.{key}", item)


def get_step_counts(optimizer: Optimizer, parameters: Mapping[str, Parameter]) -> StepCounts:
    state, rule = optimizer._state, optimizer._get_rule()
    counts = {
        name: (state.update_counts[parameter], len(state.list_slots(parameter, rule)))
        for name, parameter in parameters.items()
        if parameter in state.update_counts
    }
    return StepCounts(optimizer._step_count, counts)


def set_step_counts(optimizer: Optimizer, counts: StepCounts, parameters: Mapping[str, Parameter]) -> None:
    """Give `optimizer` these `counts`. The caller then fills its slots."""
    optimizer._state.reset_slots()
    optimizer._state.set_update_counts(
        {parameters[name]: update_count for name, (update_count, _) in counts.parameter_counts.items()}
    )
    optimizer._step_count = counts.step_count


def reserve_slots(
    optimizer: Optimizer, counts: StepCounts, parameters: Mapping[str, Parameter]
) -> list[Parameter]:
    """Return the slots that `counts` describes, in order."""
    return [
        slot
        for name, (_, slot_count) in counts.parameter_counts.items()
        for slot in optimizer._state.reserve_slots(parameters[name], slot_count)
    ]
