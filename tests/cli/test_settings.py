"""Variables as people type them."""

import json
import re

import pytest
from command import rows, run
from hosts import two_hosts


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("log", "WARNING", "warning"),
        ("log", '"Error"', "error"),
        ("log", '""', ""),
        ("paths", "TCP, Ring,", "tcp,ring"),
        ("paths", "'tcp' 'ring'", "tcp,ring"),
        ("file_engine", "THREADS\r", "threads"),
        ("staging_memory", "1GB", "1GiB"),
        ("staging_memory", "'1Gi'", "1GiB"),
        ("staging_memory", "512 mb", "512MiB"),
        ("staging_memory", "2.1M", "2202009"),
        ("timeout", '"90 Seconds"', "90s"),
        ("timeout", "''", "30s"),
        ("spin", "20µs", "20us"),
        ("tls", "Y", "on"),
        ("fallback", "disabled", "off"),
    ],
)
def test_the_clean_result(name, typed, meant):
    found = rows("info", "--options", **{f"FARCOPY_{name.upper()}": typed})
    assert [row["value"] for row in found if row["option"] == name] == [meant]


@pytest.mark.parametrize(
    ("variable", "typed", "message"),
    [
        ("TIMEOUT", "30", "such as 30s or 500ms"),
        ("STAGING_MEMORY", "1,5GB", "such as 4096, 4k or 1GiB"),
        ("PORTS", "7000,http", "'http' is neither a port"),
        ("PORTS", "7099-7000", "such as 7000-7099"),
        ("INTERFACES", "nonesuch", "This host has"),
        ("INTERFACES", "^all", "selects no interface"),
        ("INTERFACES", "127.0.0.0/33", "is not a subnet"),
        ("ADVERTISE", "0.0.0.0", "no peer could connect"),
        ("ADVERTISE", "[::]:7000", "no peer could connect"),
        ("ADVERTISE", "224.0.0.1", "no peer could connect"),
        ("ADVERTISE", "fe80::1", "no peer could connect"),
    ],
)
def test_a_message_with_the_forms_that_work(variable, typed, message):
    error = run("info", code=1, **{f"FARCOPY_{variable}": typed}).stderr
    assert f"FARCOPY_{variable}" in error
    assert message in error


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("FARCOPY_INTERFACE", "FARCOPY_INTERFACES"),
        ("FARCOPY_PORT", "FARCOPY_PORTS"),
        ("FARCOPY_LOG_LEVEL", "FARCOPY_LOG"),
        ("FARCOPY_TOKNE", "FARCOPY_TOKEN"),
        ("FARCOPY_S3_THREAD", "FARCOPY_S3_THREADS"),
        ("farcopy_timeout", "FARCOPY_TIMEOUT"),
    ],
)
def test_an_unknown_variable_gets_the_nearest_name_and_keeps_its_value(typed, nearest):
    (line,) = run("info", "--options", **{typed: "7000"}).stderr.splitlines()
    assert f" {typed} " in line
    assert line.endswith(nearest)
    assert "7000" not in line.partition(typed)[2]


def test_what_kubernetes_injects_gets_no_warning():
    injected = {"FARCOPY_TOKEN": "known"}
    for service in ("FARCOPY", "FARCOPY_PREFILL"):
        injected |= {
            f"{service}_SERVICE_HOST": "10.0.0.11",
            f"{service}_SERVICE_PORT": "7000",
            f"{service}_SERVICE_PORT_DATA": "7000",
            f"{service}_PORT": "tcp://10.0.0.11:7000",
            f"{service}_PORT_7000_TCP": "tcp://10.0.0.11:7000",
            f"{service}_PORT_7000_TCP_ADDR": "10.0.0.11",
        }
    assert run("info", "--options", **injected).stderr == ""


@pytest.fixture(scope="module")
def host():
    with two_hosts() as (near, _):
        for number, name in enumerate(("eth1", "eth10", "eth0.5", "docker0", "ibp1s0f0"), 1):
            near.shell(
                f"ip link add {name} type veth peer name other{number};"
                f"ip address add 10.80.{number}.1/24 dev {name}; ip link set {name} up"
            )
        yield near


def tcp_detail(host, **variables):
    done = host.run("info", "--json", FARCOPY_PATHS="tcp", **variables)
    found = {row["path"]: row for row in map(json.loads, done.stdout.splitlines())}
    return found["tcp"]["detail"], done.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("eth1", "eth1"),
        ("eth0", "eth0"),
        ("eth", "eth0 eth0.5 eth1 eth10"),
        ("IB; lo", "ibp1s0f0 lo"),
        ("ibp1s0", "ibp1s0f0"),
        ("=eth1,eth10", "eth1 eth10"),
        ("eth?", "eth0 eth1"),
        ('"^docker,lo,absent"', "eth0 eth0.5 eth1 eth10 ibp1s0f0"),
        ("^=eth,lo", "docker0 eth0 eth0.5 eth1 eth10 ibp1s0f0"),
        ("eth,^eth1*", "eth0 eth0.5"),
        ("10.80.2.1", "eth10"),
        ("10.80.0.0/22", "eth0.5 eth1 eth10"),
        ("^10.80.0.0/16", "eth0 lo"),
        ("all", "docker0 eth0 eth0.5 eth1 eth10 ibp1s0f0 lo"),
    ],
)
def test_interfaces(host, typed, meant):
    detail, warnings = tcp_detail(host, FARCOPY_INTERFACES=typed)
    assert sorted(re.split(", ", detail.partition(" on ")[2])) == meant.split()
    assert warnings == ""


def test_an_interface_that_this_host_lacks_gets_a_warning(host):
    detail, warnings = tcp_detail(host, FARCOPY_INTERFACES="bond,eth1")
    assert detail.endswith(" on eth1")
    assert "'bond' selects no interface" in warnings


def test_the_first_free_port_of_a_list_is_taken(host):
    taken = host.start("ping", "--listen", "7001", FARCOPY_PORTS="7000")
    assert taken.stdout.readline()
    assert tcp_detail(host, FARCOPY_PORTS="7000 - 7001, 7005;7006")[0].startswith("port 7005 ")
