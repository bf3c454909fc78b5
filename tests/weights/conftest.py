import contextlib
import faulthandler
import os
import sys
from pathlib import Path

import pytest
from farcopy.weights import Publisher, Subscriber

sys.path.append(str(Path(__file__).parents[1] / "python"))  # for `others`

from others import Other

os.environ["FARCOPY_INTERFACES"] = "lo"


@pytest.fixture(autouse=True)
def no_hang(request):
    """A test that hangs in C ends the run, with every thread's stack."""
    limit = 900 if request.node.get_closest_marker("slow") else 200
    faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


class Job(contextlib.ExitStack):
    """Publishers, subscribers and processes around one directory, which all end with the test."""

    address = "127.0.0.1:0"

    def publisher(self, tensors, rank=0, size=1, **options):
        made = Publisher(self.address, tensors, rank, size, **options)
        self.callback(made.release)
        self.address = made.address
        return made

    def publish(self, *ranks, version=1, **options):
        """Makes a publisher of each mapping, and has all publish."""
        made = [self.publisher(each, i, len(ranks), **options) for i, each in enumerate(ranks)]
        for publisher in made:
            publisher.publish(version)
        return made

    def subscriber(self, tensors, **options):
        return self.enter_context(Subscriber(self.address, tensors, **options))

    def process(self, **environment):
        other = self.enter_context(Other(environment))
        other("from farcopy.weights import *; import threading", address=self.address)
        return other


@pytest.fixture
def job():
    with Job() as made:
        yield made
