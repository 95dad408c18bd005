"""A lock that a forked child does not inherit as held by a thread that it lacks."""

import os
import threading
import weakref


class Lock:
    """Use it as `with lock.current:`. A thread may take it several times."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


def _renew() -> None:
    for lock in _locks:
        lock.current = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew)
