"""The part of a model that runs it on data: its seed, its compiled functions and its predictions."""

import zlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from random import SystemRandom
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .base.access import lock_parameters
from .base.arguments import validate_integer
from .base.arrays import Array
from .base.dataframes import is_frame
from .base.trees import Path, is_container, map_paths
from .data.array_source import ArraySource
from .data.keys import INPUT_KEY, ColumnKey
from .data.labels import convert_to_classes
from .data.reader import DataReader, InputEncoder
from .data.schema import Schema
from .data.sources import DataSource, open_source
from .execution.decoding import decode_classes
from .execution.inference import InferencePass, get_carry_mode
from .execution.model_functions import ModelFunctions, ModelStructure
from .execution.predictions import (
    OutputRequest,
    Predictions,
    compute_predictions,
    iter_predictions,
)
from .execution.stepping import repeat_step, run_step
from .graph.nodes import current_owners, require_untraced
from .graph.parameter import Parameter
from .graph.trace import InputKey, get_active_trace
from .layers.base import Layer, begin_build_transaction
from .layers.encoder import find_encoder
from .layers.extra_state import StateDict
from .layers.table import TableEncoder
from .objectives.activations import Activation
from .objectives.objective import Objective
from .passes.precision import resolve_precision
from .serialization.training_state import describe_schema, restore_schema
from .training.snapshot import WeightSnapshot
from .training.state import TrainingState

_TRANSIENT_ATTRIBUTES = frozenset({"_compiled_functions", "_weight_snapshot"})
_MODEL_OUTPUTS = OutputRequest()
# The session key of `model(x)`, which takes all rows as one batch. That of `predict` is its precision.
_CALL_KEY = ("call",)


class _Predictor(Layer):
    _untraced = Layer._untraced | _TRANSIENT_ATTRIBUTES | {"_training", "_drawn_seed"}
    _compiled_functions: ModelFunctions
    _weight_snapshot: WeightSnapshot
    _training: TrainingState
    _drawn_seed: int
    seed: int

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Initialize here, so that subclasses need not call `__init__`, and copies get separate locks."""
        model = super().__new__(cls)
        model._compiled_functions, model._weight_snapshot, model._training = (
            ModelFunctions(model),
            WeightSnapshot(),
            TrainingState(),
        )
        model.seed = model._drawn_seed = SystemRandom().getrandbits(32)
        return model

    def __init__(self, *, seed: int | None = None) -> None:
        if seed is not None:
            self.seed = seed

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, validate_integer(name, value, 0, 2**64) if name == "seed" else value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT_ATTRIBUTES}

    def __call__(self, x: Any, *others: Any, **options: Any) -> Any:
        is_traced = get_active_trace() is not None
        if not (is_traced or others or options):
            if session := self._compiled_functions.predict.run_session(_CALL_KEY, x):
                return session[0][0]
            arrays = x if type(x) is tuple else (x,)
            if arrays and all(
                type(array) is np.ndarray and array.ndim and array.dtype.kind in "biuf" for array in arrays
            ):
                return self._call_on_arrays(x, arrays)
        if is_frame(x):
            x = self._create_reader().reorder_columns(INPUT_KEY, x)
        if (
            not is_traced
            or current_owners.get()[-1] is not None
            or (self._has_input_shape and self._compiled_functions.get_structure().is_initialized)
        ):
            return super().__call__(x, *others, **options)
        seeded_parameters = set(self._get_seeded_parameters().values())
        try:
            return super().__call__(x, *others, **options)
        finally:
            self._seed_parameters(seeded_parameters)

    def _call_on_arrays(self, x: Any, arrays: tuple[Array, ...]) -> Any:
        """Predict on all rows as one batch.

        A `forward` that is no prediction, such as one that returns a scalar or pairs each row with every
        other, runs eagerly, on concrete sizes. So does one that fails, for the error that any layer would
        raise.
        """
        signature = [array.shape for array in arrays]
        if signature not in self._compiled_functions.eager_signatures:
            with suppress(ValueError, TypeError), begin_build_transaction():
                return self._compute_predictions(
                    x, _MODEL_OUTPUTS, "float32", _CALL_KEY, is_batched=False
                ).unpack_outputs()
        outputs = super().__call__(x)
        self._compiled_functions.eager_signatures.append(signature)
        return outputs

    def _get_seeded_parameters(self) -> dict[str, Parameter]:
        parameters = self.parameters()
        if any(parameter.seed is None for parameter in parameters.values()):
            self._seed_parameters(
                {parameter for parameter in parameters.values() if parameter.seed is not None}
            )
        return parameters

    def _seed_parameters(self, seeded_parameters: Collection[Parameter]) -> None:
        """Seed each other parameter by the innermost model with an explicit seed, and by its name there."""
        for _, model in self._iter_layers():
            if isinstance(model, _Predictor) and (model is self or model.seed != model._drawn_seed):
                for name, parameter in model.parameters().items():
                    if parameter not in seeded_parameters:
                        parameter.seed = (model.seed, zlib.crc32(name.encode()))

    def state_dict(self) -> StateDict:
        state = super().state_dict()
        if any((schema := describe_schema(self._training.schema)).values()):
            state.schema = schema
        return state

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        description = state.schema if isinstance(state, StateDict) else None
        schema = None if description is None else restore_schema(description)
        with lock_parameters(self, "set"):
            super().load_state_dict(state)
            self._training.set_schema(schema or self._training.schema)

    @property
    def classes(self) -> Any:
        """The sorted labels that `fit` saw, in the order of the outputs, or None if they were class indices.

        With several outputs it is a dict by output. Set it before training on batches that may lack a class,
        and set it to None before training a new head on other classes.
        """
        classes = {
            path[0] if len(path) == 1 else path: labels.copy()
            for path, labels in self._training.schema.classes.items()
        }
        return classes.get((), classes or None)

    @classes.setter
    def classes(self, labels: Any) -> None:
        self._training.set_schema(replace(self._training.schema, classes=convert_to_classes(labels)))

    def predict(
        self, x: Any, *, batch_size: int | None = None, layer: Any = None, precision: str = "float32"
    ) -> Any:
        """Return the output for each row, as a new array, or as a list if the rows differ in length.

        Given a `layer` of the model, its name or its index, return that layer's output instead. A tuple or
        dict of layers gives the outputs of all.
        """
        is_default = batch_size is None and layer is None
        if is_default and (session := self._compiled_functions.predict.run_session(precision, x)):
            return session[0][0]
        request = OutputRequest(layers=map_paths(lambda _, item: self._find_layer(item), layer, is_container))
        return self._compute_predictions(
            x, request, precision, precision if is_default else None, batch_size
        ).unpack_outputs()

    def predict_proba(self, x: Any, *, batch_size: int | None = None, precision: str = "float32") -> Any:
        """Return class probabilities, by the final activation or else the loss. One logit gives two columns.

        Of several outputs, those that are not classes are returned as `predict` returns them.
        """
        activations = {
            path: spec.activation for path, spec in self._training.objective.step.output_specs.items()
        }
        return self._predict_probabilities(x, activations, batch_size, precision)

    def _predict_probabilities(
        self, x: Any, activations: Mapping[Path, Activation], batch_size: int | None, precision: str
    ) -> Any:
        key = (precision, "probabilities", *activations.items()) if batch_size is None else None
        predictions = self._run_session(key, x)
        if predictions is None:
            predictions = self._compute_predictions(
                x, OutputRequest(activations, None, True), precision, key, batch_size
            )
        return predictions.unpack_probabilities()

    def predict_classes(
        self,
        x: Any,
        *,
        threshold: float | None = None,
        batch_size: int | None = None,
        precision: str = "float32",
    ) -> Any:
        """Return the most probable class, by name if `fit` saw names. After CTC training, each row's labels.

        A sigmoid output is 1 where its probability exceeds `threshold`, which defaults to 0.5. Of several
        outputs, those that are not classes are returned as `predict` returns them.
        """
        objective, classes = self._training.objective, self._training.schema.classes
        sigmoids: dict[Path, Activation] = {
            path: "sigmoid" if spec.activation == "sigmoid" else None
            for path, spec in objective.step.output_specs.items()
        }
        key = (precision, "classes", *sigmoids.items()) if batch_size is None else None
        if predictions := self._run_session(key, x):
            return decode_classes([predictions], objective, classes, threshold).unpack_outputs()
        request = OutputRequest(sigmoids if any(sigmoids.values()) else {})
        with self._open_inference(x, request, precision, key, batch_size) as inference:
            return decode_classes(iter_predictions(inference), objective, classes, threshold).unpack_outputs()

    def step(
        self, x: Any, state: Mapping[str, Any] | None = None, *, precision: str = "float32"
    ) -> tuple[Any, dict[str, Array]]:
        """Return the outputs for the next time steps of some sequences, and the state for the next call.

        Recurrent layers, causal convolutions, causal attention and positions continue from `state`, so chunks
        give the outputs of the whole sequence. Each array in the state has a row for each sequence.
        """
        functions = self._compiled_functions
        if isinstance(result := repeat_step(functions, x, state, precision), tuple):
            return result
        data = self._create_reader().read_arrays(x)
        with self._lock_and_build(data):
            return run_step(functions, x, data, state, precision, result)

    def _find_layer(self, layer: Layer | str | int) -> Layer:
        if isinstance(layer, Layer):
            return layer
        layers = dict(self._iter_layers())
        name = str(
            layer + len(self) if isinstance(layer, int) and layer < 0 and isinstance(self, Sized) else layer
        )
        if name not in layers:
            raise ValueError(f"the model has no layer {layer!r}: its layers are {list(layers)[1:]}")
        return layers[name]

    def _run_session(self, key: Hashable, x: object) -> Predictions | None:
        session = None if key is None else self._compiled_functions.predict.run_session(key, x)
        return session and Predictions(session[1], {(): session[0][0]})

    def _compute_predictions(
        self,
        x: object,
        request: OutputRequest,
        precision: str,
        session_key: Hashable,
        batch_size: int | None = None,
        *,
        is_batched: bool = True,
    ) -> Predictions:
        with self._open_inference(
            x, request, precision, session_key, batch_size, is_batched=is_batched
        ) as inference:
            return compute_predictions(inference)

    @contextmanager
    def _open_inference(
        self,
        x: Any,
        request: OutputRequest,
        precision: str,
        session_key: Hashable,
        batch_size: int | None,
        *,
        is_batched: bool = True,
    ) -> Iterator[InferencePass]:
        """Yield a pass over `x`.

        Unless `session_key` is None, a repeated call can then take the fast path.
        """
        functions, source = self._compiled_functions, open_source(self._create_reader(), x)
        resolved_precision = resolve_precision(precision)
        with self._lock_and_build(source) as structure:
            specialize = request.create_specializer(
                functions, resolved_precision, get_carry_mode(structure, source, batch_size)
            )
            inference = InferencePass(
                source, specialize, batch_size if is_batched else source.row_count, functions.draw_seed
            )
            yield inference
            if session_key is not None:
                self._create_session(session_key, inference, {INPUT_KEY: x}, is_batched)

    def _create_session(
        self, key: Hashable, inference: InferencePass, inputs: Mapping[InputKey, Array], is_batched: bool
    ) -> None:
        """Record a call that took one array without conversion, and returned one in float32."""
        data = inference.source
        if isinstance(data, ArraySource) and data.has_only_input(inputs[INPUT_KEY]):
            specialization = inference.specialize(data, inference.batch_size)
            if specialization.info.output_structure == "output" and not specialization.info.offsets:
                sizes: Any = [inference.batch_size, *data.symbolic_sizes]
                self._compiled_functions.predict.create_session(
                    key, specialization, inputs, sizes, is_batched=is_batched
                )

    @contextmanager
    def _lock_and_build(
        self, source: DataSource, objective: Objective | None = None
    ) -> Iterator[ModelStructure]:
        """Lock the parameters for reading, and build any new layers for `source`."""
        require_untraced("predict or evaluate")
        with lock_parameters(self, "read"):
            with self._compiled_functions.lock.current:
                # Other threads wait until this call has shown the shapes to be valid.
                if not self._has_input_shape:
                    with begin_build_transaction():
                        yield self._compiled_functions.build_layers(source.get_sample(), objective)
                    return
                structure = self._compiled_functions.build_layers(source.get_sample(), objective)
            yield structure

    def _create_reader(self) -> DataReader:
        return DataReader(self._training.schema, self)

    def _find_encoder(self, key: ColumnKey, data: object) -> InputEncoder | None:
        return find_encoder(self._compiled_functions.get_encoders(), key, data)

    def _has_table_encoder(self) -> bool:
        return any(isinstance(layer, TableEncoder) for _, layer in self._iter_layers())

    def _check_labels(self, name: str, labels: object) -> None:
        """A hook that rejects targets before they are converted to class indices."""

    def _iter_schemas(self) -> Iterator[Schema]:
        return (layer._training.schema for _, layer in self._iter_layers() if isinstance(layer, _Predictor))
