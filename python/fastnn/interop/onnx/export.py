"""Writes a model's forward pass as an ONNX file."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ...base.access import lock_parameters
from ...base.arrays import PROBABILITIES
from ...base.files import write_atomically
from ...base.optional import import_optional
from ...base.trees import flatten_tree
from ...execution.summary import trace_shapes
from ...execution.tracing import get_layer_names
from ...graph.expressions import Expression
from ...graph.nodes import Value, find_reachable_nodes
from ...graph.parameter import Parameter
from ...graph.sizes import get_example_size
from ...graph.trace import InputKey, Residual, Trace, is_input_key
from ...layers.base import begin_build_transaction
from ...model import Model
from ...ops.residuals import split_float64
from .builder import FLOAT, INT64, Builder, Tensor, create_int64s
from .constants import OnnxNode, fold_constants
from .converters import CONVERTERS
from .guards import find_free_axes, find_size_violations
from .subgraphs import compute_any
from .tokens import find_token_inputs

_OPSET = 18  # the oldest that has every operator used here, so that the most runtimes read the file
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # a protobuf message is limited to 2 GiB


def export_onnx(model: Model, path: str | os.PathLike[str], *, input_shape: Any = None) -> None:
    """Write what `predict` computes as an ONNX file, which takes any number of rows and of steps.

    Its tensors are named "input" and "output", or like "input.image". Tokens are int64, and all else float32.
    If the model branches on a size, the file rejects the sizes that take another branch than the traced one.
    A model that has seen no data needs `input_shape`, the shape of one row.
    """
    onnx = import_optional("onnx", "export_onnx")
    if not isinstance(model, Model):
        raise TypeError(
            f"export_onnx: model must be a Model, got a {type(model).__name__}. A NetworkClassifier or "
            "NetworkRegressor holds one as model_"
        )
    with lock_parameters(model, "read"), model._compiled_functions.lock.current, begin_build_transaction():
        trace, outputs = trace_shapes(model, model._resolve_input_shape(input_shape))
        model._get_seeded_parameters()
        graph = _build_graph(
            onnx,
            model,
            trace,
            {
                _format_name("output", key_path): value
                for key_path, value in flatten_tree(outputs[model]).items()
            },
        )
    version = import_module("fastnn").__version__
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    proto = onnx.helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name="fastnn", producer_version=version
    )
    if classes := model._training.schema.classes:
        onnx.helper.set_model_props(
            proto,
            {
                _format_name("classes", key_path): json.dumps(names.tolist())
                for key_path, names in classes.items()
            },
        )
    write_atomically(Path(path), proto.SerializeToString())


def _format_name(stem: str, path: Sequence[object]) -> str:
    return ".".join(map(str, (stem, *path)))


def _build_graph(onnx: ModuleType, model: Model, trace: Trace, outputs: dict[str, Value]) -> object:
    inputs = {
        leaf: _format_input_name(source) for leaf, source in trace.leaves.items() if is_input_key(source)
    }
    tokens = find_token_inputs(inputs, outputs.values())
    add = Builder(list(map(get_example_size, trace.variables)), find_free_axes(trace, inputs))
    check = _add_leaves(add, trace, inputs, tokens)
    _add_ops(add, model, outputs)
    if add.needs_finite_inputs and (names := [name for leaf, name in inputs.items() if leaf not in tokens]):
        finiteness = add.add_checks(
            {_detect_non_finite(add, name): f"finite values in {name}" for name in names}
        )
        check = finiteness if check is None else add("Mul", check, finiteness)
    # An output may depend on the shapes of the inputs alone, so it needs the checks too.
    results = [
        add.get_name(add.get_tensor(value) if check is None else add("Mul", add.get_tensor(value), check))
        for value in outputs.values()
    ]
    aliases = [
        OnnxNode("Identity", [result], [name], {}) for result, name in zip(results, outputs, strict=True)
    ]
    nodes, constants = fold_constants([*add.get_required_nodes(results), *aliases], add.constants)
    if (byte_count := sum(array.nbytes for array in constants.values())) > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"export_onnx: an ONNX file holds at most 2 GB of weights, and the model has {byte_count:,} bytes"
        )
    axis_names: dict[Expression, str] = {
        trace.variables[index].expression: f"{name}.steps" if index else "rows"
        for index, (name, _) in add.free_axes.items()
    }

    def describe_tensor(name: str, value: Value, data_type: int) -> object:
        sizes = [
            size if isinstance(size, int) else axis_names.get(size)
            for size in map(add.specialize_size, value.shape)
        ]
        return onnx.helper.make_tensor_value_info(name, data_type, sizes)

    return onnx.helper.make_graph(
        [onnx.helper.make_node(node.op_type, node.inputs, node.outputs, **node.attributes) for node in nodes],
        type(model).__name__,
        [describe_tensor(name, leaf, INT64 if leaf in tokens else FLOAT) for leaf, name in inputs.items()],
        [describe_tensor(name, value, FLOAT) for name, value in outputs.items()],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )


def _add_leaves(add: Builder, trace: Trace, inputs: dict[Value, str], tokens: set[Value]) -> Tensor | None:
    """Add the inputs and weights. Return the result of the checks on the inputs, or None without checks."""
    violations = find_size_violations(add, trace.guards, list(inputs.values()))
    for leaf, limit in trace.constraints:
        if limit == PROBABILITIES and leaf in inputs:
            is_valid = add("Equal", inputs[leaf], add("Clip", inputs[leaf], 0.0, 1.0))
            violations[compute_any(add, add("Not", is_valid))] = f"{inputs[leaf]} in [0, 1]"
    check = add.add_checks(violations) if violations else None
    for leaf, source in trace.leaves.items():
        if leaf in inputs:
            tensor = add("Cast", inputs[leaf], to=FLOAT) if leaf in tokens else inputs[leaf]
            add.tensors[leaf] = tensor if check is None else add("Mul", tensor, check)
            if leaf in tokens:
                name = inputs[leaf]
                add.integer_inputs[leaf] = (
                    name if check is None else add("Mul", name, add("Cast", check, to=INT64))
                )
        elif isinstance(source, Parameter):
            add.tensors[leaf] = add.add_constant(source, source.memory)
        elif isinstance(source, Residual):  # the file's inputs are float32
            is_input = is_input_key(source.source)
            residual = 0.0 if is_input else split_float64(np.asarray(source.source))[1]
            add.tensors[leaf] = add("Expand", residual, add.compute_sizes(*leaf.shape))
        else:
            add.tensors[leaf] = add.get_name(array := np.asarray(source, np.float32))
            if not np.isfinite(array).all():
                add.non_finite_values.add(leaf)
    return check


def _detect_non_finite(add: Builder, name: str) -> str:
    """`x - x` is NaN for NaN and infinity, and a sum is the cheapest pass over an input."""
    total = add("Reshape", add("ReduceSum", name), create_int64s(1))
    return add("IsNaN", add("Sub", total, total))


def _add_ops(add: Builder, model: Model, outputs: dict[str, Value]) -> None:
    for node in find_reachable_nodes(outputs.values()):
        if node.op not in CONVERTERS:
            layer_name = get_layer_names(model).get(node.owner)
            location = f" in layer {layer_name}" if layer_name else ""
            raise ValueError(
                f"{node.operation or 'an op'}{location} cannot be exported to ONNX: remove it from the "
                "prediction path, or express it with other functions of fastnn.ops"
            )
        results = CONVERTERS[node.op](add, node)
        add.record_outputs(node, results if isinstance(results, Mapping) else {"y": results})


def _format_input_name(key: InputKey) -> str:
    """Return "input.image.0" for the key "x['image'][0]" or `("x", ("image", 0))`."""
    if isinstance(key, tuple):
        return _format_name("input", key[1])
    return "input" + key[1:].replace("['", ".").replace("']", "").replace("[", ".").replace("]", "")
