"""Methods for escaping local minima: random restarts and a genetic algorithm."""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from .. import ops
from ..base.access import lock_parameters
from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array, FloatArray
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.program import DivergenceError
from ..graph.trace import Trace, TraceOptions
from ..model import Model
from ..ops.calling import run_traced
from ..training.callbacks import Checkpoint, EarlyStopping
from ..training.fit_config import require_logged
from ..training.history import History
from ..training.interrupts import SignalBlocker
from ..training.progress_bar import ProgressBar

# Each parent is the fittest of this many randomly drawn genomes.
_TOURNAMENT_SIZE = 3


class Restarts(NamedTuple):
    model: Model  # of the best run
    history: History  # of the best run
    scores: list[float]  # of each run; NaN if it diverged


def random_restarts(
    build: Callable[[int], Model],
    x: Any,
    y: Any = None,
    *,
    restarts: int = 10,
    monitor: str | None = None,
    seed: int | None = None,
    verbose: bool = True,
    **options: Any,
) -> Restarts:
    """Fit `build(seed)` for `restarts` seeds, and return the run with the best final `monitor`.

    `monitor` defaults to `"val_loss"` with validation, and otherwise `"loss"`. Other options are passed to
    `fit`.
    """
    if isinstance(build, Model) or not callable(build):
        raise TypeError(
            "build must be a function from a seed to a new model, such as lambda seed: Sequential(..., "
            f"seed=seed), got a {type(build).__name__}"
        )
    if isinstance(options.get("validation"), float):
        raise ValueError(
            f"validation={options['validation']} would hold out different rows for each seed, so the runs "
            "could not be compared: pass a Tail, or the validation data"
        )
    if any(isinstance(callback, Checkpoint) for callback in options.get("callbacks", ())):
        raise ValueError(
            "callbacks contains a Checkpoint, which each run would overwrite: save the returned model instead"
        )
    monitor = monitor or ("loss" if options.get("validation") is None else "val_loss")
    validate_integer("epochs", options.get("epochs", 1))
    seeds = np.random.default_rng(seed).integers(2**32, size=validate_integer("restarts", restarts)).tolist()
    best: tuple[float, Model, History] | None = None
    scores: list[float] = []
    used_parameters: WeakSet[Parameter] = WeakSet()
    optimizer = options.get("optimizer")
    with closing(ProgressBar(restarts, None, verbose, "run")) as progress:
        for run_seed in seeds:
            progress.start_timer()
            model = build(run_seed)
            if (
                not isinstance(model, Model)
                or model.seed != run_seed
                or not used_parameters.isdisjoint(model.parameters().values())
            ):
                raise TypeError(
                    f"build({run_seed}) must return a model of new layers, with the seed {run_seed}, got "
                    f"{model!r}"
                )
            options["optimizer"] = copy.deepcopy(optimizer)  # a callback may change it
            score, history = _fit_and_score(
                model,
                partial(model.fit, x, y, verbose=False, **options),
                monitor,
                options.get("callbacks", ()),
            )
            scores.append(score)
            used_parameters.update(model.parameters().values())
            if not math.isnan(score) and (
                best is None or model._training.compute_improvement(monitor, score, best[0]) > 0
            ):
                best = score, model, history
            progress.end_epoch({monitor: score})
    if best is None:
        raise DivergenceError(
            f"all {restarts} runs diverged, or had NaN as their {monitor}: lower the learning rate"
        )
    return Restarts(*best[1:], scores)


def _fit_and_score(
    model: Model, fit: Callable[[], History], monitor: str, callbacks: Iterable[object]
) -> tuple[float, History]:
    """Call `fit`, and return the score of the final weights and the history."""
    try:
        history = fit()
    except DivergenceError:
        return math.nan, History()
    # A Stack prefixes its history keys with the layer index.
    monitor = next((name for name in reversed(history) if name.endswith(f"/{monitor}")), monitor)
    require_logged("random_restarts", monitor, list(history))
    if model._training.directions.get(monitor, False) is None:
        raise ValueError(
            f"random_restarts monitors {monitor!r}, whose direction is unknown: expected a Metric that sets "
            "higher_is_better"
        )
    best_epochs = [
        item.best_epoch for item in callbacks if isinstance(item, EarlyStopping) and item.best_epoch
    ]
    return history[monitor][
        best_epochs[-1] - model._training.progress.epoch_count - 1 if best_epochs else -1
    ], history


def evolve[M: Model](
    model: M,
    fitness: Callable[[M], float],
    *,
    generations: int = 100,
    population: int = 50,
    spread: float = 1.0,
    mutation: float = 0.5,
    mutation_rate: float = 0.3,
    target: float | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> History:
    """Search for the trainable weights with the highest `fitness(model)`, with a genetic algorithm.

    The first generation is the model's weights, and copies with Gaussian noise of standard deviation
    `spread`. A child inherits each weight from one of two parents, and with probability `mutation_rate` adds
    noise of standard deviation `mutation` to it. The fittest genome always survives, and the search stops
    when its fitness reaches `target`.

    The model is left with the best weights, even after an exception. The history has the `"best_fitness"` and
    `"mean_fitness"` of each generation. `seed` defaults to that of the model.
    """
    generations = validate_integer("generations", generations)
    population = validate_integer("population", population, 2)
    spread = validate_float("spread", spread, 0)
    target_fitness = math.inf if target is None else validate_float("target", target)
    create_offspring = partial(
        _create_offspring,
        validate_float("mutation", mutation, 0),
        validate_float("mutation_rate", mutation_rate, 0, 1 + 1e-9),
    )
    seed = model.seed if seed is None else validate_integer("seed", seed, 0, 2**64)
    history = History(best_fitness=[], mean_fitness=[])
    with (
        lock_parameters(model, "train"),
        closing(ProgressBar(generations, None, verbose, "generation")) as progress,
    ):
        best_fitness = _evaluate_fitness(fitness, model)  # this also builds the model
        genome = _Genome(model)
        best_weights, generator = genome.get_weights(), np.random.default_rng((seed, 3))
        genomes = run_traced(
            Trace(TraceOptions(seed=seed)),
            lambda: ops.random_normal((population, len(best_weights))) * spread + best_weights,
        )
        try:
            for generation in range(1, generations + 1):
                progress.start_timer()
                genomes[0], scores = best_weights, np.empty(population)
                for index, weights in enumerate(genomes):
                    genome.set_weights(weights)
                    scores[index] = _evaluate_fitness(fitness, model)
                    # Fitness may be noisy, so the score of the surviving genome is replaced too.
                    if scores[index] > best_fitness or index == 0:
                        best_weights, best_fitness = weights.copy(), scores[index]
                logs = {"best_fitness": float(best_fitness), "mean_fitness": float(np.mean(scores))}
                progress.end_epoch(logs)
                for name, value in logs.items():
                    history[name].append(value)
                if best_fitness >= target_fitness:
                    break
                candidates = generator.integers(population, size=(2, population, _TOURNAMENT_SIZE))
                parents = np.take_along_axis(candidates, scores[candidates].argmax(-1)[..., None], -1)[..., 0]
                genomes = run_traced(
                    Trace(TraceOptions(seed=seed)), partial(create_offspring, genomes, parents), generation
                )
        finally:
            with (interrupts := SignalBlocker()).install_handlers(), interrupts:
                genome.set_weights(best_weights)
    if best_fitness == -math.inf:
        raise ValueError(
            f"fitness returned NaN or -inf for all {population} genomes of the last generation, expected a "
            "larger number"
        )
    return history


def _evaluate_fitness[M: Model](fitness: Callable[[M], float], model: M) -> float:
    """Return `fitness(model)`, with NaN mapped to -inf."""
    score = fitness(model)
    if np.size(score) != 1 or np.asarray(score).dtype.kind not in "biuf":
        raise TypeError(f"fitness must return one number, got {score!r}")
    number = float(np.asarray(score).item())
    return -math.inf if math.isnan(number) else number


def _create_offspring(mutation: float, rate: float, genomes: FloatArray, parents: Array) -> Value:
    def sample_mask(probability: float) -> Value:
        return ops.bernoulli(ops.broadcast_to(probability, genomes.shape))

    pairs = ops.embedding(parents, genomes)
    return (
        ops.where(sample_mask(0.5), pairs[0], pairs[1])
        + sample_mask(rate) * ops.random_normal(genomes.shape) * mutation
    )


class _Genome:
    """A model's trainable weights as one vector."""

    def __init__(self, model: Model) -> None:
        model._get_built_parameters()
        self._parameters: list[Parameter] = list(model.trainable_parameters().values())
        if not self._parameters:
            raise ValueError(
                f"model must have a trainable parameter to evolve, but all {len(model.parameters())} "
                f"parameters of this {type(model).__name__} are frozen or not trainable"
            )

    def get_weights(self) -> FloatArray:
        return np.concatenate([parameter.memory.ravel() for parameter in self._parameters])

    def set_weights(self, weights: FloatArray) -> None:
        for parameter in self._parameters:
            size = parameter.memory.size
            parameter.memory.reshape(-1)[:], weights = weights[:size], weights[size:]
            parameter.mark_modified()
