"""LeNet-5 on MNIST (LeCun and Cortes), whose four IDX files are at https://yann.lecun.com/exdb/mnist."""

import argparse

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "data", nargs="?", help="the directory with the IDX files; if omitted, they are downloaded"
)
parser.add_argument("--epochs", type=int, default=15)
options = parser.parse_args()

(x, y), (x_test, y_test) = nn.datasets.mnist(options.data)
model = nn.Sequential(nn.RandomCrop(padding=1), nn.models.lenet5(), seed=0)
model.fit(
    x,
    y,
    loss="cross_entropy",
    optimizer=nn.Adam(nn.OneCycle(3e-3, epochs=options.epochs)),
    epochs=options.epochs,
    batch_size=64,
    validation=0.05,
    metrics=["accuracy"],
)
model.save("lenet.safetensors")

predictions = model.predict_classes(x_test)
error = 100 * (predictions != y_test).mean()
print(f"test error: {error:.2f}%")
nn.plot.confusion_matrix(y_test, predictions).figure.savefig("lenet.png")
