"""Each layer and loss in fastnn and in PyTorch, with the shapes of a small and a large batch."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module, ParameterList

    from fastnn import Layer

type InputShapes = tuple[tuple[int, ...], tuple[int, ...]]
type TorchFunction = Callable[..., Tensor]

VECTOR_SHAPES: InputShapes = (20, 50), (512, 1000)
SEQUENCE_SHAPES: InputShapes = (4, 20, 12), (48, 120, 100)
FEATURE_MAP_SHAPES: InputShapes = (4, 12, 12, 6), (48, 30, 30, 40)
RGB_IMAGE_SHAPES: InputShapes = (4, 12, 12, 3), (100, 64, 64, 3)


@dataclass(frozen=True)
class LayerCase:
    """A layer or loss in both frameworks.

    `create_fastnn(nn, channels)` returns a layer or loss, and `create_torch(torch, shape)` the equivalent
    function. Each receives its framework's module, so that a process imports only the one that it times.
    PyTorch receives images as channels-last tensors, and the inputs of its 1-D layers as channels-first.
    """

    shapes: InputShapes
    create_fastnn: Callable[[ModuleType, int], object]
    create_torch: Callable[[ModuleType, tuple[int, ...]], TorchFunction]
    target_type: str = ""  # for a loss: "labels", "values" or "ctc"
    is_channels_first: bool = False


def _create_same_name_case(name: str, shapes: InputShapes = VECTOR_SHAPES) -> LayerCase:
    return LayerCase(shapes, lambda nn, _: getattr(nn, name)(), lambda torch, _: getattr(torch.nn, name)())


def _create_window_case(name: str, torch_name: str, *arguments: int) -> LayerCase:
    """Return a pooling case, or a convolution case with equal input and output channel counts."""
    is_convolution, shapes = "Conv" in name, FEATURE_MAP_SHAPES if "2D" in name else SEQUENCE_SHAPES
    stride = {"stride": 2} if "Transpose" in name else {}
    return LayerCase(
        shapes,
        lambda nn, channels: getattr(nn, name)(*(channels,) * is_convolution, *arguments, **stride),
        lambda torch, shape: getattr(torch.nn, torch_name)(
            *shape[-1:] * 2 * is_convolution, *arguments, **stride
        ),
        is_channels_first=True,
    )


def _create_recurrent_case(name: str, **options: bool) -> LayerCase:
    return LayerCase(
        SEQUENCE_SHAPES,
        lambda nn, channels: getattr(nn, name)(channels, return_sequences=True, **options),
        lambda torch, shape: getattr(torch.nn, name)(shape[-1], shape[-1], batch_first=True, **options),
    )


def _wrap_in_module(torch: ModuleType, function: TorchFunction, *modules: Module) -> Module:
    """Return a module that calls `function(x, *modules)`."""

    class Function(torch.nn.ModuleList):
        def forward(self, x: Tensor) -> Tensor:
            return function(x, *self)

    return Function(modules)


def _create_torch_highway(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    linears = (torch.nn.Linear(shape[-1], shape[-1]) for _ in range(2))
    return _wrap_in_module(
        torch, lambda x, dense, gate: torch.lerp(x, dense(x).relu(), gate(x).sigmoid()), *linears
    )


def _create_torch_drop_connect(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    functional = torch.nn.functional
    linear = torch.nn.Linear(shape[-1], shape[-1])
    return _wrap_in_module(
        torch, lambda x, dense: functional.linear(x, functional.dropout(dense.weight), dense.bias), linear
    )


def _create_torch_locally_connected(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    pixel_count, channels = (shape[1] - 2) * (shape[2] - 2), shape[-1]
    parameters = torch.nn.ParameterList(
        [torch.randn(pixel_count, 9 * channels, channels), torch.zeros(pixel_count, 1, channels)]
    )

    def apply_local_filters(x: Tensor, weights: ParameterList) -> Tensor:
        patches = x.unfold(1, 3, 1).unfold(2, 3, 1).reshape(len(x), pixel_count, -1)
        return torch.baddbmm(weights[1], patches.transpose(0, 1), weights[0])

    return _wrap_in_module(torch, apply_local_filters, parameters)


def _create_torch_random_crop(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    def crop_images(x: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(x, (0, 0, 4, 4, 4, 4))
        rows, columns = (torch.randint(9, (len(x), 1)) + torch.arange(extent) for extent in shape[1:3])
        return padded[torch.arange(len(x))[:, None, None], rows[:, :, None], columns[:, None]]

    return crop_images


def _create_torch_normalize(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    mean, std = torch.zeros(shape[-1]), torch.ones(shape[-1])
    return lambda x: (x - mean) / std


def _create_torch_scale_targets(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    mean, std = torch.zeros(shape[-1]), torch.ones(shape[-1])
    return lambda x: torch.addcmul(mean, x, std)


def _create_self_concatenation(nn: ModuleType, _: int) -> Layer:
    class SelfConcatenation(nn.Layer):
        def __init__(self) -> None:
            self.concatenate = nn.Concatenate()

        def forward(self, x: Any) -> Any:
            return self.concatenate((x, x))

    return SelfConcatenation()


def _create_loss_case(
    target_type: str, create_fastnn: Callable[[ModuleType], object], torch_name: str, **options: object
) -> LayerCase:
    return LayerCase(
        VECTOR_SHAPES,
        lambda nn, _: create_fastnn(nn),
        lambda torch, _: getattr(torch.nn, torch_name)(**options),
        target_type,
    )


def _create_torch_ctc(torch: ModuleType, shape: tuple[int, ...]) -> TorchFunction:
    def compute_loss(x: Tensor, labels: Tensor) -> Tensor:
        lengths = [shape[1]] * shape[0], [labels.shape[1]] * shape[0]
        return torch.nn.functional.ctc_loss(x.log_softmax(-1).transpose(0, 1), labels, *lengths, shape[2] - 1)

    return compute_loss


CASES = {
    "Dense": LayerCase(
        VECTOR_SHAPES,
        lambda nn, channels: nn.Dense(channels),
        lambda torch, shape: torch.nn.Linear(shape[-1], shape[-1]),
    ),
    "DropConnect": LayerCase(
        VECTOR_SHAPES, lambda nn, channels: nn.DropConnect(channels, 0.5), _create_torch_drop_connect
    ),
    "Highway": LayerCase(VECTOR_SHAPES, lambda nn, _: nn.Highway(), _create_torch_highway),
    "Residual": LayerCase(
        VECTOR_SHAPES, lambda nn, _: nn.Residual(nn.Tanh()), lambda *_: lambda x: x + x.tanh()
    ),
    "Embedding": LayerCase(
        ((4, 20), (256, 120)),
        lambda nn, _: nn.Embedding(5000, 100),
        lambda torch, _: torch.nn.Embedding(5000, 100),
    ),
    "Conv1D": _create_window_case("Conv1D", "Conv1d", 3),
    "Conv2D": _create_window_case("Conv2D", "Conv2d", 3),
    "ConvTranspose2D": _create_window_case("ConvTranspose2D", "ConvTranspose2d", 4),
    "LocallyConnected2D": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, channels: nn.LocallyConnected2D(channels, 3),
        _create_torch_locally_connected,
    ),
    **{
        f"{reduction}Pool{rank}D": _create_window_case(
            f"{reduction}Pool{rank}D", f"{reduction}Pool{rank}d", 2
        )
        for reduction in ("Max", "Avg")
        for rank in (1, 2)
    },
    "GlobalMaxPool": LayerCase(
        SEQUENCE_SHAPES, lambda nn, _: nn.GlobalMaxPool(), lambda *_: lambda x: x.max(1)
    ),
    "GlobalAvgPool": LayerCase(
        FEATURE_MAP_SHAPES, lambda nn, _: nn.GlobalAvgPool(), lambda *_: lambda x: x.mean((1, 2))
    ),
    "UpSample2D": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, _: nn.UpSample2D(),
        lambda torch, _: torch.nn.Upsample(scale_factor=2),
        is_channels_first=True,
    ),
    **{name: _create_recurrent_case(name) for name in ("LSTM", "GRU", "RNN")},
    "LSTM, bidirectional": _create_recurrent_case("LSTM", bidirectional=True),
    "BatchNorm": LayerCase(
        FEATURE_MAP_SHAPES,
        lambda nn, _: nn.BatchNorm(),
        lambda torch, shape: torch.nn.BatchNorm2d(shape[-1]),
        is_channels_first=True,
    ),
    "LayerNorm": LayerCase(
        SEQUENCE_SHAPES, lambda nn, _: nn.LayerNorm(), lambda torch, shape: torch.nn.LayerNorm(shape[-1])
    ),
    "Normalize": LayerCase(VECTOR_SHAPES, lambda nn, _: nn.Normalize(), _create_torch_normalize),
    "ScaleTargets": LayerCase(VECTOR_SHAPES, lambda nn, _: nn.ScaleTargets(), _create_torch_scale_targets),
    "Rescale": LayerCase(VECTOR_SHAPES, lambda nn, _: nn.Rescale(0.5), lambda *_: lambda x: x * 0.5),
    "Concatenate": LayerCase(
        VECTOR_SHAPES, _create_self_concatenation, lambda torch, _: lambda x: torch.cat([x, x], -1)
    ),
    **{
        name: _create_same_name_case(name)
        for name in ("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Sigmoid", "Tanh")
    },
    "PReLU": LayerCase(
        VECTOR_SHAPES, lambda nn, _: nn.PReLU(), lambda torch, shape: torch.nn.PReLU(shape[-1])
    ),
    "Softmax": LayerCase(VECTOR_SHAPES, lambda nn, _: nn.Softmax(), lambda torch, _: torch.nn.Softmax(-1)),
    "Dropout": LayerCase(
        VECTOR_SHAPES, lambda nn, _: nn.Dropout(0.3), lambda torch, _: torch.nn.Dropout(0.3)
    ),
    "GaussianNoise": LayerCase(
        VECTOR_SHAPES, lambda nn, _: nn.GaussianNoise(1), lambda torch, _: lambda x: x + torch.randn_like(x)
    ),
    "RandomCrop": LayerCase(
        RGB_IMAGE_SHAPES, lambda nn, _: nn.RandomCrop(padding=4), _create_torch_random_crop
    ),
    "RandomFlip": LayerCase(
        RGB_IMAGE_SHAPES,
        lambda nn, _: nn.RandomFlip(),
        lambda torch, _: lambda x: torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(2), x),
    ),
    "ActivityPenalty": LayerCase(
        VECTOR_SHAPES,
        lambda nn, _: nn.ActivityPenalty(l1=0.1),
        lambda *_: lambda x: x.abs().sum() * (0.1 / len(x)),
    ),
    "SparsityPenalty": LayerCase(
        VECTOR_SHAPES,
        lambda nn, _: nn.SparsityPenalty(0.1),
        lambda *_: (
            lambda x: -(0.05 * (mean := x.mean(0).clip(1e-6, 1 - 1e-6)).log() + 0.95 * (1 - mean).log()).sum()
        ),
    ),
    "cross_entropy": _create_loss_case("labels", lambda nn: nn.CrossEntropy(), "CrossEntropyLoss"),
    "cross_entropy, smoothed": _create_loss_case(
        "labels",
        lambda nn: nn.CrossEntropy(label_smoothing=0.1, ignore_label=0),
        "CrossEntropyLoss",
        label_smoothing=0.1,
        ignore_index=0,
    ),
    "binary_cross_entropy": _create_loss_case(
        "values", lambda nn: nn.BinaryCrossEntropy(), "BCEWithLogitsLoss"
    ),
    "mse": _create_loss_case("values", lambda nn: nn.MeanSquaredError(), "MSELoss"),
    "mae": _create_loss_case("values", lambda nn: nn.MeanAbsoluteError(), "L1Loss"),
    "huber": _create_loss_case("values", lambda nn: nn.Huber(), "HuberLoss"),
    "ctc": LayerCase(SEQUENCE_SHAPES, lambda nn, _: nn.CTC(), _create_torch_ctc, "ctc"),
}
