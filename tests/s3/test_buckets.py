"""What needs no store: the checks of buckets and keys, and an endpoint where nothing listens."""

import os
import signal
import socket
import threading

import farcopy
import numpy as np
import pytest
from farcopy import Kind, Status

KEYS = {"access_key": "tester", "secret_key": "hush-hush", "region": "here"}


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with farcopy.Agent(paths="s3,file") as made:
        (path,) = (path for path in made.paths() if path.name == "s3")
        if not path.available:
            pytest.skip(path.detail)
        yield made


@pytest.fixture
def nowhere(agent):
    """A bucket on a port that is ours, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield farcopy.Bucket("b", endpoint=f"http://127.0.0.1:{reserved.getsockname()[1]}", **KEYS)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("", {}, "bucket's name"),
        ("a/b", {}, "bucket's name"),
        ("..", {}, "bucket's name"),
        ("b", {"region": "a:b"}, "region's name"),
        ("b", {"endpoint": "ftp://127.0.0.1"}, "endpoint"),
        ("b", {"endpoint": "http://"}, "endpoint"),
        ("b", {"endpoint": "http://user:hush-hush@127.0.0.1"}, "endpoint"),
        ("b", {"endpoint": "http://127.0.0.1/?hush-hush"}, "endpoint"),
        ("b", {"secret_key": None}, "both an access key and a secret key"),
        ("b", {"session_token": "hush-hush\r\nHost: other"}, "control character"),
        ("b", {"credentials": lambda: None}, "not both"),
    ],
)
def test_a_bad_bucket_is_refused_and_shows_no_secret(agent, name, options, words):
    with pytest.raises(farcopy.InvalidError, match=words) as caught:
        farcopy.Bucket(name, **{**KEYS, **options})
    assert "hush" not in str(caught.value)


def test_limits(agent, nowhere):
    with pytest.raises(farcopy.LimitError, match="session token has more than 8191"):
        farcopy.Bucket("b", session_token="x" * 8192, **KEYS)
    agent.register_object(nowhere, "é" * 512)
    with pytest.raises(farcopy.LimitError, match="1024 bytes"):
        agent.register_object(nowhere, "é" * 512 + "x")
    with pytest.raises(farcopy.RangeError, match="overflow"):
        agent.register_object(nowhere, "key", offset=1 << 62, length=1 << 62)


def test_bad_keys_and_arguments(agent, nowhere):
    for key, words in (("", "empty"), ("a\0b", "zero character")):
        with pytest.raises(farcopy.InvalidError, match=words):
            agent.register_object(nowhere, key)
        with pytest.raises(farcopy.InvalidError, match=words):
            agent.query_objects(nowhere, ["good", key])
    with pytest.raises(TypeError, match="Bucket"):
        agent.register_object("b", "key")
    with pytest.raises(TypeError, match="sequence of keys"):
        agent.query_objects(nowhere, "key")
    assert agent.query_objects(nowhere, []) == []
    with farcopy.Agent(paths="file") as other, pytest.raises(farcopy.NoPathError, match="paths"):
        other.register_object(nowhere, "key")


def test_objects_are_a_kind_of_their_own(agent, nowhere, tmp_path):
    stored = agent.register_object(nowhere, "key", length=8, id=7, read_only=True)
    file = agent.open_file(tmp_path / "file", create=True, offset=8, length=8, id=7)
    memory = np.zeros(8, np.uint8)
    assert (stored.describe().kind, stored.file) == (Kind.OBJECT, 7)
    assert agent.create_list([stored]).describe().kind == Kind.OBJECT
    with pytest.raises(farcopy.RangeError, match="region of object 7"):
        agent.create_list([(8, 8, 7)], kind=Kind.OBJECT)
    with pytest.raises(farcopy.RangeError, match="region of file 7"):
        agent.create_list([(0, 8, 7)], kind=Kind.FILE)
    with pytest.raises(farcopy.MismatchError, match="both files and objects"):
        agent.create_list([stored, file])
    with pytest.raises(farcopy.PermissionDeniedError, match="object is read-only"):
        agent.write([memory], None, [stored])
    with pytest.raises(farcopy.InvalidError, match="remote side"):
        agent.read([stored], None, [memory])
    with pytest.raises(farcopy.InvalidError, match="an object"):
        agent.metadata([stored])
    assert agent.add_peer(agent.metadata()).describe().regions == 2


def test_an_endpoint_that_never_answered_fails_without_a_timeout(agent, nowhere):
    stored = agent.register_object(nowhere, "a key", length=8)
    with pytest.raises(farcopy.PeerLostError, match=r"s3://b/a key: .*connect") as caught:
        agent.read([np.zeros(8, np.uint8)], None, [stored], timeout=float("inf"))
    assert caught.value.results == [Status.PEER_LOST]
    with pytest.raises(farcopy.PeerLostError, match="s3://b/other"):
        agent.query_objects(nowhere, ["other"], timeout=float("inf"))


@pytest.fixture
def silent(agent):
    """A listening socket of ours, and a bucket there."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        yield server, farcopy.Bucket("b", endpoint=endpoint, **KEYS)


def test_a_request_that_is_given_up_is_reset(agent, silent):
    """After an orderly close, the kernel would go on to deliver what it has not sent yet."""
    server, bucket = silent
    stored = agent.register_object(bucket, "key", length=8)
    transfer = agent.create_transfer(farcopy.READ, [np.zeros(8, np.uint8)], None, [stored]).post()
    with server.accept()[0] as connection:
        assert connection.recv(4096).startswith(b"GET /b/key ")
        transfer.release()
        with pytest.raises(ConnectionResetError):
            connection.recv(4096)


def test_a_signal_ends_a_query(agent, silent):
    server, bucket = silent

    def interrupt():
        with server.accept()[0]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            agent.query_objects(bucket, ["key"], timeout=float("inf"))
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("kind", [Kind.FILE, Kind.OBJECT])
def test_another_file_or_key_with_the_same_id_does_not_take_over(agent, nowhere, tmp_path, kind):
    def register(name):
        if kind == Kind.FILE:
            return agent.open_file(tmp_path / name, create=True, id=1)
        return agent.register_object(nowhere, name, id=1)

    _, meant = register("older"), register("meant")
    blocks = ([np.ones(8, np.uint8)], None, [(0, 8, 1)])
    transfer = agent.create_transfer(farcopy.WRITE, *blocks, remote_kind=kind)
    meant.deregister()
    with pytest.raises(farcopy.StaleError):
        transfer.post().wait()
    assert not any(file.read_bytes() for file in tmp_path.iterdir())


def test_a_forked_child_makes_buckets_of_its_own(agent, nowhere):
    if not (child := os.fork()):
        try:
            own = farcopy.Agent(paths="s3")
            own.register_object(farcopy.Bucket("b", **KEYS), "key")
            own.register_object(nowhere, "key")
        except farcopy.ForkedError:
            os._exit(0 if own.describe().regions == 1 else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
