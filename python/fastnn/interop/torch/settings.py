"""Compares the hyperparameters of PyTorch modules with those of fastnn's layers."""

from collections.abc import Iterable, Mapping

import numpy as np

from ...layers.activations import GELU, PReLU
from ...layers.base import Layer
from ...layers.convolution import Conv1D, Conv2D, ConvTranspose2D
from ...layers.dense import Dense
from ...layers.embedding import Embedding
from ...layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from ...layers.pooling import _Pool
from ...layers.recurrent import GRU, LSTM, RNN
from ...ops.normalization import EPSILON
from ...ops.pooling import create_pool_window
from ...ops.window import Window
from .modules import TorchModule

# For each layer, the classes of torch.nn that compute the same function.
TORCH_CLASSES: dict[type[Layer], tuple[str, ...]] = {
    Dense: ("Linear",),
    Conv1D: ("Conv1d",),
    Conv2D: ("Conv2d",),
    ConvTranspose2D: ("ConvTranspose2d",),
    BatchNorm: ("_BatchNorm", "SyncBatchNorm"),
    GroupNorm: ("GroupNorm",),
    LayerNorm: ("LayerNorm",),
    RMSNorm: ("RMSNorm",),
    PReLU: ("PReLU",),
    Embedding: ("Embedding",),
    LSTM: ("LSTM", "LSTMCell"),
    GRU: ("GRU", "GRUCell"),
    RNN: ("RNN", "RNNCell"),
}


def is_standard_module(layer: Layer, module: TorchModule) -> bool:
    """Return whether `module` is the counterpart of `layer` in torch.nn, with its `forward` unchanged."""
    expected_names = next(names for cls, names in TORCH_CLASSES.items() if isinstance(layer, cls))
    standard_classes = [cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn.modules")]
    subclasses = [cls for cls in type(module).__mro__ if cls not in standard_classes]
    is_overridden = any(vars(owner).keys() & {"forward", "_conv_forward"} for owner in (module, *subclasses))
    return not is_overridden and any(cls.__name__ in expected_names for cls in standard_classes)


def validate_settings(layer: Layer, module: TorchModule) -> None:
    """Raise for a setting of `module` that changes its results, and that no other op can compensate for."""
    expected = {"eps": getattr(layer, "epsilon", EPSILON), "nonlinearity": "tanh"}
    if isinstance(layer, BatchNorm):
        expected["track_running_stats"] = True
    if isinstance(layer, GroupNorm):
        expected["num_groups"] = layer.group_count
    if getattr(module, "padding", None) not in ("valid", (0,), (0, 0)):
        expected["padding_mode"] = "zeros"
    for setting, value in expected.items():
        if (actual := getattr(module, setting, value)) != value:
            raise ValueError(f"it has {setting}={actual!r}, expected {value!r} as in the layer")


def compare_geometry(layer: Layer, module: TorchModule) -> str | None:
    """Describe how the window of a standard convolution `module` differs from that of `layer`, if it does."""
    if not isinstance(layer, Conv1D | Conv2D | ConvTranspose2D):
        return None
    window = Window.from_arguments(
        layer._axes, layer.kernel_size, layer.stride, layer.padding, getattr(layer, "dilation", 1)
    )
    expected = {"stride": window.stride, "dilation": window.dilation, "groups": getattr(layer, "groups", 1)}
    for setting, value in expected.items():
        if (actual := getattr(module, setting)) != value:
            return f"it has {setting}={actual!r}, and the layer has {value!r}"
    padding_pairs = _get_padding_pairs(Window(window.size, window.stride, window.dilation, module.padding))
    description = f"padding={module.padding!r}"
    if module.transposed:
        pairs = zip(module.padding, module.output_padding, strict=True)
        padding_pairs = [(padding, padding - extra) for padding, extra in pairs]
        description += f" and output_padding={module.output_padding!r}"
    if padding_pairs != _get_padding_pairs(window, is_transposed=module.transposed):
        return f"it has {description}, which differs from the layer's padding={layer.padding!r}"
    return None


def compare_pooling(layers: Iterable[Layer], modules: Mapping[str, TorchModule]) -> str | None:
    """Describe a pooling module that no layer matches. They are paired only if their counts are equal."""
    pools = [layer for layer in layers if isinstance(layer, _Pool)]
    class_names = ("MaxPool1d", "MaxPool2d", "AvgPool1d", "AvgPool2d")
    torch_pools = {name: module for name, module in modules.items() if type(module).__name__ in class_names}
    for name, module in torch_pools.items() if len(pools) == len(torch_pools) else ():
        match = next((pool for pool in pools if _is_same_pool(pool, module)), None)
        if match is None:
            settings = ", ".join(f"{key}={getattr(module, key)!r}" for key in module.__constants__)
            return f"PyTorch's {name!r}, {type(module).__name__}({settings}), matches none of {pools}"
        pools.remove(match)
    return None


def compare_gelu(layers: Iterable[Layer], modules: Mapping[str, TorchModule]) -> str | None:
    """Describe a GELU module, if the model has GELU layers and none has its approximation."""
    flags = {layer.approximate for layer in layers if isinstance(layer, GELU)}
    for name, module in modules.items() if flags else ():
        setting = getattr(module, "approximate", None)
        if setting in ("none", "tanh") and (setting == "tanh") not in flags:
            form = "is exact" if setting == "tanh" else "has approximate=True"
            return f"PyTorch's {name!r} has approximate={setting!r}, and the layer GELU {form}"
    return None


def _is_same_pool(layer: _Pool, module: TorchModule) -> bool:
    if type(module).__name__ != f"{'Max' if layer._is_max_pool else 'Avg'}Pool{layer._axes}d":
        return False
    size, stride, padding, dilation = (
        tuple(np.broadcast_to(getattr(module, setting, 1), layer._axes).tolist())
        for setting in ("kernel_size", "stride", "padding", "dilation")
    )
    window = create_pool_window(layer._axes, layer.size, layer.stride, layer.padding)
    return (
        (size, stride, dilation) == (window.size, window.stride, window.dilation)
        and [(amount, amount) for amount in padding] == _get_padding_pairs(window)
        and not (module.ceil_mode and max(stride) > 1)
        and not (getattr(module, "count_include_pad", False) and any(padding))
        and getattr(module, "divisor_override", None) is None
    )


def _get_padding_pairs(window: Window, *, is_transposed: bool = False) -> list[tuple[int, int] | None]:
    """Return the padding before and after each axis, or None where it depends on the input size."""
    padding_pairs: list[tuple[int, int] | None] = []
    for axis, (size, stride, dilation) in enumerate(
        zip(window.size, window.stride, window.dilation, strict=True)
    ):
        total = size - stride if is_transposed else (size - 1) * dilation
        match window.padding:
            case "same" if is_transposed or stride == 1 or total == 0:
                padding_pairs.append((max(total, 0) // 2, total - max(total, 0) // 2))
            case "same":
                padding_pairs.append(None)
            case "causal":
                padding_pairs.append((total, 0))
            case _:
                padding_pairs.append(window.get_explicit_padding()[axis])
    return padding_pairs
