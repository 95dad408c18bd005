"""Recurrent ops: one matrix multiplication for the inputs of all steps, then the time loop."""

from collections.abc import Callable, Sequence

from ..base.trees import get_leaves
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.target import Target
from .calling import (
    Tensor,
    convert_to_tree,
    convert_to_value,
    convert_with_shape,
    create_value_error,
    operation,
)
from .dense import compute_packed_shape, compute_weight_gradients, dense, pack_matrix, pack_weight
from .layout import slice_axis

type State = Value | tuple[Value, ...]
type InitialState = Tensor | Sequence[Tensor] | None
type RecurrentResult = Value | tuple[Value, State]

PACK_GATES = InternalOp("pack_gates", OpKind.LAYOUT, "weight", "packed")


class Cell:
    """A recurrent cell of cpp/kernels/recurrent/, and its forward and gradient ops.

    The forward kernel saves `gate_count` + `extra_count` values per unit and step for the gradient.
    `gates_product` says that a gate scales the recurrent product, which then has its own gradient.
    """

    def __init__(
        self,
        name: str,
        *,
        gate_count: int,
        extra_count: int,
        gates_product: bool = False,
        state: tuple[str, ...] = ("hidden",),
    ) -> None:
        self.name, self.gate_count, self.extra_count = name, gate_count, extra_count
        self.gates_product, self.state = gates_product, state
        self.gradient_op = InternalOp(
            f"{name}_gradient",
            OpKind.RECURRENT,
            "sequence? last? last_cell? gates extras? weight|packed",
            "input? product? first_hidden? first_cell?",
            "reverse",
            lower=lambda node, target, _: pack_matrix(node, target, transposed=True),
            overwrites={"input": ("gates",)},
        )
        self.op = Op(
            name,
            OpKind.RECURRENT,
            "input weight|packed bias_candidate? first_hidden? first_cell?",
            "sequence? last? last_cell? previous? gates? extras?",
            "reverse",
            gradient=self._compute_gradients,
            lower=self._pack_gates,
            overwrites={"gates": ("input",)},
            joins_from=1,
        )

    def split_state(self, state: InitialState) -> list[Value]:
        """Return the user's `state` as a list of values, which is empty for None."""
        parts = get_leaves(convert_to_tree(state))
        if len(parts) not in (0, len(self.state)):
            raise create_value_error(f"state must be {' and '.join(self.state)}, got {len(parts)} values")
        return [convert_to_value(part, "state") for part in parts]

    def join_state(self, parts: Sequence[Value]) -> State:
        """Return the `parts` of a state in the form that users receive."""
        return tuple(parts) if len(self.state) > 1 else parts[0]

    def _compute_gradients(self, node: Node, upstream: Values) -> Values:
        gates, previous = node.outputs["gates"], node.outputs["previous"]
        inputs = {
            **upstream,
            "gates": gates,
            "extras": node.outputs.get("extras"),
            "weight": node.inputs["weight"],
        }
        names = ("input", "product") if self.gates_product else ("input",)
        shapes = dict.fromkeys(names, gates.shape)
        shapes |= {name: value.shape for name, value in node.inputs.items() if name.startswith("first_")}
        gradients = dict(self.gradient_op(inputs, shapes, **node.attributes).outputs)
        recurrent_gradients = compute_weight_gradients(previous, gradients[names[-1]])
        gradients["weight"] = recurrent_gradients["weight"]
        if self.gates_product:
            unit_count = previous.shape[-1]
            start = (self.gate_count - 1) * unit_count
            gradients["bias_candidate"] = slice_axis(recurrent_gradients["bias"], 0, start, unit_count)
        return gradients

    def _pack_gates(self, node: Node, target: Target, _: Callable[[Value], bool]) -> None:
        unit_count = int(node.inputs["weight"].shape[0])
        column_count = self.gate_count * target.count_vectors(unit_count) * target.lane_count
        pack_weight(node, PACK_GATES, compute_packed_shape(node, target, unit_count, column_count))


LSTM = Cell("lstm", gate_count=4, extra_count=2, state=("hidden", "cell"))
GRU = Cell("gru", gate_count=3, extra_count=2, gates_product=True)
RNN = Cell("rnn", gate_count=1, extra_count=0)


def run_recurrence(
    cell: Cell,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor],
    *,
    bias_candidate: Tensor | None = None,
    state: Sequence[Value] = (),
    return_sequences: bool,
    reverse: bool,
) -> tuple[Value, list[Value]]:
    """Return the output, and the parts of the final state."""
    value, hidden_weight = convert_to_value(x), convert_to_value(weights[1], "weight_hidden")
    if value.ndim != 3:
        raise create_value_error(f"expected the shape (rows, steps, features) for x, got {value.shape}")
    row_count, step_count, _ = value.shape
    unit_count = hidden_weight.shape[0] if hidden_weight.ndim else 1
    width = cell.gate_count * unit_count
    input_weight = convert_to_value(weights[0], "weight_input")
    convert_with_shape("weight_hidden", hidden_weight, (unit_count, width))
    convert_with_shape("weight_input", input_weight, (*input_weight.shape[:1], width))
    inputs = {"input": dense(value, input_weight, weights[2]), "weight": hidden_weight}
    if bias_candidate is not None:
        inputs["bias_candidate"] = convert_with_shape("bias_candidate", bias_candidate, (unit_count,))
    for name, part in zip(cell.state, state, strict=False):
        inputs[f"first_{name}"] = convert_with_shape("state", part, (row_count, unit_count))
    shapes = {
        "sequence": (row_count, step_count, unit_count),
        "last": (row_count, unit_count),
        "last_cell": (row_count, unit_count),
        "previous": (row_count, step_count, unit_count),
        "gates": (row_count, step_count, width),
    }
    if cell.extra_count:
        shapes["extras"] = (row_count, step_count, cell.extra_count * unit_count)
    outputs = cell.op(inputs, shapes, reverse=bool(reverse)).outputs
    final_state = [outputs["last"], outputs["last_cell"]][: len(cell.state)]
    return outputs["sequence" if return_sequences else "last"], final_state


def _apply_cell(
    cell: Cell,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor],
    state: InitialState,
    return_state: bool,
    *,
    bias_candidate: Tensor | None = None,
    return_sequences: bool,
    reverse: bool,
) -> RecurrentResult:
    output, final_state = run_recurrence(
        cell,
        x,
        weights,
        bias_candidate=bias_candidate,
        state=cell.split_state(state),
        return_sequences=return_sequences,
        reverse=reverse,
    )
    return (output, cell.join_state(final_state)) if return_state else output


@operation
def lstm(
    x: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias: Tensor,
    *,
    state: InitialState = None,
    return_sequences: bool = False,
    return_state: bool = False,
    reverse: bool = False,
) -> RecurrentResult:
    """An LSTM over (N, T, F): its last output (N, H), or all of them (N, T, H).

    The weights are (F, 4H), (H, 4H) and (4H,), with gates in the order input, forget, cell, output.
    `state` is the initial `(hidden, cell)`, or zeros. With `return_state`, the result is `(output, state)`.
    """
    weights = (weight_input, weight_hidden, bias)
    return _apply_cell(
        LSTM, x, weights, state, return_state, return_sequences=return_sequences, reverse=reverse
    )


@operation
def gru(
    x: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias: Tensor,
    bias_candidate: Tensor,
    *,
    state: InitialState = None,
    return_sequences: bool = False,
    return_state: bool = False,
    reverse: bool = False,
) -> RecurrentResult:
    """A GRU, called like `lstm`, with 3H columns in the order reset, update, candidate.

    The reset gate applies after the candidate's product, to it and `bias_candidate` (H,). The state is
    only the hidden state.
    """
    weights = (weight_input, weight_hidden, bias)
    return _apply_cell(
        GRU,
        x,
        weights,
        state,
        return_state,
        bias_candidate=bias_candidate,
        return_sequences=return_sequences,
        reverse=reverse,
    )


@operation
def rnn(
    x: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias: Tensor,
    *,
    state: InitialState = None,
    return_sequences: bool = False,
    return_state: bool = False,
    reverse: bool = False,
) -> RecurrentResult:
    """`h = tanh(x @ weight_input + h @ weight_hidden + bias)` at each step, called like `gru`."""
    weights = (weight_input, weight_hidden, bias)
    return _apply_cell(
        RNN, x, weights, state, return_state, return_sequences=return_sequences, reverse=reverse
    )
