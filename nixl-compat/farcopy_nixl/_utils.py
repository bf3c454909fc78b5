"""Raw host memory, for examples and tests."""

import ctypes

from .logging import get_logger

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_libc = ctypes.CDLL(None)
_libc.malloc.argtypes = [ctypes.c_size_t]
_libc.malloc.restype = ctypes.c_void_p
_libc.free.argtypes = [ctypes.c_void_p]
_libc.free.restype = None
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def malloc_passthru(length: int, /) -> int:
    """The address of `length` bytes from malloc."""
    address = _libc.malloc(length)
    if not address:
        raise MemoryError(f"cannot allocate {length} bytes")
    return int(address)


def free_passthru(address: int, /) -> None:
    _libc.free(address)


def ba_buf(address: int, length: int, /) -> None:
    """Fills memory with the byte 0xba."""
    ctypes.memset(address, 0xBA, length)


def verify_transfer(first: int, second: int, length: int, /) -> None:
    """Logs an error if two ranges differ. As in NIXL, it does not raise."""
    if _libc.memcmp(first, second, length):
        get_logger("farcopy").error("the %d bytes at %#x and %#x differ", length, first, second)
