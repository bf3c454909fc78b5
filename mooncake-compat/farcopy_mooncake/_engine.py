"""TransferEngine. As in Mooncake, a failure raises nothing: it is a result and a log line."""

import contextlib
import ctypes
import itertools
import time
import weakref
from typing import NoReturn, SupportsIndex

import farcopy
from farcopy.compat import Text, as_bytes, as_str

from . import _settings, _values
from ._batch import Batch, Blocks
from ._memory import Memory, NotRegisteredError, OverlapError
from ._peers import Peers
from ._settings import log
from ._unsupported import CURE
from ._values import Numbers, TransferNotify, column
from ._values import TransferOpcode as Opcode

# Mooncake's results.
_FAILED = -1
_TIMED_OUT = -2
_NOT_REGISTERED = -3
_OVERLAPPED = -7
_UNKNOWN_HOST = -101
_UNREACHABLE = -102

# Looking up or hashing a member of an enum takes longer than the rest of checking a call.
_READ, _WRITE = Opcode.Read, Opcode.Write


def _report(what: str, error: farcopy.Error, result: int = _FAILED) -> int:
    log.error("%s failed: %s", what, str(error))
    return result


def _transfer_with(session: Text) -> str:
    return f"a transfer with {as_str(session)!r}"


def _stop(listener: farcopy.Listener) -> None:
    with contextlib.suppress(farcopy.ForkedError):
        listener.release()
        listener.agent.release()


class _State:
    """What an engine has once it is initialized. Dropping it closes the ports and the memory."""

    def __init__(self, agent: farcopy.Agent, listener: farcopy.Listener) -> None:
        self.port = listener.port
        self.memory = Memory(agent)
        self.peers = Peers(agent)
        self.notifications = agent.queue()
        # The farcopy package closes its agents at exit, after threads that still use them.
        weakref.finalize(self, _stop, listener).atexit = False


class TransferEngine:
    """Moves bytes to and from the engines of other processes, which it knows by "host:port".

    Any thread may call any method. `transport_hint` and `location` are ignored.
    """

    TransferOpcode = Opcode

    def __init__(self) -> None:
        self._started: _State | None = None
        self._batches: dict[int, Batch] = {}
        self._batch_ids = itertools.count(1)

    @property
    def _state(self) -> _State:
        if not self._started:
            raise farcopy.ClosedError("the engine is not initialized")
        return self._started

    def initialize(
        self, local_hostname: Text, metadata_server: Text, protocol: Text, device_name: Text
    ) -> int:
        arguments = map(as_str, (local_hostname, metadata_server, protocol, device_name))
        try:
            self._started = _State(*_settings.start(*arguments))
        except farcopy.Error as error:
            return _report("initialize", error)
        return 0

    def initialize_ext(
        self,
        local_hostname: Text,
        metadata_server: Text,
        protocol: Text,
        device_name: Text,
        metadata_type: Text,
    ) -> int:
        """No metadata server is asked, so its type does not matter."""
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    def get_rpc_port(self) -> int:
        return self._started.port if self._started else 0

    def get_local_topology(self, device_name: Text | None = None) -> str:
        return _settings.topology(as_str(device_name or ""))

    def get_engine(self) -> NoReturn:
        raise NotImplementedError(
            "farcopy-mooncake has no C++ engine to share, so let Mooncake Store make its own: in"
            " SGLang set SGLANG_HICACHE_MOONCAKE_REUSE_TE=0, and in vLLM leave"
            f" reuse_pd_transfer_engine off. Otherwise {CURE}"
        )

    get_engine_ptr = get_engine

    # Memory

    def register_memory(
        self, buffer_addr: SupportsIndex, capacity: SupportsIndex, location: Text = "*"
    ) -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    def batch_register_memory(
        self, buffer_addresses: Numbers, capacities: Numbers, location: Text = "*"
    ) -> int:
        try:
            self._state.memory.register(column(buffer_addresses), column(capacities))
        except farcopy.Error as error:
            result = _OVERLAPPED if isinstance(error, OverlapError) else _FAILED
            return _report("registering", error, result)
        return 0

    def unregister_memory(self, buffer_addr: SupportsIndex) -> int:
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Numbers) -> int:
        try:
            self._state.memory.unregister(column(buffer_addresses))
        except farcopy.Error as error:
            result = _NOT_REGISTERED if isinstance(error, NotRegisteredError) else _FAILED
            return _report("unregistering", error, result)
        return 0

    def allocate_managed_buffer(self, length: SupportsIndex) -> int:
        """The address of registered host memory, or 0."""
        try:
            return self._state.memory.allocate(*column([length]))
        except farcopy.Error as error:
            return _report("allocate_managed_buffer", error, 0)

    def free_managed_buffer(self, buffer_addr: SupportsIndex, length: SupportsIndex) -> int:
        try:
            self._state.memory.free(*column([buffer_addr]))
        except farcopy.Error as error:
            return _report("free_managed_buffer", error)
        return 0

    def write_bytes_to_buffer(
        self, dest_address: SupportsIndex, src_ptr: Text, length: SupportsIndex
    ) -> int:
        source, (address, count) = as_bytes(src_ptr), column([dest_address, length])
        if count > len(source):
            error = farcopy.RangeError(f"{count} bytes are more than the {len(source)} given")
            return _report("write_bytes_to_buffer", error)
        ctypes.memmove(address, source, count)
        return 0

    def read_bytes_from_buffer(self, source_address: SupportsIndex, length: SupportsIndex) -> bytes:
        address, count = column([source_address, length])
        return (ctypes.c_char * count).from_address(address).raw

    # Peers

    def send_probe(self, peer_server_name: Text) -> int:
        """Gives 0 if an engine with the same token answers there."""
        session = as_str(peer_server_name)
        try:
            self._state.peers.fetch(session, time.monotonic())
        except farcopy.Error as error:
            result = _UNKNOWN_HOST if isinstance(error, farcopy.NotFoundError) else _UNREACHABLE
            return _report(f"probing {session!r}", error, result)
        return 0

    def warmup_efa_segment(self, segment_name: Text) -> int:
        return _FAILED if self.send_probe(segment_name) else 0

    def get_first_buffer_address(self, segment_name: Text) -> int:
        """The address of the peer's oldest region, or 0."""
        session = as_str(segment_name)
        try:
            regions = self._state.peers.fetch(session, time.monotonic()).peer.regions()
        except farcopy.Error as error:
            return _report(f"asking {session!r} for its first buffer", error, 0)
        return regions[0].address if regions else 0

    def get_notifies(self) -> list[TransferNotify]:
        try:
            return [_values.unpack(each.message) for each in self._state.notifications.wait(0)]
        except farcopy.Error as error:
            _report("get_notifies", error)
            return []

    # Transfers that are waited for. Success means that the bytes are visible at the target.

    def _batch(
        self,
        session: Text,
        local: Numbers,
        remote: Numbers,
        lengths: Numbers,
        opcode: Opcode,
        notify: TransferNotify | None = None,
        stream: int | None = None,
    ) -> Batch:
        if opcode is not _READ and opcode is not _WRITE:
            raise TypeError(f"opcode must be a TransferOpcode, not {opcode!r}")
        blocks = Blocks(column(local), column(remote), column(lengths))
        operation = farcopy.READ if opcode is _READ else farcopy.WRITE
        state, message = self._state, _values.pack(notify)
        return Batch(state.memory, state.peers, as_str(session), operation, blocks, message, stream)

    def batch_transfer_sync(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: Opcode,
        notify: TransferNotify | None = None,
        transport_hint: Text = "",
    ) -> int:
        columns = (buffers, peer_buffer_addresses, lengths)
        try:
            self._batch(target_hostname, *columns, opcode, notify).run()
        except farcopy.Error as error:
            return _report(_transfer_with(target_hostname), error)
        return 0

    def transfer_sync(
        self,
        target_hostname: Text,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        opcode: Opcode,
        notify: TransferNotify | None = None,
        transport_hint: Text = "",
    ) -> int:
        columns = ([buffer], [peer_buffer_address], [length])
        return self.batch_transfer_sync(target_hostname, *columns, opcode, notify)

    def transfer_sync_read(
        self,
        target_hostname: Text,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        transport_hint: Text = "",
    ) -> int:
        columns = ([buffer], [peer_buffer_address], [length])
        return self.batch_transfer_sync(target_hostname, *columns, _READ)

    def transfer_sync_write(
        self,
        target_hostname: Text,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        transport_hint: Text = "",
    ) -> int:
        columns = ([buffer], [peer_buffer_address], [length])
        return self.batch_transfer_sync(target_hostname, *columns, _WRITE)

    def batch_transfer_sync_read(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: Text = "",
    ) -> int:
        columns = (buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_sync(target_hostname, *columns, _READ)

    def batch_transfer_sync_write(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: Text = "",
    ) -> int:
        columns = (buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_sync(target_hostname, *columns, _WRITE)

    # vLLM passes NumPy arrays to an engine that has these names.
    batch_transfer_sync_read_arrays = batch_transfer_sync_read
    batch_transfer_sync_write_arrays = batch_transfer_sync_write

    # Transfers in the background. Their id is 0 after a failure, and is spent once it has ended.

    def batch_transfer_async(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: Opcode,
        transport_hint: Text = "",
    ) -> int:
        try:
            batch = self._batch(target_hostname, buffers, peer_buffer_addresses, lengths, opcode)
            batch.start()
        except farcopy.Error as error:
            return _report(_transfer_with(target_hostname), error, 0)
        batch_id = next(self._batch_ids)
        self._batches[batch_id] = batch
        return batch_id

    def batch_transfer_async_read(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: Text = "",
    ) -> int:
        columns = (buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_async(target_hostname, *columns, _READ)

    def batch_transfer_async_write(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: Text = "",
    ) -> int:
        columns = (buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_async(target_hostname, *columns, _WRITE)

    def transfer_submit_write(
        self,
        target_hostname: Text,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        transport_hint: Text = "",
    ) -> int:
        columns = ([buffer], [peer_buffer_address], [length])
        return self.batch_transfer_async(target_hostname, *columns, _WRITE)

    def transfer_check_status(self, batch_id: SupportsIndex) -> int:
        """Gives 0 while it runs, and then once 1 if it is done, -2 if it timed out, or else -1."""
        return self._collect(column([batch_id])[0], waits=False)

    def get_batch_transfer_status(self, batch_ids: Numbers) -> int:
        """Waits until all have ended, and gives 0 if all are done."""
        outcomes = {self._collect(each, waits=True) for each in dict.fromkeys(column(batch_ids))}
        return 0 if outcomes <= {1} else _FAILED

    def _collect(self, batch_id: int, waits: bool) -> int:
        # The batch is out of the table meanwhile, since only one thread at a time may drive it.
        if not (batch := self._batches.pop(batch_id, None)):
            unknown = farcopy.NotFoundError("it is unknown, spent, or awaited by another thread")
            return _report(f"asking for the status of batch {batch_id}", unknown)
        running = False
        try:
            running = not batch.wait(None if waits else 0)
        except farcopy.Error as error:
            result = _TIMED_OUT if error.cause == farcopy.Status.TIMEOUT else _FAILED
            return _report(_transfer_with(batch.session), error, result)
        finally:
            if running:
                self._batches[batch_id] = batch
            else:
                batch.release()
        return 0 if running else 1

    # Transfers in the order of a CUDA stream. Each waits for the stream and then for its bytes, so
    # work that is queued after the call sees them. They have no result, and so raise RuntimeError.

    def _on_cuda(
        self,
        session: Text,
        columns: tuple[Numbers, Numbers, Numbers],
        opcode: Opcode,
        stream: SupportsIndex,
    ) -> None:
        try:
            self._batch(session, *columns, opcode, None, *column([stream])).run()
        except farcopy.Error as error:
            raise RuntimeError(f"{_transfer_with(session)} failed: {error}") from error

    def transfer_read_on_cuda(
        self,
        target_hostname: Text,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        stream_ptr: SupportsIndex = 0,
        transport_hint: Text = "",
    ) -> None:
        columns = ([buffer], [peer_buffer_address], [length])
        self._on_cuda(target_hostname, columns, _READ, stream_ptr)

    def transfer_write_on_cuda(
        self,
        target_hostname: Text,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        stream_ptr: SupportsIndex = 0,
        transport_hint: Text = "",
    ) -> None:
        columns = ([buffer], [peer_buffer_address], [length])
        self._on_cuda(target_hostname, columns, _WRITE, stream_ptr)

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: SupportsIndex = 0,
        transport_hint: Text = "",
    ) -> None:
        columns = (buffers, peer_buffer_addresses, lengths)
        self._on_cuda(target_hostname, columns, _READ, stream_ptr)

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: Text,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: SupportsIndex = 0,
        transport_hint: Text = "",
    ) -> None:
        columns = (buffers, peer_buffer_addresses, lengths)
        self._on_cuda(target_hostname, columns, _WRITE, stream_ptr)
