"""The `Layer` base class, and the traversal of its sublayers and parameters."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike

from ..base.access import lock_parameters
from ..base.arrays import FloatArray
from ..base.config import (
    Configured,
    collect_objects,
    copy_containers,
    get_signature,
    get_state_attributes,
    is_fastnn_class,
    is_plain_data,
    select_changed,
)
from ..base.encoding import set_attributes
from ..base.trees import is_branch, map_paths, map_shapes
from ..graph.nodes import OwnerScope, hide_parameter_values, require_untraced
from ..graph.parameter import Parameter
from ..graph.sizes import Shape, count_elements, get_example_size
from ..graph.trace import get_active_trace, require_trace
from ..ops.calling import Tensor, convert_to_tree, convert_to_value, operation
from .extra_state import StateDict, decode_extra_states, encode_extra_state
from .trace_context import get_trace_context

_RESERVED_LOG_NAMES = r"|loss|data_loss|learning_rate|epoch|val_.*"
# The layers modified in the current build transaction, each with its previous attributes.
_undo_log: ContextVar[list[tuple[Layer, dict[str, object]]] | None] = ContextVar("undo_log", default=None)


@contextmanager
def begin_build_transaction(*, keep: bool = True) -> Iterator[None]:
    """Roll back the layers that the block builds if it raises, or if `keep` is false."""
    outer_log = _undo_log.get()
    undo_log: list[tuple[Layer, dict[str, object]]] = []
    token, is_committed = _undo_log.set(undo_log), False
    try:
        yield
        is_committed = keep
    finally:
        _undo_log.reset(token)
        if is_committed and outer_log is not None:
            outer_log += undo_log
        for layer, attributes in () if is_committed else reversed(undo_log):
            vars(layer).clear()
            vars(layer).update(attributes)


def get_built_layers() -> list[Layer]:
    """Return the layers that the current build transaction has built or modified so far."""
    return [layer for layer, _ in _undo_log.get() or ()]


class ParameterDict(dict[str, Parameter]):
    """Parameters by name. `Optimizer.step` resolves the names of its groups in the layer that listed them."""

    def __init__(self, parameters: Mapping[str, Parameter], layer: Layer) -> None:
        super().__init__(parameters)
        self._layer, self._listed_parameters = layer, frozenset(parameters.values())

    def find_layer(self) -> Layer | None:
        """Return None if other parameters have been added."""
        return self._layer if self._listed_parameters.issuperset(self.values()) else None

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class Layer(Configured):
    """A function with parameters. Subclasses implement `forward`, and `build` if they have parameters.

    >>> import numpy as np, fastnn as nn
    >>> class Gain(nn.Layer):
    ...     def build(self, input_shape):
    ...         self.gain = nn.Parameter(input_shape[-1:], 2.0)
    ...
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> Gain()(np.ones((1, 3)))
    array([[2., 2., 2.]], dtype=float32)
    """

    # The attributes that determine the parameter shapes.
    _immutable_after_build: ClassVar[tuple[str, ...]] = ()
    _stores_changes_inline = False
    # Whether `forward` accepts a tuple or dict. True for user-defined layers; built-in layers opt in.
    _accepts_trees: ClassVar[bool] = True
    # If set, the learning rate of the default optimizer of any model that has this layer.
    _default_learning_rate: ClassVar[float | None] = None
    # Whether its own parameters hold a vector for each token or position, and so are no linear maps.
    _has_table_parameters: ClassVar[bool] = False
    _input_shape: Any = None  # of one sample, as passed to `build`
    _set_by_build: frozenset[str] = frozenset()  # attribute names
    # If true, the parameters of this layer and of its sublayers are not trained.
    frozen = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls) and "_accepts_trees" not in vars(cls):
            cls._accepts_trees = not is_fastnn_class(cls)

    def build(self, input_shape: Any) -> None:
        """Create the parameters. Called once, with the shape of one sample (without the batch axis).

        For a tuple or dict of inputs, `input_shape` is a tuple or dict of shapes.
        """

    def forward(self, x: Any, /) -> Any:
        """Compute the output with `fastnn.ops` and other layers. Called only during tracing.

        A tuple or dict of inputs is passed as one argument, or unpacked if `forward` has several parameters.
        A parameter named `training` receives whether the model is in training mode.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward()")

    def __call__(self, x: Any, *others: Any, **options: Any) -> Any:
        if get_active_trace() is None:
            with lock_parameters(self, "read"), begin_build_transaction():
                return operation(self.__call__)(x, *others, **options)
        x = convert_to_tree(x)
        value = map_paths(lambda _, leaf: convert_to_value(leaf), x) if is_branch(x) else convert_to_value(x)
        try:
            with OwnerScope(self):
                kwargs, args = (
                    self._unpack_inputs(value) if is_branch(value) and not others else ({}, (value, *others))
                )
                if not self._has_input_shape:
                    self._build_for_shape(map_paths(lambda _, leaf: leaf.shape[1:], value))
                if _has_training_parameter(type(self), len(args)):
                    options = {"training": require_trace().options.training, **options}
                output = convert_to_tree(self.forward(*args, **kwargs, **options))
        except ValueError as error:
            vars(error).setdefault("layer", self)  # error messages name the innermost layer
            raise
        get_trace_context().outputs[self] = output
        return output

    def _unpack_inputs(self, inputs: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """Return the keyword and positional arguments of `forward` for a tuple or dict of `inputs`."""
        if not self._accepts_trees:
            raise ValueError(
                f"expected one input x, got a {type(inputs).__name__} of {len(inputs)}. Combine them with "
                "Concatenate, or subclass Model and implement forward"
            )
        signature = get_signature(self.forward)
        signature = signature.replace(
            parameters=[p for p in signature.parameters.values() if p.name != "training"]
        )
        kwargs, args = (inputs, ()) if isinstance(inputs, dict) else ({}, inputs)
        if _can_bind(signature, *args, **kwargs) and (len(inputs) > 1 or kwargs):
            return kwargs, args
        if _can_bind(signature, inputs):
            return {}, (inputs,)
        description = f"the inputs {list(inputs)}" if kwargs else f"{len(inputs)} inputs"
        raise ValueError(f"forward takes {list(signature.parameters)}, but got {description}")

    def add_loss(self, term: Tensor, *, name: str | None = None) -> None:
        """Add the scalar `term`, such as a penalty, to the loss of this batch. Call it in `forward`.

        The sum of the terms with one `name` is logged under that name, and that of all others as "penalty".
        """
        if name is not None and (not isinstance(name, str) or re.fullmatch(_RESERVED_LOG_NAMES, name)):
            raise ValueError(
                f"add_loss: name must be a string that fit does not log already, such as 'kl', got {name!r}"
            )
        value = convert_to_value(term, "term")
        if count_elements(value.shape) != 1:
            raise ValueError(
                f"add_loss: term must be a scalar, such as a mean over the batch, got the shape {value.shape}"
            )
        context = get_trace_context()
        if name is not None:
            context.loss_term_names[len(context.loss_terms)] = name
        context.loss_terms.append(value.view(()))

    @property
    def _has_input_shape(self) -> bool:
        return self._input_shape is not None

    def _record_attributes(self) -> None:
        """Record the attributes, so that the current build transaction can roll them back."""
        if (undo_log := _undo_log.get()) is not None:
            undo_log.append((self, copy_containers(vars(self))))

    def _build_for_shape(self, input_shape: object) -> None:
        self._record_attributes()
        changed, previous_attributes = self._get_changes(include_private=True), self._copy_attributes()
        with hide_parameter_values(False):
            self.build(input_shape)
        self._input_shape = map_shapes(lambda shape: tuple(map(get_example_size, shape)), input_shape)
        # Loading calls `build` again, so the attributes that it sets need not be saved.
        built_attributes = {
            name: value for name, value in self._copy_attributes().items() if name not in changed
        }
        self._set_by_build = frozenset(select_changed(built_attributes, previous_attributes))
        self._as_constructed = {**self._as_constructed, **built_attributes}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with lock_parameters(self, "read"):
            return super().__deepcopy__(memo)

    def __setattr__(self, name: str, value: object) -> None:
        if self._has_input_shape and name in self._immutable_after_build and value != getattr(self, name):
            raise AttributeError(
                f"{type(self).__name__}.{name} cannot change after the layer is built: it is "
                f"{getattr(self, name)!r}, got {value!r}"
            )
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter):
            raise AttributeError(
                f"{type(self).__name__}.{name} is a Parameter, got a {type(value).__name__}: set its values "
                f"with {name}.assign(values)"
            )
        if name == "trainable" and "_arguments" in vars(self) and not hasattr(self, name):
            raise AttributeError(
                f"cannot set trainable={value!r} on {type(self).__name__}: to exclude a layer from training, "
                "set layer.frozen = True"
            )
        super().__setattr__(name, value)

    def _iter_members(self) -> Iterator[tuple[str, Layer | Parameter]]:
        """Yield the name and object of each direct sublayer and parameter, including those in containers."""
        for name, value in vars(self).copy().items():  # another thread may be building it
            if isinstance(value, _MEMBER_HOLDERS) and name not in self._untraced:
                yield from find_members(name, value)

    def _iter_descendants(
        self, prefix: str, visited: set[Layer | Parameter]
    ) -> Iterator[tuple[str, Layer | Parameter]]:
        for name, member in self._iter_members():
            if member not in visited:
                visited.add(member)
                yield prefix + name, member
                if isinstance(member, Layer):
                    yield from member._iter_descendants(f"{prefix}{name}.", visited)

    def _iter_layers(self) -> Iterator[tuple[str, Layer]]:
        """Yield this layer, named "", and all sublayers. Each is traversed only after it is yielded."""
        yield "", self
        yield from (
            (name, member) for name, member in self._iter_descendants("", {self}) if isinstance(member, Layer)
        )

    def named_members(self) -> dict[str, Layer | Parameter]:
        """Return all sublayers and parameters by name. A shared one appears under its first name."""
        return dict(self._iter_descendants("", {self}))

    def parameters(self) -> dict[str, Parameter]:
        """Return all parameters of this layer and its sublayers, by name."""
        members = self.named_members().items()
        return ParameterDict({name: p for name, p in members if isinstance(p, Parameter)}, self)

    def _get_frozen_parameters(self) -> set[Parameter]:
        return {p for _, layer in self._iter_layers() if layer.frozen for p in layer.parameters().values()}

    def _get_lock_targets(self, *, trained: bool) -> set[object]:
        """Return the objects to lock: this layer, its parameters, and sublayers that are not yet built.

        If `trained` is true, frozen parameters are excluded.
        """
        targets: set[object] = {self, *self.parameters().values()}
        targets.update(layer for _, layer in self._iter_layers() if not layer._has_input_shape)
        return targets - self._get_frozen_parameters() if trained else targets

    def trainable_parameters(self) -> dict[str, Parameter]:
        """Return the parameters that `fit` updates, by name."""
        frozen = self._get_frozen_parameters()
        parameters = self.parameters().items()
        return ParameterDict({name: p for name, p in parameters if p.trainable and p not in frozen}, self)

    def state_dict(self) -> StateDict:
        """Return a copy of each parameter by name, and of any other state that predictions depend on.

        That state, such as the categories of a `TableEncoder`, is in arrays named `<layer>._extra_state`.
        """
        require_untraced("call state_dict")
        with lock_parameters(self, "read"):
            state = StateDict(self._copy_parameters())
            for name, layer in self._iter_layers():
                state |= encode_extra_state(name, layer._get_extra_state())
                if constants := layer._get_constants():
                    state.constants = (state.constants or {}) | {
                        name: (layer._describe_arguments(), constants)
                    }
            return state

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Set all parameters and extra state. If a name, shape or value is invalid, nothing changes."""
        parameters, layers = self._get_built_parameters(), dict(self._iter_layers())
        constants = (state.constants if isinstance(state, StateDict) else None) or {}
        extra_states, state = decode_extra_states(state, layers)
        for name, (arguments, values) in constants.items():
            if name in layers and layers[name]._describe_arguments() == arguments:
                current = layers[name]._get_constants()
                changed = {
                    key: copy_containers(values[key])
                    for key in current
                    if values.get(key, current[key]) != current[key]
                }
                extra_states[name] = changed | extra_states.get(name, {})
        if state.keys() != parameters.keys():
            raise ValueError(
                f"state has the missing keys {sorted(parameters.keys() - state.keys())} and the unexpected "
                f"keys {sorted(state.keys() - parameters.keys())}"
            )
        parameters = {name: item for name, item in parameters.items() if not item.is_memory(state[name])}
        arrays = {
            name: parameter.validate_values(state[name], f"'{name}'")
            for name, parameter in parameters.items()
        }
        with lock_parameters(self, "set"), begin_build_transaction():
            for name, extra_state in extra_states.items():
                layers[name]._record_attributes()
                layers[name]._set_extra_state(extra_state)
            for name, parameter in parameters.items():
                parameter.assign(arrays[name])

    def _copy_parameters(self) -> dict[str, FloatArray]:
        return {name: parameter.memory.copy() for name, parameter in self._get_built_parameters().items()}

    def _get_extra_state(self) -> dict[str, object]:
        """Return the plain data, other than parameters, that the constructor arguments do not determine.

        For a user-defined class, these are the attributes that hold arrays or were set after construction.
        """
        if is_fastnn_class(type(self)):
            return {}
        changed = self._get_changes(include_private=True).keys() - {"frozen", "seed"}
        attributes = get_state_attributes(self).items()
        return {name: value for name, value in attributes if name in changed or collect_objects(value)}

    def _get_constants(self) -> dict[str, object]:
        """Return the remaining plain data of a user-defined class, which its constructor may randomize."""
        if is_fastnn_class(type(self)):
            return {}
        skipped = {"frozen", "seed", *self._get_extra_state()}
        return {name: value for name, value in get_state_attributes(self).items() if name not in skipped}

    def _describe_arguments(self) -> str:
        """Return a key of the class and plain arguments. Constants load only between equal keys."""
        args, kwargs = self._arguments
        arguments = [*enumerate(args), *sorted(kwargs.items())]
        plain_arguments = [pair for pair in arguments if pair[0] != "seed" and is_plain_data(pair[1])]
        return f"{type(self).__name__}{plain_arguments}"

    def _set_extra_state(self, state: dict[str, object]) -> None:
        set_attributes(self, state)

    def _get_seeded_parameters(self) -> dict[str, Parameter]:
        """Return the parameters, seeded so that their values can be read."""
        return self.parameters()

    def _get_built_parameters(self) -> dict[str, Parameter]:
        parameters = self._get_seeded_parameters()
        if not parameters and not self._has_input_shape:
            raise ValueError(
                f"this {type(self).__name__} has no weights yet: they are created on first use, such as fit, "
                "predict or summary(input_shape)"
            )
        return parameters


_MEMBER_HOLDERS = (Layer, Parameter, list, tuple, dict)


@lru_cache(maxsize=256)
def _has_training_parameter(layer_class: type[Layer], positional_count: int) -> bool:
    """Return whether `forward` has a `training` parameter after its first `positional_count` ones."""
    return "training" in list(get_signature(layer_class.forward).parameters)[1 + positional_count :]


def _can_bind(signature: inspect.Signature, /, *args: object, **kwargs: object) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def find_members(name: str, value: object) -> Iterator[tuple[str, Layer | Parameter]]:
    """Yield the layers and parameters in `value` and its nested containers, with dotted names."""
    if isinstance(value, Layer | Parameter):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_members(f"{name}.{key}", item)


def require_rank(shape: Shape, rank: int, layout: str) -> None:
    if len(shape) != rank:
        raise ValueError(f"x must have the shape {layout}, got {shape}")


def require_features(shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"x must have the shape (rows, features), got {shape}. Use x.reshape(-1, 1) for one feature, or "
            "x.reshape(1, -1) for one row"
        )
