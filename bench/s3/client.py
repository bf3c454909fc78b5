"""One NIXL agent with an OBJ backend, of whichever library is there. Usage: client.py PARAMETERS

Each line of its input asks for a round, and it prints that round's seconds, the processor's seconds
and whether the bytes were right. A round registers the objects, moves them and deregisters them, as
the engines' storage backends do.
"""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

POOL_BYTES = 128 << 20


class Client:
    def __init__(self, parameters: dict[str, str]) -> None:
        self.agent = nixl_agent("bench", nixl_agent_config(backends=[]))
        self.agent.create_backend("OBJ", parameters)
        self.noise = np.frombuffer(np.random.default_rng(1).bytes(POOL_BYTES), np.uint8)
        self.source, self.stamped = self.noise.copy(), slice(0)
        self.target = np.ones(POOL_BYTES, np.uint8)
        pools = [(pool.ctypes.data, POOL_BYTES, 0, "") for pool in (self.source, self.target)]
        self.agent.register_memory(pools, "DRAM")
        self.next_id = 1

    def move(self, operation: str, size: int, numbers: range) -> None:
        agent, base = self.agent, (self.target if operation == "READ" else self.source).ctypes.data
        objects = [(0, size, self.next_id + i, f"{size}/{i}") for i in numbers]
        self.next_id += numbers.stop
        stored = agent.register_memory(objects, "OBJ")
        local = agent.get_xfer_descs([(base + i * size, size, 0) for i in numbers], "DRAM")
        handle = agent.initialize_xfer(operation, local, stored.trim(), "bench")
        state = agent.transfer(handle)
        while state == "PROC":
            time.sleep(50e-6)  # Spinning would take a processor from the server.
            state = agent.check_xfer_state(handle)
        handle.release()
        agent.deregister_memory(stored)

    def timed(self, work: Callable[[], object]) -> tuple[float, float]:
        began, used = time.perf_counter(), time.process_time()
        work()
        return time.perf_counter() - began, time.process_time() - used

    def run(
        self, operation: str, size: int, count: int, batch: int, stamp: int, checks: bool
    ) -> tuple[float, float, bool]:
        """Moves `count` objects, `batch` in a transfer. A write is checked by reading it back.

        Each object holds `stamp`, which tells one write's bytes from the last one's.
        """
        if operation == "QUERY":
            keys, found = [(0, 0, 0, f"{size}/{i}") for i in range(count)], []
            times = self.timed(lambda: found.extend(self.agent.query_memory(keys, "OBJ", "OBJ")))
            return *times, found == [{}] * count

        def work() -> None:
            for first in range(0, count, batch):
                self.move(operation, size, range(first, first + batch))

        used = slice(size * count)
        # Clients take part in different cases, so none may keep the stamps of another size.
        self.source[self.stamped] = self.noise[self.stamped]
        self.stamped = slice(1, size * count, size)
        self.source[self.stamped] = stamp
        if not checks:
            return *self.timed(work), True
        self.target[used] = 0
        times = self.timed(work)
        if operation == "WRITE":
            self.move("READ", size, range(count))
        return *times, np.array_equal(self.target[used], self.source[used])


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # NVIDIA's package logs to stdout.
    client = Client(json.loads(sys.argv[1]))
    print(json.dumps("farcopy" if "farcopy" in sys.modules else "nvidia"), file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(client.run(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
