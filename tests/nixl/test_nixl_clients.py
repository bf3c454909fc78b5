"""Real clients, as PyPI has them."""

import re
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CLIENTS = Path(__file__).parent / "clients"
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def needs_torch():
    pytest.importorskip("torch")


@pytest.fixture
def short_folder():
    """Ray puts sockets in it, and their paths have a limit."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def test_ray_passes_tensors_and_reports_a_killed_source(run_isolated, short_folder):
    output = run_isolated(["ray"], CLIENTS / "ray_transport.py", short_folder)
    assert re.search("the caller got:.*(RayDirectTransportError|ActorDiedError|died)", output, re.S)
    assert "verified on farcopy" in output


def test_the_ray_example_as_between_hosts(run_isolated, short_folder):
    example = EXAMPLES / "ray_weights.py"
    output = run_isolated(["ray"], example, RAY_TMPDIR=short_folder, FARCOPY_PATHS="tcp")
    assert output.count("the weights match") == 3


def test_lmcache_stores_and_loads_chunks(run_isolated, tmp_path):
    script = CLIENTS / "lmcache_storage.py"
    output = run_isolated(["lmcache"], script, tmp_path, LMCACHE_TRACK_USAGE="false")
    assert "verified on farcopy" in output


def test_dynamo_reads_and_writes(run_isolated):
    assert "verified on farcopy" in run_isolated(["dynamo"], CLIENTS / "dynamo_connect.py")
