"""What farcopy says of cuFile, and its build against the headers and libraries of old releases."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ["FARCOPY_BUILD"])
STANDIN = BUILD / "standin"

pytestmark = pytest.mark.skipif(
    not (STANDIN / "gds/libcufile.so.0").exists(), reason="farcopy was built without cufile.h"
)


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_cufile(folder, **variables):
    return {**os.environ, "LD_LIBRARY_PATH": f"{STANDIN}:{folder}", **variables}


@pytest.mark.parametrize(
    ("folder", "variables", "available", "words", "dma"),
    [
        ("gds", {}, True, "compatibility mode", False),
        ("gds", {"STANDIN_CUFILE_DMA": "20"}, True, "with DMA for NFS, a local disk", True),
        ("gds", {"STANDIN_CUFILE_BROKEN": "1"}, False, "did not start", False),
        ("gds_12_0", {}, True, "cuFile 1.5.1", False),
    ],
)
def test_info_starts_cufile_to_say_what_it_does(folder, variables, available, words, dma):
    rows = run(
        [BUILD / "farcopy", "info", "--json"], env=with_cufile(STANDIN / folder, **variables)
    )
    (gds,) = (row for row in map(json.loads, rows.splitlines()) if row["path"] == "gds")
    assert words in gds["detail"]
    assert (gds["available"], "with DMA" in gds["detail"]) == (available, dma)


def from_pypi(name, version, folder):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
    run([*pip, f"{name}=={version}.*"])


def from_conda_forge(name, version, folder):
    if not shutil.which("micromamba"):
        pytest.skip("releases before CUDA 12.6 are not on PyPI, and micromamba is missing")
    create = ["micromamba", "create", "--yes", "--no-deps", "--prefix", folder]
    channel = ["--override-channels", "--channel", "conda-forge"]
    run([*create, *channel, f"{name}={version}", f"{name}-dev={version}"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("install", "name", "version"),
    [
        (from_conda_forge, "libcufile", "1.6.1"),  # CUDA 12.1
        (from_conda_forge, "libcufile", "1.7.2"),  # CUDA 12.2
        (from_pypi, "nvidia-cufile-cu12", "1.11"),  # CUDA 12.6
    ],
)
def test_an_old_release_builds_and_loads(install, name, version, tmp_path):
    install(name, version, tmp_path / "cufile")
    header = next(tmp_path.rglob("cufile.h"))
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    users = [each for each in commands if each["file"].endswith(("gds/cufile.c", "gds/standin.c"))]
    assert len(users) == 3
    for each in users:
        words = shlex.split(each["command"])
        words[words.index("-o") + 1] = tmp_path / "object"
        run([words[0], "-isystem", header.parent, *words[1:], "-Werror"], cwd=each["directory"])

    # This only loads the library, which could not start on the stand-in for the driver.
    probe = "import farcopy; print(*(p.detail for p in farcopy.Agent().paths() if p.name == 'gds'))"
    library = next(tmp_path.rglob("libcufile.so.0"))
    detail = run([sys.executable, "-c", probe], env=with_cufile(library.parent), cwd=tmp_path)
    assert detail.startswith(f"cuFile {version}")
