import faulthandler
import os
import subprocess
import sys
import uuid
from pathlib import Path

import botocore.session
import farcopy
import pytest

HERE = Path(__file__).parent
sys.path += [str(HERE.parent), str(HERE.parents[1] / "nixl")]  # for proxy and scenarios.tools

from proxy import Proxy  # noqa: E402
from scenes import ROOT, Scene, Store  # noqa: E402


@pytest.fixture(autouse=True)
def no_hang():
    """A test that hangs in C ends the run, with every thread's stack."""
    faulthandler.dump_traceback_later(400, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="session")
def client():
    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        aws_access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    )


@pytest.fixture
def store(client):
    made = Store(client, f"test-{uuid.uuid4().hex}")
    yield made
    made.empty()


@pytest.fixture
def proxy():
    made = Proxy(0, 9000)
    yield made
    made.close()


@pytest.fixture
def scene(store, proxy, monkeypatch):
    """Makes agents, with these options, whose bucket lies behind the proxy."""
    scenes = []

    def make(bucket=None, **options):
        for name in [name for name in options if name.startswith("s3_")]:
            monkeypatch.setenv(f"FARCOPY_{name.upper()}", str(options.pop(name)))
        bucket = bucket or farcopy.Bucket(store.name, endpoint=proxy.url)
        scenes.append(Scene(farcopy.Agent(paths="s3", **options), bucket))
        return scenes[-1]

    yield make
    for each in scenes:
        each.agent.release()


@pytest.fixture
def run(store):
    """Runs a client with these sets of packages, behind the proxy that spoils at random."""

    def run_client(packages, *arguments):
        folders = [ROOT / "build/packages" / name for name in packages]
        folders += [ROOT / "tests/nixl", os.environ["PYTHONPATH"]]
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "FARCOPY_NIXL": "nvidia" if "nvidia-obj" in packages else "farcopy",
            "AWS_DEFAULT_BUCKET": store.name,
            "AWS_ENDPOINT_OVERRIDE": os.environ["S3_FAULTY_ENDPOINT"],
            "HF_HUB_OFFLINE": "1",
            "LMCACHE_TRACK_USAGE": "false",
        }
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=380)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
        return done.stdout

    return run_client
