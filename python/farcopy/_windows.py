"""The parts of groups and windows that are shorter in Python."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._errors import MismatchError
from ._native import Window


def gather(allgather: Callable[[bytes], Iterable[Any]], own: bytes, size: int) -> bytes:
    """Calls the program's all-gather, and joins the parts once their lengths are right."""
    parts = [memoryview(part).tobytes() for part in allgather(own)]
    if len(parts) != size or any(len(part) != len(own) for part in parts):
        raise MismatchError(f"the all-gather must give {size} parts of {len(own)} bytes each")
    return b"".join(parts)


@contextlib.contextmanager
def locked(window: Window, rank: int, shared: bool) -> Iterator[None]:
    window.lock(rank, shared=shared)
    try:
        yield
    finally:
        window.unlock(rank)
