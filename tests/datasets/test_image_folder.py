import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastnn as nn
from fastnn.datasets import ImageFolder, load_image
from processes import LOW_THREAD_VARIABLES, MEMORY_LIMIT_PREAMBLE, evaluate_script
from tiny import assert_same_weights, create_fitted_model, save_and_reload

# Dark on the left, and light on the right.
GRAY = np.repeat([[40, 200]], 16, axis=0).repeat(12, axis=1).astype(np.uint8)
IMAGE = Image.fromarray(GRAY)


def create_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    return IMAGE.rotate(90, expand=True), {"exif": exif}


def create_transparent_image():
    return Image.merge("LA", [Image.new("L", IMAGE.size, 0), Image.fromarray(255 - GRAY)]), {}


FILES = {
    "gray.png": (IMAGE, {}),
    "color.JPG": (IMAGE.convert("RGB"), {"quality": 100}),
    "rotated.jpg": (create_rotated_image()[0], create_rotated_image()[1] | {"quality": 100}),
    "rotated.png": create_rotated_image(),
    "rotated.tif": create_rotated_image(),
    "palette.gif": (IMAGE.convert("RGB").quantize(4), {}),
    "alpha.png": create_transparent_image(),
    "color alpha.webp": (create_transparent_image()[0].convert("RGBA"), {"lossless": True}),
    "cmyk.jpg": (IMAGE.convert("RGB").convert("CMYK"), {"quality": 100}),
    "16_bit.png": (Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
    "16_bit.tiff": (Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
    "16_bit.pgm": (Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_file_format_decodes_to_the_same_pixels(name, channels, tmp_path):
    (tmp_path / "a").mkdir()
    FILES[name][0].save(tmp_path / "a" / name, **FILES[name][1])
    image, label = ImageFolder(tmp_path, size=GRAY.shape, channels=channels)[0]
    assert (image.dtype, label) == (np.uint8, 0)
    assert_allclose(image, GRAY[..., None].repeat(channels, 2), atol=3)


def test_image_is_resized_or_center_cropped(tmp_path):
    Image.fromarray(np.repeat([[0, 100, 100, 200]], 40, axis=0).repeat(40, axis=1).astype(np.uint8)).save(
        tmp_path / "a.png"
    )
    assert load_image(tmp_path / "a.png", size=(5, 20))[0, [0, 10, -1], 0].tolist() == [0, 100, 200]
    assert (load_image(tmp_path / "a.png", size=5, crop=True) == 100).all()


@pytest.fixture
def photo_directory(tmp_path):
    """Red noise images of class "dog" and blue ones of class "cat", among files that must be ignored."""
    for index in range(30):
        class_name = "dog" if index % 3 else "cat"
        (directory := tmp_path / "photos" / class_name / ("more" if index > 20 else "")).mkdir(
            parents=True, exist_ok=True
        )
        pixels = np.random.default_rng(index).integers(100, size=(60 + index, 70, 3)) + np.roll(
            [150, 0, 0], 2 * (class_name == "cat")
        )
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    for name in (
        "dog/._1.png",
        "dog/Thumbs.db",
        "dog/.old/1.png",
        ".ipynb_checkpoints/1.png",
        "__MACOSX/1.png",
        "notes/a.txt",
        "1.png",
    ):
        (tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "photos" / name).write_text("no image")
    (tmp_path / "photos" / "dog" / "more" / "again").symlink_to(tmp_path / "photos" / "dog")
    return tmp_path / "photos"


def create_small_model():
    return nn.Sequential(nn.Rescale(1 / 255), nn.GlobalAvgPool(), nn.Dense(2), seed=0)


def test_hidden_and_non_image_files_are_ignored_and_split_is_stratified(photo_directory):
    data = ImageFolder(photo_directory, size=4)
    assert (len(data), data.classes, np.bincount(data.labels).tolist()) == (30, ["cat", "dog"], [10, 20])
    training, validation = data.split(0.2)
    assert sorted(training.paths + validation.paths) == data.paths
    assert np.bincount(validation.labels).tolist() == [2, 4]
    assert_array_equal(validation[-1][0], load_image(validation.paths[-1], size=4))


@pytest.mark.parametrize("cache", [True, False])
def test_training_matches_arrays_and_predict_accepts_files(cache, photo_directory, tmp_path):
    data = ImageFolder(photo_directory, size=(6, 5), cache=cache)
    x, y = map(np.array, zip(*data, strict=True))
    options = {
        "optimizer": nn.Adam(0.3),
        "epochs": 10,
        "validation": 0.2,
        "class_weight": "balanced",
        "batch_size": 8,
    }
    model = save_and_reload(create_fitted_model(data, None, create_small_model(), **options), tmp_path)
    assert_same_weights(model, create_fitted_model(x, y, create_small_model(), **options))
    assert model.predict_classes(data.paths[0]).tolist() == ["cat"]
    assert_array_equal(model.predict(data.paths), model.predict(x))
    with Image.open(data.paths[-1]) as image:
        assert nn.models.top_classes(model, image, 1)[0][0] == "dog"
    (photo_directory / "cat").rename(photo_directory / ".cat")
    assert model.evaluate(ImageFolder(photo_directory, size=(6, 5)), metrics=["accuracy"])["accuracy"] == 1


@pytest.mark.parametrize(
    "corrupt", [lambda content: b"", lambda content: content[:2000]], ids=["empty", "truncated"]
)
def test_corrupt_image_error_names_the_file(corrupt, photo_directory):
    (file := photo_directory / "dog" / "7.png").write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(ValueError, match=r"cannot read the image .*dog/7\.png"):
        create_fitted_model(ImageFolder(photo_directory, size=4), None, create_small_model())


def test_data_set_larger_than_memory_trains(tmp_path):
    for class_name in "ab":
        (tmp_path / class_name).mkdir()
        Image.new("RGB", (150, 150), "white" if class_name == "a" else "black").save(
            tmp_path / class_name / "0.bmp"
        )
        for index in range(1, 3500):
            (tmp_path / class_name / f"{index}.bmp").hardlink_to(tmp_path / class_name / "0.bmp")
    script = """
import sys
model = nn.Sequential(nn.Rescale(1 / 255), nn.GlobalAvgPool(), nn.Dense(2))
data = nn.datasets.ImageFolder(sys.argv[1], size=150)
print(model.fit(data, loss="cross_entropy", optimizer=nn.Adam(0.1), metrics=["accuracy"])["accuracy"][0])
"""
    assert (
        evaluate_script(MEMORY_LIMIT_PREAMBLE.format(400 * 10**6) + script, tmp_path, **LOW_THREAD_VARIABLES)
        > 0.9
    )


def test_arrays_are_rejected():
    with pytest.raises(TypeError, match="got a ndarray"):
        load_image(GRAY, size=4)


def write_images(root, directories):
    for directory in directories.split():
        (root / directory).mkdir(parents=True)
        IMAGE.save(root / directory / "0.pnm")


@pytest.mark.parametrize(
    "directories",
    [
        "train/cat",
        "seg_train/cat seg_train/dog",
        "seg_train/seg_train/cat seg_test/seg_test/cat seg_pred/seg_pred",
        "train2017 val2017",
        "TrainingSet/cat TestSet/cat",
        "train/cat test/cat unlabeled",
        "training_images/cat my-validation/cat",
        "fold_0/cat fold_1/cat",
    ],
)
def test_split_directories_are_rejected_unless_named_as_classes(directories, tmp_path):
    write_images(tmp_path, directories)
    with pytest.raises(ValueError, match="splits of a data set"):
        ImageFolder(tmp_path, size=4)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert ImageFolder(tmp_path, size=4, classes=names).classes == names


@pytest.mark.parametrize(
    "directories",
    [
        "car train test_tube",
        "bullet_train/day freight_train/day",
        "valid invalid",
        "cat/train cat/test dog/train dog/test",
        "fold_1 fold_2",
    ],
)
def test_classes_may_contain_split_words(directories, tmp_path):
    write_images(tmp_path, directories)
    assert ImageFolder(tmp_path, size=4).classes == sorted(path.name for path in tmp_path.iterdir())


def test_class_names_are_normalized_before_sorting_and_selection(tmp_path):
    write_images(tmp_path, "e\u0301clair/a \xe9clair/b flan")
    data = ImageFolder(tmp_path, size=4)
    assert (data.classes, data.labels.tolist()) == (["flan", "\xe9clair"], [0, 1, 1])
    assert len(ImageFolder(tmp_path, size=4, classes=["e\u0301clair"])) == 2


@pytest.mark.parametrize("container", [tuple, iter, np.array, pd.Series, pl.Series])
def test_load_image_accepts_any_collection_of_paths(container, photo_directory):
    paths = ImageFolder(photo_directory, size=4).paths[:3]
    assert_array_equal(load_image(container(paths), size=4), [load_image(path, size=4) for path in paths])


def test_classes_selects_subdirectories_and_load_image_reads_their_paths(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        IMAGE.save(tmp_path / name / "1.png")
    subset = ImageFolder(tmp_path, size=4, classes=["c", "a"])
    assert (subset.classes, subset.labels.tolist()) == (["a", "c"], [0, 1])
    assert_array_equal(load_image(subset.paths, size=4), [image for image, _ in subset])
    with pytest.raises(ValueError, match=r"no images of the classes \['d'\]"):
        ImageFolder(tmp_path, size=4, classes=["a", "d"])
