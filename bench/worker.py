"""A worker process that runs one task with one framework configuration, and its controller (Linux only)."""

import importlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Protocol

from frameworks import TrainFunction
from networks import Network, create_initial_weights, generate_data

VERIFIED_STEP_COUNT = 3


class VariantFailedError(Exception):
    """A peer framework's variant timed out or crashed."""


@dataclass(frozen=True)
class FrameworkConfig:
    """A framework and the settings with which it is timed. `variant` is its execution mode."""

    framework: str
    variant: str
    thread_count: int
    isa: str | None = None
    precision: str = "float32"

    def __str__(self) -> str:
        return f"{self.name} {self.variant}"

    @property
    def name(self) -> str:
        return self.framework if self.precision == "float32" else f"{self.framework} {self.precision}"

    def create_environment(self) -> dict[str, str]:
        variables = dict(os.environ, KERAS_BACKEND="tensorflow", JAX_PLATFORMS="cpu")
        # TensorFlow disables oneDNN on some CPUs, although it speeds up convolutions there too.
        variables["TF_ENABLE_ONEDNN_OPTS"] = "1"
        for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            variables.pop(name, None)
        for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            variables[name] = str(self.thread_count)
        if self.framework != "fastnn":
            # Peers allocate in every step, so prevent malloc from releasing those pages to the system.
            for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
                variables[name] = str(2**31 - 1)
        if self.isa:
            variables["FASTNN_ISA"] = variables["ATEN_CPU_CAPABILITY"] = self.isa
            # With a shared cache, torch.compile reuses code for another ISA and computes wrong results.
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(Path(tempfile.gettempdir(), f"inductor-{self.isa}"))
            for name in ("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"):
                variables[name] = self.isa.upper()
        return variables


# The framework version, the batch count per epoch, the function to verify and the function to time.
type PreparedTask = tuple[str, int, TrainFunction, TrainFunction]


class Task(Protocol):
    """A workload other than training a `Network`."""

    @property
    def name(self) -> str: ...

    def prepare_functions(self, config: FrameworkConfig) -> PreparedTask: ...


@dataclass(frozen=True)
class WorkerInfo:
    version: str
    batch_count: int


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_megabytes: float


class Worker:
    """A subprocess that is suspended between requests, so that its spinning threads slow no other worker."""

    def __init__(self, config: FrameworkConfig, task: Network | Task) -> None:
        self.label = f"{config} on {task.name}"
        self.is_peer = config.framework != "fastnn"
        self.connection, child_connection = Pipe()
        self.log_file = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in close)
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"import worker; worker.serve_requests({child_connection.fileno()})"],
                cwd=Path(__file__).parent,
                env=config.create_environment(),
                pass_fds=[child_connection.fileno()],
                stdout=self.log_file,
                stderr=self.log_file,
            )
        self.connection.send((config, task))

    def wait_until_ready(self) -> WorkerInfo:
        """Wait until the model is built. The process then runs its initial steps."""
        return self._receive_message(timeout=None)

    def receive_initial_losses(self, timeout: float | None) -> list[float]:
        return self._receive_and_suspend(timeout)

    def run_epochs(self, epoch_count: int, timeout: float | None = None) -> Timing:
        with suppress(BrokenPipeError):  # _receive_message reports why the process exited.
            self.connection.send(epoch_count)
        self.process.send_signal(signal.SIGCONT)
        return self._receive_and_suspend(timeout)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.log_file.close()

    def _receive_message(self, timeout: float | None) -> Any:
        try:
            if not self.connection.poll(timeout):
                raise VariantFailedError
            return self.connection.recv()
        except EOFError, ConnectionResetError:
            exit_status = self.process.wait()
            self.log_file.seek(0)
            if exit_status < 0 and self.is_peer:
                print(f"{self.label} crashed with signal {-exit_status} and is skipped", file=sys.stderr)
                raise VariantFailedError from None
            raise SystemExit(
                f"{self.log_file.read()}\n{self.label} exited unexpectedly with status {exit_status}"
            ) from None

    def _receive_and_suspend(self, timeout: float | None) -> Any:
        try:
            return self._receive_message(timeout)
        finally:
            self.process.send_signal(signal.SIGSTOP)


def read_peak_megabytes() -> float:
    # Unlike getrusage, VmHWM excludes the parent's memory at the time of the fork.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _prepare_training(network: Network, config: FrameworkConfig) -> PreparedTask:
    """Build `network`. The verified function trains on one batch, and the timed function on all."""
    module = importlib.import_module(f"frameworks.{config.framework}_trainer")
    precision_options = {} if config.precision == "float32" else {"precision": config.precision}
    trainer = module.Trainer(network, create_initial_weights(network), config.variant, **precision_options)
    x, y = generate_data(network)
    train_on_batch = trainer.bind_data(x[: network.batch_size], y[: network.batch_size])
    return module.VERSION, len(x) // network.batch_size, train_on_batch, trainer.bind_data(x, y)


def serve_requests(file_descriptor: int) -> None:
    connection = Connection(file_descriptor)
    config, task = connection.recv()
    # XLA has no thread setting: it uses the cores in the affinity mask.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: config.thread_count])
    version, batch_count, train_on_batch, train = (
        _prepare_training(task, config) if isinstance(task, Network) else task.prepare_functions(config)
    )
    connection.send(WorkerInfo(version, batch_count))
    connection.send([train_on_batch(1) for _ in range(VERIFIED_STEP_COUNT)])
    while True:
        epoch_count = connection.recv()
        start_time = time.perf_counter()
        train(epoch_count)
        connection.send(Timing(time.perf_counter() - start_time, read_peak_megabytes()))
