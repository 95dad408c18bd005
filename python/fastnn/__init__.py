"""fastnn: the fastest way to train neural networks on a CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from . import ops
from .base.runtime import runtime_info, set_num_threads
from .classic.autoencoder import Autoencoder
from .classic.belief_network import DeepBeliefNetwork
from .classic.hebbian import Hebbian
from .classic.neuron import McCullochPitts
from .classic.perceptron import Perceptron
from .classic.rbm import RBM
from .classic.search import evolve, random_restarts
from .classic.stack import Stack
from .data.validation import Tail
from .execution.decoding import ctc_decode
from .graph.compile import install_pipeline
from .graph.parameter import Parameter
from .graph.program import DivergenceError
from .layers.activations import (
    ELU,
    GELU,
    HardSwish,
    LeakyReLU,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from .layers.activity import ActivityPenalty, SparsityPenalty
from .layers.attention import MultiHeadAttention
from .layers.augmentation import ColorJitter, Cutout, MixUp, RandomAffine, RandomResizedCrop, RandomRotation
from .layers.base import Layer
from .layers.convolution import Conv1D, Conv2D, ConvTranspose2D, LocallyConnected2D
from .layers.dense import Dense, DropConnect, Highway
from .layers.embedding import Embedding
from .layers.noise import Dropout, GaussianNoise, RandomCrop, RandomFlip
from .layers.normalization import BatchNorm, GroupNorm, LayerNorm, Normalize, RMSNorm, ScaleTargets
from .layers.pooling import AvgPool1D, AvgPool2D, GlobalAvgPool, GlobalMaxPool, MaxPool1D, MaxPool2D
from .layers.positions import PositionalEmbedding, RotaryEmbedding, SinusoidalEmbedding
from .layers.recurrent import GRU, LSTM, RNN
from .layers.residual import Residual
from .layers.shaping import Concatenate, Flatten, Pad1D, Pad2D, Rescale, Reshape, Resize, UpSample2D
from .layers.table import TableEncoder
from .layers.transformer import FeedForward, TransformerBlock
from .layers.vocabulary import Vocabulary
from .layers.weighted import L1, L2, Penalty
from .model import Model, load
from .objectives.class_metrics import F1, Accuracy, IoU, Precision, Recall
from .objectives.error_rate import error_rate
from .objectives.losses import (
    CTC,
    BinaryCrossEntropy,
    Contrastive,
    CrossEntropy,
    Huber,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
)
from .objectives.metrics import Metric
from .ops.custom import custom_op
from .optimizers.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from .optimizers.base import Optimizer
from .optimizers.groups import ParameterGroup
from .optimizers.lbfgs import LBFGS
from .optimizers.muon import Muon
from .optimizers.schedules import CosineDecay, OneCycle, ReduceOnPlateau, Schedule, StepDecay, WarmUp
from .passes.pipeline import PIPELINE
from .sequential import Classifier, Sequential
from .serialization import legacy_pickles, pickling
from .training.callbacks import Callback, Checkpoint, CSVLog, EarlyStopping, GradientNorms
from .training.tensorboard import TensorBoard
from .transforms.gradient_check import check_gradients
from .transforms.jit import jit
from .transforms.value_and_grad import grad, value_and_grad

if TYPE_CHECKING:
    from . import datasets, models, plot, sklearn  # noqa: F401
    from .interop.onnx.export import export_onnx
    from .interop.torch.weights import load_torch_weights

install_pipeline(PIPELINE)

# Pickles refer to these by name.
_create_object, _create_parameter = pickling.create_object, pickling.create_parameter
_restore_object = pickling.restore_object
pickling.register_reducers(Model)
legacy_pickles.install_legacy_pickles()

# These are imported at their first use.
_MODULES = ("datasets", "models", "plot", "sklearn")
_FUNCTIONS = {"export_onnx": ".interop.onnx.export", "load_torch_weights": ".interop.torch.weights"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(_FUNCTIONS[name], __name__), name)
    raise AttributeError(f"module 'fastnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__version__ = "0.3.0.dev0"

__all__ = [
    "CTC",
    "ELU",
    "F1",
    "GELU",
    "GRU",
    "L1",
    "L2",
    "LBFGS",
    "LSTM",
    "RBM",
    "RNN",
    "SGD",
    "Accuracy",
    "ActivityPenalty",
    "Adagrad",
    "Adam",
    "AdamW",
    "Autoencoder",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "BinaryCrossEntropy",
    "CSVLog",
    "Callback",
    "Checkpoint",
    "Classifier",
    "ColorJitter",
    "Concatenate",
    "Contrastive",
    "Conv1D",
    "Conv2D",
    "ConvTranspose2D",
    "CosineDecay",
    "CrossEntropy",
    "Cutout",
    "DeepBeliefNetwork",
    "Dense",
    "DivergenceError",
    "DropConnect",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "FeedForward",
    "Flatten",
    "GaussianNoise",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GradientNorms",
    "GroupNorm",
    "HardSwish",
    "Hebbian",
    "Highway",
    "Huber",
    "IoU",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "LocallyConnected2D",
    "Loss",
    "MaxPool1D",
    "MaxPool2D",
    "McCullochPitts",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "MixUp",
    "Model",
    "MultiHeadAttention",
    "Muon",
    "Normalize",
    "OneCycle",
    "Optimizer",
    "PReLU",
    "Pad1D",
    "Pad2D",
    "Parameter",
    "ParameterGroup",
    "Penalty",
    "Perceptron",
    "PositionalEmbedding",
    "Precision",
    "RMSNorm",
    "RMSprop",
    "RandomAffine",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "ReLU",
    "Recall",
    "ReduceOnPlateau",
    "Rescale",
    "Reshape",
    "Residual",
    "Resize",
    "RotaryEmbedding",
    "ScaleTargets",
    "Schedule",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SinusoidalEmbedding",
    "Softmax",
    "Softplus",
    "SparsityPenalty",
    "Stack",
    "StepDecay",
    "TableEncoder",
    "Tail",
    "Tanh",
    "TensorBoard",
    "TransformerBlock",
    "UpSample2D",
    "Vocabulary",
    "WarmUp",
    "check_gradients",
    "ctc_decode",
    "custom_op",
    "datasets",
    "error_rate",
    "evolve",
    "export_onnx",
    "grad",
    "jit",
    "load",
    "load_torch_weights",
    "models",
    "ops",
    "random_restarts",
    "runtime_info",
    "set_num_threads",
    "value_and_grad",
]
