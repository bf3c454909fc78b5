"""The raw agent. Its lists and transfers are integers, and live until they are released."""

import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import farcopy
import numpy as np
from farcopy.compat import Text, as_bytes, as_str

from . import _backends, _telemetry
from ._backends import Backend
from ._constants import (
    BLK_SEG,
    DEFAULT_COMM_PORT,
    FILE_SEG,
    NIXL_COST_ANALYTICAL_BACKEND,
    NIXL_ERR_NOT_FOUND,
    NIXL_IN_PROG,
    NIXL_READ,
    NIXL_SUCCESS,
    NIXL_THREAD_SYNC_DEFAULT,
    NIXL_WRITE,
    OBJ_SEG,
    nixl_mem_t,
    nixl_status_t,
    nixl_thread_sync_t,
    nixl_xfer_op_t,
)
from ._descriptors import check_array, nixlRegDList, nixlXferDList
from ._errors import (
    nixlBackendError,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    translate,
)
from ._network import Network, Remote
from ._registry import Registry
from ._requests import (
    Pairing,
    Prepared,
    Request,
    as_indices,
    cancel_to,
    close_at_exit,
    create_list,
    create_transfer,
    log_dropped,
    nixlXferTelemetry,
)

_OPERATIONS = {NIXL_READ: farcopy.READ, NIXL_WRITE: farcopy.WRITE}
_STORAGE = (FILE_SEG, OBJ_SEG)

# A post waits this many seconds for a transfer of few blocks. A peer on this host answers in less,
# and would otherwise have to wake one of this agent's threads.
_FEW_BLOCKS = 64
_ANSWER_TIME = 10e-6

# A caller that asks about a transfer within this many seconds of posting it, or of asking before,
# has nothing else to do. It is held a little, so that its processor copies and does not run Python.
_SPINNING = 20e-6

# No two agents share a handle, so one that reaches the wrong agent is refused.
_handles = itertools.count(1)


class nixlAgentConfig:
    """farcopy is always thread-safe and always has its threads, so only three fields matter:
    `useListenThread`, `listenPort` and `captureTelemetry`."""

    def __init__(
        self,
        use_progress_thread: bool = False,
        use_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        sync_mode: nixl_thread_sync_t = NIXL_THREAD_SYNC_DEFAULT,
        workers: int = 1,
        progress_delay: int = 0,
        listen_delay: int = 100_000,
        capture_telemetry: bool = False,
        /,
    ) -> None:
        self.useProgThread = use_progress_thread
        self.useListenThread = use_listen_thread
        self.listenPort = listen_port
        self.syncMode = sync_mode
        self.pthrDelay = progress_delay
        self.lthrDelay = listen_delay
        self.captureTelemetry = capture_telemetry
        self.etcdWatchTimeout = timedelta(seconds=5)


def _require(descs: object, kind: type) -> None:
    if not isinstance(descs, kind):
        raise TypeError(f"expected a {kind.__name__}, not {type(descs).__name__}")


class nixlAgent:
    def __init__(self, name: Text, config: nixlAgentConfig, /) -> None:
        _require(config, nixlAgentConfig)
        self._name = as_str(name)
        if not 0 < len(as_bytes(name)) <= farcopy.MAX_NAME:
            raise ValueError(f"an agent's name must have 1 to {farcopy.MAX_NAME} bytes")
        self._telemetry = _telemetry.switch("NIXL_TELEMETRY_ENABLE", config.captureTelemetry)
        self._metrics = _telemetry.metrics_for(self._name) if self._telemetry else None
        self._itself = Remote(self._name)
        self._network: Network | None = None
        self._backends: dict[int, Backend] = {}  # replaced and never changed, so read with no lock
        self._by_type: dict[nixl_mem_t, list[Backend]] = {}  # likewise
        self._lists: dict[int, Prepared] = {}
        self._requests: dict[int, Request] = {}
        self._last_polled, self._polled_at = 0, 0.0
        self._lock = threading.Lock()
        self._listen_port = config.listenPort if config.useListenThread else None
        if config.useListenThread:
            try:
                self._start_network({})
            except farcopy.Error as error:
                raise RuntimeError(f"cannot listen on port {config.listenPort}: {error}") from error

    def _has_network_backend(self) -> bool:
        return any(not backend.plugin.path for backend in self._backends.values())

    def _start_network(self, options: Mapping[str, str]) -> Network:
        """A listener starts before the first backend, and starts again with that one's options."""
        if self._network and options:
            if self._has_network_backend():
                raise nixlInvalidParamError(
                    "UCX's parameters apply to LIBFABRIC too, so create UCX first"
                )
            self._network = None
            self._close_network()
        if not self._network:
            network = Network(self._name, functools.partial(cancel_to, self._requests), **options)
            closing = weakref.finalize(self, network.close)
            closing.atexit = False
            close_at_exit(self, self._requests, closing)
            self._close_network: Callable[[], object] = closing
            if self._listen_port is not None:
                try:
                    network.listen(self._listen_port)
                except farcopy.Error:
                    self._close_network()
                    raise
            self._network = network
        return self._network

    # Backends

    def getAvailPlugins(self) -> list[str]:
        return _backends.available()

    def getPluginParams(self, name: str, /) -> tuple[dict[str, str], list[str]]:
        plugin = _backends.find(name)
        return _backends.defaults(plugin), plugin.type_names()

    def getBackendParams(self, backend: int, /) -> tuple[dict[str, str], list[str]]:
        (found,) = self._among([backend])
        return dict(found.parameters), found.plugin.type_names()

    def createBackend(self, name: str, parameters: Mapping[str, str], /) -> int:
        given = {as_str(key): as_str(value) for key, value in parameters.items()}
        plugin = _backends.find(name)
        with self._lock:
            for other in self._backends.values():
                if other.name == name or (plugin.path and other.plugin.path == plugin.path):
                    raise nixlInvalidParamError(f"cannot add {name}: the agent has {other.name}")
            try:
                if plugin.path:
                    registry = _backends.storage_registry(self._name, name, given)
                else:
                    options = _backends.options_of(name, given)
                    joins = name == "LIBFABRIC" and self._has_network_backend()
                    registry = self._start_network({} if joins else options).registry
            except farcopy.Error as error:
                raise translate(error) from error
            backend = Backend(name, next(_handles), plugin, given, registry)
            self._backends = {**self._backends, backend.handle: backend}
            for kind in plugin.types:
                self._by_type[kind] = [*self._by_type.get(kind, ()), backend]
        return backend.handle

    def _among(self, handles: Sequence[int]) -> list[Backend]:
        """The backends that are named, or all."""
        try:
            return [self._backends[handle] for handle in handles or self._backends]
        except KeyError as error:
            raise nixlInvalidParamError(f"{error} is not a backend of this agent") from None

    def _for_type(self, kind: nixl_mem_t, handles: Sequence[int]) -> list[Backend]:
        found = self._by_type.get(kind)
        if handles:
            found = [backend for backend in self._among(handles) if kind in backend.plugin.types]
        if found:
            return found
        if kind is BLK_SEG:
            raise nixlNotFoundError("farcopy has no backend for BLOCK: register the device as FILE")
        raise nixlNotFoundError(f"no backend{' named here' if handles else ''} takes {kind.name}")

    def _networked(self, error: type[Exception] = nixlInvalidParamError) -> Network:
        if not self._network:
            raise error("the agent has no backend that reaches other agents, such as UCX")
        return self._network

    def _remote(self, name: Text) -> Remote:
        if not self._network and as_str(name) == self._name:
            return self._itself
        return self._networked(nixlNotFoundError).find(name)

    # Registering

    def _registries(self, descs: nixlRegDList, handles: Sequence[int]) -> list[Registry]:
        backends = self._for_type(descs._type, handles)
        if len(backends) == 1:
            return [backends[0].registry]
        return list({backend.registry: None for backend in backends})

    def registerMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        _require(descs, nixlRegDList)
        if backends and not any(descs._type in b.plugin.types for b in self._among(backends)):
            raise nixlBackendError(f"no backend named here takes {descs._type.name}")
        registries = self._registries(descs, backends)
        for index, registry in enumerate(registries):
            try:
                registry.add(descs)
            except BaseException:
                for earlier in registries[:index]:
                    earlier.remove(descs)
                raise
        if self._metrics:
            self._metrics.count_memory("registered", descs)
        return NIXL_SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        _require(descs, nixlRegDList)
        removed = False
        for registry in self._registries(descs, backends):
            removed |= registry.remove(descs)
        if not removed:
            raise nixlNotFoundError("a range is not registered, so none was deregistered")
        if self._metrics:
            self._metrics.count_memory("deregistered", descs)
        return NIXL_SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: int) -> list[dict[str, str] | None]:
        _require(descs, nixlRegDList)
        (asked,) = self._among([backend])
        if not asked.plugin.path:
            raise nixlNotSupportedError("only a backend for storage answers queries")
        if asked.registry.objects:
            return asked.registry.objects.query(descs)
        return [
            {"size": str(info.length), "mode": str(info.mode), "mtime": str(int(info.modified))}
            if info.status is farcopy.Status.OK
            else None
            for info in farcopy.query_files(descs._texts)
        ]

    # Lists

    def prepXferDlist(self, *positional: Any, **named: Any) -> int:
        """Takes (descs), (agent_name, descs) or (agent_name, mem_type, descs), then `backend`.

        In the last form `descs` is an array: N x 5 for runs, or N x 3.
        """
        if "agent_name" not in named and not (positional and isinstance(positional[0], Text)):
            positional = ("", *positional)
        if "mem_type" in named or any(isinstance(item, nixl_mem_t) for item in positional[:2]):
            return self._prepare_array(*positional, **named)
        return self._prepare_descs(*positional, **named)

    def _prepare_descs(
        self, agent_name: Text, descs: nixlXferDList, backend: Sequence[int] = ()
    ) -> int:
        _require(descs, nixlXferDList)
        return self._prepare_array(agent_name, descs._type, descs._rows(), backend)

    def _prepare_array(
        self, agent_name: Text, mem_type: nixl_mem_t, descs: np.ndarray, backend: Sequence[int] = ()
    ) -> int:
        _require(descs, np.ndarray)
        check_array(descs, 3 if descs.shape[1:] == (3,) else 5)
        if descs.shape[1] == 5 and not (descs[:, 4].all() and (descs[:, 3] >= descs[:, 1]).all()):
            raise nixlNotFoundError("a run needs a count, and a stride of at least its length")
        remote = self._remote(agent_name) if agent_name else None
        lists: dict[int, farcopy.List] = {}
        failure = None
        for candidate in self._for_type(mem_type, backend):
            if remote and not _reaches(candidate, remote, mem_type):
                continue
            try:
                lists[candidate.handle] = create_list(candidate, remote, mem_type, descs)
            except nixlNotFoundError as error:
                failure = error
        if not lists:
            raise failure or nixlNotFoundError(f"no backend reaches {mem_type.name} of {remote}")
        handle = next(_handles)
        self._lists[handle] = Prepared(remote, mem_type, lists)
        return handle

    def releasedDlistH(self, handle: int, /) -> nixl_status_t:
        self._lists.pop(handle, None)
        return NIXL_SUCCESS

    def prepMemView(self, dlist: object, backends: Sequence[int] = ()) -> int:
        raise nixlNotSupportedError("farcopy has no device-side memory views")

    def releaseMemView(self, mvh: int) -> None:
        raise nixlNotSupportedError("farcopy has no device-side memory views")

    # Making transfers

    def _pair(self, local_side: int, other: Prepared, backends: Sequence[int]) -> Pairing:
        local = self._lists.get(local_side)
        if not local or local.remote or not other.remote:
            raise nixlInvalidParamError("the local list alone is prepared for NIXL_INIT_AGENT")
        for handle in backends or other.lists:
            if handle in local.lists and handle in other.lists:
                break
        else:
            raise nixlInvalidParamError("no backend has the blocks of both lists registered")
        chosen, here, there = self._backends[handle], local.lists[handle], other.lists[handle]
        make = chosen.registry.agent.make_transfer
        pairing = Pairing(local_side, make, here, there, chosen, other.remote)
        if not backends:
            other.pairing = pairing
        return pairing

    def makeXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_side: int,
        local_indices: Any,
        remote_side: int,
        remote_indices: Any,
        notif_msg: Text = "",
        backend: Sequence[int] = (),
        skip_desc_merg: bool = False,
    ) -> int:
        lists = self._lists
        if local_side not in lists or not (other := lists.get(remote_side)):
            raise nixlInvalidParamError("a list was released, or is another agent's")
        pair = other.pairing
        if backend or not pair or pair.local_side != local_side:
            pair = self._pair(local_side, other, backend)
        if pair.remote.removed:
            raise pair.remote.gone()
        if local_indices is None or remote_indices is None:
            raise RuntimeError("indices must be a sequence of integers")
        blocks = len(local_indices)
        if not blocks:
            raise nixlInvalidParamError("there are no indices")

        way, make = _OPERATIONS[operation], pair.make
        if notif_msg:
            make = functools.partial(make, **_notifying(pair.backend, notif_msg))
        try:
            try:
                transfer = make(way, pair.here, local_indices, pair.there, remote_indices)
            except TypeError:
                ours, theirs = as_indices(local_indices), as_indices(remote_indices)
                transfer = make(way, pair.here, ours, pair.there, theirs)
        except farcopy.RangeError as error:
            raise translate(error, nixlInvalidParamError) from error
        except farcopy.Error as error:
            raise translate(error) from error
        number = next(_handles)
        self._requests[number] = Request(transfer, way, pair.backend, pair.remote, blocks)
        return number

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = "",
        backend: Sequence[int] = (),
    ) -> int:
        _require(local_descs, nixlXferDList)
        _require(remote_descs, nixlXferDList)
        remote, kind = self._remote(remote_agent), remote_descs._type
        here, there = local_descs._rows(), remote_descs._rows()
        if len(here) != len(there):
            raise nixlInvalidParamError(f"{len(here)} local blocks, and {len(there)} remote ones")
        if not len(here):
            raise nixlNotFoundError("there are no blocks")
        if local_descs._type in _STORAGE:
            raise nixlInvalidParamError("storage is always the remote side of a transfer")

        failure: Exception | None = None
        for chosen in self._for_type(kind, backend):
            if local_descs._type not in chosen.plugin.types:
                continue
            if not _reaches(chosen, remote, kind):
                if not remote.peer:
                    failure = failure or nixlInvalidParamError(f"{chosen.name} needs storage")
                continue
            notifying = _notifying(chosen, notif_msg) if notif_msg else {}
            agent, way = chosen.registry.agent, _OPERATIONS[operation]
            try:
                transfer = create_transfer(agent, way, here, remote, there, kind, notifying)
            except nixlNotFoundError as error:
                failure = error
                continue
            number = next(_handles)
            self._requests[number] = Request(transfer, way, chosen, remote, len(here))
            return number
        raise failure or nixlNotFoundError(
            f"no backend joins {local_descs._type.name} with {kind.name} of {remote}"
        )

    # Running transfers

    def _request(self, handle: int) -> Request:
        try:
            return self._requests[handle]
        except KeyError:
            raise nixlInvalidParamError("the transfer was released, or is another's") from None

    def postXferReq(self, reqh: int, notif_msg: Text = "") -> nixl_status_t:
        request = self._request(reqh)
        transfer, remote = request.transfer, request.remote
        if remote.removed:
            raise remote.gone()
        try:
            if notif_msg:
                transfer.configure(**_notifying(request.backend, notif_msg))
            transfer.post()
            request.posted = True
            if remote.removed:  # by another thread, which may have missed this post
                transfer.cancel()
            done = request.blocks <= _FEW_BLOCKS and transfer.wait(_ANSWER_TIME)
        except farcopy.Error as error:
            raise self._failure(request, error) from error
        request.running = not done
        if done:
            if self._metrics:
                self._metrics.count_transfer(request)
            return NIXL_SUCCESS
        request.bytes_seen, self._last_polled, self._polled_at = None, reqh, time.monotonic()
        return NIXL_IN_PROG

    def getXferStatus(self, reqh: int, /) -> nixl_status_t:
        request = self._request(reqh)
        if not request.posted:
            raise nixlNotPostedError("the transfer has not been posted")
        try:
            if not request.running:
                return NIXL_SUCCESS if request.transfer.test() else NIXL_IN_PROG
            spinning = self._last_polled == reqh and time.monotonic() < self._polled_at + _SPINNING
            if not request.transfer.wait(request.next_wait() if spinning else 0):
                self._last_polled, self._polled_at = reqh, time.monotonic()
                return NIXL_IN_PROG
            request.running = False
            request.remote.learn(request.transfer)
        except farcopy.Error as error:
            if not request.running:
                raise request.failure(error) from error
            request.running = False
            raise self._failure(request, error) from error
        if self._metrics:
            self._metrics.count_transfer(request)
        return NIXL_SUCCESS

    def _failure(self, request: Request, error: farcopy.Error) -> Exception:
        """The exception for a failure that the caller has not been told of before."""
        failure = request.failure(error)
        if self._metrics:
            self._metrics.count_error(failure)
        return failure

    def releaseXferReq(self, reqh: int, /) -> nixl_status_t:
        """Cancels it if it runs. On return its local memory is never written again."""
        if request := self._requests.pop(reqh, None):
            request.transfer.release()
        return NIXL_SUCCESS

    def _log_dropped(self, reqh: int) -> None:
        """In NIXL too, dropping a handle releases it. There the bytes often land all the same, so
        the log says what was lost."""
        if (request := self._requests.get(reqh)) and request.running:
            log_dropped(request)

    def queryXferBackend(self, reqh: int, /) -> int:
        return self._request(reqh).backend.handle

    def getXferTelemetry(self, reqh: int) -> nixlXferTelemetry:
        if not self._telemetry:
            raise nixlNoTelemetryError("it is off: see capture_telemetry and NIXL_TELEMETRY_ENABLE")
        self.getXferStatus(reqh)
        request = self._request(reqh)
        info = request.transfer.describe()
        start, post, whole = (
            int(seconds * 1e6) for seconds in (info.posted_at, info.post_time, info.transfer_time)
        )
        return nixlXferTelemetry(
            start, post, whole and max(post, whole), info.bytes, request.blocks
        )

    def estimateXferCost(self, req_handle: int) -> tuple[int, int, int]:
        """The duration and its margin in microseconds, or zeros until there is a sample."""
        request = self._request(req_handle)
        if request.backend.plugin.path:
            raise nixlNotSupportedError("there are no estimates for storage")
        try:
            speed = self._networked().speed_to(request.remote)
        except farcopy.Error as error:
            raise translate(error) from error
        duration = max(1, round(request.transfer.describe().bytes * 1e6 / speed)) if speed else 0
        return duration, duration // 2, int(NIXL_COST_ANALYTICAL_BACKEND)

    # Notifications

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: Sequence[int] = ()
    ) -> dict[str, list[bytes]]:
        """A copy of `notif_map` with the new notifications appended."""
        network = self._networked(nixlBackendError)
        if backends and all(backend.plugin.path for backend in self._among(backends)):
            raise nixlBackendError("a backend for storage has no notifications")
        gathered = {sender: list(messages) for sender, messages in notif_map.items()}
        try:
            network.take_notifications(gathered)
        except farcopy.Error as error:
            raise translate(error) from error
        return gathered

    def genNotif(
        self, remote_agent: Text, msg: Text, backends: Sequence[int] = ()
    ) -> nixl_status_t:
        network = self._networked(nixlBackendError)
        if backends and all(backend.plugin.path for backend in self._among(backends)):
            raise nixlBackendError("a backend for storage has no notifications")
        remote = network.find(remote_agent)
        try:
            network.agent.post_notification(remote.peer, as_bytes(msg))
        except farcopy.Error as error:
            raise translate(error) from error
        return NIXL_SUCCESS

    # Metadata

    def getLocalMD(self) -> bytes:
        try:
            return self._networked().agent.metadata()
        except farcopy.Error as error:
            raise translate(error) from error

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[int] = ()
    ) -> bytes:
        """Every blob says how to connect, whatever `inc_conn_info` is."""
        _require(descs, nixlRegDList)
        try:
            return self._networked().registry.metadata(descs)
        except farcopy.Error as error:
            raise translate(error) from error

    def loadRemoteMD(self, metadata: Text, /) -> bytes:
        return as_bytes(self._networked().load(as_bytes(metadata)))

    def invalidateRemoteMD(self, name: Text, /) -> nixl_status_t:
        if self._network:
            self._network.remove(name)
        return NIXL_SUCCESS

    def checkRemoteMD(self, name: Text, descs: nixlXferDList, /) -> nixl_status_t:
        _require(descs, nixlXferDList)
        try:
            self._remote(name)
            if not descs.isEmpty():
                self.releasedDlistH(self._prepare_descs(name, descs))
        except nixlNotFoundError:
            return NIXL_ERR_NOT_FOUND
        return NIXL_SUCCESS

    def makeConnection(self, name: Text, backends: Sequence[int], /) -> nixl_status_t:
        """Checks the name. farcopy connects on first use."""
        if not self._remote(name).peer:
            raise nixlNotFoundError("an agent needs no connection to itself")
        return NIXL_SUCCESS

    def sendLocalMD(self, ip_addr: Text = "", port: int = 0) -> None:
        self._networked().send(ip_addr, port, self.getLocalMD())

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[int] = (),
        ip_addr: Text = "",
        port: int = 0,
        label: Text = "",
    ) -> None:
        self._networked().send(ip_addr, port, self.getLocalPartialMD(descs))

    def fetchRemoteMD(
        self, remote_agent: Text, ip_addr: Text = "", port: int = 0, label: Text = ""
    ) -> None:
        self._networked().fetch(ip_addr, port)

    def invalidateLocalMD(self, ip_addr: Text = "", port: int = 0) -> None:
        self._networked().send_farewell(ip_addr, port)


def _reaches(backend: Backend, remote: Remote, kind: nixl_mem_t) -> bool:
    """The remote side of a storage backend is always storage of the agent's own."""
    return not backend.plugin.path or (kind in _STORAGE and not remote.peer)


def _notifying(backend: Backend, text: Text) -> dict[str, Any]:
    """The options of a transfer that is done without waiting for its notification."""
    if backend.plugin.path:
        raise nixlBackendError(f"{backend.name} has no notifications")
    return {"notification": as_bytes(text), "post_notification": True}
