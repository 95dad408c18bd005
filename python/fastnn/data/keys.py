"""Keys of the arrays that a model's Programs take as inputs."""

from typing import Literal, NamedTuple

from ..base.trees import Path, format_path

type Role = Literal["x", "y", "sample_weight", "class_weight", "inverse_target_weight", "inverse_row_weight"]


class ColumnKey(NamedTuple):
    """Identifies one leaf of an argument of `fit`. `str(key)` is its name in messages: `x['image']`."""

    role: Role
    path: Path = ()

    def __str__(self) -> str:
        return format_path(self.role, self.path)


# The input and the targets of a model that has one of each.
INPUT_KEY = ColumnKey("x")
TARGET_KEY = ColumnKey("y")
