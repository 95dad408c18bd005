"""Time training and inference features against eager PyTorch, on a small and a large workload.

python bench/features.py [keyword ...]     # only the rows whose label contains a keyword
"""

import io
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch.nn import functional
from tqdm import tqdm

import fastnn as nn
from call_pairs import Call, Comparison, run_comparisons

CLASS_COUNT = 7


@dataclass
class Workload:
    """A two-layer network and its data, in fastnn and in PyTorch."""

    size_label: str
    sample_count: int
    feature_count: int
    unit_count: int
    batch_size: int

    def __post_init__(self) -> None:
        rng = np.random.default_rng(0)
        self.x = rng.standard_normal((self.sample_count, self.feature_count), np.float32)
        self.y = rng.integers(CLASS_COUNT, size=self.sample_count)
        self.fastnn_model = nn.Sequential(nn.Dense(self.unit_count), nn.ReLU(), nn.Dense(CLASS_COUNT))
        self.fastnn_model.fit(self.x, self.y, loss="cross_entropy", epochs=0)
        self.torch_model = torch.nn.Sequential(
            torch.nn.Linear(self.feature_count, self.unit_count),
            torch.nn.ReLU(),
            torch.nn.Linear(self.unit_count, CLASS_COUNT),
        )
        self.torch_adam = torch.optim.Adam(self.torch_model.parameters(), fused=True)
        self.array_batches = list(
            zip(
                *(np.split(array, self.sample_count // self.batch_size) for array in (self.x, self.y)),
                strict=True,
            )
        )
        self.tensor_batches = [tuple(map(torch.from_numpy, pair)) for pair in self.array_batches]

    def train_fastnn(self, *data: object, **options: object) -> None:
        self.fastnn_model.fit(
            *(data or (self.x, self.y)), **{"batch_size": self.batch_size, "verbose": False} | options
        )

    def train_torch(
        self,
        batches: Iterable[tuple[object, torch.Tensor]] = (),
        optimizer: torch.optim.Optimizer | None = None,
        loss: Callable[..., torch.Tensor] = functional.cross_entropy,
        should_clip: bool = False,
    ) -> None:
        optimizer = optimizer or self.torch_adam
        for x, y in batches or self.tensor_batches:
            optimizer.zero_grad()
            loss(self.torch_model(x), y).backward()
            if should_clip:
                torch.nn.utils.clip_grad_norm_(self.torch_model.parameters(), 1.0)
            optimizer.step()

    def evaluate_torch(self) -> None:
        with torch.inference_mode():
            outputs, y = self.torch_model(torch.from_numpy(self.x)), torch.from_numpy(self.y)
            functional.cross_entropy(outputs, y).item(), (outputs.argmax(1) == y).float().mean().item()


# The row label, fastnn's call and PyTorch's call.
type CallPairs = Iterator[tuple[str, Call, Call]]


def create_optimizer_calls(workload: Workload) -> CallPairs:
    for name, options in (("SGD", {"momentum": 0.9}), ("AdamW", {}), ("RMSprop", {}), ("Adagrad", {})):
        speed_options = {"foreach" if name == "RMSprop" else "fused": True}
        torch_optimizer = getattr(torch.optim, name)(
            workload.torch_model.parameters(), 1e-4, **options, **speed_options
        )
        yield (
            name,
            partial(workload.train_fastnn, optimizer=getattr(nn, name)(1e-4, **options)),
            partial(workload.train_torch, (), torch_optimizer),
        )


def create_control_calls(workload: Workload) -> CallPairs:
    module, micro_batch_size = workload.torch_model, workload.batch_size // 5
    hidden_weight, *other_parameters = module.parameters()
    muon, adamw = torch.optim.Muon([hidden_weight]), torch.optim.AdamW(other_parameters, fused=True)
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(module, multi_avg_fn=swa.get_ema_multi_avg_fn(0.99))

    def train_torch(*updates: Call, part_size: int = workload.batch_size) -> None:
        for x, y in workload.tensor_batches:
            module.zero_grad()
            for inputs, labels in zip(x.split(part_size), y.split(part_size), strict=True):
                (functional.cross_entropy(module(inputs), labels) * (part_size / len(x))).backward()
            for update in updates:
                update()

    train_adam = partial(workload.train_fastnn, optimizer=nn.Adam())
    yield (
        "Muon",
        partial(workload.train_fastnn, optimizer=nn.Muon()),
        partial(train_torch, muon.step, adamw.step),
    )
    yield (
        "a moving average of the weights",
        partial(train_adam, ema_decay=0.99),
        partial(train_torch, workload.torch_adam.step, partial(average.update_parameters, module)),
    )
    yield (
        "gradient accumulation over 5 micro-batches",
        partial(train_adam, micro_batch_size=micro_batch_size),
        partial(train_torch, workload.torch_adam.step, part_size=micro_batch_size),
    )


def create_monitoring_calls(workload: Workload) -> CallPairs:
    class FakeTerminal(io.StringIO):
        def isatty(self) -> bool:
            return True

    def fit_with_fastnn() -> None:
        with redirect_stderr(FakeTerminal()):
            workload.train_fastnn(
                optimizer=adam,
                epochs=3,
                validation=(workload.x, workload.y),
                metrics=["accuracy"],
                callbacks=[nn.EarlyStopping()],
                verbose=True,
            )

    def fit_with_torch() -> None:
        for _ in range(3):
            workload.train_torch(tqdm(workload.tensor_batches, file=FakeTerminal()), should_clip=True)
            workload.evaluate_torch()
            {name: tensor.clone() for name, tensor in workload.torch_model.state_dict().items()}

    adam = nn.Adam(clip_norm=1)
    yield (
        "validation, metrics, clipping, early stopping and a progress bar, 3 epochs",
        fit_with_fastnn,
        fit_with_torch,
    )
    yield (
        "evaluate",
        partial(workload.fastnn_model.evaluate, workload.x, workload.y, metrics=["accuracy"]),
        workload.evaluate_torch,
    )


def create_data_source_calls(workload: Workload) -> CallPairs:
    samples = list(zip(workload.x, workload.y, strict=True))
    yield (
        "an iterable",
        partial(workload.train_fastnn, lambda: iter(workload.array_batches)),
        workload.train_torch,
    )
    yield (
        "a map-style dataset",
        partial(workload.train_fastnn, samples),
        partial(
            workload.train_torch, torch.utils.data.DataLoader(samples, workload.batch_size, shuffle=True)
        ),
    )

    def train_batch_by_batch() -> None:
        for batch in workload.array_batches:
            workload.fastnn_model.train_on_batch(*batch)

    yield "train_on_batch", train_batch_by_batch, workload.train_torch


def create_custom_code_calls(workload: Workload) -> CallPairs:
    def compute_loss(_: object, x: Any, y: Any) -> Any:
        return nn.ops.cross_entropy(workload.fastnn_model(x), y)

    def run_custom_loop() -> None:
        for batch in workload.array_batches:
            adam.step(parameters, compute_loss_and_gradients(parameters, *batch)[1])

    adam = nn.Adam()
    parameters = workload.fastnn_model.trainable_parameters()
    compute_loss_and_gradients = nn.value_and_grad(compute_loss)
    yield "a custom loop with value_and_grad", run_custom_loop, workload.train_torch

    def compute_fastnn_loss(outputs: Any, targets: Any) -> Any:
        return nn.ops.log(1 + (outputs - targets) ** 2)

    def compute_torch_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.log(1 + (outputs - targets) ** 2).mean()

    targets = np.eye(CLASS_COUNT, dtype=np.float32)[workload.y]
    batches = [(x, functional.one_hot(y, CLASS_COUNT).float()) for x, y in workload.tensor_batches]
    yield (
        "a custom loss",
        partial(workload.train_fastnn, workload.x, targets, loss=compute_fastnn_loss),
        partial(workload.train_torch, batches, loss=compute_torch_loss),
    )


def create_sparse_matrix_calls(workload: Workload) -> CallPairs:
    x = scipy.sparse.random(
        workload.sample_count, 30 * workload.feature_count, 0.005, "csr", np.float32, np.random.default_rng(0)
    )
    workload.fastnn_model = nn.Sequential(nn.Dense(workload.unit_count), nn.ReLU(), nn.Dense(CLASS_COUNT))
    bag = torch.nn.EmbeddingBag(x.shape[1], workload.unit_count, mode="sum", include_last_offset=True)
    head = workload.torch_model[1:]
    adam = torch.optim.Adam([bag.weight, *workload.torch_model[2].parameters()], fused=True)
    workload.torch_model = lambda csr: head(bag(*map(torch.from_numpy, (csr.indices, csr.indptr, csr.data))))
    batches = [
        (x[index * workload.batch_size :][: workload.batch_size], y)
        for index, (_, y) in enumerate(workload.tensor_batches)
    ]
    yield (
        "sparse matrices",
        partial(workload.train_fastnn, x, workload.y, loss="cross_entropy"),
        partial(workload.train_torch, batches, adam),
    )


def create_variable_length_calls(workload: Workload) -> CallPairs:
    lengths = np.random.default_rng(0).integers(3, workload.batch_size, 8 * workload.batch_size)
    x = [workload.x[:length, :20] for length in lengths]
    y = workload.y[: len(lengths)]
    unit_count = workload.unit_count // 5
    workload.fastnn_model = nn.Sequential(nn.LSTM(unit_count), nn.Dense(CLASS_COUNT))
    lstm, head = torch.nn.LSTM(20, unit_count), torch.nn.Linear(unit_count, CLASS_COUNT)
    adam = torch.optim.Adam([*lstm.parameters(), *head.parameters()], fused=True)
    # Padding is faster in PyTorch than packing is.
    workload.torch_model = lambda padded: head(
        lstm(padded[0])[0][padded[1] - 1, torch.arange(workload.batch_size)]
    )
    batches = [
        (
            (
                torch.nn.utils.rnn.pad_sequence([torch.tensor(x[index]) for index in indices]),
                torch.tensor(lengths[indices]),
            ),
            torch.tensor(y[indices]),
        )
        for indices in np.split(np.arange(len(x)), 8)
    ]
    yield (
        "variable-length sequences",
        partial(workload.train_fastnn, x, y, loss="cross_entropy"),
        partial(workload.train_torch, batches, adam),
    )


def create_prediction_calls(workload: Workload) -> CallPairs:
    def predict_with_torch(x: np.ndarray) -> None:
        with torch.inference_mode():
            workload.torch_model(torch.from_numpy(x)).numpy()

    def create_varying_batch_call(predict: Callable[[np.ndarray], object]) -> Call:
        batch_sizes = itertools.cycle(np.random.default_rng(0).permutation(500).tolist())
        return lambda: predict(workload.x[: 1 + next(batch_sizes)])

    yield (
        "predict with a new batch size",
        create_varying_batch_call(workload.fastnn_model.predict),
        create_varying_batch_call(predict_with_torch),
    )
    yield (
        "predict on all samples",
        partial(workload.fastnn_model.predict, workload.x),
        partial(predict_with_torch, workload.x),
    )


def create_serialization_calls(workload: Workload) -> CallPairs:
    def save_torch() -> None:
        torch.save(
            (workload.torch_model.state_dict(), workload.torch_adam.state_dict()), Path(directory, "torch")
        )

    def load_torch() -> None:
        model = torch.nn.Sequential(
            torch.nn.Linear(workload.feature_count, workload.unit_count),
            torch.nn.ReLU(),
            torch.nn.Linear(workload.unit_count, CLASS_COUNT),
        )
        weights, optimizer_state = torch.load(Path(directory, "torch"))
        model.load_state_dict(weights)
        torch.optim.Adam(model.parameters()).load_state_dict(optimizer_state)

    workload.train_fastnn(), workload.train_torch()
    with tempfile.TemporaryDirectory() as directory:
        workload.fastnn_model.save(path := Path(directory, "fastnn")), save_torch()
        yield "save", partial(workload.fastnn_model.save, path), save_torch
        yield "load", partial(nn.load, path), load_torch


def create_script_calls(workload: Workload) -> CallPairs:
    shape, unit_count, batch_size = workload.x.shape, workload.unit_count, workload.batch_size
    data_script = f"import numpy as np; x, y = np.ones({shape}, 'f'), np.ones({shape[0]}, int)"
    fastnn_script = f"""import fastnn as nn
model = nn.Sequential(nn.Dense({unit_count}), nn.ReLU(), nn.Dense({CLASS_COUNT}))
model.fit(x, y, loss="cross_entropy", epochs=5, batch_size={batch_size}, verbose=False)"""
    torch_script = f"""import torch; from torch import nn
model = nn.Sequential(nn.Linear({shape[1]}, {unit_count}), nn.ReLU(), nn.Linear({unit_count}, {CLASS_COUNT}))
adam = torch.optim.Adam(model.parameters(), fused=True)
for inputs, labels in 5 * list(zip(*(torch.from_numpy(array).split({batch_size}) for array in (x, y)))):
    adam.zero_grad(); nn.functional.cross_entropy(model(inputs), labels).backward(); adam.step()"""
    yield (
        "a complete script of 5 epochs",
        *(
            partial(subprocess.check_call, [sys.executable, "-c", f"{data_script}\n{script}"])
            for script in (fastnn_script, torch_script)
        ),
    )


def create_comparisons() -> Iterator[Comparison]:
    for factory in (
        create_optimizer_calls,
        create_control_calls,
        create_monitoring_calls,
        create_data_source_calls,
        create_custom_code_calls,
        create_sparse_matrix_calls,
        create_variable_length_calls,
        create_prediction_calls,
        create_serialization_calls,
        create_script_calls,
    ):
        for workload in (Workload("small", 1000, 20, 50, 20), Workload("large", 6000, 600, 900, 150)):
            for name, *calls in factory(workload):
                yield f"{name}, {workload.size_label}", "PyTorch", *calls


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    run_comparisons(create_comparisons(), sys.argv[1:])
