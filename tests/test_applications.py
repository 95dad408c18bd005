"""Tests that each application in examples/ trains successfully on a small synthetic dataset."""

import runpy
import struct
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import fastnn as nn
import gallery


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    """A function that runs an example in a temporary directory and returns its global variables."""
    monkeypatch.chdir(tmp_path)
    resnet18 = nn.models.resnet18
    monkeypatch.setattr(
        nn.models, "resnet18", lambda _, *arguments: resnet18(None, *arguments, seed=0)
    )  # no download
    yield gallery.run_example
    plt.close("all")


def load_saved_model(name, *class_names):
    variables = runpy.run_path(str(gallery.EXAMPLES_DIRECTORY / f"{name}.py"))
    return nn.load(f"{name}.safetensors", custom=[variables[class_name] for class_name in class_names])


def write_idx_files(repeats=1, class_count=10):
    """Write the bundled digits as IDX files with MNIST's image size and file names."""
    for split, (x, y) in zip(("train", "t10k"), nn.datasets.digits(), strict=True):
        indices = np.flatnonzero(y < class_count)[
            : 40 if split == "t10k" and class_count < 10 else None
        ].repeat(2 * repeats)
        pixels = np.pad(x[indices, ..., 0].repeat(3, 1).repeat(3, 2) * 15, ((0, 0), (2, 2), (2, 2)))
        for name, array in (("images-idx3", pixels), ("labels-idx1", y[indices].astype(np.uint8))):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            Path(f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


def write_cat_and_dog_images(rng):
    """Write noise images that are dark for class cat and bright for class dog."""
    for split, image_count in (("train", 128), ("test", 10)):
        for name, min_brightness in (("cat", 0), ("dog", 150)):
            Path(split, name).mkdir(parents=True)
            for index in range(image_count):
                pixels = rng.integers(min_brightness, min_brightness + 100, (8, 8, 3), np.uint8)
                Image.fromarray(pixels).save(f"{split}/{name}/{index}.png")


def test_lenet_learns_digits_and_saves_model(run_example):
    write_idx_files()
    assert run_example("lenet", ".", "--epochs", 4)["error"] < 15
    assert nn.load("lenet.safetensors").epochs_trained == 4


def test_wgan_critic_separates_real_from_generated_images(run_example):
    write_idx_files()
    distances = run_example("wgan", ".", "--steps", 6)["distances"]
    assert distances[-1] > distances[0] + 1
    assert Path("wgan.png").is_file()


def test_cats_dogs_trains_both_classifiers(run_example, rng):
    write_cat_and_dog_images(rng)
    variables = run_example("cats_dogs", ".", "--epochs", 3, "--size", 16)
    assert min(variables["scratch_accuracy"], variables["pretrained_accuracy"]) > 85


def test_cifar_classifies_image_directory(run_example, rng):
    write_cat_and_dog_images(rng)
    assert run_example("cifar", ".", "--epochs", 6)["accuracy"] > 85


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_tabular_reaches_high_roc_auc(run_example, rng):
    for name, header, label_suffix in (("adult.data", "", ""), ("adult.test", "|title\n", ".")):
        ages, jobs = rng.integers(20, 70, 1000), rng.choice(["a", "b", "?"], 1000)
        lines = (
            f"{age}, {job}, {'1, ' * 12}{'>50K' if age > 45 and job != 'b' else '<=50K'}{label_suffix}\n"
            for age, job in zip(ages, jobs, strict=True)
        )
        Path(name).write_text(header + "".join(lines))
    assert run_example("tabular", ".")["roc_aucs"]["fastnn"] > 0.95


def test_forecast_outperforms_seasonal_naive_baseline(run_example):
    months = np.arange(240)
    pd.Series(months / 5 + np.sin(months * np.pi / 6), pd.date_range("2000", periods=240, freq="MS")).to_csv(
        "x.csv"
    )
    errors = run_example("forecast", "x.csv")["errors"]
    assert errors["seasonal naive"] == pytest.approx(2.4)
    assert max(errors["LSTM"], errors["CNN"]) < 0.3


def test_text_cnn_classifies_sentences_and_reloads(run_example, rng):
    for label, word in (("pos", "très bon"), ("neg", "dull")):
        lines = [" ".join([*rng.choice(list("abcdef"), rng.integers(6)), word]) for _ in range(100)]
        Path(f"rt-polarity.{label}").write_text("\n".join(lines) + "\n", "latin-1")
    assert run_example("text_cnn", ".", "--folds", 2)["accuracy"] > 95
    assert load_saved_model("text_cnn", "SentenceCNN").predict_classes("a très bon") == "pos"


@pytest.mark.parametrize("token_arguments", [[], ["--words"]])
def test_char_lstm_generates_training_phrase(run_example, token_arguments, capsys):
    Path("x.txt").write_text("the rain falls on my roof . " * 3000)
    assert run_example("char_lstm", "x.txt", "--units", 32, *token_arguments)["loss"] < 0.2
    assert "rain falls on my roof" in capsys.readouterr().out


def test_speech_classifies_and_transcribes_tones(run_example, rng):
    for digit in range(3):
        for recording_index in range(25):
            time = np.arange(rng.integers(800, 1200)) / 8000
            tone = np.sin(2 * np.pi * 700 * (digit + 1) * time) * np.hanning(len(time)) / 2
            soundfile.write(f"{digit}_a_{recording_index}.wav", tone + rng.normal(0, 0.01, len(time)), 8000)
    variables = run_example("speech", ".", "--strings", 200)
    assert variables["accuracy"] > 95
    assert variables["digit_error_rate"] < 10


def test_segmentation_labels_pixels_and_reloads(run_example, rng):
    arrays = {}
    for split in ("train", "val", "test"):
        masks = rng.choice([0, 1, 2, 11], (32, 3, 4)).repeat(6, 1).repeat(5, 2)
        arrays |= {f"x_{split}": (255 * np.eye(12, 3)[masks]).astype(np.uint8), f"y_{split}": masks}
    np.savez("x.npz", **arrays)
    assert run_example("segmentation", "x.npz")["scores"]["accuracy"] > 0.95
    assert load_saved_model("segmentation", "UNet").evaluate(arrays["x_test"], masks)["accuracy"] > 0.95


def test_captions_match_references_and_model_reloads(run_example):
    write_idx_files(repeats=2, class_count=2)
    run_example("scenes", ".")
    assert run_example("captions", "scenes", "--epochs", 10)["exact_match"] > 80
    assert "above" in load_saved_model("captions", "Captioner", "Decoder").decoder.words.tokens


def test_style_halves_gram_matrix_distance(run_example, rng):
    """A linear gradient image acquires the texture of a noise image, even with an untrained network."""
    Image.linear_gradient("L").save("content.png")
    Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save("noise.png")
    variables = run_example("style", "content.png", "noise.png", "--size", 64, "--steps", 100)
    compute_gram_matrix, target = variables["compute_gram_matrix"], variables["style_features"][1]
    initial_distance, final_distance = (
        variables["compute_relative_distance"](
            compute_gram_matrix(variables["extract_features"](image)[1], target),
            compute_gram_matrix(target, target),
        )
        for image in (variables["content"], variables["pyramid"].predict(variables["whitened_content"]))
    )
    assert final_distance < initial_distance / 2
    assert variables["losses"][-1] < variables["losses"][0]


def test_depth_shows_vanishing_gradient_with_sigmoid(run_example, rng):
    write_cat_and_dog_images(rng)
    variables = run_example("depth", ".", "--epochs", 3)
    assert (
        variables["gradient_norm_ratios"]["sigmoid"] < 1e-6 < 0.01 < variables["gradient_norm_ratios"]["ReLU"]
    )
    assert variables["accuracies"]["sigmoid"] < 20 < 85 < variables["accuracies"]["residual"]
    assert variables["accuracies"]["CNN"] > 85
