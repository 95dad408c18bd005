"""The base class of optimizers. In `fit`, their slots belong to the model that they train."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from random import SystemRandom
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np

from .. import ops
from ..base.arguments import validate_float
from ..base.arrays import Array
from ..base.config import Configured
from ..base.trees import flatten_tree, format_path
from ..execution.compiled_function import CompiledFunction
from ..graph.nodes import (
    Operand,
    OwnerScope,
    Value,
    current_owners,
    hide_parameter_values,
    hides_parameter_values,
)
from ..graph.parameter import Parameter
from ..graph.program import Feed
from ..graph.trace import InputKey, require_trace
from ..ops.calling import convert_to_value
from ..ops.norms import compute_global_norm
from .groups import DEFAULT_ROLE, ParameterGroup, ParameterRole, get_owner, match_groups, validate_groups
from .schedules import Schedule, convert_to_learning_rate
from .state import OptimizerState
from .traced_steps import TracedSteps
from .update_rules import GradientAdjustment, UpdateRule, trace_update

# One number, or one for each step.
type Coefficient = float | Array

# They are stored outside their optimizers, which can be copied and pickled.
_step_functions: WeakKeyDictionary[Optimizer, CompiledFunction[None]] = WeakKeyDictionary()


class Optimizer(Configured):
    """The base class of optimizers. Their settings are attributes, and may be changed between steps.

    `learning_rate` is a number or a `Schedule`. Before the update, in this order: gradients get normal noise
    of variance `gradient_noise / t ** 0.55` at update t (Neelakantan and others 2015), their global L2 norm
    is clipped to `clip_norm`, each value is clipped to `clip_value`, and `weight_decay * parameter` is added.
    `groups` lists `ParameterGroup`s, which give some parameters another rate or decay.
    """

    # For each numeric setting, its minimum and its exclusive maximum.
    _ranges: ClassVar[dict[str, tuple[float, float]]] = {
        "weight_decay": (0, math.inf),
        "clip_norm": (1e-30, math.inf),
        "clip_value": (1e-30, math.inf),
        "gradient_noise": (0, math.inf),
    }
    _flags: ClassVar[tuple[str, ...]] = ()
    _untraced = Configured._untraced | {"_state", "_step_count", "_copies", "_is_unpickled"}
    _is_fully_guarded = False  # a compiled step checks the settings itself, and most need no new trace
    _can_orthogonalize: ClassVar[bool] = False
    _learning_rate_scale = 1.0  # differs only in a variant
    learning_rate: Any

    def __init__(
        self,
        learning_rate: float | Schedule,
        weight_decay: float,
        clip_norm: float | None,
        clip_value: float | None,
        gradient_noise: float,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.clip_norm = clip_norm
        self.clip_value = clip_value
        self.gradient_noise = gradient_noise
        self.groups = groups
        self._state = OptimizerState()  # of `step`
        # In a copy or a pickle, the parameters of `step` that have not been matched with the caller's yet.
        self._copies: list[Parameter] = []
        self._is_unpickled = False
        if _is_in_step():
            require_trace().get_context(TracedSteps).created_optimizers.append(self)

    def __setattr__(self, name: str, value: object) -> None:
        if _is_in_step() and not name.startswith("_") and "_as_constructed" in vars(self):
            raise RuntimeError(
                f"cannot set {name}={value!r} in a compiled step, whose Python code runs only while it is "
                f"traced: set it between calls, or give the {type(self).__name__} a Schedule"
            )
        if name == "learning_rate":
            value = convert_to_learning_rate(value)
            self._step_count = 0  # the index into the schedule, in `step`
        elif name == "groups":
            value = validate_groups(value, can_orthogonalize=self._can_orthogonalize)
        elif name in self._ranges:
            is_disabled = value is None and name.startswith("clip")
            value = None if is_disabled else validate_float(name, value, *self._ranges[name])
        elif not name.startswith("_") and name not in self._flags:
            raise AttributeError(
                f"cannot set {name!r}: {type(self).__name__} has only the settings "
                f"{['learning_rate', *self._ranges, *self._flags, 'groups']}"
            )
        super().__setattr__(name, value)

    def step(self, parameters: Any, gradients: Any) -> None:
        """Update `parameters` by `gradients`, in a custom training loop.

        Both have the structure that `value_and_grad` takes and returns. A gradient of None leaves its
        parameter unchanged. The slots of these steps, such as Adam's moments, are stored in this object.
        """
        if hides_parameter_values.get():
            self._trace_call(parameters, gradients)
            return
        arrays = _match_gradients(parameters, gradients, Parameter.validate_values)
        if self._copies:
            self._adopt_copies(arrays, self._copies)
        learning_rate, state = self._compute_learning_rate(self._step_count), self._state

        counts, roles = state.update_counts, self._assign_roles(get_owner(parameters))
        keys = [(counts.get(parameter, 0) + 1, roles.get(parameter, DEFAULT_ROLE)) for parameter in arrays]
        group_keys = list(dict.fromkeys(keys))
        groups = tuple(zip(arrays, map(group_keys.index, keys), strict=True))
        group_roles = tuple(role for _, role in group_keys)
        function = _step_functions.get(self) or _step_functions.setdefault(self, CompiledFunction(capacity=4))
        program = function.specialize(
            (self._get_key(), groups, group_roles), (), partial(self._trace_step, groups, group_roles)
        ).program
        feeds: dict[InputKey, Feed] = {
            ("gradient", index): (array[None], None) for index, array in enumerate(arrays.values())
        }
        for group, (count, role) in enumerate(group_keys):
            table = self._create_variant(role)._create_coefficient_table(learning_rate, np.array([count]))
            feeds["coefficients", group] = table, None
        program.run((), feeds, (), seed=SystemRandom().getrandbits(63))
        state.count_updates(arrays, 1)
        self._step_count += 1

    def _trace_call(self, parameters: object, gradients: object) -> None:
        """Add the updates of `step` to the trace of a compiled step."""
        trace = require_trace()
        if not trace.options.is_step or trace.is_differentiating or current_owners.get()[-1] is not None:
            raise RuntimeError(
                f"{type(self).__name__}.step was called in a forward, a loss or a differentiated function: "
                "call it after value_and_grad has returned, as in a function under jit or in train_step"
            )
        values, steps = (
            _match_gradients(parameters, gradients, _convert_gradient),
            trace.get_context(TracedSteps),
        )
        if self in steps.created_optimizers and (
            self._get_rule().slot_names or isinstance(self.learning_rate, Schedule)
        ):
            raise RuntimeError(
                f"the compiled step creates a new {type(self).__name__} at every call, whose state would "
                "never advance: create the optimizer outside the step"
            )
        if not trace.options.applies_updates:
            return
        if self._copies:
            self._adopt_copies(values, self._copies)
        # Variants are optimizers whose settings are assigned. Gradient noise must be equal on all ranks.
        with hide_parameter_values(False), trace.use_shared_random_streams():
            roles = self._assign_roles(get_owner(parameters))
            coefficients = steps.add_step(self, {item: roles.get(item, DEFAULT_ROLE) for item in values})
            updates = {
                parameter: (gradient, coefficients[parameter])
                for parameter, gradient in steps.reduce_gradients(values).items()
            }
            self._trace_updates(self._state, updates, {}, roles)
        trace.expose_updates(updates)

    def _compute_learning_rate(self, step: int | Array, steps_per_epoch: int | None = None) -> Any:
        """Return the learning rate of the call of `step` with the index `step`."""
        schedule = self.learning_rate
        if not isinstance(schedule, Schedule):
            return schedule
        if schedule._find_plateau() is not None:
            raise ValueError(
                f"learning_rate={schedule!r} needs the logs of fit: in a custom loop, set "
                "learning_rate yourself"
            )
        learning_rate = (
            schedule(step, steps_per_epoch) if schedule.counts_epochs and steps_per_epoch else schedule(step)
        )
        if not np.all(np.isfinite(learning_rate) & (np.asarray(learning_rate) >= 0)):
            raise ValueError(
                f"{schedule!r} gives a learning rate that is negative or not finite: {learning_rate} "
                f"at step {step}"
            )
        return learning_rate

    def _adopt_copies(self, parameters: Collection[Parameter], copies: list[Parameter]) -> None:
        """Match by value, since a model that was saved apart from its optimizer has other `Parameter`s."""
        self._state.adopt_copies(parameters, copies)
        if self._is_unpickled and self._state.update_counts.keys().isdisjoint(parameters):
            raise ValueError(
                f"this unpickled {type(self).__name__} holds the moments of {len(copies)} parameters, and "
                f"none of the {len(parameters)} given parameters has their values: save the model and the "
                "optimizer after the same step, or create a new optimizer"
            )
        self._is_unpickled = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = super().__deepcopy__(memo)
        clone._copies, clone._is_unpickled = list(clone._state.update_counts), self._is_unpickled
        return clone

    def _trace_step(
        self, groups: Sequence[tuple[Parameter, int]], roles: Sequence[ParameterRole]
    ) -> tuple[list[Value], None]:
        """`groups` pairs each parameter with its update group, whose members share coefficients."""
        coefficients = [
            self._create_variant(role)._trace_coefficients(group) for group, role in enumerate(roles)
        ]
        updates = {}
        for index, (parameter, group) in enumerate(groups):
            gradient = require_trace().add_input(("gradient", index), (1, *parameter.shape))
            updates[parameter] = gradient.view(parameter.shape), coefficients[group]
        self._trace_updates(
            self._state, updates, {}, {parameter: roles[group] for parameter, group in groups}
        )
        return [], None

    def _assign_roles(self, owner: object) -> dict[Parameter, ParameterRole]:
        """Return the roles in `owner`, a layer or a tree of parameters. The others have `DEFAULT_ROLE`."""
        return match_groups(self.groups, owner)

    def _create_variant(self, role: ParameterRole) -> Self:
        """Return an optimizer whose rule and coefficients are those of `role` at the current settings."""
        return self._copy_for_groups(role) if role.group_indices else self

    def _copy_for_groups(self, role: ParameterRole) -> Self:
        variant = copy.copy(self)
        if (scale := self._find_group_setting(role, "learning_rate_scale")) is not None:
            variant._learning_rate_scale = scale
        if (decay := self._find_group_setting(role, "weight_decay")) is not None:
            variant.weight_decay = decay
        return variant

    def _find_group_setting(self, role: ParameterRole, name: str) -> Any:
        values = (getattr(self.groups[index], name) for index in reversed(role.group_indices))
        return next((value for value in values if value is not None), None)

    def _get_rule(self) -> UpdateRule:
        raise NotImplementedError(f"{type(self).__name__} has no update rule: use a subclass, such as Adam")

    def _compute_coefficients(self, learning_rate: Coefficient, update_counts: Array) -> list[Coefficient]:
        """Return the rule's coefficients at `update_counts`, which start from 1."""
        return [learning_rate]

    def _create_coefficient_table(self, learning_rate: Coefficient, update_counts: Array) -> Array:
        columns = self._compute_coefficients(learning_rate * self._learning_rate_scale, update_counts)
        if self.gradient_noise:
            columns.append(np.sqrt(self.gradient_noise / update_counts**0.55))
        table = np.empty((len(update_counts), len(columns)))
        for index, column in enumerate(columns):
            table[:, index] = column
        return table

    def _trace_coefficients(self, group: int) -> Value:
        """Add the input that has a row of the coefficient table for each step."""
        shape = self._create_coefficient_table(0.0, np.ones(1)).shape
        return require_trace().add_input(("coefficients", group), shape)

    def _trace_sparse_coefficients(self, coefficients: Value) -> Value:
        """Return the coefficients for the table of an `Embedding` with `sparse=True`."""
        return coefficients

    def _get_coupled_decay(self) -> float:
        """Return the multiple of a parameter that is added to its gradient."""
        return self.weight_decay

    def _get_key(self) -> Hashable:
        """Return the settings that a Program is specialized to."""
        has_noise = bool(self.gradient_noise)
        groups = tuple([(group.names, group.weight_decay, group.orthogonalize) for group in self.groups])
        return self._get_rule(), self._get_coupled_decay(), self.clip_norm, self.clip_value, has_noise, groups

    def _trace_updates(
        self,
        state: OptimizerState,
        updates: Mapping[Parameter, tuple[Value, Value]],
        penalties: Mapping[Parameter, tuple[float, float]],
        roles: Mapping[Parameter, ParameterRole],
    ) -> None:
        """Trace each parameter's update from its gradient and coefficients, and its L1 and L2 penalty."""
        trace, scale = require_trace(), None
        if self.gradient_noise:
            updates = {
                parameter: (gradient + ops.random_normal(gradient.shape) * table[0, -1], table[:, :-1])
                for parameter, (gradient, table) in updates.items()
            }
        if self.clip_norm is not None and updates:
            with OwnerScope("clip_norm"):
                norm = compute_global_norm(gradient for gradient, _ in updates.values())
                scale = ops.minimum(self.clip_norm / (norm + 1e-6), 1.0)
        for parameter, (gradient, coefficients) in updates.items():
            l1, l2 = penalties.get(parameter, (0.0, 0.0))
            variant = self._create_variant(roles.get(parameter, DEFAULT_ROLE))
            rule = variant._get_rule()
            adjustment = GradientAdjustment(scale, self.clip_value, variant._get_coupled_decay() + 2 * l2, l1)
            slots = {
                name: trace.convert_to_value(slot) for name, slot in state.get_slots(parameter, rule).items()
            }
            with OwnerScope(getattr(gradient.root.node, "owner", None)):
                if parameter.is_sparse:
                    coefficients = variant._trace_sparse_coefficients(coefficients)  # noqa: PLW2901
                variant._trace_update(
                    trace.convert_to_value(parameter), gradient, slots, coefficients, adjustment
                )

    def _trace_update(
        self,
        parameter: Value,
        gradient: Value,
        slots: Mapping[str, Value],
        coefficients: Value,
        adjustment: GradientAdjustment,
    ) -> None:
        trace_update(self._get_rule(), parameter, gradient, slots, coefficients, adjustment)


def _is_in_step() -> bool:
    return hides_parameter_values.get() and require_trace().options.is_step


def _convert_gradient(parameter: Parameter, gradient: Any, name: str) -> Value:
    value = convert_to_value(
        gradient if isinstance(gradient, Operand) else parameter.validate_values(gradient, name)
    )
    if value.shape != parameter.shape:
        raise ValueError(f"{name} must have the shape {parameter.shape}, got {value.shape}")
    return value


def _match_gradients[Gradient](
    parameters: object, gradients: object, convert: Callable[[Parameter, Any, str], Gradient]
) -> dict[Parameter, Gradient]:
    """Return the validated gradient of each trainable parameter that has one."""
    flat_parameters, flat_gradients = flatten_tree(parameters), flatten_tree(gradients)
    if (
        not flat_gradients
        or not flat_parameters.keys() >= flat_gradients.keys()
        or not all(isinstance(parameter, Parameter) for parameter in flat_parameters.values())
    ):
        raise TypeError(
            "step takes parameters, such as model.trainable_parameters(), and a gradient for each, got "
            f"parameters={parameters!r:.80} and gradients at {list(flat_gradients)!r:.80}"
        )
    return {
        parameter: convert(parameter, flat_gradients[path], format_path("gradients", path))
        for path, parameter in flat_parameters.items()
        if parameter.trainable and path in flat_gradients
    }
