"""What the scenarios and the tests share. It works on Mooncake's own engine too."""

import ctypes
import mmap
import multiprocessing
import os
from pathlib import Path

import numpy as np
from scenarios.tools import PATIENCE, Stoppable, noise

SIZE = 1 << 16


def library():
    """Whose engine this process has loaded, from its mappings."""
    import mooncake.engine  # noqa: F401

    mapped = Path("/proc/self/maps").read_text()
    marks = {"original": "/mooncake/engine.", "farcopy": "/farcopy/_native"}
    return "+".join(name for name, mark in marks.items() if mark in mapped)


class Side:
    """An engine and an array of noise. `regions` are offsets and lengths, by default all of it."""

    def __init__(self, seed, size=SIZE, regions=None, name="127.0.0.1", server="P2PHANDSHAKE"):
        from mooncake.engine import TransferEngine

        self.data = noise(size, seed)
        self.base = self.data.ctypes.data
        self.engine = TransferEngine()
        assert self.engine.initialize(name, server, "rdma", "") == 0
        self.port = self.engine.get_rpc_port()
        self.session = f"127.0.0.1:{self.port}"
        for offset, length in [(0, size)] if regions is None else regions:
            assert self.register(offset, length) == 0

    def register(self, offset, length):
        return self.engine.register_memory(self.base + offset, length)

    def unregister(self, offset):
        return self.engine.unregister_memory(self.base + offset)

    def bytes(self):
        return self.data.tobytes()

    def blocks(self, other, *blocks):
        """The arguments of a batch between the same offsets of both arrays."""
        local, remote = ([side.base + at for at, _ in blocks] for side in (self, other))
        return other.session, local, remote, [length for _, length in blocks]

    def transfer(self, method, *arguments):
        return getattr(self.engine, method)(*arguments)

    def write(self, other, *blocks):
        return self.engine.batch_transfer_sync_write(*self.blocks(other, *blocks))

    def read(self, other, *blocks):
        return self.engine.batch_transfer_sync_read(*self.blocks(other, *blocks))


def patched(target, source, *blocks):
    """The bytes of `target` after those blocks of `source` have landed in it."""
    result = bytearray(target)
    for at, length in blocks:
        result[at : at + length] = source[at : at + length]
    return bytes(result)


def _serve(pipe, kind, variables, address, arguments, keywords):
    os.environ.clear()
    os.environ.update(variables)
    side = kind(*arguments, **keywords, **({"regions": []} if address else {}))
    if address:
        _move_to(side, address)
    pipe.send((side.base, side.port, side.session))
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(side, method)(*arguments))


def _move_to(side, address):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    size, fixed_noreplace = side.data.size, 0x100000
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed_noreplace
    place = (ctypes.c_void_p(address), ctypes.c_size_t(size))
    assert libc.mmap(*place, 3, flags, -1, ctypes.c_long(0)) == address
    moved = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
    moved[:] = side.data
    side.data, side.base = moved, address
    assert side.register(0, size) == 0


class Apart(Stoppable):
    """A Side in another process, whose array lies at `address` if that is given."""

    def __init__(self, *arguments, kind=Side, address=None, variables=(), **keywords):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["numpy.random", "pytest"])
        self.pipe, theirs = context.Pipe()
        given = (theirs, kind, {**os.environ, **dict(variables)}, address, arguments, keywords)
        self.process = context.Process(target=_serve, args=given, daemon=True)
        self.process.start()
        theirs.close()
        self.base, self.port, self.session = self._result()

    def _result(self):
        assert self.pipe.poll(2 * PATIENCE)
        return self.pipe.recv()

    def __getattr__(self, method):
        def call(*arguments):
            self.pipe.send((method, arguments))
            return self._result()

        return call
