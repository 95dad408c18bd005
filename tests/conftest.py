import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastnn as nn
import op_coverage
from fastnn.graph.compile import install_pipeline
from fastnn.graph.rewrite import add_verification
from fastnn.passes.pipeline import PIPELINE

install_pipeline([*map(add_verification, PIPELINE), op_coverage.RECORDING_PASS])

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1500)
settings.load_profile("seeded")

if nn._native.is_sanitized:  # no padding after a parameter, so that overruns are detected
    nn.graph.parameter.allocate_aligned = lambda shape: np.zeros(shape, np.float32)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the random tests at their full counts")


def pytest_configure(config):
    config.pluginmanager.register(op_coverage)
    if config.option.thorough:
        settings.load_profile("thorough")


@pytest.fixture
def select_count(request):
    """A function that returns its `full` argument under --thorough, and `quick` otherwise."""
    return lambda quick, full: full if request.config.option.thorough else quick


@pytest.fixture(autouse=True)
def thread_count_guard():
    thread_count = nn.runtime_info()["threads"]
    yield
    nn.set_num_threads(thread_count)
