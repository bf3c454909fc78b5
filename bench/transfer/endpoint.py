"""One endpoint of a comparison: a process that runs the calls which compare.py sends it.

`NixlEnd` is the one script that runs on both farcopy and NVIDIA's wheel, and `MooncakeEnd` the one
for farcopy and Mooncake's.
"""

import ctypes
import os
import sys
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

POOL = 512 << 20
Picks = tuple[np.ndarray, np.ndarray]


class GpuMirror:
    """A copy of an array on the first GPU. The driver is all that it needs."""

    def __init__(self, array: np.ndarray) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.host, self.size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        self.address, context = ctypes.c_uint64(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self.address), self.size)
        self.call("cuMemcpyHtoD_v2", self.address, self.host, self.size)
        self.call("cuCtxSynchronize")

    def call(self, function: str, *arguments: Any) -> None:
        if error := getattr(self.driver, function)(*arguments):
            raise RuntimeError(f"{function} gave error {error}")

    def fetch(self) -> None:
        self.call("cuMemcpyDtoH_v2", self.host, self.address, self.size)


class End(ABC):
    """A pool in which no two words are alike. POOL_MEMORY=gpu puts it on the GPU."""

    def __init__(self, name: str) -> None:
        words = np.arange(POOL // 8, dtype=np.uint64)
        words += np.uint64(zlib.crc32(name.encode()) << 32)
        self.name = name
        self.pool = words.view(np.uint8)
        self.gpu = GpuMirror(self.pool) if os.environ.get("POOL_MEMORY") == "gpu" else None
        self.base = self.gpu.address.value if self.gpu else self.pool.ctypes.data
        self.random = np.random.default_rng(1)

    @abstractmethod
    def prepare(self, block: int, count: int, operation: str) -> Callable[[Picks], None]:
        """Gives a function that moves one set of blocks, with a new request."""

    def next_call(self, connection: Connection) -> Any:
        return connection.recv()

    def pick(self, block: int, count: int) -> Picks:
        draw = self.random.choice
        here, there = (draw(POOL // block, count, replace=False).astype(np.int32) for _ in "ab")
        return here, there

    def checksum(self, block: int, indices: np.ndarray) -> int:
        if self.gpu:
            self.gpu.fetch()
        return zlib.crc32(self.pool.reshape(-1, block)[indices].data)

    def processor_time(self) -> float:
        return time.process_time()

    def bandwidth(self, operation: str, block: int, count: int, seconds: float) -> dict[str, Any]:
        """A first I/O wakes the library, and tells how many fit into the time."""
        move = self.prepare(block, count, operation)
        picks = self.pick(block, count)
        began = time.perf_counter()
        move(picks)
        repeats = int(min(max(seconds / (time.perf_counter() - began), 2), 256))
        batches = [self.pick(block, count) for _ in range(repeats)]
        began, used = time.perf_counter(), time.process_time()
        for picks in batches:
            move(picks)
        elapsed = time.perf_counter() - began
        value = repeats * count * block / elapsed / 1e9
        cpu = (time.process_time() - used) / elapsed
        return {
            "value": value,
            "cpu": cpu,
            "busy": elapsed * (repeats + 1) / repeats,
            "picks": picks,
        }

    def latency(self, operation: str, block: int, rounds: int) -> dict[str, Any]:
        move = self.prepare(block, 1, operation)
        here, there = self.pick(block, rounds)
        batches = [(here[i : i + 1], there[i : i + 1]) for i in range(rounds)]
        began = time.perf_counter()
        for picks in batches:
            move(picks)
        return {"value": (time.perf_counter() - began) / rounds * 1e6, "picks": (here, there)}


class NixlEnd(End):
    def __init__(
        self, name: str, progress_thread: bool, polls: bool, parameters: dict[str, str]
    ) -> None:
        super().__init__(name)
        from nixl import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(progress_thread, backends=[]))
        self.agent.create_backend("UCX", parameters)
        self.memory = "VRAM" if self.gpu else "DRAM"
        self.agent.register_memory([(self.base, POOL, 0, "")], self.memory)
        self.polls = polls
        self.lists: dict[int, tuple[Any, Any]] = {}

    def library(self) -> str:
        return "farcopy" if "farcopy" in sys.modules else "nvidia"

    def next_call(self, connection: Connection) -> Any:
        while self.polls and not connection.poll():
            for _ in range(1000):
                self.agent.agent.getNotifs({})
        return connection.recv()

    def metadata(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.base

    def connect(self, blob: bytes, base: int) -> None:
        self.blob, self.remote_base = blob, base
        self.peer = self.agent.add_remote_agent(blob)

    def lists_of(self, block: int) -> tuple[Any, Any]:
        def prepare(name: Any, base: int) -> Any:
            rows = np.zeros((POOL // block, 3), np.uint64)
            rows[:, 0] = base + block * np.arange(len(rows))
            rows[:, 1] = block
            return self.agent.prep_xfer_dlist(name, rows, self.memory)

        if block not in self.lists:
            local = prepare("NIXL_INIT_AGENT", self.base)
            self.lists = {block: (local, prepare(self.peer, self.remote_base))}
        return self.lists[block]

    def finish(self, handle: Any, state: str) -> None:
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        self.agent.release_xfer_handle(handle)

    def prepare(self, block: int, count: int, operation: str) -> Callable[[Picks], None]:
        local, remote = self.lists_of(block)

        def move(picks: Picks) -> None:
            handle = self.agent.make_prepped_xfer(operation, local, picks[0], remote, picks[1])
            self.finish(handle, self.agent.transfer(handle))

        return move

    def posting(self, operation: str, block: int, count: int) -> dict[str, Any]:
        """Microseconds for which making and posting a transfer holds the caller."""
        local, remote = self.lists_of(block)
        picks = self.pick(block, count)
        began = time.perf_counter()
        handle = self.agent.make_prepped_xfer(operation, local, picks[0], remote, picks[1])
        state = self.agent.transfer(handle)
        held = time.perf_counter() - began
        self.finish(handle, state)
        return {"value": held * 1e6, "picks": picks}

    def burst(self, block: int, count: int, reads: int, figure: str) -> dict[str, Any]:
        """Posts equal reads together, and polls them all as an engine does."""
        local, remote = self.lists_of(block)
        picks = self.pick(block, count * reads)
        running = [
            self.agent.make_prepped_xfer("READ", local, here, remote, there)
            for here, there in zip(*(side.reshape(reads, count) for side in picks))
        ]
        ends: list[float] = []
        began = time.perf_counter()
        for handle in running:
            self.agent.transfer(handle)
        while running:
            time.sleep(0.0005)
            still = [each for each in running if self.agent.check_xfer_state(each) == "PROC"]
            ends += [time.perf_counter() - began] * (len(running) - len(still))
            running = still
        figures = {
            "% of the last": 100 * float(np.median(ends)) / ends[-1],
            "ms": 1e3 * ends[-1],
        }
        return {"value": figures[figure], "picks": picks}

    def ray_cycle(self, block: int, rounds: int) -> dict[str, Any]:
        """Microseconds to register, add the peer, read, remove the peer and deregister."""
        agent = self.agent
        self.lists = {}
        agent.remove_remote_agent(self.peer)
        # A buffer outside the pool, so that its registration is a real one.
        buffer = np.empty(block, np.uint8)
        here, there = self.pick(block, 1)
        source = [(self.remote_base + block * int(there[0]), block, 0)]
        began = time.perf_counter()
        for _ in range(rounds):
            registered = agent.register_memory([(buffer.ctypes.data, block, 0, "")], "DRAM")
            remote = agent.get_xfer_descs(source, "DRAM")
            agent.add_remote_agent(self.blob)
            handle = agent.initialize_xfer("READ", registered.trim(), remote, self.peer, b"UUID")
            self.finish(handle, agent.transfer(handle))
            agent.remove_remote_agent(self.peer)
            agent.deregister_memory(registered)
        elapsed = time.perf_counter() - began
        agent.add_remote_agent(self.blob)
        self.pool.reshape(-1, block)[here[0]] = buffer
        return {"value": elapsed / rounds * 1e6, "picks": (here, there)}

    def footprint(self) -> tuple[int, int]:
        """Open files and resident bytes, less the notifications that wait to be collected."""
        self.agent.get_new_notifs()
        ctypes.CDLL(None).malloc_trim(0)
        with open("/proc/self/statm") as sizes:
            resident = int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE")
        return len(os.listdir("/proc/self/fd")), resident


class MooncakeEnd(End):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("Mooncake's engine did not start")
        if self.engine.register_memory(self.base, POOL):
            raise RuntimeError("Mooncake did not register the pool")

    def library(self) -> str:
        return "farcopy" if "farcopy" in sys.modules else "mooncake"

    def metadata(self) -> tuple[str, int]:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def checksum(self, block: int, indices: np.ndarray) -> int:
        if self.name == "target" and "MC_TCP_PROTO" in os.environ:
            time.sleep(0.1)  # That protocol reports a write as done before it has landed.
        return super().checksum(block, indices)

    def connect(self, address: str, base: int) -> None:
        self.peer, self.remote_base = address, base

    def prepare(self, block: int, count: int, operation: str) -> Callable[[Picks], None]:
        call = getattr(self.engine, f"batch_transfer_sync_{operation.lower()}")
        lengths = [block] * count

        def move(picks: Picks) -> None:
            here = self.base + block * picks[0].astype(np.int64)
            there = self.remote_base + block * picks[1].astype(np.int64)
            if call(self.peer, here.tolist(), there.tolist(), lengths):
                raise RuntimeError("Mooncake's transfer failed")

        return move

    def threaded(self, operation: str, block: int, count: int, threads: int) -> dict[str, Any]:
        """GB/s of a batch for each of 32 layers, from a pool of threads, as SGLang sends them."""
        move = self.prepare(block, count, operation)
        picks = self.pick(block, 32 * count)
        layers = list(zip(*(side.reshape(32, count) for side in picks)))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(move, layers))
            began = time.perf_counter()
            list(pool.map(move, layers))
            elapsed = time.perf_counter() - began
        return {"value": 32 * count * block / elapsed / 1e9, "picks": picks}


class UcxEnd(End):
    """peer_ucx.c, which BENCH_UCX_END names, does the work."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.code = ctypes.CDLL(os.environ["BENCH_UCX_END"])
        self.code.ucs_status_string.restype = ctypes.c_char_p
        self.info = (ctypes.c_size_t * 4)()
        base, length = ctypes.c_void_p(self.base), ctypes.c_size_t(POOL)
        self.call("end_open", base, length, bool(self.gpu), self.info)

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.code, function)(*arguments):
            raise RuntimeError(f"{function}: {self.code.ucs_status_string(status).decode()}")

    def library(self) -> str:
        return "ucx"

    def next_call(self, connection: Connection) -> Any:
        while self.name == "target" and not connection.poll():
            self.call("end_serve")
        return connection.recv()

    def metadata(self) -> tuple[bytes, bytes, int]:
        return ctypes.string_at(*self.info[:2]), ctypes.string_at(*self.info[2:]), self.base

    def connect(self, address: bytes, key: bytes, base: int) -> None:
        self.call("end_connect", address, key, ctypes.c_uint64(base))

    def prepare(self, block: int, count: int, operation: str) -> Callable[[Picks], None]:
        size, number = ctypes.c_size_t(block), ctypes.c_size_t(count)

        def move(picks: Picks) -> None:
            here, there = (indices.ctypes for indices in picks)
            self.call("end_move", operation == "WRITE", size, here, there, number)

        return move


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    kind, arguments = connection.recv()
    end = {"nixl": NixlEnd, "mooncake": MooncakeEnd, "ucx": UcxEnd}[kind](*arguments)
    connection.send(end.library())
    while True:
        method, arguments = end.next_call(connection)
        connection.send(getattr(end, method)(*arguments))


if __name__ == "__main__":
    main()
