"""`MixUp` mixes the targets with the inputs, for every kind of loss."""

import numpy as np
import pytest

import fastnn as nn
import reference as ref
from fastnn import ops
from tiny import assert_same_weights, fit_quietly, generate_normal, save_and_reload

ROW_COUNT = 6
LABELS = np.array([0, 1, 2, 2, 1, 0])
WEIGHT = generate_normal(ROW_COUNT, 3)
SAMPLE_WEIGHTS = np.array([1, 0, 2, 3, 1, 0.5])


def train_one_step(targets, **options):
    """Return the mixing matrix of one SGD step on one-hot inputs, its logs, and the gradient of `WEIGHT`."""
    matrices = []
    record_inputs = nn.custom_op(lambda x: matrices.append(x.copy()) or x)

    class Recorder(nn.Layer):
        def forward(self, x):
            return record_inputs(x)

    model = nn.Sequential(nn.MixUp(5), Recorder(), nn.Dense(3, bias=False, initializer=WEIGHT), seed=0)
    logs = fit_quietly(model, np.eye(ROW_COUNT), targets, optimizer=nn.SGD(1.0), shuffle=False, **options)
    assert 0.5 <= matrices[-1][0, 0] < 0.99
    return matrices[-1].astype(np.float64), logs, WEIGHT - model[2].weight.numpy()


def compute_label_loss(outputs, labels):
    return -ops.sum(ops.log_softmax(outputs) * (labels[:, None] == np.arange(3)), axis=-1)


@pytest.mark.parametrize(
    ("targets", "options", "row_weights"),
    [
        (LABELS, {}, 1),
        (np.array(list("abc"))[LABELS], {}, 1),
        (np.eye(3)[LABELS], {}, 1),
        (LABELS, {"loss": compute_label_loss}, 1),
        (LABELS, {"sample_weight": SAMPLE_WEIGHTS}, SAMPLE_WEIGHTS),
        (LABELS, {"class_weight": {0: 3, 1: 1, 2: 2}}, np.array([3, 1, 2])[LABELS]),
        (np.where(LABELS == 1, -1, LABELS), {"loss": nn.CrossEntropy(ignore_label=-1)}, LABELS != 1),
    ],
    ids=["labels", "strings", "probabilities", "function", "sample_weight", "class_weight", "ignore_label"],
)
def test_cross_entropy_equals_that_of_mixed_probabilities(targets, options, row_weights):
    matrix, logs, gradient = train_one_step(targets, **options)
    mixed = matrix @ (np.eye(3)[LABELS] * np.reshape(row_weights, (-1, 1)))
    weights = mixed.sum(1)
    loss, backward = ref.cross_entropy(matrix @ WEIGHT, mixed / np.maximum(weights, 1e-9)[:, None], weights)
    assert logs["loss"] == pytest.approx([loss], 1e-5)
    np.testing.assert_allclose(gradient, matrix.T @ backward()[0], atol=1e-6)


def test_weighted_custom_loss_has_the_gradient_of_the_built_in_one():
    gradients = [
        train_one_step(2 * WEIGHT, loss=loss, sample_weight=SAMPLE_WEIGHTS)[2]
        for loss in ("mse", lambda outputs, targets: (outputs - targets) ** 2)
    ]
    np.testing.assert_allclose(*gradients, atol=1e-6)


def test_regression_targets_are_blended():
    _, logs, _ = train_one_step(WEIGHT + 2, loss="mae", metrics=["mse"])
    assert (logs["loss"], logs["mse"]) == (pytest.approx([2]), pytest.approx([4]))


def test_accuracy_compares_with_the_dominant_label():
    model = nn.Sequential(nn.MixUp(1), nn.Dense(3, initializer=np.eye(3)), seed=0)
    logs = fit_quietly(
        model, np.eye(3)[LABELS], LABELS, optimizer=nn.SGD(0.0), metrics=["accuracy"], epochs=9
    )
    assert logs["accuracy"] == [1] * 9


@pytest.mark.parametrize("index", [0, 1, 2])
def test_pixel_targets_are_mixed_in_the_order_of_the_layers(index):
    layers = [nn.RandomFlip(), nn.RandomResizedCrop()]
    layers.insert(index, nn.MixUp(2))
    images = generate_normal(8, 6, 5, 1)
    model = nn.Sequential(*layers, nn.Dense(1, initializer=np.ones((1, 1))), seed=0)
    assert fit_quietly(model, images, images, loss="mae", optimizer=nn.SGD(0.0))["loss"] == [0]


def test_saved_model_resumes_all_augmentations_bit_for_bit(tmp_path):
    images, labels = generate_normal(20, 8, 8, 3), np.arange(20) % 2

    def train_model(epoch_count):
        model = nn.Sequential(
            *(
                nn.RandomResizedCrop(6),
                nn.RandomRotation(20),
                nn.ColorJitter(hue=0.2),
                nn.Cutout(2),
                nn.MixUp(),
            ),
            *(nn.Flatten(), nn.Dense(2)),
            seed=0,
        )
        fit_quietly(model, images, labels, epochs=epoch_count, batch_size=8)
        return model

    resumed = save_and_reload(train_model(1), tmp_path)
    fit_quietly(resumed, images, labels, epochs=2, batch_size=8)
    assert_same_weights(resumed, train_model(3))


@pytest.mark.parametrize(
    ("layers", "targets", "loss", "message"),
    [
        ([nn.MixUp(), nn.MixUp()], np.ones((2, 4, 3)), "mse", "depends on 2 calls of MixUp"),
        ([nn.MixUp()], [[0], [1, 0]], "ctc", "MixUp cannot mix the targets of CTC"),
    ],
)
def test_targets_that_cannot_be_mixed_are_rejected(layers, targets, loss, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(nn.Sequential(*layers, nn.Dense(3)), np.ones((2, 4, 3)), targets, loss=loss)
