"""What the raw agent's integer handles stand for: prepared lists and transfers."""

import atexit
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import farcopy
import numpy as np

from ._backends import Backend
from ._constants import nixl_mem_t
from ._errors import nixlBackendError, nixlInvalidParamError, nixlNotFoundError, translate
from ._network import Remote
from ._registry import KINDS, with_empty_blocks_moved
from .logging import get_logger

_log = get_logger("farcopy")

# The interpreter's exit waits for transfers until none has moved a byte for this many seconds.
_EXIT_STALL = 1.0
_EXIT_PAUSE = 0.005

# The processes of a job exit together, so these ends of a transfer are no news then.
_USUAL = {
    farcopy.Status.OK,
    farcopy.Status.CANCELLED,
    farcopy.Status.PEER_LOST,
    farcopy.Status.TIMEOUT,
}

# For each agent that has a network: its transfers, and what closes that network.
_networked: "weakref.WeakKeyDictionary[object, tuple[dict[int, Request], Callable[[], object]]]"
_networked = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are microseconds, and the start is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


@dataclass(slots=True)
class Prepared:
    remote: Remote | None  # None for the initiator's side
    kind: nixl_mem_t
    lists: dict[int, farcopy.List]  # by the handle of each backend that has its blocks registered
    pairing: "Pairing | None" = None  # the last that it was the remote side of


@dataclass(slots=True)
class Pairing:
    """What all transfers between two prepared lists share."""

    local_side: int
    make: Callable[..., farcopy.Transfer]
    here: farcopy.List
    there: farcopy.List
    backend: Backend
    remote: Remote


@dataclass(slots=True)
class Request:
    transfer: farcopy.Transfer
    operation: farcopy.Operation
    backend: Backend
    remote: Remote
    blocks: int
    posted: bool = False
    running: bool = False  # as far as the caller has been told
    bytes_seen: int | None = None

    def failure(self, error: farcopy.Error) -> Exception:
        """Whatever went wrong in an object store is the backend's error, which clients catch."""
        in_store = self.backend.registry.objects and not isinstance(error, farcopy.BusyError)
        return translate(error, nixlBackendError if in_store else None)

    def next_wait(self) -> float:
        """How long to hold a caller that spins: about a round trip at first, then as long as a
        first chunk takes, and from then on only while bytes land. So a stalled peer holds nobody
        twice, and the caller leaves its core to the threads that move the bytes."""
        before = self.bytes_seen
        if before is None:
            self.bytes_seen = -1
            return 100e-6
        self.bytes_seen = self.transfer.bytes_done
        return 1e-3 if self.bytes_seen > before else 0


def _cancel_async(requests: Iterable[Request]) -> None:
    for request in requests:
        with contextlib.suppress(farcopy.ClosedError, farcopy.ForkedError):
            request.transfer.cancel_async()


def cancel_to(requests: dict[int, Request], remote: Remote) -> None:
    """A read has ended on return. A write's end needs the peer, and is not waited for."""
    doomed = [request for request in requests.copy().values() if request.remote is remote]
    _cancel_async(doomed)
    for request in doomed:
        if request.operation is farcopy.READ:
            with contextlib.suppress(farcopy.ClosedError, farcopy.ForkedError):
                request.transfer.cancel()


def _await_while_moving(transfers: Iterable[farcopy.Transfer]) -> None:
    """Progress of any transfer counts for all, since one may be queued behind another. Only bytes
    beyond a transfer's most so far count, so a thread that posts it again cannot hold the exit."""
    running = [(transfer, 0) for transfer in transfers]
    moved_at = time.monotonic()
    while running:
        now = time.monotonic()
        before, running = running, []
        for transfer, most in before:
            with contextlib.suppress(farcopy.ClosedError, farcopy.ForkedError):
                info = transfer.describe()
                if info.bytes_done > most:
                    moved_at = now
                if info.state is farcopy.State.RUNNING:
                    running.append((transfer, max(most, info.bytes_done)))
        if not running or now - moved_at >= _EXIT_STALL:
            return
        time.sleep(_EXIT_PAUSE)


def _log_unseen(info: farcopy.TransferInfo) -> None:
    _log.error("a transfer of %d bytes failed, and nobody saw it: %s", info.bytes, info.message)


def _log_unseen_failures(requests: Iterable[Request]) -> None:
    """farcopy would do that itself, but takes a transfer that was described for seen."""
    for request in requests:
        with contextlib.suppress(farcopy.ClosedError, farcopy.ForkedError):
            info = request.transfer.describe()
            if request.running and info.state is farcopy.State.ENDED and info.cause not in _USUAL:
                _log_unseen(info)


def log_dropped(request: Request) -> None:
    """For a transfer whose end the program never saw, and which is about to be released. The
    interpreter drops every handle at its end, when the exit has already reported on them."""
    if sys.is_finalizing():
        return
    with contextlib.suppress(farcopy.ClosedError, farcopy.ForkedError):
        info = request.transfer.describe()
        if info.state is farcopy.State.RUNNING:
            _log.warning(
                "a transfer of %d bytes is cancelled, since its handle was dropped while it ran: "
                "keep the handle until it is done, or release it",
                info.bytes,
            )
        elif info.cause not in (farcopy.Status.OK, farcopy.Status.CANCELLED):
            _log_unseen(info)


def close_at_exit(agent: object, requests: dict[int, Request], close: Callable[[], object]) -> None:
    """If the agent lives until the exit, that ends its transfers with peers and calls `close`."""
    _networked[agent] = requests, close


@atexit.register
def _close_networks() -> None:
    """One agent may be another's peer, so all transfers end before any network closes. As in
    farcopy, a program that ends by an exception waits for none."""
    networks = list(_networked.values())
    with_peers = [
        request
        for requests, _ in networks
        for request in requests.copy().values()
        if not request.backend.plugin.path
    ]
    try:
        if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
            _await_while_moving(request.transfer for request in with_peers)
    finally:
        _cancel_async(with_peers)
        _log_unseen_failures(with_peers)
        for _, close in networks:
            close()


def create_list(
    backend: Backend, remote: Remote | None, kind: nixl_mem_t, rows: np.ndarray
) -> farcopy.List:
    agent, peer = backend.registry.agent, remote.peer if remote else None
    try:
        return agent.create_list(rows, peer, kind=KINDS[kind])
    except farcopy.Error as error:
        if (moved := with_empty_blocks_moved(rows)) is None:
            raise translate(error, nixlNotFoundError) from error
    try:
        return agent.create_list(moved, peer, kind=KINDS[kind])
    except farcopy.Error as error:
        raise translate(error, nixlNotFoundError) from error


def create_transfer(
    agent: farcopy.Agent,
    operation: farcopy.Operation,
    local: np.ndarray,
    remote: Remote,
    rows: np.ndarray,
    kind: nixl_mem_t,
    options: dict[str, Any],
) -> farcopy.Transfer:
    """Only after a failure does Python look at the blocks."""
    try:
        return agent.create_transfer(
            operation, local, remote.peer, rows, remote_kind=KINDS[kind], **options
        )
    except farcopy.Error as error:
        if not np.array_equal(local[:, 1], rows[:, 1]):
            raise translate(error, nixlInvalidParamError) from error
        full = local[:, 1] != 0
        if full.all():
            unknown = isinstance(error, (farcopy.MismatchError, farcopy.InvalidError))
            raise translate(error, nixlNotFoundError if unknown else None) from error
    # An empty registration has no region for an empty block to lie in.
    return create_transfer(agent, operation, local[full], remote, rows[full], kind, options)


def as_indices(given: Any) -> np.ndarray:
    """For indices that farcopy refuses: NIXL casts an array of any numbers."""
    if not isinstance(given, np.ndarray):
        array = np.asarray(given)
        if array.dtype.kind not in "iu" or array.ndim != 1:
            raise RuntimeError("indices must be a sequence of integers")
        return array
    if given.ndim != 1:
        raise ValueError(f"indices must have one dimension, and their shape is {given.shape}")
    return given.astype(np.int64)
