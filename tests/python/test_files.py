import fcntl
import os
import stat
import struct

import farcopy
import numpy as np
import pytest
from farcopy import READ, WRITE, Kind, Status
from others import pattern


def test_blocks_go_to_a_file_and_back(agent, tmp_path):
    source = pattern(64 * 4096).reshape(64, 4096)
    target = np.zeros_like(source)
    order = np.random.default_rng(0).permutation(64)
    file = agent.open_file(tmp_path / "cache", create=True, length=source.nbytes)
    slots = agent.create_list([(0, 4096, file.file, 4096, 64)], kind=Kind.FILE)
    for operation, memory in ((WRITE, source), (READ, target)):
        rows = agent.create_list([(agent.register(memory).address, 4096, 0, 4096, 64)])
        transfer = agent.make_transfer(operation, rows, order, slots, None, durable=True)
        assert transfer.post().wait()
        assert transfer.describe().path == "file"
    assert (tmp_path / "cache").read_bytes() == source[order].tobytes()
    assert np.array_equal(target, source)


def test_a_range_of_an_open_file_is_a_block(agent, tmp_path):
    (tmp_path / "text").write_bytes(b"0123456789")
    with open(tmp_path / "text", "rb") as opened:
        file = agent.register_file(opened, offset=2, length=4, id=0)
    assert (file.file, file.describe().kind, file.describe().read_only) == (0, Kind.FILE, True)
    memory = bytearray(4)
    local = agent.register(memory)
    agent.read(local, None, file)
    assert memory == b"2345"
    with pytest.raises(farcopy.PermissionDeniedError):
        agent.write(local, None, file)
    with pytest.raises(farcopy.InvalidError, match="remote side"):
        agent.read(file, None, local)


def test_files_registered_in_a_loop_stay_apart(agent, tmp_path):
    files = []
    for name in "abc":
        (tmp_path / name).write_text(name)
        with open(tmp_path / name, "r+b") as opened:
            files.append(agent.register_file(opened, length=1))
            number = opened.fileno()
    memory = bytearray(1)
    local = agent.register(memory)
    for name, file in zip("abc", files):
        agent.read(local, None, file)
        assert memory.decode() == name
        memory[:] = memory.upper()
        agent.write(local, None, [(0, 1, file.file)], remote_kind=Kind.FILE)
    with pytest.raises(farcopy.InvalidError, match="several files"):
        agent.write(local, None, [(0, 1, number)], remote_kind=Kind.FILE)
    assert [(tmp_path / name).read_text() for name in "abc"] == list("ABC")


def test_a_new_file_is_private_unless_a_mode_is_given(agent, tmp_path):
    mask = os.umask(0o022)
    try:
        agent.open_file(tmp_path / "spill", create=True)
        agent.open_file(tmp_path / "shared", create=True, mode=0o660)
    finally:
        os.umask(mask)
    assert stat.S_IMODE((tmp_path / "spill").stat().st_mode) == 0o600
    assert stat.S_IMODE((tmp_path / "shared").stat().st_mode) == 0o640
    for mode in (0, 644, 1 << 32 | 0o644):
        with pytest.raises(farcopy.InvalidError, match="mode"):
            agent.open_file(tmp_path / "odd", create=True, mode=mode)
    assert not (tmp_path / "odd").exists()


def test_a_durable_write_needs_only_the_files_that_it_touches(agent, tmp_path):
    files = [agent.open_file(tmp_path / name, create=True) for name in "ab"]
    slots = agent.create_list([(0, 4, file.file) for file in files], kind=Kind.FILE)
    rows = agent.create_list([(agent.register(bytearray(b"kept")).address, 4)])
    files[1].deregister()
    assert agent.make_transfer(WRITE, rows, [0], slots, [0], durable=True).post().wait()
    assert (tmp_path / "a").read_bytes() == b"kept"


def test_a_lock_outlasts_the_files_regions(agent, tmp_path):
    with open(tmp_path / "locked", "w+b") as opened:
        fcntl.lockf(opened, fcntl.LOCK_EX)
        agent.register_file(opened).deregister()
        agent.open_file(tmp_path / "locked").deregister()
        found = fcntl.fcntl(
            opened, fcntl.F_OFD_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, *[0] * 4)
        )
        assert struct.unpack("hhqqi4x", found)[0] == fcntl.F_WRLCK


def test_a_short_read_names_its_block(agent, tmp_path):
    (tmp_path / "short").write_bytes(b"x" * 100)
    file = agent.open_file(tmp_path / "short")
    memory = np.zeros((2, 64), np.uint8)
    agent.register(memory)
    remote = [(0, 64, file.file), (8192, 64, file.file)]
    transfer = agent.create_transfer(READ, list(memory), None, remote, remote_kind=Kind.FILE)
    with pytest.raises(farcopy.FileError, match="block 1"):
        transfer.post().wait()
    assert transfer.results() == [Status.OK, Status.IO]
    assert transfer.results(1) == [Status.IO]


def test_bad_files_are_refused(agent, tmp_path):
    with pytest.raises(farcopy.NotFoundError, match="missing"):
        agent.open_file(tmp_path / "missing")
    with pytest.raises(farcopy.InvalidError, match="length"):
        agent.open_file(tmp_path / "empty", create=True, length=0)
    with pytest.raises(TypeError):
        agent.register_file(str(tmp_path))
    assert agent.describe().regions == 0
    assert not list(tmp_path.iterdir())


def test_query(tmp_path):
    odd = os.fsencode(tmp_path) + b"/\xff"
    with open(odd, "wb") as file:
        file.write(b"abc")
    found, missing = farcopy.query_files([odd, tmp_path / "missing"])
    assert (found.status, found.length, missing.status) == (Status.OK, 3, Status.NOT_FOUND)
    assert stat.S_ISREG(found.mode)
    assert found.modified == pytest.approx(os.stat(odd).st_mtime, abs=1e-3)
    assert farcopy.query_files([]) == []
    with pytest.raises(TypeError, match="not one"):
        farcopy.query_files(str(tmp_path))
