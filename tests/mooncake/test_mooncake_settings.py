"""Names, ports, tokens, cards and Mooncake's variables."""

import json
import socket

import pytest
from engine_tools import SIZE, Side
from farcopy import compat
from farcopy_mooncake import TransferEngine, _settings


def options(side):
    return side.engine._state.peers.agent.describe().options


@pytest.fixture
def in_own_network(run_isolated):
    return lambda program: run_isolated([], "-c", f"from engine_tools import *\n{program}")


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="loopback has no IPv6 address")
@pytest.mark.parametrize(("name", "session"), [("::1", "::1:{}"), ("[::1]", "[::1]:{}")])
def test_an_ipv6_address_needs_no_brackets(path, name, session):
    near, far = Side(1, name=name), Side(2, name=name)
    far.session = session.format(far.port)
    assert near.write(far, (0, SIZE)) == 0
    assert far.bytes() == near.bytes()


def test_one_peer_under_two_names():
    near, far = Side(1), Side(2)
    for host in ("127.0.0.1", "localhost", "127.0.0.1", "localhost"):
        far.session = f"{host}:{far.port}"
        assert far.unregister(0) == far.register(0, SIZE) == near.write(far, (0, SIZE)) == 0
    assert far.bytes() == near.bytes()


@pytest.mark.parametrize(
    "session",
    ["", ":1", "[]:1", "localhost:", "localhost:0", "localhost:65536", "::1\0:1", "a\n:x"],
)
def test_a_session_that_names_nobody_fails_in_one_line(session, caplog):
    side = Side(1)
    assert side.engine.transfer_sync_write(session, side.base, side.base, 1) == -1
    (message,) = caplog.messages
    assert repr(session) in message
    assert message.isprintable()


def test_hosts_that_share_no_token_are_told_the_cure(apart, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("FARCOPY_TOKEN")
    for home in "ab":
        (tmp_path / home).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "a"))
    near, neighbour = Side(1), apart(2)
    stranger = apart(3, variables={"HOME": str(tmp_path / "b")})
    before = stranger.bytes()
    assert near.write(neighbour, (0, SIZE)) == 0
    assert near.write(stranger, (0, SIZE)) == -1
    assert near.engine.send_probe(stranger.session) < 0
    assert stranger.bytes() == before
    assert ["set FARCOPY_TOKEN to the same" in line for line in caplog.messages] == [True, True]

    monkeypatch.setenv("FARCOPY_TOKEN", (tmp_path / "b/.farcopy-token").read_text().strip())
    assert near.write(stranger, (0, SIZE)) == 0


def test_a_home_that_cannot_hold_a_token_names_the_variable(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("FARCOPY_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == -1
    assert "FARCOPY_TOKEN is not set" in caplog.text


def test_ports_come_from_mooncakes_range(in_own_network):
    in_own_network("""
def listening():
    rows = [line.split() for name in ("tcp", "tcp6") for line in open("/proc/net/" + name)]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}

os.environ["MC_FORCE_TCP"] = "1"
near, far = Side(1), Side(2)
assert near.write(far, (0, 1)) == far.write(near, (0, 1)) == 0
assert len(listening()) == 4 and all(15000 <= port <= 17000 for port in listening())
del near, far

os.environ.update(MC_MIN_RPC_PORT="7000", MC_MAX_RPC_PORT="7005")
sides = [Side(seed) for seed in range(3)]
assert [sides[0].write(side, (0, 1)) for side in sides] == [0] * 3
assert listening() == set(range(7000, 7006))
assert type(sides[0].engine)().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1

os.environ.update(MC_MIN_RPC_PORT="8000", MC_MAX_RPC_PORT="8000")
assert Side(1).port == Side(2).port == 8000
""")


def test_a_port_in_the_engines_name(in_own_network):
    in_own_network("""
upper, first, second = (Side(1, name=f"127.0.0.1:{port}") for port in (16001, 7000, 7000))
assert (first.port, upper.port) == (7000, 16001) and 15000 <= second.port <= 17000

# With a metadata server, peers use that name as it is.
named = Side(2, name="127.0.0.1:7001", server="etcd://127.0.0.1:1")
assert first.engine.transfer_sync_write("127.0.0.1:7001", first.base, named.base, SIZE) == 0
assert named.bytes() == first.bytes()
assert type(first.engine)().initialize("127.0.0.1:7001", "etcd://127.0.0.1:1", "tcp", "") == -1
bare = Side(3, server="http://127.0.0.1:1/metadata")
assert first.engine.get_first_buffer_address("127.0.0.1") == bare.base

# No interface has this address, so it is the one that a NAT gives the host.
hidden = Side(4, name="192.0.2.7")
options = [side.engine._state.peers.agent.describe().options for side in (hidden, first)]
assert [each["advertise"] for each in options] == ["192.0.2.7", ""]
""")


@pytest.mark.parametrize(
    ("variables", "option", "value"),
    [
        ({"MC_TRANSFER_TIMEOUT": "77"}, "timeout", "77s"),
        ({"MC_TRANSFER_TIMEOUT": "1"}, "timeout", "5s"),
        ({"MC_TRANSFER_TIMEOUT": "77", "FARCOPY_TIMEOUT": "off"}, "timeout", "off"),
        ({"MC_FORCE_TCP": "1"}, "paths", "tcp"),
        ({"MC_FORCE_TCP": "1", "FARCOPY_PATHS": "ring"}, "paths", "ring"),
        ({"NCCL_IB_GID_INDEX": "3"}, "rdma_gid_index", "3"),
        ({"NCCL_IB_GID_INDEX": "3", "MC_GID_INDEX": "0"}, "rdma_gid_index", "0"),
        ({"MC_IB_TC": "106"}, "rdma_traffic_class", "106"),
        ({"MC_IB_SL": "0"}, "rdma_service_level", "off"),
    ],
)
def test_mooncakes_variables(monkeypatch, variables, option, value):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    side = Side(1)
    assert options(side)[option] == value
    assert side.engine.send_probe(side.session) == 0


@pytest.mark.parametrize(
    ("variable", "text"),
    [("MC_TRANSFER_TIMEOUT", "soon"), ("MC_MIN_RPC_PORT", "17001"), ("MC_MAX_RPC_PORT", "65536")],
)
def test_a_variable_that_makes_no_sense_is_named(monkeypatch, caplog, variable, text):
    monkeypatch.setenv(variable, text)
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == -1
    assert variable in caplog.text


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """The layout of /sys/class/infiniband, with one card on the first NUMA node and one on none."""
    for card, node in (("mlx5_0", 0), ("mlx5_1", -1)):
        (tmp_path / card / "ports/1").mkdir(parents=True)
        (tmp_path / card / "device").mkdir()
        (tmp_path / card / "device/numa_node").write_text(f"{node}\n")
    monkeypatch.setattr(compat, "CARDS", tmp_path)


@pytest.mark.parametrize(
    ("devices", "chosen", "warns"),
    [
        ("", None, False),
        ("auto-discovery", None, False),
        ("mlx5_1, mlx5_0", "mlx5_1,mlx5_0", False),
        ("mlx5_0,mlx5_7", "mlx5_0", True),
    ],
)
def test_the_list_of_devices_picks_cards(cards, caplog, devices, chosen, warns):
    given = _settings._agent_options("127.0.0.1", devices, range(0))
    assert given == ({"rdma_devices": chosen} if chosen else {})
    assert ("mlx5_7" in caplog.text) == warns


def test_a_list_without_any_card_rules_out_the_others(cards):
    paths = _settings._agent_options("127.0.0.1", "mlx5_7", range(0))["paths"].split(",")
    assert "tcp" in paths
    assert "rdma" not in paths


def test_the_topology_lists_near_cards_first(cards):
    engine = TransferEngine()
    assert json.loads(engine.get_local_topology())["cpu:0"] == [["mlx5_0"], ["mlx5_1"]]
    assert json.loads(engine.get_local_topology("mlx5_1"))["cpu:0"] == [[], ["mlx5_1"]]


def test_the_engine_cannot_be_shared_with_the_store():
    with pytest.raises(NotImplementedError, match="SGLANG_HICACHE_MOONCAKE_REUSE_TE=0"):
        Side(1).engine.get_engine()
