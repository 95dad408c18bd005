"""Parameter groups, Muon, weight averaging and accumulation give the weights of PyTorch in float64."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.optim import _muon, swa_utils

import fastnn as nn
from tiny import fit_quietly, generate_normal

X, Y = generate_normal(44, 5, 5, 2), np.arange(44) % 3
BATCH_SIZE, EPOCH_COUNT = 16, 3


class ChannelsLast(torch.nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


def convert_to_torch_layout(values):
    return values.transpose(3, 2, 0, 1) if values.ndim == 4 else values.T


def create_models(*, has_batch_norm=False):
    """Return equal networks. In both, the body is the first child and the head is the second."""
    norm, torch_norm = (
        (nn.BatchNorm(), torch.nn.BatchNorm1d(40, momentum=None)) if has_batch_norm else (None, None)
    )
    layers = nn.Conv2D(4, 3), nn.Tanh(), nn.Flatten(), nn.Dense(40), nn.Tanh(), norm
    model = nn.Classifier(nn.Sequential(*filter(None, layers)), nn.Dense(3), seed=0)
    model.predict(X)
    modules = [torch.nn.Conv2d(2, 4, 3), torch.nn.Tanh(), ChannelsLast(), torch.nn.Flatten()]
    modules += filter(None, [torch.nn.Linear(36, 40), torch.nn.Tanh(), torch_norm])
    module = torch.nn.Sequential(torch.nn.Sequential(*modules), torch.nn.Linear(40, 3)).double()
    for source, target in zip(model.trainable_parameters().values(), module.parameters(), strict=True):
        target.data = torch.tensor(convert_to_torch_layout(source.numpy()), dtype=torch.float64).contiguous()
    return model, module


def train_module(module, apply_gradients):
    x, y = torch.tensor(X, dtype=torch.float64).permute(0, 3, 1, 2), torch.tensor(Y)
    for _ in range(EPOCH_COUNT):
        for inputs, targets in zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True):
            module.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs), targets).backward()
            apply_gradients()


def assert_fit_matches(model, module, tolerance=1e-5, **options):
    fit_quietly(model, X, Y, epochs=EPOCH_COUNT, batch_size=BATCH_SIZE, shuffle=False, **options)
    for (name, actual), expected in zip(
        model.trainable_parameters().items(), module.parameters(), strict=True
    ):
        assert_allclose(
            convert_to_torch_layout(actual.numpy()), expected.detach(), atol=tolerance, err_msg=name
        )


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {})])
def test_groups_with_a_schedule_and_clipping(name, options):
    model, module = create_models()
    torch_groups = [
        {"params": [item], "lr": 0.002 if key[0] == "0" else 0.02, "weight_decay": 0.2 * ("weight" in key)}
        for key, item in module.named_parameters()
    ]
    optimizer = getattr(torch.optim, name)(torch_groups, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    def apply_gradients():
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        scheduler.step()

    train_module(module, apply_gradients)
    groups = [nn.ParameterGroup("body", learning_rate_scale=0.1), nn.ParameterGroup("*.bias", weight_decay=0)]
    options = options | {"weight_decay": 0.2, "clip_norm": 0.5, "groups": groups}
    assert_fit_matches(model, module, optimizer=getattr(nn, name)(nn.CosineDecay(0.02, steps=9), **options))


@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw", "spectral_unclamped"])
@pytest.mark.parametrize("nesterov", [False, True])
def test_muon_with_adamw(scaling, nesterov, monkeypatch):
    class Float64Torch:
        """PyTorch's Muon iterates in `torch.bfloat16`, whatever the type of its parameters."""

        bfloat16 = torch.float64

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(_muon, "torch", Float64Torch())
    model, module = create_models()
    hidden = module[0][0].weight, module[0][4].weight
    matrices = [weight.data.view(len(weight), -1) for weight in hidden]  # PyTorch's Muon rejects filters
    muon = torch.optim.Muon(matrices, lr=0.02, nesterov=nesterov, adjust_lr_fn=scaling)
    adamw = torch.optim.AdamW(list(set(module.parameters()) - set(hidden)), lr=0.002, weight_decay=0.1)

    def apply_gradients():
        for matrix, weight in zip(matrices, hidden, strict=True):
            matrix.grad = weight.grad.reshape(matrix.shape)
        muon.step()
        adamw.step()

    train_module(module, apply_gradients)
    assert_fit_matches(
        model, module, optimizer=nn.Muon(0.02, nesterov=nesterov, scaling=scaling, adamw_scale=0.1)
    )


def test_accumulation_with_a_short_batch_weights_and_clipping():
    model, module = create_models()
    optimizer, weights = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9), 1.0 + np.arange(44) % 5
    columns = (
        torch.tensor(X).double().permute(0, 3, 1, 2),
        torch.tensor(Y),
        torch.tensor(weights / weights.mean()),
    )
    for _ in range(EPOCH_COUNT):
        for x, y, factors in zip(*(column.split(BATCH_SIZE) for column in columns), strict=True):
            module.zero_grad()
            (torch.nn.functional.cross_entropy(module(x), y, reduction="none") * factors).mean().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
    options = {"optimizer": nn.SGD(0.1, momentum=0.9, clip_norm=0.5), "sample_weight": weights}
    assert_fit_matches(model, module, micro_batch_size=5, **options)


def test_weight_average():
    model, module = create_models(has_batch_norm=True)
    optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9)
    average = swa_utils.AveragedModel(
        module, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7), use_buffers=True
    )
    train_module(module, lambda: (optimizer.step(), average.update_parameters(module)))
    assert_fit_matches(model, average, optimizer=nn.SGD(0.05, momentum=0.9), ema_decay=0.7)
    expected = average.eval()(torch.tensor(X, dtype=torch.float64).permute(0, 3, 1, 2)).detach()
    assert_allclose(model.predict(X), expected, atol=1e-4)
