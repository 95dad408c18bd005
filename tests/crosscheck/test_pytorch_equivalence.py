"""Optimizers, schedules, losses and layers match PyTorch's, and `fit` accepts its data loaders."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils import data

import fastnn as nn
from fastnn import ops
from tiny import (
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    generate_normal,
    generate_sequences,
)

X, Y = create_tabular_data()
optim = torch.optim
OPTIMIZERS = [
    (partial(nn.SGD, 0.1), partial(optim.SGD, lr=0.1)),
    (partial(nn.SGD, 0.1, momentum=0.9), partial(optim.SGD, lr=0.1, momentum=0.9)),
    (
        partial(nn.SGD, 0.1, momentum=0.9, nesterov=True),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    ),
    (nn.Adam, optim.Adam),
    (nn.AdamW, optim.AdamW),
    (nn.RMSprop, partial(optim.RMSprop, lr=1e-3)),
    (
        partial(nn.RMSprop, 1e-3, beta=0.9, momentum=0.5),
        partial(optim.RMSprop, lr=1e-3, alpha=0.9, momentum=0.5),
    ),
    (nn.Adagrad, optim.Adagrad),
]


@pytest.mark.parametrize(("create_optimizer", "create_torch_optimizer"), OPTIMIZERS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_decay": 0.1}, {"clip_norm": 0.3, "clip_value": 0.05, "weight_decay": 0.1}],
    ids=repr,
)
def test_optimizer_matches_pytorch(create_optimizer, create_torch_optimizer, settings):
    model = create_mlp()
    model.predict(X)
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in model.state_dict().items()}
    optimizer = create_torch_optimizer(
        weights.values(), **{name: settings[name] for name in settings.keys() & {"weight_decay"}}
    )
    for _ in range(30):
        optimizer.zero_grad()
        hidden = torch.tanh(torch.tensor(X) @ weights["0.weight"] + weights["0.bias"])
        functional.cross_entropy(hidden @ weights["3.weight"] + weights["3.bias"], torch.tensor(Y)).backward()
        if "clip_norm" in settings:
            torch.nn.utils.clip_grad_norm_(weights.values(), settings["clip_norm"])
            torch.nn.utils.clip_grad_value_(weights.values(), settings["clip_value"])
        optimizer.step()
    create_fitted_model(X, Y, model, optimizer=create_optimizer(**settings), epochs=30, batch_size=40)
    assert_same_weights(model, {name: values.detach().numpy() for name, values in weights.items()}, 1e-5)


def create_warm_up_scheduler(optimizer):
    schedulers = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=9),
        lr_scheduler.CosineAnnealingLR(optimizer, 40),
    ]
    return lr_scheduler.SequentialLR(optimizer, schedulers, [10])


@pytest.mark.parametrize(
    ("schedule", "create_torch_scheduler"),
    [
        (nn.StepDecay(0.1, steps=7, factor=0.5), lambda optimizer: lr_scheduler.StepLR(optimizer, 7, 0.5)),
        (
            nn.CosineDecay(0.1, steps=50, final=0.01),
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 50, 0.01),
        ),
        (
            nn.OneCycle(0.1, steps=50),
            lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 50, cycle_momentum=False),
        ),
        (nn.WarmUp(nn.CosineDecay(0.1, steps=40), steps=10), create_warm_up_scheduler),
        (
            nn.ReduceOnPlateau(0.1, monitor="loss", factor=0.5, min_delta=0.02, minimum=0.002),
            lambda optimizer: lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.5, patience=2, threshold=0.02, threshold_mode="abs", min_lr=0.002
            ),
        ),
    ],
)
def test_schedule_matches_pytorch(schedule, create_torch_scheduler):
    logs = create_mlp().fit(
        X, Y, loss="cross_entropy", optimizer=nn.SGD(schedule), epochs=50, batch_size=40, verbose=False
    )
    scheduler = create_torch_scheduler(optimizer := optim.SGD([torch.zeros(1)], 0.1))
    for learning_rate, loss in zip(logs["learning_rate"], logs["loss"], strict=True):
        assert learning_rate == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*([loss] if isinstance(schedule, nn.ReduceOnPlateau) else []))


def assert_matches_pytorch(function, torch_function, *arrays):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = torch_function(*tensors)
    upstream = generate_normal(*expected.shape, seed=5)
    expected.backward(torch.tensor(upstream))
    (_, output), gradients = nn.value_and_grad(lambda xs: (ops.sum((y := function(*xs)) * upstream), y))(
        arrays
    )
    for actual, reference in zip(
        (output, *gradients), (expected.detach(), *(x.grad for x in tensors)), strict=True
    ):
        assert_allclose(actual, reference.numpy(), atol=1e-4 * float(reference.abs().max()))


LABELS, SOFT_TARGETS = np.where(np.arange(40) % 5, Y, -100), np.abs(np.tanh(generate_normal(40, 4, seed=2)))
CASES = {
    "mae": (
        partial(nn.MeanAbsoluteError(), targets=SOFT_TARGETS),
        partial(functional.l1_loss, target=torch.tensor(SOFT_TARGETS).double()),
    ),
    "huber": (
        partial(nn.Huber(delta=0.6), targets=SOFT_TARGETS),
        partial(functional.huber_loss, target=torch.tensor(SOFT_TARGETS).double(), delta=0.6),
    ),
    "binary": (
        partial(nn.BinaryCrossEntropy(), targets=SOFT_TARGETS),
        partial(functional.binary_cross_entropy_with_logits, target=torch.tensor(SOFT_TARGETS).double()),
    ),
    "smoothed": (
        partial(nn.CrossEntropy(label_smoothing=0.1, ignore_label=-100), targets=LABELS),
        partial(functional.cross_entropy, target=torch.tensor(LABELS), label_smoothing=0.1),
    ),
    **{
        name: (getattr(ops, name), getattr(functional, name))
        for name in ("gelu", "silu", "elu", "softplus", "leaky_relu")
    },
}


@pytest.mark.parametrize(("function", "torch_function"), CASES.values(), ids=CASES)
def test_loss_or_activation_matches_pytorch(function, torch_function):
    assert_matches_pytorch(function, torch_function, 3 * X)


def test_layer_norm_and_transposed_convolution_match_pytorch():
    assert_matches_pytorch(
        ops.layer_norm, lambda x, *weights: functional.layer_norm(x, (4,), *weights), X, X[0], X[1]
    )
    assert_matches_pytorch(
        partial(ops.conv_transpose, stride=2, padding=1),
        lambda x, weight: functional.conv_transpose2d(
            x.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1), stride=2, padding=1
        ).permute(0, 2, 3, 1),
        generate_normal(2, 5, 6, 3),
        generate_normal(4, 4, 7, 3),
    )


def test_ctc_matches_pytorch_on_long_ragged_sequences():
    sequence_lengths, label_counts = [400, 37, 150, 9], [60, 15, 0, 4]
    labels = [np.random.default_rng(count).integers(1, 30, count) for count in label_counts]
    logits = [3 * row for row in generate_sequences(sequence_lengths, 30)]
    loss, gradients = nn.value_and_grad(nn.CTC(blank=0))(logits, labels)
    tensors = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in logits]
    padded = torch.nn.utils.rnn.pad_sequence(tensors).log_softmax(-1)
    expected = functional.ctc_loss(
        padded, torch.tensor(np.concatenate(labels)), sequence_lengths, label_counts
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert_allclose(gradient, tensor.grad.numpy(), atol=1e-3 * float(tensor.grad.abs().max()))


class PairDataset(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return (torch.tensor(X[row, :1]), torch.tensor(X[row, 1:])), Y[row]


class PairStream(data.IterableDataset):
    def __iter__(self):
        return (PairDataset()[row] for row in range(40))


@pytest.mark.parametrize(
    "source",
    [PairDataset(), data.DataLoader(PairDataset(), 2), data.DataLoader(PairStream(), 2)],
    ids=["data set", "loader", "stream"],
)
def test_fit_accepts_pytorch_data_sets_and_loaders(source):
    options = {"epochs": 2, "batch_size": 2, "shuffle": False}
    model = create_fitted_model(
        source, None, nn.Sequential(nn.Concatenate(), create_mlp(), seed=0), validation=source, **options
    )
    assert_same_weights(model[1], create_fitted_model(X, Y, **options))
    assert_allclose(model.predict(source), model[1].predict(X), atol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_predict_accepts_a_loader_of_sequences_without_targets(batch_size):
    model, x = nn.Sequential(nn.GRU(3)), generate_sequences([2, 5, 3] * 3, 4)
    loader = data.DataLoader(list(map(torch.tensor, x)), batch_size, collate_fn=list)
    assert_allclose(model.predict(loader), model.predict(x), atol=1e-6)
