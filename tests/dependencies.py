"""Imports the test dependencies that some supported Python lacks."""

import importlib
import sys

import pytest


def import_onnxruntime():
    """Skip the calling test where onnxruntime cannot be installed. Elsewhere its absence is a failure."""
    if sys.version_info[:2] == (3, 15):
        return pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    return importlib.import_module("onnxruntime")
