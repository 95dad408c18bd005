"""Time the RBM and the perceptron against scikit-learn and a PyTorch RBM, and print a Markdown table.

Each framework runs in its own process, in interleaved rounds. A round is a complete `fit` of a new model on
float32 data.
"""

import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from worker import FrameworkConfig

ROUND_COUNT = 5


@dataclass(frozen=True)
class Case:
    sample_count: int
    feature_count: int
    unit_count: int  # hidden units of an RBM, or classes of a perceptron
    epochs: int
    batch_size: int = 0  # of an RBM; 0 selects the perceptron
    persistent: bool = True

    def __str__(self) -> str:
        epochs = f"{self.epochs} epoch{'s' * (self.epochs > 1)}"
        sizes = f"{self.sample_count:,} x {self.feature_count}, {epochs}"
        if not self.batch_size:
            return f"perceptron, {self.unit_count} classes; {sizes}"
        algorithm = "persistent" if self.persistent else "CD-1"
        return f"RBM {self.unit_count}, {algorithm}, batch {self.batch_size}; {sizes}"


CASES = [
    *(
        Case(6000, 784, 256, 2, batch_size, persistent)
        for persistent in (True, False)
        for batch_size in (10, 100)
    ),
    *(Case(1500, 64, 100, 20, batch_size) for batch_size in (10, 100)),
    Case(4000, 500, 2000, 1, 100),
    *(
        Case(*sizes)
        for sizes in [(150, 4, 3, 100), (1500, 64, 10, 20), (100_000, 20, 2, 5), (20_000, 784, 10, 5)]
    ),
]


@cache
def generate_data(case: Case) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.random((case.sample_count, case.feature_count), np.float32)
    return x, rng.integers(case.unit_count, size=case.sample_count)


def fit_with_fastnn(case: Case, x: np.ndarray, y: np.ndarray) -> None:
    import fastnn as nn

    if case.batch_size:
        rbm = nn.RBM(case.unit_count, persistent=case.persistent, chains=case.batch_size)
        rbm.fit(x, epochs=case.epochs, batch_size=case.batch_size, verbose=False)
    else:
        nn.Perceptron().fit(x, y, epochs=case.epochs, verbose=False)


def fit_with_sklearn(case: Case, x: np.ndarray, y: np.ndarray) -> None:
    from sklearn.linear_model import Perceptron
    from sklearn.neural_network import BernoulliRBM

    warnings.simplefilter("ignore")
    if case.batch_size:
        BernoulliRBM(case.unit_count, batch_size=case.batch_size, n_iter=case.epochs).fit(x)
    else:
        Perceptron(max_iter=case.epochs, tol=None).fit(x, y)


def fit_with_pytorch(case: Case, x: np.ndarray, _: np.ndarray) -> None:
    """Train an RBM without autograd, using in-place updates."""
    import torch

    def sample_bernoulli(probabilities: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(probabilities).lt_(probabilities)  # several times as fast as torch.bernoulli

    torch.set_flush_denormal(True)
    weight, learning_rate = 0.01 * torch.randn(case.feature_count, case.unit_count), 0.1 / case.batch_size
    visible_bias, hidden_bias = torch.zeros(case.feature_count), torch.zeros(case.unit_count)
    chains = torch.zeros(case.batch_size, case.unit_count)
    for _ in range(case.epochs):
        for visible in torch.from_numpy(x).split(case.batch_size):
            hidden = torch.addmm(hidden_bias, visible, weight).sigmoid_()
            chain_start = chains if case.persistent else sample_bernoulli(hidden)
            negative_visible = sample_bernoulli(torch.addmm(visible_bias, chain_start, weight.T).sigmoid_())
            negative_hidden = torch.addmm(hidden_bias, negative_visible, weight).sigmoid_()
            chains = sample_bernoulli(negative_hidden) if case.persistent else chains
            weight.addmm_(visible.T, hidden, alpha=learning_rate).addmm_(
                negative_visible.T, negative_hidden, alpha=-learning_rate
            )
            hidden_bias.add_((hidden - negative_hidden).sum(0), alpha=learning_rate)
            visible_bias.add_((visible - negative_visible).sum(0), alpha=learning_rate)


def time_fit(fit: Callable[..., None], case: Case) -> float:
    x, y = generate_data(case)
    time.sleep(0.2)  # lets the previous framework's threads stop spinning
    start_time = time.perf_counter()
    fit(case, x, y)
    return time.perf_counter() - start_time


def main() -> None:
    environment = FrameworkConfig("pytorch", "eager", len(os.sched_getaffinity(0))).create_environment()
    os.environ.clear()
    os.environ.update(environment)
    fit_functions = (fit_with_fastnn, fit_with_sklearn, fit_with_pytorch)
    pools = {fit: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for fit in fit_functions}
    print(
        "| Model and data | fastnn, ms | Speedup over scikit-learn | Speedup over PyTorch |\n"
        "| --- | ---: | ---: | ---: |"
    )
    for case in CASES:
        supported_functions = [
            fit_with_fastnn,
            *[fit_with_sklearn] * case.persistent,
            *[fit_with_pytorch] * bool(case.batch_size),
        ]
        rounds = [
            {fit: pools[fit].submit(time_fit, fit, case).result() for fit in supported_functions}
            for _ in range(ROUND_COUNT)
        ]
        median_seconds = {
            fit: statistics.median(timings[fit] for timings in rounds) for fit in supported_functions
        }
        speedups = [
            f"{median_seconds[fit] / median_seconds[fit_with_fastnn]:.1f}x" if fit in median_seconds else ""
            for fit in fit_functions[1:]
        ]
        print(
            f"| {case} | {1000 * median_seconds[fit_with_fastnn]:.3g} | {' | '.join(speedups)} |", flush=True
        )


if __name__ == "__main__":
    main()
