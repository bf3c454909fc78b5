import os
import stat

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
