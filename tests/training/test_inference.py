"""The fast paths of `predict` and `step` give unchanged results and are never stale."""

import gc
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from checking import assert_close, expect_kernels, run_on_each_thread_count
from fastnn import _native
from fastnn.graph.program import Program
from fastnn.passes import precision
from tiny import (
    EpochCallback,
    LambdaLayer,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

FORBID_SLOW_PATH = mock.patch.object(
    Program, "run", side_effect=AssertionError("Program.run was called, expected the fast path")
)


def warm_up_fast_path(call, *arguments):
    """Repeat `call` until it takes the fast path, and return its result."""
    expected = call(*arguments)
    call(*arguments)
    with FORBID_SLOW_PATH:
        assert_array_equal(actual := call(*arguments), expected)
    return actual


@pytest.mark.parametrize("method", ["predict", "predict_proba", "predict_classes"])
def test_fast_path_accepts_new_inputs_in_any_layout(method):
    x, y = create_tabular_data()
    call = getattr(create_fitted_model(x, y), method)
    first = warm_up_fast_path(call, x)
    first_copy = first.copy()
    for other in (x[::-1], np.asfortranarray(x + 1), generate_normal(40, 8, seed=1)[:, ::2]):
        expected = call(other.tolist())
        with FORBID_SLOW_PATH:
            assert_array_equal(call(other), expected)
    assert_array_equal(first, first_copy)


def test_fast_path_accepts_other_batch_sizes_unless_model_reads_batch_size():
    x, model = create_tabular_data()[0], create_mlp()
    expected = warm_up_fast_path(model.predict, x)
    with FORBID_SLOW_PATH:
        assert_array_equal(model.predict(x[:7]), expected[:7])
    size_dependent_model = nn.Sequential(LambdaLayer(lambda rows: rows * int(rows.shape[0])))
    warm_up_fast_path(size_dependent_model.predict, x)
    assert_array_equal(size_dependent_model.predict(x[:7]), 7 * x[:7])
    with pytest.raises(ValueError, match="no rows"):
        model.predict(x[:0])


MUTATIONS = {
    "assign": lambda model: model[1].bias.assign(np.ones(3)),
    "load": lambda model: model.load_state_dict({name: a + 1 for name, a in model.state_dict().items()}),
    "fit": lambda model: fit_quietly(model, *create_tabular_data()),
    "optimizer step": lambda model: nn.SGD(1.0).step(model[1].bias, np.ones(3)),
    "attribute": lambda model: setattr(model[0], "scale", 3.0),
    "append": lambda model: model.layers.append(nn.Tanh()),
    "replace": lambda model: model.layers.__setitem__(0, nn.ReLU()),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_model_change_invalidates_fast_path(mutation):
    x, model = create_tabular_data()[0], nn.Sequential(nn.Rescale(2.0), nn.Dense(3), seed=0)
    before = warm_up_fast_path(model.predict, x)
    MUTATIONS[mutation](model)
    after = model.predict(x)
    assert not np.allclose(after, before)
    assert_array_equal(after, model.predict(x.tolist()))


def test_callback_predicts_with_current_weights():
    (x, y), model, predictions = create_tabular_data(), create_mlp(), []
    warm_up_fast_path(model.predict, x)
    fit_quietly(
        model,
        x,
        y,
        epochs=3,
        callbacks=[EpochCallback(lambda *_: predictions.extend(model.predict(x)[0, 0] for _ in range(3)))],
    )
    assert len(set(predictions)) == 3


@pytest.mark.parametrize("token", [5, -1, 1.5, np.nan])
def test_fast_path_reports_invalid_token(token):
    model, x = nn.Sequential(nn.Embedding(5, 2), seed=0), np.ones((2, 3), np.float32)
    warm_up_fast_path(model.predict, x)
    x[1, 2] = token
    with pytest.raises(ValueError, match="row 1"):
        model.predict(x)


def test_step_resumes_from_any_state_and_validates_it():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LSTM(6, return_sequences=True), nn.Dense(5), seed=0)
    tokens, state = np.random.default_rng(0).integers(5, size=(2, 9)), None
    expected = model.predict(tokens)
    for time_index in range(4):
        state = model.step(tokens[:, time_index : time_index + 1], state)[1]
    with FORBID_SLOW_PATH:
        for time_index in range(4, 8):
            output, state = model.step(tokens[:, time_index : time_index + 1], state)
            assert_allclose(output[:, 0], expected[:, time_index], atol=1e-6)
    for equivalent_state in (
        dict(reversed(state.items())),
        {name: part.astype(object) for name, part in state.items()},
    ):
        assert_allclose(model.step(tokens[:, 8:], equivalent_state)[0][:, 0], expected[:, 8], atol=1e-6)
    with pytest.raises(ValueError, match="must have the shape"):
        model.step(tokens[:, 8:], {name: part.T for name, part in state.items()})


def test_model_with_cached_fast_path_is_garbage_collected():
    model = create_mlp()
    warm_up_fast_path(model.predict, create_tabular_data()[0])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_zero_copy_input_is_not_modified():
    x = generate_normal(700, 40)
    assert_array_equal(nn.Sequential(nn.ReLU(), nn.Rescale(2.0)).predict(x), 2 * x.clip(min=0))
    assert_array_equal(x, generate_normal(700, 40))


@pytest.mark.parametrize("bias", [False, True])
def test_batch_norm_is_folded_into_weights_and_tracks_statistics(bias):
    layers = (
        nn.Conv2D(6, 2, groups=2, bias=bias),
        nn.BatchNorm(),
        nn.ReLU(),
        nn.Dense(4, bias=bias),
        nn.BatchNorm(),
    )
    model, x = nn.Sequential(*layers, seed=0), generate_normal(3, 5, 5, 4)
    with expect_kernels("convolution + relu"):
        model.predict(x)
    for seed in range(2):
        model.load_state_dict(
            {
                name: abs(generate_normal(1, *a.shape, seed=seed)[0]) + 0.1
                for name, a in model.state_dict().items()
            }
        )
        expected = x
        for layer in layers:
            expected = layer(expected)
        assert_close(model.predict(x), expected)


def test_predict_peak_memory_is_close_to_output_size():
    model, x = create_mlp(), np.zeros((1_000_000, 4), np.uint8)
    model.predict(x[:1000])
    tracemalloc.start()
    output = model.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.05 * output.nbytes


def create_wide_model():
    return nn.Sequential(nn.Dense(128), nn.ReLU(), nn.Dense(128), nn.ReLU(), nn.Dense(3), seed=0)


@pytest.mark.skipif(not _native.has_bfloat16, reason="this CPU lacks AVX512-BF16")
def test_bfloat16_results_are_close_to_float32(monkeypatch):
    monkeypatch.setattr(_native, "has_fast_bfloat16", True)
    (x, y), model = create_tabular_data(512), create_wide_model()
    float32_losses = fit_quietly(create_wide_model(), x, y, epochs=3, batch_size=128)["loss"]
    bfloat16_losses = fit_quietly(model, x, y, epochs=3, batch_size=128, precision="bfloat16")["loss"]
    assert 0 < np.abs(np.subtract(float32_losses, bfloat16_losses)).max() < 2e-3
    bfloat16_outputs = warm_up_fast_path(lambda rows: model.predict(rows, precision="bfloat16"), x)
    assert 0 < np.abs(bfloat16_outputs - model.predict(x)).max() < 0.05
    assert_array_equal(model.predict(x[:1], precision="bfloat16"), bfloat16_outputs[:1])
    assert (model[2].weight.numpy().view(np.uint32) & 0xFFFF).any()


def test_bfloat16_without_hardware_support_warns_once_and_uses_float32(monkeypatch):
    monkeypatch.setattr(_native, "has_fast_bfloat16", False)
    precision._warn_about_float32_fallback.cache_clear()
    x, model = create_tabular_data()[0], create_wide_model()
    with pytest.warns(UserWarning, match="computes in float32"):
        model.predict(x, precision="bfloat16")
    assert_array_equal(model.predict(x[1:], precision="bfloat16"), model.predict(x[1:]))


def test_unknown_precision_is_reported():
    with pytest.raises(ValueError, match=r"precision must be one of.*'float16'"):
        fit_quietly(create_mlp(), *create_tabular_data(), precision="float16")


@pytest.mark.parametrize("row_count", [64, 65, 70, 701])
def test_batch_parallel_results_are_bit_identical(row_count):
    class NoiseLayer(nn.Layer):
        def forward(self, x):
            return nn.ops.dropout(x, 0.3, training=True) * np.arange(9)

    model = nn.Sequential(nn.Dense(9), NoiseLayer(), nn.ReLU(), nn.Dense(3), seed=0)
    model._compiled_functions.draw_seed = lambda: 0  # every call then draws the same dropout masks
    x, y = generate_normal(row_count, 5), np.arange(row_count) % 3

    def compute_results():
        scores = model.evaluate(x, y, loss="cross_entropy", metrics=["macro_f1", "roc_auc"], batch_size=8)
        return (
            model.predict(x.astype(float), batch_size=8),
            model.predict(x, batch_size=8),
            list(scores.values()),
        )

    compute_results()  # measures the time per batch, so that later runs cover many batches
    run_on_each_thread_count(compute_results)


@pytest.mark.parametrize("row_count", [513, 1024, 1500])
def test_repeated_multi_batch_predict_takes_fast_path(row_count, monkeypatch):
    monkeypatch.setattr(nn.execution.sessions, "RUN_SECONDS", 1e3)
    model, x = nn.Sequential(nn.Dense(9), nn.ReLU(), nn.Dense(3), seed=0), generate_normal(row_count, 5)
    expected = model.predict(x)
    for _ in range(2):
        model.load_state_dict(model.state_dict())
        for _ in range(3):
            model.predict(x)
    with mock.patch.object(Program, "run", side_effect=AssertionError):
        assert_array_equal(model.predict(x), expected)
        assert_array_equal(model.predict(x[::-1].copy()), expected[::-1])


def test_output_buffer_is_reused_only_when_unreferenced():
    model, x = nn.Sequential(nn.Dense(2**15), seed=0), generate_normal(300, 2)
    first = model.predict(x)
    address, row, expected = first.ctypes.data, first[7], first[7].copy()
    del first
    second = model.predict(-x)
    assert second.ctypes.data != address
    assert_array_equal(row, expected)
    del row
    third = model.predict(2 * x)
    assert third.ctypes.data == address
    assert_array_equal(third, -2 * second)
    third.flags.writeable = False
    third.flags.writeable = True
