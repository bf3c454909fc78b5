"""The farcopy agent that moves memory, with its peers by name, notifications and listener."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import farcopy
from farcopy.compat import Text, as_bytes, as_str

from ._background import Background
from ._constants import DEFAULT_COMM_PORT
from ._errors import (
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNotFoundError,
    translate,
)
from ._registry import Registry
from .logging import get_logger

_NVIDIA_MAGIC = b"nixlSerDes|"
_FORGET_ME = b"farcopy-nixl forget\0"  # sent to a listener, followed by the sender's name

# How long the connections to a removed peer stay open. Ray removes a peer and adds it again between
# fetches, and connecting costs ten times what the rest of a small fetch does.
LINGER = 0.5

# In a network partition, vLLM's default lease on a prefiller's blocks can end after 15 s, and they
# are then reused. A read that was stalled for longer must not go on.
_VLLM_TIMEOUT = "10s"

# Smaller transfers show latency, and not speed.
_LEAST_SAMPLE = 256 << 10

_log = get_logger("farcopy")


@dataclass(slots=True, eq=False)
class Remote:
    """The other side of a transfer. With no peer, it is this agent."""

    name: str
    peer: farcopy.Peer | None = None
    speed: float = 0  # bytes a second, lately
    removed: bool = False

    def __str__(self) -> str:
        return repr(self.name)

    def gone(self) -> Exception:
        return nixlNotFoundError(f"the agent {self} was removed")

    def learn(self, done: farcopy.Transfer) -> None:
        if done.bytes_done >= _LEAST_SAMPLE and (time_taken := done.describe().transfer_time) > 0:
            sample = done.bytes_done / time_taken
            self.speed += (sample - self.speed) / (4 if self.speed else 1)


class Network:
    def __init__(self, name: str, cancel: Callable[[Remote], None], **options: str) -> None:
        """`cancel` ends the transfers to a peer."""
        if "vllm" in sys.modules and not os.environ.get("FARCOPY_TIMEOUT"):
            options["timeout"] = _VLLM_TIMEOUT
        self.agent = farcopy.Agent(name, **options)
        self.registry = Registry(self.agent)
        self.itself = Remote(name)
        self._remotes = {name: self.itself}
        self._notifications = self.agent.queue()
        self._background = Background()
        self._cancel = cancel
        self._lingering: dict[farcopy.Peer, float] = {}  # until when, earliest first
        self._sweeping = False
        self._listener: farcopy.Listener | None = None
        self._lock = threading.RLock()

    def close(self) -> None:
        """This object may outlive its owner in a thread, but the regions must not."""
        if self._listener:
            self._listener.release()
        self.agent.close()

    # Peers

    def find(self, name: Text) -> Remote:
        try:
            return self._remotes[as_str(name)]
        except KeyError:
            raise nixlNotFoundError(f"the metadata of {name!r} is not loaded") from None

    def load(self, blob: bytes) -> str:
        if blob.startswith(_NVIDIA_MAGIC):
            raise nixlMismatchError(
                "this metadata is from NVIDIA's NIXL: both ends of a transfer must run farcopy"
            )
        with self._lock:
            try:
                peer = self.agent.add_peer(blob)
            except farcopy.Error as error:
                raise translate(error) from error
            name = peer.name
            known = self._remotes.setdefault(name, Remote(name, peer))
            self._lingering.pop(peer, None)
            if known.peer == peer:
                return name
            peer.remove()
        if known is self.itself:
            raise nixlInvalidParamError(f"the metadata has this agent's own name, {name!r}")
        raise nixlNotAllowedError(
            f"another agent called {name!r} is loaded: if it has restarted, remove it first"
        )

    def remove(self, name: Text) -> None:
        """Cancels the transfers to it. The notifications that were sent to it still arrive."""
        remote = self._remotes.get(as_str(name))
        if not remote or not remote.peer:
            return
        remote.removed = True
        self._cancel(remote)
        with self._lock:
            if self._remotes.get(remote.name) is not remote:
                return
            del self._remotes[remote.name]
            try:
                self._linger(remote.peer)
            except (farcopy.Error, RuntimeError):  # from a finalizer, at exit or after a fork
                remote.peer.remove()

    def _linger(self, peer: farcopy.Peer) -> None:
        peer.forget()
        if not self._sweeping:
            self._background.submit("removed peers", self._sweep)
            self._sweeping = True
        self._lingering[peer] = time.monotonic() + LINGER

    def _sweep(self) -> None:
        while True:
            with self._lock:
                self._sweeping = bool(self._lingering)
                if not self._sweeping:
                    return
                peer, until = next(iter(self._lingering.items()))
                left = until - time.monotonic()
                if left <= 0:
                    del self._lingering[peer]
                    peer.remove()
            time.sleep(max(left, 0))

    def speed_to(self, remote: Remote) -> float:
        """What the rails' samplers expect, or on one host what earlier transfers got."""
        rails = self.agent.rails(remote.peer) if remote.peer else []
        return sum(rail.speed for rail in rails if rail.up) or remote.speed

    # Notifications

    def take_notifications(self, into: dict[str, list[bytes]]) -> None:
        for sender, _, message in self._notifications.wait(0):
            into.setdefault(sender, []).append(message)

    # Metadata by host and port

    def listen(self, port: int) -> None:
        """Serves the metadata, and loads what is sent here."""
        listener = self._listener = self.agent.listen(port, receives=True)
        threading.Thread(
            target=self._receive, args=(listener,), name="nixl-listener", daemon=True
        ).start()

    def _receive(self, listener: farcopy.Listener) -> None:
        while not listener.closed:
            try:
                blob = listener.receive() or b""
                if blob.startswith(_FORGET_ME):
                    self.remove(blob.removeprefix(_FORGET_ME))
                else:
                    self.load(blob)
            except farcopy.ClosedError:
                return
            except Exception as error:
                _log.error("the listener got metadata that cannot be loaded: %s", error)

    def send(self, host: Text, port: int, blob: bytes) -> None:
        address = _address(host, port)
        job = functools.partial(farcopy.send_metadata, *address, blob, wait=True)
        self._background.submit(address, job)

    def send_farewell(self, host: Text, port: int) -> None:
        self.send(host, port, _FORGET_ME + as_bytes(self.itself.name))

    def fetch(self, host: Text, port: int) -> None:
        address = _address(host, port)
        self._background.submit(
            address, lambda: self.load(farcopy.fetch_metadata(*address, wait=True))
        )


def _address(host: Text, port: int) -> tuple[str, int]:
    if not host:
        raise nixlInvalidParamError("farcopy does not support etcd: pass a listener's ip_addr")
    if not 0 <= port <= 65535:
        raise nixlInvalidParamError(f"{port} is not a port")
    return as_str(host), port or DEFAULT_COMM_PORT
