"""Time fastnn on 1 and 2 MPI ranks, and PyTorch's DistributedDataParallel on 2, with one thread per rank.

python bench/ranks.py resnet20 mlp-wide

The script also estimates, without measuring it, the speedup on more nodes that each equal one such rank.
"""

import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from frameworks import TrainFunction
from networks import Network, create_initial_weights, generate_data
from options import create_parser, select_networks
from worker import FrameworkConfig
from workloads import WORKLOADS

NODE_COUNTS = (4, 16, 64)
# Bandwidth in bits per second and assumed message latency in seconds, for Ethernet and for RDMA.
LINKS = {"10 Gbit/s": (1e10, 30e-6), "100 Gbit/s": (1e11, 3e-6)}
RUN_CONFIGS = {"one rank": (1, "fastnn", "fit"), "two ranks": (2, "fastnn", "fit")}
RUN_CONFIGS |= {variant: (2, "pytorch", variant) for variant in ("eager", "compile")}


def prepare_fastnn_training(network: Network, comm: object) -> TrainFunction:
    from frameworks.fastnn_trainer import create_model_and_data

    model, x, y = create_model_and_data(network)
    options = {"loss": "cross_entropy", "batch_size": network.batch_size, "verbose": False, "comm": comm}
    return lambda epochs: model.fit(x, y, epochs=epochs, **options)["loss"][-1]


def prepare_pytorch_training(
    network: Network, comm: object, variant: str, store_directory: str
) -> TrainFunction:
    import torch

    from frameworks.pytorch_trainer import Trainer

    torch.distributed.init_process_group(
        "gloo", f"file://{store_directory}/store", rank=comm.rank, world_size=comm.size
    )
    trainer = Trainer(network, create_initial_weights(network), variant, rank_count=comm.size)
    return trainer.bind_data(*(array[comm.rank :: comm.size].copy() for array in generate_data(network)))


def run_rank(name: str, framework: str, variant: str, seconds: str, store_directory: str) -> None:
    """Train workload `name` on this rank for about `seconds`. Rank 0 prints the seconds per step."""
    from mpi4py import MPI

    network, comm = WORKLOADS[name], MPI.COMM_WORLD
    train = (
        prepare_fastnn_training(network, comm)
        if framework == "fastnn"
        else prepare_pytorch_training(network, comm, variant, store_directory)
    )

    def measure_epoch_seconds(epochs: int) -> float:
        comm.barrier()
        start_time = time.perf_counter()
        train(epochs)
        return comm.allreduce(time.perf_counter() - start_time, MPI.MAX) / epochs

    measure_epoch_seconds(1)
    epoch_seconds = measure_epoch_seconds(math.ceil(float(seconds) / measure_epoch_seconds(1)))
    if comm.rank == 0:
        print(epoch_seconds / (len(generate_data(network)[0]) // network.batch_size))


def measure_step_seconds(name: str, rank_count: int, framework: str, variant: str, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as store_directory:
        command = [Path(sys.executable).with_name("mpiexec"), "-n", str(rank_count), sys.executable, "-c"]
        command += [
            "import ranks, sys; ranks.run_rank(*sys.argv[1:])",
            name,
            framework,
            variant,
            str(seconds),
            store_directory,
        ]
        environment = FrameworkConfig(framework, variant, thread_count=1).create_environment()
        return float(subprocess.check_output(command, cwd=Path(__file__).parent, env=environment))


def estimate_speedup(
    step_time: float, gradient_bytes: int, node_count: int, bits_per_second: float, latency: float
) -> float:
    """Return the speedup with a full batch per node and no overlap of computation and communication.

    A step has five all-reduces, by recursive halving and doubling. `step_time` and `latency` are in seconds.
    """
    communication_seconds = (
        2 * (node_count - 1) / node_count * 8 * gradient_bytes / bits_per_second
        + 5 * 2 * math.log2(node_count) * latency
    )
    return node_count * step_time / (step_time + communication_seconds)


def main() -> None:
    options, estimate_rows = create_parser(__doc__).parse_args(), []
    print("| Network | 1 rank, ms | 2 ranks, ms | Speedup | PyTorch on 2 ranks, ms | Speedup over PyTorch |")
    print("| --- |" + " ---: |" * 5)
    for network in select_networks(options):
        rounds = [
            [
                measure_step_seconds(network.name, *run_config, options.seconds)
                for run_config in RUN_CONFIGS.values()
            ]
            for _ in range(options.rounds)
        ]
        one_rank_ms, two_rank_ms, *pytorch_ms = (
            1000 * statistics.median(times) for times in zip(*rounds, strict=True)
        )
        print(
            f"| {network.name} | {one_rank_ms:.3g} | {two_rank_ms:.3g} | {one_rank_ms / two_rank_ms:.2f}x | "
            f"{min(pytorch_ms):.3g} | {min(pytorch_ms) / two_rank_ms:.2f}x |",
            flush=True,
        )
        gradient_bytes = sum(array.nbytes for array in create_initial_weights(network).values())
        speedups = [
            estimate_speedup(one_rank_ms / 1000, gradient_bytes, node_count, *link)
            for link in LINKS.values()
            for node_count in NODE_COUNTS
        ]
        estimate_rows.append(
            f"| {network.name} | {gradient_bytes / 1e6:.1f} |"
            + "".join(f" {speedup:.1f}x |" for speedup in speedups)
        )
    columns = [f"{node_count} nodes at {link}" for link in LINKS for node_count in NODE_COUNTS]
    print(f"\nEstimated speedup:\n\n| Network | Gradients, MB | {' | '.join(columns)} |")
    print(f"| --- |{' ---: |' * 7}", *estimate_rows, sep="\n")


if __name__ == "__main__":
    main()
