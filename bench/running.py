"""Measure import time, Ctrl-C latency, and the slowdowns from oversubscription and denormal inputs."""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import numpy as np

import fastnn as nn
from frameworks.fastnn_trainer import create_model_and_data
from workloads import WORKLOADS

MEASUREMENT_SECONDS = 2.0


def measure_import_milliseconds() -> float:
    script = "import time, numpy; t = time.perf_counter(); import fastnn; print(time.perf_counter() - t)"
    with TemporaryDirectory() as cache_directory:  # for bytecode, as in an installed package
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache_directory}
        return 1000 * statistics.median(
            float(subprocess.check_output([sys.executable, "-c", script], env=environment)) for _ in range(9)
        )


def create_call(name: str, method_name: str) -> Callable[[], object]:
    model, x, y = create_model_and_data(WORKLOADS[name])
    batch_size = WORKLOADS[name].batch_size
    if method_name == "predict":
        return lambda: model.predict(x[:batch_size])
    return lambda: model.fit(x, y, loss="cross_entropy", batch_size=batch_size, verbose=False)


def measure_call_seconds(
    name: str, method_name: str, thread_count: int | None, warm_up_deadline: float
) -> float:
    """Warm up until `warm_up_deadline`, then return the mean seconds per call, which includes stalls."""
    if thread_count:
        nn.set_num_threads(thread_count)
    call = create_call(name, method_name)
    while call() is not None and time.time() < warm_up_deadline:
        pass
    start_time, call_count = time.time(), 0
    while time.time() < start_time + MEASUREMENT_SECONDS:
        call()
        call_count += 1
    return (time.time() - start_time) / call_count


def measure_default_thread_slowdown(name: str, method_name: str, process_count: int) -> float:
    """Return the time with the default thread count relative to one thread, in `process_count` processes."""
    times = []
    for thread_count in (None, 1):
        with get_context("spawn").Pool(process_count) as pool:
            times.append(
                statistics.mean(
                    pool.starmap(
                        measure_call_seconds,
                        [(name, method_name, thread_count, time.time() + 1.5)] * process_count,
                        1,
                    )
                )
            )
    return times[0] / times[1]


def measure_interrupt_milliseconds(name: str) -> float:
    call, latencies = create_call(name, "fit"), []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for delay in np.linspace(0.2, 0.4, 10):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        signal_time = time.perf_counter() + delay
        with suppress(KeyboardInterrupt):
            while True:
                call()
        latencies.append(time.perf_counter() - signal_time)
    return 1000 * max(latencies)


def measure_denormal_slowdown() -> float:
    model, x, y = create_model_and_data(WORKLOADS["mlp"])
    times = []
    # The first run warms up. At 1e-20 products are denormal, and at 1e-39 the inputs themselves are.
    for scale in (1, 1, 1e-20, 1e-39):
        scaled, start_time = x * np.float32(scale), time.perf_counter()
        model.fit(scaled, y, loss="cross_entropy", batch_size=128, epochs=30, verbose=False)
        times.append(time.perf_counter() - start_time)
    return max(times[2:]) / times[1]


def main() -> None:
    print(f"import fastnn, with NumPy already imported: {measure_import_milliseconds():.0f} ms")
    for name in ("mlp-tiny", "vgg"):
        print(f"maximum Ctrl-C latency, in {name}: {measure_interrupt_milliseconds(name):.0f} ms")
    print(f"epoch time on denormal inputs, relative to normal inputs: {measure_denormal_slowdown():.2f}x")
    comparison = "with the default thread count, relative to one thread"
    ratio = measure_default_thread_slowdown("mlp-tiny", "fit", 1)
    print(f"time of a single process {comparison}, mlp-tiny fit: {ratio:.2f}x")
    for name, method_name in (("mlp", "fit"), ("cnn", "fit"), ("lstm", "fit"), ("mlp", "predict")):
        ratio = measure_default_thread_slowdown(name, method_name, len(os.sched_getaffinity(0)))
        print(f"time of one process per core {comparison} each, {name} {method_name}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
