"""Metadata by host and port."""

import threading
from typing import TYPE_CHECKING, Any

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Buffer


def _exchange(*arguments: Any) -> bytes:
    """No signal ends the library's call, so it runs on a thread that Ctrl-C can leave behind."""
    outcome: list[bytes | Exception] = []

    def run() -> None:
        try:
            outcome.append(_native._exchange(*arguments))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name="farcopy-metadata", daemon=True)
    thread.start()
    thread.join()
    result = outcome.pop()
    if isinstance(result, Exception):
        raise result
    return result


def fetch_metadata(
    host: str,
    port: int,
    *,
    token: str | None = None,
    timeout: float | None = None,
    wait: bool = False,
) -> bytes:
    """Asks a Listener for its blob. With `wait`, tries again while nothing listens there.

    `timeout` is 30 s unless given, and `token` is FARCOPY_TOKEN or else ~/.farcopy-token.
    """
    return _exchange(host, port, None, token, timeout, wait)


def send_metadata(
    host: str,
    port: int,
    blob: "Buffer",
    *,
    token: str | None = None,
    timeout: float | None = None,
    wait: bool = False,
) -> None:
    """Sends a blob to a Listener that receives, and returns once it has it."""
    _exchange(host, port, memoryview(blob), token, timeout, wait)
