"""Weights imported from PyTorch reproduce its outputs."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose
from torch import nn as tnn

import fastnn as nn
from tiny import LambdaLayer, assert_same_weights, generate_normal


def randomize_weights(module):
    torch.manual_seed(0)
    for submodule in module.modules():
        if isinstance(submodule, tnn.BatchNorm1d | tnn.BatchNorm2d | tnn.LayerNorm | tnn.PReLU):
            for name, tensor in submodule.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.2) if name in ("weight", "running_var") else tensor.normal_(0, 0.3)
    return module.eval()


def assert_same_outputs(model, module, x, torch_input):
    expected = module(torch.tensor(torch_input)).detach().numpy()
    assert_allclose(model.predict(x), expected, atol=1e-4 * max(np.abs(expected).max(), 1))


def create_cnn_pair():
    module = tnn.Sequential(
        *(tnn.Conv2d(4, 6, (3, 2), groups=2), tnn.BatchNorm2d(6), tnn.PReLU(6), tnn.MaxPool2d(2)),
        *(tnn.ConvTranspose2d(6, 5, 2, stride=2, bias=False), tnn.Conv2d(5, 3, 1), tnn.Flatten()),
        *(
            tnn.Dropout(),
            tnn.BatchNorm1d(144),
            tnn.ReLU(),
            tnn.Linear(144, 7),
            tnn.LayerNorm(7),
            tnn.Linear(7, 7),
        ),
    )
    model = nn.Sequential(
        *(nn.Conv2D(6, (3, 2), groups=2), nn.BatchNorm(), nn.PReLU(), nn.MaxPool2D(2)),
        *(nn.ConvTranspose2D(5, 2, stride=2, bias=False), nn.Conv2D(3, 1), nn.Flatten()),
        *(nn.BatchNorm(), nn.ReLU(), nn.Dense(7), nn.LayerNorm(), nn.Dense(7)),
    )
    return randomize_weights(module), model, generate_normal(3, 8, 9, 4)


def test_cnn_with_a_linear_layer_after_flattening_loads():
    module, model, x = create_cnn_pair()
    nn.load_torch_weights(model, module, input_shape=x.shape[1:])
    assert_same_outputs(model, module, x, x.transpose(0, 3, 1, 2))


class TorchTextModel(tnn.Module):
    def __init__(self, layer_type):
        super().__init__()
        self.words = tnn.Embedding(9, 6)
        self.cell = getattr(tnn, layer_type)(6, 4, 2, batch_first=True, bidirectional=True)
        self.filters, self.out = tnn.Conv1d(8, 3, 2), tnn.Linear(12 + 40, 2)

    def forward(self, x):
        steps = self.cell(self.words(x))[0]
        return self.out(torch.cat([steps.flatten(1), self.filters(steps.transpose(1, 2)).flatten(1)], 1))


class TextModel(nn.Model):
    def __init__(self, layer_type):
        self.encoder = nn.Sequential(
            nn.Embedding(9, 6),
            *(getattr(nn, layer_type)(4, return_sequences=True, bidirectional=True) for _ in "ab"),
        )
        self.filters, self.flatten, self.out = nn.Conv1D(3, 2), nn.Flatten(), nn.Dense(2)

    def forward(self, x):
        steps = self.encoder(x)
        return self.out(nn.ops.concatenate([self.flatten(steps), self.flatten(self.filters(steps))]))


@pytest.mark.parametrize("layer_type", ["LSTM", "GRU", "RNN"])
def test_stacked_recurrent_layers_followed_by_a_convolution_load(layer_type):
    module = randomize_weights(TorchTextModel(layer_type))
    model = TextModel(layer_type)
    x = np.arange(15).reshape(3, 5) % 9
    nn.load_torch_weights(model, module.state_dict(), input_shape=(5,))
    assert_same_outputs(model, module, x, x)


def test_sorted_state_dict_requires_names():
    module = randomize_weights(TorchTextModel("GRU"))
    model = TextModel("GRU")
    x = np.arange(15).reshape(3, 5) % 9
    state = dict(sorted(module.state_dict().items()))
    with pytest.raises(ValueError, match="pass names"):
        nn.load_torch_weights(model, state, input_shape=(5,))
    nn.load_torch_weights(model, state, names=["words", "cell.0", "cell.1", "filters", "out"])
    assert_same_outputs(model, module, x, x)


def test_mismatched_layer_is_named_and_no_weight_changes():
    module, model, x = create_cnn_pair()
    model.predict(x)
    original_state, module[-1] = model.state_dict(), tnn.Linear(7, 8)
    with pytest.raises(ValueError, match=r"'12' does not match Dense\(7\).*\(7, 8\)"):
        nn.load_torch_weights(model, module)
    assert_same_weights(model, original_state)


class TorchResNetBlock(tnn.Module):
    def __init__(self, channels, convolutions):
        super().__init__()
        self.convolution_count, stride = len(convolutions), max(stride for _, _, stride in convolutions)
        if (channels, 1) != (convolutions[-1][0], stride):
            self.downsample = tnn.Sequential(
                tnn.Conv2d(channels, convolutions[-1][0], 1, stride, bias=False),
                tnn.BatchNorm2d(convolutions[-1][0]),
            )
        for index, (filters, size, convolution_stride) in enumerate(convolutions, 1):
            self.add_module(
                f"conv{index}", tnn.Conv2d(channels, filters, size, convolution_stride, size // 2, bias=False)
            )
            self.add_module(f"bn{index}", tnn.BatchNorm2d(channels := filters))

    def forward(self, x):
        y = x
        for index in range(1, self.convolution_count + 1):
            y = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(y.relu() if index > 1 else y))
        return (y + getattr(self, "downsample", tnn.Identity())(x)).relu()


def create_torch_resnet(depths, is_bottleneck):
    """Return a PyTorch ResNet with timm's parameter names."""
    module, channels = tnn.Sequential(), 64
    submodules = {
        "conv1": tnn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": tnn.BatchNorm2d(64),
        "act": tnn.ReLU(),
        "pool": tnn.MaxPool2d(3, 2, 1),
    }
    for stage, depth in enumerate(depths):
        blocks, width = [], 64 * 2**stage
        for stride in [1 + (stage > 0)] + [1] * (depth - 1):
            convolutions = (
                [(width, 1, 1), (width, 3, stride), (width * 4, 1, 1)]
                if is_bottleneck
                else [(width, 3, stride), (width, 3, 1)]
            )
            blocks.append(TorchResNetBlock(channels, convolutions))
            channels = convolutions[-1][0]
        submodules[f"layer{stage + 1}"] = tnn.Sequential(*blocks)
    submodules |= {
        "mean": tnn.AdaptiveAvgPool2d(1),
        "flat": tnn.Flatten(),
        "fc": tnn.Linear(channels, 1000),
    }
    for name, submodule in submodules.items():
        module.add_module(name, submodule)
    return module


@pytest.mark.parametrize(
    ("name", "depths"), [("resnet18", (2, 2, 2, 2)), ("resnet34", (3, 4, 6, 3)), ("resnet50", (3, 4, 6, 3))]
)
def test_resnets_load_checkpoints_with_timm_names(name, depths, tmp_path):
    module = randomize_weights(create_torch_resnet(depths, name == "resnet50"))
    safetensors.numpy.save_file(
        {key: tensor.numpy() for key, tensor in module.state_dict().items()},
        file := tmp_path / "weights.safetensors",
    )
    pixels = np.random.default_rng(0).integers(256, size=(2, 65, 48, 3), dtype=np.uint8)
    scaled = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    assert_same_outputs(model := getattr(nn.models, name)(file), module, pixels, scaled.transpose(0, 3, 1, 2))
    assert_same_weights(getattr(nn.models, name)(weights=str(file), classes=2).body, model.body)


def move_channels_first(tensor):
    return np.moveaxis(tensor, -1, 1)


@pytest.mark.parametrize(
    ("row_shape", "submodules", "layers"),
    [
        ((5, 2), [tnn.Conv1d(2, 3, 1)], [nn.Conv1D(3, 1)]),
        (
            (6, 2),
            [tnn.Conv1d(2, 3, 2), tnn.ConstantPad1d(1, 0)],
            [nn.Conv1D(3, 2), LambdaLayer(lambda x: nn.ops.pad(x, [(0, 0), (1, 1), (0, 0)]))],
        ),
        (
            (3, 4, 2),
            [tnn.Conv2d(2, 3, 2), tnn.Upsample(scale_factor=2)],
            [nn.Conv2D(3, 2), nn.UpSample2D()],
        ),
        ((3, 4, 2), [tnn.Conv2d(2, 3, 1), tnn.ReLU()], [nn.Conv2D(3, 1), nn.ReLU()]),
    ],
)
def test_feature_order_is_tracked_through_ops_before_flattening(row_shape, submodules, layers):
    module = randomize_weights(tnn.Sequential(*submodules, tnn.Flatten(), tnn.LazyLinear(2)))
    module(torch.tensor(move_channels_first(x := generate_normal(3, *row_shape))))
    nn.load_torch_weights(
        model := nn.Sequential(*layers, nn.Flatten(), nn.Dense(2)), module, input_shape=row_shape
    )
    assert_same_outputs(model, module, x, move_channels_first(x))


def test_decoder_that_reshapes_linear_outputs_into_an_image_loads():
    module = tnn.Sequential(
        *(tnn.Linear(5, 24), tnn.BatchNorm1d(24), tnn.ReLU(), tnn.Unflatten(1, (4, 2, 3))),
        *(tnn.BatchNorm2d(4), tnn.Upsample(scale_factor=2), tnn.ConvTranspose2d(4, 2, 2, stride=2)),
    )
    model = nn.Sequential(
        *(nn.Dense(24), nn.BatchNorm(), nn.ReLU(), nn.Reshape((2, 3, 4))),
        *(nn.BatchNorm(), nn.UpSample2D(), nn.ConvTranspose2D(2, 2, stride=2)),
    )
    nn.load_torch_weights(model, randomize_weights(module), input_shape=(5,))
    x = generate_normal(3, 5)
    assert_allclose(move_channels_first(model.predict(x)), module(torch.tensor(x)).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("source", "layers", "message"),
    [
        (tnn.Sequential(tnn.RNN(2, 2, nonlinearity="relu")), [nn.RNN(2)], "nonlinearity='relu'"),
        (tnn.Sequential(tnn.LayerNorm(2, eps=0.1)), [nn.LayerNorm()], "eps=0.1"),
        (
            {"a.weight": np.eye(2), "b.weight": np.eye(2)},
            [nn.Dense(2, bias=False) for _ in "ab"],
            "pass names",
        ),
        ({"epoch": 3, "model": {}}, [nn.Dense(2)], "state_dict within"),
        ("weights.pt", [nn.Dense(2)], "torch.load"),
    ],
)
def test_invalid_or_ambiguous_source_is_rejected(source, layers, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.load_torch_weights(nn.Sequential(*layers), source, input_shape=(3, 2))


@pytest.mark.parametrize(
    ("torch_activation", "activation"), [(torch.nn.ReLU6, nn.ReLU), (torch.nn.Sigmoid, nn.Tanh)]
)
def test_different_final_activation_is_rejected(torch_activation, activation):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch_activation())
    with pytest.raises(ValueError, match="differs from PyTorch's"):
        nn.load_torch_weights(nn.Sequential(nn.Dense(8), activation()), module, input_shape=(4,))
