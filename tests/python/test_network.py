"""The listener, rails and metrics, on loopback alone."""

import socket

import farcopy
import pytest
from others import PATIENCE, ctrl_c, pattern

HOST = "127.0.0.1"


def test_metadata_is_fetched_and_rails_count_the_bytes(agent, other):
    _, remote = other.share(farcopy.Agent(), 1 << 20)
    other("listener = agent.listen(host=host, token='secret')", host=HOST)
    port = other("listener.port")
    with pytest.raises(farcopy.AuthError):
        farcopy.fetch_metadata(HOST, port, token="guess")
    peer = agent.add_peer(farcopy.fetch_metadata(HOST, port, token="secret"))
    assert agent.rails() == []

    memory = bytearray(1 << 20)
    agent.read(agent.register(memory), peer, remote, paths="tcp")
    assert memory == bytes(pattern(1 << 20))
    rails = agent.rails(peer)
    assert {(rail.peer, rail.path, rail.up) for rail in rails} == {("other", "tcp", True)}
    assert sum(rail.bytes for rail in rails) == 1 << 20
    assert "# TYPE farcopy_" in agent.metrics()


def test_without_a_token_only_the_same_home_gets_in(agent, monkeypatch, tmp_path_factory):
    ours, theirs = (tmp_path_factory.mktemp("home") for _ in range(2))
    monkeypatch.delenv("FARCOPY_TOKEN")
    monkeypatch.setenv("HOME", str(ours))
    with agent.listen(host=HOST, token="") as listener:
        assert farcopy.fetch_metadata(HOST, listener.port)
        monkeypatch.setenv("HOME", str(theirs))
        with pytest.raises(farcopy.AuthError, match="FARCOPY_TOKEN"):
            farcopy.fetch_metadata(HOST, listener.port)
        token = (ours / ".farcopy-token").read_text().strip()
        assert farcopy.fetch_metadata(HOST, listener.port, token=token)


def test_blobs_are_published_and_received(agent):
    with agent.listen(host=HOST, receives=True) as listener:
        listener.publish(b"part")
        assert farcopy.fetch_metadata(HOST, listener.port) == b"part"
        listener.publish()
        assert agent.add_peer(farcopy.fetch_metadata(HOST, listener.port)).name == "test"

        assert listener.receive(0) is listener.receive(0.01) is None
        farcopy.send_metadata(HOST, listener.port, b"mine")
        assert listener.receive(PATIENCE) == b"mine"
    with pytest.raises(farcopy.ClosedError):
        listener.receive()
    with agent.listen(host=HOST) as listener, pytest.raises(farcopy.PermissionDeniedError):
        farcopy.send_metadata(HOST, listener.port, b"mine")


def test_a_port_that_refuses_or_stays_silent():
    with socket.socket() as held:
        held.bind((HOST, 0))
        port = held.getsockname()[1]
        with pytest.raises(farcopy.PeerLostError):
            farcopy.fetch_metadata(HOST, port)
        held.listen()
        with pytest.raises(farcopy.TimedOutError):
            farcopy.fetch_metadata(HOST, port, timeout=0.05)

        with ctrl_c():
            farcopy.fetch_metadata(HOST, port)


def test_a_bad_port_is_refused(agent):
    with pytest.raises(farcopy.Error, match="port"):
        agent.listen(1 << 16, host=HOST)
