"""The standard architectures. tests/crosscheck compares their weight conversion with PyTorch."""

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import fastnn as nn
from tiny import CLASS_NAMES, assert_same_weights, fit_quietly, save_and_reload

PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "row_shape", "parameter_count"),
    [
        ("lenet5", (28, 28, 1), 61_706),
        ("cifar_resnet", (32, 32, 3), 272_474),
        ("resnet18", (32, 32, 3), 11_689_512),
        ("resnet34", (32, 32, 3), 21_797_672),
        ("resnet50", (32, 32, 3), 25_557_032),
    ],
)
def test_architecture_has_the_expected_parameter_count(name, row_shape, parameter_count, capsys):
    getattr(nn.models, name)().summary(row_shape)
    assert capsys.readouterr().out.endswith(f"{parameter_count:,} of them trainable\n")


def test_new_head_trains_on_a_frozen_body_and_the_model_reloads(tmp_path):
    model = nn.models.resnet18(seed=0)
    body_state = model.body.state_dict()
    model.head, model.body.frozen = nn.Dense(3), True
    losses = model.fit(PIXELS, np.tile(CLASS_NAMES, 2), epochs=3, verbose=False)["loss"]
    assert losses[-1] < losses[0]
    assert_same_weights(model.body, body_state)
    loaded = save_and_reload(model, tmp_path)
    assert_array_equal(loaded.predict_proba(PIXELS), model.predict_proba(PIXELS))
    loaded.body.frozen = False
    assert np.isfinite(fit_quietly(loaded, PIXELS, np.tile(CLASS_NAMES, 2))["loss"]).all()


def test_mismatched_or_missing_weights_file_is_rejected(tmp_path):
    safetensors.numpy.save_file({"conv1.weight": np.zeros(3, np.float32)}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match=r"other\.safetensors' does not match resnet18"):
        nn.models.resnet18(tmp_path / "other.safetensors")
    with pytest.raises(FileNotFoundError, match="or a name such as"):
        nn.models.resnet18("directory/missing.safetensors")


def test_imagenet_classes_are_in_output_order():
    names = nn.models.imagenet_classes()
    assert (len(names), names[0], names[281], names[-1]) == (1000, "tench", "tabby", "toilet tissue")
