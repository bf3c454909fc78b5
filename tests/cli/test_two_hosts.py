"""`farcopy bench transfer --listen` and `--connect`, on loopback."""

import contextlib
import re
import socket
import struct
import subprocess

import pytest
from command import FARCOPY, PATIENCE, QUICK, environment, rows, run

FORMAT = b"frbench1"


@pytest.fixture
def listener():
    """A listening benchmark, and its port."""
    with subprocess.Popen(
        [FARCOPY, "bench", "transfer", "--listen", "127.0.0.1:0"],
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            greeting = process.stderr.readline()
            yield process, int(re.search(r"listening on 127\.0\.0\.1:(\d+)", greeting)[1])
        finally:
            process.kill()


@pytest.fixture
def own_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def test_a_run_shows_its_rails_and_ends_the_listener(listener):
    process, port = listener
    flags = f"--connect 127.0.0.1:{port} --paths tcp --block-size 4k,1M"
    found = rows("bench", "transfer", *QUICK, *flags.split())
    assert process.wait(PATIENCE) == 0
    assert len(found) == 4
    for row in found:
        assert (row["path"], row["verified"]) == ("tcp", True)
        assert row["baseline"].startswith("scatter/gather socket")
        assert all(rail["state"] == "up" and rail["name"] for rail in row["rails"])
    moved = [sum(rail["bytes"] for rail in row["rails"]) for row in found]
    assert 0 < moved[0] < moved[1] < moved[2] < moved[3]


def order(verb, *words):
    return FORMAT + struct.pack("<17Q", verb, *words, *[0] * (16 - len(words)))


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET / HTTP/1.0\r\n\r\n", "is not `farcopy bench transfer` of this version"),
        (FORMAT + b"\0\0\0", "the other side has gone"),
        (order(2), "an order before a case"),
        (order(0), "a case that makes no sense"),
        (order(0, *[2**64 - 1] * 16), "a case that makes no sense"),
    ],
    ids=["another protocol", "cut short", "out of turn", "zeros", "huge numbers"],
)
def test_the_listener_refuses_nonsense(listener, sent, cause):
    process, port = listener
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(sent)
        with contextlib.suppress(OSError):  # it may have hung up already
            connection.shutdown(socket.SHUT_WR)
        assert process.wait(PATIENCE) == 1
    assert cause in process.stderr.read()


def test_connecting_where_nothing_listens(own_port):
    address = f"127.0.0.1:{own_port.getsockname()[1]}"
    done = run("bench", "transfer", "--connect", address, code=1)
    assert f"cannot connect to {address}" in done.stderr


def test_listening_on_a_port_that_is_taken(own_port):
    own_port.listen()
    address = f"127.0.0.1:{own_port.getsockname()[1]}"
    done = run("bench", "transfer", "--listen", address, code=1)
    assert f"cannot listen on {address}" in done.stderr
