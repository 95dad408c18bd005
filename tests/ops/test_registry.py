"""Every registered op has a kernel, an export, an ONNX converter and a numerical test, or declares why not.

tests/robustness/test_native.py also fails for a kernel that it does not fuzz, and tests/op_coverage.py
verifies that each of `TEST_FILES` compiles its ops.
"""

import importlib
import pkgutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import fastnn as nn
from checking import generate_normal_arrays, record_calls
from fastnn import _native, ops
from fastnn.graph.nodes import Op
from fastnn.graph.op import OP_REGISTRY, OpKind
from fastnn.interop.onnx.converters import CONVERTERS
from fastnn.ops.calling import convert_to_value, operation
from fastnn.ops.elementwise import AFFINE
from fastnn.ops.exchange import apply_in_place
from fastnn.ops.norms import compute_l1_l2_penalty
from higher_order import roll_buffer
from op_coverage import TEST_FILES

# Functions of two (3, 4) arrays, and their float64 references. A case also covers its gradient ops.
CASES = {
    "arithmetic": (lambda x, y: (x + y) * x - y / (abs(x) + 1),) * 2,
    "power": (lambda x, y: (abs(x) + 1) ** 1.3 + y[:1],) * 2,
    "comparisons": (lambda x, y: x * (x < y) + y * (x <= 0) + (x == y),) * 2,
    "layout": (lambda x, y: x.T[::-1] @ y[:, 1:],) * 2,
    "matmul": (lambda x, y: x[:, None] @ y[:, :, None],) * 2,
    "exp": (lambda x, y: ops.log(ops.exp(x) + ops.sqrt(y * y)), lambda x, y: np.log(np.exp(x) + abs(y))),
    "sin": (
        lambda x, y: ops.sin(x) * ops.cos(y) + ops.erf(x),
        lambda x, y: np.sin(x) * np.cos(y) + scipy.special.erf(x),
    ),
    "where": (lambda x, y: ops.where(x > 0, y, ops.clip(x, -1)), lambda x, y: np.where(x > 0, y, x.clip(-1))),
    "extrema": (
        lambda x, y: ops.maximum(x, y) * ops.minimum(x, 0),
        lambda x, y: np.maximum(x, y) * np.minimum(x, 0),
    ),
    "reductions": (lambda x, y: ops.max(x, 0) * ops.mean(y, 0), lambda x, y: x.max(0) * y.mean(0)),
    "concatenate": (lambda x, y: ops.concatenate([x, y]), lambda x, y: np.hstack([x, y])),
    "cumsum": (lambda x, y: ops.cumsum(x * y), lambda x, y: np.cumsum(x * y, -1)),
    "tanh": (lambda x, y: ops.tanh(x) * ops.relu(y), lambda x, y: np.tanh(x) * y.clip(0)),
    "sigmoid": (
        lambda x, y: ops.sigmoid(x) + ops.silu(y),
        lambda x, y: 1 / (1 + np.exp(-x)) + y / (1 + np.exp(-y)),
    ),
    "gelu": (
        lambda x, y: ops.gelu(x) + ops.softplus(y),
        lambda x, y: x * scipy.special.ndtr(x) + np.logaddexp(0, y),
    ),
    "gelu_tanh": (
        lambda x, y: ops.gelu(x, approximate=True) * y,
        lambda x, y: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2 * y,
    ),
    "hard_swish": (
        lambda x, y: ops.hard_swish(4 * x) * y,
        lambda x, y: 4 * x * (4 * x + 3).clip(0, 6) / 6 * y,
    ),
    "elu": (
        lambda x, y: ops.elu(x) + ops.leaky_relu(x, y),
        lambda x, y: np.where(x > 0, 2 * x, np.expm1(x) + x * y),
    ),
    "softmax": (
        lambda x, y: ops.softmax(x) + ops.log_softmax(y),
        lambda x, y: scipy.special.softmax(x, -1) + scipy.special.log_softmax(y, -1),
    ),
    "penalty": (
        lambda x, y: compute_l1_l2_penalty(ops.multiply(x, y), 2, 3),
        lambda x, y: np.sum(2 * abs(x * y) + 3 * (x * y) ** 2),
    ),
    "exchange": (
        lambda x, y: (
            apply_in_place(convert_to_value(x), partial(roll_buffer, 1), partial(roll_buffer, -1)) * x + y
        ),
        lambda x, y: np.roll(x, 1) * x + y,
    ),
}
MODULES = [
    importlib.import_module(f"fastnn.ops.{module.name}") for module in pkgutil.iter_modules(ops.__path__)
]


@cache
def check_case(name):
    """Compare the value and a directional derivative with the reference. Return the ops that ran."""
    function, reference = CASES[name]
    arrays, directions = np.array(generate_normal_arrays(*[(3, 4)] * 4), np.float64).reshape(2, 2, 3, 4)
    (upstream,) = generate_normal_arrays(np.shape(reference(*arrays)), seed=1)
    with record_calls() as calls:
        actual = operation(lambda: function(*map(convert_to_value, arrays)))()
        _, gradients = nn.value_and_grad(lambda pair: ops.sum(function(*pair) * upstream))(tuple(arrays))
    np.testing.assert_allclose(actual, reference(*arrays), rtol=1e-5, atol=1e-5)
    difference = reference(*(arrays + 1e-6 * directions)) - reference(*(arrays - 1e-6 * directions))
    assert np.sum(gradients * directions) == pytest.approx(np.sum(difference * upstream) / 2e-6, 1e-4, 1e-4)
    return {op.name for op, _ in calls}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_reference(name):
    check_case(name)


def test_every_kernel_op_has_a_numerical_test():
    assert all((Path(__file__).parents[1] / path).is_file() for path in TEST_FILES)
    tested = set(" ".join(TEST_FILES.values()).split()).union(*map(check_case, CASES))
    assert tested == {name for name, op in OP_REGISTRY.items() if op.kernel}


def test_every_kernel_has_an_op_and_every_op_a_kernel():
    assert {op.kernel for op in OP_REGISTRY.values()} - {None} == set(_native.list_kernel_names())
    assert all(op.kernel or op.expand or op.lower for op in OP_REGISTRY.values())


def test_every_op_has_an_onnx_converter_or_declares_none():
    assert {op for op in OP_REGISTRY.values() if op.is_exportable} == set(CONVERTERS)


def test_every_operation_is_exported():
    functions = [item for module in MODULES for item in vars(module).values() if callable(item)]
    names = {getattr(function, "operation_name", None) or "" for function in functions}
    assert {name for name in names if name.startswith("ops.")} == {f"ops.{name}" for name in ops.__all__}
    assert all(getattr(ops, name).operation_name == f"ops.{name}" for name in ops.__all__)


def test_op_names_are_unique_and_custom_ops_are_not_registered():
    names = set(OP_REGISTRY)
    nn.custom_op(np.sin)(np.ones(2))
    with pytest.raises(ValueError, match="'affine' is already registered"):
        Op("affine", OpKind.ELEMENTWISE, "x")
    assert set(OP_REGISTRY) == names


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes", "message"),
    [
        ("x z", "y", "scale offset", "input 'z' is not declared"),
        ("", "y", "scale offset", "input 'x' is missing"),
        ("x", "y mask", "scale offset", "output 'mask' is not declared"),
        ("x", "y", "scale", "attribute 'offset' is missing"),
        ("x", "y", "scale offset relu", "attribute 'relu' is not declared"),
    ],
)
def test_node_rejects_undeclared_or_missing_name(inputs, outputs, attributes, message):
    with pytest.raises(TypeError, match=message):
        AFFINE(
            dict.fromkeys(inputs.split(), 1),
            dict.fromkeys(outputs.split(), ()),
            **dict.fromkeys(attributes.split(), 1.0),
        )
