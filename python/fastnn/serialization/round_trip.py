"""Verifies at `save` that a model with user-defined classes would load as the same function."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..base.equivalence import EquivalenceChecker
from ..base.trees import get_leaves
from ..execution.summary import trace_shapes
from ..graph.compile import compute_structure_key
from ..graph.parameter import Parameter
from ..layers.base import Layer, begin_build_transaction

_REMEDY = (
    "Keep such state in a Parameter, or in attributes that hold numbers, strings and numeric arrays. "
    "pickle stores other objects too"
)


def check_round_trip(model: Layer, create_replica: Callable[[], Layer]) -> None:
    """Raise unless the replica from `create_replica` has the same attributes, or traces to the same graph."""
    with _preserve_global_random_state():
        try:
            replica = create_replica()
        except Exception as error:
            raise ValueError(
                f"cannot save {type(model).__name__}, since loading it would fail: {error}"
            ) from error
        members, counterparts = ({"": root, **root.named_members()} for root in (model, replica))
        comparison = EquivalenceChecker({id(member): counterparts[name] for name, member in members.items()})
        differences = [
            difference
            for name, member in members.items()
            for difference in _find_differences(name, member, counterparts[name], comparison)
        ]
        if differences and not _has_same_graph(model, replica, comparison):
            raise ValueError(
                f"cannot save {', '.join(differences[:5])}: a loaded model would differ. {_REMEDY}"
            )


@contextmanager
def _preserve_global_random_state() -> Iterator[None]:
    """Restore the global random generators, which constructors may advance or seed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _find_differences(name: str, member: Any, counterpart: Any, comparison: EquivalenceChecker) -> list[str]:
    """Return a phrase for each attribute in which the layer or parameter `member` and its replica differ."""
    if type(member) is not type(counterpart):
        return [f"the {type(member).__name__} {name!r}"]
    if isinstance(member, Parameter):
        return [] if member.shape == counterpart.shape else [f"the shape of {name!r}"]
    attributes, replica_attributes = member._copy_attributes(), counterpart._copy_attributes()
    ignored_names = {
        "seed",
        *(member._initializer_arguments if member._has_input_shape else ()),
    }  # these affect only the initial weights
    return [
        f"{key!r} of {type(member).__name__}"
        for key in sorted((attributes.keys() | replica_attributes.keys()) - ignored_names)
        if key not in attributes
        or key not in replica_attributes
        or not comparison.is_equivalent(attributes[key], replica_attributes[key])
    ]


def _has_same_graph(model: Layer, replica: Layer, comparison: EquivalenceChecker) -> bool:
    """Return whether both trace to one graph. Caches, loggers and generators do not affect it."""
    if model._has_input_shape:
        with suppress(Exception):  # the replica may lack what `forward` reads
            return all(
                comparison.is_equivalent(_describe_graph(model, training), _describe_graph(replica, training))
                for training in (False, True)
            )
    return False


def _describe_graph(model: Layer, training: bool) -> tuple[Any, ...]:
    with begin_build_transaction(keep=False):
        trace, outputs = trace_shapes(model, model._input_shape, training=training)
    return compute_structure_key(trace, get_leaves(outputs[model])), list(trace.leaves.values())
