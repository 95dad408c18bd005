"""`Model.step` for generation: it returns only the logits of each row's last position, or their argmax."""

from collections.abc import Mapping
from typing import Any

from ... import ops
from ...base.arrays import Array
from ...execution.compiled_function import CompiledFunction
from ...execution.model_functions import ModelFunctions, ModelInfo, ModelSpecialization, TraceResults
from ...execution.stepping import State, repeat_step, run_step
from ...graph.nodes import Value
from ...graph.sizes import get_shape_key
from ...graph.trace import TraceOptions
from ...layers.trace_context import CarryMode
from ...model import Model
from ...objectives.activations import get_logits
from ...objectives.step import TracedBatch
from ...ops.dense import DENSE, apply_dense_transposed


class NextTokenFunctions(ModelFunctions):
    """A second set of a model's compiled functions, whose traces end in the next token or its logits."""

    def __init__(self, model: Model, *, is_greedy: bool) -> None:
        super().__init__(model)
        self._is_greedy = is_greedy

    def run_step(
        self, tokens: object, state: Mapping[str, Array] | None, precision: str
    ) -> tuple[Array, State]:
        if isinstance(result := repeat_step(self, tokens, state, precision), tuple):
            return result
        model = self.model
        assert isinstance(model, Model)
        data = model._create_reader().read_arrays(tokens)
        with model._lock_and_build(data):
            return run_step(self, tokens, data, state, precision, result)

    def specialize(
        self,
        function: CompiledFunction[ModelInfo],
        key: object,
        options: TraceOptions,
        carry_mode: CarryMode | None,
        trace_results: TraceResults,
        *args: Any,
        **kwargs: Any,
    ) -> ModelSpecialization:
        """Trace `_trace_result` in place of `trace_results`."""
        return super().specialize(function, key, options, carry_mode, self._trace_result, *args, **kwargs)

    def _trace_result(self, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        if not isinstance(batch.outputs, Value) or batch.outputs.ndim != 3:
            raise ValueError(
                f"network must return logits of the shape (rows, tokens, vocabulary), got {batch.outputs}"
            )
        logits = _select_last_position(get_logits(batch.outputs))
        result = ops.argmax(logits) if self._is_greedy else logits
        return [result], ModelInfo.from_outputs(result)


def _select_last_position(logits: Value) -> Value:
    """Return `logits[:, -1]`. A final dense layer is applied again, to that position alone."""
    node = logits.get_producer(DENSE)
    if node is None or get_shape_key(node.outputs["y"].shape) != get_shape_key(logits.shape):
        return logits[:, -1]
    apply_layer = apply_dense_transposed if node.attributes["transposed"] else ops.dense
    return apply_layer(node.inputs["x"][:, -1], node.inputs["weight"], node.inputs.get("bias"))
