"""What the Python package's calls cost the caller: the median of 15 rounds, in microseconds.

The transfers are from the agent to itself, so that little but the call is timed.
"""

import asyncio
import statistics
import time
import timeit
from typing import Any

import farcopy
import numpy as np

ROUNDS = 15
MANY = 100_000


def report(case: str, seconds: list[float]) -> None:
    print(f"{statistics.median(seconds) * 1e6:10.2f} us  {case}")


async def time_awaits(transfer: farcopy.Transfer, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        await transfer.post()
    return (time.perf_counter() - began) / count


def main() -> None:
    random = np.random.default_rng(0)
    source, target = np.arange(MANY), np.zeros(MANY, np.int64)
    agent = farcopy.Agent()
    here, there = agent.register(target).address, agent.register(source).address
    ours, theirs = (agent.create_list([(at, 8, 0, 8, MANY)]) for at in (here, there))
    order = random.permutation(MANY)
    table = np.stack([there + 8 * order, np.full(MANY, 8), np.zeros(MANY, np.int64)], axis=1)
    one = agent.make_transfer(farcopy.READ, ours, [1], theirs, [1])
    window = agent.create_group(0, 1, lambda own: [own]).allocate_window(8)
    names: dict[str, Any] = locals() | {"READ": farcopy.READ, "make": agent.make_transfer}
    names |= {"narrow": order.astype(np.int32), "listed": order.tolist(), "pick": order[:1]}
    names["rows"] = [tuple(row) for row in table.tolist()]

    cases = [
        ("numpy's own copy of 8 bytes, for scale", 20_000, "target[1:2] = source[1:2]"),
        ("test an ended transfer", 20_000, "one.test()"),
        ("post and wait, 8 bytes", 20_000, "one.post().wait()"),
        ("read, 8 bytes", 20_000, "agent.read([(here, 8)], None, [(there, 8)])"),
        ("make and release, 1 block", 20_000, "make(READ, ours, pick, theirs, pick)"),
        ("make and release, 100,000 int32", 50, "make(READ, ours, narrow, theirs, narrow)"),
        ("make and release, 100,000 int64", 50, "make(READ, ours, order, theirs, order)"),
        ("make and release, 100,000 in lists", 5, "make(READ, ours, listed, theirs, listed)"),
        ("create a list, 100,000 x 3 array", 5, "agent.create_list(table)"),
        ("create a list, 100,000 tuples", 5, "agent.create_list(rows)"),
        ("put and flush, 8 bytes", 20_000, "window.put(pick, 0); window.flush(0)"),
        ("fetch-and-add", 20_000, "window.fetch_and_op(1, 0)"),
    ]
    one.post().wait()
    for case, count, statement in cases:
        totals = timeit.repeat(statement, globals=names, number=count, repeat=ROUNDS)
        report(case, [total / count for total in totals])
    report("post and await, 8 bytes", [asyncio.run(time_awaits(one, 5000)) for _ in range(ROUNDS)])

    agent.make_transfer(farcopy.READ, ours, order, theirs, order).post().wait()
    if not np.array_equal(target, source):
        raise SystemExit("the bytes are wrong")


if __name__ == "__main__":
    main()
