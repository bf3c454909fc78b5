"""The library's log as records of the `logging` module."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import logging

# From far_log_level to the levels of `logging`. Trace lies below DEBUG.
_LEVELS = {2: 40, 3: 30, 4: 20, 5: 10, 6: 5}


class _Forwarder:
    """A socket for the library's lines, and the thread that reads it. Both last for good."""

    def __init__(self, logger: "logging.Logger") -> None:
        import socket  # slow to import, and few programs come here

        self.logger = logger
        self.active = False
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in ends:
            end.setblocking(True)
        self.source, self.sink = (end.detach() for end in ends)
        threading.Thread(target=self._run, name="farcopy-log", daemon=True).start()

    def _run(self) -> None:
        while line := os.read(self.source, 65536):
            try:
                self.logger.log(_LEVELS[line[0]], "%s", line[1:].decode())
            except Exception as error:  # a filter or a handler has failed, and the next may not
                sys.excepthook(type(error), error, error.__traceback__)
            os.write(self.source, b"\0")


_forwarder: _Forwarder | None = None


def redirect_log(logger: "logging.Logger | None") -> None:
    """Sends the process's log lines to `logger`, or with None to stderr again.

    The option `log` still decides which lines there are. A forked child starts with stderr.
    """
    global _forwarder
    if logger is None:
        _native._redirect_log(-1)
        if _forwarder:
            _forwarder.active = False
        return
    if not callable(getattr(logger, "log", None)):
        raise TypeError(f"logger must be a logging.Logger or None, not {type(logger)!r}")
    _flush()
    if not _forwarder:
        _forwarder = _Forwarder(logger)
        atexit.register(_flush)  # runs before `logging` closes its handlers
    _forwarder.logger = logger
    _forwarder.active = True
    _native._redirect_log(_forwarder.sink)


def _flush() -> None:
    """Waits for the lines that are on their way to the logger, as every redirection does."""
    if _forwarder and _forwarder.active:
        _native._redirect_log(_forwarder.sink)


def _leave_to_parent() -> None:
    global _forwarder
    if _forwarder:
        _native._redirect_log(-1)
        os.close(_forwarder.source)
        os.close(_forwarder.sink)
        _forwarder = None


os.register_at_fork(after_in_child=_leave_to_parent)

# This runs after the package has closed its agents, and before the reading thread is stopped.
atexit.register(redirect_log, None)
