"""One call's blocks, as one transfer or several, with a second try if the peer has changed."""

import ctypes
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import farcopy

from ._memory import Memory, pieces
from ._peers import Peers, Remote
from ._settings import started_at
from ._values import column

# The library takes blocks that each lie in one region, with one kind of memory on each side.
_NEEDS_CUTTING = (farcopy.RangeError, farcopy.MismatchError, farcopy.InvalidError)

_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200
_ZERO_ROW = column([0, 0, 0])


def _table(addresses: "array[int]", lengths: "array[int]") -> Any:
    """Rows of (address, length, 0), which the library reads in place."""
    if len(addresses) < 2:
        return [(addresses[0], lengths[0])] if addresses else []
    rows = _ZERO_ROW * len(addresses)
    rows[0::3], rows[1::3] = addresses, lengths
    return memoryview(rows).cast("B").cast("Q", (len(addresses), 3))


@dataclass(slots=True)
class Blocks:
    local: "array[int]" = field(default_factory=column)
    remote: "array[int]" = field(default_factory=column)
    lengths: "array[int]" = field(default_factory=column)
    registered: bool = True  # whether the local memory is

    def sides(self, peer: farcopy.Peer) -> tuple[Any, farcopy.Peer, Any]:
        remote = _table(self.remote, self.lengths)
        if self.registered:
            return _table(self.local, self.lengths), peer, remote
        # The farcopy package takes memory that is in no region only as arrays.
        views = [_memory_at(*block, _PYBUF_WRITE) for block in zip(self.local, self.lengths)]
        return views, peer, remote


@dataclass(slots=True)
class _Progress:
    """What a transfer had done when it ended."""

    blocks: Blocks
    results: Sequence[farcopy.Status]
    bytes_done: int

    def reached_a_lost_region(self, old: Remote, new: Remote) -> bool:
        """Whether bytes are known to have moved through a region that has been unregistered."""
        standing = {region.key for region in new.regions}
        elsewhere = 0
        for address, length, result in zip(self.blocks.remote, self.blocks.lengths, self.results):
            if all(at and at.key in standing for _, _, at in pieces(old.regions, address, length)):
                elsewhere += length
            elif result == farcopy.Status.OK:
                return True
        return self.bytes_done > elsewhere


class Batch:
    """Either `run` it, or `start` it and `wait` for it. Each raises what made it fail."""

    def __init__(
        self,
        memory: Memory,
        peers: Peers,
        session: str,
        operation: farcopy.Operation,
        blocks: Blocks,
        notification: bytes | None = None,
        stream: int | None = None,
    ) -> None:
        self._began = time.monotonic()
        if not len(blocks.local) == len(blocks.remote) == len(blocks.lengths):
            raise farcopy.MismatchError(
                f"{len(blocks.local)} local addresses, {len(blocks.remote)} remote ones and"
                f" {len(blocks.lengths)} lengths do not pair up"
            )
        self.session = session
        self._memory, self._peers, self._agent = memory, peers, peers.agent
        self._operation, self._blocks = operation, blocks
        self._notification, self._stream = notification, stream
        self._running: list[tuple[Blocks, farcopy.Transfer]] = []
        self._remote = peers.find(session, self._began)

    def run(self) -> None:
        """The usual batch takes one call, and so waits for the GIL only once."""
        move = self._agent.read if self._operation is farcopy.READ else self._agent.write
        sides = self._blocks.sides(self._remote.peer)
        try:
            move(*sides, notification=self._notification, stream=self._stream)
            return
        except farcopy.Error as error:
            if error.results is not None:
                progress = _Progress(self._blocks, error.results, error.bytes_done)
                if not self._renew(error, [progress]):
                    raise
        try:
            self.start()
            self.wait()
        finally:
            self.release()
        if self._notification is not None:
            self._agent.notify(self._remote.peer, self._notification)

    def start(self) -> None:
        try:
            self._create()
        except farcopy.Error as error:
            self.release()
            if not self._renew(error, []):
                raise
            self._create()
        for _, transfer in self._running:
            transfer.post()

    def wait(self, timeout: float | None = None) -> bool:
        """Gives False if the batch is still running after `timeout`."""
        while True:
            try:
                return all(transfer.wait(timeout) for _, transfer in self._running)
            except farcopy.Error as error:
                if not self._renew(error, self._stop()):
                    raise
            self.start()

    def release(self) -> None:
        """Stops what is still running. On return the local memory is not written again."""
        running, self._running = self._running, []
        for _, transfer in running:
            transfer.release()

    def _stop(self) -> list[_Progress]:
        for _, transfer in self._running:
            while not transfer.cancel():
                continue
        progress = [_Progress(part, t.results(), t.bytes_done) for part, t in self._running]
        self.release()
        return progress

    def _create(self) -> None:
        try:
            self._add(self._blocks)
        except _NEEDS_CUTTING:
            for part in self._cut():
                self._add(part)

    def _add(self, part: Blocks) -> None:
        sides = part.sides(self._remote.peer)
        transfer = self._agent.create_transfer(self._operation, *sides, stream=self._stream)
        self._running.append((part, transfer))

    def _cut(self) -> list[Blocks]:
        """Cuts the blocks at the edges of both sides' regions, and sorts them by kind."""
        parts: dict[tuple[farcopy.Kind | None, farcopy.Kind], Blocks] = {}
        blocks = self._blocks
        with self._memory.lock:
            for local, remote, length in zip(blocks.local, blocks.remote, blocks.lengths):
                for start, size, theirs in pieces(self._remote.regions, remote, length):
                    if not theirs:
                        raise farcopy.RangeError(
                            f"the peer has not registered {size} bytes at {start:#x}"
                        )
                    shift = local - remote
                    if start + shift + size > 1 << 63:
                        raise farcopy.RangeError(f"{length} bytes at {local:#x} are no memory")
                    for here, count, ours in pieces(self._memory.regions, start + shift, size):
                        kinds = (ours.kind if ours else None, theirs.kind)
                        if not (part := parts.get(kinds)):
                            part = parts[kinds] = Blocks(registered=ours is not None)
                        part.local.append(here)
                        part.remote.append(here - shift)
                        part.lengths.append(count)
        return list(parts.values())

    def _renew(self, error: farcopy.Error, progress: list[_Progress]) -> bool:
        """Fetches the peer's regions after a failure, and says whether to try again.

        That is right where the peer had changed before the call. A batch that was under way when
        the peer died or unregistered its memory must not land in whatever has taken that place.
        """
        old = self._remote
        old.doubted = True
        if old.asked_at >= self._began or error.cause == farcopy.Status.TIMEOUT:
            return False
        try:
            new = self._remote = self._peers.fetch(self.session, self._began)
        except farcopy.PeerLostError:
            if error.cause == farcopy.Status.PEER_LOST:
                self._peers.forget(self.session, old)
            raise
        if new.incarnation != old.incarnation:
            began = time.time() - (time.monotonic() - self._began)
            return started_at(new.peer) < began and not any(each.bytes_done for each in progress)
        if progress and error.status != farcopy.Status.STALE:
            return False
        return not any(each.reached_a_lost_region(old, new) for each in progress)
