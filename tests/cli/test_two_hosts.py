"""`farcopy bench transfer --listen` and `--connect`, on loopback."""

import contextlib
import hmac
import re
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from command import BUILD, FARCOPY, PATIENCE, QUICK, environment, rows, run

FORMAT = b"frbench1"
MEETING = b"frbench2"
TOKEN = "known to both sides"
SOCKETS = 33
WITH_CARDS = BUILD / "card" / "with-cards"
ONE_CASE = [*QUICK, "--operation", "read", "--block-size", "64k", "--blocks", "32"]


@contextlib.contextmanager
def listening(**variables):
    with subprocess.Popen(
        [FARCOPY, "bench", "transfer", "--listen", "127.0.0.1:0"],
        env=environment(FARCOPY_TOKEN=TOKEN, **variables),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            greeting = process.stderr.readline()
            yield process, int(re.search(r"listening on 127\.0\.0\.1:(\d+)", greeting)[1])
        finally:
            process.kill()


@pytest.fixture
def listener():
    """A listening benchmark, and its port."""
    with listening() as started:
        yield started


def connect(port, *flags, **variables):
    address = f"127.0.0.1:{port}"
    return rows("bench", "transfer", "--connect", address, *flags, FARCOPY_TOKEN=TOKEN, **variables)


@pytest.fixture
def own_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def test_a_run_takes_the_network_shows_its_rails_and_ends_the_listener(listener):
    process, port = listener
    found = connect(port, *QUICK, "--memory", "host", "--block-size", "4k,1M")
    assert process.wait(PATIENCE) == 0
    assert len(found) == 4
    for row in found:
        assert (row["path"], row["verified"]) == ("tcp", True)
        assert row["baseline"].startswith("scatter/gather socket")
        assert all(rail["state"] == "up" and rail["name"] for rail in row["rails"])
    moved = [sum(rail["bytes"] for rail in row["rails"]) for row in found]
    assert 0 < moved[0] < moved[1] < moved[2] < moved[3]


def test_a_caller_without_the_token_is_turned_away_and_ends_nothing(listener):
    process, port = listener
    address = f"127.0.0.1:{port}"
    done = run("bench", "transfer", "--connect", address, code=1, FARCOPY_TOKEN="another")
    assert "tokens differ" in done.stderr
    assert "tokens differ" in process.stderr.readline()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert "is not `farcopy bench transfer` of this version" in process.stderr.readline()
    assert connect(port, *ONE_CASE, "--memory", "host")[0]["verified"]
    assert process.wait(PATIENCE) == 0


@contextlib.contextmanager
def meeting(port):
    """Makes a leader's connections, and gives the one for control."""
    key = hmac.digest(b"farcopy listener 1", TOKEN.encode(), "sha256")
    with contextlib.ExitStack() as stack:
        made = []
        for index in range(SOCKETS):
            made.append(stack.enter_context(socket.create_connection(("127.0.0.1", port))))
            hello = MEETING + bytes(32) + bytes([index])
            said = made[-1].recv(40, socket.MSG_WAITALL) + hello
            made[-1].sendall(hello + hmac.digest(key, b"L" + said, "sha256"))
            assert made[-1].recv(32, socket.MSG_WAITALL) == hmac.digest(key, b"F" + said, "sha256")
        yield made[0]


def order(verb, *words):
    return FORMAT + struct.pack("<17Q", verb, *words, *[0] * (16 - len(words)))


def listening_ports(process):
    sockets = {path.readlink().name for path in Path(f"/proc/{process.pid}/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    lines = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    return {
        int(fields[1].split(":")[1], 16)
        for fields in lines
        if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets
    }


def test_the_listener_opens_no_port_but_the_one_that_it_names(listener):
    process, port = listener
    flags = [*ONE_CASE, "--memory", "host", "--threads", "1,2", "--json"]
    with subprocess.Popen(
        [FARCOPY, "bench", "transfer", "--connect", f"127.0.0.1:{port}", *flags],
        env=environment(FARCOPY_TOKEN=TOKEN),
        stdout=subprocess.PIPE,
    ) as leader:
        seen = set()
        while leader.poll() is None:
            with contextlib.suppress(OSError):  # descriptors come and go
                seen |= listening_ports(process)
        assert (leader.returncode, len(leader.stdout.readlines())) == (0, 2)
    assert seen == {port}


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (FORMAT + b"\0\0\0", "the other side has gone"),
        (order(2), "an order before a case"),
        (order(0), "a case that makes no sense"),
        (order(0, *[2**64 - 1] * 16), "a case that makes no sense"),
    ],
    ids=["cut short", "out of turn", "zeros", "huge numbers"],
)
def test_the_listener_refuses_nonsense(listener, sent, cause):
    process, port = listener
    with meeting(port) as connection:
        connection.sendall(sent)
        with contextlib.suppress(OSError):  # it may have hung up already
            connection.shutdown(socket.SHUT_WR)
        assert process.wait(PATIENCE) == 1
    assert cause in process.stderr.read()


@contextlib.contextmanager
def cards(settings):
    """The variables that put a process on a host with stand-ins for cards and GPUs."""
    if not WITH_CARDS.exists():
        pytest.skip("farcopy was built without infiniband/verbs.h")
    if not (BUILD / "standin" / "libcuda.so.1").exists():
        pytest.skip("the stand-in CUDA driver was not built")
    base = environment(LD_LIBRARY_PATH=str(BUILD / "standin"), STANDIN_CUDA_GPUS="8")
    with subprocess.Popen(
        [WITH_CARDS, settings, "sh", "-c", "env && echo && exec cat"],
        env=base,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as fabric:
        lines = iter(fabric.stdout.readline, "\n")
        found = dict(line.rstrip("\n").partition("=")[::2] for line in lines)
        wanted = ("LD_LIBRARY_PATH", "STANDIN_CUDA_GPUS")
        yield {n: v for n, v in found.items() if n in wanted or (n not in base and n.isupper())}


def test_each_end_shows_its_gpu_and_the_card_beside_it():
    with cards("cards=4") as host, listening(**host) as (process, port):
        in_host_memory, on_gpus = connect(port, *ONE_CASE, "--gpu", "1,3", **host)
        assert process.wait(PATIENCE) == 0
    assert (in_host_memory["path"], in_host_memory["verified"]) == ("rdma", True)
    assert "gpu_direct" not in in_host_memory
    assert (on_gpus["path"], on_gpus["verified"]) == ("rdma", True)
    assert (on_gpus["gpu"], on_gpus["peer_gpu"], on_gpus["gpu_direct"]) == (1, 3, True)
    used = {(rail["card"], rail["peer_card"]) for rail in on_gpus["rails"] if rail["bytes"]}
    assert used == {("mlx5_1:1", "mlx5_3:1")}


def test_the_table_says_when_a_gpu_is_staged():
    with cards("cards=1 dmabuf=0") as host, listening(**host) as (_, port):
        flags = ["--connect", f"127.0.0.1:{port}", *ONE_CASE, "--memory", "gpu"]
        table = run("bench", "transfer", *flags, FARCOPY_TOKEN=TOKEN, **host).stdout
    assert "GPU 0 here, GPU 0 at the peer: staged through host memory" in table
    assert "rail mlx5_0:1>mlx5_0:1: rdma, up" in table


def test_a_run_takes_the_provider_of_libfabric_that_is_named():
    host = {"FARCOPY_PATHS": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    (ofi,) = (row for row in rows("info", **host) if row["path"] == "ofi")
    if "built without" in ofi["detail"]:
        pytest.skip(ofi["detail"])
    with listening(**host) as (process, port):
        (row,) = connect(port, *ONE_CASE, "--memory", "host", **host)
        assert process.wait(PATIENCE) == 0
    assert (row["path"], row["verified"]) == ("ofi", True)
    (rail,) = (rail for rail in row["rails"] if rail["path"] == "ofi")
    assert (rail["card"], rail["peer_card"]) == ("lo", "lo")


def test_connecting_where_nothing_listens(own_port):
    address = f"127.0.0.1:{own_port.getsockname()[1]}"
    done = run("bench", "transfer", "--connect", address, code=1, FARCOPY_TOKEN=TOKEN)
    assert f"cannot connect to {address}" in done.stderr


def test_listening_on_a_port_that_is_taken(own_port):
    own_port.listen()
    address = f"127.0.0.1:{own_port.getsockname()[1]}"
    done = run("bench", "transfer", "--listen", address, code=1, FARCOPY_TOKEN=TOKEN)
    assert f"cannot listen on {address}" in done.stderr
