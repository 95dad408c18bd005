"""Loads data on another thread while the model works."""

import queue
import threading
from collections.abc import Callable, Iterator


def prefetch_items[Item](load: Callable[[Callable[[], bool]], Iterator[Item]]) -> Iterator[Item]:
    """The items of `load(is_wanted)`, which a thread makes while the caller works on earlier ones.

    The thread ends when this generator is closed or dropped, so `load` must not refer to its holder.
    """
    ready: queue.SimpleQueue[tuple[Item] | BaseException | None] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(2), threading.Event()

    def work() -> None:
        try:
            for item in load(lambda: not stopped.is_set()):
                ready.put((item,))
                room.acquire()
                if stopped.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    # A daemon, since the user's loader may wait for ever.
    (loader := threading.Thread(target=work, name="fastnn loader", daemon=True)).start()
    try:
        while (entry := ready.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            room.release()
            yield entry[0]
    finally:
        stopped.set()
        room.release()
        if loader is not threading.current_thread():
            # So that the user's generator is free again, if it is not far from its next item.
            loader.join(0.5)
