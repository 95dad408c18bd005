"""The list in cpp/kernels/registry.cpp contains every registration function."""

import re
from pathlib import Path

KERNEL_DIRECTORY = Path(__file__).parents[1] / "cpp" / "kernels"


def test_every_registration_function_is_listed_once():
    definition = re.compile(r"\b(\w+_kernels)\(\s*Registry&[^)]*\)\s*\{")
    defined_names = [
        name
        for path in KERNEL_DIRECTORY.rglob("*.cpp")
        for name in definition.findall(path.read_text("utf-8"))
    ]
    registry = (KERNEL_DIRECTORY / "registry.cpp").read_text("utf-8")
    list_body = re.search(r"registration_functions\{(.*?)\}", registry, re.DOTALL)[1]
    listed_names = re.findall(r"\w+", re.sub(r"//.*", "", list_body))
    assert listed_names
    assert sorted(listed_names) == sorted(defined_names)
