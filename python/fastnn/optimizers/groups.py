"""Parameter groups: optimizer settings for the parameters that some names select."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..base.arguments import validate_bool, validate_float
from ..base.config import Configured
from ..base.trees import flatten_tree
from ..graph.parameter import Parameter
from ..layers.base import Layer, ParameterDict, find_members

_MAX_LISTED_NAMES = 12


class ParameterGroup(Configured):
    """Overrides the settings of an optimizer for the layers and parameters that `names` select.

    A name is a path from the model, such as "head", "body.0" or "body.0.weight", and may have wildcards, as
    in "*.bias". `learning_rate_scale` multiplies the optimizer's rate or schedule, and `weight_decay`
    replaces its decay. `orthogonalize` chooses between the two rules of `Muon`. Each setting of a parameter
    is that of the last group that selects it and in which the setting is not None.

    >>> import numpy as np, fastnn as nn
    >>> model = nn.Classifier(nn.Dense(8), nn.Dense(2))
    >>> groups = [
    ...     nn.ParameterGroup("body", learning_rate_scale=0.1),
    ...     nn.ParameterGroup("*.bias", weight_decay=0),
    ... ]
    >>> logs = model.train_on_batch(np.eye(2), np.eye(2), loss="mse", optimizer=nn.AdamW(groups=groups))
    """

    names: Sequence[str]

    def __init__(
        self,
        names: str | Sequence[str],
        *,
        learning_rate_scale: float | None = None,
        weight_decay: float | None = None,
        orthogonalize: bool | None = None,
    ) -> None:
        self.names = names
        self.learning_rate_scale = learning_rate_scale
        self.weight_decay = weight_decay
        self.orthogonalize = orthogonalize

    def __setattr__(self, name: str, value: object) -> None:
        if name == "names":
            value = _validate_names(value)
        elif name in ("learning_rate_scale", "weight_decay"):
            value = None if value is None else validate_float(name, value, 0)
        elif name == "orthogonalize":
            value = None if value is None else validate_bool(name, value)
        elif not name.startswith("_"):
            raise AttributeError(
                f"cannot set {name!r}: ParameterGroup has only the settings {list(self._get_settings())}"
            )
        super().__setattr__(name, value)


class ParameterRole(NamedTuple):
    """What an optimizer distinguishes parameters by. It does not depend on the values of any setting."""

    group_indices: tuple[int, ...] = ()  # of the groups that select the parameter
    # Only `Muon` sets these.
    is_matrix: bool = False
    is_hidden_matrix: bool = False


DEFAULT_ROLE = ParameterRole()


def _validate_names(names: object) -> tuple[str, ...]:
    items = (names,) if isinstance(names, str) else names
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise TypeError(
            f"names must be a name such as 'head' or '*.bias', or a list of them, got {names!r:.80}"
        )
    if not items or not all(items):
        raise ValueError(f"names must hold at least one name and no empty string, got {names!r}")
    return tuple(items)


def validate_groups(groups: object, *, can_orthogonalize: bool) -> tuple[ParameterGroup, ...]:
    if not isinstance(groups, list | tuple) or not all(isinstance(group, ParameterGroup) for group in groups):
        raise TypeError(
            "groups must be a list such as [fastnn.ParameterGroup('body', learning_rate_scale=0.1)], got "
            f"{groups!r:.120}"
        )
    for group in groups:
        if group.orthogonalize is not None and not can_orthogonalize:
            raise ValueError(f"groups holds {group!r}, but orthogonalize applies only to Muon: expected None")
    return tuple(groups)


def get_named_parameters(owner: object) -> dict[str, Parameter]:
    """Return the parameters of a layer, or of a tree whose keys then form their names."""
    if isinstance(owner, Layer):
        return owner.parameters()
    return {".".join(map(str, path)): parameter for path, parameter in flatten_tree(owner).items()}


def get_owner(parameters: object) -> object:
    """Return the layer that has listed `parameters`, or else `parameters` itself."""
    layer = parameters.find_layer() if isinstance(parameters, ParameterDict) else None
    return parameters if layer is None else layer


def match_groups(groups: Sequence[ParameterGroup], owner: object) -> dict[Parameter, ParameterRole]:
    """Return the role of each parameter of `owner` that a group selects. Every name must select one."""
    indices: dict[Parameter, dict[int, None]] = {}
    for index, group in enumerate(groups):
        for name in group.names:
            if not (parameters := _select_parameters(owner, name)):
                names = list(get_named_parameters(owner))
                ending = " and more" * (len(names) > _MAX_LISTED_NAMES)
                raise ValueError(
                    f"groups[{index}] has the name {name!r}, which selects no parameter. Expected a path "
                    f"like those in {names[:_MAX_LISTED_NAMES]}{ending}, its beginning, or a pattern such as "
                    "'*.bias'"
                )
            for parameter in parameters:
                indices.setdefault(parameter, {})[index] = None
    return {parameter: ParameterRole(tuple(items)) for parameter, items in indices.items()}


def _select_parameters(owner: object, pattern: str) -> set[Parameter]:
    """A layer may also expose a member by a property, or hold a shared one under a second name."""
    selected = _match_names(get_named_parameters(owner), pattern)
    if not isinstance(owner, Layer):
        return selected
    attribute = pattern.partition(".")[0]
    for name, member in (*owner._iter_members(), *find_members(attribute, getattr(owner, attribute, None))):
        if f"{name}.".startswith(f"{pattern}."):
            selected.update(_list_parameters(member))
        elif isinstance(member, Layer) and pattern.startswith(f"{name}."):
            selected |= _select_parameters(member, pattern.removeprefix(f"{name}."))
    return selected


def _match_names(parameters: Mapping[str, Parameter], pattern: str) -> set[Parameter]:
    return {
        parameter
        for name, parameter in parameters.items()
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


def _list_parameters(member: Layer | Parameter) -> Iterable[Parameter]:
    return member.parameters().values() if isinstance(member, Layer) else [member]
