"""What is registered with one farcopy agent. NIXL names a registration by its range."""

import contextlib
import fcntl
import os
import re
import threading
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import farcopy
import numpy as np
from farcopy import Kind

from ._constants import DRAM_SEG, FILE_SEG, VRAM_SEG, nixl_mem_t
from ._descriptors import nixlRegDList
from ._errors import nixlBackendError, nixlNotFoundError, translate

# Like UCX, DRAM finds out for itself when an address is on a GPU.
KINDS = {DRAM_SEG: Kind.MEMORY, VRAM_SEG: Kind.GPU, FILE_SEG: Kind.FILE}

_MODE_AND_PATH = re.compile(rb"(ro|rw)((?:,(?:create|direct|sync|noatime))*):(.+)", re.DOTALL)

_Key = tuple[nixl_mem_t, int, int, int]
_OpenFile = tuple[int, int, int]  # the device, the inode and the flags behind a descriptor


@dataclass(slots=True)
class _Entry:
    """Repeats share a region, so that undoing one leaves the others' keys good."""

    count: int = 0
    regions: list[farcopy.Region] = field(default_factory=list)
    file: _OpenFile | None = None
    by_path: bool = False


def _keys(descs: nixlRegDList) -> list[_Key]:
    numbers = iter(descs._numbers)
    return list(zip(repeat(descs._type), numbers, numbers, numbers))


def with_empty_blocks_moved(rows: np.ndarray) -> np.ndarray | None:
    """Puts empty blocks where a full one is, since an empty registration has no region."""
    empty = rows[:, 1] == 0
    if not empty.any() or empty.all():
        return None
    moved = rows.copy()
    moved[empty, 0], moved[empty, 2] = rows[~empty][0, [0, 2]]
    return moved


class Registry:
    def __init__(self, agent: farcopy.Agent) -> None:
        self.agent = agent
        self._entries: dict[_Key, _Entry] = {}
        self._path_ids: set[int] = set()
        self._meanings: dict[int, _OpenFile | None] = {}  # by descriptor, as last registered
        # Reentrant, because clients deregister in finalizers, which run at any point.
        self._lock = threading.RLock()

    def add(self, descs: nixlRegDList) -> None:
        """Registers all of the ranges, or none."""
        keys = _keys(descs)
        added = 0
        with self._lock:
            try:
                for key, text in zip(keys, descs._texts):
                    self._add_one(key, text)
                    added += 1
            except BaseException as error:
                self._drop(keys[:added])
                if isinstance(error, farcopy.Error):
                    raise translate(error, nixlBackendError) from error
                raise

    def _add_one(self, key: _Key, text: bytes) -> None:
        kind, address, length, _ = key
        entry = self._entries.get(key) or _Entry()
        entry.count += 1  # first, so that a finalizer cannot close it under us
        try:
            if kind is FILE_SEG:
                self._add_file(entry, key, text)
            elif length and not entry.regions:
                entry.regions.append(self.agent.register(address, length, kind=KINDS[kind]))
        except BaseException:
            entry.count -= 1
            raise
        self._entries[key] = entry

    def _add_file(self, entry: _Entry, key: _Key, text: bytes) -> None:
        _, offset, length, number = key
        options: dict[str, Any] = {"offset": offset, "length": length or None, "id": number}
        if match := _MODE_AND_PATH.fullmatch(text):
            if number in self._path_ids:
                raise nixlBackendError(f"the id {number} already stands for a path")
            mode, flags, path = match.groups()
            options.update(dict.fromkeys(flags.decode().split(",")[1:], True))
            entry.regions.append(self.agent.open_file(path, read_only=mode == b"ro", **options))
            entry.by_path, entry.file = True, None
            self._path_ids.add(number)
            return

        # A descriptor's number may have come to mean another file since it was last registered.
        file = None
        with contextlib.suppress(OSError, OverflowError):
            status = os.fstat(number)
            file = (status.st_dev, status.st_ino, fcntl.fcntl(number, fcntl.F_GETFL))
        # A block resolves to the newest region, so one from before the last change will not do.
        meaning = self._meanings.get(number)
        if meaning is not None and meaning == file:
            file = meaning
        if file is None or file is not entry.file:
            entry.regions.append(self.agent.register_file(number, **options))
            entry.file = self._meanings[number] = file

    def remove(self, descs: nixlRegDList) -> bool:
        """Deregisters all of the ranges, or none if one is not registered."""
        keys = _keys(descs)
        with self._lock:
            wanted: dict[_Key, int] = {}
            for key in keys:
                times = wanted[key] = wanted.get(key, 0) + 1
                if key not in self._entries or self._entries[key].count < times:
                    return False
            self._drop(keys)
        return True

    def _drop(self, keys: list[_Key]) -> None:
        for key in keys:
            entry = self._entries[key]
            entry.count -= 1
            if entry.count:
                continue
            del self._entries[key]
            if entry.by_path:
                self._path_ids.remove(key[3])
            for region in entry.regions:
                region.deregister()

    def metadata(self, descs: nixlRegDList) -> bytes:
        """A blob with these registrations alone."""
        with self._lock:
            try:
                entries = [self._entries[key] for key in _keys(descs)]
            except KeyError as error:
                _, address, length, _ = error.args[0]
                raise nixlNotFoundError(
                    f"{length} bytes at {address:#x} are not a registration"
                ) from None
            return self.agent.metadata([region for entry in entries for region in entry.regions])
