"""The properties of the instruction set that a graph is compiled for."""

from dataclasses import dataclass

from .. import _native

# A multiple of the panel width of every instruction set.
_ALIGNED_COLUMN_COUNT = 1024


@dataclass(frozen=True)
class Target:
    """All that passes and lowering know about the CPU."""

    lane_count: int  # floats in a vector
    panel_width: int  # columns in a panel of a packed matrix
    has_fast_bfloat16: bool = False

    def count_vectors(self, float_count: int) -> int:
        return -(-float_count // self.lane_count)

    def count_packed_columns(self, column_count: int) -> int:
        """Return `column_count` padded to whole panels, or to whole vectors if it fits one panel."""
        row_stride = min(self.panel_width, self.count_vectors(column_count) * self.lane_count)
        return -(-column_count // row_stride) * row_stride


def detect_host_target() -> Target:
    """Return the target of the instruction set that the extension selected at import."""
    panel_width = _native.count_packed_columns(_ALIGNED_COLUMN_COUNT + 1) - _ALIGNED_COLUMN_COUNT
    return Target(_native.lanes, panel_width, _native.has_fast_bfloat16)
