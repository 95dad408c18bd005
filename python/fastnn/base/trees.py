"""Several inputs or outputs: nested tuples and mappings. A list is never one, since it runs over samples."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeIs

import numpy as np

# The keys that lead to a leaf. That of a tree which is one leaf is empty.
type Path = tuple[int | str, ...]


@lru_cache(maxsize=256)
def _is_mapping_type(kind: type) -> bool:
    return issubclass(kind, Mapping) and not hasattr(kind, "tocsr")  # SciPy's DOK format subclasses dict


def is_mapping(tree: Any) -> TypeIs[Mapping[Any, Any]]:
    return _is_mapping_type(tree.__class__)


def is_branch(tree: object) -> bool:
    """A tuple of plain numbers or strings is one array."""
    return not all(map(np.isscalar, tree)) if isinstance(tree, tuple) else is_mapping(tree)


def flatten_tree(tree: Any, branches: Callable[[object], bool] = is_branch) -> dict[Path, Any]:
    """The leaves in order, by their paths. None stands for no leaf."""
    if tree is None or not branches(tree):
        return {} if tree is None else {(): tree}
    found: dict[Path, Any] = {}
    for key, item in tree.items() if is_mapping(tree) else enumerate(tree):
        if branches(item):
            found |= {(key, *path): leaf for path, leaf in flatten_tree(item, branches).items()}
        elif item is not None:
            found[key,] = item
    return found


def get_leaves(tree: Any) -> list[Any]:
    return list(flatten_tree(tree).values())


def map_paths(
    function: Callable[[Path, Any], Any],
    tree: Any,
    branches: Callable[[object], bool] = is_branch,
    path: Path = (),
) -> Any:
    """`tree` with each leaf replaced by `function(path, leaf)`."""
    if not branches(tree):
        return None if tree is None else function(path, tree)
    if is_mapping(tree):
        return {key: map_paths(function, item, branches, (*path, key)) for key, item in tree.items()}
    return tuple(map_paths(function, item, branches, (*path, key)) for key, item in enumerate(tree))


def unflatten_tree(tree: Any, items: Iterable[Any]) -> Any:
    """`tree` with its leaves replaced by `items`."""
    remaining = iter(items)
    return map_paths(lambda _path, _leaf: next(remaining), tree)


def is_container(tree: object) -> bool:
    """For trees of names or settings, in which any tuple or list is a branch."""
    return isinstance(tree, tuple | list) or is_mapping(tree)


def is_shape_branch(tree: object) -> bool:
    """For trees whose leaves are shapes, which are tuples themselves."""
    return is_mapping(tree) or (isinstance(tree, tuple | list) and any(map(is_container, tree)))


def map_shapes(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_paths(lambda _, shape: function(shape), tree, is_shape_branch)


def format_path(argument: str, path: Path) -> str:
    """A leaf as its user would write it, such as `x['image']`."""
    return argument + "".join([f"[{key!r}]" for key in path]) if path else argument
