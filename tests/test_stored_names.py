"""The pickles and model files of fastnn 0.2.0 load whole, and the table of stored names is complete."""

import contextlib
import importlib
import io
import lzma
import pickle
import sys
from pathlib import Path

import joblib
import pytest
from numpy.testing import assert_allclose, assert_equal

import fastnn as nn
import released_catalog as cases
from fastnn.base import config
from fastnn.serialization.name_resolution import import_member, split_name
from fastnn.serialization.stored_names import ADDED_ATTRIBUTES, STORED_ATTRIBUTES, STORED_NAMES
from processes import evaluate_script

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::sklearn.exceptions.InconsistentVersionWarning"
)

CATALOG_PATH = Path(__file__).with_name("files") / "catalog_0.2.0.pickle.xz"
CATALOG = pickle.loads(lzma.decompress(CATALOG_PATH.read_bytes()))  # which holds only built-in types
CUSTOM_CLASSES = [cases.TwoHeads, cases.CustomSetState, cases.ScaledError]
# Their contents depend on the release: 0.2.0 omitted private attributes, and counted no weight totals.
OPAQUE_ATTRIBUTES = {"_as_constructed", "weight_totals"}


def assert_results_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if isinstance(values[0], str):
            assert actual[name] == values
        else:
            assert_allclose(actual[name], values, rtol=1e-3, atol=1e-4, err_msg=name)


def iter_attributes(item, path="", ancestors=()):
    """Yield the path and class of each reachable fastnn object, and the path of each of its attributes."""
    if any(item is ancestor for ancestor in ancestors) or isinstance(item, type):
        return
    children = {}
    if isinstance(item, dict | list | tuple):
        entries = item.items() if isinstance(item, dict) else enumerate(item)
        children = {f"[{key!r}]": value for key, value in entries}
    if any(map(config.is_fastnn_class, type(item).__mro__)):
        attributes = getattr(item, "__dict__", {})
        yield from (f"{path}: {type(item).__name__}", *(f"{path}.{name}" for name in attributes))
        children |= {f".{name}": value for name, value in attributes.items() if name not in OPAQUE_ATTRIBUTES}
    for suffix, child in children.items():
        yield from iter_attributes(child, path + suffix, (*ancestors, item))


def assert_same_attributes(loaded, current):
    """`current` is pickled too, which removes its caches."""
    actual, expected = set(iter_attributes(loaded)), set(iter_attributes(pickle.loads(pickle.dumps(current))))
    assert (sorted(actual - expected), sorted(expected - actual)) == ([], [])


@pytest.mark.parametrize(("name", "stage"), CATALOG["models"])
def test_released_model_pickle_has_current_attributes_and_results(name, stage):
    entry, case = CATALOG["models"][name, stage], cases.MODELS[name]
    model = pickle.loads(entry["pickle"])
    assert_same_attributes(model, cases.create_model(case, stage))
    repickled = pickle.loads(pickle.dumps(model))
    assert_results_close(results := cases.compute_model_results(model, case), entry["results"])
    assert_equal(cases.compute_model_results(repickled, case), results)


@pytest.mark.parametrize(
    ("name", "stage"), [key for key, entry in CATALOG["models"].items() if "file" in entry]
)
def test_released_model_file_predicts_and_continues_training(name, stage, tmp_path):
    entry = CATALOG["models"][name, stage]
    (tmp_path / "model").write_bytes(entry["file"])
    model = nn.load(tmp_path / "model", custom=CUSTOM_CLASSES)
    assert_results_close(cases.compute_model_results(model, cases.MODELS[name]), entry["results"])


@pytest.mark.parametrize("file_format", ["pickle", "joblib"])
@pytest.mark.parametrize(("name", "stage"), CATALOG["estimators"])
def test_released_estimator_has_current_attributes_and_results(name, stage, file_format):
    entry = CATALOG["estimators"][name, stage]
    estimator = {"pickle": pickle, "joblib": joblib}[file_format].load(io.BytesIO(entry[file_format]))
    assert_same_attributes(estimator, cases.create_estimator(name, stage))
    assert_results_close(cases.compute_estimator_results(estimator, name, stage), entry["results"])


def test_other_released_objects_have_current_attributes(tmp_path):
    with contextlib.chdir(tmp_path):
        assert_same_attributes(pickle.loads(CATALOG["objects"]), cases.create_other_objects(tmp_path))
    current_profile = cases.create_sequential(nn.Dense(1)).profile(cases.X, cases.X[:, :1], loss="mse")
    assert_same_attributes(pickle.loads(CATALOG["profile"])[0], current_profile[0])


def test_other_released_objects_are_usable(tmp_path):
    objects = pickle.loads(CATALOG["objects"])
    actual = cases.apply_optimizer_steps(*objects["custom loop"])
    assert_allclose(actual, CATALOG["custom loop results"], atol=1e-5)
    assert_equal(objects["windows"][2], nn.datasets.windows(cases.X, cases.LABELS, length=3)[2])
    with contextlib.chdir(tmp_path):
        model = objects["image model"]
        history = model.fit(objects["images"], callbacks=objects["callbacks"], verbose=False)
    assert objects["callbacks"][1].best == history["loss"][0] < objects["history"]["loss"][0]
    assert list(model.classes) == ["ant", "bee"]


def test_released_exports_unpickle_as_current_exports():
    for (package, name), data in CATALOG["exports"].items():
        assert pickle.loads(data) is getattr(importlib.import_module(package), name)


@pytest.mark.parametrize(
    ("group", "key"), [("models", ("dense", "interrupted")), ("estimators", ("adam", "trained"))]
)
def test_released_pickle_loads_before_fastnn_is_imported(group, key):
    script = f"""
import lzma, pickle, sys
entry = pickle.load(lzma.open(sys.argv[1]))[{group!r}][{key!r}]
assert "fastnn" not in sys.modules
outputs = pickle.loads(entry["pickle"]).predict([[0.0, 0.5, 1.0]]).tolist()
print((outputs, "fastnn.sklearn" in sys.modules))
"""
    expected = pickle.loads(CATALOG[group][key]["pickle"]).predict([[0.0, 0.5, 1.0]]).tolist()
    assert evaluate_script(script, CATALOG_PATH) == (expected, group == "estimators")


def test_every_row_resolves_as_pickle_resolves_it():
    for key, target in STORED_NAMES.items():
        member, (stored_module, stored_name) = import_member(target), split_name(key)
        if stored_module != "fastnn":
            actual = pickle.Unpickler(io.BytesIO()).find_class(stored_module, stored_name)
            # `read_record` also takes an instance of a class that has kept the stored name.
            is_record = "legacy_records" in target and actual.__module__ == stored_module
            assert actual is member or is_record, key


def test_every_name_in_the_catalog_has_a_row():
    """A name without a row may still resolve, but only until its class or function moves."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("fastnn."):
                names.add(f"{module.removeprefix('fastnn.')}:{name}")
            return super().find_class(module, name)

    pickles = [entry["pickle"] for group in ("models", "estimators") for entry in CATALOG[group].values()]
    for data in [*pickles, CATALOG["objects"], CATALOG["profile"], *CATALOG["exports"].values()]:
        RecordingUnpickler(io.BytesIO(data)).load()
    assert names - STORED_NAMES.keys() == set()


def test_attribute_rows_name_existing_classes():
    classes = [member for member in map(import_member, STORED_NAMES.values()) if isinstance(member, type)]
    class_names = {base.__name__ for cls in classes for base in cls.__mro__}
    assert STORED_ATTRIBUTES.keys() | ADDED_ATTRIBUTES.keys() <= class_names


def test_stored_class_names_are_complete():
    """A class that files can name needs a row, unless it is exported and therefore keeps its name."""
    classes = {split_name(key)[1]: import_member(target) for key, target in STORED_NAMES.items()}
    for name in CATALOG["class names"]:
        assert config.find_builtin_class(name) is classes[name]
    for name, cls in config._builtin_classes.items():
        if getattr(sys.modules[cls.__module__], cls.__name__, None) is cls:  # and not a doctest's class
            assert cls is classes.get(name) or (name in nn.__all__ and cls is getattr(nn, name)), name


def test_rows_rename_classes_and_attributes_in_a_lazily_imported_module(tmp_path):
    """A new module of fastnn stands in for one whose class and attribute were renamed since 0.2.0."""
    (tmp_path / "renamed.py").write_text("import fastnn\nclass NewLayer(fastnn.Layer): pass")
    script = r"""
import pickle, sys, fastnn as nn
from fastnn.serialization import legacy_pickles, stored_names
nn.__path__.append(sys.argv[1])
stored_names.STORED_NAMES["renamed:OldLayer"] = "renamed:NewLayer"
stored_names.STORED_ATTRIBUTES["NewLayer"] = {"_old": "_new"}
stored_names.ADDED_ATTRIBUTES["NewLayer"] = {"_added": 2}
legacy_pickles.install_legacy_pickles()
state = pickle.dumps({"_arguments": ((), {}), "_as_constructed": {}, "_old": 1}, 0)
layer = pickle.loads(b"cfastnn.renamed\nOldLayer\n)\x81" + state[:-1] + b"b.")
nn.Sequential(layer).save(path := sys.argv[1] + "/model")
contents = open(path, "rb").read()
print((type(nn.load(path)[0]).__name__, b"OldLayer" in contents, layer._new, layer._added))
"""
    assert evaluate_script(script, tmp_path) == ("NewLayer", True, 1, 2)


def test_unknown_names_still_raise():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("fastnn.training.unknown")
    with pytest.raises(AttributeError, match=r"'fastnn\.training\.losses' has no attribute 'Unknown'"):
        _ = importlib.import_module("fastnn.training.losses").Unknown
