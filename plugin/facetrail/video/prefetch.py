"""Runs a generator on a thread, ahead of its consumer."""

from collections.abc import Generator, Iterator
from queue import SimpleQueue
from threading import Event, Semaphore, Thread

# A read from a stalled pipe cannot be interrupted, so `close` waits only this long. The thread then cleans up when
# the read returns.
JOIN_TIMEOUT_S = 2


class Prefetcher[Item]:
    """An iterator over `items`, which a background thread reads into a queue of at most `depth` items.

    The thread closes `items`. An exception from `items` is raised to the consumer.
    """

    def __init__(self, items: Generator[Item], depth: int) -> None:
        self._queue: SimpleQueue[Item | BaseException] = SimpleQueue()
        self._free_slots = Semaphore(depth)
        self._closed_event = Event()
        self._thread = Thread(target=self._produce_items, args=(items,), name="facetrail-decode", daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        """Whether `next` would return or raise without blocking."""
        return not self._queue.empty() or self._closed_event.is_set()

    def _produce_items(self, items: Generator[Item]) -> None:
        """Move `items` to the queue while it has free slots, until they end, raise, or `close` is called.

        Any exception, including StopIteration, is queued for the consumer. `items` is closed at the end.
        """
        try:
            while self._free_slots.acquire() and not self._closed_event.is_set():
                self._queue.put(next(items))
        except BaseException as error:  # StopIteration too: it ends the consumer's loop
            self._queue.put(error)
        finally:
            items.close()

    def __iter__(self) -> Iterator[Item]:
        return self

    def __next__(self) -> Item:
        """Wait for the next item and return it, or raise the generator's exception."""
        if self._closed_event.is_set():
            raise StopIteration
        item = self._queue.get()
        if isinstance(item, BaseException):
            self._closed_event.set()
            try:
                raise item
            finally:
                del item  # breaks the reference cycle between the traceback and this stack frame
        self._free_slots.release()
        return item

    def stop(self) -> None:
        """End the iteration after the items that are queued now. It is safe to call in a signal handler."""
        self._queue.put(StopIteration())

    def close(self) -> None:
        """Stop the thread, wait up to JOIN_TIMEOUT_S for it, and discard the queued items."""
        self._closed_event.set()
        self._free_slots.release()
        self._thread.join(JOIN_TIMEOUT_S)
        self._queue = SimpleQueue()  # frees the unconsumed items
