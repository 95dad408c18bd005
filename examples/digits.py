"""Train a small convolutional network on the bundled 8x8 digits."""

import fastnn as nn

(x, y), (x_test, y_test) = nn.datasets.digits()
model = nn.Sequential(
    nn.Rescale(1 / 16),
    nn.Conv2D(32, 3, padding="same"),
    nn.ReLU(),
    nn.Conv2D(64, 3, padding="same"),
    nn.ReLU(),
    nn.MaxPool2D(2),
    nn.Flatten(),
    nn.Dropout(0.3),
    nn.Dense(10),
    seed=0,
)
model.summary(x.shape[1:])
model.fit(x, y, loss="cross_entropy", epochs=15, validation=0.1, metrics=["accuracy"])
print(f"test accuracy: {model.evaluate(x_test, y_test)['accuracy']:.1%}")
