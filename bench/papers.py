"""Reproduce Hinton, Osindero and Teh (2006) and Hinton and Salakhutdinov (2006) on MNIST.

The hyperparameters were selected on the last 10,000 training images. With `validate`, those images replace
the test set.
"""

import copy
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

import fastnn as nn
from results import MetricResult

FIT_OPTIONS = {"batch_size": 100, "verbose": False}
HIDDEN_WIDTHS = [500, 500, 2000]


def create_sgd_options(
    learning_rate: float, epochs: int, final_learning_rate: float = 0.0
) -> dict[str, object]:
    schedule = nn.WarmUp(nn.CosineDecay(learning_rate, epochs=epochs, final=final_learning_rate), steps=1000)
    return {"optimizer": nn.SGD(schedule, momentum=0.9), "epochs": epochs, **FIT_OPTIONS}


class PaperExperiments:
    def __init__(self, data_directory: Path, seed: int, validate: bool) -> None:
        (x, y), (x_test, y_test) = nn.datasets.mnist(data_directory / "mnist")
        if validate:
            x, y, x_test, y_test = x[:-10_000], y[:-10_000], x[-10_000:], y[-10_000:]
        self.x, self.y, self.x_test, self.y_test = x / np.float32(255), y, x_test / np.float32(255), y_test
        self.seed = seed

    def compute_error_percent(self, model: nn.Model) -> float:
        return 100 * float(np.mean(model.predict_classes(self.x_test) != self.y_test))

    @cached_property
    def partly_trained_network(self) -> nn.DeepBeliefNetwork:
        network = nn.DeepBeliefNetwork(HIDDEN_WIDTHS, penalty=nn.L2(1e-4), seed=self.seed)
        for layer_index in (0, 1):
            network.fit(self.x, layer=layer_index, **create_sgd_options(0.1, 30, final_learning_rate=0.01))
        return network

    @cached_property
    def unsupervised_network(self) -> nn.DeepBeliefNetwork:
        network = copy.deepcopy(self.partly_trained_network)
        network.fit(self.x, layer=2, **create_sgd_options(0.1, 20, final_learning_rate=0.01))
        return network

    def run_pretrained(self) -> Iterator[MetricResult]:
        model = self.unsupervised_network.classifier(10)
        loss, optimizer = nn.CrossEntropy(label_smoothing=0.05), nn.Adam(nn.CosineDecay(1e-3, epochs=20))
        model.fit(self.x, self.y, loss=loss, optimizer=optimizer, epochs=20, **FIT_OPTIONS)
        yield MetricResult(
            "784-500-500-2000-10, pretrained and then fine-tuned with backpropagation, % error",
            self.compute_error_percent(model),
            1.2,
            max_value=1.3,
        )

    def run_dbn(self) -> Iterator[MetricResult]:
        network = copy.deepcopy(self.partly_trained_network)
        network.layers[2].steps, network.layers[2].mean_field = 3, False
        network.fit(self.x, self.y, layer=2, **create_sgd_options(0.05, 10))
        yield MetricResult(
            "deep belief network before up-down fine-tuning, % error",
            greedy_error := self.compute_error_percent(network),
        )
        for layer in network.layers:
            layer.penalty = nn.L2(1e-5)
        network.up_down(self.x, self.y, **create_sgd_options(0.04, 60))
        yield MetricResult(
            "deep belief network after up-down fine-tuning, % error",
            self.compute_error_percent(network),
            1.25,
            max_value=min(1.7, greedy_error),
        )
        classifier, labels = nn.models.lenet5(seed=self.seed), np.arange(1000) % 10
        classifier.fit(self.x * 255, self.y, epochs=5, **FIT_OPTIONS)
        predicted_labels = classifier.predict_classes(network.sample(len(labels), label=labels) * 255)
        yield MetricResult(
            "% of generated samples that a CNN classifies as the intended digit",
            100 * np.mean(predicted_labels == labels),
            min_value=80,
        )

    def run_autoencoder(self) -> Iterator[MetricResult]:
        options = {"mean_field": True, "penalty": nn.L2(1e-4)}
        layers = (
            *(nn.RBM(width, **options) for width in (1000, 500, 250)),
            nn.RBM(30, hidden_units="gaussian", **options),
        )
        stack = nn.Stack(*layers, seed=self.seed)
        for layer_index, learning_rate in enumerate((0.1, 0.1, 0.1, 0.001)):
            stack.fit(
                self.x,
                layer=layer_index,
                **create_sgd_options(learning_rate, 10, final_learning_rate=learning_rate / 10),
            )
        model, optimizer = stack.unrolled(), nn.Adam(nn.WarmUp(nn.CosineDecay(2e-3, epochs=30), steps=500))
        model.fit(self.x, self.x, loss="binary_cross_entropy", optimizer=optimizer, epochs=30, **FIT_OPTIONS)
        error = ((model.predict(self.x_test) - self.x_test) ** 2).sum(dtype=np.float64) / len(self.x_test)
        yield MetricResult(
            "autoencoder 784-1000-500-250-30, squared error per image", error, 3.0, max_value=4.0
        )
        train, test = (x.reshape(len(x), -1) - self.x.mean(axis=0).ravel() for x in (self.x, self.x_test))
        discarded_components = np.linalg.eigh(np.cov(train.T))[1][:, :-30]
        yield MetricResult(
            "PCA with 30 components, squared error per image",
            ((test @ discarded_components) ** 2).sum() / len(test),
            13.87,
        )

    def run_few_labels(self) -> Iterator[MetricResult]:
        """Compare pretraining with random initialization on 100 and 1,000 labeled samples.

        For every model, learning rate 1e-3 is within 0.1 points of the best of 1e-4, 3e-4 and 1e-3.
        """

        def create_random_model(activation: type[nn.Layer], initializer: str) -> nn.Model:
            hidden_layers = (
                layer
                for width in HIDDEN_WIDTHS
                for layer in (nn.Dense(width, initializer=initializer), activation())
            )
            return nn.Sequential(nn.Flatten(), *hidden_layers, nn.Dense(10), seed=self.seed)

        for label_count in (100, 1000):
            indices = np.concatenate(
                [np.flatnonzero(self.y == digit)[: label_count // 10] for digit in range(10)]
            )
            models = {
                "pretrained": self.unsupervised_network.classifier(10),
                "random initialization, sigmoid": create_random_model(nn.Sigmoid, "glorot"),
                "random initialization, ReLU": create_random_model(nn.ReLU, "he"),
            }
            for name, model in models.items():
                options = {
                    "optimizer": nn.Adam(nn.CosineDecay(1e-3, steps=1000)),
                    "epochs": 50_000 // label_count,
                }
                model.fit(
                    self.x[indices],
                    self.y[indices],
                    loss="cross_entropy",
                    batch_size=50,
                    verbose=False,
                    **options,
                )
                yield MetricResult(
                    f"{label_count:,} labeled samples, {name}, % error", self.compute_error_percent(model)
                )
