"""A custom loop or `train_step` cannot pair augmented inputs with the original targets."""

import numpy as np
import pytest

import fastnn as nn
from fastnn import ops
from tiny import fit_quietly, generate_normal

IMAGES, LABELS = generate_normal(6, 4, 4, 1), np.arange(6) % 2
ROWS = IMAGES.reshape(6, 16)


class StepModel(nn.Model):
    def __init__(self, body, compute_loss):
        super().__init__(seed=0)
        self.body, self.compute_loss, self.sgd = body, compute_loss, nn.SGD(0.0)

    def forward(self, x):
        return self.body(x)

    def train_step(self, x, y):
        self(x)
        parameters = self.trainable_parameters()
        differentiate = nn.value_and_grad(lambda _: self.compute_loss(self(x), y), training=True)
        loss, gradients = differentiate(parameters)
        self.sgd.step(parameters, gradients)
        return loss


def fit_step_model(layers, x, y, compute_loss=ops.mse):
    return StepModel(nn.Sequential(*layers), compute_loss).fit(x, y, verbose=False)["loss"][0]


@pytest.mark.parametrize("compile_function", [nn.jit, lambda function: function])
def test_a_custom_loop_rejects_unmixed_targets(compile_function):
    model = nn.Sequential(nn.MixUp(), nn.Dense(2))
    model.predict(ROWS)
    parameters = model.trainable_parameters()
    differentiate = nn.value_and_grad(lambda _, x, y: ops.cross_entropy(model(x), y), training=True)
    with pytest.raises(ValueError, match=r"MixUp mixes .* unmixed data of shape \(6,\)"):
        compile_function(lambda x, y: differentiate(parameters, x, y)[0])(ROWS, LABELS)


def test_train_step_rejects_unmixed_targets():
    with pytest.raises(ValueError, match=r"MixUp mixes .* unmixed data"):
        fit_step_model([nn.MixUp(), nn.Dense(2)], ROWS, LABELS, ops.cross_entropy)


def test_mixing_concatenated_targets_is_accepted():
    def compute_loss(x, y):
        mixed = nn.MixUp(5)(ops.concatenate([x, y], axis=1))
        return ops.mse(nn.Dense(16, initializer=2 * np.eye(16))(mixed[:, :16]), mixed[:, 16:])

    assert nn.value_and_grad(compute_loss, training=True)(ROWS, 2 * ROWS)[0] < 1e-10


def test_fit_accepts_a_gradient_of_mixed_rows_in_a_loss():
    def compute_loss(outputs, targets):
        return nn.grad(lambda values: ops.mse(values, targets))(outputs) ** 2

    model = nn.Sequential(nn.MixUp(), nn.Dense(16))
    assert fit_quietly(model, ROWS, ROWS, loss=compute_loss)["loss"][0] > 0


@pytest.mark.parametrize(
    "layer", [nn.RandomFlip(), nn.RandomCrop(padding=1), nn.RandomResizedCrop(), nn.RandomRotation(30)]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_train_step_rejects_untransformed_pixel_targets(layer, stride):
    with pytest.raises(ValueError, match=r"Random\w+ moves the pixels .* original per-pixel targets"):
        fit_step_model([layer, nn.Conv2D(1, 1, stride=stride)], IMAGES, IMAGES[:, ::stride, ::stride, 0])


def test_train_step_rejects_flat_pixel_targets():
    with pytest.raises(ValueError, match="RandomFlip moves the pixels"):
        fit_step_model([nn.RandomFlip(), nn.Conv2D(1, 1), nn.Flatten()], IMAGES, ROWS)


@pytest.mark.parametrize("targets", [LABELS, np.eye(2)[LABELS]])
def test_train_step_accepts_labels_of_augmented_images(targets):
    layers = [nn.RandomFlip(), nn.Conv2D(2, 3), nn.Flatten(), nn.Dense(2)]
    assert fit_step_model(layers, IMAGES, targets, ops.cross_entropy) > 0


def test_train_step_accepts_targets_that_it_transforms():
    def compute_loss(outputs, targets):
        flipped = ops.random_flip(ops.concatenate([outputs, targets], axis=3))
        return ops.mse(flipped[..., :1], flipped[..., 1:])

    layer = nn.Conv2D(1, 1, initializer=np.ones((1, 1, 1, 1)))
    assert fit_step_model([layer], IMAGES, IMAGES, compute_loss) == 0
