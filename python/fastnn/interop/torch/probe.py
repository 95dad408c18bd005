"""Compares a model, under candidate weights, with a PyTorch module on one random input."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ... import ops
from ...base.arrays import Array
from ...base.optional import import_optional
from ...base.trees import flatten_tree, get_leaves, is_shape_branch, map_shapes, unflatten_tree
from ...graph.eager import run_eagerly
from ...graph.nodes import Node, Value, find_reachable_nodes
from ...graph.parameter import Parameter
from ...graph.trace import Trace
from ...layers.base import Layer, begin_build_transaction
from ...layers.trace_context import get_trace_context
from ..onnx.tokens import find_token_inputs
from .modules import ModuleInputs, ModuleRun, TorchModule, run_module

type Weights = Mapping[Parameter, Array]

# The maximum relative L2 error. The rounding error of a ResNet-50 stays under a tenth of this.
_TOLERANCE = 1e-4
# By rank, the axis orders in which PyTorch may have a tensor: as fastnn, channels first, or steps first.
_LAYOUTS: dict[int, list[tuple[int, ...]]] = {
    3: [(0, 1, 2), (0, 2, 1), (1, 0, 2)],
    4: [(0, 3, 1, 2), (0, 1, 2, 3)],
}


@dataclass(frozen=True)
class Comparison:
    match_count: int  # the number of layers that match before the first difference
    is_equal: bool
    layer: Layer | None = None  # the first that differs, or None if only the output does
    has_output: bool = True  # false if the module returns nothing that can be compared


class Probe:
    """A random input with rows of the shape `row_shape`, and the results of `module` for it.

    The module is run in each layout that it may expect, and on the input both before and after the model's
    preprocessing. `argument_indices` are the remaining candidates among these inputs. `layers` are the layers
    that receive weights, and `counterparts` maps layers to the submodules whose outputs they must match.
    """

    def __init__(
        self,
        model: Layer,
        module: TorchModule,
        row_shape: Any,
        layers: Collection[Layer],
        counterparts: Mapping[Layer, TorchModule],
        scale: float = 1.0,
    ) -> None:
        self._scale, self._tolerance = scale, _TOLERANCE * scale**2  # larger inputs amplify rounding
        self._model, self._layers, self._counterparts = model, layers, counterparts
        self._shapes = [(2, *shape) for shape in flatten_tree(row_shape, is_shape_branch).values()]
        self._tree = map_shapes(lambda _: np.empty(0), row_shape)
        self._run_module = cache(
            lambda index: run_module(module, self._arguments[index], set(counterparts.values()))
        )
        try:
            self._arguments = self._create_inputs()
        except ValueError, IndexError:  # the model rejects this input shape
            self._arguments = []
        self.argument_indices: Sequence[int] = range(len(self._arguments))

    @property
    def is_usable(self) -> bool:
        """Whether both the model and the module run."""
        return any(
            index < len(self._arguments) and self._run_module(index) for index in self.argument_indices
        )

    def compare_outputs(self, weights: Weights) -> Comparison:
        """Return the comparison with the run of the module that agrees best."""
        trace, _, outputs = self._trace_model(self._inputs)
        for leaf, source in trace.leaves.items():
            if isinstance(source, Parameter) and source in weights:
                trace.substitute_leaf(leaf, np.array(weights[source], np.float32, order="C"))
        values = [value for output in outputs.values() for value in output]
        results = iter(run_eagerly(trace, values))
        arrays = {layer: [next(results) for _ in output] for layer, output in outputs.items()}
        comparisons = []
        for index in self.argument_indices:
            if (run := self._run_module(index)) is not None:
                comparisons.append(comparison := self._compare_run(run, arrays))
                if comparison.is_equal:
                    self.argument_indices = [index]
                    return comparison
        return max(comparisons, key=lambda comparison: comparison.match_count)

    def _compare_run(self, run: ModuleRun, arrays: Mapping[Layer, list[Array]]) -> Comparison:
        # Sorted values are equal in any layout. A wrong feature order shows in the next layer's values.
        layers = [layer for layer in arrays if layer in self._counterparts]
        for index, layer in enumerate(layers):
            actual = np.sort(arrays[layer][0], None)
            calls = [call for call in run.activations[self._counterparts[layer]] if call.size == actual.size]
            if calls and not any(_is_close(actual, expected, self._tolerance) for expected in calls):
                return Comparison(index, False, layer)
        # The model may have layers after the module's output, and either may have additional outputs.
        candidates = [array for output in reversed(list(arrays.values())) for array in output]
        # It may also lack the module's final activation, if it has no final activation.
        output_count = sum(
            any(_is_same_output(array, expected, self._tolerance) for array in candidates)
            or any(
                _is_same_output(np.asarray(activate(array)), expected, self._tolerance)
                for array in arrays[self._model]
                for activate in (ops.softmax, ops.log_softmax, ops.sigmoid)
                if array.ndim and array.size == expected.size
            )
            for expected in run.outputs
        )
        is_equal = output_count >= min(len(run.outputs), len(arrays[self._model]))
        return Comparison(len(layers), is_equal, has_output=bool(run.outputs))

    def _trace_model(self, arrays: Sequence[Array]) -> tuple[Trace, list[Value], dict[Layer, list[Value]]]:
        with begin_build_transaction(keep=False), Trace() as trace:
            inputs = list(map(trace.convert_to_value, arrays))
            self._model(unflatten_tree(self._tree, inputs))
            outputs = {
                layer: [value for value in get_leaves(output) if isinstance(value, Value)]
                for layer, output in get_trace_context().outputs.items()
            }
        return trace, inputs, outputs

    def _create_inputs(self) -> list[ModuleInputs]:
        """Set the model's input, and return the arguments to try the module with."""
        generator = np.random.default_rng(0)
        trace, inputs, outputs = self._trace_model([np.zeros(shape, np.float32) for shape in self._shapes])
        tokens = find_token_inputs(inputs, outputs[self._model])
        token_count = min((limit.count for _, limit in trace.constraints if limit.count > 0), default=2)
        stages = _find_preprocessing(inputs, outputs[self._model], self._layers)

        def compute_stages(leaf: Value, array: Array) -> list[Array]:
            trace.substitute_leaf(leaf, array := array.astype(np.float32))
            return [array, *(run_eagerly(trace, stages[leaf]) if stages[leaf] else ())]

        variants = []
        for leaf, shape in zip(inputs, self._shapes, strict=True):
            if leaf in tokens:
                array = generator.integers(token_count, size=shape)
            elif len(shape) <= 2 and len(inputs) > 1:  # it may be a mask
                array = generator.integers(2, size=shape) | (np.arange(shape[-1]) == 0)
            else:
                array = _invert_scaling(
                    generator.normal(0, self._scale, shape), partial(compute_stages, leaf)
                )
            variants.append(
                [stage.astype(np.int64) if leaf in tokens else stage for stage in compute_stages(leaf, array)]
            )
        self._inputs = [stages[0] for stages in variants]
        return list(self._iterate_arguments(variants))

    def _iterate_arguments(self, variants: Sequence[list[Array]]) -> Iterator[ModuleInputs]:
        torch = import_optional("torch", "load_torch_weights")
        for depth in reversed(range(max(map(len, variants)))):
            arrays = [stages[min(depth, len(stages) - 1)] for stages in variants]
            layouts = {array.ndim: _get_layouts(array) for array in arrays}
            if 2 in layouts and any(array.dtype.kind == "i" for array in arrays):
                layouts[2] = [(0, 1), (1, 0)]  # tokens may have their steps first
            for choice in itertools.product(*layouts.values()):
                axes = dict(zip(layouts, choice, strict=True))
                tensors = [torch.tensor(array.transpose(axes[array.ndim]).copy()) for array in arrays]
                tree = unflatten_tree(self._tree, tensors)
                yield tree if isinstance(tree, tuple | dict) else (tree,)


def _find_preprocessing(
    inputs: Sequence[Value], outputs: Sequence[Value], layers: Collection[Layer]
) -> dict[Value, list[Value]]:
    """Return the values between each input and the first of `layers`: candidates for a module's input."""
    consumers: dict[Value, list[tuple[Node, Value]]] = defaultdict(list)
    for node in find_reachable_nodes(outputs):
        for operand in node.inputs.values():
            consumers[operand.root].append((node, operand))
    stages: dict[Value, list[Value]] = {leaf: [] for leaf in inputs}
    for leaf in inputs:
        value = leaf
        while consumers[value]:
            node, operand = consumers[value][0]
            if node.owner in layers and operand.shape != leaf.shape and operand.ndim > 2:
                stages[leaf].append(operand)  # cropped, pooled or reshaped
            if node.owner in layers or len(consumers[value]) > 1 or "y" not in node.outputs:
                break
            if (value := node.outputs["y"]).shape == leaf.shape:
                stages[leaf].append(value)
    return stages


def _invert_scaling(target: Array, compute_stages: Callable[[Array], list[Array]]) -> Array:
    """Return the input that affine preprocessing maps to `target`, so that layers see their usual scale."""
    offset, unit_response = (
        [stage for stage in compute_stages(np.full(target.shape, fill)) if stage.shape == target.shape][-1]
        for fill in (0, 1)
    )
    with np.errstate(all="ignore"):
        array = (target - offset) / (unit_response - offset)
    return np.where(np.isfinite(array), array, target)


def _get_layouts(array: Array) -> list[tuple[int, ...]]:
    return _LAYOUTS.get(array.ndim, [tuple(range(array.ndim))])


def _is_same_output(actual: Array, expected: Array, tolerance: float) -> bool:
    """Return whether `expected` is `actual` in some layout."""
    if actual.size != expected.size or not actual.ndim:
        return False
    return any(
        (array.ndim != expected.ndim or array.shape == expected.shape)
        and _is_close(array.ravel(), expected.ravel(), tolerance)
        for array in (actual.transpose(axes) for axes in _get_layouts(actual))
    )


def _is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    return bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected))
