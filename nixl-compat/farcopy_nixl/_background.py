"""Work that NIXL does in the background, such as sending metadata."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable

from .logging import get_logger

_log = get_logger("farcopy")


class Background:
    """Runs jobs in order for each destination, on a thread that lasts while there are any."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, deque[Callable[[], object]]] = {}
        self._lock = threading.RLock()
        # A client may pin its thread later, and new threads would inherit that.
        self._processors = os.sched_getaffinity(0)

    def submit(self, destination: Hashable, job: Callable[[], object]) -> None:
        with self._lock:
            if destination in self._waiting:
                self._waiting[destination].append(job)
                return
            self._waiting[destination] = deque([job])
            try:
                threading.Thread(
                    target=self._run, args=(destination,), name="nixl-background", daemon=True
                ).start()
            except RuntimeError:
                del self._waiting[destination]
                raise

    def _run(self, destination: Hashable) -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self._processors)
        jobs = self._waiting[destination]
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
        # Those behind a failure would each wait out a timeout of their own.
        if failure:
            _log.error("%d message(s) to %s were lost: %s", len(jobs) + 1, destination, failure)
