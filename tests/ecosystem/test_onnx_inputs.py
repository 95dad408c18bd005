"""An ONNX file matches `predict` for every size and value that it accepts."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from dependencies import import_onnxruntime
from fastnn import ops
from tiny import LambdaLayer, generate_normal

onnxruntime = import_onnxruntime()


@pytest.fixture
def export_model(tmp_path):
    def export_and_load(model, input_shape):
        nn.export_onnx(model, tmp_path / "model.onnx", input_shape=input_shape)
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        return onnxruntime.InferenceSession(tmp_path / "model.onnx")

    return export_and_load


def run_session(session, x):
    return session.run(None, {"input": x.astype(np.int64 if x.dtype.kind == "i" else np.float32)})[0]


def assert_same_output(session, model, x):
    assert_allclose(run_session(session, x), model.predict(x), atol=1e-4, rtol=1e-4, strict=True)


def draw_window_layer(generator):
    size, stride = generator.integers(1, 5, 2).tolist()
    padding = ["same", "valid", "causal", size // 2][generator.integers(4)]
    pool = [None, nn.MaxPool1D, nn.AvgPool1D][generator.integers(3)]
    options = {"stride": stride, "padding": padding}
    return nn.Conv1D(2, size, **options) if pool is None else pool(size, **options)


@pytest.mark.parametrize("seed", range(20))
def test_stacked_strides_match_at_every_length(seed, export_model):
    generator = np.random.default_rng(seed)
    model = nn.Sequential(*(draw_window_layer(generator) for _ in range(3)), seed=0)
    session = export_model(model, (int(generator.integers(70, 90)), 2))
    for length in range(1, 70):
        x = generate_normal(1, length, 2, seed=length)
        try:
            model.predict(x)
        except ValueError:
            with pytest.raises(Exception, match=r"expected .*input\.shape\[1\]"):
                run_session(session, x)
        else:
            assert_same_output(session, model, x)


@pytest.mark.parametrize(
    ("function", "accepted", "rejected", "message"),
    [
        (lambda x: x * 2 if x.shape[1] > 12 else x, (3, 12), (3, 13), r"12 >= input.shape\[1\]"),
        (lambda x: -x if x.shape[1] % 2 else x, (1, 4), (1, 5), "== 0"),
        (lambda x: -x if x.shape[1] == 1 else x[:, 0], (1, 2), (1, 1), r"input.shape\[1\] != 1"),
        (lambda x: -x if x.shape[0] == 1 else x, (5, 3), (1, 3), r"input.shape\[0\] != 1"),
        (lambda x: -x if x.shape[0] > 4 else x, (4, 3), (5, 3), r"4 >= input.shape\[0\]"),
        (lambda x: x / x.shape[1], (5, 8), (5, 9), "invalid dimensions"),
        (lambda x: x[:, 5], (1, 6), (1, 5), r"input.shape\[1\] >= 6"),
        (lambda x: x + ops.upsample(ops.max_pool(x, 2), 2), (1, 22), (1, 21), "expected"),
    ],
)
def test_file_rejects_sizes_that_fail_a_guard(function, accepted, rejected, message, export_model):
    model = nn.Sequential(LambdaLayer(function))
    session = export_model(model, (8, 2))
    assert_same_output(session, model, generate_normal(*accepted, 2))
    with pytest.raises(Exception, match=message):
        run_session(session, generate_normal(*rejected, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 0],
        lambda x: x[:, :5],
        lambda x: x[:, :20],
        lambda x: x - x[:, -1:],
        lambda x: x - x[:, :1],
    ],
)
def test_slices_keep_length_dynamic(function, export_model):
    model = nn.Sequential(LambdaLayer(function))
    session = export_model(model, (8, 2))
    for length in (1, 5, 8, 20, 21):
        assert_same_output(session, model, generate_normal(2, length, 2))


def test_token_model_accepts_any_batch_size(export_model):
    model = nn.Sequential(nn.Embedding(50, 8), nn.GRU(3), seed=0)
    assert_same_output(export_model(model, (4,)), model, np.arange(600).reshape(20, 30) % 50)


def test_file_rejects_inputs_with_different_row_counts(export_model):
    session = export_model(nn.Sequential(LambdaLayer(lambda pair: pair[0] + pair[1])), ((3,), (3,)))
    with pytest.raises(Exception, match=r"expected input.\d.shape\[0\] == input.\d.shape\[0\]"):
        session.run(None, {"input.0": np.ones((1, 3), np.float32), "input.1": np.ones((4, 3), np.float32)})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :-1],
        lambda x: ops.reshape(x, (x.shape[0], 2, -1))[:, 1],
        lambda x: ops.where(x < 5, x, 0),
        lambda x: x[:, 1:] * (x[:, :-1] > 2),
        lambda x: ops.pad(x + 1, [(0, 0), (1, 0)]),
        lambda x: x + np.arange(6),
    ],
)
def test_tokens_are_int64_after_integer_ops(function, export_model):
    model = nn.Sequential(LambdaLayer(function), nn.Embedding(20, 3), seed=0)
    session = export_model(model, (6,))
    assert session.get_inputs()[0].type == "tensor(int64)"
    assert_same_output(session, model, np.arange(18).reshape(3, 6) % 9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.embedding(x[:, 0], generate_normal(3, 2)) * x[:, 1:],
        lambda x: ops.embedding(x > 0.3, generate_normal(2, 2)),
    ],
)
def test_input_with_real_values_stays_float32(function, export_model):
    model = nn.Sequential(LambdaLayer(function))
    session = export_model(model, (3,))
    assert session.get_inputs()[0].type == "tensor(float)"
    assert_same_output(session, model, np.array([[2, 0.25, 0.5]]))


@pytest.mark.parametrize("token", [-1, 3, 1.5, np.nan, np.inf, 2.0**40])
def test_file_rejects_invalid_tokens(token, export_model):
    session = export_model(
        nn.Sequential(LambdaLayer(lambda x: ops.embedding(x[:, 0], generate_normal(3, 2)) * x[:, 1:])), (3,)
    )
    with pytest.raises(Exception, match="out of data bounds"):
        run_session(session, np.array([[token, 1.0, 1.0]]))


def test_file_rejects_probabilities_outside_the_unit_interval(export_model):
    model = nn.RBM(2, seed=0)
    session = export_model(model, (3,))
    assert_same_output(session, model, np.array([[0, 0.5, 1]]))
    with pytest.raises(Exception, match=r"expected input in \[0, 1\]"):
        run_session(session, np.array([[0, 0.5, 2]]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0.0])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.argmax(x, 1),
        ops.argmax,
        lambda x: ops.min(x, 1),
        lambda x: ops.max_pool(ops.log(x), 2),
        lambda x: ops.max_pool(ops.where(x < 0, -np.inf, x), 3, stride=2, padding="same"),
        ops.global_max_pool,
        lambda x: x**1.5,
    ],
)
def test_non_finite_values_and_ties_match(function, value, export_model):
    model, x = nn.Sequential(LambdaLayer(function)), generate_normal(4, 9, 5)
    x[generate_normal(4, 9, 5, seed=1) > 0.3] = value
    assert_same_output(export_model(model, (9, 5)), model, x)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_plain_max_pool_rejects_non_finite_inputs(value, export_model):
    model, x = nn.Sequential(nn.MaxPool1D(2)), generate_normal(4, 9, 5)
    session = export_model(model, (9, 5))
    assert_same_output(session, model, x)
    x[2, 3, 1] = value
    with pytest.raises(Exception, match="expected finite values in input"):
        run_session(session, x)


def test_normalize_with_a_large_offset_matches(export_model):
    x = 1e6 + generate_normal(64, 2).astype(np.float64)
    model = nn.Sequential(nn.Normalize(), nn.Dense(2), seed=0)
    model.fit(x, generate_normal(64, 2), loss="mse", verbose=False)
    assert model[0].precise_mean is not None
    assert_same_output(export_model(model, (2,)), model, x.astype(np.float32))


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_propagate_nan_and_reject_infinity(layer_class, return_sequences, export_model):
    model = nn.Sequential(layer_class(3, return_sequences=return_sequences, bidirectional=True), seed=0)
    session, x = export_model(model, (6, 2)), generate_normal(3, 6, 2)
    x[1, 2, 0] = np.nan
    assert_same_output(session, model, x)
    x[1, 2, 0] = np.inf
    with pytest.raises(Exception, match="expected no infinity"):
        run_session(session, x)


def create_tied_model():
    embedding = nn.Embedding(200, 64)
    return nn.Sequential(embedding, LambdaLayer(lambda x: x @ embedding.weight.T))


@pytest.mark.parametrize(
    ("create_model", "x"),
    [
        (lambda: nn.Sequential(*[nn.Conv1D(64, 3, padding="same")] * 4), generate_normal(2, 5, 64)),
        (lambda: nn.Sequential(*[nn.LSTM(48, return_sequences=True)] * 3), generate_normal(2, 5, 48)),
        (lambda: nn.Autoencoder(100, tied=True), np.eye(2, 120)),
        (create_tied_model, np.arange(6).reshape(2, 3)),
    ],
)
def test_shared_weights_are_stored_once(create_model, x, export_model, tmp_path):
    model = create_model()
    session = export_model(model, x.shape[1:])
    assert_same_output(session, model, x)
    weight_bytes = sum(parameter.numpy().nbytes for parameter in model.parameters().values())
    assert (tmp_path / "model.onnx").stat().st_size < 1.2 * weight_bytes


def test_integer_classes_are_in_the_metadata(export_model):
    model = nn.Sequential(nn.Dense(2))
    model.classes = [-1, 1]
    assert json.loads(export_model(model, (3,)).get_modelmeta().custom_metadata_map["classes"]) == [-1, 1]


def test_file_rejects_negative_attention_mask(export_model):
    def attend_with_mask(x):
        heads = x[:, :, None]
        return ops.attention(heads, heads, heads, mask=x[:, :, 0])

    model, x = nn.Sequential(LambdaLayer(attend_with_mask)), generate_normal(3, 5, 2)
    session = export_model(model, (8, 2))
    assert_same_output(session, model, x.clip(0))
    with pytest.raises(Exception, match="attention mask without negative values"):
        run_session(session, x)
