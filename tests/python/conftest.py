import faulthandler
import os
import sys

import farcopy
import numpy as np
import pytest
from others import Other

os.environ["FARCOPY_INTERFACES"] = "lo"


@pytest.fixture(autouse=True)
def no_hang(request):
    """A test that hangs in C ends the run, with every thread's stack."""
    limit = 900 if request.node.get_closest_marker("slow") else 100
    faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def agent():
    with farcopy.Agent("test") as made:
        yield made


@pytest.fixture
def other():
    with Other() as process:
        yield process


@pytest.fixture(scope="session")
def spare_process():
    with Other() as process:
        yield process


@pytest.fixture
def partner(spare_process):
    """Like `other`, but only its agent is new, which is quicker."""
    spare_process("agent.close(); agent = farcopy.Agent('other')")
    yield spare_process
    spare_process.resume()
    spare_process("agent.close()")  # or it would pass for the restart of a killed "other"


class Stall:
    """A connected peer that is stopped, so that no write to it can end."""

    def __init__(self, agent, other):
        self.agent = agent
        self.other = other
        self.peer, self.remote = other.share(agent, 1 << 20)
        self.memory = np.zeros(1 << 20, np.uint8)
        self.local = agent.register(self.memory)
        agent.write(self.local, self.peer, self.remote)
        other.stop()

    def write(self, **options):
        self.agent.write(self.local, self.peer, self.remote, **options)

    def post(self, **options):
        transfer = self.agent.create_transfer(
            farcopy.WRITE, self.local, self.peer, self.remote, **options
        )
        return transfer.post()


@pytest.fixture
def stall(agent, partner):
    return Stall(agent, partner)
