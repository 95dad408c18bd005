"""Side outputs that layers record during tracing: loss terms, penalties, statistics and recurrent state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from ..graph.dim import Size
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Expression, Shape
from ..graph.trace import require_trace
from ..ops.elementwise import add
from ..ops.norms import compute_l1_l2_penalty

# Which layers carry their state between batches: only the stateful ones, or all of them in the first or a
# later call of `Model.step`.
type CarryMode = Literal["stateful", "first step", "next step"]


@dataclass(eq=False)
class RecurrentState:
    """Recurrent state, whose trace inputs and outputs have the same names."""

    mode: CarryMode
    names: Mapping[Any, str]  # of the layers
    final_values: dict[str, Value] = field(default_factory=dict)
    lengths: list[tuple[object, Size]] = field(default_factory=list)  # (layer, time step count) pairs

    @property
    def is_streaming(self) -> bool:
        return self.mode != "stateful"

    def get_initial(self, layer: object, shapes: Sequence[Shape]) -> list[Value]:
        """Add the state of `layer` as trace inputs, or return [] in a first step. Call `set_final` next."""
        names = self._get_state_names(layer, len(shapes))
        return (
            []
            if self.mode == "first step"
            else list(map(require_trace().add_input, names, shapes, strict=True))
        )

    def set_final(self, layer: object, x: Value, components: Sequence[Value]) -> None:
        """Record the state of `layer` after its input `x`."""
        self.lengths.append((layer, x.shape[1]))
        self.final_values |= zip(self._get_state_names(layer, len(components)), components, strict=True)

    def _get_state_names(self, layer: object, count: int) -> list[str]:
        prefix = f"{self.names.get(layer, '')}/state"
        start = sum(name.startswith(prefix) for name in self.final_values)  # a layer may be called twice
        return [f"{prefix}{index}" for index in range(start, start + count)]


@dataclass(eq=False)
class TraceContext:
    """What the layers have recorded in one trace."""

    outputs: dict[Any, Any] = field(default_factory=dict)  # of each layer's last call
    loss_terms: list[Value] = field(default_factory=list)  # of the loss
    loss_term_names: dict[int, str] = field(default_factory=dict)  # by index, for the terms that have one
    # For each loss term that is not a mean over the rows, the shape that it is averaged over.
    reduction_shapes: dict[Value, Shape] = field(default_factory=dict)
    penalties: dict[Parameter, tuple[float, float]] = field(default_factory=dict)  # L1 and L2 coefficients
    # For each layer that is fitted to a mean and variance, the values and their sample weights.
    statistics_inputs: dict[Any, list[tuple[Value, Value | None]]] = field(default_factory=dict)
    # For each output in the units of the targets, its `ScaleTargets` layer and that layer's input.
    scaled_outputs: dict[Value, tuple[Any, Value]] = field(default_factory=dict)
    # For each length that learned positions index, its limit, which `Model.step` applies to whole sequences.
    max_lengths: dict[Expression, int] = field(default_factory=dict)
    recurrent_state: RecurrentState | None = None
    # Sums a value over all MPI ranks. Set if a rank's shard of a batch can be a single row.
    all_reduce: Callable[[Value], Value] | None = None

    def compute_weight_penalties(self) -> list[Value]:
        """Return the loss term of each penalized weight."""
        return [
            compute_l1_l2_penalty(require_trace().convert_to_value(weight), *coefficients)
            for weight, coefficients in self.penalties.items()
        ]

    def compute_named_penalties(self) -> dict[str, Value]:
        """Return the sum of the loss terms of each name. Unnamed ones and weight penalties are "penalty"."""
        terms: dict[str, list[Value]] = {}
        for index, term in enumerate([*self.loss_terms, *self.compute_weight_penalties()]):
            terms.setdefault(self.loss_term_names.get(index, "penalty"), []).append(term)
        return {name: reduce(add, values) for name, values in terms.items()}

    def compute_total_penalty(self) -> Value | None:
        """Return the sum of all loss terms and weight penalties, or None."""
        terms = [*self.loss_terms, *self.compute_weight_penalties()]
        return reduce(add, terms) if terms else None


def get_trace_context() -> TraceContext:
    return require_trace().get_context(TraceContext)


def reject_streaming(reason: str) -> None:
    """Raise ValueError under `Model.step`. For layers whose output depends on later time steps."""
    if (recurrent_state := get_trace_context().recurrent_state) is not None and recurrent_state.is_streaming:
        raise ValueError(f"{reason}, so step() cannot run it incrementally: use predict")


def split_output(output: Value) -> tuple[Value, Parameter | None]:
    """Return `output`, and the offset to add to it in float64 if `ScaleTargets` needs one."""
    layer, scaled = get_trace_context().scaled_outputs.get(output.root, (None, output))
    if layer is None or layer.precise_mean is None or scaled.shape != output.shape:
        return output, None
    return layer._split_output(scaled)  # type: ignore[no-any-return]
