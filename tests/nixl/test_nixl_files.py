"""Blocks name a file by a descriptor's number, which the program may reuse."""

import os
import resource

from scenarios.tools import Side, finish


def write(side, rows):
    local = side.descs(*[(i * 8, 8) for i in range(len(rows))])
    remote = side.agent.get_xfer_descs(rows, "FILE")
    assert finish(side.agent, side.agent.initialize_xfer("WRITE", local, remote, "near")) == "DONE"


def test_a_number_that_returns_to_a_file_means_that_file(tmp_path):
    side = Side("near", backends=["POSIX"])
    with open(tmp_path / "a", "wb") as a, open(tmp_path / "b", "wb") as b, open(os.devnull) as slot:
        for file, length in ((a, 64), (b, 128), (a, 64)):
            os.dup2(file.fileno(), slot.fileno())
            side.agent.register_memory([(0, length, slot.fileno(), "")], "FILE")
        write(side, [(0, 8, slot.fileno())])
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [bytes(side.data[:8]), b""]


def test_a_pool_may_take_most_of_the_descriptors(tmp_path):
    side = Side("near", backends=["POSIX"])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 1010, limits[1]))
    numbers = []
    try:
        for name in range(900):
            numbers.append(os.open(tmp_path / str(name), os.O_RDWR | os.O_CREAT))
            side.agent.register_memory([(0, 8, numbers[-1], "")], "FILE")
        write(side, [(0, 8, number) for number in numbers])
        assert b"".join(os.pread(number, 9, 0) for number in numbers) == bytes(side.data[:7200])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for number in numbers:
            os.close(number)
