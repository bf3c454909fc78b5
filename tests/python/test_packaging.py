"""Installs the package as users do, into a new environment, and uses it outside the checkout."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import farcopy
import pytest
from others import ROOT, guide_programs, run_program

pytestmark = pytest.mark.slow

QUICKLY = "--config-settings=cmake.build-type=None"


@pytest.fixture
def pip(tmp_path, monkeypatch):
    """Runs pip for the environment in tmp_path/venv, which starts with no package at all."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
    run_program(sys.executable, "-m", "venv", "--without-pip", "venv")
    command = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "--no-cache-dir"]
    return lambda *arguments: run_program(*command, *arguments, timeout=500)


def use_what_was_installed():
    Path("program.py").write_text(guide_programs(gpu=False)[0])
    assert run_program("venv/bin/python", "program.py") == "b'thanks'\n"
    assert run_program("venv/bin/farcopy", "--version") == f"farcopy {farcopy.__version__}\n"
    maps = run_program(
        "venv/bin/python", "-c", "import farcopy; print(open('/proc/self/maps').read())"
    )
    (library,) = set(re.findall(r"\S+/libfarcopy\S+", maps))
    assert Path(library).is_relative_to(Path("venv").resolve())
    return Path(library).read_bytes()


def test_the_manylinux_wheels(pip):
    run_program(ROOT / "scripts/make-wheels", "dist", timeout=600)
    (wheel,) = Path("dist").glob("farcopy-*manylinux*")
    assert "-cp311-abi3-" in wheel.name or sys.version_info < (3, 11)
    with zipfile.ZipFile(wheel) as archive:
        assert {"farcopy/py.typed", "farcopy/_native.pyi"} <= set(archive.namelist())
    pip("install", "--no-index", wheel)
    library = use_what_was_installed()
    for opened in (b"libcuda", b"libcufile", b"libibverbs", b"libfabric", b"libcurl"):
        assert opened + b".so" in library
    pip("install", "--no-index", "--no-deps", *Path("dist").glob("farcopy_*"))
    run_program("venv/bin/python", "-c", "import mooncake.engine")


OLDEST = """
import os, sys, farcopy

def work():
    with farcopy.Agent() as agent:
        group = agent.create_group(0, 1, lambda own: [own])
        for _ in range(200):
            farcopy.redirect_log(None), farcopy.flush_cache(), farcopy._native._sweep_dropped()
            agent.notify(None, b"text")
            assert agent.queue().wait()[0].message == b"text"
            with group.create_window(bytearray(1 << 20)) as window:
                with window.put(bytes(1 << 20), 0, request=True) as request:
                    request.test()

def counts():
    return [sys.getrefcount(each) for each in (None, True, False)]

work()
before = counts()
work()
assert all(abs(now - then) < 50 for now, then in zip(counts(), before)), (before, counts())
"""


def conda_python(folder, version):
    packages = [f"python{version}", "pip"]
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", Path(folder).resolve()]
    run_program(*create, "--channel", "conda-forge", *packages, timeout=400)
    return f"{folder}/bin/python"


# The headers of 3.12 have one fault that shows on 3.11, and those of later versions have another.
@pytest.mark.parametrize("builder", ["=3.12", ">3.12"])
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba installs the other Pythons")
def test_a_wheel_from_a_newer_python_runs_on_the_oldest(pip, builder):
    newer, oldest = conda_python("newer", builder), conda_python("oldest", "=3.11")
    no_gpu = "--config-settings=cmake.define.FARCOPY_CUDA=OFF"
    build = ["wheel", no_gpu, QUICKLY, "--wheel-dir", "dist", ROOT]
    run_program(newer, "-m", "pip", *build, timeout=600)
    (wheel,) = Path("dist").iterdir()
    assert "-cp311-abi3-" in wheel.name
    for python in (oldest, newer):
        run_program(python, "-m", "pip", "install", "--no-index", wheel)
        run_program(python, "-X", "dev", "-c", OLDEST)
        Path("program.py").write_text(guide_programs(gpu=False)[0])
        assert run_program(python, "program.py") == "b'thanks'\n"


def test_a_git_url_without_a_cuda_toolkit(pip, monkeypatch):
    if not (ROOT / ".git").exists():
        pytest.skip("the sources are not a git checkout")
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    hidden = ";".join(folder for folder in folders if Path(folder, "nvcc").exists())
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    # Where nvcc shares a folder with the compiler, hiding it would hide both.
    off = Path(shutil.which("cc")).with_name("nvcc").exists()
    define = "FARCOPY_CUDA=OFF" if off else f"CMAKE_IGNORE_PATH={hidden}"
    pip("install", QUICKLY, f"--config-settings=cmake.define.{define}", f"git+{ROOT.as_uri()}")
    assert b"libcuda.so" not in use_what_was_installed()
