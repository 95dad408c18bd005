"""Work that passes move into a kernel call. The type parameter `Tensor` is the graph's value type."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from .dim import Size
from .dtypes import Precision
from .sizes import Shape


class Epilogue[Tensor](NamedTuple):
    """Applied to the output "y" in order: add `addend`, ReLU, and zero it where `mask` is not positive."""

    addend: Tensor | None = None
    has_relu: bool = False
    mask: Tensor | None = None


class BroadcastInput(NamedTuple):
    """An input of shape (outer, inner) that the kernel reads as (outer, repeat_count, inner)."""

    repeat_count: Size
    inner_size: Size
    is_mean: bool  # whether the values are divided by `repeat_count`


class SlicedInput(NamedTuple):
    """An input of which the kernel reads `run_length` elements every `stride`, starting at `offset`."""

    run_length: int
    stride: int
    offset: int


class FusedPool(NamedTuple):
    """A max pool whose windows tile a convolution's output. It adds the output "argmax"."""

    window_size: Shape
    unpooled_size: Shape


class GradientAdjustments(NamedTuple):
    """Clip the gradient to `clip_limit`, then add `l2_decay * parameter + l1_decay * sign(parameter)`."""

    clip_limit: float
    l2_decay: float
    l1_decay: float


class FusedUpdate[Tensor](NamedTuple):
    """An optimizer update that consumes a gradient in cache. cpp/kernels' `GradientSink` defines it."""

    algorithm: str
    parameter: Tensor
    slots: tuple[Tensor, ...]
    coefficients: Tensor
    scale: Tensor | None
    adjustments: GradientAdjustments


class FusedWork[Tensor](NamedTuple):
    """Everything that a kernel call does beyond its op."""

    epilogue: Epilogue[Tensor] = Epilogue()
    input_views: Mapping[str, BroadcastInput | SlicedInput] = MappingProxyType({})  # by input name
    pool: FusedPool | None = None
    has_statistics: bool = False  # adds the outputs "mean" and "variance" of each channel of "y"
    updates: Mapping[str, FusedUpdate[Tensor]] = MappingProxyType({})  # by gradient name
    precision: Precision = Precision.FLOAT32

    def get_operands(self) -> list[Tensor]:
        operands = [self.epilogue.addend, self.epilogue.mask]
        for update in self.updates.values():
            operands += (update.coefficients, update.scale, update.parameter, *update.slots)
        return [operand for operand in operands if operand is not None]

    def map_operands(self, function: Callable[[Tensor], Tensor]) -> FusedWork[Tensor]:
        """Return a copy in which `function` has replaced each operand."""

        def map_optional(operand: Tensor | None) -> Tensor | None:
            return None if operand is None else function(operand)

        addend, has_relu, mask = self.epilogue
        updates = {
            name: update._replace(
                parameter=function(update.parameter),
                slots=tuple(map(function, update.slots)),
                coefficients=function(update.coefficients),
                scale=map_optional(update.scale),
            )
            for name, update in self.updates.items()
        }
        epilogue = Epilogue(map_optional(addend), has_relu, map_optional(mask))
        return self._replace(epilogue=epilogue, updates=updates)
