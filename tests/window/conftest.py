import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(
    params=itertools.product(["mpirun", "torchrun"], ["one-host", "namespaces"]), ids="-".join
)
def launch(request):
    """Runs 4 ranks of a command, and gives their output. `apart` is true across namespaces."""

    def run(*command):
        done = subprocess.run(
            [Path(__file__).with_name("launch"), *request.param, *command],
            env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            timeout=240,
        )
        if done.returncode == 77:
            pytest.skip(done.stdout.splitlines()[-1].removeprefix("skipped: "))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.apart = request.param[1] == "namespaces"
    return run
