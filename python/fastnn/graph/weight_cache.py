"""Identifies parameters in the native weight cache, and evicts them when they are deleted."""

import weakref
from collections.abc import Iterable

from .. import _native
from .parameter import Parameter

_tracked_identities: set[int] = set()


def get_weight_identity(parameter: Parameter) -> int:
    """Return the identity under which the cache stores the tensors that are computed from `parameter`.

    They are freed with `parameter`, since a compiled graph may outlive it and serve other parameters. A later
    parameter may reuse the identity, but never a version.
    """
    identity = id(parameter)
    if identity not in _tracked_identities:
        _tracked_identities.add(identity)
        weakref.finalize(parameter, _release_weight, identity).atexit = False
    return identity


def release_cached_tensors(parameters: Iterable[Parameter]) -> None:
    """Free the tensors that are computed from `parameters`. A Program recomputes those that it needs."""
    for identity in _tracked_identities.intersection(map(id, parameters)):
        _native.release_cached_weight(identity)


def _release_weight(identity: int) -> None:
    _tracked_identities.discard(identity)
    _native.release_cached_weight(identity)
