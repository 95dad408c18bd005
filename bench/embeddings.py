"""Time training with large embedding tables against PyTorch and JAX, and print a Markdown table.

Each model scores a row of one table against several rows of another, as examples/word2vec.py does. A
recommender has a user, a positive and a negative item, all uniformly distributed, so nearly every row misses
the cache. The words of word2vec follow Zipf's law. The peers also access only the rows of the batch.

python bench/embeddings.py
python bench/embeddings.py word2vec
"""

import argparse
import importlib
import os
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import numpy as np

from frameworks import TrainFunction
from interleaving import run_interleaved
from worker import FrameworkConfig, PreparedTask

LEARNING_RATES = {"Adam": 1e-2, "Adagrad": 5e-2, "SGD": 10.0}
SAMPLE_COUNT = 2**17
PEERS = [("pytorch", "eager"), ("jax", "step"), ("jax", "scan")]


@dataclass(frozen=True)
class EmbeddingTask:
    name: str
    row_count: int
    size: int
    batch_size: int
    optimizer: str = "Adam"

    def generate_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of indices, and a label for each but the first column: only one is positive."""
        rng = np.random.default_rng(0)
        if self.name.startswith("word2vec"):
            frequencies = 1 / np.arange(1, self.row_count + 1)
            subsampled = np.minimum(frequencies, np.sqrt(1e-3 * frequencies * frequencies.sum()))
            weights = [subsampled] * 2 + [frequencies**0.75] * 5
            x = np.column_stack([rng.choice(len(row), SAMPLE_COUNT, p=row / row.sum()) for row in weights])
        else:
            x = rng.integers(self.row_count, size=(SAMPLE_COUNT, 3))
        return x.astype(np.int32), np.tile(np.eye(1, x.shape[1] - 1, dtype=np.float32), (len(x), 1))

    def prepare_functions(self, config: FrameworkConfig) -> PreparedTask:
        tables = np.random.default_rng(1).random((2, self.row_count, self.size), np.float32)
        tables -= 0.5
        create_trainer, distribution = {
            "fastnn": (create_fastnn_trainer, "fastnn"),
            "pytorch": (create_pytorch_trainer, "torch"),
            "jax": (partial(create_jax_trainer, variant=config.variant), "jax"),
        }[config.framework]
        bind_data, (x, y) = create_trainer(self, tables), self.generate_data()
        train_on_batch = bind_data(x[: self.batch_size], y[: self.batch_size])
        return version(distribution), len(x) // self.batch_size, train_on_batch, bind_data(x, y)


def create_fastnn_trainer(task: EmbeddingTask, tables: np.ndarray):
    import fastnn as nn

    class TwoTables(nn.Model):
        def __init__(self):
            super().__init__(seed=0)
            self.queries = nn.Embedding(task.row_count, task.size, sparse=task.optimizer == "Adam")
            self.candidates = nn.Embedding(task.row_count, task.size, sparse=task.optimizer == "Adam")

        def forward(self, x):
            return nn.ops.sum(self.queries(x[:, :1]) * self.candidates(x[:, 1:]), axis=-1)

    model, optimizer = TwoTables(), getattr(nn, task.optimizer)(LEARNING_RATES[task.optimizer])
    model.predict([[0, 0]])
    for parameter, table in zip(model.parameters().values(), tables, strict=True):
        parameter.assign(table)
    options = {"optimizer": optimizer, "batch_size": task.batch_size, "shuffle": False, "verbose": False}

    def train_epochs(x, y, epoch_count):
        return model.fit(x, y, loss="binary_cross_entropy", epochs=epoch_count, **options)["loss"][-1]

    return lambda x, y: partial(train_epochs, x, y)


def create_pytorch_trainer(task: EmbeddingTask, tables: np.ndarray):
    import torch

    torch.set_flush_denormal(True)
    queries, candidates = (
        torch.nn.Embedding.from_pretrained(torch.from_numpy(table), freeze=False, sparse=True)
        for table in tables
    )
    optimizer_class = getattr(torch.optim, task.optimizer.replace("Adam", "SparseAdam"))
    optimizer = optimizer_class([queries.weight, candidates.weight], LEARNING_RATES[task.optimizer])

    def train_epochs(batches, epoch_count):
        for x, y in batches * epoch_count:
            optimizer.zero_grad()
            logits = (queries(x[:, :1]) * candidates(x[:, 1:])).sum(-1)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, y)
            loss.backward()
            optimizer.step()
        return loss.item()

    def bind_data(x, y) -> TrainFunction:
        columns = (
            torch.from_numpy(x).long().split(task.batch_size),
            torch.from_numpy(y).split(task.batch_size),
        )
        return partial(train_epochs, list(zip(*columns, strict=True)))

    return bind_data


def _update_jax_rows(optimizer: str, arrays, indices, gradients, step):
    """Return a table and its slots after an update of the rows `indices`. JAX has no sparse optimizers."""
    import jax.numpy as jnp

    (table, *slots), rate = arrays, LEARNING_RATES[optimizer]
    if optimizer == "SGD":
        return [table.at[indices].add(-rate * gradients)]
    # Sum the gradients of equal indices at one of their positions. This is faster than `jnp.unique`.
    *slots, owners = slots
    positions = jnp.arange(len(indices))
    owners = owners.at[indices].set(positions)
    gradients = jnp.zeros_like(gradients).at[owners[indices]].add(gradients)
    targets = jnp.where(owners[indices] == positions, indices, len(table))  # others are dropped
    if optimizer == "Adam":
        moments = [
            0.9 * slots[0][indices] + 0.1 * gradients,
            0.999 * slots[1][indices] + 0.001 * gradients**2,
        ]
        slots = [slot.at[targets].set(rows) for slot, rows in zip(slots, moments, strict=True)]
        # Reading the slots again lets XLA update them in place.
        directions = slots[0][indices] / (jnp.sqrt(slots[1][indices]) + 1e-8)
        rate *= jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    else:
        slots = [slots[0].at[targets].add(gradients**2)]
        directions = gradients / (jnp.sqrt(slots[0][indices]) + 1e-10)
    return [table.at[targets].add(-rate * directions), *slots, owners]


def create_jax_trainer(task: EmbeddingTask, tables: np.ndarray, variant: str):
    import jax
    import jax.numpy as jnp

    def compute_loss(rows, y):
        logits = (rows[0] * rows[1]).sum(-1)
        return (jax.nn.softplus(logits) - y * logits).mean()

    def take_step(state, batch):
        (step, groups), (x, y) = state, batch
        indices = x[:, :1], x[:, 1:]
        loss, gradients = jax.value_and_grad(compute_loss)([groups[i][0][indices[i]] for i in range(2)], y)
        groups = [
            _update_jax_rows(task.optimizer, arrays, rows.ravel(), gradient.reshape(-1, task.size), step)
            for arrays, rows, gradient in zip(groups, indices, gradients, strict=True)
        ]
        return (step + 1, groups), loss

    def create_arrays(table):
        slots = [jnp.zeros(table.shape) for _ in range({"SGD": 0, "Adagrad": 1, "Adam": 2}[task.optimizer])]
        return [jnp.array(table), *slots, *([jnp.zeros(len(table), int)] if slots else [])]

    state = jnp.ones(()), list(map(create_arrays, tables))
    function = jax.jit(take_step if variant == "step" else partial(jax.lax.scan, take_step), donate_argnums=0)

    def train_epochs(arguments, epoch_count):
        nonlocal state
        for argument in arguments * epoch_count:
            state, loss = function(state, argument)
        return float(jax.block_until_ready((loss, state))[0].ravel()[-1])

    def bind_data(*arrays) -> TrainFunction:
        x, y = (array.reshape(-1, task.batch_size, array.shape[1]) for array in arrays)
        return partial(
            train_epochs, jax.device_put(list(zip(x, y, strict=True)) if variant == "step" else [(x, y)])
        )

    return bind_data


TASKS = {
    task.name: task
    for task in (
        EmbeddingTask("narrow", 4_000_000, 16, 256),
        EmbeddingTask("narrow-large-batch", 4_000_000, 16, 8192),
        EmbeddingTask("medium", 1_000_000, 64, 1024),
        EmbeddingTask("wide", 1_000_000, 128, 256),
        EmbeddingTask("wide-large-batch", 1_000_000, 128, 8192),
        EmbeddingTask("adagrad", 1_000_000, 64, 1024, "Adagrad"),
        EmbeddingTask("sgd", 1_000_000, 64, 1024, "SGD"),
        EmbeddingTask("word2vec", 200_000, 128, 1024),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=list(TASKS), help="default: all tasks")
    parser.add_argument("--rounds", type=int, default=5, help="timing rounds per configuration (default: 5)")
    options = parser.parse_args()
    configs = [FrameworkConfig(*pair, len(os.sched_getaffinity(0))) for pair in [("fastnn", "fit"), *PEERS]]
    print("| Task | Rows | Size | Batch | Optimizer | Step, ms | Speedup over PyTorch | Speedup over JAX |")
    print("| --- | ---: | ---: | ---: | --- | ---: | ---: | ---: |")
    for task in (TASKS[name] for name in options.names or TASKS):
        results = run_interleaved(task, configs, options.rounds, round_seconds=0.2)
        milliseconds, pytorch_milliseconds, *jax_milliseconds = (item.median_milliseconds for item in results)
        print(
            f"| {task.name} | {task.row_count:,} | {task.size} | {task.batch_size:,} | {task.optimizer} "
            f"| {milliseconds:.3g} | {pytorch_milliseconds / milliseconds:.1f}x "
            f"| {min(jax_milliseconds) / milliseconds:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    importlib.import_module("embeddings").main()  # workers unpickle a task by the name of its module
