"""ResNet-20 on CIFAR-10 (Krizhevsky, https://www.cs.toronto.edu/~kriz/cifar.html), and its feature maps."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a directory with the images in train/<class> and test/<class>")
parser.add_argument("--epochs", type=int, default=18)
options = parser.parse_args()

train_dataset, test_dataset = (
    nn.datasets.ImageFolder(options.data / split, size=32) for split in ("train", "test")
)
resnet = nn.models.cifar_resnet(20, classes=len(train_dataset.classes))
model = nn.Sequential(nn.RandomCrop(padding=4), nn.RandomFlip(), resnet, seed=0)
model.fit(
    train_dataset,
    loss=nn.CrossEntropy(label_smoothing=0.1),
    optimizer=nn.SGD(
        nn.OneCycle(0.05, epochs=options.epochs), momentum=0.9, nesterov=True, weight_decay=5e-4
    ),
    epochs=options.epochs,
    batch_size=64,
    validation=0.02,
    metrics=["accuracy"],
)
model.save("cifar.safetensors")
accuracy = 100 * model.evaluate(test_dataset)["accuracy"]
print(f"test accuracy: {accuracy:.1f}%")

blocks = [layer for layer in resnet.body if isinstance(layer, nn.Residual)]
figure, axes = plt.subplots(len(blocks), figsize=(8, 7), layout="constrained")
for block_number, (block, ax) in enumerate(zip(blocks, axes, strict=True), 1):
    nn.plot.feature_maps(model, test_dataset.paths[0], block, count=16, columns=16, ax=ax).set_title(
        f"block {block_number}"
    )
figure.savefig("cifar.png")
