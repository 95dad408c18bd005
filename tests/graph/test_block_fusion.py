"""The elementwise work of a transformer block is fused into its GEMMs and norms, with the unfused bits."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import fastnn as nn
from fastnn import _native, ops
from fastnn.graph import compile, program
from tiny import generate_normal, generate_sequences

ACTIVATIONS = {"gelu": ops.gelu, "gelu_tanh": partial(ops.gelu, approximate=True), "silu": ops.silu}


class BlockModel(nn.Model):
    """Applies `function(self, x)` between two dense layers."""

    def __init__(self, function, width, hidden_size, norm_class):
        super().__init__(seed=0)
        self.function, self.norm, self.projection = function, norm_class(), nn.Dense(width)
        self.first, self.output, self.last = nn.Dense(width), nn.Dense(width), nn.Dense(2)
        self.gate, self.hidden = nn.Dense(hidden_size), nn.Dense(hidden_size, bias=False)

    def forward(self, x):
        return self.last(self.function(self, ops.tanh(self.first(x))))


def run_block(monkeypatch, function, x, *, fused, sizes, norm_class):
    """Return the predictions and weights after two steps, and the kernel counts of the training step."""
    graphs = []

    def compile_and_record(*arguments):
        graphs.append(compile.compile_trace(*arguments, fused=fused))
        return graphs[-1]

    monkeypatch.setattr(program, "compile_trace", compile_and_record)
    model = BlockModel(function, *sizes, norm_class)
    y = [row[..., :2] for row in x] if isinstance(x, list) else x[..., :2]
    for _ in range(2):
        model.train_on_batch(x, y, loss="mse", optimizer=model.optimizer or nn.SGD(0.1))
    step = next(graph for graph in reversed(graphs) if graph.written)
    return [list(model.predict(x)), model.state_dict()], Counter(call.kernel for call in step.calls)


@pytest.fixture
def check_fusion(monkeypatch):
    def compare_with_unfused(function, x=None, sizes=(19, 45), norm_class=nn.LayerNorm):
        """Require the unfused bits on 1 and 3 threads, and return the fused step's kernel counts."""
        x = generate_normal(5, 13, 3) if x is None else x
        run = partial(run_block, monkeypatch, function, x, sizes=sizes, norm_class=norm_class)
        expected, _ = run(fused=False)
        for thread_count in (1, 3):
            _native.set_threading(thread_count, True)
            actual, counts = run(fused=True)
            np.testing.assert_equal(actual, expected)
        return counts

    return compare_with_unfused


def apply_pre_norm_block(model, x):
    x = x + ops.dropout(model.output(ops.gelu(model.hidden(x))), 0.3)
    return x + model.projection(model.norm(x))


def apply_post_norm_block(model, x):
    return model.norm(x + ops.dropout(model.output(ops.gelu(model.hidden(x))), 0.3))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_its_gradient_are_fused(check_fusion, name):
    counts = check_fusion(lambda model, x: model.output(ACTIVATIONS[name](model.hidden(x))))
    assert (counts["dense_activation"], counts["dense_product"]) == (1, 1)
    assert not counts.keys() & {name, f"{name}_gradient", "multiply"}


@pytest.mark.parametrize("sizes", [(19, 45), (1100, 300)])
def test_gated_mlp_has_no_elementwise_kernel(check_fusion, sizes):
    counts = check_fusion(
        lambda model, x: model.output(ops.silu(model.gate(x)) * model.hidden(x)), sizes=sizes
    )
    assert (counts["dense_activation"], counts["dense_product"]) == (1, 2)
    assert not counts.keys() & {"silu", "silu_gradient", "multiply"}


@pytest.mark.parametrize("norm_class", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("function", [apply_pre_norm_block, apply_post_norm_block])
@pytest.mark.parametrize(
    "x",
    [generate_normal(70, 3), generate_normal(5, 13, 3), generate_sequences([1, 30, 7], 3)],
    ids=["rows", "sequences", "ragged"],
)
def test_dropout_and_residual_are_fused(check_fusion, x, function, norm_class):
    counts = check_fusion(function, x, (275, 400), norm_class)
    assert counts["dense_dropout"] == 1
    assert not counts.keys() & {"dropout", "add", "gelu_gradient"}


def apply_reshaped_dropout(model, x):
    flat = ops.reshape(model.output(x), (-1, x.shape[-1]))
    return model.norm(x + ops.reshape(ops.dropout(flat, 0.5), x.shape))


# Graphs in which a value has another consumer, another shape or a dependency that limits fusion.
RESTRICTED_FUNCTIONS = {
    "shared input": lambda model, x: ops.gelu(h := model.output(x)) + h,
    "two activations": lambda model, x: ops.gelu(h := model.output(x)) * ops.silu(h),
    "square": lambda model, x: (h := model.output(x)) * h,
    "dependent factor": lambda model, x: (h := model.output(x)) * ops.sigmoid(h),
    "three factors": lambda model, x: model.output(x) * x * ops.tanh(x) * ops.sigmoid(x),
    "two projections": lambda model, x: model.output(model.gate(x) * model.hidden(x)),
    "broadcast factor": lambda model, x: model.output(x) * ops.mean(x, 1, keepdims=True),
    "shared dropout": lambda model, x: (x + (h := ops.dropout(model.output(x), 0.5))) * h,
    "dropout of residual": lambda model, x: (h := model.output(x)) + ops.dropout(h, 0.5),
    "dropout without residual": lambda model, x: model.norm(ops.dropout(x, 0.5)),
    "reshaped dropout": apply_reshaped_dropout,
    "two residuals": lambda model, x: model.norm(x) + ops.tanh(x) + ops.sigmoid(x),
}


@pytest.mark.parametrize("name", RESTRICTED_FUNCTIONS)
def test_restricted_fusion_preserves_results(check_fusion, name):
    check_fusion(RESTRICTED_FUNCTIONS[name])


def test_fused_dropout_draws_a_new_mask_for_each_prediction():
    def apply_block(model, x):
        return x + ops.dropout(model.output(x), 0.5, training=True)

    model, x = BlockModel(apply_block, 19, 1, nn.LayerNorm), generate_normal(4, 3)
    assert not np.array_equal(model.predict(x), model.predict(x))
