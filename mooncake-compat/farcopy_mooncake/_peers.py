"""The engines that this one has reached, by their "host:port"."""

import threading
import time
from dataclasses import dataclass, field

import farcopy

from ._memory import Regions
from ._settings import split_session, timeout_of


@dataclass(slots=True, eq=False)
class Remote:
    """What one fetch said of an engine."""

    peer: farcopy.Peer
    incarnation: int
    regions: Regions
    asked_at: float  # whatever the engine had registered by then is in `regions`
    doubted: bool = False  # a transfer has failed since, so the next one fetches first


@dataclass(slots=True, eq=False)
class _Fetch:
    asked_at: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)
    # Not the exception itself, whose frames would keep the engine alive.
    failure: tuple[type[farcopy.Error], str] | None = None


def _explain(error: farcopy.Error) -> str:
    """Mooncake's own engine hangs up on a caller that it does not understand."""
    hung_up = isinstance(error, farcopy.PeerLostError) and "cannot connect" not in str(error)
    return f"{error}; both ends must run farcopy-mooncake" if hung_up else str(error)


class Peers:
    def __init__(self, agent: farcopy.Agent) -> None:
        self.agent = agent
        self._timeout = timeout_of(agent)
        self._remotes: dict[str, Remote] = {}
        self._fetches: dict[str, _Fetch] = {}
        self._lock = threading.Lock()

    def find(self, session: str, now: float) -> Remote:
        remote = self._remotes.get(session)
        return remote if remote and not remote.doubted else self.fetch(session, now)

    def fetch(self, session: str, since: float) -> Remote:
        """Gives what the engine said when it was asked at `since` or later.

        Threads share a fetch, so that a silent engine costs each of them one timeout at most.
        """
        while True:
            with self._lock:
                remote = self._remotes.get(session)
                if remote and remote.asked_at >= since:
                    return remote
                ours = _Fetch()
                fetch = self._fetches.setdefault(session, ours)
            if fetch is ours:
                self._run(session, fetch)
            fetch.ended.wait()
            if fetch.failure:
                kind, text = fetch.failure
                if fetch.asked_at >= since or kind is farcopy.TimedOutError:
                    raise kind(text)

    def forget(self, session: str, remote: Remote) -> None:
        """Drops an engine that has died, unless another has taken its place."""
        with self._lock:
            if self._remotes.get(session) is not remote:
                return
            del self._remotes[session]
        remote.peer.remove()

    def _run(self, session: str, fetch: _Fetch) -> None:
        try:
            self._load(session, fetch.asked_at)
        except farcopy.Error as error:
            fetch.failure = type(error), _explain(error)
            error.__traceback__ = None
        finally:
            with self._lock:
                del self._fetches[session]
            fetch.ended.set()

    def _load(self, session: str, asked_at: float) -> None:
        blob = farcopy.fetch_metadata(*split_session(session), timeout=self._timeout)
        peer = self.agent.add_peer(blob)
        incarnation = peer.describe().incarnation
        remote = Remote(peer, incarnation, sorted(peer.regions()), asked_at)
        with self._lock:
            old = self._remotes.get(session)
            self._remotes[session] = remote
        if old and old.incarnation != incarnation:
            old.peer.remove()
