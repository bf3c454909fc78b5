"""examples/hash_table.py under the real launchers."""

import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/hash_table.py"


@pytest.mark.slow
def test_four_ranks_give_the_serial_result(launch):
    output = launch(sys.executable, EXAMPLE)
    assert "4 ranks counted 2000 words" in output
    assert "The table equals the serial result." in output
