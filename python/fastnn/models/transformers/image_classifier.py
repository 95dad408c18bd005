"""Image classifiers from ViT checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from ...base.arguments import validate_float, validate_per_axis
from ...base.arrays import Array
from ...data.images import ImageFormat
from ...data.keys import INPUT_KEY
from ...execution.summary import trace_shapes
from ...layers.base import Layer
from ...layers.dense import Dense
from ...layers.transformer import TransformerBlock
from ...sequential import Classifier
from .checkpoint import Checkpoint
from .config import MAX_BLOCK_COUNT, Config
from .heads import select_loss, validate_new_classes
from .vit import ClassTokenBlock, VisionTransformer
from .weights import TensorTarget, Weights, create_targets

_PROCESSORS = ("ViTImageProcessor", "ViTImageProcessorFast", "ViTImageProcessorPil", "ViTFeatureExtractor")
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers


class ImageClassifier(Classifier):
    """A pretrained `body` and a `head`. It takes image files, Pillow images, and pixels from 0 to 255."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        classes: int | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Self:
        """Load a ViT checkpoint, such as "google/vit-base-patch16-224", or one in a directory.

        Without `classes`, the model has the checkpoint's head, whose outputs are sorted by label. Otherwise,
        `classes` is the number or the names of the outputs of a new head.
        """
        checkpoint = Checkpoint(name)
        config, processor = checkpoint.config, checkpoint.read_config("preprocessor_config.json")
        config.get_model_type(["vit"])
        image_format = _read_image_format(config, processor)
        body, weights = _create_body(config, processor, image_format.channels), Weights(checkpoint, "vit.")
        if classes is None:
            if len(head_shape := weights.shapes.get("classifier.weight", ())) != 2:
                raise ValueError(
                    f"classes is None, but {checkpoint.name} has no classification head: pass classes="
                )
            output_count, loss = head_shape[0], select_loss(config, head_shape[0])
            labels = config.get_labels(output_count) if output_count > 1 and loss != "mse" else ()
        else:
            output_count, labels = validate_new_classes(classes)
            loss = "cross_entropy" if output_count > 1 else "mse"
        model = cls(body, head := Dense(output_count, initializer="tiny"), seed=seed)
        trace_shapes(model, image_format.shape)
        targets = _map_body(body, config.get_boolean("qkv_bias", True))
        targets |= create_targets({"classifier": head} if classes is None else {})
        weights.load_parameters(targets, r"(pooler|classifier)\..*")
        for parameter in head.parameters().values() if labels and classes is None else ():
            parameter.assign(parameter.memory[..., np.argsort(labels)])
        model._training.set_objective(model._resolve_objective(loss))
        model._training.set_schema(replace(model._training.schema, images={INPUT_KEY: image_format}))
        model.classes = sorted(labels) or None
        return model


def _read_image_format(config: Config, processor: Config) -> ImageFormat:
    for key in ("image_processor_type", "feature_extractor_type"):
        processor.get_choice(key, _PROCESSORS, _PROCESSORS[0])
    processor.require_values(auto_map={}, do_center_crop=False, do_pad=False)
    size = validate_per_axis(config.format_key("image_size"), config.get_value("image_size", 224), 2)
    requested_size = processor.get_value("size", list(size))
    spellings = [list(size), {"height": size[0], "width": size[1]}, size[0] if size[0] == size[1] else None]
    if processor.get_boolean("do_resize", True) and requested_size not in spellings:
        raise ValueError(
            f"{processor.source} has size={requested_size!r}, which is not implemented: expected the "
            f"image_size {size} of the model"
        )
    return ImageFormat.create_validated(
        size,
        config.get_integer("num_channels", 3),
        crop=False,
        keep_precision=True,
        interpolation=_INTERPOLATIONS[processor.get_integer("resample", 2, 0, len(_INTERPOLATIONS))],
        crop_fraction=1.0,  # so that a JPEG is decoded at its full size
    )


def _read_normalization(processor: Config, channel_count: int) -> tuple[list[float], list[float]]:
    """Return the scale and the offset of each channel, for pixels from 0 to 255."""

    def read_statistic(key: str, identity: float, minimum: float) -> Array:
        value = processor.get_value(key, 0.5) if processor.get_boolean("do_normalize", True) else identity
        values = value if isinstance(value, list) else [value] * channel_count
        if len(values) != channel_count:
            raise ValueError(f"{processor.format_key(key)} must have {channel_count} values, got {value!r}")
        return np.array([validate_float(processor.format_key(key), item, minimum) for item in values])

    mean, std = read_statistic("image_mean", 0, -np.inf), read_statistic("image_std", 1, 1e-6)
    factor = (
        processor.get_float("rescale_factor", 1 / 255) if processor.get_boolean("do_rescale", True) else 1
    )
    return (factor / std).tolist(), (-mean / std).tolist()


def _create_body(config: Config, processor: Config, channel_count: int) -> VisionTransformer:
    config.require_values(is_causal=False, head_dim=None)
    dropout = config.get_dropout_rate("hidden_dropout_prob", 0.0)
    epsilon = config.get_float("layer_norm_eps", 1e-12)
    block_count = config.get_integer("num_hidden_layers", 12, limit=MAX_BLOCK_COUNT)
    blocks = [
        block_class(
            config.get_integer("num_attention_heads", 12),
            config.get_integer("intermediate_size", 3072),
            dropout=dropout,
            attention_dropout=config.get_dropout_rate("attention_probs_dropout_prob", 0.0),
            epsilon=epsilon,
            activation=config.get_activation("hidden_act", "gelu"),
        )
        for block_class in [*[TransformerBlock] * (block_count - 1), ClassTokenBlock]
    ]
    scale, offset = _read_normalization(processor, channel_count)
    return VisionTransformer(
        config.get_integer("hidden_size", 768),
        validate_per_axis(config.format_key("patch_size"), config.get_value("patch_size", 16), 2),
        blocks,
        scale=scale,
        offset=offset,
        dropout=dropout,
        epsilon=epsilon,
    )


def _map_body(body: VisionTransformer, has_projection_bias: bool) -> dict[str, TensorTarget]:
    """Return the targets of the checkpoint's tensors. A bias that it lacks stays zero, and is not trained."""
    assert body.patches.bias is not None
    targets = {
        "embeddings.cls_token": TensorTarget([body.class_token]),
        "embeddings.position_embeddings": TensorTarget([body.positions]),
        "embeddings.patch_embeddings.projection.bias": TensorTarget([body.patches.bias]),
        "embeddings.patch_embeddings.projection.weight": TensorTarget(
            [body.patches.weight], lambda weight: weight.transpose(3, 2, 0, 1)
        ),
        **create_targets({"layernorm": body.norm}),
    }
    for index, block in enumerate(body.blocks):
        assert isinstance(block, TransformerBlock)
        projections = {
            f"attention.attention.{n}": getattr(block.attention, n) for n in ("query", "key", "value")
        }
        modules: dict[str, Layer] = {
            **projections,
            "attention.output.dense": block.attention.output,
            "intermediate.dense": block.feed_forward.hidden,
            "output.dense": block.feed_forward.output,
            "layernorm_before": block.attention_norm,
            "layernorm_after": block.feed_forward_norm,
        }
        targets |= create_targets({f"encoder.layer.{index}.{name}": layer for name, layer in modules.items()})
        for name in () if has_projection_bias else projections:
            targets.pop(f"encoder.layer.{index}.{name}.bias").parameters[0].trainable = False
    return targets
