"""Time the estimators, data loaders and exporters against the usual baselines, on small and large inputs.

python bench/ecosystem.py --data DIR [keyword ...]     # only the rows whose label contains a keyword

DIR contains adult/, fashion-mnist/ and tinyshakespeare/. The baselines use their default thread counts.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.signal
import soundfile
import torch
from PIL import Image
from sklearn import neural_network
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fastnn as nn
from call_pairs import Comparison, run_comparisons

type Split = tuple[np.ndarray, np.ndarray]  # inputs and labels


def load_adult(directory: Path) -> list[tuple[pd.DataFrame, np.ndarray]]:
    tables = [
        pd.read_csv(
            next(directory.glob(f"adult.{split}*")),
            header=None,
            skiprows=int(split == "test"),
            na_values=" ?",
        )
        for split in ("data", "test")
    ]
    return [
        (table.iloc[:, :-1].rename(columns=str), table.iloc[:, -1].str.contains(">").to_numpy())
        for table in tables
    ]


def create_column_transformer() -> ColumnTransformer:
    numeric_transformer = (
        make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
        make_column_selector(dtype_include="number"),
    )
    return make_column_transformer(
        numeric_transformer,
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_exclude="number"),
        ),
    )


def create_estimator_comparisons(data_directory: Path, _: Path) -> Iterator[Comparison]:
    def fit_and_score(estimator_class: type, train: Split, test: Split, **options: object) -> float:
        return estimator_class(random_state=0, **options).fit(*train).score(*test)

    tables = load_adult(data_directory / "adult")
    encoder = create_column_transformer().fit(tables[0][0])
    datasets = {
        "digits": [(x.reshape(-1, 64) / 16, y) for x, y in nn.datasets.digits()],
        "Adult": [(encoder.transform(frame), y) for frame, y in tables],
        "Fashion-MNIST": [
            (x.reshape(-1, 784) / 255, y)
            for x, y in nn.datasets.fashion_mnist(data_directory / "fashion-mnist")
        ],
    }
    estimator_classes = nn.sklearn.MLPClassifier, neural_network.MLPClassifier
    for name, splits in datasets.items():
        yield (
            f"MLPClassifier, {name}",
            "scikit-learn",
            *(partial(fit_and_score, estimator_class, *splits) for estimator_class in estimator_classes),
        )
    yield (
        "MLPClassifier with lbfgs, digits",
        "scikit-learn",
        *(
            partial(fit_and_score, estimator_class, *datasets["digits"], solver="lbfgs")
            for estimator_class in estimator_classes
        ),
    )
    for name, sample_count in (("digits", 1), ("Fashion-MNIST", 10_000)):
        x = datasets[name][1][0][:sample_count]
        classifiers = [
            estimator_class(max_iter=1).fit(*datasets[name][1]) for estimator_class in estimator_classes
        ]
        yield (
            f"predict_proba, {sample_count:,} sample{'s' * (sample_count > 1)} of {name}",
            "scikit-learn",
            *(partial(classifier.predict_proba, x) for classifier in classifiers),
        )
        yield (
            f"BernoulliRBM, {name}",
            "scikit-learn",
            *(
                partial(module.BernoulliRBM(n_iter=2).fit, datasets[name][1][0])
                for module in (nn.sklearn, neural_network)
            ),
        )


def create_table_comparisons(data_directory: Path, _: Path) -> Iterator[Comparison]:
    def fit_encoder(frame: pd.DataFrame) -> None:
        nn.Sequential(nn.TableEncoder(), nn.Dense(1)).fit(frame, np.zeros(len(frame)), loss="mse", epochs=0)

    full_table = load_adult(data_directory / "adult")[0][0]
    for frame in (full_table[:200], pd.concat([full_table] * 10)):
        yield (
            f"TableEncoder, {len(frame):,} rows",
            "ColumnTransformer",
            partial(fit_encoder, frame),
            partial(create_column_transformer().fit_transform, frame),
        )


def create_text_comparisons(data_directory: Path, _: Path) -> Iterator[Comparison]:
    paragraphs = next((data_directory / "tinyshakespeare").glob("*.txt")).read_text().split("\n\n")
    for texts in (paragraphs[:50], paragraphs * 5):
        yield (
            f"Vocabulary, {len(texts):,} texts",
            "CountVectorizer",
            lambda texts=texts: nn.Vocabulary.of_words(texts).encode(texts),
            partial(CountVectorizer(token_pattern=r"\w+|\S").fit_transform, texts),
        )


def create_window_comparisons(*_: Path) -> Iterator[Comparison]:
    def fit_model(*training_data: object) -> None:
        nn.Sequential(nn.Conv1D(8, 5), nn.GlobalMaxPool(), nn.Dense(1)).fit(
            *training_data, loss="mse", batch_size=128, verbose=False
        )

    for time_step_count in (1000, 200_000):
        x = np.random.default_rng(0).random((time_step_count, 8), np.float32)
        yield (
            f"an epoch on windows, {time_step_count:,} time steps",
            "fastnn on copied windows",
            lambda x=x: fit_model(nn.datasets.windows(x, x[:, 0], length=48)),
            lambda x=x: fit_model(
                np.stack([x[index : index + 48] for index in range(len(x) - 48)]), x[48:, 0]
            ),
        )


def create_image_comparisons(_: Path, temporary_directory: Path) -> Iterator[Comparison]:
    class ImageDataset(torch.utils.data.Dataset):
        def __init__(self, paths: list[str], image_size: int) -> None:
            self.paths, self.image_size = paths, image_size

        def __len__(self) -> int:
            return len(self.paths)

        def __getitem__(self, index: int) -> np.ndarray:
            return np.array(
                Image.open(self.paths[index])
                .convert("RGB")
                .resize((self.image_size,) * 2, Image.Resampling.BILINEAR)
            )

    photo, model = Image.fromarray(load_sample_image("china.jpg")), nn.Sequential(nn.GlobalAvgPool())
    for size, image_size, file_count in (((32, 32), 32, 5000), ((2000, 1500), 224, 100)):
        (directory := temporary_directory / str(image_size) / "a").mkdir(parents=True)
        photo.resize(size).save(directory / "0.jpg")
        for index in range(1, file_count):
            (directory / f"{index}.jpg").hardlink_to(directory / "0.jpg")
        dataset = nn.datasets.ImageFolder(directory.parent, size=image_size, cache=False)
        loader = torch.utils.data.DataLoader(
            ImageDataset(dataset.paths, image_size), 32, num_workers=2, multiprocessing_context="fork"
        )
        yield (
            f"ImageFolder, {file_count:,} images of {size[0]}x{size[1]}",
            "a DataLoader with two workers",
            partial(model.predict, dataset),
            partial(list, loader),
        )


def create_audio_comparisons(_: Path, temporary_directory: Path) -> Iterator[Comparison]:
    def compute_log_mel_with_scipy(paths: list[Path]) -> None:
        for path in paths:
            np.log(
                filter_bank
                @ scipy.signal.spectrogram(
                    *soundfile.read(path, dtype="float32"), "hann", 400, 240, 512, False
                )[2]
                + 1e-10
            )

    filter_bank = np.random.default_rng(0).random((40, 257), np.float32)
    for seconds, file_count in ((1, 100), (600, 1)):
        soundfile.write(
            path := temporary_directory / f"{seconds}.wav",
            np.random.default_rng(0).normal(0, 0.1, 16000 * seconds),
            16000,
        )
        yield (
            f"log_mel, {file_count} recording{'s' * (file_count > 1)} of {seconds} s",
            "SciPy's spectrogram",
            partial(nn.datasets.log_mel, [path] * file_count, highest=8000),
            partial(compute_log_mel_with_scipy, [path] * file_count),
        )


def create_export_comparisons(_: Path, temporary_directory: Path) -> Iterator[Comparison]:
    for width, depth in ((8, 1), (256, 30)):
        fastnn_model = nn.Sequential(
            *(
                layer
                for _ in range(depth)
                for layer in (nn.Conv2D(width, 3, padding=1), nn.BatchNorm(), nn.ReLU())
            )
        )
        torch_model = torch.nn.Sequential(
            *(
                layer
                for _ in range(depth)
                for layer in (
                    torch.nn.Conv2d(width, width, 3, padding=1),
                    torch.nn.BatchNorm2d(width),
                    torch.nn.ReLU(),
                )
            )
        )
        nn.load_torch_weights(fastnn_model, torch_model, input_shape=(8, 8, width))
        export_with_torch = partial(
            torch.onnx.export,
            torch_model.eval(),
            torch.zeros(1, width, 8, 8),
            temporary_directory / "torch.onnx",
            dynamo=False,
        )
        yield (
            f"export_onnx, {3 * depth} layers",
            "torch.onnx.export",
            partial(nn.export_onnx, fastnn_model, temporary_directory / "fastnn.onnx"),
            export_with_torch,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keywords", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    factories = (
        create_estimator_comparisons,
        create_table_comparisons,
        create_text_comparisons,
        create_window_comparisons,
        create_image_comparisons,
        create_audio_comparisons,
        create_export_comparisons,
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_comparisons(
            (
                comparison
                for factory in factories
                for comparison in factory(options.data, Path(temporary_directory))
            ),
            options.keywords,
        )


if __name__ == "__main__":
    main()
