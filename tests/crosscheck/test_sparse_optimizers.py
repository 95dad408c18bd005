"""Row updates of embedding tables against PyTorch's sparse gradients, in float64."""

from functools import partial

import numpy as np
import pytest
import torch

import fastnn as nn
from two_towers import create_two_towers, generate_triples

ROW_COUNT, SIZE, BATCH_SIZE = 5000, 20, 64


@pytest.mark.parametrize(
    ("optimizer", "create_torch_optimizer", "is_sparse"),
    [
        (nn.Adam(0.01), partial(torch.optim.SparseAdam, lr=0.01), True),
        (
            nn.Adam(0.01, beta1=0.8, beta2=0.99, epsilon=1e-3),
            partial(torch.optim.SparseAdam, lr=0.01, betas=(0.8, 0.99), eps=1e-3),
            True,
        ),
        (nn.SGD(0.5), partial(torch.optim.SGD, lr=0.5), False),
        (nn.SGD(0.5, clip_norm=0.1), partial(torch.optim.SGD, lr=0.5), False),
        (nn.Adagrad(0.05), partial(torch.optim.Adagrad, lr=0.05), False),
    ],
)
def test_training_matches_pytorch(optimizer, create_torch_optimizer, is_sparse):
    model = create_two_towers(ROW_COUNT, SIZE, sparse=is_sparse)
    users, items = (
        torch.nn.Embedding.from_pretrained(
            torch.tensor(table, dtype=torch.float64), freeze=False, sparse=optimizer.clip_norm is None
        )
        for table in model.state_dict().values()
    )
    x, y = generate_triples(ROW_COUNT, 20 * BATCH_SIZE)
    # With equal items, a gradient is only rounding error, which Adam and Adagrad would scale up.
    x[:, 2] = np.where(x[:, 1] == x[:, 2], (x[:, 2] + 1) % ROW_COUNT, x[:, 2])
    model.fit(x, y, loss="mse", optimizer=optimizer, batch_size=BATCH_SIZE, shuffle=False, verbose=False)

    weights = [users.weight, items.weight]
    torch_optimizer = create_torch_optimizer(weights)
    for rows, targets in zip(*(torch.tensor(array).split(BATCH_SIZE) for array in (x, y)), strict=True):
        torch_optimizer.zero_grad()
        scores = (users(rows[:, 0]) * (items(rows[:, 1]) - items(rows[:, 2]))).sum(-1)
        (scores - targets).square().mean().backward()
        if optimizer.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights, optimizer.clip_norm)
        with torch.sparse.check_sparse_tensor_invariants():
            torch_optimizer.step()
    for actual, expected in zip(model.state_dict().values(), weights, strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=0, atol=1e-5)
