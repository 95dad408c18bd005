"""The permutation of the rows in each epoch, which is derived from the seed and the epoch index."""

from functools import lru_cache

import numpy as np

from ..base.arrays import Array

# Seeding a generator takes as long as shuffling this many rows, so shorter epochs share a generator.
_ROWS_PER_GENERATOR = 1024


def create_permutations(row_count: int, seed: int, epochs: range) -> Array:
    """Return the concatenated permutations of `epochs`. The result is read-only."""
    group_size = max(_ROWS_PER_GENERATOR // row_count, 1)
    groups = range(epochs.start // group_size, (epochs.stop - 1) // group_size + 1)
    permute = _permute_cached_groups if group_size > 1 and len(groups) == 1 else _permute_groups
    return permute(row_count, seed, groups, group_size)[epochs.start % group_size :][: len(epochs)].ravel()


def _permute_groups(row_count: int, seed: int, groups: range, group_size: int) -> Array:
    """Return a row for each epoch in `groups`."""
    permutations = np.empty((len(groups), group_size, row_count), np.int64)
    permutations[:] = np.arange(row_count)
    for group, block in zip(groups, permutations, strict=True):
        np.random.default_rng((seed, group, 2)).permuted(block, axis=1, out=block)
    permutations.flags.writeable = False
    return permutations.reshape(-1, row_count)


# Short epochs that run one at a time would otherwise shuffle their whole group again.
_permute_cached_groups = lru_cache(maxsize=8)(_permute_groups)
