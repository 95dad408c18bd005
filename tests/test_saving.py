"""Model files: round trips, atomic writes, and the errors for invalid files."""

import json
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastnn as nn
from fastnn.base import encoding
from fastnn.serialization import model_files, tensor_files
from processes import get_error_under_limits
from tiny import CLASS_NAMES, assert_same_weights, create_fitted_model, create_mlp, create_tabular_data

X, Y = create_tabular_data()
VERSION_1 = Path(__file__).with_name("files") / "version1.safetensors"
VERSION_2 = VERSION_1.with_name("version2.safetensors")


class Holder(nn.Layer):
    def __init__(self, value):
        self.value = value

    def forward(self, x):
        return x


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_version_1_file_predicts_and_continues_training_as_in_its_release():
    """Never regenerate either file."""
    expected = json.loads(VERSION_1.with_suffix(".json").read_text())
    x, y = np.array(expected["x"]), expected["y"]
    model = nn.load(VERSION_1)
    assert_allclose(model.predict_proba(x), expected["probabilities"], atol=1e-5)
    assert model.predict_classes(x).tolist() == expected["classes"]
    history = model.fit(x, y, epochs=2, batch_size=4, shuffle=False, verbose=False)
    assert list(history) == ["loss", "accuracy"]
    assert_allclose(model.predict_proba(x), expected["probabilities_two_epochs_later"], atol=1e-4)


class Reader(nn.Model):
    def __init__(self):
        super().__init__(seed=2)
        self.words = nn.Sequential(nn.Embedding(5, 3), nn.GRU(4, stateful=True, penalty=nn.L2(0.01)))
        self.table, self.kind = nn.Normalize(), nn.Dense(3)
        self.price = nn.Sequential(nn.Dense(1), nn.ScaleTargets())

    def forward(self, words, table):
        features = nn.ops.concatenate([self.words(words), self.table(table)])
        return {"kind": self.kind(features), "price": self.price(features)}


def test_version_2_file_predicts_and_continues_training_as_in_its_release():
    """It was saved within an epoch. Never regenerate either file, or change `Reader`."""
    expected = json.loads(VERSION_2.with_suffix(".json").read_text())
    model = nn.load(VERSION_2, custom=[Reader])
    assert model.predict_classes(expected["x"])["kind"].tolist() == expected["classes"]
    assert_allclose(model.predict(expected["x"])["price"], expected["prices"], rtol=1e-5)
    history = model.fit(expected["x"], expected["y"], epochs=3, batch_size=4, shuffle=False, verbose=False)
    assert list(history) == list(expected["history"])
    assert_allclose(list(history.values()), list(expected["history"].values()), rtol=1e-3)


def test_safetensors_package_reads_the_weights_by_name(path):
    model = create_fitted_model(X, Y, optimizer=nn.SGD(0.1))
    model.save(path)
    assert_same_weights(safetensors.numpy.load_file(path), model)


def test_classes_and_columns_are_saved(path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = create_fitted_model(frame, np.array(["é", "猫", ""])[Y])
    model.save(path)
    assert_array_equal(nn.load(path).predict_classes(frame[list("dcba")]), model.predict_classes(X))


def test_unbuilt_model_saves_its_random_seed(path):
    model = create_mlp(seed=None)
    model.save(path)
    assert_array_equal(nn.load(path).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "select_layers",
    [
        lambda model: model[0],
        lambda model: nn.Sequential(*model[0][:2]),
        lambda model: nn.Sequential(model[0], nn.Dense(2)),
    ],
    ids=["nested model", "some layers", "with a new head"],
)
def test_trained_layers_save_their_weights_inside_an_unbuilt_model(select_layers, path):
    model = select_layers(create_fitted_model(X, Y, nn.Sequential(create_mlp(seed=None), nn.Dense(3))))
    model.save(path)
    assert_array_equal(nn.load(path).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "value",
    [
        {1: (2, [3.0, None]), ("a", True): {"tuple": -np.inf}},
        float("nan"),
        np.float32(0.1),
        2**70,
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.array(True),
        np.zeros((0, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_constructor_arguments_round_trip(value, path):
    nn.Sequential(Holder(value)).save(path)
    loaded = nn.load(path, custom=[Holder])[0].value
    assert_equal(loaded, value)
    assert np.shape(loaded) == np.shape(value)


def create_nested_model(depth):
    return nn.Sequential(create_nested_model(depth - 1)) if depth else nn.ReLU()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Holder(print)], "arguments of Holder: it holds a builtin_function"),
        ([Holder(1), type("Holder", (Holder,), {})(1)], "both named Holder"),
        ([create_nested_model(100)], "more than 100 levels"),
    ],
)
def test_save_rejects_a_model_that_could_not_be_loaded(layers, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Sequential(*layers).save(path)
    assert not list(path.parent.iterdir())


def test_model_at_the_maximum_depth_saves_and_loads(path):
    create_nested_model(100).save(path)
    assert_array_equal(nn.load(path).predict(X), X.clip(min=0))


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_interrupted_save_preserves_the_existing_file(action, path):
    create_fitted_model(X, Y).save(path)
    original_bytes = path.read_bytes()
    script = f"""
import resource, signal, sys, fastnn
model = fastnn.load(sys.argv[1])
model.seed += 1
model.save(sys.argv[1] + ".complete")
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
model.save(sys.argv[1])
"""
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=False)
    assert path.read_bytes() == original_bytes
    if action == "SIG_IGN":
        assert b"File too large" in process.stderr
        assert len(list(path.parent.iterdir())) == 2
    else:
        assert process.returncode < 0


def test_save_preserves_a_symlink_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    create_fitted_model(X, CLASS_NAMES[Y]).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_array_equal(nn.load(path).classes, CLASS_NAMES)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to change a file's owner")
def test_save_preserves_the_owner(path):
    path.touch()
    os.chown(path, 1234, 4321)
    path.chmod(0o2664)
    create_fitted_model(X, Y).save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 4321, 0o2664)


def test_save_writes_into_a_pipe(path):
    os.mkfifo(path)
    model, copy_path = create_fitted_model(X, Y), path.with_name("copy")
    with ThreadPoolExecutor() as pool:
        contents = pool.submit(path.read_bytes)
        model.save(path)
    assert path.is_fifo()
    copy_path.write_bytes(contents.result())
    assert_same_weights(nn.load(copy_path), model)


def test_truncation_during_load_raises(path, monkeypatch):
    create_fitted_model(X, Y, nn.Sequential(nn.Dense(50_000), nn.Dense(3))).save(path)
    read_tensor = tensor_files.TensorReader.read_tensor

    def truncate_and_read(*arguments):
        os.truncate(path, 0)
        return read_tensor(*arguments)

    monkeypatch.setattr(tensor_files.TensorReader, "read_tensor", truncate_and_read)
    with pytest.raises(ValueError, match="is damaged"):
        nn.load(path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "damaged, or is not a safetensors file"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "do not match their checksum"),
        (lambda data: data.replace(b"Tanh", b"ReLU"), "do not match their checksum"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "do not match their checksum"),
        (lambda data: data.replace(b'format":"3"', b'format":"9"'), "version 9, which needs a newer fastnn"),
        (lambda data: safetensors.numpy.save({"weight": X}), "fastnn did not write"),
    ],
)
def test_damaged_foreign_or_newer_file_error_names_the_cause(corrupt, message, path):
    create_fitted_model(X, Y).save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        nn.load(path)


def write_edited_file(path, key_path, value, source=VERSION_1):
    """Copy `source` to `path`, with the description's entry at `key_path` replaced and a valid checksum."""
    version, text, tensors = model_files._read_file(source)
    node = description = json.loads(text)
    for key in key_path[:-1]:
        node = node[key]
    node[key_path[-1]] = value
    text = json.dumps(description)
    metadata = {
        "format": str(version),
        "model": text,
        "crc32": str(model_files._compute_checksum(text, tensors)),
    }
    safetensors.numpy.save_file(tensors, path, {f"fastnn.{key}": item for key, item in metadata.items()})


def describe_call(name, *args):
    return {"class": name, "custom": False, "args": list(args), "kwargs": {}}


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        (["model"], describe_call("antigravity.fly"), "'antigravity.fly', which needs a newer fastnn"),
        (["model"], describe_call("Dense", 3), "its model is a Dense"),
        (["model", "args", 0, "args", 0], 10**12, "must have the shape"),
        (["layers", "0", "input_shape"], [5, 10**12], "must have the shape"),
        (["layers", "0", "changes"], {"forward": 1}, "sets the attribute 'forward'"),
        (["layers", "0", "changes"], {"__class__": 1}, "sets the attribute '__class__'"),
        (["layers", "0", "input_shape"], None, "are in only one of the file"),
        (["model", "args"], json.loads("[" * 200 + "]" * 200), "nests more than 100"),
        (["training", "position", "rows_done"], 5, "exceeds the end of an epoch"),
        (["data", "classes"], ["b", "a", "c"], "not sorted"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_invalid_description_is_rejected(key_path, value, message, path):
    write_edited_file(path, key_path, value)
    with pytest.raises(ValueError, match=message):
        nn.load(path)
    assert "antigravity" not in sys.modules


def describe_reference(index):
    return {"same_as": index}


DOUBLING = [
    describe_call("ReLU"),
    *(describe_call("Sequential", describe_reference(n), describe_reference(n)) for n in range(60)),
]
CHAIN = [describe_call("ReLU"), *(describe_call("Sequential", describe_reference(n)) for n in range(5000))]


def write_unbuilt_model(path, model, changes=None):
    """Write an unbuilt model with the arbitrary description `model`."""
    nn.Sequential().save(path)
    write_edited_file(path, ["model"], model, path)
    names = dict(encoding.Decoder([], {})(model)._iter_layers())
    write_edited_file(
        path,
        ["layers"],
        {name: {"input_shape": None, "changes": changes or {}, "built": {}} for name in names},
        path,
    )


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (describe_call("Sequential", *DOUBLING), None, "would run more than 100,000 layers"),
        (describe_call("Sequential", *CHAIN), None, "nest more than 100"),
        (describe_call("Sequential"), {"layers": [describe_reference(0)]}, "contain themselves"),
    ],
    ids=["doubling", "chain", "cycle"],
)
def test_unbounded_call_tree_is_rejected_under_resource_limits(model, changes, message, path):
    write_unbuilt_model(path, model, changes)
    assert message in get_error_under_limits(f"nn.load({str(path)!r})")


@pytest.mark.parametrize(
    "layer",
    [
        describe_call("Dense", 10**12),
        describe_call("Dense", 10**8),
        describe_call("Conv2D", 10**9, 1),
        describe_call("ConvTranspose2D", 1, 10**6),
        describe_call("UpSample2D", 10**6),
        describe_call("Sequential", describe_call("Reshape", [4, 1]), describe_call("LSTM", 10**6)),
    ],
    ids=str,
)
def test_oversized_layer_is_rejected_under_resource_limits(layer, path):
    write_unbuilt_model(path, describe_call("Sequential", layer))
    error = get_error_under_limits(f"nn.load({str(path)!r}).predict(np.ones((99, 2, 2, 1)))")
    assert re.search(r"MemoryError|ValueError.*limit", error)


def test_deeply_nested_json_is_rejected_under_resource_limits(path):
    text = "[" * 10**6
    metadata = {
        "fastnn.format": "2",
        "fastnn.model": text,
        "fastnn.crc32": str(model_files._compute_checksum(text, {})),
    }
    safetensors.numpy.save_file({}, path, metadata)
    assert "does not describe a valid model" in get_error_under_limits(f"nn.load({str(path)!r})")


def list_key_paths(node, key_path=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [
        nested_path
        for key in keys
        for nested_path in ((*key_path, key), *list_key_paths(node[key], (*key_path, key)))
    ]


REPLACEMENT_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    0.5,
    "",
    "text",
    [],
    [[]],
    {},
    {"same_as": 0},
    describe_call("ReLU"),
]


@pytest.mark.parametrize("source", [VERSION_1, VERSION_2], ids=lambda path: path.stem)
@settings(max_examples=150)
@given(data=st.data())
def test_edited_description_raises_value_error_or_loads_the_same_weights(source, data, tmp_path):
    _, text, tensors = model_files._read_file(source)
    key_path = data.draw(st.sampled_from(list_key_paths(json.loads(text))))
    write_edited_file(tmp_path / "edited", key_path, data.draw(st.sampled_from(REPLACEMENT_VALUES)), source)
    try:
        model = nn.load(tmp_path / "edited", custom=[Reader])
    except ValueError:
        return
    assert_same_weights(model, {name: values for name, values in tensors.items() if "/" not in name})
