import faulthandler
import os
import sys
import uuid
from pathlib import Path

import botocore.session
import farcopy
import pytest

HERE = Path(__file__).parent
sys.path += [str(HERE.parent), str(HERE.parents[1] / "nixl")]  # for proxy and scenarios.tools

from proxy import Proxy  # noqa: E402
from scenes import Scene, Store  # noqa: E402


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
