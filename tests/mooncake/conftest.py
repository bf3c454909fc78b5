import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NIXL = HERE.parent / "nixl"
sys.path.append(str(NIXL))  # for its tools, and its sets of packages

from engine_tools import Apart, library  # noqa: E402
from isolation import install, require_namespace, run_python  # noqa: E402


@pytest.fixture(autouse=True)
def on_farcopy(monkeypatch):
    monkeypatch.setenv("FARCOPY_INTERFACES", "lo")
    assert library() == "farcopy"


@pytest.fixture(params=["host", "tcp"])
def path(request, monkeypatch):
    if request.param == "tcp":
        monkeypatch.setenv("MC_FORCE_TCP", "1")
    return request.param


@pytest.fixture
def apart():
    """Makes sides in other processes."""
    made = []

    def make(*arguments, **keywords):
        made.append(Apart(*arguments, **keywords))
        return made[-1]

    yield make
    for side in made:
        side.kill()


@pytest.fixture(scope="session")
def run_isolated(tmp_path_factory):
    """Runs Python with these sets of packages, and with loopback alone: Mooncake's own engine
    binds and probes every interface, and there no port is taken."""
    require_namespace()

    def run(packages, *arguments, **variables):
        folders = [os.environ.get("PYTHONPATH"), *map(install, packages), HERE, NIXL]
        return run_python(folders, tmp_path_factory.mktemp("home"), *arguments, **variables)

    return run
