"""Defers signal handlers while the weights and the training progress disagree."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 2 µs of enum lookups to each call
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# Those with which terminals, schedulers and timers ask a process to save its work.
_SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
]


class SignalBlocker:
    """The Python handler of a signal that arrives inside `with blocker:` runs after the outermost block."""

    def __init__(self, suspend_training: Callable[[], Callable[[], None]] | None = None) -> None:
        """`suspend_training` runs before each handler, and its result after one that returns."""
        self._suspend_training = suspend_training
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._deferred: dict[int, FrameType | None] = {}
        self._depth = 0

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """This must enclose those blocks, since changing a handler takes as long as a small training step."""
        if threading.current_thread() is threading.main_thread():  # no handler runs on any other
            self._handlers = {
                number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))
            }
        try:
            for number in self._handlers:
                signal.signal(number, self._handle_signal)
            yield
        finally:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._handle_signal:  # user code may have set another
                    signal.signal(number, handler)

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._deferred and not self._depth:
            deferred, self._deferred = self._deferred, {}
            for number, frame in deferred.items():
                self._call_handler(number, frame)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._depth:
            self._deferred[number] = frame
        else:
            self._call_handler(number, frame)

    def _call_handler(self, number: int, frame: FrameType | None) -> None:
        with self:
            resume_training = self._suspend_training and self._suspend_training()
        self._handlers[number](number, frame)
        if resume_training:
            with self:
                resume_training()
