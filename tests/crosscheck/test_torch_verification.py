"""`load_torch_weights` reproduces a module's outputs, or raises with the cause and changes no weight."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn as tnn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import fastnn as nn
from fastnn import ops
from tiny import LambdaLayer, assert_same_weights, generate_normal


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class Lambda(tnn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run_module(module, x):
    """Call a module whose images and convolved sequences have their channels first."""
    tensor = torch.tensor(x, dtype=torch.float32)
    output = module.eval()(tensor.movedim(-1, 1) if x.ndim > 2 else tensor)
    return (output.movedim(1, -1) if output.ndim > 2 else output).detach().numpy()


def assert_loads(model, module, row_shape, source=None):
    nn.load_torch_weights(model, module if source is None else source, input_shape=row_shape)
    x = generate_normal(3, *row_shape, seed=5)
    assert_allclose(model.predict(x), run_module(module, x), atol=1e-4)


def assert_rejects(model, source, row_shape, message):
    model.predict(np.zeros((1, *row_shape)))
    original_state = model.state_dict()
    with pytest.raises(ValueError, match=message):
        nn.load_torch_weights(model, source)
    assert_same_weights(model, original_state)


class DoubledLinear(tnn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class RenamedLinear(tnn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("container", [tnn.Sequential, lambda *submodules: tnn.ModuleList(submodules)])
@pytest.mark.parametrize(
    ("submodules", "layers", "message"),
    [
        ([tnn.Conv2d(2, 2, 3, 2)], [nn.Conv2D(2, 3)], r"stride=\(2, 2\)"),
        ([tnn.Conv2d(2, 2, 3, dilation=2)], [nn.Conv2D(2, 3)], r"dilation=\(2, 2\)"),
        ([tnn.Conv2d(2, 2, 3, padding=1)], [nn.Conv2D(2, 3)], r"padding=\(1, 1\)"),
        # These two match only for odd input sizes.
        ([tnn.Conv2d(2, 2, 3, 2, 1)], [nn.Conv2D(2, 3, stride=2, padding="same")], "padding='same'"),
        (
            [tnn.Conv2d(2, 2, 1), tnn.MaxPool2d(3, 2, ceil_mode=True)],
            [nn.Conv2D(2, 1), nn.MaxPool2D(3, stride=2)],
            "ceil_mode=True",
        ),
        ([tnn.Conv2d(2, 2, 3, 1, 1, padding_mode="reflect")], [nn.Conv2D(2, 3, padding=1)], "reflect"),
        (
            [tnn.ConvTranspose2d(2, 2, 3, 2, 1, 1)],
            [nn.ConvTranspose2D(2, 3, stride=2, padding=1)],
            r"output_padding=\(1, 1\)",
        ),
        (
            [tnn.ConvTranspose2d(2, 2, 3, padding=1)],
            [nn.Conv2D(2, 3, padding=1)],
            "it is a .*ConvTranspose2d",
        ),
        (
            [tnn.AvgPool2d(3, 1, 1), tnn.Conv2d(2, 2, 1)],
            [nn.AvgPool2D(3, stride=1, padding=1), nn.Conv2D(2, 1)],
            "count_include_pad=True",
        ),
        ([tnn.Conv2d(2, 2, 1), tnn.MaxPool2d(2)], [nn.Conv2D(2, 1), nn.AvgPool2D(2)], "MaxPool2d"),
        ([tnn.BatchNorm2d(2, track_running_stats=False)], [nn.BatchNorm()], "track_running_stats=False"),
        ([tnn.GroupNorm(2, 2)], [nn.LayerNorm()], "it is a .*GroupNorm"),
        ([DoubledLinear(2, 2)], [nn.Dense(2)], "it is a .*DoubledLinear"),
    ],
)
def test_different_module_is_rejected_with_or_without_forward(submodules, layers, message, container):
    assert_rejects(nn.Sequential(*layers), container(*submodules), (7, 7, 2), message)


def test_settings_are_compared_if_the_module_returns_class_indices():
    module = tnn.Sequential(tnn.Conv1d(2, 3, 3, padding=1), Lambda(lambda x: x.argmax(1)))
    assert_rejects(nn.Sequential(nn.Conv1D(3, 3)), module, (6, 2), r"padding=\(1,\)")


def test_projected_lstm_is_rejected():
    assert_rejects(nn.Sequential(nn.LSTM(4)), tnn.LSTM(2, 4, proj_size=3), (5, 2), "proj_size=3")


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.LeakyReLU(0.2)])
def test_different_activation_is_rejected(activation):
    module = tnn.Sequential(tnn.Linear(3, 8), tnn.LeakyReLU(), tnn.Linear(8, 2))
    assert_rejects(nn.Sequential(nn.Dense(8), activation, nn.Dense(2)), module, (3,), r"output of Dense\(2\)")


@pytest.mark.parametrize(
    ("submodules", "layer", "row_shape"),
    [
        ([tnn.ZeroPad1d((2, 0)), tnn.Conv1d(2, 3, 3)], nn.Conv1D(3, 3, padding="causal"), (6, 2)),
        (
            [tnn.Conv1d(2, 3, 3, padding=2), Lambda(lambda x: x[..., :-2])],
            nn.Conv1D(3, 3, padding="causal"),
            (6, 2),
        ),
        (
            [tnn.Conv2d(2, 3, 3, padding="same", dilation=2)],
            nn.Conv2D(3, 3, padding=2, dilation=2),
            (6, 5, 2),
        ),
        ([tnn.Conv2d(2, 3, 3, padding_mode="reflect")], nn.Conv2D(3, 3), (6, 5, 2)),
        ([tnn.ConvTranspose2d(2, 3, 4, 2, 1)], nn.ConvTranspose2D(3, 4, stride=2, padding="same"), (3, 4, 2)),
        ([RenamedLinear(3, 3)], nn.Dense(3), (3,)),
        ([tnn.LayerNorm(3, bias=False)], nn.LayerNorm(), (3,)),
        ([tnn.BatchNorm1d(3, affine=False)], nn.BatchNorm(), (3,)),
    ],
)
def test_equivalent_module_with_other_settings_loads(submodules, layer, row_shape):
    assert_loads(nn.Sequential(layer), tnn.Sequential(*submodules), row_shape)


def test_square_weight_of_a_transformers_conv1d_is_not_transposed():
    class Conv1D(tnn.Module):
        def __init__(self):
            super().__init__()
            self.nf = 3
            self.weight = tnn.Parameter(torch.randn(3, 3))
            self.bias = tnn.Parameter(torch.randn(3))

        def forward(self, x):
            return x @ self.weight + self.bias

    assert_loads(nn.Sequential(nn.Dense(3)), tnn.Sequential(Conv1D()), (3,))


@pytest.mark.parametrize(
    "parametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        tnn.utils.spectral_norm,
        lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    ],
)
def test_parametrized_weight_loads_from_the_module_only(parametrize):
    module = tnn.Sequential(parametrize(tnn.Linear(4, 4)), tnn.Linear(4, 2))
    assert_loads(nn.Sequential(nn.Dense(4), nn.Dense(2)), module, (4,))
    assert_rejects(
        nn.Sequential(nn.Dense(4), nn.Dense(2)), module.state_dict(), (4,), "pass the module itself"
    )


def test_embedding_with_max_norm_loads_and_the_module_is_unchanged():
    module = tnn.Sequential(tnn.Embedding(6, 4, max_norm=1.0, padding_idx=0), tnn.Dropout())
    weight, random_state, tokens = module[0].weight.clone(), torch.get_rng_state(), np.arange(6)[None]
    nn.load_torch_weights(model := nn.Sequential(nn.Embedding(6, 4)), module, input_shape=(6,))
    assert module.training
    assert torch.equal(module[0].weight, weight)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_allclose(model.predict(tokens), module[0](torch.tensor(tokens)).detach(), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("is_module", [False, True])
def test_other_precisions_load(dtype, is_module):
    module, model, x = tnn.GRU(2, 3).to(dtype), nn.Sequential(nn.GRU(3)), generate_normal(2, 4, 2)
    nn.load_torch_weights(model, module if is_module else module.state_dict(), input_shape=(4, 2))
    expected = module.float()(torch.tensor(x, dtype=torch.float32).transpose(0, 1))[1][0]
    assert_allclose(model.predict(x), expected.detach(), atol=1e-5)


def test_shared_layers_load_and_conflicting_tied_weights_are_rejected():
    linear, dense = tnn.Linear(3, 3), nn.Dense(3)
    assert_loads(nn.Sequential(dense, nn.Tanh(), dense), tnn.Sequential(linear, tnn.Tanh(), linear), (3,))
    model = nn.Sequential(nn.Dense(3), nn.Dense(3))
    model.predict(generate_normal(1, 3))
    model[1].weight = model[0].weight
    assert_rejects(model, tnn.Sequential(linear, tnn.Linear(3, 3)), (3,), "another layer that shares")


class TorchScale(tnn.Module):
    def __init__(self, size):
        super().__init__()
        self.gamma = tnn.Parameter(torch.randn(size))

    def forward(self, x):
        return x * self.gamma


class Scale(nn.Layer):
    def build(self, input_shape):
        self.gamma = nn.Parameter(input_shape)

    def forward(self, x):
        return x * self.gamma


def test_bare_parameter_is_paired_by_name():
    module = tnn.Sequential(tnn.Flatten(), TorchScale(12), tnn.Linear(12, 2))
    assert_loads(nn.Sequential(nn.Flatten(), Scale(), nn.Dense(2)), module, (2, 3, 2), module.state_dict())
    assert_rejects(nn.Sequential(nn.Flatten(), nn.Dense(2)), module, (2, 3, 2), r"PyTorch's \['1.gamma'\]")
    assert_rejects(
        nn.Sequential(Scale(), nn.Dense(2)), tnn.Linear(3, 2), (3,), r"model's parameters \['0.gamma'\]"
    )


def test_model_may_add_preprocessing_and_softmax():
    module = tnn.Sequential(tnn.Conv2d(2, 3, 2), tnn.Flatten(), tnn.Linear(18, 4))
    model = nn.Sequential(
        nn.Rescale(1 / 255, offset=-0.5), nn.Conv2D(3, 2), nn.Flatten(), nn.Dense(4), nn.Softmax()
    )
    nn.load_torch_weights(model, module, input_shape=(3, 4, 2))
    pixels = np.arange(48).reshape(2, 3, 4, 2) * 5
    assert_allclose(model.predict(pixels), ops.softmax(run_module(module, pixels / 255 - 0.5)), atol=1e-5)


@pytest.mark.parametrize("function", [lambda x: x.log_softmax(1), lambda x: x + torch.randn_like(x)])
def test_module_may_add_log_softmax_or_sampling(function):
    module = tnn.Sequential(tnn.Linear(3, 4), Lambda(function))
    model = nn.Sequential(nn.Dense(4))
    x = generate_normal(2, 3)
    nn.load_torch_weights(model, module, input_shape=(3,))
    assert_allclose(model.predict(x), run_module(module[0], x), atol=1e-5)


@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (0, 3, 2, 1)], ids=["channels first", "channels last"])
def test_feature_order_of_a_recurrent_layer_on_an_image_is_determined_by_running_the_module(axes):
    module = tnn.Sequential(
        *(tnn.Conv2d(1, 3, 2), Lambda(lambda x: x.permute(axes).flatten(2)), tnn.LayerNorm(12)),
        *(tnn.LSTM(12, 2, batch_first=True, bidirectional=True), Lambda(lambda pair: pair[0].mean(1))),
    )
    tnn.init.normal_(module[2].weight)
    model = nn.Sequential(
        *(nn.Conv2D(3, 2), LambdaLayer(lambda x: ops.transpose(x, (0, 2, 1, 3))), nn.Reshape((-1, 12))),
        *(nn.LayerNorm(), nn.LSTM(2, return_sequences=True, bidirectional=True), nn.GlobalAvgPool()),
    )
    assert_rejects(model, module.state_dict(), (5, 7, 1), "feature order .* is ambiguous")
    assert_loads(model, module, (5, 7, 1))


def test_module_that_flattens_with_channels_last_loads():
    module = tnn.Sequential(
        tnn.Conv2d(2, 3, 2), Lambda(lambda x: x.movedim(1, -1).flatten(1)), tnn.Linear(18, 2)
    )
    assert_loads(nn.Sequential(nn.Conv2D(3, 2), nn.Flatten(), nn.Dense(2)), module, (3, 4, 2))


def test_state_dict_loads_into_a_model_that_transposes_before_flattening():
    module = tnn.Sequential(tnn.Conv2d(2, 3, 2), tnn.Flatten(), tnn.Linear(18, 2))
    transpose = LambdaLayer(lambda x: ops.transpose(x, (0, 3, 1, 2)))
    assert_loads(
        nn.Sequential(nn.Conv2D(3, 2), transpose, nn.Flatten(), nn.Dense(2)),
        module,
        (3, 4, 2),
        module.state_dict(),
    )


def test_state_dict_loads_into_a_residual_block_on_a_flattened_image():
    class TorchResidual(tnn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    module = tnn.Sequential(
        tnn.Flatten(), TorchResidual(tnn.Linear(12, 5), tnn.Linear(5, 12)), tnn.Linear(12, 2)
    )
    model = nn.Sequential(nn.Flatten(), nn.Residual(nn.Dense(5), nn.Dense(12)), nn.Dense(2))
    assert_loads(model, module, (2, 3, 2), module.state_dict())
