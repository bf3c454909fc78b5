"""An engine's memory: regions that never overlap, and are known by their first address."""

import bisect
import mmap
import threading
from collections.abc import Iterator, Sequence

import farcopy

Regions = Sequence[farcopy.RegionInfo]
"""In the order of their addresses."""

# Freed buffers stay registered up to this sum, since peers must fetch each new region.
_MOST_SPARE_BYTES = 256 << 20


class OverlapError(farcopy.InvalidError):
    pass


class NotRegisteredError(farcopy.NotFoundError):
    pass


def pieces(
    regions: Regions, address: int, length: int
) -> Iterator[tuple[int, int, farcopy.RegionInfo | None]]:
    """Cuts a range at the regions' edges, into addresses and lengths, each with its region."""
    end = address + length
    index = max(bisect.bisect_left(regions, (address + 1,)) - 1, 0)
    while address < end:
        region = regions[index] if index < len(regions) else None
        if region and region.address <= address:
            stop = min(end, region.address + region.length)
            index += 1
        else:
            stop, region = min(end, region.address) if region else end, None
        if stop > address:
            yield address, stop - address, region
            address = stop


class Memory:
    def __init__(self, agent: farcopy.Agent) -> None:
        self.lock = threading.RLock()
        self.regions: list[farcopy.RegionInfo] = []
        self._agent = agent
        self._handles: dict[int, farcopy.Region] = {}
        self._buffers: dict[int, mmap.mmap] = {}  # that the program holds
        self._spares: dict[int, list[mmap.mmap]] = {}  # by size
        self._spare_bytes = 0

    def register(self, addresses: Sequence[int], lengths: Sequence[int]) -> None:
        """Registers all of them, or none."""
        if len(addresses) != len(lengths):
            raise farcopy.MismatchError(f"{len(addresses)} addresses have {len(lengths)} lengths")
        blocks = list(zip(addresses, lengths))
        if 0 in lengths:
            raise farcopy.InvalidError(f"the region at {addresses[lengths.index(0)]:#x} is empty")
        with self.lock:
            end = 0
            for address, length in sorted(blocks):
                if address < end or any(p[2] for p in pieces(self.regions, address, length)):
                    raise OverlapError(f"{length} bytes at {address:#x} overlap another region")
                end = address + length
            made = self._agent.register_blocks(blocks)
            self._handles.update(zip(addresses, made))
            for region in sorted(each.describe() for each in made):
                bisect.insort(self.regions, region)

    def unregister(self, addresses: Sequence[int]) -> None:
        """On return no transfer will write to any of them, even if one was no region."""
        with self.lock:
            handles = [self._handles.pop(address, None) for address in addresses]
            known = [address for address, handle in zip(addresses, handles) if handle]
            for address in sorted(known, reverse=True):
                del self.regions[bisect.bisect_left(self.regions, (address,))]
            self._agent.deregister(filter(None, handles))
        if None in handles:
            raise NotRegisteredError(f"no region begins at {addresses[handles.index(None)]:#x}")

    def allocate(self, length: int) -> int:
        size = max(1 << (length - 1).bit_length(), mmap.PAGESIZE)
        if size > _MOST_SPARE_BYTES:
            size = length
        with self.lock:
            if spares := self._spares.get(size):
                buffer = spares.pop()
                self._spare_bytes -= size
            else:
                try:
                    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                except (OSError, OverflowError) as error:
                    raise farcopy.NoMemoryError(f"cannot map {size} bytes: {error}") from None
            address, _ = farcopy.block_of(buffer)
            if address not in self._handles:
                self.register([address], [size])
            self._buffers[address] = buffer
        return address

    def free(self, address: int) -> None:
        with self.lock:
            if address not in self._buffers:
                raise farcopy.NotFoundError(f"no managed buffer begins at {address:#x}")
            buffer = self._buffers.pop(address)
            if self._spare_bytes + len(buffer) <= _MOST_SPARE_BYTES:
                self._spares.setdefault(len(buffer), []).append(buffer)
                self._spare_bytes += len(buffer)
            elif address in self._handles:
                self.unregister([address])
