"""Process-wide settings of the native runtime."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .. import _native
from . import cgroups
from .arguments import validate_integer

# Threads in excess of a CPU quota would exhaust it by spinning, and then all be throttled.
_CPU_QUOTA = min(cgroups.read_cpu_quota(), 2**20)
_native.limit_default_threads(math.floor(_CPU_QUOTA + 0.5))
_soft_limits = (resource.getrlimit(name)[0] for name in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
_native.limit_memory(
    int(
        min(
            cgroups.read_memory_limit(),
            2**62,
            *(limit for limit in _soft_limits if limit != resource.RLIM_INFINITY),
        )
    )
)


def set_num_threads(threads: int) -> None:
    """Use at most `threads` threads in later calls. Results do not depend on the thread count."""
    _native.set_threading(validate_integer("threads", threads), False)


def runtime_info() -> dict[str, str | int]:
    """Return the instruction set in use, and the maximum thread count of a call within OpenMP's limits.

    The environment variable `FASTNN_ISA` (`baseline`, `avx2` or `avx512`) caps the instruction set.
    """
    return {"isa": _native.isa, "threads": _native.get_thread_count()}


def get_usable_cores() -> set[int]:
    """Return the cores that the threads of a call may run on."""
    # When OpenMP binds threads, it narrows the affinity of the calling thread to one entry of OMP_PLACES.
    return _native.get_bound_cores() or get_thread_affinity()


def get_thread_affinity() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


@contextmanager
def limit_threads(core_count: float, process_count: int) -> Iterator[None]:
    """Limit the default thread count to `core_count`, and to the CPU quota divided by `process_count`."""
    _native.limit_default_threads(math.floor(min(core_count + 1e-6, _CPU_QUOTA / process_count + 0.5)))
    try:
        yield
    finally:
        _native.limit_default_threads(math.floor(_CPU_QUOTA + 0.5))
