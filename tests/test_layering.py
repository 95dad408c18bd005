"""The import structure of the Python package and of the C++ sources, as docs/architecture.md shows it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import fastnn as nn

PACKAGE = Path(nn.__file__).parent
CPP = Path(__file__).parents[1] / "cpp"

# Each may import only those before it.
PYTHON_LAYERS = """
    _native base graph ops passes data distributed layers objectives execution optimizers transforms training
    serialization predictor model sequential interop classic datasets models sklearn plot
""".split()  # noqa: SIM905
CPP_DEPENDENCIES = {
    "base": set(),
    "simd": {"base"},
    "gemm": {"base", "simd"},
    "core": {"base"},
    "kernels": {"base", "simd", "gemm", "core"},
    "runtime": {"base", "core"},
    "bindings": {"base", "core", "runtime"},
}


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def find_imports(path, modules):
    """Return the modules that a file imports anywhere, also in functions and under TYPE_CHECKING."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = ["fastnn", *path.relative_to(PACKAGE).parts][: -node.level] if node.level else []
            source = ".".join([*parents, *filter(None, [node.module])])
            members = [f"{source}.{alias.name}" for alias in node.names]
            names += [name if name.removeprefix("fastnn.") in modules else source for name in members]
    return {
        name.removeprefix("fastnn").removeprefix(".") or "__init__" for name in names if is_internal(name)
    }


def is_internal(name):
    return name.partition(".")[0] == "fastnn"


@pytest.fixture(scope="module")
def imports():
    paths = {get_module_name(path): path for path in [*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.pyi")]}
    return {name: find_imports(path, paths) for name, path in paths.items()}


def test_modules_have_no_import_cycle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("graph.trace") < order.index("training.trainer") < order.index("model")


def test_each_package_imports_only_lower_layers(imports):
    def get_layer_index(module):
        return [*PYTHON_LAYERS, "__init__"].index(module.partition(".")[0])

    upward_imports = [
        (module, dependency)
        for module, dependencies in imports.items()
        for dependency in dependencies
        if get_layer_index(dependency) > get_layer_index(module)
    ]
    assert upward_imports == []


def test_top_level_has_at_most_five_modules():
    assert len([*PACKAGE.glob("*.py"), *PACKAGE.glob("*.pyi")]) <= 5


@pytest.mark.skipif(not CPP.is_dir(), reason="needs the C++ sources")
def test_cpp_directories_include_only_their_dependencies():
    assert {path.name for path in CPP.iterdir()} == CPP_DEPENDENCIES.keys()
    for directory, dependencies in CPP_DEPENDENCIES.items():
        for path in (CPP / directory).rglob("*.*"):
            included = set(re.findall(r'#include "(\w+)/', path.read_text("utf-8")))
            assert included <= {directory, *dependencies}, path
