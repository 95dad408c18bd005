"""Normalization, resizing, padding, hard-swish and affine warps match PyTorch's in float64."""

import numpy as np
import pytest
import torch
from torch import nn as tnn
from torch.nn import functional

import fastnn as nn
from checking import assert_close
from fastnn import ops
from tiny import generate_normal

IMAGES = 3 * generate_normal(5, 9, 7, 6)
IMAGES[0, 0, 0, :2] = -3, 3  # the breakpoints of hard-swish


def run_module(module, x):
    return module(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def create_rotation(degrees):
    """Return a module that rotates counterclockwise, and reflects at the edges."""
    (row_count, height, width, _), angle = IMAGES.shape, np.radians(degrees)
    matrix = [
        [np.cos(angle), -np.sin(angle) * height / width, 0],
        [np.sin(angle) * width / height, np.cos(angle), 0],
    ]
    grid = functional.affine_grid(
        torch.tensor([matrix] * row_count), [row_count, 1, height, width], align_corners=False
    )
    module = tnn.Identity()
    module.forward = lambda x: functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    return module


PAIRS = [
    (nn.HardSwish(), tnn.Hardswish()),
    *((nn.GroupNorm(count, epsilon=0.1), tnn.GroupNorm(count, 6, 0.1)) for count in (1, 2, 6)),
    (nn.BatchNorm(momentum=0.3, epsilon=0.5), tnn.BatchNorm2d(6, 0.5, 0.3)),
    *(
        (nn.Resize(size, align_corners=flag), tnn.Upsample(size, mode="bilinear", align_corners=flag))
        for size in ((20, 11), (4, 3), (1, 7))
        for flag in (False, True)
    ),
    (nn.UpSample2D(3, interpolation="bilinear"), tnn.Upsample(scale_factor=3, mode="bilinear")),
    (nn.Pad2D(((1, 2), (3, 0)), value=4), tnn.ConstantPad2d((3, 0, 1, 2), 4)),
    (
        nn.Conv2D(4, 3, stride=2, padding=((0, 1), (2, 0))),
        tnn.Sequential(tnn.ZeroPad2d((2, 0, 0, 1)), tnn.Conv2d(6, 4, 3, 2)),
    ),
    (nn.ConvTranspose2D(4, 3, stride=2, padding=((1, 0), (1, 0))), tnn.ConvTranspose2d(6, 4, 3, 2, 1, 1)),
    (nn.RandomRotation((35, 35), fill="reflect"), create_rotation(35)),
]


@pytest.mark.parametrize(("layer", "module"), PAIRS, ids=[repr(layer) for layer, _ in PAIRS])
def test_output_and_gradients_match(layer, module):
    model = nn.Sequential(layer)
    torch.manual_seed(0)
    if torch_weights := [tnn.init.normal_(weight) for weight in module.double().parameters()]:
        nn.load_torch_weights(model, module, input_shape=IMAGES.shape[1:])
    x = torch.tensor(IMAGES, dtype=torch.float64, requires_grad=True)
    expected = run_module(module, x)
    upstream = generate_normal(*expected.shape, seed=1)
    expected_gradients = torch.autograd.grad(expected, [x, *torch_weights], torch.tensor(upstream).double())
    compute_gradients = nn.value_and_grad(
        lambda arrays: (ops.sum((y := model(arrays[0])) * upstream), y), training=True
    )
    (_, actual), gradients = compute_gradients((IMAGES, *model.trainable_parameters().values()))
    assert_close(actual, expected.detach().numpy())
    assert_close(gradients[0], expected_gradients[0].numpy())
    for gradient, reference in zip(gradients[1:], expected_gradients[1:], strict=True):
        assert_close(gradient, (reference.permute(2, 3, 1, 0) if reference.ndim == 4 else reference).numpy())


@pytest.mark.parametrize("momentum", [0.0, 0.01, 0.6, 1.0])
def test_running_statistics_match_from_the_first_step(momentum):
    model = nn.Sequential(nn.BatchNorm(momentum=momentum, epsilon=1e-3))
    module = tnn.BatchNorm2d(6, 1e-3, momentum).double()
    for batch in (IMAGES + 1, 2 * IMAGES[:2], IMAGES[2:]):
        model.train_on_batch(batch, batch, loss="mse", optimizer=nn.SGD(0.0))
        run_module(module, torch.tensor(batch).double())
    assert_close(
        model.predict(IMAGES), run_module(module.eval(), torch.tensor(IMAGES).double()).detach().numpy()
    )


@pytest.mark.parametrize(
    ("layer", "module", "message"),
    [
        (nn.GroupNorm(2), tnn.GroupNorm(3, 6), "num_groups=3, expected 2"),
        (nn.BatchNorm(epsilon=1e-3), tnn.BatchNorm2d(6), "eps=1e-05, expected 0.001"),
    ],
)
def test_import_rejects_other_settings(layer, module, message):
    with pytest.raises(ValueError, match=message):
        nn.load_torch_weights(nn.Sequential(layer), module, input_shape=IMAGES.shape[1:])
