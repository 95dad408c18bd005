"""Model files: one safetensors file whose metadata describes the model. See docs/model-files.md."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..base.arguments import validate_integer
from ..base.arrays import Array
from ..base.config import Configured, collect_objects, copy_containers, is_builtin, is_fastnn_class
from ..base.encoding import (
    MAX_DEPTH,
    Decoder,
    Encoder,
    UnknownClassError,
    get_saved_attributes,
    require_type,
    set_attributes,
)
from ..base.trees import map_shapes
from ..graph.parameter import Parameter
from ..layers.base import Layer, find_members
from ..training.state import TrainingState
from .attached_optimizers import (
    describe_optimizer_settings,
    describe_optimizer_states,
    restore_optimizer_settings,
    restore_optimizer_states,
)
from .migrations import FORMAT_VERSION, migrate_description
from .round_trip import check_round_trip
from .tensor_files import read_safetensors, write_safetensors
from .training_state import describe_schema, describe_training, restore_training

# Shared layers can make a call exponentially longer than the file, or contain themselves.
MAX_LAYER_CALLS = 100_000


def write_model(layer: Layer, seed: int, state: TrainingState, path: str | os.PathLike[str]) -> None:
    """Write the model `layer`, its `seed` and its training `state` to `path`, atomically."""
    encode = Encoder()
    description, tensors = _describe_model(layer, seed, state, encode)
    text = json.dumps(description, allow_nan=False)
    if encode.custom_classes:
        arrays = {name: array.copy() for name, array in encode.arrays.items()}
        decode = Decoder(encode.custom_classes.values(), arrays)
        check_round_trip(layer, lambda: _construct_model(json.loads(text), decode, Layer))
    metadata = {
        "fastnn.format": str(FORMAT_VERSION),
        "fastnn.model": text,
        "fastnn.crc32": str(_compute_checksum(text, tensors)),
    }
    write_safetensors(Path(path), metadata, tensors)


def read_model[Model: Layer](
    path: str | os.PathLike[str], custom: Iterable[type], model_class: type[Model]
) -> tuple[Model, TrainingState]:
    """Return the `model_class` instance in the file at `path`, with its seed set, and its training state.

    `custom` lists the user's classes that the file may construct.
    """
    classes: Any = list(custom) if isinstance(custom, Iterable) else [None]
    if not all(isinstance(cls, type) and issubclass(cls, Configured) for cls in classes):
        raise TypeError(f"custom must be a list of Layer, Model or Loss classes, got {custom!r}")
    version, text, tensors = _read_file(Path(path).expanduser())
    try:
        description = migrate_description(json.loads(text), tensors, version)
        decode = Decoder(classes, tensors)
        model = _construct_model(description, decode, model_class)
        restore_optimizer_states(model, description.get("optimizer_states", {}), decode)
        return model, _restore_state(model.parameters(), description, tensors, decode)
    except UnknownClassError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        # A local variable that held `error` would form a cycle with its traceback, and keep the tensors.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{path} does not describe a valid model: {reason}") from error


def _describe_model(
    model: Layer, seed: int, state: TrainingState, encode: Encoder
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the description and the tensors. Objects are encoded in the order of their decoding."""
    _check_layer_limits(model)
    parameters = model._get_seeded_parameters()
    tensors: dict[str, Array] = {name: parameter.memory for name, parameter in parameters.items()}
    user_made_layers = {
        member
        for _, layer in model._iter_layers()
        if not is_fastnn_class(type(layer))
        for _, member in layer._iter_layers()
    }
    description = {
        "model": encode(model, "the model"),
        "seed": seed,
        "layers": {
            name: describe_layer(
                layer,
                get_saved_attributes(
                    layer, is_made_by_user_code=layer in user_made_layers and not encode.has_encoded(layer)
                ),
                encode,
            )
            for name, layer in model._iter_layers()
        },
        "optimizer_settings": describe_optimizer_settings(model, encode),
        "optimizer_states": describe_optimizer_states(model, encode),
        "parameters": {name: {"trainable": bool(p.trainable)} for name, p in parameters.items()},
        "data": describe_schema(state.schema),
        "training": describe_training(state, parameters, encode),
        "custom": list(encode.custom_classes),
    }
    _check_sharing(model, encode)
    moments = get_moments(state, parameters)
    return description, tensors | {name: moment.memory for name, moment in moments.items()} | encode.arrays


def describe_layer(layer: Layer, attributes: Mapping[str, object], encode: Encoder) -> dict[str, Any]:
    """Return the entry of `layer`. The `attributes` that `build` set are separate, to be set after it."""
    built = {name: attributes[name] for name in sorted(layer._set_by_build & attributes.keys())}
    changes = {name: value for name, value in attributes.items() if name not in built}
    return {
        "input_shape": encode(layer._input_shape, "a shape"),
        "changes": encode.encode_attributes(changes, layer),
        "built": encode.encode_attributes(built, layer),
    }


def _check_layer_limits(model: Layer) -> None:
    """Raise if a call of `model` would exceed `MAX_DEPTH` or `MAX_LAYER_CALLS`."""
    cache: dict[Layer, tuple[int, int]] = {}
    for _, layer in model._iter_layers():
        _measure_call_tree(layer, 0, cache)


def _measure_call_tree(layer: Layer, depth: int, cache: dict[Layer, tuple[int, int]]) -> tuple[int, int]:
    """Return the number of layers that a call of `layer` runs, and the height of their tree.

    A built-in layer calls all its members. A user's counts as a leaf: it may hold any layer, even its parent.
    """
    if layer not in cache and depth <= MAX_DEPTH:
        members = layer._iter_members() if is_builtin(layer) else ()
        subtrees = [
            _measure_call_tree(item, depth + 1, cache) for _, item in members if isinstance(item, Layer)
        ]
        cache[layer] = (
            1 + sum(call_count for call_count, _ in subtrees),
            max((1 + height for _, height in subtrees), default=0),
        )
    call_count, height = cache.get(layer, (1, 0))
    if depth + height > MAX_DEPTH:
        raise ValueError(
            f"the model's layers contain themselves, or nest more than {MAX_DEPTH} levels deep, "
            f"at a {type(layer).__name__}"
        )
    if call_count > MAX_LAYER_CALLS:
        raise ValueError(
            f"one call of the model would run more than {MAX_LAYER_CALLS:,} layers: "
            f"a {type(layer).__name__} runs {call_count:,}"
        )
    return call_count, height


def _check_sharing(model: Layer, encode: Encoder) -> None:
    """Raise for a layer that both the file and a user's constructor create, which would load as two."""
    for _, owner in model._iter_layers():
        if type(owner).__name__ in encode.custom_classes and encode.has_encoded(owner):
            argument_ids = collect_objects(owner._arguments)
            skipped_names = owner._untraced.union(owner._get_changes())
            unchanged = {name: item for name, item in vars(owner).items() if name not in skipped_names}
            for name, member in find_members(type(owner).__name__, unchanged):
                if encode.has_encoded(member) and id(member) not in argument_ids:
                    raise ValueError(
                        f"cannot save {name}: its constructor makes it, and it was shared afterwards. "
                        "Share it in the constructor, or pass it in as an argument"
                    )


def get_moments(state: TrainingState, parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Return the optimizer slots of the updated `parameters`, by tensor name."""
    if state.optimizer is None:
        return {}
    rule, optimizer_state = state.optimizer._get_rule(), state.optimizer_state
    return {
        f"moment{index}/{name}": slot
        for name, parameter in parameters.items()
        if parameter in optimizer_state.update_counts
        for index, slot in enumerate(optimizer_state.list_slots(parameter, rule))
    }


def _construct_model[Model: Layer](
    description: dict[str, Any], decode: Decoder, model_class: type[Model]
) -> Model:
    """Return the model with all its layers built, but without its weights and training state."""
    decode.require_classes(description["custom"])
    model: Model = require_type("model", decode(description["model"]), model_class)
    entries = description["layers"]
    # Each layer is built before the traversal enters it, since `build` may create further layers.
    for name, layer in model._iter_layers():
        if name not in entries:
            raise ValueError(f"the model's classes create the layer {name!r}, which the file lacks")
        restore_layer(layer, entries.pop(name), decode)
    if entries:
        raise ValueError(f"the file has the layers {list(entries)}, which the model's classes do not create")
    _check_layer_limits(model)
    restore_optimizer_settings(model, description.get("optimizer_settings", {}), decode)
    set_attributes(model, {"seed": description["seed"]})
    if names := model.parameters().keys() ^ description["parameters"].keys():
        raise ValueError(
            f"the parameters {sorted(names)} are in only one of the file and the model's classes"
        )
    return model


def _restore_state(
    parameters: dict[str, Parameter], description: dict[str, Any], tensors: dict[str, Array], decode: Decoder
) -> TrainingState:
    """Move the `tensors` into the `parameters` and optimizer slots, and return the training state."""
    for name, parameter in parameters.items():
        parameter.trainable = require_type("trainable", description["parameters"][name]["trainable"], bool)
        parameter.adopt_memory(tensors.pop(name), f"'{name}'")
    state = restore_training(description["training"], description["data"], parameters, decode)
    for name, moment in get_moments(state, parameters).items():
        moment.adopt_memory(tensors.pop(name), f"'{name}'")
    return state


def restore_layer(layer: Layer, entry: dict[str, Any], decode: Decoder) -> None:
    """Set the attributes of `layer` and build it, from the result of `describe_layer`."""
    changes, built = decode.decode_attributes(entry["changes"]), decode.decode_attributes(entry["built"])
    set_attributes(layer, copy_containers(changes))
    if entry["input_shape"] is not None and not layer._has_input_shape:
        shapes = decode(entry["input_shape"])
        layer._build_for_shape(
            map_shapes(lambda shape: tuple(validate_integer("input_shape", size) for size in shape), shapes)
        )
        set_attributes(layer, changes)  # again, since `build` may have overwritten some
    set_attributes(layer, built)


def _compute_checksum(description: str, tensors: Mapping[str, Array]) -> int:
    checksum = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        label = " ".join(map(str, (name, tensor.dtype.name, *tensor.shape)))
        checksum = zlib.crc32(tensor.reshape(-1).data, zlib.crc32(label.encode(), checksum))
    return checksum


def _read_file(path: Path) -> tuple[int, str, dict[str, Array]]:
    """Return the format version, the description as JSON text and the tensors, if the checksum matches."""
    metadata, tensors = read_safetensors(path)
    version = _parse_version(path, metadata)
    text = metadata.get("fastnn.model", "")
    stored_checksum, checksum = metadata.get("fastnn.crc32"), _compute_checksum(text, tensors)
    if stored_checksum != str(checksum):
        raise ValueError(
            f"{path} is damaged: its contents do not match their checksum, which is {checksum}, "
            f"expected {stored_checksum}"
        )
    return version, text, tensors


def _parse_version(path: Path, metadata: Mapping[str, str]) -> int:
    version = metadata.get("fastnn.format")
    if version is None:
        raise ValueError(
            f"{path} is a safetensors file that fastnn did not write. To use its weights, build the "
            "model and call load_state_dict(safetensors.numpy.load_file(path))"
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, which needs a newer fastnn: "
            f"this one reads up to version {FORMAT_VERSION}"
        )
    return int(version)
