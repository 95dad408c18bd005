"""Base class of layers that convert raw input data to numbers before a Program runs."""

from collections.abc import Iterable

from ..base.arrays import Array
from ..data.keys import ColumnKey
from ..graph.nodes import Value
from .base import Layer


class _Encoder(Layer):
    """Encodes each input of a type that it accepts or, if `input` is set, only that key or index."""

    def __init__(self, input: str | int | None) -> None:
        self.input = input

    def _accepts_input(self, data: object) -> bool:
        raise NotImplementedError

    def _encode_input(self, name: str, data: object) -> Array | list[Array]:
        raise NotImplementedError


class _TokenEncoder(_Encoder):
    """Encodes texts as token indices. A `state_dict` holds a checksum of the mapping."""

    def forward(self, x: Value) -> Value:
        return x

    def _compute_checksum(self) -> int:
        raise NotImplementedError

    def _get_extra_state(self) -> dict[str, object]:
        return super()._get_extra_state() | {"token_checksum": self._compute_checksum()}

    def _set_extra_state(self, state: dict[str, object]) -> None:
        checksum, expected = state.pop("token_checksum", None), self._compute_checksum()
        if checksum != expected:
            raise ValueError(
                f"state has the token_checksum {checksum}, expected {expected}: it is from a model with "
                f"another vocabulary than {self!r}. Build the model with the same tokens and options, or use "
                "save and load"
            )
        super()._set_extra_state(state)


def select_encoders(layers: Iterable[Layer]) -> list[Layer]:
    return [layer for layer in layers if isinstance(layer, _Encoder)]


def find_encoder(layers: Iterable[Layer], key: ColumnKey, data: object) -> _Encoder | None:
    """Return the encoder of the input `key` among `layers`, or None."""
    encoders = [
        layer
        for layer in layers
        if isinstance(layer, _Encoder)
        and (layer.input is None or key.path == (layer.input,))
        and layer._accepts_input(data)
    ]
    if len(encoders) > 1:
        raise ValueError(
            f"{key} matches {len(encoders)} {type(encoders[0]).__name__} layers, expected one: pass input= "
            "to each"
        )
    return encoders[0] if encoders else None
