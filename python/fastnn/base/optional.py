"""Packages that only some features need."""

import importlib
from typing import Any

_PACKAGES = {"PIL": "pillow", "sklearn": "scikit-learn"}


def import_optional(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        root = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != root:
            raise
        package = _PACKAGES.get(root, root)
        raise ModuleNotFoundError(f"{purpose} needs {package}: pip install {package}", name=root) from None
