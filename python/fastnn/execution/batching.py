"""The sizes of batches, and of the runs that take several batches."""

from collections.abc import Callable

# Long enough to amortize Python's overhead, and short enough for Ctrl-C and the progress bar to respond.
RUN_SECONDS = 0.05
# The most output values that are held at once when only a reduction of them is returned: 16 MB.
MAX_CHUNK_VALUES = 2**22

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 32, 512
_CACHE_FLOATS = 2**20


def split_into_batches(row_count: int, batch_size: int) -> list[int]:
    """Return the size of each batch."""
    full_count, remainder = divmod(row_count, batch_size)
    return [batch_size] * full_count + [remainder] * bool(remainder)


def choose_batch_size(row_count: int, get_max_row_size: Callable[[int], int]) -> int:
    """Return an inference batch size at which the widest layer's output fits in the last-level cache."""
    if row_count <= _MIN_BATCH_SIZE:
        return row_count
    capacity = _CACHE_FLOATS // max(get_max_row_size(_MIN_BATCH_SIZE), 1)
    return min(
        max(capacity // _MIN_BATCH_SIZE * _MIN_BATCH_SIZE, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE, row_count
    )
