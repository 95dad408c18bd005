"""The entries of a `state_dict` that are not parameters.

A layer's extra state is JSON, in the tags of model files, as a uint8 array named `<layer>._extra_state`. The
arrays that it refers to are named `<layer>._extra_state.array/<i>`.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..base.arrays import Array, convert_to_numeric
from ..base.encoding import Decoder, Encoder


class StateDict(dict[str, Array]):
    """Arrays by name. That of a model also carries its class labels, column names and image formats."""

    schema: dict[str, Any] | None = None
    # For each layer of a user's class, by name: its arguments, and the plain data that it has set itself.
    constants: dict[str, tuple[str, dict[str, Any]]] | None = None


def _get_key(layer_name: str) -> str:
    return f"{layer_name}._extra_state".removeprefix(".")


def encode_extra_state(layer_name: str, state: dict[str, Any]) -> dict[str, Array]:
    if not state:
        return {}
    encode, key = Encoder(), _get_key(layer_name)
    text = json.dumps(encode(state, key))
    arrays = {f"{key}.{name}": array.copy() for name, array in encode.arrays.items()}
    return {key: np.frombuffer(text.encode(), np.uint8).copy(), **arrays}


def decode_extra_states(
    entries: Mapping[str, Any], layer_names: Iterable[str]
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Return the extra state of those layers that have one in `entries`, and the other entries."""
    states, remaining = {}, dict(entries)
    for layer_name in layer_names:
        if (key := _get_key(layer_name)) not in remaining:
            continue
        arrays = {
            name.removeprefix(f"{key}."): convert_to_numeric(name, remaining.pop(name)).copy()
            for name in list(remaining)
            if name.startswith(f"{key}.")
        }
        try:
            # An average of equal entries has become floats.
            text = convert_to_numeric(key, remaining.pop(key)).round().astype(np.uint8).tobytes()
            states[layer_name] = dict(Decoder((), arrays)(json.loads(text)))
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(
                f"{key!r} is not as state_dict returned it: it holds no weights, so copy it unchanged"
            ) from error
    return states, remaining
