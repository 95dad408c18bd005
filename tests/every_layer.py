"""A test case for each exported layer."""

import copy

import numpy as np

import fastnn as nn

SEQUENCE, IMAGE = (7, 4), (7, 6, 4)
# A layer, the input and output shapes of one sample, and the parameter shapes.
CASES = [
    (nn.Dense(5), SEQUENCE, (7, 5), {"weight": (4, 5), "bias": (5,)}),
    (nn.Dense(5, bias=False), (4,), (5,), {"weight": (4, 5)}),
    (nn.Conv1D(6, 3, padding="causal", dilation=2), SEQUENCE, (7, 6), {"weight": (3, 4, 6), "bias": (6,)}),
    (nn.Conv2D(6, (3, 2), stride=(2, 1), groups=2, bias=False), IMAGE, (3, 5, 6), {"weight": (3, 2, 2, 6)}),
    (nn.MaxPool1D(2), SEQUENCE, (3, 4), {}),
    (nn.MaxPool2D(3, stride=2, padding="same"), IMAGE, (4, 3, 4), {}),
    (nn.AvgPool1D(3, stride=1, padding=1), SEQUENCE, (7, 4), {}),
    (nn.AvgPool2D((2, 3)), IMAGE, (3, 2, 4), {}),
    (nn.GlobalAvgPool(), IMAGE, (4,), {}),
    (nn.GlobalMaxPool(), SEQUENCE, (4,), {}),
    (nn.Flatten(), IMAGE, (168,), {}),
    *((layer_class(), SEQUENCE, SEQUENCE, {}) for layer_class in (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Softmax)),
    (nn.Dropout(0.3), IMAGE, IMAGE, {}),
    (nn.Rescale(0.5, offset=-1), (4,), (4,), {}),
    (nn.LSTM(3), SEQUENCE, (3,), {"weight_input": (4, 12), "weight_hidden": (3, 12), "bias": (12,)}),
    (nn.LSTM(3, return_sequences=True, bidirectional=True), SEQUENCE, (7, 6), None),
    (
        nn.GRU(3),
        SEQUENCE,
        (3,),
        {"weight_input": (4, 9), "weight_hidden": (3, 9), "bias": (9,), "bias_candidate": (3,)},
    ),
    (
        nn.RNN(3, return_sequences=True),
        SEQUENCE,
        (7, 3),
        {"weight_input": (4, 3), "weight_hidden": (3, 3), "bias": (3,)},
    ),
    (nn.Embedding(5, 3), (7,), (7, 3), {"weight": (5, 3)}),
    (nn.Embedding(5, 3, sparse=True), (7,), (7, 3), {"weight": (5, 3)}),
    (nn.PositionalEmbedding(20), SEQUENCE, SEQUENCE, {"weight": (20, 4)}),
    (nn.SinusoidalEmbedding(base=100), SEQUENCE, SEQUENCE, {}),
    (nn.RotaryEmbedding(frequencies=[1, 0.3]), IMAGE, IMAGE, {}),
    (
        nn.MultiHeadAttention(
            4, key_value_head_count=2, head_size=6, bias=False, rotary=nn.RotaryEmbedding()
        ),
        SEQUENCE,
        SEQUENCE,
        {"query.weight": (4, 24), "key.weight": (4, 12), "value.weight": (4, 12), "output.weight": (24, 4)},
    ),
    (
        nn.FeedForward(5, activation="silu", gated=True, bias=False),
        (4,),
        (4,),
        {"hidden.weight": (4, 5), "gate.weight": (4, 5), "output.weight": (5, 4)},
    ),
    (nn.TransformerBlock(2, 5, causal=True, dropout=0.1, bias=False), SEQUENCE, SEQUENCE, None),
    (nn.TransformerBlock(1, 5, norm="rms", norm_first=False, bias=False), SEQUENCE, SEQUENCE, None),
    (nn.BatchNorm(), IMAGE, IMAGE, None),
    (nn.Residual(nn.Conv1D(4, 3, padding="same"), nn.ReLU()), SEQUENCE, SEQUENCE, None),
    (nn.Residual(nn.Dense(2), shortcut=nn.Dense(2, bias=False)), (4,), (2,), None),
    *(
        (layer_class(), SEQUENCE, SEQUENCE, {})
        for layer_class in (nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus)
    ),
    (nn.PReLU(), IMAGE, IMAGE, {"slope": (4,)}),
    (nn.LayerNorm(), SEQUENCE, SEQUENCE, {"weight": (4,), "bias": (4,)}),
    (nn.RMSNorm(epsilon=0.1), SEQUENCE, SEQUENCE, {"weight": (4,)}),
    (nn.GELU(approximate=True), SEQUENCE, SEQUENCE, {}),
    (nn.Normalize(), SEQUENCE, SEQUENCE, {"mean": (4,), "variance": (4,), "count": ()}),
    (nn.ScaleTargets(), (4,), (4,), {"mean": (4,), "variance": (4,), "count": ()}),
    (
        nn.LocallyConnected2D(5, 3, stride=2),
        IMAGE,
        (3, 2, 5),
        {"weight": (3, 2, 3, 3, 4, 5), "bias": (3, 2, 5)},
    ),
    (
        nn.ConvTranspose2D(5, 3, stride=2, padding="same"),
        IMAGE,
        (14, 12, 5),
        {"weight": (3, 3, 5, 4), "bias": (5,)},
    ),
    (nn.UpSample2D((2, 3)), IMAGE, (14, 18, 4), {}),
    (nn.Reshape((2, -1)), IMAGE, (2, 84), {}),
    (nn.Concatenate(), SEQUENCE, (8,), {}),
    (
        nn.Highway(activation=nn.Tanh()),
        (4,),
        (4,),
        {"weight": (4, 4), "bias": (4,), "weight_gate": (4, 4), "bias_gate": (4,)},
    ),
    (
        nn.DropConnect(5, 0.3, initializer="orthogonal", penalty=nn.L1(0.1)),
        (4,),
        (5,),
        {"weight": (4, 5), "bias": (5,)},
    ),
    (nn.GaussianNoise(0.1), (4,), (4,), {}),
    (nn.RandomCrop((5, 6), padding=1), IMAGE, (5, 6, 4), {}),
    (nn.RandomFlip(vertical=True), IMAGE, IMAGE, {}),
    (nn.RandomResizedCrop((5, 8), scale=(0.3, 1)), IMAGE, (5, 8, 4), {}),
    (nn.RandomAffine(degrees=(0, 30), translate=0.1, shear=5, fill=1), IMAGE, IMAGE, {}),
    (nn.RandomRotation(20, fill="reflect"), IMAGE, IMAGE, {}),
    (nn.ColorJitter(brightness=0.2, hue=0.1, value_range=(-2, 2)), (7, 6, 3), (7, 6, 3), {}),
    (nn.Cutout((3, 2)), IMAGE, IMAGE, {}),
    (nn.MixUp(1), IMAGE, IMAGE, {}),
    (nn.HardSwish(), SEQUENCE, SEQUENCE, {}),
    (nn.GroupNorm(2), IMAGE, IMAGE, {"weight": (4,), "bias": (4,)}),
    (nn.GroupNorm(1, epsilon=0.1), SEQUENCE, SEQUENCE, {"weight": (4,), "bias": (4,)}),
    (nn.BatchNorm(momentum=0.3, epsilon=0.1), IMAGE, IMAGE, None),
    (nn.Resize((4, 9)), IMAGE, (4, 9, 4), {}),
    (nn.Resize((1, 4), align_corners=True), IMAGE, (1, 4, 4), {}),
    (nn.UpSample2D(interpolation="bilinear", align_corners=True), IMAGE, (14, 12, 4), {}),
    (nn.Pad1D((2, 1), value=3), SEQUENCE, (10, 4), {}),
    (nn.Pad2D(((0, 1), 2)), IMAGE, (8, 10, 4), {}),
    (nn.Conv1D(3, 1, padding=(0, 2)), SEQUENCE, (9, 3), None),
    (nn.Conv2D(3, 3, stride=2, padding=((0, 2), (1, 0))), IMAGE, (4, 3, 3), None),
    (nn.ActivityPenalty(l1=0.1, l2=0.1), SEQUENCE, SEQUENCE, {}),
    (nn.SparsityPenalty(0.1), (4,), (4,), {}),
    (nn.GRU(3, stateful=True), SEQUENCE, (3,), None),
    (nn.Vocabulary(["a", "b"]), (4,), (4,), {}),
    (nn.Classifier(nn.GlobalMaxPool(), nn.Dense(2)), SEQUENCE, (2,), None),
    (nn.Sequential(nn.Dense(2), nn.ReLU()), (4,), (2,), {"0.weight": (4, 2), "0.bias": (2,)}),
]


def create_gradient_probe(layer, x):
    """Return an input, and a model whose first layer gets its gradient through a copy of `layer`."""
    first_layer = nn.Dense(x.shape[-1], bias=False)
    if isinstance(layer, nn.Embedding):
        x, first_layer = np.argsort(x) % 5, nn.Flatten()
    if isinstance(layer, nn.Concatenate):
        first_layer = nn.GRU(4, return_state=True)
    return x, nn.Sequential(first_layer, copy.deepcopy(layer), seed=0)
