"""Vanishing gradients in deep networks, and underfitting in shallow ones.

Trains 20-layer networks on the bundled digits, then compares three sigmoid units with a small CNN on
classifying cats and dogs.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a directory with train/cat, train/dog, test/cat and test/dog")
parser.add_argument("--epochs", type=int, default=5, help="epochs on the cats and dogs")
options = parser.parse_args()

(x, y), digits_test = nn.datasets.digits()
block_factories = {
    "sigmoid": lambda: nn.Sequential(nn.Dense(64, initializer="glorot"), nn.Sigmoid()),
    "ReLU": lambda: nn.Sequential(nn.Dense(64), nn.ReLU()),
    "residual": lambda: nn.Residual(nn.Dense(64, initializer="tiny"), nn.ReLU()),
}
figure, axes = plt.subplots(1, 3, figsize=(10, 3.5), sharey=True, layout="constrained")
accuracies, gradient_norm_ratios = {}, {}
for (name, create_block), ax in zip(block_factories.items(), axes, strict=True):
    model = nn.Sequential(
        nn.Rescale(1 / 16), nn.Flatten(), *(create_block() for _ in range(20)), nn.Dense(10), seed=0
    )
    gradient_monitor = nn.GradientNorms()
    model.fit(
        x,
        y,
        loss="cross_entropy",
        optimizer=nn.SGD(0.02),
        epochs=20,
        metrics=["accuracy"],
        callbacks=[gradient_monitor],
    )
    accuracies[name] = 100 * model.evaluate(*digits_test)["accuracy"]
    first_norm, *_, last_norm = (norms[0] for norms in gradient_monitor.norms.values())
    gradient_norm_ratios[name] = first_norm / last_norm
    nn.plot.gradient_norms(gradient_monitor, ax=ax).set(title=f"{name}: {accuracies[name]:.0f}% accuracy")
    ax.set_xticks(range(0, 21, 5), [1, 6, 11, 16, 21], rotation=0)
figure.savefig("depth.png")

stages = (
    nn.Sequential(nn.Conv2D(filters, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2D(2))
    for filters in (32, 64, 64)
)
small_models = {
    "three units": (256, 1e-4, [nn.Flatten(), nn.Dense(3, initializer="tiny"), nn.Sigmoid()]),
    "CNN": (32, 2e-3, [*stages, nn.Flatten()]),
}
for name, (size, learning_rate, layers) in small_models.items():
    train_dataset, test_dataset = (
        nn.datasets.ImageFolder(options.data / split, size=size, channels=1, classes=["cat", "dog"])
        for split in ("train", "test")
    )
    model = nn.Sequential(nn.Rescale(1 / 128, offset=-1), *layers, nn.Dense(2), nn.Softmax(), seed=0)
    optimizer = nn.Adam(nn.CosineDecay(learning_rate, epochs=options.epochs))
    model.fit(
        train_dataset, loss="cross_entropy", optimizer=optimizer, epochs=options.epochs, metrics=["accuracy"]
    )
    model.save(f"depth_{size}.safetensors")
    accuracies[name] = 100 * model.evaluate(test_dataset)["accuracy"]
print("test accuracy:", ", ".join(f"{name} {accuracy:.1f}%" for name, accuracy in accuracies.items()))
