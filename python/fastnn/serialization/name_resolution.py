"""Makes the stored names of stored_names.py resolve to today's classes and functions.

`pickle` imports the stored module, which imports `fastnn` first, and then gets the stored name from it. So a
removed module is importable as an empty one, and a module `__getattr__` returns the names that it has lost.
Modules that `import fastnn` does not load get theirs when they are imported.
"""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..base.config import register_class_importer
from .stored_names import STORED_NAMES

# Called with each class of `STORED_NAMES` and its stored name, once the class is defined.
type ClassCallback = Callable[[type, str], None]


def split_name(qualified_name: str) -> tuple[str, str]:
    """Return the absolute module name and the member name of a key or value of `STORED_NAMES`."""
    module_name, name = qualified_name.split(":")
    return f"fastnn.{module_name}".removesuffix("."), name


def import_member(qualified_name: str) -> object:
    module_name, name = split_name(qualified_name)
    return getattr(importlib.import_module(module_name), name)


class _StoredModuleFinder:
    """A `sys.meta_path` finder for the modules that `STORED_NAMES` mentions. It ignores all others."""

    def __init__(self, on_class: ClassCallback) -> None:
        self._on_class = on_class
        self._aliases: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by stored module
        self._members: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # by today's module
        for key, target in STORED_NAMES.items():
            (stored_module, stored_name), (module_name, name) = split_name(key), split_name(target)
            self._members[module_name].append((name, stored_name))
            if key != target and stored_module != "fastnn":
                self._aliases[stored_module][stored_name] = target
        self._packages = {name.rpartition(".")[0] for name in self._aliases}
        self.module_names = {*self._aliases, *self._members, *self._packages}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.module_names:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None and (name in self._aliases or name in self._packages):
            spec = ModuleSpec(name, None, is_package=name in self._packages)
        if spec is not None:
            spec.loader = _PatchingLoader(spec.loader, self.patch_module)  # type: ignore[assignment]
        return spec

    def patch_module(self, module: ModuleType) -> None:
        """Add the aliases of `module`, and report its classes to `on_class`."""
        namespace = vars(module)
        if aliases := self._aliases.get(module.__name__):
            namespace["__getattr__"] = _create_getattr(module.__name__, aliases, namespace.get("__getattr__"))
        for name, stored_name in self._members.get(module.__name__, ()):
            if isinstance(member := namespace.get(name), type):
                self._on_class(member, stored_name)


class _PatchingLoader:
    """Runs `loader`, which is None for a removed module, and then calls `patch_module`."""

    def __init__(self, loader: Any, patch_module: Callable[[ModuleType], None]) -> None:
        self._loader, self._patch_module = loader, patch_module

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        if self._loader is not None:
            self._loader.exec_module(module)
        self._patch_module(module)

    def __getattr__(self, name: str) -> object:
        """Delegate `get_source`, `get_resource_reader` and the other optional methods."""
        return getattr(object.__getattribute__(self, "_loader"), name)


def _create_getattr(
    module_name: str, aliases: dict[str, str], fallback: Callable[[str], object] | None
) -> Callable[[str], object]:
    def get_attribute(name: str) -> object:
        if name in aliases:
            return import_member(aliases[name])
        if fallback is None:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return fallback(name)

    return get_attribute


def install_stored_names(on_class: ClassCallback) -> None:
    """Patch the modules that are imported already, and install the finder for the others."""
    finder = _StoredModuleFinder(on_class)
    for name in finder.module_names & sys.modules.keys():
        finder.patch_module(sys.modules[name])
    sys.meta_path.insert(0, finder)
    for key, target in STORED_NAMES.items():
        if key.startswith(":"):
            register_class_importer(key[1:], partial(import_member, target))
