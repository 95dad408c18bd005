"""The processes that train one model together. mpi.py implements groups of more than one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile

from ..base.arrays import FloatArray
from ..data.array_source import Chunk
from ..data.sources import DataSource
from ..graph.nodes import Value
from ..graph.parameter import Parameter


class ProcessGroup:
    """A group of one process. In a larger group, all ranks must make the same calls in the same order."""

    rank = 0
    size = 1
    is_sharded = False  # whether each rank has different rows

    def open_communication(self) -> AbstractContextManager[object]:
        """Return a context manager that must enclose every collective call on this group."""
        return nullcontext()

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Return the `item` of each rank."""
        return [item]

    def gather_shards[Item](self, item: Item) -> list[Item]:
        """Return the `item` of each distinct shard, for an item that is derived from a rank's rows."""
        return self.all_gather(item) if self.is_sharded else [item]

    def broadcast_object[Item](self, item: Item) -> Item:
        """Return the `item` of rank 0."""
        return item

    def broadcast_array(self, array: FloatArray) -> None:
        """Overwrite `array` with that of rank 0."""

    def count_batches(self, source: DataSource, batch_size: int) -> int | None:
        return source.count_batches(batch_size)

    def iter_training_chunks(
        self,
        source: DataSource,
        batch_size: int,
        start: int,
        parameters: Sequence[Parameter],
        is_stopped: Callable[[], bool],
    ) -> Iterator[Chunk]:
        """Yield this rank's part of each batch, and then average the running statistics in `parameters`.

        The epoch ends early once `is_stopped` returns True, which it must do at the same step on all ranks.
        """
        return takewhile(lambda _: not is_stopped(), source.iter_chunks(batch_size, start))

    def iter_evaluation_chunks(self, source: DataSource, batch_size: int) -> Iterator[Chunk]:
        """Yield this rank's part of each batch, for a pass in which no rank waits for another."""
        return source.iter_chunks(batch_size)

    def has_single_row_parts(self, source: DataSource, batch_size: int) -> bool:
        """Whether some rank gets at most one row of a batch that has more."""
        return False

    def all_reduce(self, x: Value) -> Value:
        """Return the differentiable sum of `x` over the ranks that have rows in this step."""
        return x

    def scale_loss_terms(self, terms: Sequence[tuple[Value, Value]]) -> list[Value]:
        """Return this rank's part of each mean over the batch, from its local mean and total weight."""
        return [mean for mean, _ in terms]

    def all_reduce_gradients(self, gradients: Mapping[Parameter, Value]) -> Mapping[Parameter, Value]:
        return gradients


SINGLE_PROCESS = ProcessGroup()
