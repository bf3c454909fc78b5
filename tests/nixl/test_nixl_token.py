"""NIXL's listener, when the program sets no token."""

from scenarios.tools import Side, free_port, until

HOST = "127.0.0.1"


def test_the_listener_lets_in_the_same_home_alone(monkeypatch, tmp_path_factory, log):
    ours, theirs = (str(tmp_path_factory.mktemp("home")) for _ in range(2))
    port = free_port()
    monkeypatch.delenv("FARCOPY_TOKEN")
    monkeypatch.setenv("HOME", ours)
    far = Side("far", enable_listen_thread=True, listen_port=port)
    near = Side("near")

    monkeypatch.setenv("HOME", theirs)
    near.agent.fetch_remote_metadata(far.name, HOST, port)
    assert until(lambda: "FARCOPY_TOKEN" in log.text or near.agent.check_remote_metadata("far"))
    assert not near.agent.check_remote_metadata("far")

    monkeypatch.setenv("HOME", ours)
    near.agent.fetch_remote_metadata(far.name, HOST, port)
    assert until(lambda: near.agent.check_remote_metadata("far"))
