"""Compute an upper bound on the speedup with more threads than this machine has.

python bench/bound.py vgg resnet20 --threads 16 64

Each network is partitioned into tasks for the given thread count, and the tasks are timed on one core. A
parallel phase of n tasks on t threads is modeled as ceil(n / t) / n of its measured time plus a
synchronization cost, and serial code as its full time. The model includes redundant work in finer tasks,
and ignores memory contention.
"""

import argparse
import contextlib
import io
import math
import os

os.environ["OMP_THREAD_LIMIT"] = "1"  # read when OpenMP loads

import fastnn as nn
from fastnn.training.profile import KernelTime
from frameworks.fastnn_trainer import create_model_and_data
from networks import Network
from workloads import WORKLOADS

SYNCHRONIZATION_SECONDS = 2e-6
ROUND_COUNT = 3


def estimate_kernel_seconds(call: KernelTime) -> float:
    serial_seconds = call.seconds - sum(seconds for _, _, seconds in call.phases)
    return serial_seconds + sum(
        seconds * math.ceil(task_count / thread_count) / task_count + SYNCHRONIZATION_SECONDS
        for task_count, thread_count, seconds in call.phases
    )


def estimate_kernel_times(network: Network, thread_count: int) -> list[tuple[float, str]]:
    """Return each kernel call's minimum modeled seconds over `ROUND_COUNT` profiles, and its name."""
    nn.set_num_threads(thread_count)
    model, x, y = create_model_and_data(network)
    with contextlib.redirect_stdout(io.StringIO()):
        profiles = [
            model.profile(x, y, loss="cross_entropy", batch_size=network.batch_size)
            for _ in range(ROUND_COUNT)
        ]
    return [
        (min(map(estimate_kernel_seconds, calls)), f"{calls[0].layer} {calls[0].kernel}")
        for calls in zip(*profiles, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--worst", type=int, default=0, help="number of worst-scaling kernel calls to list")
    options = parser.parse_args()
    print(
        "| Network |",
        " | ".join(f"{thread_count} threads, computed" for thread_count in options.threads),
        "|",
    )
    print("| --- |", " ---: |" * len(options.threads))
    for name in options.names:
        serial_kernels, *parallel_runs = (
            estimate_kernel_times(WORKLOADS[name], thread_count) for thread_count in (1, *options.threads)
        )
        bounds = [
            sum(seconds for seconds, _ in serial_kernels) / sum(seconds for seconds, _ in kernels)
            for kernels in parallel_runs
        ]
        print(f"| {name} |", " | ".join(f"{bound:.1f}x" for bound in bounds), "|", flush=True)
        overheads = [
            (seconds - serial_seconds / options.threads[0], serial_seconds / seconds, kernel_name)
            for (serial_seconds, _), (seconds, kernel_name) in zip(
                serial_kernels, parallel_runs[0], strict=True
            )
        ]
        for overhead_seconds, bound, kernel_name in sorted(overheads, reverse=True)[: options.worst]:
            print(f"    {kernel_name}: {bound:.1f}x, {overhead_seconds * 1e3:.3f} ms above linear scaling")


if __name__ == "__main__":
    main()
