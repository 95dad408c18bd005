"""A process group on an MPI communicator."""

import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ..base import runtime
from ..base.arrays import FloatArray
from ..base.optional import import_optional
from ..data.array_source import Chunk
from ..data.sources import DataSource
from ..graph.nodes import OwnerScope, Value
from ..graph.parameter import Parameter
from ..ops.elementwise import stop_gradient
from ..ops.exchange import apply_in_place
from ..ops.layout import stack
from ..ops.reduction import create_filled
from ..ops.row_update import mark_looked_up_rows
from .gradient_buckets import assign_buckets, flatten_bucket, unflatten_bucket
from .process_group import SINGLE_PROCESS, ProcessGroup
from .running_statistics import RunningStatistics
from .sharding import slice_batch, slice_replicated_source, slice_sharded_source

MPI = import_optional("mpi4py.MPI", "training on several ranks")

# The time that a rank waits for the others to call `fit` before it prints a warning, and before it raises.
_WARNING_TIMEOUT_SECONDS, _ERROR_TIMEOUT_SECONDS = 30, 1800
# Lets the launcher forward a traceback before the job is aborted.
_ABORT_DELAY_SECONDS = 0.5


def get_mpi_group(comm: Any, is_sharded: bool) -> ProcessGroup:
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise TypeError(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, got {comm!r}")
    if comm.size == 1:
        return SINGLE_PROCESS
    groups: dict[bool, ProcessGroup] | None = comm.Get_attr(_get_cache_keyval())
    if groups is None:
        comm.Set_attr(_get_cache_keyval(), groups := {})
    if is_sharded not in groups:
        groups[is_sharded] = MpiGroup(comm, is_sharded)
    return groups[is_sharded]


@cache
def _get_cache_keyval() -> int:
    """Return the key of the communicator attribute that caches its groups.

    A Program calls back its group, so a later `fit` reuses it only with the same group object. MPI deletes an
    attribute with its communicator, whereas handles are reused.
    """
    return int(MPI.Comm.Create_keyval())


class MpiGroup(ProcessGroup):
    def __init__(self, comm: Any, is_sharded: bool) -> None:
        self.rank, self.size, self.is_sharded = comm.rank, comm.size, is_sharded
        self._comm = comm
        self._is_oversubscribed = True  # whether there are more ranks than cores
        self._is_padding_batch = False  # whether the current step's row has a weight of zero

    @contextmanager
    def open_communication(self) -> Iterator[None]:
        """An exception aborts the whole job, since the other ranks would wait for this one forever."""
        try:
            self._wait_at_barrier()
            with runtime.limit_threads(*self._divide_host_cores()):
                yield
        except BaseException:
            sys.stdout.flush()
            sys.stderr.write(
                f"{traceback.format_exc()}fastnn: rank {self.rank} of {self.size} has failed, and ends "
                "the job\n"
            )
            sys.stderr.flush()
            time.sleep(_ABORT_DELAY_SECONDS)
            self._comm.Abort(1)
            os._exit(1)  # MPICH may return from `Abort`, and the script must not continue to save

    def _wait_at_barrier(self) -> None:
        barrier, start_time, has_warned = self._comm.Ibarrier(), time.monotonic(), False
        while not barrier.Test():
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds > _ERROR_TIMEOUT_SECONDS:
                raise TimeoutError(
                    f"some rank of comm has not called fit within {_ERROR_TIMEOUT_SECONDS} s of rank "
                    f"{self.rank}"
                )
            if elapsed_seconds > _WARNING_TIMEOUT_SECONDS and not has_warned:
                message = f"fastnn: rank {self.rank} waits for the others to call fit"
                print(message, file=sys.stderr, flush=True)
                has_warned = True
            time.sleep(min(elapsed_seconds / 100, 0.01))

    def _divide_host_cores(self) -> tuple[float, int]:
        """Return this rank's core count, with a fraction for each shared core, and its host's rank count."""
        host, cores = socket.gethostname(), runtime.get_usable_cores()
        host_core_sets = [core_set for name, core_set in self.all_gather((host, cores)) if name == host]
        core_count = sum(1 / sum(core in core_set for core_set in host_core_sets) for core in cores)
        # OpenMP may have bound the first thread of several ranks to one core.
        binding = host, runtime.get_thread_affinity()
        shares_core = self.all_gather(binding).count(binding) > 1 and len(binding[1]) == 1
        self._is_oversubscribed = any(self.all_gather(core_count < 0.999 or shares_core))
        return core_count, len(host_core_sets)

    def all_gather[Item](self, item: Item) -> list[Item]:
        items: list[Item] = self._comm.allgather(item)
        return items

    def broadcast_object[Item](self, item: Item) -> Item:
        root_item: Item = self._comm.bcast(item)
        return root_item

    def broadcast_array(self, array: FloatArray) -> None:
        self._comm.Bcast(array.reshape(-1))

    def count_batches(self, source: DataSource, batch_size: int) -> int | None:
        if source.row_count is not None:
            return -(-sum(self.gather_shards(source.row_count)) // batch_size)
        counts = self.all_gather(source.count_batches(batch_size))
        return None if None in counts else max(count or 0 for count in counts)

    def iter_training_chunks(
        self,
        source: DataSource,
        batch_size: int,
        start: int,
        parameters: Sequence[Parameter],
        is_stopped: Callable[[], bool],
    ) -> Iterator[Chunk]:
        """A rank without a row takes the step on a padding batch, since the others wait for its gradients."""
        if self.is_sharded and source.row_count is not None:
            chunks = slice_sharded_source(source, batch_size, self.all_gather(source.row_count), self.rank)
        else:
            chunks = self._slice_source(source, batch_size, start)
        statistics = RunningStatistics(parameters)
        for chunk in self._pad_to_longest(chunks) if source.row_count is None else chunks:
            self._is_padding_batch = chunk is None
            if chunk is None:
                first_row = source.get_sample().select_rows(np.zeros(1, np.intp))
                with statistics.preserve_values():
                    yield replace(first_row, is_padding_batch=True), 1
            else:
                with statistics.count_rows(len(chunk[0])):
                    yield chunk
            if is_stopped():
                break
        statistics.average_over_ranks(self)

    def iter_evaluation_chunks(self, source: DataSource, batch_size: int) -> Iterator[Chunk]:
        return filter(None, self._slice_source(source, batch_size, 0))

    def _slice_source(self, source: DataSource, batch_size: int, start: int) -> Iterator[Chunk | None]:
        if self.is_sharded:
            return source.iter_chunks(batch_size)
        if source.row_count is None:
            return (slice_batch(data, self.rank, self.size) for data, _ in source.iter_chunks(batch_size))
        return slice_replicated_source(source, batch_size, start, self.rank, self.size)

    def _pad_to_longest(self, chunks: Iterator[Chunk | None]) -> Iterator[Chunk | None]:
        """Yield None after the last of `chunks`, until the iterables of all ranks are exhausted."""
        while any(self.all_gather((chunk := next(chunks, ())) != ())):
            yield chunk or None

    def has_single_row_parts(self, source: DataSource, batch_size: int) -> bool:
        batch_sizes = self.all_gather(batch_size)
        row_count = sum(batch_sizes) if self.is_sharded and source.row_count is None else min(batch_sizes)
        return 1 < row_count < 2 * self.size

    def all_reduce(self, x: Value) -> Value:
        with OwnerScope("all-reduce"):
            return apply_in_place(x, self._sum_row_values, self._sum_row_gradients)

    def _sum_row_values(self, memory: memoryview) -> None:
        self._clear_if_padding(memory)
        self._all_reduce_buffer(memory)

    def _sum_row_gradients(self, memory: memoryview) -> None:
        self._all_reduce_buffer(memory)
        self._clear_if_padding(memory)

    def _clear_if_padding(self, memory: memoryview) -> None:
        if self._is_padding_batch:
            np.frombuffer(memory, np.float32).fill(0)

    def scale_loss_terms(self, terms: Sequence[tuple[Value, Value]]) -> list[Value]:
        with OwnerScope("all-reduce"):
            weights = stop_gradient(stack([weight.view(()) for _, weight in terms]))
            fractions = stop_gradient(apply_in_place(weights, self._convert_to_fractions))
            return [mean * fractions[index] for index, (mean, _) in enumerate(terms)]

    def _convert_to_fractions(self, memory: memoryview) -> None:
        weights = np.frombuffer(memory, np.float32)
        local_weights = weights * np.float32(not self._is_padding_batch)
        self._all_reduce_buffer(totals := local_weights.copy())
        weights[:] = local_weights / np.where(totals > 0, totals, 1)

    def all_reduce_gradients(self, gradients: Mapping[Parameter, Value]) -> Mapping[Parameter, Value]:
        sums: dict[Parameter, Value] = {}
        with OwnerScope("all-reduce"):
            marked = {
                parameter: self._mark_rows(gradient) if parameter.is_sparse else gradient
                for parameter, gradient in gradients.items()
            }
            for bucket in assign_buckets(gradients):
                buffer = apply_in_place(flatten_bucket(bucket, marked), self._all_reduce_buffer)
                sums |= unflatten_bucket(bucket, buffer)
        return {parameter: sums[parameter] for parameter in gradients}

    def _mark_rows(self, gradient: Value) -> Value:
        has_rows = apply_in_place(create_filled((1,), 1.0), self._clear_if_padding)
        return mark_looked_up_rows(gradient, has_rows)

    def _all_reduce_buffer(self, values: memoryview | FloatArray) -> None:
        if not self._is_oversubscribed:
            self._comm.Allreduce(MPI.IN_PLACE, [values, MPI.FLOAT])
            return
        # MPI waits by spinning, which would take the core from the rank that it waits for.
        request = self._comm.Iallreduce(MPI.IN_PLACE, [values, MPI.FLOAT])
        while not request.Test():
            os.sched_yield()
