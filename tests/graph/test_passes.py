"""The traced graph keeps the user's ops, and passes compile a copy of it."""

import gc
import sys
import weakref

import numpy as np
import pytest

import fastnn as nn
from checking import generate_normal_arrays, record_calls
from fastnn import _native, ops
from fastnn.graph import compile
from fastnn.graph.differentiate import compute_gradients
from fastnn.graph.graph import Graph
from fastnn.graph.target import Target, detect_host_target
from fastnn.graph.trace import Trace
from fastnn.graph.verify import InvalidGraphError
from fastnn.passes.pipeline import PIPELINE
from tiny import fit_quietly


def list_kernels(function):
    with Trace() as trace:
        output = function(trace.add_input("x", (trace.add_variable(2), 3, 4)))
    return [call.kernel for call in compile.compile_trace(trace, [output]).calls]


def test_traced_graph_keeps_real_axes():
    with Trace() as trace:
        x = trace.add_input("x", (trace.add_variable(2), 3, 4))
        y = ops.mean(
            ops.pad(ops.transpose(x, (0, 2, 1))[:, 1::2], [(0, 0), (0, 0), (1, 0)]), 2, keepdims=True
        )
    assert str(Graph(trace, [y])).splitlines() == [
        "%0: [s0, 3, 4] = input",
        "%1: [s0, 4, 3] = transpose(x=%0, axes=[0, 2, 1])",
        "%2: [s0, 2, 3] = slice(x=%1, axis=1, start=1, step=2)",
        "%3: [s0, 2, 4] = pad(x=%2, axis=2, before=1, fill=0.0)",
        "%4: [s0, 2, 1] = reduce(x=%3, axes=[2], reduction='mean')",
        "return %4",
    ]


def test_trace_compiles_repeatedly_and_for_other_targets():
    with Trace() as trace:
        x, weight = (
            trace.add_input("x", (trace.add_variable(2), 8, 10, 1)),
            trace.convert_to_value(nn.Parameter((3, 3, 1, 2))),
        )
        y = ops.max_pool(ops.relu(ops.convolution(x, weight)), 2)
        outputs = [y, *compute_gradients(ops.sum(y), [weight])]
    text, guards = str(Graph(trace, outputs)), dict(trace.guards)
    wide, narrow, repeated = (
        [
            call.description
            for call in compile.compile_trace(trace, outputs, target=Target(lanes, 2 * lanes)).calls
        ]
        for lanes in (8, 2, 8)
    )
    assert wide == repeated != narrow
    assert (str(Graph(trace, outputs)), trace.guards) == (text, guards)


def test_host_target_matches_native_packed_column_count():
    counts = range(1, 200)
    assert list(map(detect_host_target().count_packed_columns, counts)) == list(
        map(_native.count_packed_columns, counts)
    )


def test_canonicalization_merges_only_equivalent_nodes():
    assert list_kernels(lambda x: ops.tanh(x + 1) * ops.tanh(x + 1)) == ["affine", "tanh", "multiply"]
    assert list_kernels(lambda x: (x * 0.0) + (x * -0.0)) == ["affine", "affine", "add"]
    assert list_kernels(lambda x: ops.bernoulli(x) + ops.bernoulli(x)).count("bernoulli") == 2
    assert list_kernels(lambda x: ops.exp(ops.transpose(ops.transpose(x, (1, 2, 0)), (2, 0, 1)))) == ["exp"]
    assert list_kernels(lambda x: ops.transpose(ops.transpose(x, (1, 2, 0)), (1, 2, 0))) == ["transpose"] * 2


def test_weighted_loss_is_one_kernel_call():
    x, y = generate_normal_arrays((8, 3), (8, 1))
    with record_calls() as calls:
        fit_quietly(nn.Sequential(nn.Dense(1)), x, y, loss="mse", sample_weight=np.arange(8))
    assert [op.name for op, _ in calls].count("squared_error") == 1


@pytest.mark.parametrize(
    ("field", "create_value", "message"),
    [
        ("attributes", lambda node: {"relu": True}, "attribute 'relu' is not declared"),
        ("inputs", lambda node: {"x": node.outputs["y"]}, "cycle"),
        ("inputs", lambda node: {"x": node.inputs["x"].view((5,))}, "4 elements through a view of 5"),
        (
            "fused",
            lambda node: node.fused._replace(epilogue=node.fused.epilogue._replace(has_relu=True)),
            "no epilogue",
        ),
    ],
)
def test_verify_rejects_malformed_node(field, create_value, message):
    with Trace() as trace:
        y = ops.exp(np.ones(4))
    setattr(y.node, field, create_value(y.node))
    with pytest.raises(InvalidGraphError, match=message):
        Graph(trace, [y]).verify()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.transpose(x, (0, 0)), r"^ops\.transpose: axes must"),
        (lambda x: ops.var(x, 2), r"^ops\.var: the shape \(2, 3\) has no axis 2"),
        (lambda x: x[:, 3:], r"^x\[\.\.\.\]: .* is empty"),
        (lambda x: ops.mse(x, x[:, :2]), r"^ops\.mse: targets must"),
    ],
)
def test_error_names_the_users_op(function, message):
    with pytest.raises(ValueError, match=message):
        nn.value_and_grad(function)(np.ones((2, 3)))


class Rollout(nn.Model):
    def __init__(self, step_count):
        super().__init__(seed=0)
        self.step_count, self.head = step_count, nn.Dense(1)

    def forward(self, window):
        outputs = []
        for _ in range(self.step_count):
            outputs.append(ops.tanh(self.head(window)))
            window = ops.concatenate([window, outputs[-1]], axis=1)[:, -12:]
        return ops.concatenate(outputs, axis=1)


def count_rollout_calls(step_count):
    """Return the number of Python function calls in the first `predict`, `fit` and `summary`."""
    call_count = 0

    def count_call(*_):
        nonlocal call_count
        call_count += 1

    model, (x, y) = Rollout(step_count), generate_normal_arrays((2, 12), (2, step_count))
    sys.settrace(count_call)
    try:
        model.predict(x)
        fit_quietly(model, x, y, loss="mse")
        model.summary()
    finally:
        sys.settrace(None)
    return call_count


def test_compile_work_is_linear_in_rollout_length(monkeypatch):
    monkeypatch.setattr(compile, "_pipeline", list(PIPELINE))  # without verification
    assert count_rollout_calls(720) < 8.2 * count_rollout_calls(90)


def test_graphs_and_eager_cache_keep_no_layer_or_array_alive():
    def run_eagerly():
        layer, x = nn.Dense(2), np.ones((3, 4), np.float32)
        capturing_op = nn.custom_op(lambda y: y * x[0, 0], lambda upstream, *_: upstream)
        with Trace() as trace:
            compiled = compile.compile_trace(trace, [layer(x)])
        assert compiled.calls[-1].owner is layer
        nn.value_and_grad(lambda y: ops.sum(capturing_op(layer(y))))(x)
        return compiled, weakref.ref(layer), weakref.ref(layer.weight), weakref.ref(x)

    gc.disable()
    try:
        compiled, layer, weight, array = run_eagerly()
        assert (layer(), weight(), compiled.calls[-1].owner) == (None, None, None)
    finally:
        gc.enable()
    gc.collect()  # the custom op's closure is an attribute of nodes, which form cycles
    assert array() is None
