"""Models: layers that can be trained, evaluated, run and saved."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from .base.access import lock_parameters
from .base.arguments import validate_float, validate_integer
from .base.text_tables import format_html_table, format_table
from .base.trees import map_shapes
from .data.iterable_source import is_single_pass
from .data.schema import Schema
from .data.sources import DataSource, open_source
from .distributed import get_process_group
from .distributed.process_group import SINGLE_PROCESS, ProcessGroup
from .execution.evaluation import Evaluator
from .execution.summary import SUMMARY_ALIGNMENTS, summarize_layers
from .graph.nodes import Value, require_untraced
from .layers.base import Layer, begin_build_transaction
from .layers.lora import LayerSelection, add_adapters, has_adapters, merge_adapters
from .layers.trace_context import get_trace_context
from .objectives.custom_step import CustomStep
from .objectives.objective import Objective
from .optimizers.algorithms import Adam
from .optimizers.base import Optimizer
from .passes.precision import resolve_precision
from .predictor import _Predictor
from .serialization.model_files import read_model, write_model
from .training.callback_list import CallbackList
from .training.callbacks import Callback, GradientNorms
from .training.history import History
from .training.preparation import FitOptions, TrainingInputs, create_config, prepare_batch, prepare_fit
from .training.profile import KernelTime, format_profile, time_kernels
from .training.resuming import FitMode, begin_batch, begin_fit
from .training.scaling import fit_scalers
from .training.snapshot import WeightSnapshot
from .training.step_runner import StepRunner
from .training.synchronization import merge_classes, synchronize_state
from .training.trainer import Trainer
from .training.update_plan import FitContext

# Adapters start from zero, and need a higher learning rate than the pretrained weights that they replace.
_LORA_RATE_FACTOR = 10


class Model(_Predictor):
    """A layer with a training loop. Subclass it, create layers in `__init__` and write `forward`.

    Initial weights, shuffling, dropout and the validation split are all derived from `seed`. Without one,
    a seed is drawn and stored as `model.seed`. Inside another model, it takes its initial weights from
    its own seed if it was given one.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name == "stop_training":
            raise AttributeError(
                f"stop_training={value!r} has no effect: to stop training, return True from a callback's "
                "on_epoch_end"
            )
        super().__setattr__(name, value)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer of the last `fit`. Changes to its settings apply from the next step on.

        In a model with its own `train_step`, it is an ordinary attribute.
        """
        return vars(self).get("optimizer") if self._has_train_step() else self._training.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if not self._has_train_step():
            raise AttributeError(f"cannot set optimizer={optimizer!r} without a train_step: pass it to fit")
        vars(self)["optimizer"] = optimizer

    @property
    def epochs_trained(self) -> int:
        """The completed epochs of all calls of `fit`, including those before the model was saved."""
        return self._training.progress.epoch_count

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        batch_size: int = 32,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        metrics: Any = None,
        callbacks: Sequence[Callback] = (),
        sample_weight: Any = None,
        class_weight: Any = None,
        ema_decay: float | None = None,
        precision: str = "float32",
        comm: Any = None,
        sharded: bool = False,
        verbose: bool = True,
    ) -> History:
        """Train for `epochs` more epochs, and return each logged value as a list with an entry per epoch.

        `x` is an array, a list of sequences, a sparse matrix, or a tuple or dict of those. Without `y`, it is
        a data set of `(x, y)` samples or an iterable of such batches. The loss, its weights, the optimizer
        (at first `Adam(1e-3)`) and the metrics stay those of the last call unless given. `validation` is a
        fraction of the rows, a `Tail`, `(x, y)` or a data set. Arrays are checked before any weight changes.

        With `micro_batch_size`, a step accumulates the gradient of its batch from parts of at most that many
        rows. With `ema_decay`, such as 0.99, validation, callbacks and the trained model use an exponential
        moving average of the weights. Another `fit` with `ema_decay` continues from the weights behind it.

        With `precision="bfloat16"`, matrix multiplications round their operands where that is faster. Given
        `comm`, a communicator of mpi4py, its ranks divide each batch: of the same data or, if `sharded`, of
        different data on each rank.

        >>> import fastnn as nn
        >>> (x, y), test = nn.datasets.digits()
        >>> model = nn.Sequential(nn.Rescale(1 / 16), nn.Flatten(), nn.Dense(10), seed=0)
        >>> history = model.fit(x, y, loss="cross_entropy", epochs=3, verbose=False)
        >>> history["loss"][-1] < history["loss"][0]
        True
        """
        require_untraced("fit a model")
        group = get_process_group(comm, bool(sharded))
        with group.open_communication(), lock_parameters(self, "train"):
            epochs = validate_integer("epochs", epochs, minimum=0)
            callback_list = CallbackList(callbacks, self, group.rank)
            options = FitOptions(
                validate_integer("batch_size", batch_size),
                resolve_precision(precision),
                class_weight,
                epochs,
                bool(shuffle),
                validation,
                group,
                any(isinstance(callback, GradientNorms) for callback in callbacks),
                None if ema_decay is None else validate_float("ema_decay", ema_decay, 0, 1),
                _validate_micro_batch_size(micro_batch_size),
            )
            self.seed = group.broadcast_object(self.seed)
            context = self._get_fit_context()
            with begin_build_transaction():
                objective = self._resolve_objective(loss, loss_weights, metrics)
                read_inputs = partial(
                    self._read_training_inputs, objective, optimizer, x, y, sample_weight, group
                )
                config = prepare_fit(context, self, x, read_inputs, options)
                callback_list.notify_fit_begin(config)
                if config.first_step.info.scalers:  # which are fitted with the weights of rank 0
                    synchronize_state(context, config, epochs)
                config = fit_scalers(
                    context, config, can_read_all_rows=not (epochs and is_single_pass(config.source))
                )
            mode = begin_fit(context, config, epochs, callbacks)
            if group.broadcast_object(mode is FitMode.SKIP):
                return History({name: [] for name in config.log_names})
            with closing(WeightSnapshot()) as snapshot:
                runner = StepRunner(context, config, snapshot, epochs)
                trainer = Trainer(runner, callback_list, self._has_converged, epochs, bool(verbose))
                return trainer.train_epochs(is_resumed=mode is FitMode.RESUME)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        optimizer: Optimizer | None = None,
        metrics: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        micro_batch_size: int | None = None,
        precision: str = "float32",
    ) -> dict[str, float]:
        """Take one optimizer step on all rows, and return their loss and metrics from before it.

        Settings and optimizer state carry over from call to call, and to and from `fit`.
        """
        require_untraced("call train_on_batch")
        with lock_parameters(self, "train"):
            if self._training.pause is not None:
                begin_batch(self._training, optimizer, self.parameters().values())
            context = self._get_fit_context()
            with begin_build_transaction():
                objective = self._resolve_objective(loss, loss_weights, metrics)
                inputs = self._read_training_inputs(objective, optimizer, x, y, sample_weight)
                options = FitOptions(
                    precision=resolve_precision(precision),
                    class_weight=class_weight,
                    micro_batch_size=_validate_micro_batch_size(micro_batch_size),
                )
                config = fit_scalers(
                    context, prepare_batch(context, inputs, options), can_read_all_rows=False
                )
            return StepRunner(context, config, self._weight_snapshot).train_batch()

    def train_step(self, x: Any, y: Any = None) -> Any:
        """Override it to replace the step of `fit` and `train_on_batch`. It returns the loss or a dict.

        It is written like a function under `jit`, with optimizers that are attributes of the model. It may
        omit `y`, and may declare `sample_weight` and `training`. Validation and `evaluate` run it without
        its updates, and not in training mode.
        """
        raise NotImplementedError(f"{type(self).__name__} has no train_step: call train_on_batch")

    def reset_state(self) -> None:
        """Make stateful layers start the next `train_on_batch` from zeros, as they start each epoch."""
        with lock_parameters(self, "set"):
            self._training.clear_carried_state()

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        precision: str = "float32",
    ) -> dict[str, float]:
        """Return the loss and the metrics over all rows: those of the last `fit`, unless others are given."""
        schema, objective = self._training.schema, self._resolve_objective(loss, loss_weights, metrics)
        source = open_source(reader := objective.create_reader(schema, self), x, y, sample_weight)
        if new_paths := reader.schema.classes.keys() - schema.classes.keys():
            labels = reader.schema.classes[new_paths.pop()][:3].tolist()
            raise ValueError(
                f"y holds strings, such as {labels}, but the model has not been fitted on string labels"
            )
        objective, functions = (
            objective.add_offsets(source.get_sample(), SINGLE_PROCESS),
            self._compiled_functions,
        )
        # A learning rule samples to estimate its loss. A fixed seed makes two evaluations comparable.
        draw_seed = functions.draw_seed if objective.learning_rule is None else partial(int, self.seed)
        with self._lock_and_build(source, objective):
            evaluator = Evaluator(
                functions, source, objective, draw_seed, batch_size, resolve_precision(precision)
            )
            evaluator.check_sample()
            return evaluator.compute_logs()

    def add_lora(
        self,
        *,
        rank: int = 8,
        alpha: float | None = None,
        dropout: float = 0.0,
        layers: LayerSelection | None = None,
        trainable: LayerSelection | None = None,
    ) -> None:
        """Add a low-rank adapter to each `Dense` in `layers`, by default all, and freeze the other weights.

        An adapted layer adds `alpha / rank * dropout(x) @ down @ up` to its output, which is zero at first.
        `alpha` defaults to `2 * rank`. The layers in `trainable`, by default a classifier's head, are
        trained in full. Both arguments take layers, or the ends of their names with optional wildcards, such
        as "query" or "blocks.*.feed_forward". The optimizer and its state are discarded.

        >>> import fastnn as nn
        >>> model = nn.Sequential(nn.Dense(32), nn.ReLU(), nn.Dense(4))
        >>> outputs = model.predict([[1.0] * 16])
        >>> model.add_lora(rank=2, layers="0")
        >>> model.trainable_parameters()
        {'0.adapter.down': Parameter(shape=(16, 2)), '0.adapter.up': Parameter(shape=(2, 32))}
        """
        alpha = 2 * validate_integer("rank", rank) if alpha is None else alpha
        layers = self._get_lora_layers() if layers is None else layers
        trainable = self._get_task_layers() if trainable is None else trainable
        with lock_parameters(self, "set"):
            add_adapters(self, layers, trainable, rank=rank, alpha=alpha, dropout=dropout)
            self._get_seeded_parameters()
            self._training.clear_optimizer()

    def merge_lora(self) -> None:
        """Add the adapters to their layers' weights, remove them, and unfreeze what `add_lora` froze.

        The outputs change only by rounding. The optimizer and its state are discarded.
        """
        with lock_parameters(self, "set"):
            merge_adapters(self)
            self._training.clear_optimizer()

    def penalties(self) -> Value | float:
        """Inside `value_and_grad`, after a call of the model, return the sum of its layers' loss terms."""
        total = get_trace_context().compute_total_penalty()
        return 0.0 if total is None else total

    def summary(self, input_shape: Any = None) -> None:
        """Print each layer's output shape and parameter count.

        `input_shape` is that of one row, without the batch axis, or a tuple or dict of such shapes.
        """
        rows, totals = self._summarize_layers(self._resolve_input_shape(input_shape))
        print(f"{format_table(rows, SUMMARY_ALIGNMENTS)}\n{totals}")

    def _repr_html_(self) -> str:
        rows, totals = self._summarize_layers(self._input_shape)
        return format_html_table(rows, SUMMARY_ALIGNMENTS, f"{type(self).__name__}: {totals}")

    def _summarize_layers(self, input_shape: Any) -> tuple[list[tuple[str, str, str]], str]:
        with lock_parameters(self, "read"), self._compiled_functions.lock.current, begin_build_transaction():
            return summarize_layers(self, input_shape)

    def _resolve_input_shape(self, input_shape: Any) -> Any:
        """Return the shape of one row: `input_shape`, or else the one that the model was built for."""
        if input_shape is None and self._input_shape is None:
            raise ValueError(
                "input_shape is None, and the model has seen no data yet: pass the shape of one row"
            )
        return map_shapes(
            lambda sizes: tuple(
                validate_integer("each size in input_shape", size) for size in np.atleast_1d(sizes)
            ),
            self._input_shape if input_shape is None else input_shape,
        )

    def profile(
        self, x: Any, y: Any = None, *, loss: Any = None, batch_size: int = 32, precision: str = "float32"
    ) -> list[KernelTime]:
        """Print the time of each layer and then of each kernel in a training step, and return the kernels'.

        The steps run on a copy, so the model does not change.
        """
        with lock_parameters(self, "read"):
            model = copy.deepcopy(self)
        options = FitOptions(validate_integer("batch_size", batch_size), resolve_precision(precision))
        context, inputs = (
            model._get_fit_context(),
            model._read_training_inputs(model._resolve_objective(loss), None, x, y),
        )
        times = time_kernels(context, create_config(context, inputs, options))
        print(format_profile(times))
        return times

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the architecture, weights and training state to one safetensors file, atomically."""
        with lock_parameters(self, "read"):
            write_model(self, self.seed, self._training, path)

    def _get_fit_context(self) -> FitContext:
        return FitContext(self._compiled_functions, self._training, self.seed)

    def _resolve_objective(
        self, loss: Any = None, loss_weights: Any = None, metrics: Any = None
    ) -> Objective:
        objective = self._training.objective
        if self._has_train_step():
            for name, value in {"loss": loss, "loss_weights": loss_weights}.items():
                self._reject_step_argument(name, value)
            step = CustomStep.from_method(self.train_step)
            if step.target_mode != objective.step.target_mode or not objective.is_custom:
                objective = Objective(step, objective.metrics)
        return objective.merge_arguments(loss, loss_weights, metrics)

    def _has_train_step(self) -> bool:
        return type(self).train_step is not Model.train_step

    def _reject_step_argument(self, name: str, value: object) -> None:
        if value is not None and self._has_train_step():
            raise ValueError(
                f"{name} must be None, got {value!r:.80}: {type(self).__name__} has a train_step, which "
                "computes its own loss and calls the optimizers in the model's attributes"
            )

    def _read_training_inputs(
        self,
        objective: Objective,
        optimizer: Optimizer | None,
        x: object,
        y: object,
        sample_weight: object = None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> TrainingInputs:
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be one such as fastnn.Adam(1e-3), got {optimizer!r}")
        self._reject_step_argument("optimizer", optimizer)
        source = open_source(
            reader := objective.create_reader(self._training.schema, self), x, y, sample_weight
        )
        if source.row_count and (schema := merge_classes(group, reader.schema)):
            reader.schema = schema
            source = open_source(reader, x, y, sample_weight)
        default_optimizer = self._adapt_to_data(source, reader.schema, objective)
        return TrainingInputs(source, reader.schema, objective, optimizer or default_optimizer)

    def _adapt_to_data(self, source: DataSource, schema: Schema, objective: Objective) -> Optimizer:
        """A hook that sees the training data before the model is traced. It returns the default optimizer."""
        if self._training.optimizer is not None:
            return self._training.optimizer
        rates = [rate for _, layer in self._iter_layers() if (rate := layer._default_learning_rate)]
        return Adam(min(rates) * (_LORA_RATE_FACTOR if has_adapters(self) else 1)) if rates else Adam()

    def _get_lora_layers(self) -> Sequence[Layer]:
        """A hook that returns the layers that `add_lora` adapts by default."""
        return [self]

    def _get_task_layers(self) -> list[Layer]:
        """A hook that returns the layers that `add_lora` keeps trainable by default."""
        return []

    def _has_converged(self, logs: Mapping[str, float]) -> bool:
        """A hook that sees each epoch's logs before any callback.

        True means that more epochs change nothing.
        """
        return False


def _validate_micro_batch_size(size: object) -> int | None:
    return None if size is None else validate_integer("micro_batch_size", size)


def load(path: str | os.PathLike[str], *, custom: Iterable[type] = ()) -> Model:
    """Read a file that `Model.save` wrote. `custom` lists your own classes that the model uses.

    No code from the file is run, and nothing that it names is imported.
    """
    model, state = read_model(path, custom, Model)
    model._training = state
    return model
