"""The PyTorch trainer, eager or compiled: channels-last, fused Adam, and batches sliced from a tensor."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import networks as net
from frameworks import ADAM_EPSILON, BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM, LEARNING_RATE, TrainFunction

VERSION = str(torch.__version__)


class Lambda(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Recurrent(nn.Module):
    """An LSTM or GRU. PyTorch has a second bias per gate, and those that fastnn lacks are fixed at zero."""

    def __init__(self, layer: net.LSTM | net.GRU, layer_weights: net.Weights) -> None:
        super().__init__()
        self.return_sequences = layer.return_sequences
        layer_class = nn.LSTM if isinstance(layer, net.LSTM) else nn.GRU
        self.cell = layer_class(len(layer_weights["weight_input"]), layer.units, batch_first=True)
        recurrent_bias = np.zeros_like(layer_weights["bias"])
        if isinstance(layer, net.GRU):
            recurrent_bias[-layer.units :] = layer_weights["bias_candidate"]
            is_candidate = torch.arange(3 * layer.units) >= 2 * layer.units
            self.cell.bias_hh_l0.register_hook(lambda gradient: gradient * is_candidate)
        else:
            self.cell.bias_hh_l0.requires_grad_(False)
        values = {
            "weight_ih_l0": layer_weights["weight_input"].T,
            "weight_hh_l0": layer_weights["weight_hidden"].T,
            "bias_ih_l0": layer_weights["bias"],
            "bias_hh_l0": recurrent_bias,
        }
        _load_weights(self.cell, values)

    def forward(self, x: Tensor) -> Tensor:
        outputs, state = self.cell(x)
        if self.return_sequences:
            return outputs
        return (state[0] if isinstance(state, tuple) else state).squeeze(0)


def _load_weights(module: nn.Module, values: net.Weights) -> nn.Module:
    for name, value in values.items():
        module.get_parameter(name).detach().copy_(torch.from_numpy(value))
    return module


def _expand_to_2d(values: net.Shape, fill: int = 1) -> net.Shape:
    """Left-pad `values` with `fill`. Sequences run as images of height 1, to use channels-last kernels."""
    return (fill, *values)[-2:]


def _create_conv_modules(node: net.Node, layer: net.Conv, layer_weights: net.Weights) -> list[nn.Module]:
    *spatial_shape, channels = node.input_shape
    total_padding = tuple(
        max((output_extent - 1) * layer.stride + layer.kernel_size - extent, 0)
        for extent, output_extent in zip(spatial_shape, node.output_shape[:-1], strict=True)
    )
    height, width = _expand_to_2d(total_padding, fill=0)
    kernel_size = _expand_to_2d((layer.kernel_size,) * len(spatial_shape))
    stride = _expand_to_2d((layer.stride,) * len(spatial_shape))
    padding = (height // 2, width // 2)
    conv = nn.Conv2d(
        channels, layer.filters, kernel_size, stride, padding, groups=layer.groups, bias=layer.bias
    )
    weight = layer_weights["weight"].reshape(*kernel_size, -1, layer.filters).transpose(3, 2, 0, 1)
    _load_weights(conv, layer_weights | {"weight": weight})
    if height % 2 or width % 2:  # Conv2d only pads symmetrically.
        return [nn.ZeroPad2d((0, width % 2, 0, height % 2)), conv]
    return [conv]


def _create_modules(node: net.Node, weights: net.Weights) -> list[nn.Module]:
    layer_weights = net.get_node_weights(node, weights)
    spatial_shape, channels = node.input_shape[:-1], node.input_shape[-1]
    match node.layer:
        case net.Dense(units):
            return [
                _load_weights(
                    nn.Linear(channels, units), layer_weights | {"weight": layer_weights["weight"].T}
                )
            ]
        case net.Conv():
            return _create_conv_modules(node, node.layer, layer_weights)
        case net.BatchNorm():
            layer_class = nn.BatchNorm2d if spatial_shape else nn.BatchNorm1d
            return [
                _load_weights(layer_class(channels, BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM), layer_weights)
            ]
        case net.ReLU():
            return [nn.ReLU(inplace=True)]
        case net.MaxPool(size):
            return [nn.MaxPool2d(_expand_to_2d((size,) * len(spatial_shape)))]
        case net.GlobalMaxPool():
            return [nn.MaxPool2d(_expand_to_2d(spatial_shape)), nn.Flatten()]
        case net.GlobalAvgPool():
            return [nn.AvgPool2d(_expand_to_2d(spatial_shape)), nn.Flatten()]
        case net.Flatten():
            return [nn.Flatten()]
        case net.Embedding(vocabulary_size, size):
            return [_load_weights(nn.Embedding(vocabulary_size, size), layer_weights)]
        case net.LSTM() | net.GRU():
            return [Recurrent(node.layer, layer_weights)]
        case net.Residual():
            return [
                Residual(
                    *(
                        _create_sequential(branch, weights, bool(spatial_shape))
                        for branch in node.create_branch_nodes()
                    )
                )
            ]


def _create_layout_conversion(shape: net.Shape, channels_first: bool) -> Lambda:
    """Return a module that permutes to or from PyTorch's channels-first axis order, without a copy."""
    if channels_first:
        return Lambda(lambda x: x.reshape(-1, *_expand_to_2d(shape[:-1]), shape[-1]).permute(0, 3, 1, 2))
    return Lambda(lambda x: x.permute(0, 2, 3, 1).reshape(-1, *shape))


def _create_sequential(nodes: list[net.Node], weights: net.Weights, channels_first: bool) -> nn.Sequential:
    """Return the modules for `nodes`. `channels_first` is the axis order of both input and output."""
    modules: list[nn.Module] = []
    is_channels_first = channels_first
    for node in nodes:
        if len(node.input_shape) == 1:
            is_channels_first = False
        elif not isinstance(node.layer, net.ReLU):
            needs_channels_first = not isinstance(node.layer, net.Dense | net.Flatten | net.LSTM | net.GRU)
            if needs_channels_first != is_channels_first:
                modules.append(_create_layout_conversion(node.input_shape, needs_channels_first))
            is_channels_first = needs_channels_first
        modules += _create_modules(node, weights)
    if is_channels_first != channels_first and len(nodes[-1].output_shape) > 1:
        modules.append(_create_layout_conversion(nodes[-1].output_shape, channels_first))
    return nn.Sequential(*modules)


def build_model(network: net.Network, weights: net.Weights) -> nn.Module:
    """Return a model that takes and returns tensors in fastnn's axis order."""
    model = _create_sequential(
        net.create_nodes(network.layers, network.input_shape), weights, channels_first=False
    )
    return model.to(memory_format=torch.channels_last)


class Trainer:
    def __init__(
        self,
        network: net.Network,
        weights: net.Weights,
        variant: str,
        precision: str = "float32",
        rank_count: int = 1,
    ) -> None:
        # Threads inherit this setting, so it must precede any call that starts them.
        torch.set_flush_denormal(True)
        model = build_model(network, weights)
        trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(trainable_parameters, LEARNING_RATE, eps=ADAM_EPSILON, fused=True)
        self.batch_size = network.batch_size // rank_count
        if rank_count > 1:
            model = nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=True, forward_sync_buffers=False
            )

        def compute_loss(x: Tensor, y: Tensor) -> Tensor:
            return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

        if precision == "bfloat16":
            compute_loss = torch.autocast("cpu", torch.bfloat16)(compute_loss)

        self.compute_loss = (
            torch.compile(compute_loss, dynamic=False) if variant == "compile" else compute_loss
        )

    def bind_data(self, x: np.ndarray, y: np.ndarray) -> TrainFunction:
        inputs = torch.from_numpy(x).split(self.batch_size)
        labels = torch.from_numpy(y).long().split(self.batch_size)
        batches = list(zip(inputs, labels, strict=True))

        def train_epochs(epoch_count: int) -> float:
            for batch in batches * epoch_count:
                self.optimizer.zero_grad()
                loss = self.compute_loss(*batch)
                loss.backward()
                self.optimizer.step()
            return loss.item()

        return train_epochs
