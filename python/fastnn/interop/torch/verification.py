"""Verifies that converted weights make a model compute what a PyTorch module does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...base.arrays import Array
from ...base.trees import map_shapes
from ...graph.parameter import Parameter
from ...layers.base import Layer
from .modules import TorchModule
from .orders import FeatureOrders
from .probe import Comparison, Probe
from .settings import compare_gelu, compare_geometry, compare_pooling, is_standard_module

type Weights = dict[Parameter, Array]

_REMEDY = "If the difference is intended, pass module.state_dict(), which is not compared"
# Windows with different padding or rounding can agree at one size, so larger inputs are tried too.
# Activations that saturate, such as ReLU6, show only on large values. Each pair is (size increment, scale).
_ADDITIONAL_PROBES = ((1, 1.0), (2, 1.0), (0, 16.0))


def get_submodule(module: TorchModule, name: str) -> TorchModule:
    """Return the submodule for the layer `name`, which may be one of a stack, like "lstm.0"."""
    parent_name, _, child_name = name.rpartition(".")
    parent = module.get_submodule(parent_name)
    return getattr(parent, child_name, parent)


def permute_by_convention(weights: Weights, orders: FeatureOrders) -> Weights:
    """Return `weights` in the model's feature order, for a source that cannot be run."""
    if orders.ambiguous_owners:
        raise ValueError(
            f"the feature order of {orders.ambiguous_owners[0]!r} is ambiguous: the model reshapes between "
            "its features and the pixels and channels of an image, which PyTorch models do in either order. "
            "Pass a module whose forward takes the model's input, so that the order can be determined"
        )
    return orders.permute_weights(
        weights, {key for key, is_conventional in orders.conventions.items() if is_conventional}
    )


def verify_weights(
    model: Layer,
    module: TorchModule,
    row_shape: Any,
    pairs: Mapping[str, Layer],
    weights: Weights,
    orders: FeatureOrders,
) -> Weights:
    """Return `weights` in the feature order in which `model` agrees with `module`, or raise.

    If the module runs, its results decide: its `forward` may pad or crop around a submodule whose settings
    differ. Otherwise the settings must be equal, and submodules of other types are run in isolation.
    """
    counterparts, nonstandard_names, differences = {}, [], []
    for name, layer in pairs.items():
        submodule = get_submodule(module, name)
        stack_depth = getattr(submodule, "num_layers", 1)
        if not is_standard_module(layer, submodule):
            nonstandard_names.append(name)
        elif difference := compare_geometry(layer, submodule):
            differences.append(f"PyTorch's {name!r} does not match {layer!r}: {difference}")
        elif stack_depth == 1 or name.rpartition(".")[2] == str(stack_depth - 1):
            counterparts[layer] = submodule
    all_layers, submodules = [layer for _, layer in model._iter_layers()], dict(module.named_modules())
    differences += filter(
        None, (compare(all_layers, submodules) for compare in (compare_pooling, compare_gelu))
    )

    def find_cause() -> str | None:
        results = (_compare_submodule(module, name, pairs[name], weights) for name in nonstandard_names)
        return differences[0] if differences else next(filter(None, results), None)

    def require_same_settings() -> None:
        if cause := find_cause():
            raise ValueError(f"{cause}. {_REMEDY}")

    def require_equality(comparison: Comparison, shape: object) -> None:
        if not comparison.is_equal:
            subject = "the output" if comparison.layer is None else f"the output of {comparison.layer!r}"
            cause = find_cause() or "Compare the activations, pooling, reshaping and order of the layers"
            raise ValueError(
                f"with these weights, {subject} differs from PyTorch's for a random input with rows of the "
                f"shape {shape}. {cause}. {_REMEDY}"
            )

    layers = set(pairs.values())
    probe = Probe(model, module, row_shape, layers, counterparts)
    if not probe.is_usable:
        require_same_settings()
        return permute_by_convention(weights, orders)
    permuted, comparison = _search_permutations(probe, weights, orders)
    require_equality(comparison, row_shape)
    if not comparison.has_output:
        require_same_settings()
    argument_indices = probe.argument_indices
    for increment, scale in _ADDITIONAL_PROBES:
        larger_shape = map_shapes(partial(_enlarge_shape, increment), row_shape)
        probe = Probe(model, module, larger_shape, layers, counterparts, scale)
        probe.argument_indices = argument_indices
        if probe.is_usable:
            require_equality(probe.compare_outputs(permuted), larger_shape)
    return permuted


def _compare_submodule(module: TorchModule, name: str, layer: Layer, weights: Weights) -> str | None:
    """Describe the submodule `name`, unless it computes what `layer` does."""
    submodule = get_submodule(module, name)
    probe = Probe(layer, submodule, layer._input_shape, [layer], {layer: submodule})
    if probe.is_usable and probe.compare_outputs(weights).is_equal:
        return None
    return (
        f"PyTorch's {name!r} does not match {layer!r}: it is a {type(submodule).__module__}."
        f"{type(submodule).__qualname__}, which does not reproduce the layer's output"
    )


def _search_permutations(probe: Probe, weights: Weights, orders: FeatureOrders) -> tuple[Weights, Comparison]:
    """Start from the conventions, and toggle each permutation if more layers then agree."""
    enabled = {key for key, is_conventional in orders.conventions.items() if is_conventional is not False}
    best = probe.compare_outputs(orders.permute_weights(weights, enabled))
    for permutation in orders.conventions:
        if best.is_equal:
            break
        comparison = probe.compare_outputs(orders.permute_weights(weights, enabled ^ {permutation}))
        if comparison.is_equal or comparison.match_count > best.match_count:
            enabled, best = enabled ^ {permutation}, comparison
    return orders.permute_weights(weights, enabled), best


def _enlarge_shape(increment: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` with more steps or pixels. A single axis may be the steps of tokens."""
    axis_count = max(len(shape) - 1, 1)
    return tuple(size + increment * (axis < axis_count) for axis, size in enumerate(shape))
