"""Tests that the documentation's examples run, and that its signatures and links are correct."""

import doctest
import importlib
import inspect
import re
from annotationlib import Format
from pathlib import Path

import numpy as np
import pytest

import fastnn as nn
from dependencies import import_onnxruntime

ROOT = Path(__file__).parent.parent
PACKAGE = Path(nn.__file__).parent
REFERENCE = ROOT / "docs" / "reference.md"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_PAGES = [page for page in PAGES if "```python" in page.read_text("utf-8")]
DOCTEST_MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if " >>> " in path.read_text("utf-8")
]


def load_mock_mnist(root=None):
    """Return 200 bundled digits per split in MNIST's shape and range, so that no example downloads data."""
    padding = (0, 0), (2, 2), (2, 2), (0, 0)
    return [
        (np.pad(x[:200].repeat(3, 1).repeat(3, 2) * 15, padding), y[:200]) for x, y in nn.datasets.digits()
    ]


def parse_signatures(markdown):
    """Return the signatures in the first column of the tables in `markdown`, by name.

    In a cell such as "`Conv1D`, `Conv2D(filters)`", a bare name has the signature that follows it.
    """
    signatures = {}
    for cell in re.findall(r"^\| (`.*?) \|", markdown, re.MULTILINE):
        names = []
        for name, parameters in re.findall(r"`(\w+)(\(.*?\))?`", cell):
            names.append(name)
            if parameters:
                function = eval(f"lambda {parameters[1:-1]}: None", {})
                signatures |= dict.fromkeys(names, inspect.signature(function))
                names = []
    return signatures


def get_unannotated_signature(function):
    """Return the signature of `function` without annotations and without `self`."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty)
            for parameter in parameters
            if parameter.name != "self"
        ]
    )


def format_signatures(signatures):
    """Return `signatures` as strings, whose comparison includes the order of keyword-only parameters."""
    return {name: str(signature) for name, signature in signatures.items()}


@pytest.fixture(scope="module")
def reference_sections():
    """The text of the reference before the heading "Ops", and the text after it."""
    return REFERENCE.read_text("utf-8").split("\n## Ops\n")


@pytest.mark.parametrize("module", DOCTEST_MODULES)
def test_doctests_pass(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted > results.failed == 0


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_python_blocks_of_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mnist", "fashion_mnist"):
        monkeypatch.setattr(nn.datasets, name, load_mock_mnist)
    blocks = PYTHON_BLOCK.findall(page.read_text("utf-8"))
    assert blocks
    if any("import onnxruntime" in block for block in blocks):
        import_onnxruntime()
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "example"})


def test_reference_lists_every_public_name():
    text = REFERENCE.read_text("utf-8")
    methods = [name for name in dir(nn.Model) if not name.startswith("_")]
    missing = [
        name for name in (*nn.__all__, *nn.ops.__all__, *methods) if not re.search(rf"[`.]{name}\b", text)
    ]
    assert not missing


def test_reference_gives_the_exact_signature_of_every_op(reference_sections):
    documented = parse_signatures(reference_sections[1])
    actual = {name: get_unannotated_signature(getattr(nn.ops, name)) for name in nn.ops.__all__}
    assert format_signatures(documented) == format_signatures(actual)


def test_reference_signatures_of_classes_functions_and_methods_are_exact(reference_sections):
    documented = parse_signatures(reference_sections[0])
    assert {"Conv1D", "Conv2D", "Adam", "fit", "load"} <= documented.keys()
    actual = {
        name: get_unannotated_signature(getattr(nn if name in nn.__all__ else nn.Model, name))
        for name in documented
    }
    assert format_signatures(documented) == format_signatures(actual)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_anchor_links_point_to_existing_headings(page):
    for file_name, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text("utf-8")):
        target = page.parent / file_name if file_name else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
