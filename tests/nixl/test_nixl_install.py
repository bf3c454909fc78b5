"""farcopy-nixl answers to NIXL's names, and lives beside NVIDIA's wheels."""

import importlib
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import farcopy_nixl
import pytest
from installing import REDIRECT, Environment, build_wheel, download_wheels

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "nixl-compat"
NAMES = ("nixl", "nixl_cu12", "nixl_cu13")

# What vLLM checks, and then which library each name gives.
REPORT = """
import importlib, importlib.metadata as metadata
first = metadata.packages_distributions()["nixl"][0]
for name in ("nixl_cu13", "nixl"):
    importlib.import_module(name + "._api").nixl_agent_config()
from scenarios.tools import library
print(first, metadata.version(first), library())
"""
OURS = "farcopy-nixl 1.5.2 farcopy"
NVIDIAS = "nixl 1.5.2 nvidia"


def run(*command, **variables):
    """The last line of a command's output."""
    done = subprocess.run(
        command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=300
    )
    return done.returncode, (done.stderr if done.returncode else done.stdout).strip().split("\n")[
        -1
    ]


@pytest.mark.parametrize("part", ["", "._api", "._bindings", "._utils", ".logging"])
def test_every_name_gives_the_same_module(part):
    real = importlib.import_module("farcopy_nixl" + part)
    assert [importlib.import_module(name + part) for name in NAMES] == [real] * 3
    assert real.__spec__.name == real.__name__ == "farcopy_nixl" + part


def test_a_module_that_does_not_exist_is_not_found():
    with pytest.raises(ModuleNotFoundError, match=r"nixl_cu12\.nonesuch"):
        importlib.import_module("nixl_cu12.nonesuch")


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_loads_in_a_new_process_under_any_name(name):
    descs = farcopy_nixl.nixlXferDList(farcopy_nixl.DRAM_SEG, [(1, 2, 3)])
    program = f"""
import pickle
kind = pickle.loads(b"c{name}._bindings\\nnixlXferDList\\n.")
descs = pickle.loads({pickle.dumps(descs)!r})
print(type(descs) is kind, descs[0])
"""
    assert run(sys.executable, "-c", program) == (0, "True (1, 2, 3)")


@pytest.mark.parametrize(
    ("choice", "error"),
    [
        (
            "nvidia",
            "ModuleNotFoundError: FARCOPY_NIXL is nvidia, but NVIDIA's nixl is not installed",
        ),
        ("ucx", "ImportError: FARCOPY_NIXL is 'ucx', not farcopy or nvidia"),
    ],
)
def test_a_choice_that_cannot_be_met_is_an_error(choice, error):
    command = (sys.executable, "-S", "-c", "import nixl")
    assert run(*command, FARCOPY_NIXL=choice, PYTHONPATH=f"{SOURCE}:{REDIRECT.parent}") == (
        1,
        error,
    )


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Ours and NVIDIA's, each as the list of its files."""
    ours, nvidias = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("nvidias")
    return {"ours": build_wheel(SOURCE, ours), "nvidias": download_wheels("nvidia", nvidias)}


def report(environment, **variables):
    status, line = run(environment.python, "-c", REPORT, PYTHONPATH=str(HERE), **variables)
    assert status == 0, line
    return line


@pytest.mark.slow
def test_the_wheels_share_no_file(wheels):
    ours, nvidias = (
        {name for wheel in wheels[whose] for name in zipfile.ZipFile(wheel).namelist()}
        for whose in ("ours", "nvidias")
    )
    assert {"nixl-stubs/_api.pyi", "farcopy_nixl-1.5.2.dist-info/top_level.txt"} <= ours
    assert not {name.split("/")[0] for name in ours} & {name.split("/")[0] for name in nvidias}


@pytest.mark.slow
@pytest.mark.parametrize("order", [("ours", "nvidias"), ("nvidias", "ours")], ids="-".join)
@pytest.mark.parametrize("removed", ["ours", "nvidias"])
def test_install_in_either_order_and_remove_either(wheels, tmp_path, order, removed):
    environment = Environment(tmp_path)
    for whose in order:
        environment.pip("install", "--no-deps", "--no-index", "--no-compile", *wheels[whose])
    assert report(environment) == OURS
    assert report(environment, FARCOPY_NIXL="nvidia") == NVIDIAS

    environment.pip("uninstall", "--yes", *(w.name.split("-")[0] for w in wheels[removed]))
    assert report(environment) == (NVIDIAS if removed == "ours" else OURS)
