"""The native fast path: repeats recent calls on new arrays, without the Python that prepared them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from ..base import access
from ..base.arrays import Array
from ..graph.nodes import hides_parameter_values
from ..graph.trace import InputKey
from .batching import MAX_CHUNK_VALUES, RUN_SECONDS, choose_batch_size, split_into_batches
from .mutation_guard import IdentitySnapshot
from .specialization import Specialization

_MAX_SESSIONS = 512
_is_tracing = hides_parameter_values.get

# A session, the snapshot under which it is valid, the info of its trace, and whether it has random ops.
type _Entry[Info] = tuple[_native.Session, IdentitySnapshot, Info, bool]


class _Template[Info](NamedTuple):
    """A call whose only input may have any number of rows."""

    specialization: Specialization[Info]
    input_key: InputKey
    sizes: Sequence[int]  # the variables after the batch size
    snapshot: IdentitySnapshot
    is_batched: bool


class SessionCache[Info]:
    """A session is valid while its snapshot is unchanged, and no weight is being changed."""

    def __init__(self, draw_seed: Callable[[], int]) -> None:
        self._draw_seed = draw_seed
        self._entries: dict[Hashable, _Entry[Info]] = {}
        self._templates: dict[Hashable, _Template[Info]] = {}

    def run_session(self, key: Hashable, x: object, *others: object) -> tuple[tuple[Array, ...], Info] | None:
        """Return the Program's results and its info, or None if no valid session takes these arguments."""
        if type(x) is not np.ndarray or _is_tracing():
            return None
        signature = key, x.shape, x.dtype
        if entry := self._entries.get(signature) or self._instantiate_template(key, x):
            session, snapshot, info, is_random = entry
            if (
                results := session.run(snapshot, (x, *others), self._draw_seed() if is_random else 0)
            ) is not None:
                return results, info
            self._entries.pop(signature, None)
        return None

    def clear(self) -> None:
        self._entries, self._templates = {}, {}

    def add_call(
        self,
        key: Hashable,
        specialization: Specialization[Info],
        inputs: Mapping[InputKey, Array],
        sizes: Sequence[int],
        snapshot: IdentitySnapshot,
        is_batched: bool,
    ) -> None:
        program = specialization.program
        if program.compiled.functions or program.written or program.reads_residuals or access.active_writers:
            return
        snapshot = (access.active_writers, (), *snapshot)
        (input_key, x), *other_inputs = inputs.items()
        if len(x) == sizes[0]:
            self._add_entry(key, specialization, inputs, [len(x)], sizes[1:], snapshot)
        if not other_inputs and len(program.compiled.shapes) == 1:
            template = _Template(specialization, input_key, sizes[1:], snapshot, is_batched)
            self._templates[key, x.shape[1:], x.dtype] = template

    def _instantiate_template(self, key: Hashable, x: Array) -> _Entry[Info] | None:
        """Create a session for the rows of `x`, if one short run of a recorded Program can take them all."""
        if not x.size or not x.ndim or not (template := self._templates.get((key, x.shape[1:], x.dtype))):
            return None
        specialization, input_key, sizes, snapshot, is_batched = template
        compiled = specialization.program.compiled
        batch_size = choose_batch_size(len(x), lambda _: compiled.max_row_size) if is_batched else len(x)
        if batch_size < len(x):
            seconds = specialization.step_seconds.get((batch_size, *sizes), math.inf) * len(x) / batch_size
            row_size = math.prod(specialization.program.compute_output_shapes([batch_size, *sizes])[0][1:])
            if seconds > RUN_SECONDS or len(x) * row_size > MAX_CHUNK_VALUES:
                return None
        batch_sizes = split_into_batches(len(x), batch_size)
        if _native.is_unchanged(snapshot) and all(
            compiled.accepts_sizes([row_count, *sizes]) for row_count in {batch_size, batch_sizes[-1]}
        ):
            return self._add_entry(key, specialization, {input_key: x}, batch_sizes, sizes, snapshot)
        return None

    def _add_entry(
        self,
        key: Hashable,
        specialization: Specialization[Info],
        inputs: Mapping[InputKey, Array],
        batch_sizes: list[int],
        sizes: Sequence[int],
        snapshot: IdentitySnapshot,
    ) -> _Entry[Info]:
        if len(self._entries) >= _MAX_SESSIONS:
            self.clear()
        program, x = specialization.program, next(iter(inputs.values()))
        session = program.create_session(batch_sizes, sizes, inputs)
        entry = session, snapshot, specialization.info, program.compiled.is_volatile
        self._entries[key, x.shape, x.dtype] = entry
        return entry
