"""farcopy-mooncake against Mooncake's own wheel, and beside it."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from installing import REDIRECT, Environment, build_wheel, download_wheels
from isolation import require_namespace

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs"
SOURCE = HERE.parents[1] / "mooncake-compat"
DOCS = HERE.parents[1] / "docs/mooncake.md"

# For each row of the table in the docs, the observations that differ, and what farcopy gives.
INTENDED = {
    "Not provided": {
        "surface: get_engine": "raises NotImplementedError",
        "surface: get_engine_ptr": "raises NotImplementedError",
        "surface: rpc": "raises NotImplementedError",
        "initializing: ascend_direct": "False",
    },
    "Further methods": {"surface: stream methods": "4", "surface: array methods": "2"},
    "A port in the engine's name": {"initializing: port in the name": "True"},
    "Metadata servers": {"initializing: absent metadata server": "7001"},
    "A block across a peer's regions": {"regions: across remote regions": "tuple(0, True)"},
    "A batch that cannot begin": {"regions: async": "0"},
    "Bad arguments": {
        "registering: not mapped": "-1",
        "buffers: free a stranger": "-1",
        "peers: warm up nobody": "-1",
    },
}
EXPECTED = {label: outcome for row in INTENDED.values() for label, outcome in row.items()}


@pytest.fixture(scope="module")
def observe(run_isolated):
    def run(library, **variables):
        output = run_isolated(
            ["mooncake"], PROGRAMS / "contract.py", FARCOPY_MOONCAKE=library, **variables
        )
        result = json.loads(output)
        runs = result["scenarios"]
        assert result["library"] == library
        assert {name: each["exit"] for name, each in runs.items()} == dict.fromkeys(runs, 0)
        return {
            f"{name}: {label}": seen for name in runs for label, seen in runs[name]["seen"].items()
        }

    return run


@pytest.mark.slow
def test_only_the_intended_differences(observe):
    # On a host with a card, this has the wheel take the same transport as everywhere else.
    wheel = observe("original", MC_FORCE_TCP="1")
    assert [label for label in EXPECTED if wheel[label] == EXPECTED[label]] == []
    assert observe("farcopy", MC_FORCE_TCP="1") == {**wheel, **EXPECTED}
    assert observe("farcopy") == {**wheel, **EXPECTED}


def test_the_docs_have_a_row_for_each_difference():
    table = DOCS.read_text().partition("## Differences")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| ([^|†]+?) \|", table, re.MULTILINE)
    assert rows[1:] == list(INTENDED)


@pytest.mark.slow
def test_the_store_works_beside_the_engine(run_isolated):
    assert "verified on farcopy\n" in run_isolated(["mooncake"], PROGRAMS / "beside_store.py")


@pytest.mark.slow
def test_an_end_that_runs_mooncake_is_named_as_the_cause(run_isolated):
    log = run_isolated(["mooncake"], PROGRAMS / "mixed_ends.py")
    assert "both ends must run farcopy-mooncake" in log


@pytest.mark.slow
def test_checkpoint_engine_and_verl_move_the_right_weights(run_isolated):
    pytest.importorskip("torch")
    lines = run_isolated(["weight-clients"], PROGRAMS / "weight_clients.py").splitlines()
    assert lines == ["checkpoint_engine verified on farcopy", "verl verified on farcopy"]


def last_line(*command, **variables):
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).strip().split("\n")[-1]


# Whose engine there is, found as SGLang looks for it, and whether there is a store.
REPORT = """
from importlib.util import find_spec
assert find_spec("mooncake.engine")
import mooncake.engine
from mooncake import engine
from mooncake.engine import TransferEngine
assert engine is mooncake.engine and engine.TransferEngine is TransferEngine
print(engine.__name__, bool(find_spec("mooncake.store")))
"""


@pytest.mark.parametrize(
    ("choice", "line"),
    [
        ("", "farcopy_mooncake False"),
        (
            "original",
            "ModuleNotFoundError: FARCOPY_MOONCAKE is original, but Mooncake's mooncake is not"
            " installed",
        ),
        ("tent", "ImportError: FARCOPY_MOONCAKE is 'tent', not farcopy or original"),
    ],
)
def test_the_choice_on_the_path_without_mooncake(choice, line):
    variables = {"FARCOPY_MOONCAKE": choice, "PYTHONPATH": f"{SOURCE}:{REDIRECT.parent}"}
    assert last_line(sys.executable, "-S", "-c", REPORT, **variables) == line


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    return {"ours": build_wheel(SOURCE, ours)[0], "theirs": download_wheels("mooncake", theirs)[0]}


@pytest.mark.slow
def test_the_wheels_share_no_file(wheels):
    ours, theirs = (
        {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
        for wheel in wheels.values()
    )
    assert {"farcopy_mooncake.pth", "mooncake-stubs"} <= ours
    assert not ours & theirs


@pytest.mark.slow
@pytest.mark.parametrize("order", [("ours", "theirs"), ("theirs", "ours")], ids="-".join)
def test_install_in_either_order_and_remove_the_last(wheels, tmp_path, order):
    require_namespace()
    environment = Environment(tmp_path)

    def report(**variables):
        command = (HERE.parent / "nixl/isolated", environment.python, "-c", REPORT)
        return last_line(*command, PYTHONPATH="", **variables)

    for whose in order:
        environment.pip("install", "--no-deps", "--no-index", "--no-compile", wheels[whose])
    assert report() == "farcopy_mooncake True"
    assert report(FARCOPY_MOONCAKE="original") == "mooncake.engine True"
    environment.pip("uninstall", "--yes", wheels[order[1]].name.split("-")[0])
    assert report() == ("mooncake.engine True" if order[1] == "ours" else "farcopy_mooncake False")
