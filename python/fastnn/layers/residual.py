"""The residual block."""

from ..graph.nodes import Value
from .base import Layer


class Residual(Layer):
    """Residual block: `y = layers(x) + shortcut(x)`. Both terms must have the same shape.

    `layers` are applied in order, and `shortcut` defaults to the identity.
    """

    def __init__(self, *layers: Layer, shortcut: Layer | None = None) -> None:
        for layer in layers if shortcut is None else (*layers, shortcut):
            if not isinstance(layer, Layer):
                raise TypeError(
                    "Residual takes layers as separate arguments, and a layer or None as shortcut, got "
                    f"{layer!r}"
                )
        self.layers = list(layers)
        self.shortcut = shortcut

    def forward(self, x: Value) -> Value:
        shortcut_output = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layers:
            x = layer(x)
        if x.shape != shortcut_output.shape:
            raise ValueError(
                f"the output of layers has the shape {x.shape}, but that of shortcut has "
                f"{shortcut_output.shape}. Pass a shortcut with the same output shape, such as a 1x1 "
                "convolution"
            )
        return x + shortcut_output
