"""Neural style transfer (Gatys, Ecker and Bethge 2016): render one photo with the textures of another."""

import argparse
from typing import Any

import numpy as np
from PIL import Image

import fastnn as nn
from fastnn import ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("content", help="an image file")
parser.add_argument("style", help="an image file")
parser.add_argument("--size", type=int, default=256, help="image size, a multiple of 16")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--strength", type=float, default=1.5, help="weight of the style loss")
parser.add_argument(
    "--weights", default="timm/resnet18.a1_in1k", help="a file, or a model name on huggingface.co"
)
options = parser.parse_args()

body = nn.models.resnet18(options.weights).body
body.frozen = True
content, style = (
    nn.datasets.load_image([file], size=options.size, crop=True) / np.float32(255)
    for file in (options.content, options.style)
)


def extract_features(image: Any) -> list[Any]:
    """Return `image` and the feature maps of the stem and three residual blocks. Deeper maps add noise."""
    x, feature_maps = 255 * image, [image]
    for layer in body:
        x = layer(x)
        if isinstance(layer, nn.ReLU):
            feature_maps.append(x)
        if len(feature_maps) == 5:
            break
    return feature_maps


def compute_gram_matrix(feature_map: Any, reference: np.ndarray) -> Any:
    """Return the Gram matrix of `feature_map`, standardized with the channel statistics of `reference`.

    An extra constant channel makes the matrix include the channel means.
    """
    channel_stds = reference.std(axis=(0, 1, 2))
    scaled = (feature_map - reference.mean(axis=(0, 1, 2))) / (
        channel_stds + 0.2 * channel_stds.mean() + 1e-3
    )
    pixels = ops.pad(ops.reshape(scaled, (-1, feature_map.shape[-1])), [(0, 0), (0, 1)], value=2)
    return ops.matmul(pixels.T, pixels) / pixels.shape[0]


def compute_relative_distance(actual: Any, target: np.ndarray) -> Any:
    return ops.sqrt(ops.mean((actual - target) ** 2) / np.mean(target**2) + 1e-6)


def compute_covariance_power(image: np.ndarray, exponent: float) -> np.ndarray:
    """Return the color covariance matrix of `image`, raised to the power `exponent`."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(image.reshape(-1, 3).T))
    return (eigenvectors * (eigenvalues + 1e-4) ** exponent) @ eigenvectors.T


class ImagePyramid(nn.Model):
    """Trainable residuals at five resolutions in the style's color space, so that all scales train alike."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self.body = body
        self.levels = [nn.Parameter((1, *[options.size >> level] * 2, 3)) for level in range(5)]

    def forward(self, x: Any, training: bool = False) -> Any:
        image = self.levels[-1]
        for residual in reversed(self.levels[:-1]):
            image = ops.avg_pool(ops.upsample(image, 2), 3, stride=1, padding="same") + residual / 2
        image = (image + x) @ compute_covariance_power(style, 0.5) + style.mean(axis=(0, 1, 2))
        if training:  # random crops prevent grid artifacts from the network's strides
            cropped_features = extract_features(ops.random_crop(image, (options.size - 8,) * 2))
            gram_matrices = map(compute_gram_matrix, cropped_features, style_features, strict=True)
            style_loss = sum(map(compute_relative_distance, gram_matrices, style_gram_matrices, strict=True))
            self.add_loss(options.strength * style_loss)
            self.add_loss(compute_relative_distance(extract_features(image)[4], content_features))
            differences = image[:, :, 1:] - image[:, :, :-1], image[:, 1:] - image[:, :-1]
            self.add_loss(3 * sum(ops.mean(abs(difference)) for difference in differences))
            self.add_loss(100 * ops.mean(abs(image - ops.clip(image, 0, 1))))
        return image


whitened_content = (content - content.mean(axis=(0, 1, 2))) @ compute_covariance_power(content, -0.5)
style_features = extract_features(style)
content_features = extract_features(content)[4]
style_gram_matrices = list(map(compute_gram_matrix, style_features, style_features, strict=True))
pyramid = ImagePyramid()
optimizer = nn.Adam(nn.CosineDecay(0.05, steps=options.steps))
losses = pyramid.fit(
    whitened_content.repeat(options.steps // 10, axis=0), optimizer=optimizer, epochs=10, batch_size=1
)["loss"]
montage = np.hstack([content[0], style[0], pyramid.predict(whitened_content)[0].clip(0, 1)])
Image.fromarray((255 * montage).round().astype(np.uint8)).save("style.png")
print(f"the loss decreased from {losses[0]:.2f} to {losses[-1]:.2f}")
