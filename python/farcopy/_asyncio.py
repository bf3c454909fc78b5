"""`await` for transfers and queues. The loop watches their descriptors, so it takes no thread."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ._errors import ClosedError
from ._native import Agent, Queue, Request, Transfer

_FIRST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.005


class _Bell:
    """Wakes one task, from any thread. A ring while the task is awake cuts its next sleep short."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()

    def ring(self) -> None:
        if asyncio._get_running_loop() is self.loop:
            self._rung.set()
            return
        with contextlib.suppress(RuntimeError):  # the loop was closed under its task
            self.loop.call_soon_threadsafe(self._rung.set)

    async def sleep(self) -> None:
        await self._rung.wait()
        self._rung.clear()


# The tasks that watch an agent or a queue. A loop takes only one reader for a descriptor.
_watching: dict[tuple[asyncio.AbstractEventLoop, object], tuple[int, set[_Bell]]] = {}

# By the `id` of a transfer, the tasks that await it. The loop that takes its event may be another,
# so an entry is replaced and never changed. Writers take the lock.
_awaiting: dict[int, frozenset[_Bell]] = {}
_awaiting_lock = threading.RLock()


@contextlib.contextmanager
def _watch(
    handle: Transfer | Queue[Any],
    source: object,
    descriptor: Callable[[], int],
    on_readable: Callable[[Any, set[_Bell]], None],
) -> Iterator[_Bell]:
    """Gives a bell that rings when `handle` is freed, and when `on_readable` says so."""
    bell = _Bell()
    key = (bell.loop, source)
    if key not in _watching:
        # A copy, since another thread may release the queue and close the original.
        _watching[key] = os.dup(descriptor()), set()
        bell.loop.add_reader(_watching[key][0], on_readable, source, _watching[key][1])
    copy, bells = _watching[key]
    bells.add(bell)
    watchers = handle._watchers
    watchers.add(bell.ring)
    try:
        yield bell
    finally:
        watchers.discard(bell.ring)
        bells.remove(bell)
        if not bells:
            del _watching[key]
            bell.loop.remove_reader(copy)
            os.close(copy)


def _ring_all(_source: object, bells: set[_Bell]) -> None:
    for bell in bells:
        bell.ring()


def _ring_ended(agent: Agent, bells: set[_Bell]) -> None:
    for transfer in agent._take_ends():
        for bell in _awaiting.get(transfer, ()):
            bell.ring()
    if agent.closed:
        _ring_all(agent, bells)


async def _sleep_until_end(transfer: Transfer) -> None:
    agent = transfer.agent
    key = id(transfer)
    with _watch(transfer, agent, agent._ends_descriptor, _ring_ended) as bell:
        with _awaiting_lock:
            _awaiting[key] = _awaiting.get(key, frozenset()) | {bell}
        try:
            while not transfer.test():
                await bell.sleep()
        finally:
            with _awaiting_lock:
                _awaiting[key] -= {bell}
                if not _awaiting[key]:
                    del _awaiting[key]


async def _poll_until_end(work: Transfer | Request) -> None:
    pause = _FIRST_PAUSE
    while not work.test():
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


def await_transfer(transfer: Transfer) -> Generator[Any, None, None]:
    if transfer.test():
        return
    # The event of a transfer with a queue is for that queue's reader, so it cannot wake this task.
    wait = _sleep_until_end if transfer.queue is None else _poll_until_end
    try:
        yield from wait(transfer).__await__()
    except asyncio.CancelledError:
        with contextlib.suppress(ClosedError):
            transfer.cancel()
        raise


def await_request(request: Request) -> Generator[Any, None, None]:
    yield from _poll_until_end(request).__await__()


async def get_event(queue: Queue[Any]) -> Any:
    if events := queue.wait(0, 1):
        return events[0]
    with _watch(queue, queue, queue.fileno, _ring_all) as bell:
        while not (events := queue.wait(0, 1)):
            await bell.sleep()
    return events[0]


async def next_event(queue: Queue[Any]) -> Any:
    try:
        return await get_event(queue)
    except ClosedError:
        raise StopAsyncIteration from None
