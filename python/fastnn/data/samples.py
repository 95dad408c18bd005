"""Unpacks, copies and collates the items that a data set yields."""

import copy
from typing import Any

import numpy as np

from ..base.arrays import Array, convert_to_array, is_array
from ..base.trees import Path, flatten_tree, is_mapping, map_paths
from .frames import is_labeled_type


def unpack_item(item: object) -> tuple[Any, ...]:
    """Return the `x`, `y` and `sample_weight` of one sample or batch."""
    if not isinstance(item, tuple):
        return item, None, None
    if not 1 <= len(item) <= 3:
        raise ValueError(
            "a data set passed as x must yield x, (x, y) or (x, y, sample_weight), got a tuple of "
            f"{len(item)}"
        )
    return (*item, None, None)[:3]


def collate_samples(samples: list[Any], indices: Array) -> Any:
    """Return the structure of one sample, with a list over all `samples` at each leaf."""
    flat_samples = [flatten_tree(sample, _is_sample_branch) for sample in samples]
    for index, leaves in zip(indices, flat_samples, strict=True):
        if leaves.keys() != flat_samples[0].keys():
            raise ValueError(
                f"the items {indices[0]} and {index} of the data set differ in structure: their arrays are "
                f"at {list(flat_samples[0])} and {list(leaves)}"
            )
    return map_paths(lambda path, _: [leaves[path] for leaves in flat_samples], samples[0], _is_sample_branch)


def copy_sample(sample: object) -> Any:
    """Copy the arrays and data frames in `sample`, since a data set may reuse their buffers."""

    def copy_leaf(_: Path, leaf: object) -> object:
        if is_labeled_type(type(leaf)):
            return copy.deepcopy(leaf)
        is_mutable = is_array(leaf) and not isinstance(leaf, np.generic | bytes)
        return convert_to_array("a sample", leaf).copy() if is_mutable else leaf

    return map_paths(copy_leaf, sample, _is_sample_branch)


def _is_sample_branch(tree: object) -> bool:
    return isinstance(tree, tuple) or is_mapping(tree)
