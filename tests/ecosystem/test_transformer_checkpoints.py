"""Locating and reading checkpoints in the format of the Transformers library."""

import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn.execution.summary import trace_shapes
from fastnn.models import TextClassifier
from fastnn.models.transformers.checkpoint import Checkpoint
from fastnn.models.transformers.weights import TensorTarget, Weights, create_targets
from tiny_checkpoints import DTYPES, create_random_tensors, update_json, write_json, write_tensors
from tiny_encoders import TEXTS, write_encoder

BIAS_NAME = "bert.encoder.layer.1.output.dense.bias"


@pytest.mark.parametrize(("dtype", "shard_count"), [("float32", 3), ("float16", 1), ("bfloat16", 2)])
def test_dtypes_and_shards_match_reference(dtype, shard_count, tmp_path):
    reference = write_encoder(tmp_path, storage={"dtype": dtype, "shard_count": shard_count})
    model = TextClassifier.from_pretrained(str(tmp_path))
    expected = reference.compute_logits(model.tokenizer.encode(TEXTS))
    assert_allclose(model.predict(TEXTS), expected, rtol=1e-4, atol=2e-5)


def test_legacy_names_and_buffers_load_without_prefix(tmp_path):
    reference = write_encoder(tmp_path)
    expected, tensors = TextClassifier.from_pretrained(tmp_path).predict(TEXTS), {}
    for name, tensor in reference.tensors.items():
        legacy_name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[legacy_name.removeprefix("bert.")] = tensor
    write_tensors(tmp_path, tensors | {"embeddings.position_ids": np.arange(34)[None]})
    assert_array_equal(TextClassifier.from_pretrained(tmp_path).predict(TEXTS), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_loading_holds_no_second_copy_and_runs_no_initializer(dtype, tmp_path):
    write_json(tmp_path / "config.json", {})
    stored = write_tensors(tmp_path, create_random_tensors({"fc.weight": (3001, 700)}), dtype=dtype)
    model = nn.Sequential(nn.Dense(3001, bias=False, initializer=lambda *_: pytest.fail("initialized")))
    trace_shapes(model, (700,))
    tracemalloc.start()
    try:
        Weights(Checkpoint(tmp_path)).load_parameters(create_targets({"fc": model[0]}))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 <= peak_bytes / model[0].weight.memory.nbytes < 1.25
    assert_array_equal(model[0].weight.numpy().T, stored["fc.weight"])


def test_fused_tensor_is_split_along_last_axis(tmp_path):
    write_json(tmp_path / "config.json", {})
    stored = write_tensors(tmp_path, create_random_tensors({"fused": (900, 100)}))
    parts = [nn.Parameter((900, 30)), nn.Parameter((900, 70))]
    Weights(Checkpoint(tmp_path)).load_parameters({"fused": TensorTarget(parts)})
    assert_array_equal(np.hstack([part.numpy() for part in parts]), stored["fused"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({BIAS_NAME: None}, "1 missing tensors, such as .*layer.1.output.dense.bias"),
        ({"bert.pooler.dense.bias": None}, "1 missing tensors, such as .*pooler.dense.bias"),
        ({"crf.transitions": np.ones(3)}, "1 unexpected tensors, such as .*crf.transitions"),
        ({BIAS_NAME: np.ones(5)}, r"has the shape \(5,\), expected \(24,\)"),
        ({BIAS_NAME: np.ones(24, np.int8)}, "has the dtype I8"),
        ({BIAS_NAME: np.full(24, np.nan)}, f"{BIAS_NAME}.* must be finite"),
        ({BIAS_NAME.removeprefix("bert."): np.ones(24)}, "has two tensors for"),
    ],
)
def test_invalid_tensor_is_named(changes, message, tmp_path):
    tensors = write_encoder(tmp_path).tensors | changes
    write_tensors(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(ValueError, match=message):
        TextClassifier.from_pretrained(tmp_path)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_shard_outside_directory_is_rejected(is_absolute, tmp_path):
    directory = write_encoder(tmp_path / "checkpoint").directory
    path = (directory / "model.safetensors").move_into(tmp_path)
    shard_name = str(path) if is_absolute else "../model.safetensors"
    write_json(directory / "model.safetensors.index.json", {"weight_map": {BIAS_NAME: shard_name}})
    with pytest.raises(ValueError, match="expected one inside its directory"):
        TextClassifier.from_pretrained(directory)


@pytest.mark.parametrize(
    ("filename", "contents", "error", "message"),
    [
        ("model.safetensors", None, FileNotFoundError, "A pytorch_model.bin is not read"),
        ("model.safetensors", b"truncated", ValueError, "is damaged"),
        ("config.json", None, FileNotFoundError, "has no config.json"),
        ("config.json", b"{", ValueError, "config.json is not valid JSON"),
        ("config.json", b"[]", ValueError, "config.json must be a JSON object"),
        ("vocab.txt", None, FileNotFoundError, "has no vocab.txt"),
        ("tokenizer.json", b"{}", ValueError, "tokenizer files of .* are invalid"),
        ("tokenizer.json", b'{"model": {"vocab": {}, "type": "X"}}', ValueError, "definition is invalid"),
    ],
)
def test_missing_or_damaged_file_is_named(filename, contents, error, message, tmp_path):
    write_encoder(tmp_path)
    if contents is None:
        (tmp_path / filename).unlink()
    else:
        (tmp_path / filename).write_bytes(contents)
    with pytest.raises(error, match=message):
        TextClassifier.from_pretrained(tmp_path)


def test_labels_must_match_head(tmp_path):
    write_encoder(tmp_path)
    update_json(tmp_path / "config.json", id2label={"0": "a", "1": "b"})
    with pytest.raises(ValueError, match=r"id2label in .* expected 0 to 2"):
        TextClassifier.from_pretrained(tmp_path)


def test_absent_directory_is_not_downloaded(tmp_path):
    with pytest.raises(FileNotFoundError, match="name must be a directory, or a model on huggingface"):
        TextClassifier.from_pretrained(tmp_path / "absent")


def test_hub_name_downloads_only_needed_files_of_one_commit(tmp_path, monkeypatch):
    remote, snapshot = write_encoder(tmp_path / "remote").directory, tmp_path / "commit"
    snapshot.mkdir()
    for filename in ("pytorch_model.bin", "modeling.py", "README.md"):
        (remote / filename).touch()

    def download_file(name, filename, revision):
        assert (name, revision) == ("owner/model", "commit")
        return shutil.copy(remote / filename, snapshot)

    def download_snapshot(name, allow_patterns, **_):
        download_file(name, allow_patterns, "commit")
        return snapshot

    hub = SimpleNamespace(
        snapshot_download=download_snapshot,
        hf_hub_download=download_file,
        get_cached_repo_tree=lambda *_, **__: [SimpleNamespace(path=path.name) for path in remote.iterdir()],
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    actual = TextClassifier.from_pretrained("owner/model").predict(TEXTS)
    assert_array_equal(actual, TextClassifier.from_pretrained(remote).predict(TEXTS))
    assert {path.name for path in snapshot.iterdir()} == {"config.json", "model.safetensors", "vocab.txt"}
