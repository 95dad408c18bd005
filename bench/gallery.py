"""Run the scripts in examples/ on real data, and read their metrics from their global variables."""

import atexit
import runpy
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from results import MetricResult

EXAMPLES_DIRECTORY = Path(__file__).resolve().parent.parent / "examples"
# The dataset subdirectory of each example, or an empty string if it needs none.
DATA_SUBDIRECTORIES = {
    "lenet": "mnist",
    "cats-dogs": "cifar10_jpeg",
    "cifar": "cifar10_jpeg",
    "tabular": "adult",
    "forecast": "",
    "text-cnn": "mr",
    "sentiment": "mr",
    "char-lstm": "tinyshakespeare",
    "gpt": "tinyshakespeare",
    "speech": "fsdd",
    "segmentation": "camvid",
    "captions": "fashion-mnist",
    "style": "",
    "dqn": "",
    "depth": "cifar10_jpeg",
}


def run_example(name: str, *arguments: object) -> dict[str, Any]:
    """Run examples/`name`.py with the command-line `arguments`, and return its global variables."""
    with patch.object(sys, "argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")


@cache
def extract_archive(directory: Path) -> Path:
    """Return `directory`, or if it has a .tar.gz file, a temporary extraction that is deleted at exit."""
    archive = next(directory.glob("*.tar.gz"), None)
    if archive is None:
        return directory
    atexit.register(shutil.rmtree, output_directory := tempfile.mkdtemp())
    shutil.unpack_archive(archive, output_directory)
    return Path(output_directory)


def run_lenet(data_directory: Path) -> Iterator[MetricResult]:
    yield MetricResult("lenet, % error", run_example("lenet", data_directory)["error"], 0.95, max_value=0.95)


def run_cats_dogs(data_directory: Path) -> Iterator[MetricResult]:
    variables = run_example("cats_dogs", extract_archive(data_directory))
    yield MetricResult("cats-dogs from scratch, % accuracy", variables["scratch_accuracy"], min_value=84)
    yield MetricResult(
        "cats-dogs pretrained, % accuracy",
        variables["pretrained_accuracy"],
        min_value=variables["scratch_accuracy"],
    )


def run_cifar(data_directory: Path) -> Iterator[MetricResult]:
    start_time = time.perf_counter()
    yield MetricResult(
        "cifar, % accuracy",
        run_example("cifar", extract_archive(data_directory))["accuracy"],
        91.25,
        min_value=85,
    )
    yield MetricResult("cifar, minutes", (time.perf_counter() - start_time) / 60, max_value=20)


def run_tabular(data_directory: Path) -> Iterator[MetricResult]:
    yield MetricResult(
        "tabular, ROC AUC", run_example("tabular", data_directory)["roc_aucs"]["fastnn"], min_value=0.9
    )


def run_forecast(_: Path) -> Iterator[MetricResult]:
    errors = run_example("forecast")["errors"]
    for name in ("LSTM", "CNN"):
        yield MetricResult(
            f"forecast with the {name}, mean absolute error", errors[name], max_value=errors["seasonal naive"]
        )


def run_text_cnn(data_directory: Path) -> Iterator[MetricResult]:
    yield MetricResult(
        "text-cnn, % accuracy", run_example("text_cnn", data_directory)["accuracy"], 76.1, min_value=75
    )


def run_char_lstm(data_directory: Path) -> Iterator[MetricResult]:
    yield MetricResult(
        "char-lstm, nats per character",
        run_example("char_lstm", data_directory / "input.txt")["loss"],
        max_value=1.53,
    )


def run_sentiment(data_directory: Path) -> Iterator[MetricResult]:
    accuracy = run_example("sentiment", data_directory)["accuracy"]
    yield MetricResult("sentiment, % accuracy", accuracy, min_value=81)


def run_gpt(data_directory: Path) -> Iterator[MetricResult]:
    loss = run_example("gpt", data_directory / "input.txt")["loss"]
    yield MetricResult("gpt, nats per character", loss, max_value=1.53)


def run_speech(data_directory: Path) -> Iterator[MetricResult]:
    variables = run_example("speech", extract_archive(data_directory) / "recordings")
    yield MetricResult("speech, % accuracy on single digits", variables["accuracy"], min_value=98)
    yield MetricResult("speech, % digit error rate on sequences", variables["digit_error_rate"], max_value=5)


def run_segmentation(data_directory: Path) -> Iterator[MetricResult]:
    scores = run_example("segmentation", data_directory / "camvid.npz")["scores"]
    yield MetricResult("segmentation, % pixel accuracy", 100 * scores["accuracy"], min_value=81)


def run_captions(data_directory: Path) -> Iterator[MetricResult]:
    run_example("scenes", data_directory)
    yield MetricResult(
        "captions, % exact match", run_example("captions", "scenes")["exact_match"], min_value=70
    )


def run_style(_: Path) -> Iterator[MetricResult]:
    from sklearn.datasets import load_sample_images

    start_time = time.perf_counter()
    run_example("style", *load_sample_images().filenames)
    yield MetricResult("style, seconds", time.perf_counter() - start_time, max_value=120)


def run_dqn(_: Path) -> Iterator[MetricResult]:
    yield MetricResult("dqn, mean reward on CartPole", run_example("dqn")["mean_reward"], min_value=475)


def run_depth(data_directory: Path) -> Iterator[MetricResult]:
    ratios = run_example("depth", extract_archive(data_directory))["gradient_norm_ratios"]
    yield MetricResult(
        "depth, first-to-last gradient norm ratio with sigmoids", ratios["sigmoid"], max_value=1e-6
    )
    yield MetricResult("depth, first-to-last gradient norm ratio with ReLU", ratios["ReLU"], min_value=0.01)
