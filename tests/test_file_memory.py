"""`save` and `load` stream tensors in the safetensors format, and retain no reference to the model."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_equal

import fastnn as nn
from fastnn.serialization import tensor_files


class Wrapper(nn.Layer):
    def __init__(self):
        self.dense = nn.Dense(2)

    def forward(self, x):
        return self.dense(x)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_trained", [False, True])
def test_save_copies_no_tensor_and_load_allocates_each_once(is_trained, tmp_path):
    path, x = tmp_path / "model", np.ones((2, 1000))
    model = nn.Sequential(nn.Dense(1000), seed=0)
    if is_trained:
        model.fit(x, x, loss="mse", verbose=False)
    expected = model.predict(x)
    assert measure_peak_bytes(lambda: model.save(path)) < 0.1 * 4 * 1000**2
    assert 0.99 < measure_peak_bytes(lambda: nn.load(path)) / path.stat().st_size < 1.1
    loaded = nn.load(path)
    assert_equal(loaded.predict(x), expected)
    assert all(parameter.memory.ctypes.data % 64 == 0 for parameter in loaded.parameters().values())


def test_written_bytes_equal_those_of_the_safetensors_package(tmp_path):
    tensors = {
        f"{index}é": np.arange(6).reshape(2, 3).astype(code) for index, code in enumerate("?bhiqBHIQefd")
    }
    tensors |= {"scalar": np.array(1, np.float32), "empty": np.zeros((0, 2))}
    metadata = {"key": 'é "quoted"\n'}  # one entry, since the package does not order them
    tensor_files.write_safetensors(tmp_path / "file", metadata, tensors)
    assert (tmp_path / "file").read_bytes() == safetensors.numpy.save(tensors, metadata)
    assert_equal(tensor_files.read_safetensors(tmp_path / "file"), (metadata, tensors))


def test_oversized_header_is_rejected_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_MAX_HEADER_BYTES", 100)
    with pytest.raises(ValueError, match=r"description takes \d+ bytes, expected at most 100"):
        nn.Sequential().save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def disabled_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disabled_garbage_collector")
@pytest.mark.parametrize("create_layer", [lambda: nn.Dense(2), Wrapper], ids=["built-in", "custom"])
@pytest.mark.parametrize("operation", ["save", "load"])
def test_reference_counting_frees_a_saved_or_loaded_model(operation, create_layer, tmp_path):
    model = nn.Sequential(create_layer())
    for _, layer in model._iter_layers():  # without a trace, whose graph could hold the layers
        layer._build_for_shape((3,))
    model.save(tmp_path / "model")
    if operation == "load":
        model = nn.load(tmp_path / "model", custom=[Wrapper])
    references = [weakref.ref(item) for item in (model, *model.named_members().values())]
    del model, layer
    assert [reference() for reference in references] == [None] * len(references)
