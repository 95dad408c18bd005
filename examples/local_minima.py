"""Count how often a 2-2-1 network fails on XOR, with gradient descent and three remedies for local minima."""

import argparse

import fastnn as nn

X, Y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
# 10 epochs over 1,000 copies are 10,000 full-batch updates on the four samples.
FIT_OPTIONS = {"x": X * 1000, "y": Y * 1000, "batch_size": 4, "shuffle": False, "epochs": 10}
FIT_OPTIONS |= {"loss": "binary_cross_entropy", "verbose": False}


def create_network(seed: int) -> nn.Sequential:
    return nn.Sequential(nn.Dense(2), nn.Sigmoid(), nn.Dense(1), seed=seed)


def create_optimizer(noise: float = 0.0) -> nn.SGD:
    """Return SGD with weight decay, without which `noise` saturates the sigmoids and more runs fail."""
    return nn.SGD(5.0, weight_decay=1e-3, gradient_noise=noise)


def train_with_gradient_descent(seed: int) -> nn.Model:
    (model := create_network(seed)).fit(optimizer=create_optimizer(), **FIT_OPTIONS)
    return model


def train_with_restarts(seed: int) -> nn.Model:
    return nn.random_restarts(
        create_network, restarts=5, seed=seed, optimizer=create_optimizer(), **FIT_OPTIONS
    ).model


def train_with_gradient_noise(seed: int) -> nn.Model:
    (model := create_network(seed)).fit(optimizer=create_optimizer(noise=0.3), **FIT_OPTIONS)
    return model


def train_with_genetic_algorithm(seed: int) -> nn.Model:
    def compute_fitness(model: nn.Model) -> float:
        return -model.evaluate(X, Y, loss="binary_cross_entropy")["loss"]

    options = {"population": 100, "spread": 5, "mutation": 5, "mutation_rate": 0.6}
    nn.evolve(model := create_network(seed), compute_fitness, target=-0.1, verbose=False, **options)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seed_count = parser.parse_args().seeds
    methods = {
        "plain gradient descent": train_with_gradient_descent,
        "best of five restarts": train_with_restarts,
        "gradient noise": train_with_gradient_noise,
        "genetic algorithm": train_with_genetic_algorithm,
    }
    for name, train_model in methods.items():
        failure_count = sum(
            ((train_model(seed).predict(X)[:, 0] > 0) != Y).any() for seed in range(seed_count)
        )
        print(f"{name}: failed on {failure_count} of {seed_count} seeds")
