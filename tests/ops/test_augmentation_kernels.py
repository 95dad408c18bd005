"""Random warps, color jitter, cutout and mixup match float64 references, for their drawn parameters."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage, stats

import fastnn as nn
import reference as ref
from checking import assert_close, generate_normal_arrays, run_on_each_thread_count
from fastnn import ops
from fastnn.ops.calling import convert_to_value

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
CHANNEL_COUNTS = [1, 3, 8, 19]


def run_seeded(function, x, seed=0):
    """Return the training output of `function`. A seed gives the same draws for any values and channels."""

    def compute_output(x):
        return ops.sum(y := function(convert_to_value(x))), y

    return run_on_each_thread_count(
        lambda: [nn.value_and_grad(compute_output, training=True, seed=seed)(x)[0][1]]
    )[0]


def create_coordinates(row_count, height, width):
    return np.tile(np.moveaxis(np.indices((height, width), np.float32), 0, -1), (row_count, 1, 1, 1))


def sample_images(x, coordinates, mode="nearest"):
    return np.array(
        [
            np.stack(
                [
                    ndimage.map_coordinates(plane, points.T, np.float64, 1, mode).T
                    for plane in np.moveaxis(image, -1, 0)
                ],
                -1,
            )
            for image, points in zip(x, coordinates, strict=True)
        ]
    )


@pytest.mark.parametrize("channel_count", CHANNEL_COUNTS)
@pytest.mark.parametrize("size", [(9, 13), (1, 5), (6, 1)], ids=str)
@pytest.mark.parametrize("fill", [7.0, "reflect"])
def test_affine_matches_the_inverse_of_its_matrix(size, channel_count, fill):
    (x,) = generate_normal_arrays((3, *size, channel_count))
    angle, shear, center = np.radians(25), np.radians(10), (np.array(size) - 1) / 2
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])  # of (row, column)
    matrix = 0.6 * rotation @ [[1, 0], [-np.tan(shear), 1]]
    points = (create_coordinates(3, *size) - center) @ np.linalg.inv(matrix).T + center
    expected = sample_images(x, points, "reflect")
    if fill != "reflect":
        expected[(abs(points - center) > np.array(size) / 2).any(-1)] = fill
    layer = nn.RandomAffine(degrees=(25, 25), shear=(10, 10), scale=(0.6, 0.6), fill=fill)
    assert_close(run_seeded(layer, x), expected)


def test_rotation_is_counterclockwise_and_zero_is_exact():
    (x,) = generate_normal_arrays((2, 6, 6, 3))
    assert_close(run_seeded(nn.RandomRotation((90, 90)), x), np.rot90(x, axes=(1, 2)))
    np.testing.assert_array_equal(run_seeded(nn.RandomRotation(0), x), x)


def test_affine_parameters_are_uniform_and_independent():
    layer = nn.RandomAffine(degrees=40, scale=(1, 2), translate=(0.1, 0.2))
    points = run_seeded(layer, create_coordinates(500, 11, 15)).astype(np.float64)
    center = points[:, 5, 7]
    inverse = np.stack([points[:, 6, 7] - center, points[:, 5, 8] - center], -1)
    shifts = np.linalg.solve(inverse, ([5, 7] - center)[..., None])[..., 0] / [11, 15]
    uniform_samples = [
        np.degrees(np.arctan2(inverse[:, 0, 1], inverse[:, 0, 0])) / 80 + 0.5,
        np.linalg.det(inverse) ** -0.5 - 1,
        *(shifts / [0.2, 0.4] + 0.5).T,
    ]
    assert min(stats.kstest(samples, "uniform").pvalue for samples in uniform_samples) > 0.01
    assert abs(np.corrcoef(uniform_samples) - np.eye(4)).max() < 0.15


def find_crop_boxes(layer, row_count, size):
    """Return the first and last (row, column) of each box. `layer` must not shrink it."""
    points = run_seeded(layer, create_coordinates(row_count, *size)).round().astype(int)
    return points[:, 0, 0], points[:, -1, -1]


@pytest.mark.parametrize("channel_count", CHANNEL_COUNTS)
@pytest.mark.parametrize("size", [(13, 17), (4, 3)], ids=str)
def test_resized_crop_equals_resizing_its_box(size, channel_count):
    (x,) = generate_normal_arrays((12, 10, 12, channel_count))
    boxes = find_crop_boxes(nn.RandomResizedCrop(12), 12, (10, 12))
    expected = [
        ref.resize(image[None, top : bottom + 1, left : right + 1], size=size)[0][0]
        for image, (top, left), (bottom, right) in zip(x, *boxes, strict=True)
    ]
    assert_close(run_seeded(nn.RandomResizedCrop(size), x), expected)
    assert_close(nn.RandomResizedCrop(size)(x), ref.resize(x, size=size)[0])


def test_resized_crop_draws_area_ratio_and_offset():
    first, last = find_crop_boxes(nn.RandomResizedCrop(scale=(0.1, 0.4), ratio=(1, 2)), 300, (48, 48))
    height, width = (last - first + 1).T
    assert stats.kstest((height * width / 48**2 - 0.1) / 0.3, "uniform").pvalue > 0.01
    assert stats.kstest(np.log2(width / height), "uniform").pvalue > 0.01
    assert (first.min(0).tolist(), last.max(0).tolist()) == ([0, 0], [47, 47])


def test_resized_crop_falls_back_to_the_central_box():
    first, last = find_crop_boxes(nn.RandomResizedCrop(scale=(0.9, 1), ratio=(1, 2)), 2, (4, 20))
    assert (first.tolist(), last.tolist()) == ([[0, 6]] * 2, [[3, 13]] * 2)


@pytest.mark.parametrize("size", [(1, 1), (5, 7), (16, 33)], ids=str)
def test_color_jitter_applies_each_adjustment(size):
    (x,) = generate_normal_arrays((2, *size, 3))
    luma = (x @ LUMA_WEIGHTS)[..., None]
    rotated = np.roll(x, 1, -1)  # a third of a turn takes red to green
    saturated = luma + 1.5 * (rotated - (rotated @ LUMA_WEIGHTS)[..., None])
    expected = 1.2 * (0.7 * saturated + 0.3 * luma.mean((1, 2), keepdims=True))
    factors = {"brightness": 1.2, "contrast": 0.7, "saturation": 1.5, "hue": 1 / 3}
    options = {name: (factor, factor) for name, factor in factors.items()}
    assert_close(run_seeded(nn.ColorJitter(**options), x), expected)
    assert_close(run_seeded(nn.ColorJitter(**options, value_range=(0, 1)), x), expected.clip(0, 1))


@pytest.mark.parametrize("channel_count", [1, 4])
def test_contrast_of_other_channel_counts_uses_the_mean(channel_count):
    (x,) = generate_normal_arrays((2, 9, 7, channel_count))
    assert_close(run_seeded(nn.ColorJitter(contrast=(2, 2)), x), 2 * x - x.mean((1, 2, 3), keepdims=True))


def test_brightness_is_uniform_and_never_negative():
    factors = run_seeded(nn.ColorJitter(brightness=2), np.ones((500, 1, 1, 3)))[:, 0, 0, 0]
    assert stats.kstest(factors / 3, "uniform").pvalue > 0.01


def test_cutout_fills_one_rectangle_at_any_center():
    x = generate_normal_arrays((600, 6, 7, 2))[0]
    erased_masks = set()
    for image, result in zip(x, run_seeded(nn.Cutout((3, 4), fill=9), x), strict=True):
        np.testing.assert_array_equal(result, np.where(result[..., :1] == 9, 9, image))
        erased_masks.add((result[..., 0] == 9).tobytes())
    rows, columns = np.indices((6, 7))
    assert erased_masks == {
        ((abs(rows - row) <= 1) & (abs(columns - column + 0.5) < 2)).tobytes()
        for row, column in np.ndindex(6, 7)
    }


@pytest.mark.parametrize("alpha", [0.3, 1, 5])
def test_mixup_blends_other_rows_by_a_beta_sample(alpha):
    mix_rows = nn.value_and_grad(lambda x: (ops.sum(y := ops.mixup(x, alpha)), y), training=True, seed=0)
    matrices = [mix_rows(np.eye(4))[0][1] for _ in range(200)]
    shifts = [(matrix[0, 1:].argmax() + 1) for matrix in matrices]
    for matrix, shift in zip(matrices, shifts, strict=True):
        assert_close(matrix, matrix[0, 0] * np.eye(4) + (1 - matrix[0, 0]) * np.roll(np.eye(4), shift, 1))
    assert set(shifts) == {1, 2, 3}
    weights = [matrix[0, 0] for matrix in matrices]
    assert stats.kstest(weights, lambda weight: 2 * stats.beta.cdf(weight, alpha, alpha) - 1).pvalue > 0.01


def test_mixup_keeps_a_single_row():
    (x,) = generate_normal_arrays((1, 21))
    np.testing.assert_array_equal(run_seeded(nn.MixUp(1), x), x)


LAYERS = [
    nn.RandomAffine(degrees=60, scale=(0.5, 2), translate=0.2, shear=20, fill=3),
    nn.RandomRotation(180, fill="reflect"),
    nn.RandomResizedCrop((5, 12)),
    nn.ColorJitter(brightness=0.5, contrast=0.5),
    nn.Cutout(3, fill=2),
    nn.MixUp(4),
]


@pytest.mark.parametrize(
    ("layer", "channel_count"),
    [
        *((layer, count) for layer in LAYERS for count in (1, 3, 19)),
        (nn.ColorJitter(saturation=1, hue=0.5, contrast=1), 3),
    ],
    ids=str,
)
def test_gradient_is_the_transpose_of_the_same_draw(layer, channel_count):
    x, direction = generate_normal_arrays(*[(5, 7, 9, channel_count)] * 2)
    difference = run_seeded(layer, direction) - run_seeded(layer, 0 * x)
    (upstream,) = generate_normal_arrays(difference.shape, seed=1)
    (gradient,) = run_on_each_thread_count(
        lambda: [nn.value_and_grad(lambda x: ops.sum(layer(x) * upstream), training=True, seed=0)(x)[1]]
    )
    assert (gradient * direction).sum() == pytest.approx((difference * upstream).sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (partial(nn.RandomRotation, -5), r"degrees must be in \[0, 360\] or a pair \(low, high\), got -5"),
        (partial(nn.RandomAffine, scale=0.1), r"scale must be a pair \(low, high\), got 0.1"),
        (partial(nn.RandomAffine, translate=4), r"translate must be in \[0, 1\), got 4"),
        (partial(nn.RandomAffine, shear=(0, 90)), "shear must have -89 <= low <= high <= 89"),
        (partial(nn.RandomAffine, fill="edge"), "fill must be a number or 'reflect', got 'edge'"),
        (partial(nn.RandomResizedCrop, scale=(0.5, 2)), r"scale must have .* high <= 1, got \(0.5, 2\)"),
        (partial(nn.RandomResizedCrop, ratio=(2, 1)), r"ratio must have .* got \(2, 1\)"),
        (partial(nn.ColorJitter, hue=0.6), r"hue must be in \[0, 0.5\]"),
        (partial(nn.ColorJitter, value_range=255), "value_range must be a pair"),
        (partial(nn.ColorJitter(hue=0.1), np.ones((1, 2, 2, 4))), "need RGB or grayscale images"),
        (partial(nn.Cutout, 0), "size must be at least 1, got 0"),
        (partial(nn.MixUp, 0), "alpha must be in .* got 0"),
        (partial(nn.MixUp(), [np.ones((2, 1)), np.ones((3, 1))]), "x must have rows of one shape"),
    ],
)
def test_invalid_argument_is_rejected(create_layer, message):
    with pytest.raises(ValueError, match=message):
        create_layer()
