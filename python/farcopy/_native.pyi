from collections.abc import Callable, Generator, Iterable, Sequence
from os import PathLike
from types import GenericAlias
from typing import Any, Final, Generic, Protocol, TypeAlias, TypedDict, TypeVar, final

from typing_extensions import Buffer, Self, Unpack

from ._enums import Kind, Operation, Status
from ._records import (
    AgentInfo,
    CacheInfo,
    Completion,
    FileInfo,
    ListInfo,
    Notification,
    OptionInfo,
    PathInfo,
    PeerInfo,
    RailInfo,
    RegionInfo,
    TransferInfo,
)

MAX_NAME: Final[int]
MAX_REGIONS: Final[int]
MAX_BLOCKS: Final[int]
MAX_NOTIFICATION: Final[int]

class _DLPack(Protocol):
    def __dlpack__(self) -> Any: ...

class _HasFileno(Protocol):
    def fileno(self) -> int: ...

_Path: TypeAlias = str | bytes | PathLike[str] | PathLike[bytes]
_Array: TypeAlias = Buffer | _DLPack
_Block: TypeAlias = Sequence[int] | Region | RegionInfo | _Array
_Blocks: TypeAlias = _Array | Iterable[_Block] | Region | RegionInfo
"""An N x 3 array of (address, length, file), an N x 2 one, or a sequence of such rows, of regions
and of contiguous arrays that each stand for their own memory. `file` is ignored for memory."""
_Indices: TypeAlias = _Array | Iterable[int] | None
_OptionValue: TypeAlias = str | float | bool | PathLike[str] | Sequence[str] | None
_Event = TypeVar("_Event", Notification, Completion)

class _TransferOptions(TypedDict, total=False):
    notification: Buffer | str | None
    """Sent after the last byte has landed."""
    timeout: float | None
    """Fail after this long without progress. None is the agent's, and math.inf is never."""
    deadline: float | None
    """Fail this long after each post."""
    queue: Queue[Completion] | None
    """Gets a Completion whenever the transfer ends, and keeps it alive until then."""
    tag: object
    """Comes back in that Completion."""
    stream: object
    """Start once the work now queued on this CUDA stream is done: a handle or a stream object."""
    paths: str | None
    """Narrows the agent's paths, such as "cma,ring"."""
    fallback: bool
    """False: fail where the best path is denied."""
    durable: bool
    """A write to a file is done only once it is on the disk."""
    remote_kind: Kind
    """Kind.FILE where the remote blocks are rows that name files, and there is no list."""

def version() -> str:
    """The library's version."""

def options() -> list[OptionInfo]:
    """Describes every keyword of Agent."""

def allocate(length: int) -> Memory:
    """Allocates zeroed host memory that peers on this host can map: the fastest path."""

def block_of(memory: _Array, /) -> tuple[int, int]:
    """The address and the length in bytes of a contiguous array."""

def query_files(paths: Iterable[_Path], /) -> list[FileInfo]:
    """Looks up each path. One that cannot be looked up raises nothing: its `status` says why."""

def describe_cache() -> list[CacheInfo]:
    """The counters of the process's registration cache: their sum, and then each kind."""

def flush_cache() -> None:
    """Ends every registration with a driver that is not in use at this moment."""

def _exchange(
    host: str,
    port: int,
    blob: Buffer | None = None,
    token: str | None = None,
    timeout: float | None = None,
    wait: bool = False,
) -> bytes: ...
def _redirect_log(descriptor: int, /) -> None: ...
def _close_agents() -> None: ...

@final
class Memory:
    """A writable buffer from `allocate`. It is freed with its last reference."""

    @property
    def address(self) -> int: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class _Handle:
    """Freeing a handle twice is fine. Any other use of a freed one raises ClosedError."""

    @property
    def closed(self) -> bool: ...
    @property
    def agent(self) -> Agent: ...
    @property
    def _watchers(self) -> set[Callable[[], None]]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Agent(_Handle):
    """Owns regions, peers and threads. It lives as long as it, or a handle from it, is in use."""

    def __new__(cls, name: str | None = None, **options: _OptionValue) -> Self: ...
    @property
    def name(self) -> str: ...
    def close(self) -> None:
        """Cancels its transfers, removes its peers, deregisters its regions and stops."""
    def describe(self) -> AgentInfo: ...
    def paths(self) -> list[PathInfo]:
        """Probes each path, and says why one is not available."""
    def revoke(self, name: str) -> None:
        """Ends the sessions of every agent of this name."""
    def register(
        self,
        memory: _Array | int,
        length: int | None = None,
        *,
        kind: Kind = ...,
        remote_read: bool = True,
        remote_write: bool = True,
        read_only: bool = False,
        owner: object = None,
    ) -> Region:
        """Registers a contiguous array, or `length` bytes at an address.

        The agent keeps the region, the array and `owner` until it is deregistered.
        """
    def register_blocks(
        self,
        blocks: _Blocks,
        *,
        kind: Kind = ...,
        remote_read: bool = True,
        remote_write: bool = True,
        read_only: bool = False,
        owner: object = None,
    ) -> list[Region]:
        """Registers each block as a region, or none. Of the memory, only `owner` is kept alive."""
    def register_file(
        self,
        file: int | _HasFileno,
        *,
        offset: int = 0,
        length: int | None = None,
        id: int | None = None,  # noqa: A002
        read_only: bool = False,
    ) -> Region:
        """Registers a range of an open file, which the caller may then close.

        `length` may reach past the file's end, and None is no bound. Blocks name the file by the
        region's `file`, which is `id` or else the descriptor's number.
        """
    def open_file(
        self,
        path: _Path,
        *,
        offset: int = 0,
        length: int | None = None,
        id: int | None = None,  # noqa: A002
        read_only: bool = False,
        create: bool = False,
        direct: bool = False,
        sync: bool = False,
        noatime: bool = False,
    ) -> Region:
        """The same by path. Nothing is ever truncated."""
    def metadata(self, regions: Iterable[Region] | None = None) -> bytes:
        """A blob that lets its holder reach these regions, or all. It is a credential."""
    def add_peer(self, metadata: Buffer) -> Peer:
        """Loads a blob. Further blobs of that agent add regions and give the same Peer."""
    def find_peer(self, name: str) -> Peer:
        """The peer of this name that was added last."""
    def create_list(self, blocks: _Blocks, peer: Peer | None = None, *, kind: Kind = ...) -> List:
        """Checks blocks against the regions of `peer`, or of this agent, ahead of time.

        Rows of five are runs: (address, length, file, stride, count).
        """
    def make_transfer(
        self,
        operation: Operation,
        local: List,
        local_indices: _Indices,
        remote: List,
        remote_indices: _Indices,
        **options: Unpack[_TransferOptions],
    ) -> Transfer:
        """Pairs blocks of two lists by index. None stands for 0, 1, 2 and so on."""
    def create_transfer(
        self,
        operation: Operation,
        local: _Blocks,
        peer: Peer | None,
        remote: _Blocks,
        **options: Unpack[_TransferOptions],
    ) -> Transfer:
        """Pairs blocks in one step. With no peer, `remote` is this agent's memory or files."""
    def read(
        self,
        local: _Blocks,
        peer: Peer | None,
        remote: _Blocks,
        **options: Unpack[_TransferOptions],
    ) -> None:
        """Copies the remote blocks to the local ones, and waits."""
    def write(
        self,
        local: _Blocks,
        peer: Peer | None,
        remote: _Blocks,
        **options: Unpack[_TransferOptions],
    ) -> None:
        """Copies the local blocks to the remote ones, and waits."""
    def notify(
        self, peer: Peer | None, message: Buffer | str, *, timeout: float | None = None
    ) -> None:
        """Sends a notification alone, and waits until the peer has it."""
    def queue(self) -> Queue[Notification]:
        """A handle for the queue where this agent's notifications arrive."""
    def create_queue(self) -> Queue[Completion]:
        """Makes a queue for the ends of transfers."""
    def rails(self, peer: Peer | None = None) -> list[RailInfo]:
        """The network links towards one peer, or towards all."""
    def metrics(self) -> str:
        """The counters and rails in Prometheus's text format."""
    def listen(
        self,
        port: int = 0,
        *,
        host: str | None = None,
        token: str | None = None,
        receives: bool = False,
    ) -> Listener:
        """Serves this agent's metadata to `fetch_metadata`.

        Without a token, here or in FARCOPY_TOKEN, everyone who can reach the port can read and
        write the agent's regions.
        """
    def _ends_descriptor(self) -> int: ...
    def _take_ends(self) -> list[int]: ...

@final
class Listener(_Handle):
    """Serves an agent's metadata by host and port, until it is released or dropped."""

    @property
    def port(self) -> int: ...
    def publish(self, blob: Buffer | None = None) -> None:
        """Serves these bytes from now on, or with None the whole metadata again."""
    def receive(self, timeout: float | None = None) -> bytes | None:
        """The oldest blob from `send_metadata`, or None once `timeout` has run out."""
    def release(self) -> None: ...

@final
class Region(_Handle):
    """Registered memory or a file. It stays registered when this object is dropped."""

    @property
    def address(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def file(self) -> int: ...
    def describe(self) -> RegionInfo: ...
    def deregister(self) -> None:
        """On return no transfer will write to the region, and its memory is let go."""

@final
class Peer(_Handle):
    """Another agent. It stays known when this object is dropped."""

    @property
    def name(self) -> str: ...
    def describe(self) -> PeerInfo: ...
    def regions(self) -> list[RegionInfo]:
        """Its regions, oldest first."""
    def forget(self) -> None:
        """Forgets its regions and keeps its connections: the next blob starts afresh."""
    def remove(self) -> None:
        """Cancels the transfers to it and disconnects. Its own transfers go on."""

@final
class List(_Handle):
    """Blocks that were checked once, to be picked by index."""

    def __len__(self) -> int: ...
    def describe(self) -> ListInfo: ...
    def release(self) -> None:
        """Transfers that were made from the list keep working."""

@final
class Transfer(_Handle):
    """Dropping the last reference releases it, which cancels it if it runs."""

    @property
    def queue(self) -> Queue[Completion] | None: ...
    @property
    def tag(self) -> Any: ...
    def configure(self, **options: Unpack[_TransferOptions]) -> None:
        """Replaces all options of a transfer that is not running."""
    def post(self) -> Self:
        """Starts the transfer, or starts it again. How it went comes from test, wait or await."""
    def test(self) -> bool:
        """True once it is done, and False while it runs. Raises if it failed."""
    def wait(self, timeout: float | None = None) -> bool:
        """Like test, but waits for up to `timeout`. After False the transfer goes on."""
    def cancel(self) -> bool:
        """Stops it. False says that a disk or GPU operation is still draining."""
    def release(self) -> None:
        """Cancels it if it runs, and waits until it has ended."""
    def describe(self) -> TransferInfo: ...
    def results(self, first: int = 0, count: int | None = None) -> list[Status]:
        """For an ended transfer, the status of each block, in the caller's order."""
    def __await__(self) -> Generator[Any]:
        """Like wait. Cancelling the task cancels the transfer."""

@final
class Queue(_Handle, Generic[_Event]):
    """Notifications, or the ends of transfers. Iterating ends when it or its agent is closed."""

    def wait(self, timeout: float | None = None, capacity: int | None = None) -> list[_Event]:
        """Takes up to `capacity` events, or all, waiting up to `timeout` for the first."""
    async def get(self) -> _Event:
        """Awaits one event. A cancelled task takes none."""
    def fileno(self) -> int:
        """A descriptor that polls readable while there is an event. Neither read nor close it."""
    def release(self) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> _Event: ...
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> _Event: ...
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...
