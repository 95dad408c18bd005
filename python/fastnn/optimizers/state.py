"""The per-parameter state of an optimizer."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from weakref import WeakKeyDictionary

import numpy as np

from ..graph.parameter import Parameter
from .update_rules import UpdateRule

_cleared_versions: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()


class OptimizerState:
    """The slots of each parameter, such as Adam's moments, and its update count.

    Slots are stored by their index in the rule, so a change of rule, such as to Nesterov momentum, keeps
    them.
    """

    def __init__(
        self,
        slots: dict[Parameter, list[Parameter]] | None = None,
        update_counts: dict[Parameter, int] | None = None,
    ) -> None:
        self._slots = slots or {}
        self._update_counts = update_counts or {}

    @property
    def slots(self) -> Mapping[Parameter, list[Parameter]]:
        return MappingProxyType(self._slots)

    @property
    def update_counts(self) -> Mapping[Parameter, int]:
        """A parameter that was frozen for some steps has a lower count."""
        return MappingProxyType(self._update_counts)

    def get_slots(self, parameter: Parameter, rule: UpdateRule) -> dict[str, Parameter]:
        """Return the slots of `parameter` by name. A new slot is zero."""
        return dict(zip(rule.slot_names, self.reserve_slots(parameter, len(rule.slot_names)), strict=True))

    def reserve_slots(self, parameter: Parameter, slot_count: int) -> list[Parameter]:
        """Return the first `slot_count` slots of `parameter`."""
        slots = self._slots.setdefault(parameter, [])
        slots += [Parameter(parameter.shape, trainable=False) for _ in range(slot_count - len(slots))]
        return slots[:slot_count]

    def list_slots(self, parameter: Parameter, rule: UpdateRule) -> list[Parameter]:
        """Return those slots of `rule` that exist. A matrix under `Muon` has fewer than other parameters."""
        return self._slots.get(parameter, [])[: len(rule.slot_names)]

    def count_updates(self, parameters: Iterable[Parameter], step_count: int) -> None:
        counts = self._update_counts
        for parameter in parameters:
            if parameter.trainable:
                counts[parameter] = counts.get(parameter, 0) + step_count

    def list_counters(
        self, increments: Mapping[Parameter, int]
    ) -> list[tuple[dict[Parameter, int], Parameter, int]]:
        """Return the location of each update count with its increment, for a compiled step to apply."""
        return [(self._update_counts, parameter, increment) for parameter, increment in increments.items()]

    def set_update_counts(self, update_counts: Mapping[Parameter, int]) -> None:
        self._update_counts.update(update_counts)

    def adopt_copies(self, parameters: Collection[Parameter], copies: list[Parameter]) -> None:
        """Move the state of `copies` to those of `parameters` that have equal values, and remove them."""
        copies[:] = [copy for copy in copies if copy not in parameters]
        for parameter in parameters:
            matches = (copy for copy in copies if np.array_equal(copy.memory, parameter.memory))
            if parameter not in self._update_counts and (copy := next(matches, None)) is not None:
                copies.remove(copy)
                self._slots[parameter] = self._slots.pop(copy, [])
                self._update_counts[parameter] = self._update_counts.pop(copy)

    def retain_parameters(self, parameters: Iterable[Parameter]) -> None:
        """Delete the state of all other parameters, whose layers have left the model."""
        for parameter in (self._slots.keys() | self._update_counts.keys()) - set(parameters):
            self._slots.pop(parameter, None)
            self._update_counts.pop(parameter, None)

    def clear_unused_slots(self, rule: UpdateRule) -> None:
        """Zero the slots that `rule` does not use, as saving and loading the model would."""
        used_count = len(rule.slot_names)
        for slots in self._slots.values():
            for slot in slots[used_count:]:
                _clear_slot(slot)

    def reset_slots(self) -> None:
        """Zero the slots and update counts. The slots change in place, so that Programs stay valid."""
        for parameter in self._update_counts:
            for slot in self._slots.get(parameter, ()):
                _clear_slot(slot)
        self._update_counts.clear()


def _clear_slot(slot: Parameter) -> None:
    """Zero `slot` unless nothing has written it since the last time: it may be as large as a table."""
    if _cleared_versions.get(slot) != slot.version:
        slot.memory.fill(0)
        _cleared_versions[slot] = slot.version
