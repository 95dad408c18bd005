"""Applies a model's geometric augmentations and mixup to its targets and weights too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from ..graph.nodes import Node, Value, current_owners, find_reachable_leaves, find_reachable_nodes
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, has_ragged_rows
from ..graph.trace import require_trace
from ..layers.base import Layer
from ..ops.augmentation import Mixing, get_mixings
from ..ops.losses import broadcast_weights
from ..ops.random import Augmentation, get_augmentations
from ..ops.reduction import create_filled
from .targets import OutputBatch


class _PaddingMasks(dict[Value, tuple[Value | None, bool]]):
    """For weights that mask padded pixels: the row weights without the mask, and whether it is required."""


def augment_targets(batch: OutputBatch) -> OutputBatch:
    """Return `batch` with its targets aligned to the output. Padded pixels get a weight of zero."""
    if not get_augmentations() and not get_mixings():
        return batch
    ancestors = set(find_reachable_nodes([batch.outputs]))
    augmentations = [item for item in get_augmentations() if item.output.root.node in ancestors]
    size = _find_followed_size(batch, augmentations)
    augmented = _transform_batch(batch, size, augmentations)
    mixings = [item for item in get_mixings() if item.weight.node in ancestors]
    if not mixings:
        return augmented
    _check_mixings(batch, mixings)
    (mixing,) = mixings
    index = sum(item in augmentations for item in get_augmentations()[: mixing.augmentation_count])
    if _can_blend_targets(augmented):
        return _transform_batch(batch, size, augmentations, (index, mixing.mix_rows))
    partners = _transform_batch(batch, size, augmentations, (index, mixing.select_partners))
    return replace(augmented, mixture=(mixing.weight, partners))


def remove_padding_mask(name: str, weights: Value) -> Value | None:
    """Return `weights` for the loss or metric `name`, which has no score for each pixel to mask."""
    unmasked, is_required = require_trace().get_context(_PaddingMasks).get(weights.root, (weights, False))
    if is_required:
        raise ValueError(
            f"{name} has no score for each pixel, so it would take the pixels from outside a rotated or "
            "affine-transformed image for targets of 0: pass fill='reflect' to that layer, or return a score "
            "for each pixel"
        )
    return unmasked


def reject_unmixed_targets(loss: Value) -> None:
    """Raise if a custom `loss` combines the rows that a layer has mixed with data that it has not."""
    if current_owners.get()[-1] is not None:  # in a layer or a loss of `fit`, which mixes the targets
        return
    trace = require_trace()
    for mixing in get_mixings():
        node = mixing.output.root.node
        if node is None or not isinstance(node.owner, Layer) or node not in find_reachable_nodes([loss]):
            continue
        leaves = find_reachable_leaves([loss], {item.output.root.node for item in get_mixings()})
        if not any(map(trace.is_parameter, leaves)):  # nothing is trained on the mixed rows
            return
        for leaf in leaves:
            if not trace.is_parameter(leaf) and leaf.shape[:1] == mixing.output.shape[:1]:
                raise ValueError(
                    f"{type(node.owner).__name__} mixes the rows of its input, but the loss also depends on "
                    f"unmixed data of shape {leaf.shape}. A custom loop or train_step receives the original "
                    "targets: remove the layer, and call ops.mixup on the concatenated inputs and one-hot "
                    "targets, or use fit with a loss"
                )


def reject_untransformed_targets(losses: Sequence[Value], targets: Value) -> None:
    """Raise if the `losses` of a `train_step` compare augmented images with the original pixel `targets`."""
    nodes = find_reachable_nodes(losses)
    applied = [item for item in get_augmentations() if item.is_random and item.output.root.node in nodes]
    if not applied or targets.ndim < 2 or has_ragged_rows(targets.shape):
        return
    if targets.root not in find_reachable_leaves(losses, {item.output.root.node for item in applied}):
        return
    sizes = [value.shape[1:3] for node in nodes for value in node.outputs.values() if value.ndim == 4]
    sizes = [size for size in (applied[0].input.shape[1:3], *sizes) if count_elements(size) != 1]
    consumers = [node for node in nodes if any(value.root is targets.root for value in node.operands)]
    images = [_find_feature_map(value) for node in consumers for value in node.operands]
    pixel_counts = [count_elements(image.shape[1:3]) for image in images if image is not None]
    is_flat = any(count != 1 and count_elements(targets.shape[1:]) % count == 0 for count in pixel_counts)
    if targets.shape[1:3] in sizes or is_flat:
        raise ValueError(
            f"{applied[0].name} moves the pixels of its input, but train_step receives the original "
            f"per-pixel targets of shape {targets.shape}: augment the images and targets in the data set, "
            "concatenate their channels and augment them once, or use fit with a loss"
        )


def _can_blend_targets(batch: OutputBatch) -> bool:
    """Whether the targets are unweighted numbers. Any others are mixed as two terms of the loss."""
    has_numbers = count_elements(batch.targets.shape[1:]) == count_elements(batch.outputs.shape[1:])
    return (
        has_numbers
        and batch.weights is None
        and batch.spec.activation is None
        and batch.spec.ignore_label is None
    )


def _check_mixings(batch: OutputBatch, mixings: list[Mixing]) -> None:
    if len(mixings) > 1:
        raise ValueError(
            f"an output depends on {len(mixings)} calls of MixUp, and its targets can follow only one: "
            "concatenate the inputs, and mix them once"
        )
    if has_ragged_rows(batch.targets.shape) or batch.spec.embeds_targets:
        raise ValueError(
            f"MixUp cannot mix the targets of {type(batch.spec).__name__} with the shape "
            f"{batch.targets.shape}: expected labels or numbers with one shape in every row"
        )


def _transform_batch(
    batch: OutputBatch,
    size: Shape | None,
    augmentations: list[Augmentation],
    mixing_step: tuple[int, Callable[[Value], Value]] | None = None,
) -> OutputBatch:
    """Apply `augmentations` to targets that have a `size`, with `mixing_step` inserted at its index."""
    if size is None and mixing_step is None:
        return batch
    targets, weights = batch.targets, batch.weights
    has_pixel_weights = weights is not None and weights.ndim > 1

    def transform_rows(x: Value) -> Value:
        return x if mixing_step is None else mixing_step[1](x)

    def transform_pixels(x: Value, *, may_interpolate: bool = False) -> Value:
        assert size is not None
        steps = []
        for item in augmentations:
            steps.append((may_interpolate and item.interpolate) or item.apply)
            may_interpolate &= not item.pads  # padded targets must not spread into valid ones
        if mixing_step is not None:
            steps.insert(*mixing_step)
        image = x.view((x.shape[0], *size, count_elements(x.shape[1:]) // count_elements(size)))
        for apply_step in steps:
            image = apply_step(image)
        return image.view((*image.shape[:3], *x.shape[3:]) if x.shape[1:3] == size else x.shape)

    weights = None if weights is None else transform_rows(weights)
    if size is None:
        targets = transform_rows(targets)
    else:
        is_continuous = batch.spec.is_regression and batch.spec.ignore_label is None and not has_pixel_weights
        pixel_shape = targets.shape[: 3 if targets.shape[1:3] == size else 2]
        targets = transform_pixels(targets, may_interpolate=is_continuous)
        if has_pixel_weights:
            weights = transform_pixels(broadcast_weights(batch.weights, pixel_shape))
        elif any(item.pads for item in augmentations):
            mask = transform_pixels(
                create_filled(pixel_shape, 1.0)
                if batch.weights is None
                else broadcast_weights(batch.weights, pixel_shape)
            )
            is_required = any(item.pads and item.interpolate for item in augmentations)
            require_trace().get_context(_PaddingMasks)[mask.root], weights = (weights, is_required), mask
    require_trace().record_index_source(targets, batch.targets)
    return replace(batch, targets=targets, weights=weights)


def _find_followed_size(batch: OutputBatch, augmentations: list[Augmentation]) -> Shape | None:
    """Return the height and width of the targets, if they must follow `augmentations`."""
    if not augmentations or batch.spec.embeds_targets or has_ragged_rows(batch.targets.shape):
        return None
    if (size := _find_target_size(batch, augmentations)) is None:
        return None
    _check_sizes(augmentations, size, batch.targets.shape)
    # In prediction, the targets may have the size of a crop's output already.
    return None if augmentations[0].is_crop and size != augmentations[0].input.shape[1:3] else size


def _find_target_size(batch: OutputBatch, augmentations: list[Augmentation]) -> Shape | None:
    """Return the height and width of the targets, or None if they are not per pixel."""
    outputs, targets = batch.outputs, batch.targets
    if outputs.ndim > 2 and targets.ndim > 2 and targets.shape[1:3] == augmentations[0].input.shape[1:3]:
        return targets.shape[1:3]
    if outputs.ndim == 2 and batch.spec.activation == "softmax":  # one class for each image
        return None
    if (image := _find_feature_map(outputs)) is None or count_elements(size := image.shape[1:3]) == 1:
        return None
    if outputs.shape[1:3] == size:
        return targets.shape[1:3] if targets.ndim > 2 else None
    return size if int(count_elements(targets.shape[1:])) % int(count_elements(size)) == 0 else None


def _find_feature_map(outputs: Value) -> Value | None:
    """Return the image batch that `outputs` reshapes, unless it was computed from a vector for each row.

    Dense layers on a flattened image count as a reshape only at the size of the input, as in an autoencoder.
    """
    image: Value | None = outputs
    joins_pixels = False
    while image is not None and image.ndim != 4:
        node = image.node
        is_pointwise = node is not None and node.first_joined_axis in (None, -1)
        joins_pixels |= node is not None and _is_vector_product(node)
        image = node.inputs.get("x") if node is not None and is_pointwise else image.base
    if image is None or (
        joins_pixels and all(image.shape[1:3] != item.input.shape[1:3] for item in get_augmentations())
    ):
        return None
    spatial = {item.output.root for item in get_augmentations()}
    for node in find_reachable_nodes([image]):
        if not _is_vector_product(node) and any(value.root in spatial for value in node.inputs.values()):
            spatial.update(node.outputs.values())
    return image if image.root in spatial else None


def _is_vector_product(node: Node) -> bool:
    return node.op.kind is OpKind.LINEAR and "x" in node.inputs and node.inputs["x"].ndim == 2


def _check_sizes(augmentations: list[Augmentation], size: Shape, target_shape: Shape) -> None:
    """Raise unless per-pixel targets of this height and width can follow all `augmentations`."""
    for earlier, later in pairwise(augmentations):
        if earlier.output.root.node not in find_reachable_nodes([later.input]):
            raise ValueError(
                f"{earlier.name} and {later.name} move separate branches of the model, and the per-pixel "
                f"targets of shape {target_shape} cannot follow both: concatenate the images, and augment "
                "them once"
            )
    is_flat = target_shape[1:3] != size
    for item in augmentations:
        if not item.is_crop:
            continue
        input_size, output_size = item.input.shape[1:3], item.output.shape[1:3]
        if size == input_size and not (is_flat and output_size != size):
            size = output_size
        elif item.is_random:
            raise ValueError(
                f"{item.name} transforms images of size {input_size}, and cannot transform per-pixel targets "
                f"of shape {target_shape} with them: give both the same height and width, or crop them in "
                "your data set"
            )
