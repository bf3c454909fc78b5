"""Wheels, and new environments to install them in."""

import os
import subprocess
import sys
from pathlib import Path

import _farcopy_redirect
import farcopy
import numpy as np

REDIRECT = Path(_farcopy_redirect.__file__)
PIP = [sys.executable, "-m", "pip", "--quiet"]


def build_wheel(source, folder):
    subprocess.check_call([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source])
    return list(folder.iterdir())


def download_wheels(name, folder):
    """Those of a set in packages/."""
    pins = Path(__file__).parent / f"packages/{name}.txt"
    subprocess.check_call([*PIP, "download", "--no-deps", "--dest", folder, "-r", pins])
    return list(folder.iterdir())


class Environment:
    """A new environment, which borrows numpy and farcopy from this one."""

    def __init__(self, folder):
        subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", folder])
        self.python = folder / "bin/python"
        (site,) = folder.glob("lib/*/site-packages")
        numpy = Path(np.__file__).parent
        for package in (
            Path(farcopy.__file__).parent,
            REDIRECT,
            numpy,
            numpy.with_name("numpy.libs"),
        ):
            (site / package.name).symlink_to(package)

    def pip(self, *arguments):
        command = [*PIP, "--python", self.python, *arguments]
        subprocess.check_call(command, env={**os.environ, "PYTHONPATH": ""})
