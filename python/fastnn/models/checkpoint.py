"""Reads a ResNet checkpoint in timm's format: model.safetensors and, if present, config.json."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arguments import validate_choice, validate_float
from ..base.arrays import Array
from ..base.optional import import_optional
from ..data.images import ImageFormat
from ..serialization.tensor_files import read_safetensors
from .hub import is_hub_name

# The number of blocks in each stage, and whether they are bottleneck blocks.
ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
}
# The supported values of timm's arguments that change the outputs but no tensor's shape.
_MODEL_ARGUMENTS = {
    "global_pool": ("avg", "fast", ""),
    "output_stride": (32,),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "aa_layer": (),
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The defaults apply without a config.json. `mean` and `std` are for pixels from 0 to 1."""

    state: Mapping[str, Array] = field(default_factory=dict)
    image_format: ImageFormat = ImageFormat((224, 224), 3, crop=True, keep_precision=True)  # noqa: RUF009
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    class_names: tuple[str, ...] = ()  # in the order of the outputs


def read_checkpoint(weights: str | os.PathLike[str], architecture: str, classes: int | None) -> Checkpoint:
    """Load `weights`. Omit the head and its class names if `classes` is set and differs from its size."""
    weights_path, config_path = _locate_files(weights)
    state = _read_tensors(weights_path)
    try:
        config = {} if config_path is None else _read_config(config_path)
        _check_config(config, architecture)
        _check_tensor_names(state, architecture)
    except ValueError as error:
        raise ValueError(f"weights={str(weights)!r} does not match {architecture}: {error}") from error
    head = _select_head(weights, state, classes)
    checkpoint = Checkpoint({name: state[name] for name in state if not name.startswith("fc.")} | head)
    try:
        if "input_size" in config or "mean" in config or "std" in config:
            checkpoint = _apply_preprocessing(checkpoint, config)
        labels, output_count = config.get("label_names") or config.get("labels"), len(head.get("fc.bias", ()))
        if labels and output_count > 1:  # the name of a single logit does not name its two classes
            checkpoint = replace(checkpoint, class_names=get_class_names(labels, output_count))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot apply {config_path}: {error}") from error
    return checkpoint


def _locate_files(weights: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    path = Path(weights).expanduser()
    if is_hub_name(weights) and "/" in str(weights):
        hub = import_optional("huggingface_hub", "downloading weights")
        path = Path(hub.hf_hub_download(weights, "model.safetensors"))
        with suppress(hub.errors.RemoteEntryNotFoundError):
            return path, Path(hub.hf_hub_download(weights, "config.json"))
        return path, None
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"weights must be a safetensors file, or a name such as 'timm/resnet18.a1_in1k', got {weights!r}"
        )
    # Beside model.safetensors, config.json describes that file alone.
    default_path, config_path = path.with_name("model.safetensors"), path.with_name("config.json")
    has_config = config_path.is_file() and (path == default_path or not default_path.exists())
    return path, config_path if has_config else None


def _read_tensors(path: Path) -> dict[str, Array]:
    """Return the tensors by name, without the prefix of a wrapper such as DataParallel's "module."."""
    _, tensors = read_safetensors(path)
    stem_name = min((name for name in tensors if name.endswith("conv1.weight")), key=len, default="")
    prefix = stem_name.removesuffix("conv1.weight")
    prefix = prefix if all(name.startswith(prefix) for name in tensors) else ""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _read_config(path: Path) -> dict[str, Any]:
    """Return the settings of all sections in one dict, which is the layout of timm's older files."""
    try:
        config = json.loads(path.read_bytes())
        sections = config.get("pretrained_cfg") or {}, config, config.get("model_args") or {}
        return {key: value for section in sections for key, value in section.items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{path} is not a JSON object of settings: {error}") from error


def _check_config(config: Mapping[str, Any], architecture: str) -> None:
    actual = str(config.get("architecture", architecture))
    # timm's former names, such as tv_resnet50, also denoted the weights' origin.
    actual = re.sub(r"^(tv|ssl|swsl|gluon)_|_v1b$", "", actual.partition(".")[0])
    if actual != architecture:
        raise ValueError(_describe_mismatch(actual, architecture))
    for name, supported in _MODEL_ARGUMENTS.items():
        if name in config and config[name] not in supported:
            raise ValueError(
                f"its config.json has {name}={config[name]!r}, which is not implemented. The supported "
                f"values are {list(supported)}"
            )


def _check_tensor_names(state: Mapping[str, Array], architecture: str) -> None:
    """Raise for another depth or naming scheme. `load_torch_weights` reports other differences."""
    if any("embedder.embedder." in name for name in state):
        raise ValueError(
            "it has the tensor names of the Transformers library, expected those of timm or torchvision, as "
            f"in 'timm/{architecture}.a1_in1k'"
        )
    block_counts = Counter(name[:6] for name in state if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", name))
    if not block_counts:
        raise ValueError(f"it has tensors such as {sorted(state)[:3]}, expected 'layer1.0.conv1.weight'")
    depths = tuple(block_counts[name] for name in sorted(block_counts))
    is_bottleneck = "layer1.0.conv3.weight" in state
    if (depths, is_bottleneck) != ARCHITECTURES[architecture]:
        actual = f"resnet{sum(depths) * (3 if is_bottleneck else 2) + 2}"
        is_standard_depth = ARCHITECTURES.get(actual, (depths, is_bottleneck)) == (depths, is_bottleneck)
        raise ValueError(
            _describe_mismatch(actual if is_standard_depth else f"{depths} blocks", architecture)
        )


def _describe_mismatch(actual: str, expected: str) -> str:
    remedy = f"call {actual}()" if actual in ARCHITECTURES else f"only {list(ARCHITECTURES)} are implemented"
    return f"its architecture is {actual}, expected {expected}: {remedy}"


def _select_head(weights: object, state: Mapping[str, Array], classes: int | None) -> dict[str, Array]:
    """Return the linear head's tensors, which are named "fc.1.weight" and so on if it follows a dropout."""
    names = sorted(name for name in state if name.startswith("fc."))
    weight_names = [name for name in names if name.endswith(".weight")]
    if len(weight_names) == 1 and (weight := state[weight_names[0]]).ndim == 2:
        bias = state.get(weight_names[0].removesuffix("weight") + "bias", np.zeros(len(weight), np.float32))
        return {"fc.weight": weight, "fc.bias": bias} if classes in (None, len(weight)) else {}
    if names and classes is None:
        raise ValueError(
            f"the head of {weights} has the tensors {names}, expected one linear layer: pass classes= to "
            "replace it with a new head"
        )
    return {}


def _apply_preprocessing(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Use timm's evaluation transform, with timm's defaults for the settings that `config` omits."""
    channels, *size = config.get("input_size", (3, 224, 224))
    image_format = ImageFormat.create_validated(
        size,
        config.get("in_chans", channels),
        crop=validate_choice("crop_mode", config.get("crop_mode", "center"), ("center", "squash"))
        == "center",
        keep_precision=True,
        interpolation=config.get("interpolation", "bicubic"),
        crop_fraction=config.get("crop_pct", 0.875),
    )

    def get_statistic(name: str, min_value: float) -> tuple[float, ...]:
        values = np.ravel(config.get(name, getattr(checkpoint, name))).tolist()
        values = [validate_float(name, value, min_value) for value in values]
        if len(values) not in (1, 3):
            raise ValueError(f"{name} must have 1 or 3 values, got {values}")
        channel_count = image_format.channels
        return tuple(values) if len(values) == channel_count else (float(np.mean(values)),) * channel_count

    mean, std = get_statistic("mean", -np.inf), get_statistic("std", 1e-6)
    return replace(checkpoint, image_format=image_format, mean=mean, std=std)


def get_class_names(labels: Any, class_count: int) -> tuple[str, ...]:
    """`labels` is a list, or a possibly incomplete dict by index. Duplicates get their index appended."""
    if isinstance(labels, Mapping) and all(int(index) < class_count for index in labels):
        labels = [labels.get(str(index), index) for index in range(class_count)]
    if not isinstance(labels, list) or len(labels) != class_count:
        raise ValueError(f"label_names has {len(labels)} entries, but the head has {class_count} outputs")
    names = [unicodedata.normalize("NFC", str(label)) for label in labels]
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))
