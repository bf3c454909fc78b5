import sys
from pathlib import Path

import pytest

NIXL = Path(__file__).parents[1] / "nixl"
sys.path.append(str(NIXL))  # for its tools, and its sets of packages

from engine_tools import Apart, library  # noqa: E402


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
