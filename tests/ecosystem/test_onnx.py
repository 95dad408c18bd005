"""Exported models pass ONNX's checker, and agree with ONNX Runtime at other sizes too."""

import json

import numpy as np
import onnx
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import fastnn as nn
from dependencies import import_onnxruntime
from every_layer import CASES, create_gradient_probe
from fastnn import ops
from fastnn.base.trees import flatten_tree, get_leaves
from random_models import RandomModelCase
from tiny import CLASS_NAMES, LambdaLayer, create_fitted_model, create_tabular_data, generate_normal

onnxruntime = import_onnxruntime()


@pytest.fixture
def export_model(tmp_path):
    def export_and_load(model, x):
        """Export `model`, and return a function that compares the file with it on an input."""
        model.predict(x)
        nn.export_onnx(model, tmp_path / "model.onnx")
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

        def assert_same_outputs(x):
            inputs = {".".join(map(str, ("input", *path))): array for path, array in flatten_tree(x).items()}
            outputs = session.run(
                None,
                {
                    name: a.astype(np.int64 if a.dtype.kind == "i" else np.float32)
                    for name, a in inputs.items()
                },
            )
            for actual, expected in zip(outputs, get_leaves(nn.Model.predict(model, x)), strict=True):
                assert actual.shape == expected.shape
                assert_allclose(actual, expected, atol=1e-4 * max(np.abs(expected).max(), 1))
            return session

        return assert_same_outputs

    return export_and_load


def randomize_parameters(model, x):
    model.predict(x)
    for seed, (name, parameter) in enumerate(model.parameters().items()):
        values = generate_normal(*parameter.shape, seed=seed) / 2
        parameter.assign(np.abs(values) + 0.1 if "variance" in name else values)
    return model


@pytest.mark.parametrize(
    ("layer", "sample_shape"), [case[:2] for case in CASES], ids=[repr(case[0]) for case in CASES]
)
def test_every_layer(layer, sample_shape, export_model):
    x, model = create_gradient_probe(layer, generate_normal(3, *sample_shape))
    assert_same_outputs = export_model(randomize_parameters(model, x), x)
    assert_same_outputs(x[:1])
    assert_same_outputs(np.concatenate([x, x[::-1], x]))
    if len(sample_shape) == 2:
        assert_same_outputs(x[:, :4])
        assert_same_outputs(np.concatenate([x, x], axis=1))


FUNCTIONS = {
    "arithmetic": lambda x: (x + x[:, :1]) * (2 - x[..., :1]) / (abs(x) + 1) - abs(x) ** 1.3 + x**3,
    "special functions": lambda x: ops.sin(x) * ops.cos(3 * x) + ops.erf(x),
    "elementary": lambda x: ops.log(ops.exp(x) + 1) + ops.sqrt(abs(x)) + ops.stop_gradient(x),
    "selection": lambda x: ops.where(
        (x > 0) & (x <= 1) | (x == x[:, -1:]), ops.clip(x, None, 0.5), ops.maximum(x, -0.3)
    ),
    "reductions": lambda x: (
        ops.sum(x, 1),
        ops.mean(x, (1, 2), keepdims=True),
        ops.var(x, -1),
        ops.min(x, 1),
        ops.cumsum(x, 1),
        ops.argmax(x, 1),
    ),
    "softmax": lambda x: (ops.softmax(x, 1), ops.log_softmax(x)),
    "slices": lambda x: (
        x[:, -1],
        x[:, 1:-1],
        x[:, ::2],
        x[:, ::-3, 1:],
        x[:, -2:, None, 0],
        x[:, x.shape[1] // 2],
    ),
    "indexing": lambda x: (
        x[:, [-1, 0], 1:],
        x[:, [[1], [-2]], [0, -1]],
        x[ops.arange(x.shape[0]), ops.argmax(x[..., 0])],
        ops.take(x, ops.arange(x.shape[1] - 1, 0, -2), 1),
        ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True) - 1, 1),
        ops.scatter_add(x, [0, -1, 0], x[..., 1:], 2),
        ops.one_hot(ops.argmax(x), 5),
        *ops.split(x, [1, -1], 1),
    ),
    "selection of elements": lambda x: (
        *ops.top_k(x, 2, axis=1),
        *ops.top_k(x, 3, mode="smallest"),
        ops.logsumexp(x * 100, (1, 2)),
        ops.einsum("ntc,nsc,dd->nst", x, x, generate_normal(2, 2)),
        x @ scipy.sparse.csr_array(np.tri(4, 6, -1)),
        scipy.sparse.csr_array((2, 3)) @ x[:, :3],
    ),
    "segments": lambda x: (
        *(
            reduce(x, ops.arange(x.shape[0])[:, None] + x[..., 0] * 0, x.shape[0] + 1)[1:]
            for reduce in (ops.segment_sum, ops.segment_mean, ops.segment_max)
        ),
        ops.segment_max(x, ops.get_positions(x) * 0, x.shape[0]),
    ),
    "layout": lambda x: (
        ops.pad(x, [(0, 0), (2, 1), (0, 3)], value=7),
        ops.transpose(x, (0, 2, 1)),
        ops.stack([x, -x], 1),
    ),
    "reshape": lambda x: (
        ops.reshape(x, (x.shape[0], -1)),
        ops.concatenate([x, x[:, 1:]], 1),
        ops.broadcast_to(x[:, :1], x.shape),
    ),
    "attention": lambda x: ops.softmax(x @ ops.transpose(x, (0, 2, 1))) @ x @ generate_normal(4, 2),
    "fused attention": lambda x: tuple(
        ops.attention(query[..., None], key[..., :2, None], key[..., 2:, None] * np.arange(3), **options)
        for query, key in ((x, x), (x[:, 2:], x), (x, x[:, 2:]))
        for options in ({}, {"causal": True}, {"causal": True, "mask": key[..., 0] > 0, "scale": 0.5})
    ),
    "batch statistics": lambda x: ops.batch_norm(x, generate_normal(4), generate_normal(4)),
    "pooling": lambda x: tuple(
        pool(x, 3, stride=stride, padding=padding)
        for pool in (ops.max_pool, ops.avg_pool)
        for stride, padding in ((2, "same"), (4, "same"), (2, "causal"), (3, 1))
    ),
    "convolutions": lambda x: (
        *(
            ops.convolution(x, generate_normal(3, 2, 6), stride=3, dilation=2, groups=2, padding=padding)
            for padding in ("same", "causal", 2)
        ),
        ops.upsample(x, 3),
    ),
    "recurrent state": lambda x: ops.lstm(
        x,
        generate_normal(4, 16),
        generate_normal(4, 16),
        generate_normal(16),
        state=(x[:, 0], x[:, 1]),
        return_state=True,
        reverse=True,
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_custom_layers_accept_any_batch_size_and_length(function, export_model):
    assert_same_outputs = export_model(nn.Sequential(LambdaLayer(function)), generate_normal(3, 9, 4))
    for row_count, step_count in ((1, 5), (2, 6), (7, 16), (2, 31)):
        assert_same_outputs(generate_normal(row_count, step_count, 4, seed=step_count))


@pytest.mark.parametrize("seed", range(60))
def test_random_models(seed, export_model):
    case = RandomModelCase(seed)
    assert_same_outputs = export_model(case.create_model(), case.values[0][0])
    for batch in case.values[0]:
        assert_same_outputs(np.concatenate([batch, batch[:1]]))


class MultiInputModel(nn.Model):
    def __init__(self):
        self.words = nn.Sequential(nn.Embedding(3, 8), nn.LSTM(5, bidirectional=True))
        self.classifier = nn.Dense(3)

    def forward(self, words, mask, table):
        return {
            "logits": self.classifier(ops.concatenate([self.words(words), table])),
            "masked": mask * words,
        }


def test_multiple_named_inputs_and_outputs_with_tokens(export_model):
    def create_inputs(row_count, step_count):
        return {
            "words": np.arange(row_count * step_count).reshape(row_count, -1) % 3,
            "mask": generate_normal(row_count, step_count),
            "table": generate_normal(row_count, 2),
        }

    x = create_inputs(2, 6)
    session = export_model(randomize_parameters(MultiInputModel(), x), x)(create_inputs(5, 3))
    last_input = session.get_inputs()[-1]
    assert (last_input.name, last_input.type) == ("input.words", "tensor(int64)")
    assert [value_info.name for value_info in session.get_outputs()] == ["output.logits", "output.masked"]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {f"input.{name}": -array for name, array in create_inputs(1, 2).items()})


def test_class_names_and_the_classic_models(export_model):
    x, y = create_tabular_data()
    session = export_model(create_fitted_model(x, CLASS_NAMES[y]), x)(x)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASS_NAMES.tolist()
    for model in (nn.DeepBeliefNetwork([5, 6]), nn.Autoencoder(3, tied=True), nn.Perceptron(), nn.Hebbian(2)):
        model.fit(x > 0, y, epochs=2, verbose=False)
        export_model(model, x > 0)(x[:3] > 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.custom_op(np.sin), r"the custom_op sin in layer 0 \(LambdaLayer\)"),
        (lambda x: x + ops.random_normal(x.shape), r"ops\.random_normal in layer 0"),
        (lambda x: x / x.shape[0], "no other batch size"),
    ],
)
def test_export_error_names_unsupported_op(function, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        nn.export_onnx(nn.Sequential(LambdaLayer(function)), tmp_path / "model.onnx", input_shape=(4,))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("time_slice", [slice(6), slice(-6, None), slice(6, None, -2), slice(1, 6)], ids=str)
def test_slice_is_clamped_to_sequence_shorter_than_traced(time_slice, export_model):
    assert_same_outputs = export_model(
        nn.Sequential(LambdaLayer(lambda x: x[:, time_slice]), nn.Dense(2)), generate_normal(3, 9, 2)
    )
    assert_same_outputs(generate_normal(2, 4, 2))
    assert_same_outputs(generate_normal(2, 12, 2))


def test_onnx_runtime_can_fold_batch_norm_into_convolutions_without_a_bias(tmp_path):
    nn.export_onnx(nn.models.cifar_resnet(8), tmp_path / "model.onnx", input_shape=(8, 8, 3))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    op_types = {node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node}
    assert {"Conv", "BatchNormalization"} & op_types == {"Conv"}


def test_printed_shape_stays_dynamic(export_model):
    def print_shape(x):
        print(x.shape)
        return -x

    export_model(nn.Sequential(LambdaLayer(print_shape)), generate_normal(3, 9, 2))(generate_normal(5, 4, 2))


def test_layout_ops_export_with_original_axes(export_model, tmp_path):
    x = generate_normal(2, 3, 4, 5)
    export_model(
        nn.Sequential(
            LambdaLayer(lambda x: ops.sum(ops.transpose(x, (0, 3, 2, 1))[:, 1:], 2, keepdims=True))
        ),
        x,
    )(x)
    op_types = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert op_types == ["Transpose", "Slice", "ReduceSum", "Identity"]


def test_exported_transformer_takes_any_length_up_to_max_length(export_model):
    block = nn.TransformerBlock(2, 8, causal=True, key_value_head_count=1, rotary=nn.RotaryEmbedding())
    model = nn.Sequential(nn.Embedding(9, 8), nn.PositionalEmbedding(300), nn.SinusoidalEmbedding(), block)
    tokens = np.random.default_rng(0).integers(9, size=(3, 301))
    assert_same_outputs = export_model(model, tokens[:, :5])
    assert_same_outputs(tokens[:1, :1])
    session = assert_same_outputs(tokens[:, :300])
    with pytest.raises(Exception, match="300"):
        session.run(None, {"input": tokens})


def test_recurrence_with_a_transposed_input_weight(export_model):
    input_weight, hidden_weight = generate_normal(2, 4, 4, seed=1)
    model = nn.Sequential(
        LambdaLayer(lambda x: ops.rnn(x, ops.transpose(input_weight), hidden_weight, np.zeros(4)))
    )
    export_model(model, generate_normal(2, 3, 4))(generate_normal(3, 5, 4))


def test_index_inputs_are_int64_and_are_checked(export_model):
    model = nn.Sequential(LambdaLayer(lambda pair: pair[0][:, pair[1][0], pair[1][1]]))
    x = generate_normal(2, 3, 4)
    session = export_model(model, (x, np.array([[0, 1], [2, 3]])))((x, np.array([[-3, 2], [-1, 0]])))
    for indices in ([[0, 0], [4, 0]], [[-4, 0], [0, 0]]):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"input.0": x, "input.1": np.array(indices)})


def test_samples_have_the_exported_distributions(tmp_path):
    def draw_samples(x):
        uniform = ops.random_uniform(x.shape, 1, 3)
        difference = uniform - ops.random_uniform(x.shape, 1, 3)
        return uniform, difference**2, ops.random_categorical(x), ops.random_categorical(x, x.shape[0])

    nn.export_onnx(nn.Sequential(LambdaLayer(draw_samples)), tmp_path / "model.onnx", input_shape=(2,))
    logits = np.tile(np.log(np.float32([1, 3])), (1000, 1))
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": logits})
    assert_allclose([output.mean() for output in outputs], [2, 2 / 3, 0.75, 0.75], atol=0.1)
