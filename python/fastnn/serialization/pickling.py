"""Pickling through the model format, so that a pickle names no private module or class.

Each layer, optimizer, loss, metric and schedule is pickled as its own description. `pickle` itself writes the
objects that it holds, and so keeps them shared between the models of one pickle. See docs/model-files.md.
"""

import copyreg
import json
from typing import Any, Protocol, TypeGuard

from ..base.access import lock_parameters
from ..base.config import Configured, copy_containers, find_builtin_class, get_stored_name, is_builtin
from ..base.encoding import Decoder, Encoder, set_attributes
from ..data.validation import Tail
from ..graph.parameter import Parameter
from ..layers.base import Layer, find_members
from ..layers.extra_state import StateDict
from ..optimizers.base import Optimizer
from ..optimizers.state import OptimizerState
from ..training.callbacks import Checkpoint, CSVLog, EarlyStopping, GradientNorms
from ..training.history import History
from ..training.state import TrainingState
from ..training.tensorboard import TensorBoard
from .migrations import FORMAT_VERSION, migrate_description
from .model_files import describe_layer, get_moments, restore_layer
from .training_state import describe_schema, describe_training, restore_training

# Classes whose state is their public attributes, by stored name.
_PLAIN_CLASSES: dict[str, type] = {
    "Checkpoint": Checkpoint,
    "CSVLog": CSVLog,
    "EarlyStopping": EarlyStopping,
    "GradientNorms": GradientNorms,
    "History": History,
    "StateDict": StateDict,
    "Tail": Tail,
    "TensorBoard": TensorBoard,
}


class PicklableModel(Protocol):
    """The state that a model has in addition to that of a layer."""

    seed: int
    _drawn_seed: int
    _training: TrainingState

    def _get_seeded_parameters(self) -> dict[str, Parameter]: ...


_model_classes: list[type[Layer]] = []  # filled by `register_reducers`


def is_model(item: object) -> TypeGuard[PicklableModel]:
    return isinstance(item, tuple(_model_classes))


def create_object(class_or_name: str | type, version: int) -> object:
    """Return an uninitialized instance of a user's class, or of a built-in class given by its stored name."""
    cls: Any = class_or_name
    if isinstance(cls, str):
        cls = _PLAIN_CLASSES.get(cls) or find_builtin_class(cls)
    if version > FORMAT_VERSION or cls is None:
        raise ValueError(
            f"this pickle of a {class_or_name} has format version {version}, and needs a newer fastnn"
        )
    return cls.__new__(cls)


def create_parameter(
    version: int, shape: tuple[int, ...], values: Any, trainable: bool, seed: Any
) -> Parameter:
    parameter = Parameter(shape, values, trainable=trainable)
    parameter.seed = seed
    if not callable(values):
        parameter.memory  # noqa: B018  (copies the values)
        parameter._initializer = 0.0
    return parameter


def restore_object(item: Configured, state: tuple[int, str, list[Any], list[tuple[Parameter, Any]]]) -> None:
    version, text, externals, concurrent_updates = state
    description, decode = migrate_description(json.loads(text), {}, version), Decoder((), {}, externals)
    entry = description["model"]
    item._arguments = tuple(decode(entry["args"])), decode.decode_attributes(entry["kwargs"])
    if is_builtin(item):
        _restore_builtin_object(item, description, decode)
    else:
        _restore_custom_object(item, description, decode)
    for parameter, values in concurrent_updates:
        parameter.assign(values)
    if isinstance(item, Optimizer):
        restore_step_state(item, *decode(description["step_state"]))
    if is_model(item):
        item.seed, item._drawn_seed = description["seed"], description["drawn_seed"]
        parameters = decode(description["parameter_objects"])
        item._training = restore_training(description["training"], description["data"], parameters, decode)
        for name, moment in get_moments(item._training, parameters).items():
            moment.assign(decode(description["moments"][name]))


def restore_step_state(
    optimizer: Optimizer, moments: dict[Parameter, list[Parameter]], updates: dict[Parameter, int], steps: int
) -> None:
    """Restore the state of `Optimizer.step`, whose next call matches these parameters with its own."""
    optimizer._state, optimizer._step_count = OptimizerState(moments, updates), steps
    optimizer._copies, optimizer._is_unpickled = list(updates), True


def _restore_builtin_object(item: Configured, description: dict[str, Any], decode: Decoder) -> None:
    args, kwargs = copy_containers(item._arguments)
    arguments = vars(item).pop("_arguments")
    type(item).__init__(item, *args, **kwargs)
    item._arguments, item._as_constructed = arguments, item._copy_attributes()
    if isinstance(item, Layer):
        restore_layer(item, description["layers"][""], decode)
    else:
        set_attributes(item, decode.decode_attributes(description["model"]["changes"]))
    members = decode.decode_attributes(description["members"])  # replace those that `__init__` created
    vars(item).update(members)
    item._as_constructed |= copy_containers(members)


def _restore_custom_object(item: Configured, description: dict[str, Any], decode: Decoder) -> None:
    """Restore an instance of a user's class without calling its constructor, as `pickle` does."""
    if isinstance(item, Layer) and (shapes := decode(description["layers"][""]["input_shape"])) is not None:
        item._input_shape = shapes
        item._set_by_build = frozenset(description["set_by_build"])
    item.__setstate__(decode(description["state"]))
    item._mark_changed(description["changed"])


def _reduce_object(item: Configured) -> tuple[Any, ...]:
    if not isinstance(item, Layer):
        return _describe_object(item, [])
    with lock_parameters(item, "read"):
        return _describe_object(item, _ConcurrentUpdates(item))


def _describe_object(item: Configured, concurrent_updates: object) -> tuple[Any, ...]:
    externals: list[Any] = []
    encode = Encoder(externals)
    changes = item._get_changes() if is_builtin(item) else {}
    description: dict[str, Any] = {"model": encode.encode_arguments(item), "layers": {}}
    if isinstance(item, Layer):
        description["layers"][""] = describe_layer(item, changes, encode)
    else:
        description["model"]["changes"] = encode.encode_attributes(changes, item)
    if is_builtin(item):
        members = {name: value for name, value in item._copy_attributes().items() if _has_members(value)}
        description["members"] = encode.encode_attributes(
            {name: members[name] for name in members if name not in changes}, item
        )
    else:
        description["state"] = encode(_get_custom_state(item), "state")
        description["changed"] = list(item._get_changes(include_private=True))
        description["set_by_build"] = sorted(getattr(item, "_set_by_build", ()))
    if isinstance(item, Optimizer):
        description["step_state"] = encode(
            (dict(item._state.slots), dict(item._state.update_counts), item._step_count), "state"
        )
    if is_model(item):
        description |= _describe_model(item, encode)
    class_or_name = get_stored_name(type(item)) if is_builtin(item) else type(item)
    state = FORMAT_VERSION, json.dumps(description), externals, concurrent_updates
    return create_object, (class_or_name, FORMAT_VERSION), state, None, None, restore_object


def _has_members(value: object) -> bool:
    return isinstance(value, Configured) or any(find_members("", value))


def _get_custom_state(item: Configured) -> Any:
    state = item.__getstate__()
    bases: list[type[Configured]] = [*_model_classes, Optimizer, Configured]
    base = next(cls for cls in bases if isinstance(item, cls))
    reserved = {"_input_shape", *base._untraced}  # the description stores these

    def remove_reserved_names(attributes: object) -> object:
        if not isinstance(attributes, dict):
            return attributes
        return {name: value for name, value in attributes.items() if name not in reserved}

    return (
        tuple(map(remove_reserved_names, state))
        if type(state) is tuple
        else remove_reserved_names(state or {})
    )


def _describe_model(model: PicklableModel, encode: Encoder) -> dict[str, Any]:
    parameters, state = model._get_seeded_parameters(), model._training
    return {
        "seed": model.seed,
        "drawn_seed": model._drawn_seed,
        "parameter_objects": encode(parameters, "the parameters"),
        "data": describe_schema(state.schema),
        "training": describe_training(state, parameters, encode),
        "moments": {
            name: encode(moment.memory, name) for name, moment in get_moments(state, parameters).items()
        },
    }


class _ConcurrentUpdates:
    """Pickled last, as the values of the parameters that another thread has set since pickling began."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._versions = {parameter: parameter.version for parameter in layer.parameters().values()}

    def __reduce__(self) -> tuple[Any, ...]:
        with lock_parameters(self._layer, "read"):
            changed = [
                parameter for parameter, version in self._versions.items() if parameter.version != version
            ]
            return list, ([(parameter, parameter.memory.copy()) for parameter in changed],)


def _reduce_parameter(parameter: Parameter) -> tuple[Any, ...]:
    is_uninitialized = parameter.seed is None and not parameter.is_allocated
    values = parameter._initializer if is_uninitialized else parameter.memory
    return create_parameter, (FORMAT_VERSION, parameter.shape, values, parameter.trainable, parameter.seed)


def _reduce_plain_object(item: Any) -> tuple[Any, ...]:
    state = {name: value for name, value in vars(item).items() if not name.startswith("_")}
    entries = iter(item.items()) if isinstance(item, dict) else None
    stored_name = next(name for name, cls in _PLAIN_CLASSES.items() if cls is type(item))
    return create_object, (stored_name, FORMAT_VERSION), state, None, entries


def register_reducers(model_class: type[Layer]) -> None:
    """Install the reducers. Instances of `model_class` implement `PicklableModel`."""
    _model_classes.append(model_class)
    # Pickles name these as members of `fastnn` itself, so that this module can move.
    for function in (create_object, create_parameter, restore_object):
        function.__module__, function.__qualname__ = "fastnn", f"_{function.__name__}"
    Configured._reduce_instance = _reduce_object
    copyreg.pickle(Parameter, _reduce_parameter)
    for cls in _PLAIN_CLASSES.values():
        copyreg.pickle(cls, _reduce_plain_object)
