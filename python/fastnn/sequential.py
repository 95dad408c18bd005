"""Models whose layers follow one another."""

from collections.abc import Iterator
from typing import Any

from .graph.parameter import Parameter
from .layers.base import Layer
from .model import Model


class Sequential(Model):
    """Layers applied one after another. `model[i]` is the layer at index `i`."""

    _accepts_trees = True

    def __init__(self, *layers: Layer, seed: int | None = None) -> None:
        super().__init__(seed=seed)
        for index, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise TypeError(
                    f"Sequential takes layers as separate arguments, such as Sequential(Dense(8), "
                    f"ReLU()), but argument {index} is {layer!r}"
                )
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def _iter_members(self) -> Iterator[tuple[str, Layer | Parameter]]:
        return ((name.removeprefix("layers."), member) for name, member in super()._iter_members())

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


class Classifier(Sequential):
    """A `body` that computes features, and a `head` that computes a logit for each class."""

    def __init__(self, body: Layer, head: Layer, *, seed: int | None = None) -> None:
        super().__init__(body, head, seed=seed)

    @property
    def body(self) -> Layer:
        return self.layers[0]

    @property
    def head(self) -> Layer:
        """Setting it clears the class labels."""
        return self.layers[1]

    @head.setter
    def head(self, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"the head must be a layer, such as Dense(2), got {layer!r}")
        self.layers, self.classes = [self.body, layer], None

    def _get_task_layers(self) -> list[Layer]:
        return [self.head]
