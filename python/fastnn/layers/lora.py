"""Low-rank adaptation (LoRA, Hu et al. 2021) of the `Dense` layers of a model.

An adapter is the attribute `adapter` of its `Dense` layer. Each layer lists the parameters that were frozen
in its attribute `frozen_by_lora`. Model files and pickles store both like any changed attribute.
"""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from .. import ops
from ..base.arguments import validate_float, validate_integer
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import Shape
from .base import Layer
from .dense import Dense
from .initializers import initialize_lecun
from .normalization import BatchNorm

# A layer or a pattern of layer names, or several of them.
type LayerSelection = Layer | str | Iterable[Layer | str]


class LowRankAdapter(Layer):
    """`y = alpha / rank * dropout(x) @ down @ up`: (N, ..., inputs) to (N, ..., units).

    `down` has the shape (inputs, rank). `up` has the shape (rank, units), and is initialized to zero.
    """

    _immutable_after_build = ("units", "rank")

    def __init__(self, units: int, *, rank: int, alpha: float, dropout: float = 0.0) -> None:
        self.units = validate_integer("units", units)
        self.rank = validate_integer("rank", rank)
        self.alpha = validate_float("alpha", alpha, 1e-30)
        self.dropout = validate_float("dropout", dropout, 0, 1)

    def build(self, input_shape: Shape) -> None:
        self.down = Parameter((*input_shape[-1:], self.rank), initialize_lecun)
        self.up = Parameter((self.rank, self.units))

    def forward(self, x: Value) -> Value:
        return self.expand_features(ops.dense(ops.dropout(x, self.dropout) if self.dropout else x, self.down))

    def expand_features(self, features: Value | Parameter) -> Value:
        """Return `alpha / rank * features @ up`. For `down`, that is the change of the adapted weight."""
        return ops.dense(ops.multiply(features, self.alpha / self.rank), self.up)


def add_adapters(
    model: Layer,
    layers: LayerSelection,
    trainable: LayerSelection,
    *,
    rank: int,
    alpha: float,
    dropout: float,
) -> None:
    """Add an adapter to each `Dense` in `layers`, and freeze all other parameters.

    The layers in `trainable` are neither adapted nor frozen. If an argument is
    invalid, nothing changes.
    """
    if adapted := _find_adapted_layers(model):
        raise ValueError(
            f"the model already has LoRA adapters on {len(adapted)} layers, expected none: call merge_lora "
            "first"
        )
    trainable_layers = set(_select_layers(model, "trainable", trainable))
    targets = _select_targets(model, layers, trainable_layers)
    adapters = [LowRankAdapter(dense.units, rank=rank, alpha=alpha, dropout=dropout) for dense in targets]
    trainable_parameters = {p for layer in trainable_layers for p in _get_own_parameters(layer).values()}
    for _, layer in model._iter_layers():
        if layer not in trainable_layers:
            _freeze_layer(layer, trainable_parameters)
    for dense, adapter in zip(targets, adapters, strict=True):
        adapter._build_for_shape(dense._input_shape)
        dense.adapter = adapter


def merge_adapters(model: Layer) -> None:
    """Add each adapter's matrix to the weight of its layer, remove the adapter, and undo the freezing."""
    if not (adapted := _find_adapted_layers(model)):
        raise ValueError(f"this {type(model).__name__} has no LoRA adapters to merge: call add_lora first")
    for dense, adapter in adapted.items():
        dense.weight.assign(dense.weight.memory + adapter.expand_features(adapter.down))
        del dense.adapter
    for _, layer in model._iter_layers():
        _unfreeze_layer(layer)


def has_adapters(model: Layer) -> bool:
    return bool(_find_adapted_layers(model))


def _find_adapted_layers(model: Layer) -> dict[Dense, LowRankAdapter]:
    return {
        layer: layer.adapter
        for _, layer in model._iter_layers()
        if isinstance(layer, Dense) and isinstance(layer.adapter, LowRankAdapter)
    }


def _get_own_parameters(layer: Layer) -> dict[str, Parameter]:
    return {name: member for name, member in layer._iter_members() if isinstance(member, Parameter)}


def _freeze_layer(layer: Layer, excluded: set[Parameter]) -> None:
    parameters = {n: p for n, p in _get_own_parameters(layer).items() if p.trainable and p not in excluded}
    if not parameters or layer.frozen:
        return
    vars(layer)["frozen_by_lora"] = list(parameters)
    for parameter in parameters.values():
        parameter.trainable = False
    if isinstance(layer, BatchNorm):  # whose running statistics would otherwise change
        layer.frozen = True


def _unfreeze_layer(layer: Layer) -> None:
    names = vars(layer).pop("frozen_by_lora", ())
    for name, parameter in _get_own_parameters(layer).items():
        if name in names:
            parameter.trainable = True
    if names and isinstance(layer, BatchNorm):
        vars(layer).pop("frozen", None)


def _select_layers(model: Layer, argument_name: str, selection: LayerSelection) -> dict[Layer, str]:
    """Return the selected layers and their sublayers, with their names in `model`."""
    names = {layer: name for name, layer in model._iter_layers()}
    is_single = isinstance(selection, Layer | str) or not isinstance(selection, Iterable)
    selected: set[Layer] = set()
    for item in [selection] if is_single else selection:  # type: ignore[union-attr]
        if not isinstance(item, Layer | str):
            raise TypeError(f"{argument_name} must hold layers or layer names, got {item!r}")
        matches = [
            layer
            for layer, name in names.items()
            if layer is item or (isinstance(item, str) and fnmatchcase(f".{name}", f"*.{item}"))
        ]
        if not matches:
            examples = [name for layer, name in names.items() if isinstance(layer, Dense)][:8]
            raise ValueError(
                f"{argument_name} has {item!r}, which matches no layer of the model. Its first Dense layers "
                f"are {examples}"
            )
        selected.update(sublayer for layer in matches for _, sublayer in layer._iter_layers())
    return {layer: name for layer, name in names.items() if layer in selected}


def _select_targets(model: Layer, layers: LayerSelection, excluded: set[Layer]) -> list[Dense]:
    """Return the layers to adapt. A subclass of `Dense` with its own `forward` would not call an adapter."""
    targets = {
        layer: name
        for layer, name in _select_layers(model, "layers", layers).items()
        if isinstance(layer, Dense) and type(layer).forward is Dense.forward and layer not in excluded
    }
    if not targets:
        raise ValueError(
            f"layers={layers!r:.80} selects no Dense layer outside of `trainable`, expected at least one"
        )
    owner_counts = Counter(
        p for _, layer in model._iter_layers() for p in _get_own_parameters(layer).values()
    )
    frozen_parameters = model._get_frozen_parameters()
    for dense, name in targets.items():
        if not dense._has_input_shape:
            raise ValueError(
                f"the layer {name!r} has no weights to adapt yet: call predict or summary(input_shape) first"
            )
        if owner_counts[dense.weight] > 1:
            raise ValueError(
                f"the layer {name!r} shares its weight, so merging an adapter would change another layer: "
                "omit it from `layers`"
            )
        if dense.weight in frozen_parameters:
            raise ValueError(
                f"the layer {name!r} or a layer that contains it has frozen=True, so its adapter would not "
                "be trained: set frozen = False, or omit it from `layers`"
            )
    return list(targets)
