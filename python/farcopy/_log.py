"""The library's log as records of the `logging` module."""

import os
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
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in ends:
            end.setblocking(True)
        self.source, self.sink = (end.detach() for end in ends)
        threading.Thread(target=self._run, name="farcopy-log", daemon=True).start()

    def _run(self) -> None:
        while line := os.read(self.source, 65536):
            self.logger.log(_LEVELS[line[0]], "%s", line[1:].decode(errors="backslashreplace"))


_forwarder: _Forwarder | None = None


def redirect_log(logger: "logging.Logger | None") -> None:
    """Sends the process's log lines to `logger`, or with None to stderr again.

    The option `log` still decides which lines there are. A forked child starts with stderr.
    """
    global _forwarder
    if logger is None:
        _native._redirect_log(-1)
        return
    if not callable(getattr(logger, "log", None)):
        raise TypeError(f"logger must be a logging.Logger or None, not {type(logger)!r}")
    _forwarder = _forwarder or _Forwarder(logger)
    _forwarder.logger = logger
    _native._redirect_log(_forwarder.sink)


def _leave_to_parent() -> None:
    global _forwarder
    if _forwarder:
        _native._redirect_log(-1)
        os.close(_forwarder.source)
        os.close(_forwarder.sink)
        _forwarder = None


os.register_at_fork(after_in_child=_leave_to_parent)
