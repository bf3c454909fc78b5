import logging
import multiprocessing
import os
from pathlib import Path

import pytest
from isolation import install, require_namespace, run_python
from scenarios.tools import PATIENCE, Side, Stoppable, library

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def on_farcopy(monkeypatch):
    monkeypatch.setenv("FARCOPY_INTERFACES", "lo")
    assert library() == "farcopy"


@pytest.fixture(params=["", "ring", "tcp"], ids=["default", "ring", "tcp"])
def path(request, monkeypatch):
    monkeypatch.setenv("FARCOPY_PATHS", request.param)
    if not request.param:
        monkeypatch.delenv("FARCOPY_PATHS")
    return request.param


def serve(pipe, name, size, variables):
    os.environ.clear()
    os.environ.update(variables)
    side = Side(name, size)
    pipe.send((side.base, side.agent.get_agent_metadata()))
    while request := pipe.recv():
        function, arguments = request
        pipe.send(function(side, *arguments))


class Target(Side, Stoppable):
    """A Side in another process. `call` runs a function of a module there, on that Side."""

    def __init__(self, near, name, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["nixl", "numpy.random", "pytest"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=serve, args=(theirs, name, size, dict(os.environ)), daemon=True
        )
        self.process.start()
        theirs.close()
        self.name = name
        self.agent = near.agent  # only makes descriptor lists
        self.base, self.blob = self.result()

    def begin(self, function, *arguments):
        self.pipe.send((function, arguments))

    def result(self):
        assert self.pipe.poll(2 * PATIENCE)
        return self.pipe.recv()

    def call(self, function, *arguments):
        self.begin(function, *arguments)
        return self.result()


@pytest.fixture
def apart():
    """Makes an initiator here, and a target that it knows in another process."""
    targets = []

    def make(size=1 << 16, near=None):
        near = near or Side("near", size, capture_telemetry=True)
        targets.append(Target(near, "far", size))
        near.agent.add_remote_agent(targets[-1].blob)
        return near, targets[-1]

    yield make
    for target in targets:
        target.kill()


@pytest.fixture(scope="session")
def run_isolated(tmp_path_factory):
    """Runs Python with loopback alone, and with these sets of packages ahead of its own."""
    require_namespace()

    def run(packages, *arguments, **variables):
        folders = [*map(install, packages), HERE, os.environ.get("PYTHONPATH")]
        variables["FARCOPY_NIXL"] = "nvidia" if "nvidia" in packages else "farcopy"
        return run_python(folders, tmp_path_factory.mktemp("home"), *arguments, **variables)

    return run


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nixl"), "propagate", True)
    return caplog
