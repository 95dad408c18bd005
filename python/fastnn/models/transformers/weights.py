"""Copies the tensors of a checkpoint into the parameters of a built model, a few rows at a time."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from ...base.arrays import Array, allocate_aligned
from ...graph.parameter import Parameter
from ...layers.base import Layer
from ...layers.dense import Dense
from ...serialization.tensor_files import TensorEntry, TensorReader
from .checkpoint import Checkpoint

_FLOAT_DTYPES = ("F32", "F16", "BF16", "F64")
# 256 KB of float32, so that a transposition reads from the L2 cache.
_CHUNK_ELEMENT_COUNT = 2**16
# A transposed chunk then fills whole cache lines of its destination.
_CHUNK_ROW_MULTIPLE = 16
_LEGACY_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class TensorTarget:
    """The destination of a tensor, which is `concatenate([create_view(p) for p in parameters], axis=-1)`.

    `create_view` returns a view, never a copy, of a parameter's values in the layout of the checkpoint.
    """

    parameters: Sequence[Parameter]
    create_view: Callable[[Array], Array] = np.asarray

    def compute_shape(self) -> tuple[int, ...]:
        shapes = [self.create_view(np.broadcast_to(np.float32(0), p.shape)).shape for p in self.parameters]
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))


def create_targets(layers: Mapping[str, Layer]) -> dict[str, TensorTarget]:
    """Return the targets of built `layers`, given by the names of the PyTorch modules that they replace.

    A `Dense` replaces a `Linear`, whose weight is transposed. Other layers have PyTorch's layout.
    """
    return {
        f"{module_name}.{name}": (
            TensorTarget([parameter], np.transpose) if isinstance(layer, Dense) else TensorTarget([parameter])
        )
        for module_name, layer in layers.items()
        for name, parameter in layer.parameters().items()
    }


@dataclass(frozen=True)
class _StoredTensor:
    path: Path
    name: str  # as in the file
    entry: TensorEntry


class Weights:
    """The tensors of model.safetensors or of its shards, in the subdirectory `directory` of a checkpoint.

    They are named without `prefix`, such as "bert.", and with "weight" and "bias" for "gamma" and "beta".
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str = "", directory: str = "") -> None:
        self._source = f"{checkpoint.name}/{directory}" if directory else checkpoint.name
        self._tensors: dict[str, _StoredTensor] = {}
        for path in _locate_files(checkpoint, PurePosixPath(directory)):
            with path.open("rb") as file:
                entries = TensorReader(file, path).entries
            for stored_name, entry in entries.items():
                if (name := _normalize_name(stored_name, prefix)) in self._tensors:
                    raise ValueError(f"{self._source} has two tensors for {name!r}, expected one")
                self._tensors[name] = _StoredTensor(path, stored_name, entry)
        self.shapes = {name: tensor.entry.shape for name, tensor in self._tensors.items()}

    def load_parameters(self, targets: Mapping[str, TensorTarget], ignored_pattern: str = "") -> None:
        """Set the parameters of `targets`, whose initializers then never run.

        The name of each other tensor must match the regular expression `ignored_pattern` in full.
        """
        self._check_tensors(targets, ignored_pattern)
        for path in dict.fromkeys(tensor.path for tensor in self._tensors.values()):
            with path.open("rb") as file:
                reader = TensorReader(file, path)
                for name, tensor in self._tensors.items():
                    if tensor.path == path and name in targets:
                        self._copy_tensor(reader, tensor.name, targets[name])

    def _check_tensors(self, targets: Mapping[str, TensorTarget], ignored_pattern: str) -> None:
        other_names = self._tensors.keys() - targets.keys()
        names_by_problem = {
            "missing": targets.keys() - self._tensors.keys(),
            "unexpected": {name for name in other_names if not re.fullmatch(ignored_pattern, name)},
        }
        if problems := [
            f"{len(names)} {problem} tensors, such as {sorted(names)[:4]}"
            for problem, names in names_by_problem.items()
            if names
        ]:
            raise ValueError(
                f"{self._source} does not match its config.json: it has {' and '.join(problems)}"
            )
        for name, target in targets.items():
            dtype, shape, _ = self._tensors[name].entry
            label = f"the tensor {self._tensors[name].name!r} of {self._source}"
            if shape != (expected_shape := target.compute_shape()):
                raise ValueError(f"{label} has the shape {shape}, expected {expected_shape} by config.json")
            if dtype not in _FLOAT_DTYPES:
                raise ValueError(f"{label} has the dtype {dtype}, expected one of {list(_FLOAT_DTYPES)}")

    def _copy_tensor(self, reader: TensorReader, name: str, target: TensorTarget) -> None:
        arrays = [allocate_aligned(parameter.shape) for parameter in target.parameters]
        views = list(map(target.create_view, arrays))
        assert all(map(np.may_share_memory, views, arrays, strict=True))
        split_indices = np.cumsum([view.shape[-1] for view in views[:-1]], dtype=int)
        row_count, *row_shape = reader.entries[name].shape
        group_count = math.ceil(_CHUNK_ELEMENT_COUNT / (math.prod(row_shape) * _CHUNK_ROW_MULTIPLE))
        chunk_row_count = group_count * _CHUNK_ROW_MULTIPLE if row_shape else row_count
        for start in range(0, row_count, chunk_row_count):
            chunk = reader.read_tensor(name, range(start, min(start + chunk_row_count, row_count)))
            for view, part in zip(views, np.split(chunk, split_indices, axis=-1), strict=True):
                view[start : start + chunk_row_count] = part
        for parameter, array in zip(target.parameters, arrays, strict=True):
            parameter.adopt_memory(array, f"the tensor {name!r} of {self._source}")


def _normalize_name(name: str, prefix: str) -> str:
    for legacy_suffix, suffix in _LEGACY_SUFFIXES.items():
        if name.endswith(legacy_suffix):
            return name.removeprefix(prefix).removesuffix(legacy_suffix) + suffix
    return name.removeprefix(prefix)


def _locate_files(checkpoint: Checkpoint, directory: PurePosixPath) -> list[Path]:
    if path := checkpoint.find_file(str(directory / "model.safetensors")):
        return [path]
    index = checkpoint.read_config(str(directory / "model.safetensors.index.json"))
    if not index.values:
        raise FileNotFoundError(
            f"the checkpoint {checkpoint.name} has no {directory / 'model.safetensors'} and no index of "
            "shards. A pytorch_model.bin is not read, since it is a pickle, which can run code: convert it "
            "with save_pretrained of the Transformers library"
        )
    shard_names = sorted(set(map(str, index.get_section("weight_map").values.values())))
    return [checkpoint.require_file(str(directory / name)) for name in shard_names]
