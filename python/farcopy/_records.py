"""What the `describe` calls and the queues return. The extension fills the fields by position."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ._enums import Kind, State, Status

if TYPE_CHECKING:
    from ._native import Peer, Transfer


class AgentInfo(NamedTuple):
    """An agent's options, as text, and its counters."""

    name: str
    incarnation: int
    options: dict[str, str]
    regions: int
    peers: int
    sessions: int
    transfers_done: int
    transfers_failed: int
    bytes_done: int
    notifications_received: int
    notifications_dropped: int
    workers: int
    bytes_served: int


class PathInfo(NamedTuple):
    """`detail` says what a path runs on, or why it is not available."""

    name: str
    backend: str
    available: bool
    detail: str


class OptionInfo(NamedTuple):
    """One keyword of Agent, with its environment variable and its default."""

    name: str
    variable: str
    type: str
    preset: str
    help: str


class RegionInfo(NamedTuple):
    """A region of this agent or of a peer.

    As a block it stands for that very region, and is stale once the region is deregistered.
    `incarnation` is its agent's.
    """

    address: int
    length: int
    file: int
    key: int
    kind: Kind
    device: int
    mapped: bool
    remote_read: bool
    remote_write: bool
    read_only: bool
    incarnation: int = 0


class PeerInfo(NamedTuple):
    """`incarnation` tells an agent from any other of its name."""

    name: str
    incarnation: int
    regions: int


class ListInfo(NamedTuple):
    """`footprint` is the memory that the list itself takes."""

    kind: Kind
    blocks: int
    runs: int
    bytes: int
    footprint: int


class TransferInfo(NamedTuple):
    """`posted_at` is on the clock of time.monotonic."""

    state: State
    status: Status
    cause: Status
    fallback: bool
    message: str
    path: str
    reason: str
    blocks: int
    bytes: int
    bytes_done: int
    posted_at: float
    post_time: float
    transfer_time: float


class Notification(NamedTuple):
    """`sender` is a name, whether or not that agent is a peer of this one."""

    sender: str
    incarnation: int
    message: bytes


class Completion(NamedTuple):
    """The end of a transfer. After a failure, `transfer.test()` raises the cause."""

    transfer: "Transfer"
    tag: Any
    status: Status


class FileInfo(NamedTuple):
    """`status` is OK if the path exists, NOT_FOUND if not, or why that is unknown."""

    status: Status
    mode: int
    length: int
    modified: float


class ObjectInfo(NamedTuple):
    """`modified` is in seconds since 1970."""

    length: int
    modified: float


class GroupInfo(NamedTuple):
    """`addresses_exchanged` counts those that were sent to make this group."""

    rank: int
    ranks: int
    addresses_exchanged: int


class Member(NamedTuple):
    """A rank of a group: its rank in the world group, and its row of the address table."""

    world_rank: int
    peer: "Peer"


class WindowInfo(NamedTuple):
    """One rank's part. `direct` says whether this rank loads and stores it directly by now."""

    address: int
    length: int
    kind: Kind
    direct: bool
    footprint: int


class CacheInfo(NamedTuple):
    """The counters of one kind of registration. `kept` ones belong to no region."""

    name: str
    hits: int
    misses: int
    evictions: int
    invalidations: int
    entries: int
    bytes: int
    kept_entries: int
    kept_bytes: int


class RailInfo(NamedTuple):
    """One network link towards one peer. `speed` is in bytes a second."""

    peer: str
    incarnation: int
    path: str
    name: str
    up: bool
    bytes: int
    bytes_in_flight: int
    speed: int
    samples: int
    failures: int
