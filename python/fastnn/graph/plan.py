"""Assigns each intermediate value a slot of the arena, by liveness."""

import bisect
import itertools
import math
from collections.abc import Collection, Sequence

from .dtypes import ITEM_BYTES
from .nodes import Node, Value
from .sizes import count_elements, get_example_size, has_ragged_rows

# A value reuses a free slot only within this factor of its size. Otherwise small, long-lived values would
# occupy the large slots.
_MAX_SIZE_RATIO = 4


def assign_slots(
    order: Sequence[Node],
    feeds: Sequence[Value],
    external: Collection[Value],
    *,
    preserves_feeds: bool = False,
) -> dict[Value, int]:
    """Return a slot for each of `feeds`, and for each output in `order` that is not stored in `external`.

    With `preserves_feeds`, the slots of feeds are not reused, so the runtime can read their arrays in place.
    """
    last_uses: dict[Value, Node | None] = {value.root: node for node in order for value in node.operands}
    last_uses |= dict.fromkeys(feeds if preserves_feeds else ())
    arena = _Arena()
    for feed in feeds:
        arena.allocate_slot(feed)
    for node in order:
        roots = [value.root for value in node.operands]
        expiring = dict.fromkeys(root for root in roots if last_uses[root] is node and root in arena.slots)
        for name, output in node.outputs.items():
            if output in external:
                continue
            reused = _find_reusable_operand(node, name, expiring) if expiring else None
            if reused is None:
                arena.allocate_slot(output)
            else:
                arena.slots[output] = arena.slots[reused]
                del expiring[reused]
        unused = (value for value in node.outputs.values() if value not in last_uses and value in arena.slots)
        for value in (*expiring, *unused):
            arena.release_slot(value)
    return arena.slots


def _find_reusable_operand(node: Node, output_name: str, expiring: Collection[Value]) -> Value | None:
    """Return an `expiring` operand that the kernel can overwrite with the output `output_name`."""
    names = node.op.overwrites.get(output_name)
    if not names:
        return None
    addend, _, mask = node.fused.epilogue
    operands = {**node.inputs, "addend": addend, "mask": mask}
    protected = {
        value.root
        for name, value in operands.items()
        if value is not None and (name not in names or name in node.fused.input_views)
    }
    roots = (value.root for name in names if (value := operands.get(name)) is not None)
    return next((root for root in roots if root in expiring and root not in protected), None)


class _Arena:
    def __init__(self) -> None:
        self.slots: dict[Value, int] = {}
        self._slot_sizes: list[int] = []
        # For each size in bytes, a stack of (release time, slot). `_free_sizes` has the sorted keys.
        self._free_slots: dict[int, list[tuple[int, int]]] = {}
        self._free_sizes: list[int] = []
        self._clock = itertools.count()

    def allocate_slot(self, value: Value) -> None:
        """Reuse the free slot nearest in size, and of those the latest, which may still be in cache."""
        shape = value.shape
        if has_ragged_rows(shape):
            shape = (count_elements(shape[:2]), *shape[2:])
        size = max(math.prod(map(get_example_size, shape)), 1) * ITEM_BYTES[value.dtype]
        index = bisect.bisect_left(self._free_sizes, size)
        candidates = [
            (max(free_size / size, size / free_size), -self._free_slots[free_size][-1][0], free_size)
            for free_size in self._free_sizes[max(index - 1, 0) : index + 1]
        ]
        ratio, _, free_size = min(candidates, default=(math.inf, 0, 0))
        if ratio > _MAX_SIZE_RATIO:
            self.slots[value] = len(self._slot_sizes)
            self._slot_sizes.append(size)
            return
        _, slot = self._free_slots[free_size].pop()
        if not self._free_slots[free_size]:
            del self._free_slots[free_size], self._free_sizes[index - (free_size < size)]
        self.slots[value], self._slot_sizes[slot] = slot, max(free_size, size)

    def release_slot(self, value: Value) -> None:
        slot = self.slots[value]
        size = self._slot_sizes[slot]
        if size not in self._free_slots:
            self._free_slots[size] = []
            bisect.insort(self._free_sizes, size)
        self._free_slots[size].append((next(self._clock), slot))
