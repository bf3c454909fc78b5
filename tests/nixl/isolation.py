"""Runs Python with loopback alone, and with the sets of packages in packages/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def require_namespace():
    probe = subprocess.run([HERE / "isolated", "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"cannot make a network namespace: {probe.stderr}")


def install(name):
    """The folder that holds a set of packages."""
    command = [HERE / "packages/install", name, sys.executable]
    return subprocess.check_output(command, text=True).strip()


def run_python(folders, home, *arguments, **variables):
    """Gives its output. `folders` is its PYTHONPATH, in which None is left out."""
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    variables["HOME"] = str(home)
    # With a process namespace too, nothing that it started outlives it.
    command = [HERE / "isolated", "unshare", "--pid", "--kill-child", "--mount-proc"]
    command += ["sh", "-c", '"$@"; exit', "sh", sys.executable, *arguments]
    done = subprocess.run(
        command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    return done.stdout
