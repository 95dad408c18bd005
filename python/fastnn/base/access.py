"""A readers-writer lock on weights: any number of threads may read them, or one may write them.

Conflicts are detected by parameter as well as by model, since several models may share layers.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from .. import _native

type LockMode = Literal["read", "set", "train"]


class Lockable(Protocol):
    def _get_lock_targets(self, *, trained: bool) -> set[object]: ...


@dataclass(eq=False)
class _LockRequest:
    layer: Lockable
    mode: LockMode
    thread_id: int = field(default_factory=threading.get_ident)
    is_waiting: bool = True

    def has_conflict(self, other: _LockRequest) -> bool:
        if self.thread_id == other.thread_id or self.mode == other.mode == "read":
            return False
        targets, other_targets = (
            request.layer._get_lock_targets(trained=request.mode == "train") for request in (self, other)
        )
        return not targets.isdisjoint(other_targets)


# The requests that write weights. The native fast path takes no lock, so it runs only while this is empty.
active_writers: list[_LockRequest] = []
# All requests. A compiled step may write weights without a lock while this is empty, if it holds the GIL.
active_requests: list[_LockRequest] = []


class _LockTable:
    """The requests that hold a lock or wait for one. `condition` guards them."""

    def __init__(self) -> None:
        self.requests = active_requests
        self.condition = threading.Condition()

    def reset_after_fork(self) -> None:
        """Drop other threads' requests. Weights that one was training are inconsistent, and stay locked."""
        self.requests[:] = [
            request
            for request in self.requests
            if request.thread_id == threading.get_ident()
            or (request.mode == "train" and not request.is_waiting)
        ]
        self._update_active_writers()
        self.condition = threading.Condition()

    def _update_active_writers(self) -> None:
        active_writers[:] = [request for request in self.requests if request.mode != "read"]

    def acquire_lock(self, request: _LockRequest) -> None:
        """Wait for conflicting "read" and "set" requests, which are short. Raise for a "train" request."""
        is_nested = any(other.thread_id == request.thread_id for other in self.requests)
        while True:
            conflicts = [other for other in self.requests if request.has_conflict(other)]
            if is_nested:  # a waiting request may be waiting for this thread, which would deadlock
                conflicts = [other for other in conflicts if not other.is_waiting]
            if any(other.mode == "train" for other in conflicts):
                raise RuntimeError(
                    f"cannot {request.mode} the weights of {type(request.layer).__name__}: this model, or a "
                    "layer that it shares, is being trained by another thread. Wait for that fit to return"
                )
            if not any(other.mode == "set" for other in conflicts):
                break
            self.condition.wait()
        if request.mode == "train" and any(
            other.layer is request.layer and other.thread_id == request.thread_id for other in self.requests
        ):
            raise RuntimeError(
                f"cannot train {type(request.layer).__name__}: this model is already being trained or used "
                "by this thread. Call fit outside its callbacks and forward"
            )
        self.requests.append(request)
        self._update_active_writers()
        if request.mode != "read":
            _native.wait_for_sessions()
        self.condition.wait_for(lambda: not any(other in self.requests for other in conflicts))
        request.is_waiting = False

    def release_lock(self, request: _LockRequest) -> None:
        self.requests[:] = [other for other in self.requests if other is not request]
        self._update_active_writers()
        self.condition.notify_all()


_lock_table = _LockTable()
os.register_at_fork(after_in_child=_lock_table.reset_after_fork)


@contextmanager
def lock_parameters(layer: Lockable, action: LockMode) -> Iterator[None]:
    """Lock the parameters of `layer` for `action`, or raise if another thread is training them.

    Callbacks on the training thread may read and set them.
    """
    request = _LockRequest(layer, action)
    try:
        with _lock_table.condition:
            _lock_table.acquire_lock(request)
        yield
    finally:
        with _lock_table.condition:
            _lock_table.release_lock(request)
