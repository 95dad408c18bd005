"""Converts PyTorch's weights to fastnn's layouts. A `state_dict` of arrays needs no PyTorch."""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...base.access import lock_parameters
from ...base.arrays import Array
from ...base.trees import get_leaves
from ...execution.summary import trace_shapes
from ...graph.nodes import Value
from ...graph.parameter import Parameter
from ...layers.activations import PReLU
from ...layers.base import Layer
from ...layers.embedding import Embedding
from ...layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from ...layers.recurrent import GRU, _Recurrent
from ...model import Model
from .modules import (
    State,
    TorchModule,
    TorchTensor,
    convert_tensor,
    copy_module,
    read_module_state,
    validate_state,
)
from .orders import FeatureOrders
from .settings import TORCH_CLASSES, validate_settings
from .verification import get_submodule, permute_by_convention, verify_weights

_LAYER_KEY = re.compile(
    r"(weight|bias)(_(ih|hh|hr)(_l\d+)?(_reverse)?)?|running_(mean|var)|num_batches_tracked"
)


def load_torch_weights(
    model: Model,
    source: Any,
    *,
    names: Sequence[str] | Mapping[str, Layer] | None = None,
    input_shape: Any = None,
) -> None:
    """Copy the weights of `source`, a PyTorch module or `state_dict`, into a `model` with the same layers.

    Layers are paired by name if all names match, and otherwise in definition order. Alternatively, `names`
    lists PyTorch's names in the order of the model's layers, or maps each name to its layer. The layers of a
    stacked `LSTM` are named like `"lstm.0"`. A model that is not built yet requires `input_shape`.

    Images are channels-last in fastnn, so the input features of a layer on a flattened image are permuted, as
    are the output features of a `Dense` that is reshaped into an image. A module is compared with the model,
    by its settings and on a random input. If they differ, this raises `ValueError` and changes no weight.
    """
    module = copy_module(source) if hasattr(source, "named_modules") else None
    state = source.state_dict() if module is None and hasattr(source, "state_dict") else source
    is_ordered = isinstance(state, OrderedDict)
    state = state if module is None else read_module_state(module)
    validate_state(state)
    row_shape = model._resolve_input_shape(input_shape)
    trace, outputs = trace_shapes(model, row_shape)
    layers = {name: layer for name, layer in model._iter_layers() if isinstance(layer, tuple(TORCH_CLASSES))}
    weights, state = _read_bare_parameters(model, layers, state, is_partial=isinstance(names, Mapping))
    modules = _group_by_module(state)
    if names is None and len(modules) > len(layers):
        modules = _group_by_module(_drop_tied_modules(state))
    pairs = _pair_layers(modules, layers, names, is_ordered, is_module=module is not None)
    for name, layer in pairs.items():
        try:
            submodule = None if module is None else get_submodule(module, name)
            for parameter, values in _convert_layer(layer, modules[name], submodule).items():
                if not np.array_equal(weights.setdefault(parameter, values), values):
                    raise ValueError(
                        f"its values differ from those of another layer that shares {parameter!r}"
                    )
        except (ValueError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"PyTorch's {name!r} does not match {layer!r}: {reason}") from error
    orders = FeatureOrders(trace, [value for value in get_leaves(outputs[model]) if isinstance(value, Value)])
    with lock_parameters(model, "set"):
        if module is None:
            weights = permute_by_convention(weights, orders)
        else:
            weights = verify_weights(model, module, row_shape, pairs, weights, orders)
        for parameter, values in weights.items():
            parameter.assign(values)


def _read_bare_parameters(
    model: Model, layers: Mapping[str, Layer], state: Mapping[str, TorchTensor], *, is_partial: bool
) -> tuple[dict[Parameter, Array], dict[str, TorchTensor]]:
    """Return the values of the parameters outside `layers`, paired by name, and the rest of `state`."""
    layer_parameters = {parameter for layer in layers.values() for parameter in layer.parameters().values()}
    trainable = set(model.trainable_parameters().values())
    weights, remaining, missing_names = {}, dict(state), []
    for name, parameter in model.parameters().items():
        # PyTorch transposes a matrix named "weight", and an unknown layer may or may not.
        is_matrix = name.rpartition(".")[2] == "weight" and len(parameter.shape) > 1
        if parameter in layer_parameters:
            continue
        if name in state and not is_matrix:
            weights[parameter] = parameter.validate_values(
                convert_tensor(remaining.pop(name)), f"PyTorch's {name!r}"
            )
        elif parameter in trainable and not is_partial:
            missing_names.append(name)
    if missing_names:
        raise ValueError(
            f"the model's parameters {missing_names[:5]} belong to no layer that can be converted, and "
            "PyTorch has no bare parameter of the same name. To load only the other layers, pass names as a "
            "dict"
        )
    if unknown_keys := [key for key in remaining if not _LAYER_KEY.fullmatch(key.rpartition(".")[2])]:
        raise ValueError(
            f"PyTorch's {unknown_keys[:5]} belong to no layer that can be converted, and the model has no "
            "Parameter of the same name. Add one, or pass a state_dict without these keys"
        )
    return weights, remaining


def _drop_tied_modules(state: Mapping[str, TorchTensor]) -> dict[str, TorchTensor]:
    """Return `state` without the modules whose tensors all appear under an earlier name."""
    first_keys: dict[int, str] = {}
    for key, tensor in state.items():
        first_keys.setdefault(tensor.data_ptr() if hasattr(tensor, "data_ptr") else id(tensor), key)
    owners = {key.rpartition(".")[0] for key in first_keys.values()}
    return {key: tensor for key, tensor in state.items() if key.rpartition(".")[0] in owners}


def _group_by_module(state: Mapping[str, TorchTensor]) -> dict[str, State]:
    modules: dict[str, State] = {}
    for key, tensor in state.items():
        module, _, name = key.rpartition(".")
        if stacked_match := re.fullmatch(r"(\w+_[ih]h|weight_hr)_l(\d+)(_reverse)?", name):
            name = stacked_match[1] + (stacked_match[3] or "")
            module += f".{stacked_match[2]}" * (f"{module}.weight_ih_l1".lstrip(".") in state)
        modules.setdefault(module, {})[name] = convert_tensor(tensor)
    return modules


def _pair_layers(
    modules: Mapping[str, State],
    layers: Mapping[str, Layer],
    names: Sequence[str] | Mapping[str, Layer] | None,
    is_ordered: bool,
    *,
    is_module: bool,
) -> Mapping[str, Layer]:
    if names is None and modules.keys() == layers.keys():
        return layers
    if names is None:
        names = list(modules)
        if all(re.fullmatch(r"\d+(\.\d+)*", name) for name in names):
            names.sort(key=lambda name: list(map(int, name.split("."))))
        elif (
            not is_module
            and len(names) > 1
            and not _is_in_definition_order(
                [list(module_state) for module_state in modules.values()], is_ordered
            )
        ):
            raise ValueError(
                "the keys of source are not in definition order, as in a safetensors file: pass names, with "
                f"{names} in the order of {list(layers)}"
            )
    if set(names) != modules.keys() or not (isinstance(names, Mapping) or len(names) == len(layers)):
        expected_names = list(names) if set(names) != modules.keys() else list(layers)
        unmatched_names = sorted(modules.keys() ^ set(names))[:5]
        raise ValueError(
            f"source has {len(modules)} layers with weights, expected {len(expected_names)}: "
            + (
                f"{unmatched_names} are in only one of source and names"
                if unmatched_names
                else f"source has {list(modules)}, and model has {expected_names}"
            )
        )
    return names if isinstance(names, Mapping) else dict(zip(names, layers.values(), strict=True))


def _is_in_definition_order(keys: list[list[str]], is_ordered: bool) -> bool:
    """PyTorch lists a layer's weight first, and sorted keys do not. Without biases, use `is_ordered`."""
    is_weight_first = all(module_keys[0] in ("weight", "weight_ih", "running_mean") for module_keys in keys)
    return is_weight_first and (
        is_ordered or any("bias" in name for module_keys in keys for name in module_keys)
    )


def _convert_layer(layer: Layer, state: State, module: TorchModule | None) -> dict[Parameter, Array]:
    """Return the values for the parameters of `layer`. `module` is None for a `state_dict`."""
    validate_settings(layer, module)
    if "weight_hr" in state:
        raise ValueError(f"it has proj_size={len(state['weight_hr'])}, and the layer has no projection")
    converted, parameters = _convert_state(layer, dict(state)), layer.parameters()
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # transformers stores (inputs, outputs)
        converted["weight"] = state["weight"]
    if "bias" in parameters and getattr(module, "bias", True) is None:
        converted.setdefault("bias", np.zeros(parameters["bias"].shape, np.float32))
    if converted.keys() != parameters.keys():
        raise ValueError(f"it has the parameters {sorted(converted)}, expected {sorted(parameters)}")
    return {
        parameter: parameter.validate_values(converted[key], repr(key))
        for key, parameter in parameters.items()
    }


def _convert_state(layer: Layer, state: State) -> State:
    if isinstance(layer, _Recurrent):
        converted = {
            key + suffix: values
            for suffix in layer._get_direction_suffixes()
            for key, values in _pop_recurrent_weights(layer, state, suffix).items()
        }
        return converted | state
    if isinstance(layer, BatchNorm):
        ones = np.ones_like(state["running_mean"])
        state["running_variance"] = state.pop("running_var")
        # With fewer than 10 batches, the first steps of fine-tuning would replace the statistics.
        state["batches"] = np.array(max(state.pop("num_batches_tracked", np.zeros(())).item(), 10))
        return {"weight": ones, "bias": 0 * ones} | state
    if isinstance(layer, PReLU):
        return {"slope": np.broadcast_to(state.pop("weight"), layer.slope.shape)} | state
    if isinstance(layer, Embedding | GroupNorm | LayerNorm | RMSNorm):
        return state
    weight = state["weight"]
    return state | {"weight": np.moveaxis(weight, (0, 1), (-1, -2)) if weight.ndim > 1 else weight}


def _pop_recurrent_weights(layer: _Recurrent, state: State, suffix: str) -> State:
    """Remove the weights of the direction `suffix` from `state`, and return them in fastnn's layout."""
    converted = {
        "weight_input": state.pop(f"weight_ih{suffix}").T,
        "weight_hidden": state.pop(f"weight_hh{suffix}").T,
    }
    zeros = np.zeros(converted["weight_input"].shape[1], np.float32)
    input_bias = state.pop(f"bias_ih{suffix}", zeros)
    hidden_bias = state.pop(f"bias_hh{suffix}", zeros).copy()
    if isinstance(layer, GRU):
        converted["bias_candidate"] = hidden_bias[-layer.units :].copy()
        hidden_bias[-layer.units :] = 0
    return converted | {"bias": input_bias + hidden_bias}
