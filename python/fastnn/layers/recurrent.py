"""Recurrent layers."""

from typing import ClassVar

import numpy as np

from .. import ops
from ..base.arguments import validate_integer
from ..base.arrays import FloatArray
from ..graph.nodes import Value
from ..graph.parameter import Initializer, Parameter
from ..graph.sizes import Shape
from ..ops import recurrent
from ..ops.recurrent import InitialState
from .base import require_rank
from .initializers import InitializerSpec, resolve_initializer
from .trace_context import get_trace_context, reject_streaming
from .weighted import Penalty, _WeightedLayer


class _Recurrent(_WeightedLayer):
    _cell: ClassVar[recurrent.Cell]
    _immutable_after_build = ("units", "bidirectional")

    def __init__(
        self,
        units: int,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        bidirectional: bool = False,
        stateful: bool = False,
        initializer: InitializerSpec = "lecun",
        hidden_initializer: InitializerSpec = "glorot",
        penalty: Penalty | None = None,
    ) -> None:
        super().__init__(initializer, penalty)
        resolve_initializer(hidden_initializer)
        self.units = validate_integer("units", units)
        self.return_sequences = bool(return_sequences)
        self.return_state = bool(return_state)
        self.bidirectional = bool(bidirectional)
        self.stateful = bool(stateful)
        self.hidden_initializer = hidden_initializer

    def _get_direction_suffixes(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _get_bias_initializer(self) -> Initializer | float:
        return 0.0

    def build(self, input_shape: Shape) -> None:
        width = self._cell.gate_count * self.units
        for suffix in self._get_direction_suffixes():
            parameters = {
                "weight_input": self._create_weight((*input_shape[-1:], width)),
                "weight_hidden": Parameter((self.units, width), resolve_initializer(self.hidden_initializer)),
                "bias": Parameter((width,), self._get_bias_initializer()),
            }
            if self._cell.gates_product:
                parameters["bias_candidate"] = Parameter((self.units,))
            for name, parameter in parameters.items():
                setattr(self, name + suffix, parameter)

    def forward(
        self, x: Value, *, state: InitialState = None
    ) -> Value | tuple[Value, Value | tuple[Value, ...]]:
        require_rank(x.shape, 3, "(rows, steps, features)")
        initial_state = self._cell.split_state(state)
        if self.stateful and (self.bidirectional or initial_state):
            raise ValueError(
                "a layer with stateful=True continues from the previous batch, so it cannot be "
                f"bidirectional or take a state, got bidirectional={self.bidirectional} and "
                f"{len(initial_state)} state arrays"
            )
        if self.bidirectional:
            reject_streaming(f"{type(self).__name__} with bidirectional=True depends on later time steps")
            output, final_state = self._run_bidirectional(x, initial_state)
        elif (recurrent_state := get_trace_context().recurrent_state) is not None and (
            self.stateful or recurrent_state.is_streaming
        ):
            shapes = [(x.shape[0], self.units)] * len(self._cell.state)
            output, final_state = self._run_direction(
                x, recurrent_state.get_initial(self, shapes) or initial_state, ""
            )
            recurrent_state.set_final(self, x, final_state)
        else:
            output, final_state = self._run_direction(x, initial_state, "")
        return (output, self._cell.join_state(final_state)) if self.return_state else output

    def _run_direction(self, x: Value, state: list[Value], suffix: str) -> tuple[Value, list[Value]]:
        attributes = vars(self)
        weights = [
            self._register_penalty(attributes[name + suffix]) for name in ("weight_input", "weight_hidden")
        ]
        return recurrent.run_recurrence(
            self._cell,
            x,
            (weights[0], weights[1], attributes[f"bias{suffix}"]),
            bias_candidate=attributes.get(f"bias_candidate{suffix}"),
            state=state,
            return_sequences=self.return_sequences,
            reverse=bool(suffix),
        )

    def _run_bidirectional(self, x: Value, state: list[Value]) -> tuple[Value, list[Value]]:
        for component in state:
            if component.shape != (x.shape[0], 2 * self.units):
                raise ValueError(
                    f"state must have the shape {(x.shape[0], 2 * self.units)}, got {component.shape}"
                )
        forward_output, forward_state = self._run_direction(
            x, [component[:, : self.units] for component in state], ""
        )
        reverse_output, reverse_state = self._run_direction(
            x, [component[:, self.units :] for component in state], "_reverse"
        )
        final_state = [ops.concatenate(pair) for pair in zip(forward_state, reverse_state, strict=True)]
        return ops.concatenate([forward_output, reverse_output]), final_state


def _initialize_lstm_bias(_: np.random.Generator, shape: tuple[int, ...]) -> FloatArray:
    """Return an LSTM bias of 1 for the forget gates, so that gradients initially span many time steps."""
    return np.repeat(np.array([0, 1, 0, 0], np.float32), shape[0] // 4)


class LSTM(_Recurrent):
    """Long short-term memory: (N, T, F) to (N, units), or to (N, T, units) with `return_sequences`.

        i, f, g, o = split(x[:, t] @ weight_input + h @ weight_hidden + bias, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    The parameters are `weight_input` (F, 4 * units), `weight_hidden` (units, 4 * units) and `bias`. A
    bidirectional layer has a second set with the suffix `_reverse`, whose outputs and states are concatenated
    after the forward ones on the last axis.

    `layer(x, state=(hidden, cell))` sets the initial state, which defaults to zeros. With `return_state` the
    layer returns `(output, state)`. In a `stateful` layer, each row starts from the final state of the same
    row in the previous batch, and gradients are truncated between batches.
    """

    _cell = recurrent.LSTM

    def _get_bias_initializer(self) -> Initializer:
        return _initialize_lstm_bias


class GRU(_Recurrent):
    """Gated recurrent unit, with the options and the input and output shapes of `LSTM`.

        r_x, z_x, n_x = split(x[:, t] @ weight_input + bias, 3)
        r_h, z_h, n_h = split(h @ weight_hidden, 3)
        r, z = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
        h = z * h + (1 - z) * tanh(n_x + r * (n_h + bias_candidate))

    `r` is the reset gate and `z` the update gate. `bias_candidate` has the shape (units,). The state is `h`.
    """

    _cell = recurrent.GRU


class RNN(_Recurrent):
    """Elman network, with the options and the input and output shapes of `LSTM`. The state is `h`.

    h = tanh(x[:, t] @ weight_input + h @ weight_hidden + bias)
    """

    _cell = recurrent.RNN
