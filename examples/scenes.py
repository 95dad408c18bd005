"""Generate data for captions.py: pairs of Fashion-MNIST items (Zalando Research), captioned by position."""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="the Fashion-MNIST directory; if omitted, the data is downloaded")
parser.add_argument("--output", type=Path, default="scenes")
options = parser.parse_args()

CLASS_NAMES = [
    "a top",
    "trousers",
    "a pullover",
    "a dress",
    "a coat",
    "a sandal",
    "a shirt",
    "a sneaker",
    "a bag",
    "a boot",
]
rng = np.random.default_rng(0)
for split, (x, y) in zip(("train", "test"), nn.datasets.fashion_mnist(options.data), strict=True):
    (options.output / split).mkdir(parents=True, exist_ok=True)
    captions = [("file", "caption")]
    for index, pair in enumerate(rng.permutation(len(x)).reshape(-1, 2)):
        scene, is_horizontal, offset = np.zeros((56, 56), np.uint8), rng.integers(2), 28 * rng.integers(2)
        if is_horizontal:
            scene[offset : offset + 28] = np.hstack(x[pair, ..., 0])
        else:
            scene[:, offset : offset + 28] = np.vstack(x[pair, ..., 0])
        Image.fromarray(scene).save(options.output / split / f"{index}.png")
        first, second = (CLASS_NAMES[label] for label in y[pair])
        captions.append((f"{index}.png", f"{first} {'left of' if is_horizontal else 'above'} {second}"))
    with (options.output / split / "captions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(captions)
