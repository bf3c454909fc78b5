import itertools

import pytest
from launching import run_launcher


@pytest.fixture(
    params=itertools.product(["mpirun", "torchrun"], ["one-host", "namespaces"]), ids="-".join
)
def launch(request):
    """Runs 4 ranks of a command, and gives their output. `apart` is true across namespaces."""

    def run(*command):
        return run_launcher(*request.param, *command)

    run.apart = request.param[1] == "namespaces"
    return run
