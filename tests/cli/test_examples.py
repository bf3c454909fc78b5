"""The program behind `make demo`."""

import re
import subprocess

import pytest
from command import BUILD, PATIENCE, environment


def hand_off(**variables):
    return subprocess.run(
        [BUILD / "examples/kv_handoff"],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.mark.parametrize(("paths", "taken"), [("", "mapped"), ("tcp", "tcp")])
def test_the_handoff_checks_its_bytes_and_prints_the_speed(paths, taken):
    done = hand_off(FARCOPY_PATHS=paths)
    assert done.returncode == 0, done.stderr
    assert f"on the {taken} path" in done.stdout
    assert re.search(r"Every byte is right\. Median speed: [\d.]+ GB/s", done.stdout)


def test_the_handoff_fails_on_a_lost_byte():
    done = hand_off(FARCOPY_BACKEND_DIR=BUILD / "tests/lossy", LOSE_FROM="3")
    assert done.returncode == 1
    assert "a wrong byte arrived" in done.stderr
    assert "Every byte is right" not in done.stdout
