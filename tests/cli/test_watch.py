"""`farcopy top` and `farcopy metrics`, on agents in this process and in a stopped one."""

import os
import signal
import socket
import subprocess
import sys
import threading

import farcopy
import numpy as np
import pytest
from command import FARCOPY, environment, rows, run
from prometheus_client.parser import text_string_to_metric_families

OWN = ["--pid", str(os.getpid())]
ODD_NAME = 'owner "a\\b",x="y"} 1\n\x1b[2J'
SIZE = 1 << 20


class Pair:
    def __init__(self, owner, caller):
        self.owner, self.caller = owner, caller
        self.far = np.asarray(farcopy.allocate(SIZE))
        self.near = np.asarray(farcopy.allocate(SIZE))
        self.region = owner.register(self.far)
        caller.register(self.near)
        self.peer = caller.add_peer(owner.metadata())
        self.address = self.peer.regions()[0].address

    def move(self, operation, size):
        operation([self.near[:size]], self.peer, [(self.address, size)])


@pytest.fixture
def pair(request):
    options = {"paths": getattr(request, "param", "tcp"), "interfaces": "lo"}
    with farcopy.Agent(ODD_NAME, **options) as owner, farcopy.Agent("caller", **options) as caller:
        yield Pair(owner, caller)


def metrics(*flags):
    families = list(text_string_to_metric_families(run("metrics", *flags).stdout))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
    return samples


def total(samples, name, **labels):
    wanted = [each for each in samples if labels.items() <= each.labels.items()]
    return sum(each.value for each in wanted if each.name == f"farcopy_{name}")


@pytest.mark.parametrize("pair", ["mapped", "ring", "tcp"], indirect=True)
def test_both_ends_count_each_byte_once(pair, request):
    path = request.node.callspec.params["pair"]
    pair.move(pair.caller.write, 100)
    for size in (8, SIZE):
        pair.move(pair.caller.read, size)
    pair.region.deregister()
    with pytest.raises(farcopy.StaleError):
        pair.move(pair.caller.read, 5)

    found = metrics(*OWN)
    assert total(found, "up") == 2
    for operation, moved in (("read", SIZE + 8), ("write", 100)):
        caller = {"agent": "caller", "operation": operation}
        assert total(found, "path_bytes_total", path=path, **caller) == moved
        assert total(found, "peer_bytes_total", **caller) == moved
        assert total(found, "served_bytes_total", **caller) == 0
        assert total(found, "served_bytes_total", operation=operation) == moved
    assert total(found, "transfer_duration_seconds_bucket", path=path, le="+Inf") == 3
    assert total(found, "transfer_duration_seconds_sum") > 0
    assert total(found, "errors_total") == total(found, "errors_total", status="stale") == 1
    assert total(found, "peer_path", path=path, peer=ODD_NAME.replace("\x1b", "\\x1b")) == 1

    # What a peer has moved stays counted once it is gone.
    pair.owner.revoke("caller")
    assert pair.owner.describe().bytes_served == SIZE + 108


def test_top_shows_what_moves_now(pair):
    stop = threading.Event()

    def work():
        while not stop.wait(0.001):
            pair.move(pair.caller.read, SIZE)

    pair.move(pair.caller.read, SIZE)
    thread = threading.Thread(target=work)
    thread.start()
    try:
        found = rows("top", *OWN, "--interval", "300ms", "--count", "3")
        table = run("top", *OWN, "--interval", "10ms").stdout
    finally:
        stop.set()
        thread.join()

    def most(kind, key):
        return max(row.get(key, 0) for row in found if row["kind"] == kind)

    for kind in ("agent", "path", "peer"):
        assert most(kind, "read_bytes_per_second") > 0
        assert most(kind, "written_bytes_per_second") == 0
    assert most("agent", "served_bytes_per_second") > 0
    assert most("rail", "bytes_per_second") > 0
    assert 0 < most("path", "median_seconds") <= most("path", "p99_seconds")

    assert len(table.splitlines()) == 6
    assert 'peer owner "a\\b",x="y"} 1\\x0a\\x1b[2J, on tcp\n' in table
    assert "tcp lo>127.0.0.1, " in table


def test_an_idle_agent_has_totals_and_no_rates(pair):
    pair.move(pair.caller.read, 4096)
    (caller,) = (row for row in rows("top", *OWN, "--interval=10ms") if row["name"] == "caller")
    assert (caller["bytes"], caller["read_bytes_per_second"]) == (4096, 0)
    assert "median_seconds" not in caller


def test_a_stopped_agent_is_shown_as_such():
    command = [FARCOPY, "ping", "--listen", "127.0.0.1:0"]
    variables = environment(FARCOPY_TOKEN="a secret")
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            (up,) = metrics("--pid", str(process.pid), "--timeout", "100ms")
            assert (up.name, up.value) == ("farcopy_up", 0)
            assert "does not answer" in run("top", "--pid", str(process.pid)).stdout
        finally:
            process.kill()
    assert "No agent" in run("top", "--pid", str(process.pid), "--interval=10ms").stdout


def metrics_socket(agent):
    return f"\0farcopy-metrics-{agent.describe().incarnation:016x}"


def test_clients_that_read_nothing_hold_nothing_up(pair):
    clients = [socket.socket(socket.AF_UNIX) for _ in range(8)]
    for client in clients:
        client.connect(metrics_socket(pair.owner))
    pair.move(pair.caller.read, SIZE)
    assert total(metrics(*OWN, "--timeout=60s"), "up") == 2
    for client in clients:
        client.close()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing(pair):
    script = """if True:
        import os, socket, sys
        os.setuid(int(sys.argv[1]))
        client = socket.socket(socket.AF_UNIX)
        client.connect("\\0" + sys.argv[2])
        print(client.recv(6).decode(), end="")"""
    command = [sys.executable, "-c", script]
    name = metrics_socket(pair.owner)[1:]
    assert subprocess.check_output([*command, "65534", name]) == b""
    assert subprocess.check_output([*command, "0", name]) == b"# HELP"
