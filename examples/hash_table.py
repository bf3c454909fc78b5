"""Counts words in a hash table that is spread over all ranks, and checks it against a serial count.

    torchrun --nproc-per-node 4 examples/hash_table.py
    mpirun -n 4 -x FARCOPY_RENDEZVOUS=127.0.0.1:7100 python examples/hash_table.py

A rank claims a slot with compare-and-swap, and changes its record under that rank's lock. The
slot's owner takes no part in either.
"""

import argparse
import hashlib
import random
import struct
import sys

import farcopy

SLOT = struct.Struct("=qqq")  # the word's hash, or 0 if it is free; its count; its last position
RECORD = struct.Struct("=qq")
RECORD_OFFSET = 8

Counts = dict[int, tuple[int, int]]


def hash_of(word: str) -> int:
    """The same in every process, and never 0."""
    return int.from_bytes(hashlib.sha256(word.encode()).digest()[:7], "little") + 1


class Table:
    def __init__(self, window: farcopy.Window) -> None:
        self.window = window
        self.ranks = window.group.size
        self.slots_each = len(window.memory) // SLOT.size

    def claim(self, key: int) -> tuple[int, int]:
        """Gives the rank and the offset of the key's slot, which it takes if there is none."""
        slots = self.ranks * self.slots_each
        for probe in range(slots):
            rank, slot = divmod((key + probe) % slots, self.slots_each)
            if self.window.compare_and_swap(0, key, rank, slot * SLOT.size) in (0, key):
                return rank, slot * SLOT.size
        raise OverflowError("the table is full")

    def add(self, word: str, position: int) -> None:
        rank, offset = self.claim(hash_of(word))
        record = bytearray(RECORD.size)
        with self.window.locked(rank):
            self.window.get(record, rank, offset + RECORD_OFFSET)
            self.window.flush_local(rank)
            count, last = RECORD.unpack(record)
            changed = RECORD.pack(count + 1, max(last, position))
            self.window.put(changed, rank, offset + RECORD_OFFSET)

    def read_all(self) -> Counts:
        parts = [bytearray(self.slots_each * SLOT.size) for _ in range(self.ranks)]
        for rank, part in enumerate(parts):
            self.window.get(part, rank)
        self.window.flush()
        return {key: (count, last) for key, count, last in SLOT.iter_unpack(b"".join(parts)) if key}


def make_text(words: int, vocabulary: int) -> list[str]:
    """The same in every process. A few words are frequent, so the ranks contend for them."""
    weights = [1 / (place + 1) for place in range(vocabulary)]
    return random.Random(1).choices([f"word{n}" for n in range(vocabulary)], weights, k=words)


def count_serially(text: list[str]) -> Counts:
    counts: Counts = {}
    for position, word in enumerate(text):
        key = hash_of(word)
        counts[key] = (counts.get(key, (0, 0))[0] + 1, position)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--words", type=int, default=2000, help="in the text")
    parser.add_argument("--vocabulary", type=int, default=500, help="the most different words")
    arguments = parser.parse_args()
    if arguments.words < 0 or arguments.vocabulary < 1:
        parser.error("--words must be 0 or more, and --vocabulary 1 or more")
    text = make_text(arguments.words, arguments.vocabulary)

    with farcopy.Agent() as agent:
        world = agent.join_group()
        slots_each = 2 * arguments.vocabulary // world.size + 1
        with world.allocate_window(slots_each * SLOT.size) as window:
            table = Table(window)
            for position in range(world.rank, len(text), world.size):
                table.add(text[position], position)
            window.fence()
            counts = table.read_all()

        if counts != count_serially(text):
            print(f"WRONG: rank {world.rank} reads a table that differs from the serial result")
            return 1
        if world.rank == 0:
            print(
                f"{world.size} ranks counted {len(text)} words, {len(counts)} of them different. "
                "The table equals the serial result."
            )
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except farcopy.Error as error:
        sys.exit(f"hash_table: {error}")
