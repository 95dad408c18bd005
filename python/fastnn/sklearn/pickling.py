"""The estimators' pickled state.

It holds the estimator's attributes, `_state_version` and, in place of the private `_network`,
`_solver_state`: a dict of numbers, strings and arrays. The weights are in the public attributes.
To change the state, increment `STATE_VERSION` and add a migration to `migrate_state`.
"""

from typing import Any

from ..model import Model
from ..optimizers.algorithms import SGD
from ..optimizers.state import OptimizerState
from ..training.state import TrainingProgress, TrainingState
from .network import _Adam

STATE_VERSION = 1

# By solver name: the optimizer's class, and the constructor arguments that are stored.
_OPTIMIZERS: dict[str, tuple[type, tuple[str, ...]]] = {
    "adam": (_Adam, ("learning_rate", "beta1", "beta2", "epsilon")),
    "sgd": (SGD, ("learning_rate", "momentum", "nesterov")),
}


class PickleMixin:
    """An estimator with a `_network` defines `_create_network(shapes)`, which takes the parameter shapes."""

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        state = {**state, "_state_version": STATE_VERSION}
        state.pop("_logit_model", None)  # derived from `model_`
        if "_network" in state:
            state["_solver_state"] = _export_solver_state(state.pop("_network"))
        return dict(state)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        state = migrate_state(state)
        if solver_state := state.pop("_solver_state", None):
            state["_network"] = self._create_network(solver_state["shapes"])
            _restore_solver_state(state["_network"], solver_state)
        super().__setstate__(state)  # type: ignore[misc]


def migrate_state(pickled_state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an estimator's pickled state in the current version, without `_state_version`."""
    state = dict(pickled_state)
    version = state.pop("_state_version")
    if version > STATE_VERSION:
        raise ValueError(
            f"the pickled estimator has state version {version}, expected at most {STATE_VERSION}: "
            "upgrade fastnn"
        )
    return state


def _export_solver_state(network: Model) -> dict[str, Any]:
    """Return the state, except weights, that `partial_fit` and `warm_start` need to resume exactly."""
    training, parameters = network._training, list(network.parameters().values())
    state: dict[str, Any] = {"shapes": [tuple(map(int, p.shape)) for p in parameters], "solver": None}
    optimizer_state = training.optimizer_state
    for solver, (optimizer_class, names) in _OPTIMIZERS.items():
        if type(training.optimizer) is optimizer_class:
            state |= {
                "solver": solver,
                "settings": {name: getattr(training.optimizer, name) for name in names},
                "seed": network.seed,
                "step_count": training.progress.step_count,
                "epoch_count": training.progress.epoch_count,
                "update_counts": [
                    optimizer_state.update_counts.get(parameter, 0) for parameter in parameters
                ],
                "moments": [
                    [moment.memory for moment in optimizer_state.slots.get(p, ())] for p in parameters
                ],
            }
    return state


def _restore_solver_state(network: Model, state: dict[str, Any]) -> None:
    if state["solver"] is None:
        return
    optimizer, optimizer_state = _OPTIMIZERS[state["solver"]][0](**state["settings"]), OptimizerState()
    entries = zip(network.parameters().values(), state["update_counts"], state["moments"], strict=True)
    for parameter, update_count, arrays in entries:
        optimizer_state.count_updates([parameter], update_count)
        for slot, array in zip(
            optimizer_state.get_slots(parameter, optimizer._get_rule()).values(), arrays, strict=False
        ):
            slot.memory[...] = array
    progress = TrainingProgress(state["step_count"], state["epoch_count"])
    network.seed = state["seed"]
    network._training = TrainingState(optimizer=optimizer, optimizer_state=optimizer_state, progress=progress)
