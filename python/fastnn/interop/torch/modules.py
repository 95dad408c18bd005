"""Reads the weights of a PyTorch module or `state_dict`, and runs a copy of a module."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...base.arrays import Array
from ...base.optional import import_optional

type State = dict[str, Array]

# The keys under which parametrizations, weight norm, spectral norm and pruning store a weight's factors.
_FACTOR_KEY = re.compile(r"(.*\.)?(?:parametrizations\.(\w+)\..+|((?:weight|bias)\w*?)_(?:g|u|v|orig|mask))")


def copy_module(module: Any) -> Any:
    """Return a float32 copy of `module` on the CPU, in evaluation mode."""
    # Plain attributes are shared: some cannot be copied, such as the weight that weight norm computes.
    shared = {
        id(value): value
        for part in module.modules()
        for value in vars(part).values()
        if not callable(value) and not isinstance(value, dict | list | tuple | set)
    }
    return copy.deepcopy(module, shared).cpu().float().eval()


def read_module_state(module: Any) -> dict[str, Any]:
    """Return the `state_dict` of a copied module, with the weights that its `forward` would use."""
    torch = import_optional("torch", "load_torch_weights")
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if type(hook).__module__.startswith("torch.nn.utils"):
                hook(part, ())
        if isinstance(part, torch.nn.Embedding) and part.max_norm is not None:
            part(torch.arange(part.num_embeddings))  # renormalizes every row in place
    state = {}
    for key, tensor in module.state_dict().items():
        if factor := _FACTOR_KEY.fullmatch(key):
            prefix, name = factor[1] or "", factor[2] or factor[3]
            weight = getattr(module.get_submodule(prefix.removesuffix(".")), name, None)
            state.update({key: tensor} if weight is None else {prefix + name: weight})
        else:
            state[key] = tensor
    return state


def validate_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"source must be a PyTorch module or its state_dict, got a {type(state).__name__}. Read a file "
            "with torch.load or safetensors first"
        )
    if others := [key for key, item in state.items() if not hasattr(item, "shape")]:
        raise TypeError(
            f"source must hold only tensors, and {others[:5]} are not: pass the state_dict within it"
        )
    if factors := [key for key in state if _FACTOR_KEY.fullmatch(key)]:
        raise ValueError(
            f"source has {factors[:5]}, the factors of parametrized, normalized or pruned weights. A "
            "state_dict does not tell how to combine them: pass the module itself"
        )


def convert_tensor(tensor: Any) -> Array:
    return np.asarray(
        tensor.detach().cpu().float().numpy() if hasattr(tensor, "detach") else tensor, np.float32
    )


@dataclass
class ModuleRun:
    """The floating-point results of one call of a module."""

    outputs: list[Array]
    # For each observed submodule, the outputs of all its calls, flattened and sorted.
    activations: dict[Any, list[Array]]


def run_module(module: Any, inputs: Any, observed: Iterable[Any]) -> ModuleRun | None:
    """Call a copied module on a tensor, tuple or dict. Return None if it fails or its output is not finite.

    Results that depend on random numbers are left out.
    """
    torch = import_optional("torch", "load_torch_weights")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        random_state = torch.get_rng_state()
        run = _call_module(torch, module, inputs, observed)
        if run is None or torch.equal(random_state, torch.get_rng_state()):
            return run
        if (rerun := _call_module(torch, module, inputs, observed)) is None:
            return None
    activations = {
        part: _select_equal(arrays, rerun.activations[part]) for part, arrays in run.activations.items()
    }
    return ModuleRun(_select_equal(run.outputs, rerun.outputs), activations)


def _call_module(torch: Any, module: Any, inputs: Any, observed: Iterable[Any]) -> ModuleRun | None:
    activations: dict[Any, list[Array]] = {part: [] for part in observed}
    recurrent_outputs = []

    def record_output(part: Any, _: Any, output: Any) -> None:
        tensors = _list_tensors(output)
        if isinstance(part, torch.nn.RNNBase) and len(tensors) > 1:
            recurrent_outputs.extend(tensors)
            tensors = [tensors[0], tensors[1][-1 - part.bidirectional :]]  # the top layer's final state
        activations[part] += [np.sort(convert_tensor(tensor), None) for tensor in tensors]

    call = partial(module, **inputs) if isinstance(inputs, dict) else partial(module, *inputs)
    handles = [part.register_forward_hook(record_output) for part in activations]
    try:
        tensors = _list_tensors(call())
    except Exception:  # the user's forward may raise anything for an input in the wrong layout
        return None
    finally:
        for handle in handles:
            handle.remove()
    if not all(tensor.isfinite().all() for tensor in tensors):
        return None
    # A recurrent layer returns more than fastnn's does, so it is compared by its activations alone.
    outputs = [tensor for tensor in tensors if not any(tensor is other for other in recurrent_outputs)]
    return ModuleRun(list(map(convert_tensor, outputs)), activations)


def _list_tensors(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping | list | tuple):
        items = tree.values() if isinstance(tree, Mapping) else tree
        return [tensor for item in items for tensor in _list_tensors(item)]
    return [tree] if hasattr(tree, "is_floating_point") and tree.is_floating_point() else []


def _select_equal(arrays: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    return [array for array, other in zip(arrays, others, strict=False) if np.array_equal(array, other)]
