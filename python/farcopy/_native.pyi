# The keywords `id` and `type` are the names of the C API.
# ruff: noqa: A002

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from types import GenericAlias
from typing import (
    Any,
    Final,
    Generic,
    Literal,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
    overload,
)

from typing_extensions import Buffer, Self, Unpack

from ._enums import Kind, Operation, Reduction, Status, Type
from ._objects import Bucket
from ._records import (
    AgentInfo,
    CacheInfo,
    Completion,
    FileInfo,
    GroupInfo,
    ListInfo,
    Member,
    Notification,
    ObjectInfo,
    OptionInfo,
    PathInfo,
    PeerInfo,
    RailInfo,
    RegionInfo,
    TransferInfo,
    WindowInfo,
)

MAX_NAME: Final[int]
MAX_REGIONS: Final[int]
MAX_RANKS: Final[int]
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
and of arrays of any strides that each stand for their own items. Memory ignores `file`."""
_Indices: TypeAlias = _Array | Iterable[int] | None
_OptionValue: TypeAlias = str | float | bool | PathLike[str] | Sequence[str] | None
_Stream: TypeAlias = object
"""The CUDA stream whose queued work comes first, as an object or a handle. None is this thread's
current one on each GPU that the memory lies on, and NO_STREAM is none."""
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
    stream: _Stream
    """Each run starts once the work that is queued there at its post is done."""
    paths: str | None
    """Narrows the agent's paths, such as "cma,ring"."""
    fallback: bool
    """False: fail where the best path is denied."""
    durable: bool
    post_notification: bool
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

def runs_of(memory: _Array, /) -> list[tuple[int, int, int, int, int]]:
    """The items of any array in C's order, as runs for `create_list`, here or in a peer."""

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
def _create_bucket(name: str, *options: object) -> object: ...
def _redirect_log(descriptor: int, /) -> None: ...
def _sweep_dropped() -> int: ...
def _close_agents(wait: bool, /) -> None: ...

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
    """Owns regions, peers and threads. It lives as long as it, or a handle from it, is in use.

    The normal end of a `with` block waits for all of its transfers and window operations.
    """

    def __new__(cls, name: str | None = None, **options: _OptionValue) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def follows_streams(self) -> bool:
        """False makes NO_STREAM the default for what is made or called from then on."""
    @follows_streams.setter
    def follows_streams(self, value: bool) -> None: ...
    def close(self) -> None:
        """Waits for the transfers that were dropped, and then does what `release` does."""
    def release(self) -> None:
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
        stream: _Stream = None,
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
        stream: _Stream = None,
    ) -> list[Region]:
        """Registers each block as a region, or none. It keeps those that are arrays alive."""
    def deregister(self, regions: Iterable[Region]) -> None:
        """Deregisters each of them, and lets go of the GIL only once."""
    def wait_pinned(self, timeout: float | None = None) -> bool:
        """Waits until the large regions are pinned for RDMA cards. False if the time ran out."""
    def register_file(
        self,
        file: int | _HasFileno,
        *,
        offset: int = 0,
        length: int | None = None,
        id: int | None = None,
        read_only: bool = False,
    ) -> Region:
        """Registers a range of an open file, which the caller may then close.

        `length` may reach past the file's end, and None is no bound. Blocks name the file by the
        region's `file`, which is `id` or else a number that will never name another file.
        """
    def open_file(
        self,
        path: _Path,
        *,
        offset: int = 0,
        length: int | None = None,
        id: int | None = None,
        read_only: bool = False,
        create: bool = False,
        direct: bool = False,
        sync: bool = False,
        noatime: bool = False,
        mode: int | None = None,
    ) -> Region:
        """The same by path. Nothing is truncated. A new file's `mode` is 0o600 unless given."""
    def register_object(
        self,
        bucket: Bucket,
        key: str,
        *,
        offset: int = 0,
        length: int | None = None,
        id: int | None = None,
        read_only: bool = False,
    ) -> Region:
        """Registers a range of an object, which need not exist: this does no I/O.

        Its blocks are (offset, length, region.file), of the kind OBJECT. A write replaces the whole
        object, so its blocks must cover that from offset 0.
        """
    def query_objects(
        self, bucket: Bucket, keys: Iterable[str], *, timeout: float | None = None
    ) -> list[ObjectInfo | None]:
        """Looks up many keys at once, and gives None for each that has no object."""
    def metadata(self, regions: Iterable[Region] | None = None, *, stream: _Stream = None) -> bytes:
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
        """Pairs blocks in one step. With no peer, `remote` is this agent's memory or files.

        Where `local` is a sequence of arrays alone, they need not be registered. The transfer keeps
        them alive.
        """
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
        self,
        peer: Peer | None,
        message: Buffer | str,
        *,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> None:
        """Sends a notification alone, and waits until the peer has it."""
    def post_notification(
        self, peer: Peer | None, message: Buffer | str, *, stream: _Stream = None
    ) -> None:
        """Sends a notification in the background. It arrives once, and in order."""
    def flush_notifications(self, peer: Peer | None, timeout: float | None = None) -> bool:
        """Waits until the peer has all that was posted to it. False if the time ran out."""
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

        Callers need the same `token`. It is FARCOPY_TOKEN unless given, or else the user's own in
        ~/.farcopy-token, which is made on first use.
        """
    def create_group(
        self,
        rank: int,
        size: int,
        allgather: Callable[[bytes], Iterable[Buffer]],
        *,
        timeout: float | None = None,
    ) -> Group:
        """Collective. `allgather` takes this rank's bytes and gives every rank's, as mpi4py's does.

        `timeout` is the longest wait for a living rank, in a collective call or for a lock.
        """
    def join_group(
        self,
        rendezvous: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = None,
    ) -> Group:
        """The same for the processes of mpirun, srun or torchrun. They meet at "host:port".

        `token` is as for `listen`. Raises MismatchError if two launchers disagree on the rank, or
        if another job meets there.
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
    """Once posted it runs to its end, even if it is dropped. A failure that nobody saw is logged.

    The normal end of a `with` block waits, and raises such a failure. An exception cancels it.
    """

    @property
    def queue(self) -> Queue[Completion] | None: ...
    @property
    def tag(self) -> Any: ...
    @property
    def bytes_done(self) -> int: ...
    def configure(self, **options: Unpack[_TransferOptions]) -> None:
        """Replaces all options of a transfer that is not running."""
    def post(self) -> Self:
        """Starts the transfer, or starts it again. How it went comes from test, wait or await."""
    def test(self) -> bool:
        """True once it is done, and False while it runs. Raises if it failed."""
    def wait(self, timeout: float | None = None) -> bool:
        """Like test, but waits for up to `timeout`. After False the transfer goes on."""
    def cancel_async(self) -> None:
        """Has it stop, and does not wait for its end."""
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

@final
class Group(_Handle):
    """Ranks, each of them an agent. Every rank makes the collective calls, in the same order."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def describe(self) -> GroupInfo: ...
    def member(self, rank: int) -> Member: ...
    def select(self, ranks: Iterable[int]) -> Group:
        """The group of these ranks, in this order. Each of them calls it, and it sends nothing."""
    def allgather(self, own: Buffer, *, stream: _Stream = None) -> list[bytes]:
        """Collective. Every rank gives bytes of the same length."""
    def barrier(self, *, stream: _Stream = None) -> None:
        """Collective."""
    def create_window(self, memory: _Array | None = None, *, stream: _Stream = None) -> Window:
        """Collective. Exposes a writable array on the host or a GPU, and keeps it alive."""
    def allocate_window(self, length: int) -> Window:
        """Collective. Exposes new, zeroed host memory: the fastest kind of window."""
    def create_dynamic_window(self) -> Window:
        """Collective. In such a window, an offset is an address in the target's process."""
    def release(self) -> None:
        """Not collective. Its windows keep working."""

@final
class Request(_Handle):
    """A put or a get that has begun. It goes on when this is dropped, and a flush covers it.

    The normal end of a `with` block waits for it.
    """

    def test(self) -> bool:
        """True once it is complete at both ends, and False until then. Raises if it failed."""
    def wait(self, timeout: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def __await__(self) -> Generator[Any]: ...

_Runs: TypeAlias = Iterable[tuple[int, int, int, int]]

@final
class Window(_Handle):
    """Memory that a group exposes. Offsets are bytes.

    A `with` block ends in `close`. An exception calls `release`, and dropping it flushes first.
    """

    @property
    def group(self) -> Group: ...
    @property
    def memory(self) -> Any:
        """This rank's part: the array that it gave, a Memory if it was allocated, or None."""
    def describe(self, rank: int) -> WindowInfo: ...
    @overload
    def put(
        self,
        origin: _Array,
        rank: int,
        offset: int = 0,
        *,
        request: Literal[False] = False,
        stream: _Stream = None,
    ) -> None:
        """Begins to copy to a rank. `origin` is kept alive until a flush or the request's end."""
    @overload
    def put(
        self,
        origin: _Array,
        rank: int,
        offset: int = 0,
        *,
        request: Literal[True],
        stream: _Stream = None,
    ) -> Request: ...
    @overload
    def get(
        self,
        origin: _Array,
        rank: int,
        offset: int = 0,
        *,
        request: Literal[False] = False,
        stream: _Stream = None,
    ) -> None:
        """Begins to copy from a rank. `origin` is kept alive until a flush or the request's end."""
    @overload
    def get(
        self,
        origin: _Array,
        rank: int,
        offset: int = 0,
        *,
        request: Literal[True],
        stream: _Stream = None,
    ) -> Request: ...
    def accumulate(
        self, operands: _Array, rank: int, offset: int = 0, reduction: Reduction = ...
    ) -> None:
        """Begins to add each element atomically, or as `reduction` says, in the array's type."""
    def accumulate_ordered(
        self,
        operands: _Array,
        rank: int,
        offset: int = 0,
        reduction: Reduction = ...,
        *,
        runs: _Runs | None = None,
        result: _Array | None = None,
        type: Type | None = None,
    ) -> None:
        """Like `accumulate`, in the order of the calls, and into `runs` as for `put_strided`.

        `result` gets what the target held, and the call then returns once it is complete.
        """
    def put_strided(
        self, origin: _Array, rank: int, runs: _Runs, offset: int = 0, *, stream: _Stream = None
    ) -> None:
        """Copies an array of any strides to runs of (offset, length, stride, count), in bytes.

        It is complete when it returns.
        """
    def get_strided(
        self, origin: _Array, rank: int, runs: _Runs, offset: int = 0, *, stream: _Stream = None
    ) -> None: ...
    def fetch_and_op(
        self,
        operand: float,
        rank: int,
        offset: int = 0,
        reduction: Reduction = ...,
        *,
        type: Type | None = None,
    ) -> Any:
        """Returns what the target held before. The default reduction is SUM.

        The default type is that of the target's array, or INT64 where that is raw bytes.
        """
    def swap(
        self, value: float, rank: int, offset: int = 0, *, type: Type | None = None
    ) -> Any: ...
    def compare_and_swap(
        self,
        expected: float,
        value: float,
        rank: int,
        offset: int = 0,
        *,
        type: Type | None = None,
        unaligned: bool = False,
    ) -> Any:
        """Returns what the target held. If that has the bits of `expected`, it is replaced."""
    def flush(self, rank: int | None = None) -> None:
        """Waits until every thread's operations towards one rank, or all, are complete there."""
    def flush_local(self, rank: int | None = None) -> None:
        """The same until origins may be reused, and gets have their bytes."""
    def fence(self, *, stream: _Stream = None) -> None:
        """Collective. Completes the operations that any rank began before its call."""
    def lock(self, rank: int, *, shared: bool = False, deferred: bool = False) -> None:
        """Waits for the lock on one rank's part. It excludes other locks, and bars no operation.

        A deferred lock covers this rank's operations alone, and is taken as late as they need it.
        """
    def lock_all(self) -> None:
        """A shared, deferred lock on every rank's part."""
    def unlock_all(self, *, stream: _Stream = None) -> None: ...
    def post(self, ranks: Iterable[int], *, stream: _Stream = None) -> None:
        """Lets these ranks start on this rank's part."""
    def start(self, ranks: Iterable[int]) -> None:
        """Waits until these ranks have posted to this rank."""
    def complete(self) -> None:
        """Flushes, and tells the ranks that `start` named."""
    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the ranks that `post` named have completed within `timeout`."""
    def unlock(self, rank: int, *, stream: _Stream = None) -> None:
        """Flushes that rank, and gives up the lock."""
    def locked(self, rank: int, *, shared: bool = False) -> AbstractContextManager[None]: ...
    def attach(self, memory: _Array, *, stream: _Stream = None) -> int:
        """Exposes an array in a dynamic window, keeps it alive, and returns its address."""
    def detach(self, address: int) -> None: ...
    def close(self) -> None:
        """Collective: a fence, and then `release`."""
    def release(self) -> None:
        """Not collective. Cancels this rank's operations, and closes its memory to the others."""

_ShardRow: TypeAlias = tuple[str, _Array, tuple[int, ...] | None, tuple[int, ...] | None]

@final
class _Publisher(_Handle):
    def __new__(
        cls,
        address: str,
        shards: list[_ShardRow],
        options: list[tuple[bytes, bytes]],
        token: str | None,
        rank: int,
        size: int,
    ) -> Self: ...
    @property
    def port(self) -> int: ...
    def publish(self, version: int, stream: _Stream) -> None: ...
    def retract(self, timeout: float | None) -> None: ...
    def release(self) -> None: ...

@final
class _Subscriber(_Handle):
    def __new__(
        cls,
        address: str | None,
        shards: list[_ShardRow],
        options: list[tuple[bytes, bytes]],
        token: str | None,
        relay: int,
    ) -> Self: ...
    def pull(self, version: int, exactly: bool, timeout: float | None, stream: _Stream) -> int: ...
    def load(self, path: bytes, timeout: float | None, stream: _Stream) -> None: ...
    def retract(self) -> None: ...
    def describe(self) -> tuple[int | None, bool, int, int, int, int, float]: ...
    def tensors(self) -> list[tuple[str, str, tuple[int, ...]]]: ...
    def release(self) -> None: ...
