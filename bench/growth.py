"""Print how an epoch's time and memory grow with ten times the batch size, sample count or sequence length.

python bench/growth.py cnn char-lstm

Each value is the ratio of the scaled run to the base run, so linear growth is 10. Memory is the increase in a
new process's peak resident size from just before the first `fit`, when the data and weights already exist.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from frameworks.fastnn_trainer import create_model_and_data
from networks import GRU, LSTM, Network
from worker import read_peak_megabytes
from workloads import WORKLOADS

BASE_BATCH_COUNT = 2


def measure_epoch(network: Network, batch_count: int) -> np.ndarray:
    """Return the minimum seconds of three epochs of `batch_count` batches, and the peak increase in MB."""
    model, *arrays = create_model_and_data(network)
    x, y = (np.resize(array, (batch_count * network.batch_size, *array.shape[1:])) for array in arrays)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the current resident size
    initial_megabytes, seconds = read_peak_megabytes(), []
    for _ in range(3):
        start_time = time.perf_counter()
        model.fit(x, y, loss="cross_entropy", batch_size=network.batch_size, verbose=False)
        seconds.append(time.perf_counter() - start_time)
    return np.array([min(seconds), read_peak_megabytes() - initial_megabytes])


def measure_in_subprocess(network: Network, batch_count: int = BASE_BATCH_COUNT) -> np.ndarray:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_epoch, network, batch_count).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["cnn", "resnet20", "char-lstm"])
    print("| Network | Increased tenfold | Time | Memory |\n| --- | --- | ---: | ---: |")
    for name in parser.parse_args().names:
        network = WORKLOADS[name]
        scaled_cases = {
            "batch size": (replace(network, batch_size=10 * network.batch_size),),
            "sample count": (network, 10 * BASE_BATCH_COUNT),
        }
        if any(isinstance(layer, LSTM | GRU) for layer in network.layers):
            length, *feature_shape = network.input_shape
            scaled_cases["sequence length"] = (replace(network, input_shape=(10 * length, *feature_shape)),)
        base_cost = measure_in_subprocess(network)
        for dimension, arguments in scaled_cases.items():
            time_ratio, memory_ratio = measure_in_subprocess(*arguments) / base_cost
            print(f"| {name} | {dimension} | {time_ratio:.1f}x | {memory_ratio:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
