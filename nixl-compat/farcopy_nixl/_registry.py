"""What is registered with one farcopy agent. NIXL names a registration by its range."""

import contextlib
import fcntl
import os
import re
import struct
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import farcopy
import numpy as np
from farcopy import Kind

from ._constants import DRAM_SEG, FILE_SEG, OBJ_SEG, VRAM_SEG, nixl_mem_t
from ._descriptors import nixlRegDList
from ._errors import nixlBackendError, nixlNotFoundError, translate
from ._objects import Objects

# Like UCX, DRAM finds out for itself when an address is on a GPU.
KINDS = {DRAM_SEG: Kind.MEMORY, VRAM_SEG: Kind.GPU, FILE_SEG: Kind.FILE, OBJ_SEG: Kind.OBJECT}

_MODE_AND_PATH = re.compile(rb"(ro|rw)((?:,(?:create|direct|sync|noatime))*):(.+)", re.DOTALL)

_ROW = struct.Struct("3Q")
_ROW_TYPE = np.dtype((np.void, _ROW.size))

_Key = tuple[nixl_mem_t, int, int, int]
_OpenFile = tuple[int, int, int]  # the device, the inode and the flags behind a descriptor


@dataclass(slots=True)
class _Entry:
    """A range of a file. Repeats share a region, so that undoing one leaves the others good."""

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


def _not_registered(address: int, length: int) -> nixlNotFoundError:
    return nixlNotFoundError(f"{length} bytes at {address:#x} are not a registration")


class _Memory:
    """The ranges of one type of memory. Repeats share a region, and an empty range has none.

    Clients register thousands of views in a call, so a range is named by the bytes of its row, and
    a list of new ranges runs no Python code for each.
    """

    def __init__(self, agent: farcopy.Agent, kind: Kind) -> None:
        self._agent = agent
        self._kind = kind
        self._counts: Counter[bytes] = Counter()
        self._regions: dict[bytes, farcopy.Region] = {}

    @staticmethod
    def _names(descs: nixlRegDList) -> list[bytes]:
        names: list[bytes] = np.frombuffer(descs._numbers, _ROW_TYPE).tolist()
        return names

    def add(self, descs: nixlRegDList) -> None:
        names = fresh = self._names(descs)
        before = len(self._counts)
        self._counts.update(names)  # first, so that a finalizer cannot close a region under us
        try:
            rows: Any
            if len(self._counts) - before == len(names) and all(descs._numbers[1::3]):
                rows = descs._rows()
            else:
                unknown = (name for name in dict.fromkeys(names) if name not in self._regions)
                fresh = [name for name in unknown if _ROW.unpack(name)[1]]
                rows = list(map(_ROW.unpack, fresh))
            self._regions.update(zip(fresh, self._agent.register_blocks(rows, kind=self._kind)))
        except BaseException:
            self.remove(descs)
            raise

    def remove(self, descs: nixlRegDList) -> bool:
        counts, wanted = self._counts, Counter(self._names(descs))
        if wanted.items() <= counts.items():
            last = list(wanted)
        elif all(counts[name] >= times for name, times in wanted.items()):
            counts.subtract(wanted)
            last = [name for name in wanted if not counts[name]]
        else:
            return False
        list(map(counts.pop, last))
        self._agent.deregister(filter(None, map(self._regions.pop, last, repeat(None))))
        return True

    def regions(self, descs: nixlRegDList) -> list[farcopy.Region]:
        names = self._names(descs)
        for name in names:
            if name not in self._counts:
                raise _not_registered(*_ROW.unpack(name)[:2])
        return [self._regions[name] for name in names if name in self._regions]


class Registry:
    def __init__(self, agent: farcopy.Agent, bucket: farcopy.Bucket | None = None) -> None:
        self.agent = agent
        self.objects = Objects(agent, bucket) if bucket else None
        agent.follows_streams = False  # NIXL leaves that to its callers, who count on the overlap
        # The caller may free its memory once the agent is gone, so no transfer outlasts that.
        weakref.finalize(self, agent.release).atexit = False
        self._memory = {kind: _Memory(agent, KINDS[kind]) for kind in (DRAM_SEG, VRAM_SEG)}
        self._entries: dict[_Key, _Entry] = {}
        self._path_ids: set[int] = set()
        self._meanings: dict[int, _OpenFile | None] = {}  # by descriptor, as last registered
        # Reentrant, because clients deregister in finalizers, which run at any point.
        self._lock = threading.RLock()

    def add(self, descs: nixlRegDList) -> None:
        """Registers all of the ranges, or none."""
        with self._lock:
            try:
                if descs._type is FILE_SEG:
                    self._add_files(descs)
                elif self.objects and descs._type is OBJ_SEG:
                    self.objects.add(descs)
                else:
                    self._memory[descs._type].add(descs)
            except farcopy.Error as error:
                raise translate(error, nixlBackendError) from error

    def _add_files(self, descs: nixlRegDList) -> None:
        keys = _keys(descs)
        added = 0
        try:
            for key, text in zip(keys, descs._texts):
                entry = self._entries.setdefault(key, _Entry())
                entry.count += 1  # first, so that a finalizer cannot close it under us
                added += 1
                self._add_file(entry, key, text)
        except BaseException:
            self._drop(keys[:added])
            raise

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
        if self.objects and descs._type is OBJ_SEG:
            return self.objects.remove(descs)
        with self._lock:
            if descs._type is not FILE_SEG:
                return self._memory[descs._type].remove(descs)
            keys = _keys(descs)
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
            if memory := self._memory.get(descs._type):
                return self.agent.metadata(memory.regions(descs))
            try:
                entries = [self._entries[key] for key in _keys(descs)]
            except KeyError as error:
                raise _not_registered(*error.args[0][1:3]) from None
            return self.agent.metadata([region for entry in entries for region in entry.regions])
