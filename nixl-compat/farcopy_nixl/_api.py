"""The agent that clients use: the raw one, with names for constants and self-freeing handles."""

import functools
import threading
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
from farcopy.compat import Text, as_str

from . import _bindings as nixlBind
from ._constants import DEFAULT_COMM_PORT, NIXL_SUCCESS
from ._descriptors import deserialize, nixlRegDList, nixlRemoteDList, nixlXferDList, serialize
from ._inputs import descriptors
from ._objects import default_bucket
from .logging import get_logger

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

logger = get_logger("farcopy")

nixl_backend_handle = int
Notifications = dict[str, list[bytes]]

# The parameter of each backend that `num_threads` sets.
_THREAD_PARAMETERS = {"UCX": "num_threads", "GDS_MT": "thread_count"}


class nixl_thread_sync_t(Enum):
    """farcopy is thread-safe in every mode."""

    NIXL_THREAD_SYNC_NONE = nixlBind.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = nixlBind.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = nixlBind.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = nixlBind.NIXL_THREAD_SYNC_DEFAULT


class nixl_agent_config:
    """Every other setting comes from the FARCOPY_* variables: see `farcopy info --options`."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ["UCX"],
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if sync_mode is not None and not isinstance(sync_mode, nixl_thread_sync_t):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode


class _Handle:
    """Is released when it is collected. Releasing twice is fine."""

    __slots__ = ("_agent", "_handle", "_released")

    def __init__(self, agent: nixlBind.nixlAgent, value: int) -> None:
        self._agent = agent
        self._handle = value
        self._released = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._handle:#x}, released={self._released})"


class nixl_prepped_dlist_handle(_Handle):
    __slots__ = ()

    def release(self) -> None:
        """Transfers that were made from the list keep working."""
        if not self._released:
            self._released = True
            self._agent.releasedDlistH(self._handle)

    __del__ = release


class nixl_xfer_handle(_Handle):
    __slots__ = ()

    def release(self) -> None:
        """Cancels the transfer if it runs. On return its local memory is never written again."""
        if not self._released:
            self._agent.releaseXferReq(self._handle)
            self._released = True

    def __del__(self) -> None:
        if not self._released:
            self._agent._log_dropped(self._handle)
            self.release()


class nixl_agent:
    """Keeps no state of the raw agent's, since a client may replace `agent`."""

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        raw = nixlBind.nixlAgentConfig(config.enable_pthread, config.enable_listen, config.port)
        if config.sync_mode:
            raw.syncMode = config.sync_mode.value
        elif config.enable_listen:
            raw.syncMode = nixlBind.NIXL_THREAD_SYNC_STRICT
        raw.captureTelemetry = config.capture_telemetry
        self.agent = nixlBind.nixlAgent(agent_name, raw)
        self.name = agent_name
        self.notifs: Notifications = {}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.plugin_b_options: dict[str, dict[str, str]] = {}
        self.plugin_mem_types: dict[str, list[str]] = {}
        self.nixl_ops = {"READ": nixlBind.NIXL_READ, "WRITE": nixlBind.NIXL_WRITE}
        self.nixl_mems = {
            "DRAM": nixlBind.DRAM_SEG,
            "VRAM": nixlBind.VRAM_SEG,
            "FILE": nixlBind.FILE_SEG,
            "BLOCK": nixlBind.BLK_SEG,
            "OBJ": nixlBind.OBJ_SEG,
            "cpu": nixlBind.DRAM_SEG,
            "cuda": nixlBind.VRAM_SEG,
        }
        self._notifs_lock = threading.RLock()

        wanted = config.backends
        if instantiate_all and not nixl_conf:
            left_out = ("GDS_MT",) if default_bucket() else ("GDS_MT", "OBJ")
            wanted = [name for name in self.plugin_list if name not in left_out]
        for name in wanted:
            threaded = config.num_threads > 0 and name in _THREAD_PARAMETERS
            try:
                self.create_backend(
                    name, {_THREAD_PARAMETERS[name]: str(config.num_threads)} if threaded else {}
                )
            except nixlBind.nixlNotFoundError as error:
                logger.warning("the agent goes without %s: %s", name, error)

    # Plugins and backends

    @functools.cached_property
    def plugin_list(self) -> list[str]:
        """Made on demand, because finding out whether GDS works loads cuFile."""
        return self.agent.getAvailPlugins()

    def get_plugin_list(self) -> list[str]:
        """The backends that work on this host."""
        return self.plugin_list

    def _load_plugin(self, name: str) -> None:
        try:
            found = self.agent.getPluginParams(name)
        except (nixlBind.nixlNotFoundError, nixlBind.nixlNotSupportedError) as error:
            logger.warning("%s", error)
        else:
            self.plugin_b_options[name], self.plugin_mem_types[name] = found

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        self._load_plugin(backend)
        return self.plugin_mem_types.get(backend, [])

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        """The parameters that take effect, with their defaults."""
        self._load_plugin(backend)
        return self.plugin_b_options.get(backend, {})

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        """The parameters that it was created with."""
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] = {}) -> None:
        handle = self.backends[backend] = self.agent.createBackend(backend, initParams)
        found = self.agent.getBackendParams(handle)
        self.backend_options[backend], self.backend_mems[backend] = found

    def _handles(self, backends: Sequence[str] | None) -> Sequence[nixl_backend_handle]:
        return [self.backends[name] for name in backends] if backends else ()

    # Descriptors

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        """From (address, length, device) tuples, an N x 3 array, a tensor or a list of tensors.

        Input of another form is logged, and gives None.
        """
        return descriptors(nixlXferDList, descs, mem_type, self.nixl_mems)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        """Like get_xfer_descs, but a tuple has a text as its fourth field."""
        return descriptors(nixlRegDList, descs, mem_type, self.nixl_mems)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> nixlRemoteDList:
        """From (address, length, device, agent's name) tuples."""
        return descriptors(nixlRemoteDList, descs, mem_type, self.nixl_mems)

    def get_serialized_descs(self, descs: Any) -> bytes:
        """A descriptor list in a plain format, which is no pickle."""
        return serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        """Runs no code, whatever the bytes are."""
        return deserialize(serialized_descs)

    # Registering

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Registers all of the ranges, or none. Memory must stay alive until it is deregistered."""
        descs = self.get_reg_descs(reg_list, mem_type)
        self.agent.registerMem(descs, self._handles(backends))
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Once a range's last registration is undone, no transfer will write to it."""
        self.agent.deregisterMem(dereg_list, self._handles(backends))

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        """For each text, None where there is nothing. A file gives its size, mode and mtime."""
        descs = self.get_reg_descs(reg_list, mem_type)
        if backend not in self.backends:
            raise ValueError(f"the agent has no backend {backend!r}, only {list(self.backends)}")
        return self.agent.queryMem(descs, self.backends[backend])

    # Transfers

    def prep_xfer_dlist(
        self,
        agent_name: Text,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Checks blocks ahead of time. The initiator's side has the name "NIXL_INIT_AGENT".

        An N x 5 array holds runs: (address, length, device, stride, count).
        """
        name = "" if as_str(agent_name) == "NIXL_INIT_AGENT" else agent_name
        among = self._handles(backends)
        shape = xfer_list.shape if isinstance(xfer_list, np.ndarray) else ()
        if mem_type is not None and shape[1:] in ((3,), (5,)):
            handle = self.agent.prepXferDlist(name, self.nixl_mems[mem_type], xfer_list, among)
        elif shape[1:] == (5,):
            raise ValueError("an array of runs needs a mem_type")
        else:
            handle = self.agent.prepXferDlist(name, self.get_xfer_descs(xfer_list, mem_type), among)
        return nixl_prepped_dlist_handle(self.agent, handle)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Sequence[int] | np.ndarray,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Sequence[int] | np.ndarray,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """Pairs blocks of two prepared lists by index, to "READ" or "WRITE"."""
        handle = self.agent.makeXferReq(
            self.nixl_ops[operation],
            local_xfer_side._handle,
            local_indices,
            remote_xfer_side._handle,
            remote_indices,
            notif_msg,
            backends and self._handles(backends),  # type: ignore[arg-type]
        )
        return nixl_xfer_handle(self.agent, handle)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        """Pairs blocks in one step. For storage, the remote agent is this one."""
        way, among = self.nixl_ops[operation], self._handles(backends)
        handle = self.agent.createXferReq(
            way, local_descs, remote_descs, remote_agent, notif_msg, among
        )
        return nixl_xfer_handle(self.agent, handle)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        """Posts a transfer, or an ended one again, and gives "DONE" or "PROC"."""
        status = self.agent.postXferReq(handle._handle, notif_msg)
        return "DONE" if status is NIXL_SUCCESS else "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Gives "DONE" or "PROC", and raises if the transfer failed."""
        return "DONE" if self.agent.getXferStatus(handle._handle) is NIXL_SUCCESS else "PROC"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        return self.agent.getXferTelemetry(handle._handle)

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """The duration and its margin in microseconds, and the method: "UNKNOWN" with no sample."""
        duration, margin, _ = self.agent.estimateXferCost(req_handle._handle)
        return duration, margin, "ANALYTICAL_BACKEND" if duration else "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        chosen = self.agent.queryXferBackend(handle._handle)
        return next(name for name, backend in self.backends.items() if backend == chosen)

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def prep_mem_view(self, dlist: Any, *, backends: Sequence[str] | None = None) -> int:
        """Raises nixlNotSupportedError."""
        return self.agent.prepMemView(dlist, self._handles(backends))

    def release_mem_view(self, mvh: int) -> None:
        self.agent.releaseMemView(mvh)

    # Notifications

    def get_new_notifs(self, backends: Sequence[str] = ()) -> Notifications:
        """Takes the notifications that have arrived, by sender."""
        return self.agent.getNotifs({}, self._handles(backends))

    def update_notifs(self, backends: Sequence[str] = ()) -> Notifications:
        """Adds the new ones to `notifs`, and gives that."""
        with self._notifs_lock:
            self.notifs = self.agent.getNotifs(self.notifs, self._handles(backends))
            return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: Text,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes that agent's first notification that begins with the tag, or else contains it."""
        with self._notifs_lock:
            messages = self.update_notifs(backends).get(as_str(remote_agent_name), [])
            for index, message in enumerate(messages):
                if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                    del messages[index]
                    return True
        return False

    def send_notif(
        self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None
    ) -> None:
        """Sends a notification alone. Those to one agent arrive in order."""
        self.agent.genNotif(
            remote_agent_name, notif_msg, [self.backends[backend]] if backend else ()
        )

    # Metadata

    def get_agent_metadata(self) -> bytes:
        """A blob that lets its holder read and write all registered memory: it is a credential."""
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """A blob that lists these registrations alone."""
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._handles(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Loads a blob, adding to what earlier ones said, and gives its agent's name."""
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: Text) -> None:
        """Cancels the transfers to it. Its own transfers towards this agent go on."""
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        """Whether that agent is loaded, with regions that cover `descs`."""
        descs = descs or nixlXferDList(nixlBind.DRAM_SEG)
        return self.agent.checkRemoteMD(agent, descs) is NIXL_SUCCESS

    def make_connection(self, remote_agent: Text, backends: Sequence[str] = ()) -> None:
        """Checks the name. farcopy connects on first use."""
        self.agent.makeConnection(remote_agent, self._handles(backends))

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """Loads a listener's metadata in the background: check_remote_metadata tells when."""
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Has the agent that listens there load this one's metadata, in the background."""
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        among = self._handles(backends)
        self.agent.sendLocalPartialMD(descs, inc_conn_info, among, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Has the agent that listens there remove this one, in the background."""
        self.agent.invalidateLocalMD(ip_addr, port)
