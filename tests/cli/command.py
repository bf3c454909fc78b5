"""Runs the `farcopy` command of the build under test."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FARCOPY_BUILD", ROOT / "build"))
FARCOPY = BUILD / "farcopy"
PATIENCE = 120

# As little work as still runs every step.
ONE_ROUND = ["--rounds", "1", "--round-time", "1us"]
QUICK = ["--pool-size", "4M", *ONE_ROUND]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if "FARCOPY_" not in name}
    token = os.environ["FARCOPY_TOKEN"]
    return {**inherited, "FARCOPY_INTERFACES": "lo", "FARCOPY_TOKEN": token, **variables}


def run(*arguments, code=0, **variables):
    done = subprocess.run(
        [FARCOPY, *arguments],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == code, done.stderr
    return done


def rows(*arguments, **keywords):
    return [json.loads(line) for line in run(*arguments, "--json", **keywords).stdout.splitlines()]
