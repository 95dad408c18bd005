"""Train networks on real data, print each metric with its published value, and check its thresholds.

python bench/accuracy.py --data DIR [name ...]

DIR has one subdirectory per dataset, as listed in docs/gallery.md. The exit status is 1 if a check fails.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import fastnn as nn
import gallery
from papers import PaperExperiments
from results import MetricResult


@dataclass(frozen=True)
class TrainingConfig:
    create_layers: Callable[[], list[nn.Layer]]
    sample_shape: tuple[int, ...]
    epochs: int
    batch_size: int
    min_accuracy: float


def _create_cnn_layers() -> list[nn.Layer]:
    stages = [(nn.Conv2D(filters, 3, padding="same"), nn.ReLU(), nn.MaxPool2D(2)) for filters in (32, 64)]
    return [*stages[0], *stages[1], nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dense(10)]


def _create_mlp_layers() -> list[nn.Layer]:
    return [nn.Dense(256), nn.ReLU(), nn.Dense(128), nn.ReLU(), nn.Dense(10)]


TRAINING_CONFIGS = {
    "mlp": TrainingConfig(_create_mlp_layers, (784,), epochs=10, batch_size=128, min_accuracy=0.875),
    "cnn": TrainingConfig(_create_cnn_layers, (28, 28, 1), epochs=5, batch_size=64, min_accuracy=0.905),
    "lstm": TrainingConfig(
        lambda: [nn.LSTM(128), nn.Dense(10)], (28, 28), epochs=5, batch_size=64, min_accuracy=0.855
    ),
}


PAPER_EXPERIMENTS = ("pretrained", "dbn", "autoencoder", "few-labels")
DATA_SUBDIRECTORIES = (
    dict.fromkeys(TRAINING_CONFIGS, "fashion-mnist")
    | dict.fromkeys(PAPER_EXPERIMENTS, "mnist")
    | gallery.DATA_SUBDIRECTORIES
)


def run_fashion_mnist(name: str, data_directory: Path, seed: int, precision: str) -> Iterator[MetricResult]:
    config = TRAINING_CONFIGS[name]
    (x, y), test_data = (
        (x.reshape(-1, *config.sample_shape), y)
        for x, y in nn.datasets.fashion_mnist(data_directory / "fashion-mnist")
    )
    model = nn.Sequential(nn.Rescale(1 / 255), *config.create_layers(), seed=seed)
    model.fit(
        x,
        y,
        loss="cross_entropy",
        epochs=config.epochs,
        batch_size=config.batch_size,
        precision=precision,
        verbose=False,
    )
    accuracy = model.evaluate(*test_data, metrics=["accuracy"], precision=precision)["accuracy"]
    yield MetricResult(f"{name} on Fashion-MNIST, test accuracy", accuracy, min_value=config.min_accuracy)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="name", help=f"any of {(available_names := list(DATA_SUBDIRECTORIES))}"
    )
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument(
        "--output", type=Path, default="build/gallery", help="directory for the examples' output files"
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed; the examples set their own")
    parser.add_argument("--precision", default="float32", help="precision of the Fashion-MNIST runs")
    parser.add_argument("--validate", action="store_true", help="evaluate MNIST on held-out training images")
    options = parser.parse_args()
    if unknown_names := set(options.names) - set(available_names):
        parser.error(f"'names' contains {sorted(unknown_names)}, expected any of {available_names}")
    if not options.names:  # run every benchmark whose dataset is present
        available_names = [
            name for name in available_names if (options.data / DATA_SUBDIRECTORIES[name]).is_dir()
        ]
        print(f"{options.data} has the data for {available_names}")
    get_experiments = cache(partial(PaperExperiments, options.data, options.seed, options.validate))
    has_failure = not available_names
    options.output.mkdir(parents=True, exist_ok=True)
    os.chdir(options.output)
    for name in options.names or available_names:
        start_time, function_name = time.perf_counter(), "run_" + name.replace("-", "_")
        if name in TRAINING_CONFIGS:
            results = run_fashion_mnist(name, options.data, options.seed, options.precision)
        elif name in PAPER_EXPERIMENTS:
            results = getattr(get_experiments(), function_name)()
        else:
            results = getattr(gallery, function_name)(options.data / DATA_SUBDIRECTORIES[name])
        for result in results:
            print(f"{result}  ({time.perf_counter() - start_time:.0f} s)", flush=True)
            has_failure |= not result.is_within_thresholds
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
