"""The optimizers in a model's attributes as a part of its file. See docs/model-files.md."""

from typing import Any

from ..base.arguments import validate_integer
from ..base.encoding import Decoder, Encoder, set_attributes
from ..layers.base import Layer
from ..optimizers.attached import StepCounts, find_optimizers, get_step_counts, reserve_slots, set_step_counts


def describe_optimizer_settings(model: Layer, encode: Encoder) -> dict[str, Any]:
    """Return the changed settings of the optimizers that constructors create. Others are encoded whole."""
    return {
        name: encode.encode_attributes(optimizer._get_changes(), optimizer)
        for name, optimizer in find_optimizers(model).items()
        if not encode.has_encoded(optimizer)
    }


def restore_optimizer_settings(model: Layer, entries: dict[str, Any], decode: Decoder) -> None:
    optimizers = find_optimizers(model)
    for name, changes in entries.items():
        set_attributes(optimizers[name], decode.decode_attributes(changes))


def describe_optimizer_states(model: Layer, encode: Encoder) -> dict[str, Any]:
    parameters, entries = model.parameters(), {}
    for name, optimizer in find_optimizers(model).items():
        counts = get_step_counts(optimizer, parameters)
        entries[name] = {
            "steps": counts.step_count,
            "counts": counts.parameter_counts,
            "moments": [encode(slot.memory, name) for slot in reserve_slots(optimizer, counts, parameters)],
        }
    return entries


def restore_optimizer_states(model: Layer, entries: dict[str, Any], decode: Decoder) -> None:
    parameters, optimizers = model.parameters(), find_optimizers(model)
    for name, entry in entries.items():
        optimizer = optimizers[name]
        slot_limit = len(optimizer._get_rule().slot_names) + 1
        counts = StepCounts(
            validate_integer("steps", entry["steps"], 0, 2**62),
            {
                key: (
                    validate_integer("counts", updates, 0, 2**62),
                    validate_integer("counts", slots, 0, slot_limit),
                )
                for key, (updates, slots) in entry["counts"].items()
            },
        )
        set_step_counts(optimizer, counts, parameters)
        for slot, item in zip(reserve_slots(optimizer, counts, parameters), entry["moments"], strict=True):
            slot.adopt_memory(decode(item), f"a moment of {name!r}")
