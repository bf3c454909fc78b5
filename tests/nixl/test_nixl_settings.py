"""The parameters that engines give the UCX backend take effect."""

import subprocess
import sys
import types

import farcopy
import nixl
import numpy as np
import pytest
from farcopy import compat
from farcopy_nixl import _ucx
from scenarios.tools import Side, finish, free_port, until


def create(config=None, **parameters):
    agent = nixl.nixl_agent("near", config or nixl.nixl_agent_config(backends=[]))
    agent.create_backend("UCX", parameters)
    return agent


def options_in(agent):
    return agent.agent._network.agent.describe().options


def paths(agent):
    return {path.name for path in agent.agent._network.agent.paths() if path.available}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """The layout of /sys/class/infiniband, with one port on one card and two on another."""
    for port in ("mlx5_0/ports/1", "mlx5_1/ports/1", "mlx5_1/ports/2"):
        (tmp_path / port).mkdir(parents=True)
    monkeypatch.setattr(compat, "CARDS", tmp_path)


@pytest.mark.parametrize("separator", [",", ", ", " "])
def test_device_list_names_cards_and_interfaces(cards, separator):
    options = _ucx.options_of({"device_list": separator.join(["mlx5_0", "lo", "mlx5_1:2"])})
    assert options == {"rdma_devices": "mlx5_0,mlx5_1:2", "interfaces": "lo"}


@pytest.mark.parametrize("name", ["mlx5_2", "mlx5_0:2", "mlx5", "lo:1", "..", "*", "all"])
def test_a_name_that_matches_nothing_is_an_error(cards, name):
    with pytest.raises(nixl.nixlBackendError, match="only mlx5_0:1, mlx5_1:1, mlx5_1:2, ") as error:
        create(device_list=f"lo, {name}")
    assert repr(name) in str(error.value)


@pytest.mark.parametrize("parameters", [{"device_list": "lo"}, {"engine_config": "NET_DEVICES=lo"}])
def test_interfaces_alone_rule_out_the_cards(monkeypatch, parameters):
    monkeypatch.setenv("FARCOPY_INTERFACES", "nonesuch")
    options = options_in(create(**parameters))
    assert options["interfaces"] == "lo"
    assert "tcp" in options["paths"]
    assert "rdma" not in options["paths"]


def test_engine_config_picks_the_path(apart):
    near = Side("near")
    near.agent = create(engine_config="TLS=tcp")
    near.agent.register_memory(near.registered)
    _, far = apart(near=near)
    handle = near.request("READ", far, (0, near.data.size))
    assert finish(near.agent, handle) == "DONE"
    assert np.array_equal(near.data, Side("far").data)
    assert near.agent.agent._requests[handle._handle].transfer.describe().path == "tcp"


def test_engine_config_rules_out_paths_among_those_allowed(monkeypatch):
    assert paths(create(engine_config="TLS=^rc_gda,REG_NONBLOCK_MEM_TYPES=")) == paths(create())
    monkeypatch.setenv("FARCOPY_PATHS", "ring,tcp")
    assert paths(create(engine_config="RCACHE_ENABLE=n,TLS=^sm")) == {"tcp"}
    with pytest.raises(nixl.nixlBackendError, match="rule out every path"):
        create(engine_config="TLS=rc")


def test_engine_config_sets_options():
    config = "IB_GID_INDEX=0,IB_SL=0,IB_TRAFFIC_CLASS=106,TCP_PORT_RANGE=20000-29999"
    options = options_in(create(engine_config=config))
    names = ("rdma_gid_index", "rdma_service_level", "rdma_traffic_class", "ports")
    assert [options[name] for name in names] == ["0", "off", "106", "20000-29999"]
    with pytest.raises(nixl.nixlInvalidParamError, match="rdma_service_level"):
        create(engine_config="IB_SL=16")


def test_a_listening_agent_takes_the_parameters_and_still_listens():
    port = free_port()
    config = nixl.nixl_agent_config(True, True, port, backends=[])
    agent, caller = create(config, engine_config="TLS=tcp"), Side("far").agent
    assert paths(agent) == {"tcp"}
    caller.fetch_remote_metadata("near", "127.0.0.1", port)
    assert until(lambda: caller.check_remote_metadata("near"))


@pytest.fixture
def tcp_provider(monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "tcp")
    monkeypatch.setenv("FI_TCP_IFACE", "lo")
    with farcopy.Agent(paths="ofi,tcp") as agent:
        (ofi,) = (path for path in agent.paths() if path.name == "ofi")
    if "built without" in ofi.detail:
        pytest.skip(ofi.detail)


def test_libfabric_alone_turns_on_the_provider_that_is_picked(tcp_provider):
    assert "ofi" in paths(Side("near", backends=["LIBFABRIC"]).agent)
    assert "ofi" not in paths(Side("near", backends=["UCX", "LIBFABRIC"]).agent)
    assert "ofi" not in paths(create(engine_config="TLS=^cma"))


def test_libfabric_moves_memory_through_libfabric(tcp_provider, monkeypatch):
    monkeypatch.setenv("FARCOPY_PATHS", "ofi")
    near, far = (Side(name, backends=["LIBFABRIC"]) for name in ("near", "far"))
    near.meet(far)
    handle = near.request("READ", far, (0, 1 << 16))
    assert finish(near.agent, handle) == "DONE"
    assert np.array_equal(near.data, far.data)
    assert near.agent.agent._requests[handle._handle].transfer.describe().path == "ofi"


def test_loading_libfabric_leaves_the_programs_signals_alone(tcp_provider):
    program = """if True:
        import farcopy, os, signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        with farcopy.Agent(paths="ofi"):
            signal.raise_signal(signal.SIGTERM)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 7


def test_no_parameter_turns_on_a_path_in_the_clear_under_tls(tcp_provider, monkeypatch):
    monkeypatch.setenv("FARCOPY_TLS", "on")
    for agent in (Side("near", backends=["LIBFABRIC"]).agent, create(engine_config="TLS=^cma")):
        assert not {"ofi", "rdma"} & set(options_in(agent)["paths"].split(","))


def test_parameters_that_come_too_late_are_refused():
    with pytest.raises(nixl.nixlInvalidParamError, match="create UCX first"):
        create(nixl.nixl_agent_config(backends=["LIBFABRIC"]), device_list="lo")


def test_the_variable_switches_telemetry_off(monkeypatch):
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "no")
    side = Side("near", capture_telemetry=True)
    handle = side.agent.initialize_xfer("READ", side.descs((0, 8)), side.descs((8, 8)), "near")
    assert finish(side.agent, handle) == "DONE"
    with pytest.raises(nixl.nixlNoTelemetryError):
        side.agent.get_xfer_telemetry(handle)


@pytest.mark.parametrize(
    ("client", "variable", "timeout"),
    [("vllm", None, "10s"), ("vllm", "45s", "45s"), ("another_client", None, "30s")],
)
def test_a_stalled_read_fails_within_vllms_lease(monkeypatch, client, variable, timeout):
    monkeypatch.setitem(sys.modules, client, types.ModuleType(client))
    monkeypatch.delenv("FARCOPY_TIMEOUT", raising=False)
    if variable:
        monkeypatch.setenv("FARCOPY_TIMEOUT", variable)
    agent = nixl.nixl_agent("worker")
    assert agent.agent._network.agent.describe().options["timeout"] == timeout
