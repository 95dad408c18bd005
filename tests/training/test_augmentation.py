"""Geometric augmentations transform per-pixel targets and weights together with the images."""

import numpy as np
import pytest

import fastnn as nn
from tiny import fit_quietly, generate_normal

IMAGES = generate_normal(16, 8, 6, 1)
MASKS = (IMAGES[..., 0] > 0).astype(int)
AUGMENTATIONS = [
    [nn.RandomFlip(vertical=True)],
    [nn.RandomCrop(padding=2)],
    [nn.RandomCrop((5, 4))],
    [nn.RandomCrop((10, 6), padding=1), nn.Rescale(1), nn.RandomFlip(), nn.RandomCrop(4, padding=1)],
]


def score_exact_model(layers, weight, targets, **options):
    """Return one epoch's logs of a 1x1 convolution with a learning rate of zero."""
    head = nn.Conv2D(len(weight), 1, initializer=np.reshape(weight, (1, 1, 1, -1)))
    model = nn.Sequential(*layers, head, seed=0)
    return fit_quietly(
        model, IMAGES, targets, optimizer=nn.SGD(0.0), batch_size=5, validation=(IMAGES, targets), **options
    )


@pytest.mark.parametrize("layers", AUGMENTATIONS, ids=str)
def test_labels_are_transformed_with_images(layers):
    logs = score_exact_model(layers, [1.0, -1.0], 1 - MASKS, metrics=["accuracy"], class_weight="balanced")
    assert logs["accuracy"] == logs["val_accuracy"] == [1]


@pytest.mark.parametrize("layers", AUGMENTATIONS, ids=str)
def test_regression_targets_and_weights_are_transformed_with_images(layers):
    targets = np.where(IMAGES > 0, 2 * IMAGES, 99)
    assert score_exact_model(layers, [2.0], targets, loss="mse", sample_weight=MASKS)["loss"] == [0]


def test_padding_is_excluded_from_loss():
    logs = score_exact_model([nn.RandomCrop(padding=3)], [0.0], np.full(IMAGES.shape, 2), loss="mae")
    assert logs["loss"] == pytest.approx([2])


def test_invalid_label_is_reported_at_original_index():
    labels = MASKS.copy()
    labels[3, 1, 2] = 7
    with pytest.raises(ValueError, match=r"row 3 has 7 at \[1, 2\]"):
        score_exact_model([nn.RandomFlip()], [1.0, 2.0], labels, loss=nn.CrossEntropy(ignore_label=255))


def test_crop_rejects_targets_of_different_size():
    with pytest.raises(ValueError, match=r"RandomCrop transforms images of size \(8, 6\)"):
        score_exact_model([nn.RandomCrop(padding=1), nn.MaxPool2D(2)], [1.0, 2.0], MASKS[:, ::2, ::2])


def test_augmentation_in_two_branches_is_rejected():
    class TwoViews(nn.Model):
        def forward(self, x):
            return nn.ops.concatenate([nn.ops.random_flip(x), nn.ops.random_flip(x)])

    with pytest.raises(ValueError, match="separate branches"):
        fit_quietly(nn.Sequential(TwoViews(), nn.Conv2D(2, 1)), IMAGES, MASKS)


@pytest.mark.parametrize("shape", [(12,), (12, 1), (4, 3)], ids=str)
def test_flip_applies_to_targets_of_reshaped_outputs(shape):
    layers = nn.AvgPool2D(2), nn.Conv2D(1, 1, initializer=np.ones((1, 1, 1, 1))), nn.Reshape(shape), nn.Tanh()
    model = nn.Sequential(nn.RandomFlip(), *layers, seed=0)
    logs = fit_quietly(model, IMAGES, model.predict(IMAGES), loss="mae", optimizer=nn.SGD(0.0))
    assert logs["loss"] == pytest.approx([0], abs=1e-6)


def test_targets_of_pooled_outputs_are_not_transformed():
    model = nn.Sequential(nn.RandomFlip(), nn.GlobalAvgPool(), nn.Dense(12), nn.Reshape((3, 2, 2)), seed=0)
    logs = fit_quietly(model, IMAGES, model.predict(IMAGES), loss="mae", optimizer=nn.SGD(0.0))
    assert logs["loss"] == pytest.approx([0], abs=1e-6)


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
def test_targets_of_a_dense_head_are_not_transformed(loss):
    """The 12 targets are a multiple of the 6 pixels of the feature map."""
    model = nn.Sequential(nn.RandomFlip(), nn.AvgPool2D((4, 2)), nn.Flatten(), nn.Dense(12), seed=0)
    images, targets = np.ones_like(IMAGES), MASKS[:, :2].reshape(-1, 12).astype(float)
    logs = fit_quietly(model, images, targets, loss=loss, optimizer=nn.SGD(0.0))
    assert logs["loss"] == pytest.approx([model.evaluate(images, targets)["loss"]])


def test_flat_targets_of_a_dense_autoencoder_are_transformed():
    model = nn.Sequential(nn.RandomFlip(), nn.Flatten(), nn.Dense(48, initializer=np.eye(48)), seed=0)
    logs = fit_quietly(model, IMAGES, IMAGES.reshape(-1, 48), loss="mae", optimizer=nn.SGD(0.0))
    assert logs["loss"] == pytest.approx([0], abs=1e-6)


@pytest.mark.parametrize("axes", [None, (1, 2, 3)], ids=["batch", "row"])
def test_reduced_loss_receives_cropped_targets(axes):
    def compute_error(outputs, targets):
        return nn.ops.mean(abs(outputs - targets), axes)

    assert score_exact_model([nn.RandomCrop(padding=2)], [1.0], IMAGES, loss=compute_error)["loss"] == [0]


WARPS = [
    [nn.RandomRotation(180, fill=5)],
    [nn.RandomAffine(degrees=30, translate=0.3, scale=(0.5, 2), shear=20, fill="reflect")],
    [nn.RandomResizedCrop((11, 5))],
    [nn.RandomFlip(), nn.RandomResizedCrop(), nn.RandomAffine(scale=(0.5, 0.8))],
]


@pytest.mark.parametrize("layers", WARPS, ids=str)
def test_regression_targets_are_interpolated_like_images(layers):
    logs = score_exact_model(layers, [2.0], 2 * IMAGES, loss="mae")
    assert logs["loss"] == logs["val_loss"] == [0]


@pytest.mark.parametrize("layers", WARPS[:3], ids=str)
def test_labels_are_those_of_the_nearest_pixel_and_never_padding(layers):
    rows, columns = np.indices((8, 6))
    images = np.tile(np.stack([rows, columns], -1), (16, 1, 1, 1))
    # The logit of class k is largest where the interpolated row is closest to k - 1, so no pixel has class 0.
    centers = np.arange(-1.0, 8)
    head = nn.Dense(9, initializer=np.array([2 * centers, 0 * centers]))
    model = nn.Sequential(*layers, head, seed=0)
    model.predict(images)
    head.bias.assign(-(centers**2) + 1e-3 * centers)  # a tie goes to the later pixel
    logs = fit_quietly(
        model, images, images[..., 0] + 1, optimizer=nn.SGD(0.0), metrics=["accuracy"], validation=0.25
    )
    assert logs["accuracy"] == logs["val_accuracy"] == [1]


def test_targets_with_zero_weight_are_not_blended_into_others():
    targets = np.where(IMAGES > 0, 2, 99)
    assert score_exact_model(WARPS[3], [0.0], targets, loss="mae", sample_weight=MASKS)[
        "loss"
    ] == pytest.approx([2])


def test_padding_is_not_blended_into_targets():
    layers = nn.RandomCrop(padding=2), nn.RandomRotation(45), nn.RandomResizedCrop()
    assert score_exact_model(layers, [0.0], np.full(IMAGES.shape, 2), loss="mae")["loss"] == pytest.approx(
        [2]
    )


@pytest.mark.parametrize("axes", [None, (1, 2, 3)], ids=["batch", "row"])
def test_reduced_loss_rejects_padding_of_a_rotation(axes):
    def compute_error(outputs, targets):
        return nn.ops.mean(abs(outputs - targets), axes)

    ones = np.ones(IMAGES.shape)
    with pytest.raises(ValueError, match=r"compute_error has no score for each pixel.*fill='reflect'"):
        score_exact_model([nn.RandomRotation(45)], [0.0], ones, loss=compute_error)
    logs = score_exact_model([nn.RandomRotation(45, fill="reflect")], [0.0], ones, loss=compute_error)
    assert logs["loss"] == pytest.approx([1])
