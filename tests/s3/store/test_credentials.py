"""Where credentials come from, what a refusal says, and which certificates pass."""

import gc
import json
import logging
import os
import subprocess
import sys
import threading
import time

import botocore.credentials
import botocore.session
import farcopy
import pytest
from farcopy import READ, Credentials, Status
from proxy import Proxy, error
from scenarios.tools import PATIENCE, until
from scenes import MIB, zeros

ACCESS, SECRET = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]


@pytest.fixture
def no_variables(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def temporary(**policy):
    """Credentials with a session token, from MinIO's own token service."""
    service = botocore.session.Session().create_client(
        "sts", "us-east-1", aws_access_key_id=ACCESS, aws_secret_access_key=SECRET
    )
    given = service.assume_role(RoleArn="arn:aws:iam::0:role/any", RoleSessionName="test", **policy)
    return Credentials(
        *map(given["Credentials"].get, ("AccessKeyId", "SecretAccessKey", "SessionToken"))
    )


def test_parameters_come_before_variables(store, scene, monkeypatch):
    access_key, secret_key, token, _ = temporary()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    bucket = farcopy.Bucket(
        store.name, access_key=access_key, secret_key=secret_key, session_token=token
    )
    scene(bucket, s3_part_size="64k").write("key", zeros(MIB))
    assert store.get("key") == bytes(MIB)


def test_variables_may_hold_a_session_token(store, scene, monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    for name, value in zip(names, temporary()):
        monkeypatch.setenv(name, value)
    scene().write("key", zeros(1))
    assert store.keys() == ["key"]


def test_a_refused_credential_names_the_key_and_fails_every_block(store, scene):
    store.put("key", b"ab")
    one = scene(farcopy.Bucket(store.name, access_key=ACCESS, secret_key="wrong-secret"))
    transfer = one.transfer(READ, [("key", 0, zeros(1)), ("other", 0, zeros(1))])
    with pytest.raises(farcopy.AuthError, match=r"/key: .*SignatureDoesNotMatch"):
        transfer.post().wait()
    assert transfer.results() == [Status.AUTH] * 2
    for length in (1, 900_000, 3 * MIB, 20 * MIB):  # The store refuses some before it has them.
        with pytest.raises(farcopy.AuthError, match=r"/key: .*SignatureDoesNotMatch"):
            one.write("key", zeros(length))
    with pytest.raises(farcopy.AuthError, match=r"/key: .*403"):
        one.agent.query_objects(one.bucket, ["key"])


def test_a_policy_that_forbids_the_access(store, scene):
    store.put("key", b"x")
    reading = {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::*"]}
    keys = temporary(Policy=json.dumps({"Version": "2012-10-17", "Statement": [reading]}))
    one = scene(farcopy.Bucket(store.name, credentials=lambda: keys))
    assert one.read("key", 1) == b"x"
    with pytest.raises(farcopy.PermissionDeniedError, match=r"/key: .*AccessDenied"):
        one.write("key", zeros(1))


def test_without_credentials_requests_go_unsigned(store, scene, no_variables):
    store.put("key", b"x")
    with pytest.raises(farcopy.AuthError, match="no credentials were found"):
        scene().read("key", 1)
    public = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{store.name}/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [public]})
    store.client.put_bucket_policy(Bucket=store.name, Policy=policy)
    assert scene().read("key", 1) == b"x"


def test_the_callback_is_asked_once_and_again_after_a_refusal(store, proxy, scene):
    store.put("key", b"x")
    answers, expired = [temporary(), temporary()], []

    def rule(request):
        if request.headers["x-amz-security-token"] in expired:
            return error(400, "ExpiredToken")
        return request.forward()

    proxy.rule = rule
    first = answers[-1]
    one = scene(farcopy.Bucket(store.name, endpoint=proxy.url, credentials=answers.pop))
    keys = ["key"] * 20
    assert all(one.agent.query_objects(one.bucket, keys))
    assert len(answers) == 1
    expired.append(first.session_token)
    transfers = [one.transfer(READ, [("key", 0, zeros(1))]).post() for _ in keys]
    assert all(transfer.wait() for transfer in transfers)
    assert not answers


def test_a_query_renews_an_expired_token(store, proxy, scene):
    answers = [temporary(), temporary()]
    expired = answers[-1].session_token
    proxy.rule = lambda r: (
        error(400, "ExpiredToken") if r.headers["x-amz-security-token"] == expired else r.forward()
    )
    one = scene(farcopy.Bucket(store.name, endpoint=proxy.url, credentials=answers.pop))
    assert (one.agent.query_objects(one.bucket, ["key"]), answers) == ([None], [])


def test_a_forbidden_key_leaves_the_others_their_credentials(store, proxy, scene):
    store.put("key", b"x")
    calls = []

    def fetch():
        calls.append(time.monotonic())
        if calls[1:]:
            raise ConnectionError
        return Credentials(ACCESS, SECRET)

    proxy.rule = lambda r: r.forward() if r.key == "key" else error(403, "AccessDenied")
    one = scene(farcopy.Bucket(store.name, endpoint=proxy.url, credentials=fetch))
    for _ in range(20):
        with pytest.raises(farcopy.PermissionDeniedError):
            one.read("forbidden", 1)
        assert one.read("key", 1) == b"x"
    # Refusals ask once in 5 s, and so does a refresh that has failed.
    assert 2 <= len(calls) <= 2 + 2 * ((calls[-1] - calls[0]) // 5)


def test_credentials_are_renewed_as_their_lifetime_ends(store, scene):
    store.put("key", b"x")
    lifetimes = [None, 1e-9, 0.05]
    one = scene(
        farcopy.Bucket(store.name, credentials=lambda: (ACCESS, SECRET, None, lifetimes.pop()))
    )
    assert until(lambda: one.read("key", 1) and not lifetimes)
    assert one.read("key", 1) == b"x"


def test_a_callback_that_fails_or_hangs(store, scene):
    def fail():
        raise KeyError("hush-hush")

    with pytest.raises(farcopy.AuthError, match=r"/key: .*the callback raised KeyError$"):
        scene(farcopy.Bucket(store.name, credentials=fail)).read("key", 1)
    with pytest.raises(farcopy.AuthError, match="control character"):
        scene(farcopy.Bucket(store.name, credentials=lambda: ("a", "b", "c\r\nd: e"))).read(
            "key", 1
        )
    never = threading.Event()
    one = scene(farcopy.Bucket(store.name, credentials=never.wait))
    with pytest.raises(farcopy.TimedOutError, match=r"/key: the (callback has not|request waits)"):
        one.read("key", 1, timeout=0.2)
    one.agent.release()
    never.set()


def test_the_callbacks_thread_ends_with_the_last_region(store):
    before = set(threading.enumerate())
    with farcopy.Agent(paths="s3") as agent:
        bucket = farcopy.Bucket(store.name, credentials=lambda: Credentials(ACCESS, SECRET))
        (thread,) = set(threading.enumerate()) - before
        region = agent.register_object(bucket, "key", length=1)
        del bucket
        gc.collect()
        agent.write([zeros(1)], None, [region])
        region.deregister()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_a_secret_that_the_store_quotes_reaches_no_error_or_log(store, proxy, scene, caplog):
    token, answers = "token-to-keep-quiet", iter([500, 500, 403])
    proxy.rule = lambda r: error(next(answers), token, f"bad: {r.headers['x-amz-security-token']}")
    bucket = farcopy.Bucket(
        store.name, endpoint=proxy.url, access_key="a", secret_key="b" * 9, session_token=token
    )
    caplog.set_level(1, "farcopy")
    farcopy.redirect_log(logging.getLogger("farcopy"))
    try:
        with pytest.raises(farcopy.AuthError) as caught:
            scene(bucket, log="trace").read("key", 1)
    finally:
        farcopy.redirect_log(None)
        farcopy.Agent(paths="s3", log="warn").release()
    assert "the store answered 500" in caplog.text
    shown = [caplog.text, str(caught.value), repr(bucket), repr(Credentials("a", token, token))]
    assert "token-to" not in "".join(shown)


def test_botocores_chain_gives_a_profiles_keys_and_region(
    store, proxy, scene, no_variables, tmp_path, monkeypatch
):
    program = tmp_path / "keys.py"
    keys = {
        "Version": 1,
        "AccessKeyId": ACCESS,
        "SecretAccessKey": SECRET,
        "Expiration": "2999-01-01T00:00:00Z",
    }
    program.write_text(f"print({json.dumps(keys)!r})")
    config = tmp_path / "config"
    config.write_text(
        f"[profile work]\nregion = far-1\ncredential_process = {sys.executable} {program}"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "work")
    signatures = []
    proxy.rule = lambda r: signatures.append(r.headers["authorization"]) or r.forward()
    scene().write("key", zeros(1))
    assert "/far-1/s3/" in signatures[0]


@pytest.mark.parametrize("asked", ["", "parameter", "variable"])
def test_instance_metadata_is_left_out_unless_asked_for(
    store, scene, no_variables, monkeypatch, asked
):
    """Both providers are replaced here, so nothing is sent to any address."""
    loaded = []
    for provider in (
        botocore.credentials.InstanceMetadataProvider,
        botocore.credentials.ContainerProvider,
    ):
        monkeypatch.setattr(provider, "load", lambda self: loaded.append(self.METHOD))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false" if asked == "variable" else "")
    bucket = farcopy.Bucket(store.name, instance_metadata=asked == "parameter")
    with pytest.raises(farcopy.AuthError, match="no credentials"):
        scene(bucket).read("key", 1)
    assert set(loaded) == ({"iam-role", "container-role"} if asked else set())


@pytest.fixture
def secure(tmp_path):
    """A proxy with a certificate of its own making, for 127.0.0.1 alone."""
    pem = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", pem, "-out", tmp_path / "trusted.pem"]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    pem.write_text(pem.read_text() + (tmp_path / "trusted.pem").read_text())
    made = Proxy(0, 9000, certificate=pem)
    yield made.url, tmp_path / "trusted.pem"
    made.close()


def test_certificates_are_checked(store, scene, secure, monkeypatch):
    url, trusted = secure
    for options in (
        {"endpoint": url},
        {"endpoint": url.replace("127.0.0.1", "localhost"), "ca_bundle": trusted},
        {"endpoint": url, "ca_bundle": "/no/such/file"},
    ):
        with pytest.raises(farcopy.AuthError, match=r"/key: .*certificate"):
            scene(farcopy.Bucket(store.name, **options)).write("key", zeros(1))
    assert not store.keys()

    monkeypatch.setenv("AWS_CA_BUNDLE", str(trusted))
    one = scene(farcopy.Bucket(store.name, endpoint=url.removeprefix("https://")))
    one.write("key", zeros(3 * MIB) + 7)
    assert one.read("key", 3 * MIB) == b"\7" * 3 * MIB
