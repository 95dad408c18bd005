"""ViT checkpoints: their outputs, preprocessing and labels, and fine-tuning."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from safetensors.numpy import save_file

import fastnn as nn
from fastnn.models import ImageClassifier

CONFIG = {
    "model_type": "vit",
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "hidden_act": "relu",
    "image_size": [8, 12],
    "patch_size": 4,
    "id2label": {"0": "dog", "1": "crane", "2": "ant", "3": "crane"},
}
SORTED_ORDER = [2, 1, 3, 0]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 12, 3), np.uint8)


def create_tensors():
    block = {f"attention.{name}": (8, 8) for name in ("attention.query", "attention.key", "attention.value")}
    block |= {"attention.output.dense": (8, 8), "intermediate.dense": (12, 8), "output.dense": (8, 12)}
    block |= {"layernorm_before": (8,), "layernorm_after": (8,)}
    modules = {f"vit.encoder.layer.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    modules |= {
        "vit.embeddings.patch_embeddings.projection": (8, 3, 4, 4),
        "vit.layernorm": (8,),
        "classifier": (4, 8),
    }
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes |= {"vit.embeddings.cls_token": (1, 1, 8), "vit.embeddings.position_embeddings": (1, 7, 8)}
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}


TENSORS = create_tensors()


def load_model(directory, config=None, processor=None, tensors=TENSORS, **options):
    (directory / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    (directory / "preprocessor_config.json").write_text(json.dumps(processor or {}))
    save_file(tensors, directory / "model.safetensors")
    return ImageClassifier.from_pretrained(directory, seed=0, **options)


def compute_logits(images):
    """Return the logits of normalized `images` in float64, in the order of the sorted labels."""

    def apply_module(name, x):
        weight, bias = TENSORS[f"{name}.weight"], TENSORS[f"{name}.bias"]
        if weight.ndim > 1:
            return x @ weight.reshape(len(weight), -1).T + bias
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * weight + bias

    patches = images.reshape(-1, 2, 4, 3, 4, 3).transpose(0, 1, 3, 5, 2, 4).reshape(-1, 6, 48)
    x = apply_module("vit.embeddings.patch_embeddings.projection", patches)
    x = np.concatenate([TENSORS["vit.embeddings.cls_token"].repeat(len(x), 0), x], 1)
    x += TENSORS["vit.embeddings.position_embeddings"]
    for block in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        h = apply_module(f"{block}.layernorm_before", x)
        query, key, value = (
            apply_module(f"{block}.attention.attention.{name}", h).reshape(-1, 7, 2, 4)
            for name in ("query", "key", "value")
        )
        weights = np.exp(np.einsum("nqhd,nkhd->nhqk", query, key) / 2)
        heads = np.einsum("nhqk,nkhd->nqhd", weights / weights.sum(-1, keepdims=True), value)
        x += apply_module(f"{block}.attention.output.dense", heads.reshape(x.shape))
        h = apply_module(f"{block}.intermediate.dense", apply_module(f"{block}.layernorm_after", x))
        x += apply_module(f"{block}.output.dense", h.clip(min=0))
    return apply_module("classifier", apply_module("vit.layernorm", x[:, 0]))[:, SORTED_ORDER]


@pytest.mark.parametrize(
    ("processor", "images"),
    [
        ({"size": {"height": 8, "width": 12}}, PIXELS / 127.5 - 1),
        ({"image_mean": [0.2, 0.4, 0.6], "image_std": 0.3}, (PIXELS / 255 - [0.2, 0.4, 0.6]) / 0.3),
        ({"do_normalize": False, "rescale_factor": 0.01}, PIXELS * 0.01),
        ({"do_rescale": False, "image_mean": 100, "image_std": 50}, PIXELS / 50 - 2),
    ],
)
def test_logits_match_reference(processor, images, tmp_path):
    assert_allclose(load_model(tmp_path, None, processor).predict(PIXELS), compute_logits(images), atol=2e-5)


def test_labels_are_sorted_and_distinct(tmp_path):
    model = load_model(tmp_path)
    assert model.classes.tolist() == ["ant", "crane (1)", "crane (3)", "dog"]
    expected = model.classes[compute_logits(PIXELS / 127.5 - 1).argmax(-1)]
    assert_array_equal(model.predict_classes(PIXELS), expected)
    assert nn.models.top_classes(model, PIXELS[0])[0][0] == expected[0]
    assert_allclose(model.predict_proba(PIXELS).sum(-1), 1, rtol=1e-5)


@pytest.mark.parametrize("resample", [2, 3])
def test_file_is_resized_at_full_resolution_also_after_saving(resample, tmp_path):
    Image.fromarray(np.tile(PIXELS[0], (20, 9, 1))).save(path := tmp_path / "photo.jpg")
    with Image.open(path) as image:
        pixels = np.asarray(image.resize((12, 8), resample))
    model = load_model(tmp_path, None, {"resample": resample})
    model.save(tmp_path / "saved")
    for replica in (model, nn.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(replica.predict([path]), model.predict(pixels[None]))
        assert_array_equal(replica.classes, model.classes)


@pytest.mark.parametrize("has_lora", [False, True])
def test_new_head_trains_without_loss_argument(has_lora, tmp_path):
    model, labels = load_model(tmp_path, classes=2), ["no", "yes"] * 3
    if has_lora:
        model.add_lora(rank=2)
    model.fit(PIXELS, labels, verbose=False)
    assert model.optimizer.learning_rate == pytest.approx(2e-4 if has_lora else 2e-5)
    model.fit(PIXELS, labels, optimizer=nn.Adam(0.01), epochs=100, verbose=False)
    assert model.predict_classes(PIXELS).tolist() == labels


def test_checkpoint_without_head_needs_classes(tmp_path):
    tensors = {
        name.replace("classifier", "pooler.dense").removeprefix("vit."): t for name, t in TENSORS.items()
    }
    assert load_model(tmp_path, tensors=tensors, classes=3).predict(PIXELS).shape == (6, 3)
    with pytest.raises(ValueError, match=r"classes is None, but .* has no classification head"):
        load_model(tmp_path, tensors=tensors)


@pytest.mark.parametrize(
    ("config", "processor", "message"),
    [
        ({"model_type": "deit"}, {}, "model_type in .* got 'deit'"),
        ({"is_causal": True}, {}, "is_causal=True"),
        ({}, {"do_center_crop": True}, "do_center_crop=True"),
        ({}, {"size": {"shortest_edge": 8}}, "size={'shortest_edge': 8}"),
        (
            {},
            {"image_processor_type": "BitImageProcessor"},
            "image_processor_type .* got 'BitImageProcessor'",
        ),
        ({}, {"image_mean": [0, 1]}, "image_mean in .* must have 3 values"),
    ],
)
def test_unsupported_option_raises(config, processor, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, config, processor)


def test_array_of_another_size_raises(tmp_path):
    with pytest.raises(ValueError, match=r"must have the shape \(8, 12, 3\), got \(12, 8, 3\)"):
        load_model(tmp_path).predict(PIXELS.swapaxes(1, 2))


def test_onnx_export_matches_predict(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    nn.export_onnx(model := load_model(tmp_path), tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": np.float32(PIXELS)})
    assert_allclose(logits, model.predict(PIXELS), atol=2e-5)
