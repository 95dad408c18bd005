"""Traces and runs a model for its outputs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..base.arrays import FloatArray
from ..base.ragged import Ragged, Rows, allocate_rows, get_values, replace_values, unpack_rows
from ..base.trees import Path, flatten_tree, is_container, map_paths
from ..graph.dtypes import Precision
from ..graph.nodes import Value
from ..layers.base import Layer
from ..layers.trace_context import CarryMode, get_trace_context, split_output
from ..objectives.activations import Activation, add_complement, convert_to_probabilities
from ..objectives.step import TracedBatch, lookup_setting
from .batching import MAX_CHUNK_VALUES
from .data_checks import check_constraints
from .inference import InferencePass
from .model_functions import ModelFunctions, ModelInfo, Specializer, get_trace_options
from .runs import Run


@dataclass(frozen=True)
class OutputRequest:
    """Selects what a prediction returns."""

    activations: Mapping[Path, Activation] = field(default_factory=dict)  # to apply to logits
    layers: Any = None  # a layer, or a tuple or dict of layers, whose outputs replace the model's
    adds_complement: bool = False  # whether a single sigmoid gives the probabilities of both classes

    def trace_outputs(self, batch: TracedBatch) -> tuple[list[Value], ModelInfo]:
        outputs = batch.outputs if self.layers is None else map_paths(_get_layer_output, self.layers)
        outputs = map_paths(self._apply_activation, outputs)
        info = ModelInfo.from_outputs(outputs)
        if self.adds_complement:
            outputs = map_paths(lambda _, value: add_complement(value), outputs)
            info = replace(ModelInfo.from_outputs(outputs), activations=info.activations)
        parts = {path: split_output(value) for path, value in flatten_tree(outputs).items()}
        offsets = {path: offset for path, (_, offset) in parts.items() if offset is not None}
        return [value for value, _ in parts.values()], replace(info, offsets=offsets)

    def _apply_activation(self, path: Path, output: Value) -> Value:
        activation = lookup_setting(self.activations, path)
        return convert_to_probabilities(output, activation)

    def create_specializer(
        self, functions: ModelFunctions, precision: Precision, carry_mode: CarryMode | None
    ) -> Specializer:
        options = get_trace_options(False, precision)
        return partial(functions.specialize, functions.predict, self, options, carry_mode, self.trace_outputs)


def _get_layer_output(_: Path, layer: Layer) -> Any:
    outputs = get_trace_context().outputs
    if layer not in outputs:
        raise ValueError(f"layer={layer!r} has no output: the model does not call it")
    return outputs[layer]


@dataclass(frozen=True, eq=False)
class Predictions:
    """The outputs for some rows, by path."""

    info: ModelInfo
    outputs: dict[Path, Rows]

    def unpack_outputs(self) -> Any:
        """Return the outputs as arrays or lists of arrays, in the structure that `forward` returned."""
        return map_paths(
            lambda path, _: unpack_rows(self.outputs[path]), self.info.output_structure, is_container
        )

    def unpack_probabilities(self) -> Any:
        if not any(self.info.activations.values()):
            raise ValueError(
                "predict_proba found no probabilities in the outputs: end the model in Softmax or Sigmoid, "
                "or fit it with a cross-entropy loss"
            )
        return self.unpack_outputs()


def compute_predictions(inference: InferencePass) -> Predictions:
    """Return the outputs for all rows.

    Those of an array source are written directly to their final arrays.
    """
    chunks = []
    for data, runs in inference.iter_chunks():
        predictions = None
        for run in runs:
            predictions = predictions or allocate_outputs(run, 0, len(data))
            inference.execute_run(
                run, [_slice_rows(rows, run.start, run.end) for rows in predictions.outputs.values()]
            )
        assert predictions is not None
        chunks.append(add_offsets(predictions))
    return concatenate_predictions(chunks)


def iter_predictions(inference: InferencePass) -> Iterator[Predictions]:
    """Yield the outputs of a few batches at a time, so that their size is bounded."""
    sample, batch_size = inference.source.get_sample(), inference.batch_size
    shapes = inference.specialize(sample, batch_size).program.compute_output_shapes(
        [batch_size, *sample.symbolic_sizes]
    )
    batch_value_count = sum(
        math.prod(size if isinstance(size, int) else size.mean() for size in shape) for shape in shapes
    )
    for _, runs in inference.iter_chunks(max(int(MAX_CHUNK_VALUES // batch_value_count), 1)):
        for run in runs:
            predictions = allocate_outputs(run, run.start, run.end)
            inference.execute_run(run, list(map(get_values, predictions.outputs.values())))
            yield add_offsets(predictions)


def allocate_outputs(run: Run, start: int, end: int) -> Predictions:
    """Return uninitialized outputs for some rows of a run's chunk, after checking the chunk's tokens."""
    if start == 0:
        check_constraints(run.data, run.specialization)
    info, variables = run.specialization.info, run.data.get_variables(start, end, run.batch_size)
    outputs = {
        path: allocate_rows((end - start, *info.get_output_shape(path, variables)[1:]))
        for path in info.shapes
    }
    return Predictions(info, outputs)


def add_offsets(predictions: Predictions) -> Predictions:
    for path, offset in predictions.info.offsets.items():
        rows = predictions.outputs[path]
        predictions.outputs[path] = replace_values(
            rows, np.add(get_values(rows), offset.memory, dtype=np.float64)
        )
    return predictions


def _slice_rows(rows: Rows, start: int, end: int) -> FloatArray:
    return rows.values[rows.starts[start] : rows.starts[end]] if isinstance(rows, Ragged) else rows[start:end]


def concatenate_predictions(chunks: list[Predictions]) -> Predictions:
    if len(chunks) == 1:
        return chunks[0]
    outputs = {
        path: _concatenate_rows([chunk.outputs[path] for chunk in chunks]) for path in chunks[0].outputs
    }
    return Predictions(chunks[-1].info, outputs)


def _concatenate_rows(chunks: list[Rows]) -> Rows:
    arrays = [chunk for chunk in chunks if not isinstance(chunk, Ragged)]
    if len(arrays) == len(chunks) and len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    sequences = [row for chunk in chunks for row in unpack_rows(chunk)]
    return Ragged(np.concatenate(sequences), np.array([len(sequence) for sequence in sequences]))
