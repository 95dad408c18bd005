"""Masks keep their class indices and pair with their images, and both image data sets take a transform."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import fastnn as nn
from fastnn.datasets import ImageFolder, SegmentationDataset, load_mask
from tiny import fit_quietly

COLORS = np.array([[200, 10, 10], [0, 0, 0], [10, 10, 200]], np.uint8)
MASKS = np.random.default_rng(0).integers(3, size=(10, 4, 6), dtype=np.uint8)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def create_palette_image(mask):
    image = Image.fromarray(mask)
    image.putpalette(COLORS.tobytes())
    return image


@pytest.fixture
def directories(tmp_path):
    """Images whose colors are those of their palette masks. The two kinds of names sort differently."""
    for index, mask in enumerate(MASKS):
        name = f"part{index // 5}/a{'.1' * index}"
        save_image(COLORS[mask], tmp_path / "images" / f"{name}.bmp")
        save_image(create_palette_image(mask), tmp_path / "masks" / f"{name}.PNG", transparency=0)
    return tmp_path / "images", tmp_path / "masks"


def test_each_image_has_its_own_palette_indices(directories):
    dataset = SegmentationDataset(*directories, size=(4, 6))
    training, test = pickle.loads(pickle.dumps(dataset)).split(0.3)
    assert (len(training), len(test), sorted(training.paths + test.paths)) == (7, 3, sorted(dataset.paths))
    for image, mask in (*dataset, *training, *test):
        assert_array_equal(image, COLORS[mask], strict=True)
    assert {mask.tobytes() for _, mask in dataset} == {mask.tobytes() for mask in MASKS}


@pytest.mark.parametrize("cache", [False, True])
def test_model_learns_from_augmented_pairs_and_predicts_files(directories, cache):
    dataset = SegmentationDataset(*directories, size=(4, 6), cache=cache)
    model = nn.Sequential(nn.RandomFlip(), nn.Normalize(), nn.Dense(3), seed=0)
    fit_quietly(
        model, dataset, None, optimizer=nn.Adam(0.3), epochs=15, validation=0.2, class_weight="balanced"
    )
    assert_array_equal(model.predict_classes(dataset.paths), load_mask(dataset.mask_paths, size=(4, 6)))


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (MASKS[0] * 127, "gray.png"),
        (MASKS[0] > 0, "binary.png"),
        (MASKS[0].astype(np.uint16) * 30_000, "wide.png"),
        (MASKS[0].astype(np.int32) - 1, "signed.tif"),
        (MASKS[0].astype(np.float32), "float.tif"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_resizing_keeps_the_stored_integers(tmp_path, mask, name):
    path = save_image(mask, tmp_path / name)
    assert_array_equal(load_mask(path, size=(12, 12)), mask.repeat(3, 0).repeat(2, 1))
    assert_array_equal(load_mask([path], size=(4, 2)), [mask[:, 1::3]])
    assert_array_equal(load_mask(path, size=4, crop=True), mask[:, 1:5])


def test_colors_map_to_their_indices():
    mask = MASKS[0]
    for image in (Image.fromarray(COLORS[mask]), create_palette_image(mask)):
        assert_array_equal(load_mask(image, size=(4, 6), colors=COLORS[::-1]), 2 - mask)
    assert_array_equal(load_mask(Image.fromarray(mask * 127), size=(4, 6), colors=[0, 127, 254]), mask)
    assert_array_equal(load_mask(Image.fromarray(mask).convert("RGB"), size=(4, 6)), mask)


@pytest.mark.parametrize(
    ("pixels", "name", "colors", "message"),
    [
        (COLORS[None], "a.png", None, r"a.png: it has the color \(200, 10, 10\), expected palette indices"),
        (COLORS[None], "a.png", COLORS[:2], r"color \(10, 10, 200\), which is not in colors"),
        (MASKS[0], "a.jpg", None, "a.jpg: it is a JPEG"),
        (np.full((2, 2), 0.5, np.float32), "a.tif", None, "it has the value 0.5, expected integers"),
        (MASKS[0], "a.png", [0, (0, 0, 0)], "colors must have a distinct color for each class"),
        (MASKS[0], "a.png", [0, 256], "each of colors must be an integer from 0 to 255.* got 256"),
    ],
)
def test_mask_without_exact_classes_is_rejected(tmp_path, pixels, name, colors, message):
    with pytest.raises(ValueError, match=message):
        load_mask(save_image(pixels, tmp_path / name), size=2, colors=colors)


def test_suffix_and_names_select_files(tmp_path):
    for name in ("a", "b", "unlabeled"):
        save_image(COLORS[MASKS[0]], tmp_path / f"{name}.jpg")
    for name in ("a", "b"):
        save_image(MASKS[0], tmp_path / f"{name}_mask.png")
    options = {"size": 2, "mask_suffix": "_mask"}
    dataset = SegmentationDataset(tmp_path, tmp_path, names=["b", "a"], **options)
    assert dataset.mask_paths == [str(tmp_path / name) for name in ("b_mask.png", "a_mask.png")]
    with pytest.raises(ValueError, match=r"has no file for 1 of 3 names, such as \['unlabeled_mask'\]"):
        SegmentationDataset(tmp_path, tmp_path, **options)
    with pytest.raises(ValueError, match="pass a mask_suffix"):
        SegmentationDataset(tmp_path, tmp_path, size=2)
    save_image(MASKS[0], tmp_path / "a_mask.bmp")
    with pytest.raises(ValueError, match=r"a_mask\.png'\] for one name"):
        SegmentationDataset(tmp_path, tmp_path, names=["a"], **options)


def test_mask_must_have_the_aspect_ratio_of_the_oriented_image(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save_image(np.zeros((20, 31), np.uint8), tmp_path / "a.jpg", exif=exif)
    save_image(np.zeros((15, 10), np.uint8), tmp_path / "a_mask.png")
    dataset = SegmentationDataset(tmp_path, tmp_path, size=2, mask_suffix="_mask", cache=False)
    assert dataset[0][1].shape == (2, 2)
    save_image(np.zeros((20, 31), np.uint8), tmp_path / "a_mask.png")
    with pytest.raises(
        ValueError, match=r"has the size \(20, 31\), expected the aspect ratio of the size \(31, 20\)"
    ):
        dataset[0]


def test_pair_transform_runs_at_every_read_and_keeps_the_cache(directories):
    def transpose_pair(image, mask):
        mask += 1
        return image.swapaxes(0, 1), mask.T

    dataset = SegmentationDataset(*directories, size=(4, 6), transform=transpose_pair)
    for image, mask in (dataset[0], dataset[0]):
        assert_array_equal(image, COLORS[mask - 1].reshape(6, 4, 3))
    dataset.transform = lambda image, _: image
    with pytest.raises(TypeError, match=r"transform must return \(image, mask\), got a ndarray"):
        dataset[0]


def test_image_folder_transform_applies_wherever_the_data_set_is_read(directories):
    def invert_image(image):
        return np.subtract(255, image, out=image)[:2] / 255

    plain, dataset = (ImageFolder(directories[0], size=4, transform=item) for item in (None, invert_image))
    expected = np.array([(255 - image[:2]) / 255 for image, _ in plain])
    model = nn.Sequential(nn.Flatten(), nn.Dense(2), seed=0)
    fit_quietly(model, dataset, None, epochs=2)
    assert_array_equal([image for image, _ in dataset], expected)
    assert_array_equal(model.predict(dataset), model.predict(expected))
    with pytest.raises(TypeError, match="apply any transform of the data set"):
        model.predict(dataset.paths)


def test_invalid_transform_is_rejected(directories):
    with pytest.raises(TypeError, match="transform must be a function or None, got 'flip'"):
        ImageFolder(directories[0], size=4, transform="flip")
    with pytest.raises(TypeError, match=r"transform must return an array, got None for .*\.bmp"):
        ImageFolder(directories[0], size=4, transform=lambda _: None)[0]
    heights = iter(range(1, 99))
    dataset = ImageFolder(directories[0], size=4, transform=lambda image: image[: next(heights)])
    with pytest.raises(
        ValueError, match=r"transform returned the shape \(2, 4, 3\) for .* expected \(1, 4, 3\)"
    ):
        nn.Sequential(nn.Flatten()).predict(dataset)
