"""examples/halo_exchange.c under the real launchers."""

import os
import re
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("FARCOPY_BUILD", Path(__file__).resolve().parents[2] / "build"))


@pytest.mark.slow
def test_four_ranks_give_the_serial_result(launch):
    output = launch(BUILD / "examples/halo_exchange")
    mapped = re.search(r"^4 ranks, (\d) of the others mapped.* 0 of 32000 cells differ", output)
    assert mapped, output
    assert (mapped[1] == "0") == launch.apart
