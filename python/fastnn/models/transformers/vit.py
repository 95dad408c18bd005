"""The Vision Transformer (Dosovitskiy et al. 2021)."""

from collections.abc import Sequence

import numpy as np

from ... import ops
from ...base.arguments import validate_float, validate_integer, validate_per_axis
from ...graph.nodes import Value
from ...graph.parameter import Parameter
from ...graph.sizes import Shape
from ...layers.base import Layer
from ...layers.convolution import Conv2D
from ...layers.normalization import LayerNorm
from ...layers.transformer import TransformerBlock
from ...ops.calling import Tensor


class ClassTokenBlock(TransformerBlock):
    """A `TransformerBlock` with `norm_first` that computes only the first token: (N, T, C) to (N, 1, C)."""

    def forward(self, x: Value, mask: Tensor | None = None) -> Value:
        context = self.attention_norm(x)
        y = x[:, :1] + ops.dropout(self.attention(context[:, :1], context, mask), self.dropout)
        return y + ops.dropout(self.feed_forward(self.feed_forward_norm(y)), self.dropout)


class VisionTransformer(Layer):
    """Images (N, height, width, channels) to the final state of the class token, (N, `size`).

    Each channel is first mapped to `x * scale + offset`. Patches of `patch_size` are the other tokens.
    """

    _immutable_after_build = ("size",)
    _default_learning_rate = 2e-5  # for pretrained weights
    _has_table_parameters = True

    def __init__(
        self,
        size: int,
        patch_size: int | Sequence[int],
        blocks: Sequence[Layer],
        *,
        scale: Sequence[float],
        offset: Sequence[float],
        dropout: float = 0.0,
        epsilon: float = 1e-12,
    ) -> None:
        self.size = validate_integer("size", size)
        self.scale = [validate_float("scale", value) for value in scale]
        self.offset = [validate_float("offset", value) for value in offset]
        self.dropout = validate_float("dropout", dropout, 0, 1)
        self._patch_size = validate_per_axis("patch_size", patch_size, 2)
        self.patches = Conv2D(self.size, self._patch_size, stride=self._patch_size)
        self.blocks = list(blocks)
        self.norm = LayerNorm(epsilon=epsilon)

    def build(self, input_shape: Shape) -> None:
        height, width, _ = map(int, input_shape)
        patch_count = (height // self._patch_size[0]) * (width // self._patch_size[1])
        self.class_token = Parameter((1, 1, self.size))
        self.positions = Parameter((1, 1 + patch_count, self.size))

    def forward(self, images: Value) -> Value:
        if images.shape[1:] != self._input_shape:
            raise ValueError(
                f"each image in x must have the shape {self._input_shape}, got {images.shape[1:]}. Paths and "
                "Pillow images are resized, but arrays are not"
            )
        row_count = images.shape[0]
        patches = self.patches(images * np.array(self.scale, np.float32) + np.array(self.offset, np.float32))
        tokens = [
            ops.broadcast_to(self.class_token, (row_count, 1, self.size)),
            ops.reshape(patches, (row_count, self.positions.shape[1] - 1, self.size)),
        ]
        x = ops.dropout(ops.concatenate(tokens, 1) + self.positions, self.dropout)
        for block in self.blocks:
            x = block(x)
        features: Value = self.norm(x[:, 0])
        return features
