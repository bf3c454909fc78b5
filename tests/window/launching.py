import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_launcher(launcher, layout, *command):
    """Runs the script `launch`, and gives its output."""
    done = subprocess.run(
        [Path(__file__).with_name("launch"), launcher, layout, *command],
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    if done.returncode == 77:
        pytest.skip(done.stdout.splitlines()[-1].removeprefix("skipped: "))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
