"""Objects in processes of their own, and the row that a group reports."""

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Row(NamedTuple):
    case: str
    value: float
    unit: str
    baseline: str
    baseline_value: float
    verified: bool


def _serve(pipe: Connection, kind: type, number: int) -> None:
    worker = kind(number)
    pipe.send(None)
    while call := pipe.recv():
        pipe.send(getattr(worker, call[0])(*call[1:]))


class Worker:
    def __init__(self, kind: type, number: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, kind, number), daemon=True)
        self.process.start()
        theirs.close()


def call(workers: Sequence[Worker], *method_and_arguments: Any) -> list[Any]:
    """Has all run a method at the same time."""
    for worker in workers:
        worker.pipe.send(method_and_arguments)
    return [worker.pipe.recv() for worker in workers]


@contextlib.contextmanager
def start(kind: type, count: int) -> Iterator[list[Worker]]:
    """Makes `kind(number)` in each of `count` processes."""
    workers = [Worker(kind, number) for number in range(count)]
    try:
        for worker in workers:
            worker.pipe.recv()
        yield workers
        for worker in workers:
            worker.pipe.send(None)
        for worker in workers:
            worker.process.join(30)
    finally:
        for worker in workers:
            worker.process.kill()
