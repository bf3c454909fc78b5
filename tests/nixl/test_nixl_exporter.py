"""NIXL's Prometheus exporter. It outlives agents, so each rank is a process of its own."""

import urllib.request

import nixl
import pytest
from conftest import Target
from prometheus_client.parser import text_string_to_metric_families
from scenarios.tools import Side, free_port, until


@pytest.fixture
def port(monkeypatch):
    port = free_port()
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "y")
    monkeypatch.setenv("NIXL_TELEMETRY_EXPORTER", "prometheus")
    monkeypatch.setenv("NIXL_TELEMETRY_PROMETHEUS_PORT", str(port))
    monkeypatch.setenv("NIXL_TELEMETRY_PROMETHEUS_LOCAL", "y")
    return port


@pytest.fixture
def ranks(port, monkeypatch):
    with monkeypatch.context() as here:
        here.delenv("NIXL_TELEMETRY_EXPORTER")
        near = Side("near")
    started = [Target(near, name, 4096) for name in ('first "rank"\n', "second")]
    yield started
    for rank in started:
        rank.kill()


def scrape(port, agent):
    """Each of the agent's samples, by its name and any status."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        text = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=20).read().decode()
    except OSError:
        return {}
    return {
        f"{sample.name} {sample.labels.get('status', '')}".strip(): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels["agent_name"] == agent
    }


def work(side, size):
    """Reads once, writes twice, and fails once, though it is told so twice."""
    agent = side.agent
    blocks = [agent.get_xfer_descs([(side.base + at, size, 0)], "DRAM") for at in (0, 2048)]
    for operation in ("READ", "WRITE", "WRITE"):
        handle = agent.initialize_xfer(operation, *blocks, side.name)
        agent.transfer(handle)
        assert until(lambda handle=handle: agent.check_xfer_state(handle) == "DONE")
        assert agent.check_xfer_state(handle) == "DONE"
    agent.deregister_memory(agent.get_reg_descs([(side.base, 4096, 0, "")], "DRAM"))
    with pytest.raises(nixl.nixlNotFoundError):
        agent.transfer(handle)
    with pytest.raises(nixl.nixlNotFoundError):
        agent.check_xfer_state(handle)


def test_all_ranks_are_counted_behind_one_port(ranks, port):
    for rank, size in zip(ranks, (100, 7), strict=True):
        rank.call(work, size)
        assert until(lambda rank=rank: "agent_errors_total not_found" in scrape(port, rank.name))
        found = scrape(port, rank.name)
        assert found["agent_errors_total not_found"] == 1
        assert (found["agent_rx_bytes_total"], found["agent_tx_bytes_total"]) == (size, 2 * size)
        assert found["agent_rx_requests_num_total"] == 1
        assert found["agent_tx_requests_num_total"] == 2
        assert found["agent_memory_registered_total"] == 4096
        assert found["agent_memory_deregistered_total"] == 4096
        for name in ("agent_xfer_time", "agent_xfer_post_time"):
            assert found[f"{name}_us_count"] == 3
            assert found[f"{name}_total"] == pytest.approx(found[f"{name}_us_sum"])
            assert found[f"{name}_total"] > 0


def test_another_rank_takes_the_port_over(ranks, port):
    ranks[0].kill()
    ranks[1].call(work, 5)
    assert until(lambda: scrape(port, "second").get("agent_rx_bytes_total") == 5)


@pytest.mark.parametrize("text", ["http", "0", "70000"])
def test_a_bad_port_is_named(port, monkeypatch, text):
    monkeypatch.setenv("NIXL_TELEMETRY_PROMETHEUS_PORT", text)
    with pytest.raises(RuntimeError, match="NIXL_TELEMETRY_PROMETHEUS_PORT"):
        nixl.nixl_agent("near")


def test_another_exporter_gets_a_warning(port, monkeypatch, log):
    monkeypatch.setenv("NIXL_TELEMETRY_EXPORTER", "doca")
    nixl.nixl_agent("near")
    assert "'doca'" in log.text
