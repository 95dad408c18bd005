"""The head, preprocessing and dtypes of ResNet checkpoints, and `top_classes`."""

import json
import struct
from functools import cache

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastnn as nn
from fastnn.data.images import ImageFormat
from tiny import generate_normal, save_and_reload

PHOTO = np.random.default_rng(0).integers(256, size=(70, 101, 3), dtype=np.uint8)
PREPROCESSING = {
    "input_size": [3, 32, 32],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": [0.1, 0.2, 0.3],
    "std": [0.5, 0.6, 0.7],
}


@cache
def create_body_state():
    """Return a ResNet-18 body with timm's names. Its values are exact in bfloat16."""
    generator, state = np.random.default_rng(0), {}

    def add_layers(convolution, normalization, filters, channels, size):
        shape = filters, channels, size, size
        state[f"{convolution}.weight"] = generator.integers(-1, 2, shape, np.int8) / np.float32(32)
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            state[f"{normalization}.{name}"] = np.full(filters, value, np.float32)

    add_layers("conv1", "bn1", 64, 3, 7)
    for stage, (channels, filters) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        for block, index in [(0, 1), (0, 2), (1, 1), (1, 2)]:
            names = f"layer{stage}.{block}.conv{index}", f"layer{stage}.{block}.bn{index}"
            add_layers(*names, filters, channels if (block, index) == (0, 1) else filters, 3)
        if stage > 1:
            add_layers(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", filters, channels, 1)
    return state


def create_head(output_count, name="fc"):
    weight = np.sign(generate_normal(output_count, 512)) / 32
    return {f"{name}.weight": weight, f"{name}.bias": np.arange(output_count, dtype=np.float32)}


def write_checkpoint(directory, tensors, **config):
    safetensors.numpy.save_file(create_body_state() | tensors, directory / "model.safetensors")
    if config:
        (directory / "config.json").write_text(json.dumps({"architecture": "resnet18", **config}))
    return directory


def test_preprocessing_and_head_are_applied_and_saved(tmp_path):
    config = {"pretrained_cfg": PREPROCESSING, "label_names": ["ant", "bee", "cow"]}
    model = save_and_reload(
        nn.models.resnet18(write_checkpoint(tmp_path, create_head(3), **config)), tmp_path
    )
    image = Image.fromarray(PHOTO)
    cropped = np.asarray(image.resize((57, 40), Image.Resampling.BICUBIC))[None, 4:36, 12:44]
    expected = (cropped / 255 - PREPROCESSING["mean"]) / PREPROCESSING["std"]
    assert_allclose(model.predict(image, layer=model.body[0]), expected, atol=0.01)
    assert_array_equal(model.head.state_dict()["weight"], create_head(3)["fc.weight"].T)
    assert model.classes.tolist() == config["label_names"]


@pytest.mark.parametrize(
    ("size", "crop", "resized_size", "top", "left"),
    [((20, 40), True, (50, 35), 8, 5), ((32, 32), False, (40, 40), 4, 4)],
)
def test_crop_fraction_applies_to_rectangular_and_squashed_inputs(size, crop, resized_size, top, left):
    image = Image.fromarray(PHOTO)
    expected = np.asarray(image.resize(resized_size, Image.Resampling.BILINEAR))[top:, left:]
    actual = ImageFormat.create_validated(size, 3, crop, crop_fraction=0.8).read_all([image])[0]
    assert_allclose(actual.astype(int), expected[: size[0], : size[1]], atol=1)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["zebra", "e\u0301lan", "ant"], ["zebra", "\xe9lan", "ant"]),
        (["crane", "crane", "ant"], ["crane (0)", "crane (1)", "ant"]),
        ({"2": "ant", "0": "zebra"}, ["zebra", "1", "ant"]),
    ],
)
def test_class_names_keep_the_order_of_the_outputs(labels, expected, tmp_path):
    head = create_head(3) | {"fc.weight": np.zeros((3, 512), np.float32)}
    model = nn.models.resnet18(write_checkpoint(tmp_path, head, label_names=labels))
    assert [name for name, _ in nn.models.top_classes(model, PHOTO)] == expected[::-1]
    assert model.predict_classes(PHOTO[None]).tolist() == ["ant"]


def test_other_class_count_replaces_the_head_and_its_names(tmp_path):
    model = nn.models.resnet18(write_checkpoint(tmp_path, create_head(2), label_names=["a", "b"]), 5)
    assert (model.predict(PHOTO[None]).shape, model.classes) == ((1, 5), None)


def test_single_logit_after_dropout_is_a_binary_classifier(tmp_path):
    model = nn.models.resnet18(write_checkpoint(tmp_path, create_head(1, "fc.1")))
    expected = 1 / (1 + np.exp(-model.predict(PHOTO[None])[0, 0]))
    assert_allclose(model.predict_proba(PHOTO[None]), [[1 - expected, expected]], atol=1e-6)


def test_multilayer_head_requires_classes(tmp_path):
    write_checkpoint(tmp_path, create_head(512, "fc.0") | create_head(3, "fc.2"))
    with pytest.raises(ValueError, match="pass classes="):
        nn.models.resnet18(tmp_path)
    assert nn.models.resnet18(tmp_path, 3).predict(PHOTO[None]).shape == (1, 3)


@pytest.mark.parametrize(("dtype", "numpy_dtype"), [("F16", "<f2"), ("F64", "<f8"), ("BF16", "<f4")])
def test_every_float_dtype_loads_under_a_wrapper_prefix(dtype, numpy_dtype, tmp_path):
    state, header, data = create_body_state() | create_head(3), {}, bytearray()
    for name, values in state.items():
        converted, start = values.astype(numpy_dtype), len(data)
        data += (converted.view("<u2")[..., 1::2] if dtype == "BF16" else converted).tobytes()
        header[f"module.{name}"] = {"dtype": dtype, "shape": values.shape, "data_offsets": [start, len(data)]}
    encoded = json.dumps(header).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    model = nn.models.resnet18(tmp_path / "a.safetensors")
    assert_array_equal(model.head.state_dict()["weight"], state["fc.weight"].T)
    assert_array_equal(model.body[1].state_dict()["weight"], state["conv1.weight"].transpose(2, 3, 1, 0))


@pytest.mark.parametrize(
    ("function", "config", "message"),
    [
        ("resnet34", {}, r"architecture is resnet18, expected resnet34: call resnet18\(\)"),
        ("resnet18", {"architecture": "resnetblur18"}, "architecture is resnetblur18"),
        ("resnet18", {"global_pool": "max"}, "global_pool='max'"),
        ("resnet18", {"model_args": {"output_stride": 8}}, "output_stride=8"),
        ("resnet18", {"pretrained_cfg": PREPROCESSING | {"crop_mode": "border"}}, "crop_mode.*'border'"),
        ("resnet18", {"label_names": ["a", "b"]}, "2 entries, but the head has 3"),
    ],
)
def test_unsupported_checkpoint_error_names_the_cause(function, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        getattr(nn.models, function)(write_checkpoint(tmp_path, create_head(3), **config))


def test_top_classes_preprocesses_arrays_like_images(tmp_path):
    model = nn.models.resnet18(write_checkpoint(tmp_path, create_head(3), pretrained_cfg=PREPROCESSING))
    gray = PHOTO[..., 0]
    for array in (PHOTO, gray, gray > 99, gray * np.uint16(100), np.dstack([PHOTO, gray])):
        assert nn.models.top_classes(model, array) == nn.models.top_classes(model, Image.fromarray(array))
    assert nn.models.top_classes(model, PHOTO.astype(float)) == nn.models.top_classes(model, PHOTO)
    with pytest.raises(ValueError, match=r"photo has the shape \(3, 70, 101\)"):
        nn.models.top_classes(model, PHOTO.transpose(2, 0, 1))


@pytest.mark.parametrize("activation", [None, nn.Softmax, nn.Sigmoid])
def test_top_classes_ranks_saturated_probabilities_by_logit(activation):
    model = nn.Sequential(nn.Rescale(1.0), *([activation()] if activation else []))
    model._training.set_objective(model._resolve_objective("cross_entropy"))
    ranking = nn.models.top_classes(model, np.array([-900.0, 200, -500, 700, 400]))
    assert [name for name, _ in ranking] == ["3", "4", "1", "2", "0"]
