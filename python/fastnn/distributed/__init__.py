"""Data-parallel training on MPI: collective operations and the sharding of batches."""

import atexit
import signal
import sys

from .process_group import SINGLE_PROCESS, ProcessGroup

# The time for the other ranks to finish, such as by saving a model, after one has failed outside `fit`.
_EXIT_TIMEOUT_SECONDS = 20


def get_process_group(comm: object, is_sharded: bool) -> ProcessGroup:
    if comm is None:
        if is_sharded:
            raise ValueError("sharded=True needs comm, such as MPI.COMM_WORLD, got comm=None")
        return SINGLE_PROCESS
    from .mpi import get_mpi_group  # noqa: PLC0415  (it imports mpi4py)

    return get_mpi_group(comm, is_sharded)


@atexit.register
def _set_exit_timeout() -> None:
    """Bound `MPI_Finalize` after an exception: it waits for all ranks, which may be blocked in `fit`."""
    mpi = sys.modules.get("mpi4py.MPI")
    if (
        mpi
        and hasattr(sys, "last_value")
        and mpi.Is_initialized()
        and not mpi.Is_finalized()
        and mpi.COMM_WORLD.size > 1
    ):
        print(
            f"fastnn: rank {mpi.COMM_WORLD.rank} has failed, and ends the job within "
            f"{_EXIT_TIMEOUT_SECONDS} s",
            file=sys.stderr,
            flush=True,
        )
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_TIMEOUT_SECONDS)
