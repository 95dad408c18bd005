"""One module for each framework, imported only by the process that times it.

Each module defines `VERSION` and `Trainer(network, weights, variant)`. `trainer.bind_data(x, y)` converts the
data and returns a `TrainFunction`, which runs a given number of epochs with Adam. For one epoch of one batch,
it returns the loss before the update. All functions from one trainer update the same weights.
"""

from collections.abc import Callable

type TrainFunction = Callable[[int], float]

# Each framework's first variant is never pathologically slow, so it sets the warm-up timeout of the others.
VARIANTS = {
    "fastnn": ("fit",),
    "pytorch": ("eager", "compile"),
    "jax": ("step", "scan"),
    "keras": ("graph", "xla"),
}
PEERS = [framework for framework in VARIANTS if framework != "fastnn"]

LEARNING_RATE = 1e-3
ADAM_EPSILON = 1e-8
BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.1
