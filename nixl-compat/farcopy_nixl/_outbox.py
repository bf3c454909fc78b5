"""Messages that NIXL sends in the background."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable

from .logging import get_logger

_log = get_logger("farcopy")


class Outbox:
    """Runs jobs in order for each destination, on a thread that lasts while there are any."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[deque[Callable[[], object]], threading.Event]] = {}
        self._lock = threading.RLock()
        # A client may pin its thread later, and new threads would inherit that.
        self._processors = os.sched_getaffinity(0)

    def is_busy(self, destination: Hashable) -> bool:
        return destination in self._waiting

    def submit(self, destination: Hashable, job: Callable[[], object]) -> None:
        with self._lock:
            if destination in self._waiting:
                self._waiting[destination][0].append(job)
                return
            self._waiting[destination] = (deque([job]), threading.Event())
            try:
                threading.Thread(
                    target=self._run, args=(destination,), name="nixl-outbox", daemon=True
                ).start()
            except RuntimeError:
                del self._waiting[destination]
                raise

    def flush(self, destination: Hashable, timeout: float | None = None) -> None:
        """Waits for the jobs of a destination, each of which has a timeout."""
        if waiting := self._waiting.get(destination):
            waiting[1].wait(timeout)

    def _run(self, destination: Hashable) -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self._processors)
        jobs, ended = self._waiting[destination]
        failure = None
        while True:
            with self._lock:
                if failure or not jobs:
                    del self._waiting[destination]
                    break
            try:
                jobs.popleft()()
            except Exception as error:
                failure = error
        ended.set()
        # Those behind a failure would each wait out a timeout of their own.
        if failure:
            _log.error("%d message(s) to %s were lost: %s", len(jobs) + 1, destination, failure)
