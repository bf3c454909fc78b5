"""The thread that frees dropped transfers once they have ended, and the interpreter's exit."""

import sys
import threading
import time

from . import _native

_PAUSE = 0.005
_PAUSE_FOR_EACH = 5e-6  # so that looking at many takes little of the GIL


def _ended_by_exception() -> bool:
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _sweep_until_none_is_left() -> None:
    while left := _native._sweep_dropped():
        if not threading.main_thread().is_alive() and _ended_by_exception():
            return  # and `at_exit` cancels them
        time.sleep(_PAUSE + left * _PAUSE_FOR_EACH)


def start_thread() -> None:
    """It is no daemon, since a child of multiprocessing joins threads and runs no exit handler."""
    threading.Thread(target=_sweep_until_none_is_left, name="farcopy-dropped", daemon=False).start()


def at_exit() -> None:
    _native._close_agents(not _ended_by_exception())
