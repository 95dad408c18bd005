"""The names that a model has learned from its data: class labels, column names and image formats."""

from dataclasses import dataclass, field

from ..base.arrays import Array
from ..base.trees import Path
from .images import ImageFormat
from .keys import ColumnKey


@dataclass(frozen=True)
class Schema:
    classes: dict[Path, Array] = field(default_factory=dict)  # the sorted labels of each output
    columns: dict[ColumnKey, tuple[str, ...]] = field(default_factory=dict)  # of each data frame
    images: dict[ColumnKey, ImageFormat] = field(default_factory=dict)  # for inputs that are image files

    def find_column_order(self, key: ColumnKey, names: tuple[str, ...]) -> tuple[str, ...] | None:
        """Return the stored order of `names` in any data frame that has the role of `key`."""
        for other_key, order in self.columns.items():
            if other_key.role == key.role and sorted(order) == sorted(names):
                return order
        return None
