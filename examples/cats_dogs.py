"""Classify cat and dog images with a small CNN trained from scratch, and with a fine-tuned ResNet-18.

The results in docs/gallery.md are for those two classes of CIFAR-10 (Krizhevsky), saved as JPEG files.
"""

import argparse
from pathlib import Path

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a directory with train/cat, train/dog, test/cat and test/dog")
parser.add_argument("--photo", help="an image file to classify, by default the first test image")
parser.add_argument("--epochs", type=int, default=25)
parser.add_argument(
    "--weights", default="timm/resnet18.a1_in1k", help="a file, or a model name on huggingface.co"
)
parser.add_argument("--size", type=int, default=128, help="image size for the ResNet")
options = parser.parse_args()


def train_and_evaluate(
    name: str, network: nn.Model, image_size: int, learning_rate: float, epochs: int
) -> float:
    train_dataset, test_dataset = (
        nn.datasets.ImageFolder(options.data / split, size=image_size, classes=["cat", "dog"])
        for split in ("train", "test")
    )
    model = nn.Sequential(nn.RandomCrop(padding=image_size // 8), nn.RandomFlip(), network, seed=0)
    history = model.fit(
        train_dataset,
        loss="cross_entropy",
        optimizer=nn.AdamW(nn.OneCycle(learning_rate, epochs=epochs), weight_decay=0.05),
        epochs=epochs,
        batch_size=64,
        validation=0.05,
        metrics=["accuracy"],
    )
    model.save(f"{name}.safetensors")
    nn.plot.learning_curves(history, "accuracy").figure.savefig(f"{name}.png")
    photo_path = options.photo or test_dataset.paths[0]
    print(f"{photo_path} is classified as {nn.load(f'{name}.safetensors').predict_classes(photo_path)[0]}")
    return 100 * model.evaluate(test_dataset)["accuracy"]


def create_stage(filters: int) -> nn.Sequential:
    conv_blocks = (
        nn.Sequential(nn.Conv2D(filters, 3, padding="same", bias=False), nn.BatchNorm(), nn.ReLU())
        for _ in range(2)
    )
    return nn.Sequential(*conv_blocks, nn.MaxPool2D(2))


small_cnn = nn.Sequential(
    nn.Normalize(), create_stage(32), create_stage(64), create_stage(128), nn.GlobalAvgPool(), nn.Dense(2)
)
scratch_accuracy = train_and_evaluate("cats_dogs_small", small_cnn, 32, 4e-3, options.epochs)
pretrained_accuracy = train_and_evaluate(
    "cats_dogs_resnet", nn.models.resnet18(options.weights, 2), options.size, 3e-3, 3
)
print(f"test accuracy: {scratch_accuracy:.1f}% from scratch, and {pretrained_accuracy:.1f}% pretrained")
