"""The CPU and memory limits that Linux control groups, such as a container's, set for this process."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the CPU quota in cores, or infinity if there is none."""
    quotas_and_periods = [
        _read_integers(directory, "cpu.max")
        or _read_integers(directory, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for directory in _iter_directories(root, "cpu")
    ]
    return min((pair[0] / pair[1] for pair in quotas_and_periods if len(pair) == 2), default=math.inf)


def read_memory_limit(root: Path = Path("/")) -> float:
    """Return the memory limit in bytes, or infinity if there is none."""
    limits = (
        limit
        for directory in _iter_directories(root, "memory")
        for limit in _read_integers(directory, "memory.max", "memory.limit_in_bytes")
    )
    return min(limits, default=math.inf)


def _iter_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of the process's cgroup and its ancestors. A container may have only the root."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists no controllers
            path = PurePosixPath(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / ancestor for ancestor in (path, *path.parents))


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in the files, without "max" and -1, which mean no limit."""
    tokens = (token for name in file_names for token in _read_text(directory / name).split())
    return [int(token) for token in tokens if token.isdigit()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
