"""`farcopy ping`, between two network namespaces."""

import json

import pytest
from command import PATIENCE, run
from hosts import join, two_hosts

TCP = {"FARCOPY_PATHS": "tcp"}


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


def listen(host, **variables):
    process = host.start("ping", "--listen", **variables)
    assert "Listening on port 7100" in process.stdout.readline()
    return process


def ping(host, address="10.78.0.2", code=0, **variables):
    """Each row, by its rail or else its path."""
    timeout = "2s" if code else "30s"
    done = host.run("ping", "--timeout", timeout, address, "--json", code=code, **variables)
    return {row.get("rail", row["path"]): row for row in map(json.loads, done.stdout.splitlines())}


def block(host, port):
    """Nothing from that port gets out, so to a peer it is as silent as behind a firewall."""
    host.shell(f"ip rule add sport {port} blackhole")


def test_each_rail_is_shown_and_the_listener_ends_cleanly(hosts):
    near, far = hosts
    join(near, far, 1)
    far.shell("ip link add br0 type veth; ip address add 10.79.0.2/24 dev br0; ip link set br0 up")
    listener = listen(far, **TCP)
    found = ping(near, **TCP)
    assert found["tcp"]["bytes_per_second"] > 0 and found["tcp"]["round_trip_seconds"] > 0
    working = {name for name, row in found.items() if row["works"]}
    assert working == {"listener", "tcp", "eth0>10.78.0.2", "eth1>10.78.1.2"}
    (missing,) = (row for name, row in found.items() if name.startswith("10.79.0.2:"))
    assert "FARCOPY_INTERFACES" in missing["cure"]
    assert "FARCOPY_PATHS" in found["mapped"]["cause"]
    listener.terminate()
    assert listener.wait(PATIENCE) == 0


def test_on_one_host_with_one_fixed_port(hosts):
    near, _ = hosts
    listen(near, FARCOPY_PORTS="7000")
    text = near.run("ping", "127.0.0.1:7100", "--timeout=30s", FARCOPY_PORTS="7000").stdout
    works = dict(line.split()[:2] for line in text.splitlines())
    assert [works[path] for path in ("mapped", "ring", "tcp", "rdma")] == ["yes"] * 3 + ["no"]


def test_nothing_listens(hosts):
    assert "farcopy ping --listen 7100" in ping(hosts[0], code=1)["listener"]["cure"]


def test_a_wrong_token(hosts):
    listen(hosts[1], FARCOPY_TOKEN="another")
    assert "Set FARCOPY_TOKEN to the same" in ping(hosts[0], code=1)["listener"]["cure"]


def test_the_listeners_port_is_blocked(hosts):
    listen(hosts[1])
    block(hosts[1], 7100)
    assert "Port 7100 is blocked" in ping(hosts[0], code=1)["listener"]["cure"]


def test_the_agents_port_is_blocked(hosts):
    listen(hosts[1], FARCOPY_PORTS="7000")
    block(hosts[1], 7000)
    cure = ping(hosts[0], code=1, **TCP)["tcp"]["cure"]
    assert "port 7000 is blocked" in cure
    assert "FARCOPY_PORTS" in cure


def test_a_wrong_advertised_address(hosts):
    listen(hosts[1], FARCOPY_PORTS="7000", FARCOPY_ADVERTISE="10.78.0.9")
    cure = ping(hosts[0], code=1, **TCP)["tcp"]["cure"]
    assert "advertises 10.78.0.9:7000" in cure
    assert "Set FARCOPY_ADVERTISE there to 10.78.0.2" in cure


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("", "give HOST:PORT"), ("host:http", "is not HOST"), ("a b", "unexpected argument 'b'")],
)
def test_bad_usage(arguments, cause):
    assert cause in run("ping", *arguments.split(), code=2).stderr
