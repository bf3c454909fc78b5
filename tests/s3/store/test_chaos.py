"""Threads of one agent read and write objects behind the faulty proxy, and stop their transfers at
random. FARCOPY_TEST_SEED fixes what each thread tries, though not how they interleave."""

import contextlib
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import farcopy
import numpy as np
from farcopy import READ, WRITE, Kind, Status
from proxy import spoil
from scenarios.tools import PATIENCE, noise, until
from scenes import MIB

MOVERS, KEYS, MOVES = 4, 3, 15
SLOT = 6 * MIB  # of a mover's memory, for each key: two parts

# What a mover does to its own transfer, and the cause with which that may end it.
BLOWS = {
    "none": Status.OK,
    "cancel": Status.CANCELLED,
    "deadline": Status.TIMEOUT,
    "deregister memory": Status.STALE,
    "deregister object": Status.STALE,
    "release": None,
}


class Mover:
    def __init__(self, scene, name):
        self.agent, self.bucket = scene.agent, scene.bucket
        self.random = random.Random(f"{os.environ.get('FARCOPY_TEST_SEED', 1)} {name}")
        self.objects = {f"{name}/{number}": None for number in range(KEYS)}  # what each holds
        self.stock = noise(2 * SLOT, self.random.getrandbits(32))
        self.memory = np.zeros(KEYS * SLOT, np.uint8)
        self.model = self.memory.copy()
        self.endings = Counter()

    def magnitude(self, most):
        return max(1, int(most ** self.random.random()))

    def move(self, operation, blocks, blow):
        """A block is a key, an offset there, one in the memory and a length. Gives their results,
        which are unknown after a release."""
        memory = self.agent.register(self.memory)
        stored = {key: self.agent.register_object(self.bucket, key) for key in self.objects}
        local = [(self.memory.ctypes.data + at, length) for _, _, at, length in blocks]
        remote = [(offset, length, stored[key].file) for key, offset, _, length in blocks]
        moment = self.magnitude(100_000) / 1e6
        deadline = moment if blow == "deadline" else None
        transfer = self.agent.create_transfer(
            operation, local, None, remote, remote_kind=Kind.OBJECT, deadline=deadline
        ).post()
        results = [Status.UNKNOWN_OUTCOME] * len(blocks)
        with contextlib.suppress(farcopy.Error):
            transfer.wait(moment)
            if blow == "cancel":
                transfer.cancel_async()
            elif blow.startswith("deregister"):
                (memory if blow.endswith("memory") else stored[blocks[0][0]]).deregister()
            assert blow == "release" or transfer.wait(4 * PATIENCE)
        if blow != "release":
            ending = transfer.describe()
            assert ending.cause in (Status.OK, BLOWS[blow]), (blow, ending.message)
            results = transfer.results()
            self.endings[ending.status] += 1
        transfer.release()
        for region in (memory, *stored.values()):
            region.deregister()
        return results

    def adopt(self, blocks):
        for _, _, at, length in blocks:
            self.model[at : at + length] = self.memory[at : at + length]
        assert np.array_equal(self.memory, self.model), "a byte landed outside its transfer"

    def read(self, blow):
        blocks, keys = [], [key for key, data in self.objects.items() if data]
        count = self.magnitude(100)
        room = len(self.memory) // count
        for number in range(count):
            size = len(self.objects[key := self.random.choice(keys)])
            length = self.magnitude(min(size, room))
            blocks.append((key, self.random.randint(0, size - length), number * room, length))
        for (key, offset, at, length), result in zip(blocks, self.move(READ, blocks, blow)):
            expected = self.objects[key][offset : offset + length]
            assert result != Status.OK or self.memory[at : at + length].tobytes() == expected
        self.adopt(blocks)

    def fetch(self, key):
        """Being a later request, this also waits for a write whose outcome is unknown."""
        (info,) = self.agent.query_objects(self.bucket, [key])
        whole = [(key, 0, 0, info.length)]
        assert self.move(READ, whole, "none") == [Status.OK]
        self.adopt(whole)
        return self.memory[: info.length].tobytes()

    def write(self, blow, count):
        blocks, written = [], {}
        for slot, key in enumerate(self.random.sample(list(self.objects), count)):
            size = SLOT if self.random.random() < 0.05 else self.magnitude(MIB)
            data = self.stock[self.random.randrange(SLOT) :][:size]
            self.memory[slot * SLOT :][:size], written[key] = data, data.tobytes()
            edges = sorted({0, size, *self.random.choices(range(size), k=self.magnitude(30) - 1)})
            blocks += [(key, a, slot * SLOT + a, b - a) for a, b in zip(edges, edges[1:])]
        self.random.shuffle(blocks)
        results = {
            (key, result) for (key, *_), result in zip(blocks, self.move(WRITE, blocks, blow))
        }
        assert len(results) == count, "the blocks of one object ended differently"

        # The source is the mover's again, whatever became of the write.
        for _, _, at, length in blocks:
            self.memory[at : at + length] ^= 0xFF
        self.adopt(blocks)
        for key, result in results:
            old, new = self.objects[key], written[key]
            allowed = {Status.OK: [new], Status.UNKNOWN_OUTCOME: [old, new]}.get(result, [old])
            self.objects[key] = self.fetch(key)
            right = self.objects[key] in allowed  # pytest would print megabytes
            assert right, f"{key} is wrong after '{blow}' and {result!r}"

    def run(self):
        self.write("none", KEYS)
        for _ in range(MOVES):
            blow = self.random.choice(list(BLOWS))
            if self.random.random() < 0.5:
                self.read(blow)
            else:
                self.write(blow, self.random.randint(1, KEYS))
        return self.endings


def test_the_promises_hold_in_chaos(store, proxy, scene):
    proxy.rule = spoil
    one = scene(s3_part_size="128k", s3_connections=8)
    movers = [Mover(one, f"mover{number}") for number in range(MOVERS)]
    with ThreadPoolExecutor(MOVERS) as threads:
        endings = sum(threads.map(Mover.run, movers), Counter())
    print({status.name: count for status, count in endings.items()})
    assert len(endings) > 1

    def parts_of(key):
        """An upload whose id was lost with an answer stays, but has none."""
        with contextlib.suppress(store.client.exceptions.NoSuchUpload):
            return sum(len(store.parts(key, each["UploadId"])) for each in store.uploads(key))

    for key, data in (entry for mover in movers for entry in mover.objects.items()):
        assert until(lambda key=key: parts_of(key) == 0)
        assert store.get(key) == data
