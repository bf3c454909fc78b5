"""The scenarios on NVIDIA's wheel and on farcopy: every difference must be an intended one."""

import json
import re
from pathlib import Path

import pytest
from scenarios import MODULES

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs/nixl.md"

# For each row of the table in the docs, the observations that differ, and what farcopy gives.
INTENDED = {
    "Plugins": {
        "surface.plugins: UCX plugin parameters": (
            "dict(tuple('device_list', ''), tuple('engine_config', ''))"
        ),
        "surface.plugins: POSIX plugin parameters": "dict()",
    },
    "Device-side views": {
        "surface.names: nixl_ep": "False",
        "surface.names: HAVE_UCX_GPU_DEVICE_API": "False",
        "transfers.views: prepare": "raises nixlNotSupportedError",
    },
    "`device_list`": {
        "settings.devices: interface": "dict(tuple('device_list', 'lo'))",
        "settings.devices: empty": "dict(tuple('device_list', ''))",
    },
    "Agent names": {"surface.config: long name": "raises ValueError"},
    "Serialized descriptors": {
        "descriptors.serializing: triples": "raises TypeError",
        "descriptors.serializing: a pickle": "raises nixlInvalidParamError",
        "descriptors.serializing: rubbish": "raises nixlInvalidParamError",
    },
    "Damaged metadata": {"peers.whole: cut": "raises nixlMismatchError"},
    "Partial metadata": {"peers.partial: without connection": "b'far'"},
    "Metadata of a dead peer": {"peers.death: same blob": "b'far'"},
    "Metadata by host and port": {"peers.without_listener: fetch": "tuple(None, True)"},
    "Device numbers": {"transfers.one_step: other device": "'DONE'"},
    "`descCount` in telemetry": {"transfers.telemetry: prepared neighbours": "tuple('DONE', 2)"},
    "Closed file descriptors": {"files.descriptors: closed descriptor": "raises nixlBackendError"},
    "`UCX` beside `POSIX`": {
        "files.both_backends: memory": "'UCX'",
        "files.both_backends: metadata": "b'a'",
    },
    "Empty input": {
        "descriptors.inputs: transfer empty": "nixlXferDList(DRAM_SEG, list())",
        "descriptors.inputs: transfer no rows": "nixlXferDList(DRAM_SEG, list())",
        "descriptors.inputs: register empty": "nixlRegDList(DRAM_SEG, list())",
        "descriptors.inputs: register no rows": "nixlRegDList(DRAM_SEG, list())",
        "transfers.prepared: no rows": "a nixl_prepped_dlist_handle",
        "transfers.registering: no rows": "nixlRegDList(DRAM_SEG, list())",
        "tensors.tensors: transfer scalar": "1",
        "tensors.tensors: register scalar": "1",
        "tensors.tensors: no elements": "None",
    },
    "Calls that fail in NIXL": {
        "transfers.notifications: backend": "tuple(None, dict(tuple('near', list(b'x'))))",
        "descriptors.remote_list: pickle": "list(True, True)",
        "descriptors.remote_list: copy": "True",
    },
}
EXPECTED = {label: outcome for row in INTENDED.values() for label, outcome in row.items()}
# The wheel's choice between two backends changes from run to run, so it may agree with ours.
VARYING = {"files.both_backends: memory"}


@pytest.fixture(scope="module")
def results(run_isolated):
    pytest.importorskip("torch")
    wheel, ours = (json.loads(run_isolated(p, "-m", "scenarios")) for p in (["nvidia"], []))
    assert (wheel["library"], ours["library"]) == ("nvidia", "farcopy")
    return wheel["scenarios"], ours["scenarios"]


def observations(scenarios, module):
    chosen = {name: run for name, run in scenarios.items() if name.startswith(module + ".")}
    assert chosen
    assert {name: run["exit"] for name, run in chosen.items()} == dict.fromkeys(chosen, 0)
    return {
        f"{name}: {label}": seen
        for name, run in chosen.items()
        for label, seen in run["seen"].items()
    }


@pytest.mark.parametrize("module", MODULES)
def test_only_the_intended_differences(results, module):
    wheel, ours = (observations(scenarios, module) for scenarios in results)
    intended = {label: seen for label, seen in EXPECTED.items() if label.startswith(module + ".")}
    assert ours == {**wheel, **intended}
    assert {label for label in intended if wheel[label] == intended[label]} <= VARYING


def test_the_docs_have_a_row_for_each_difference():
    table = DOCS.read_text().partition("## Differences")[2].partition("\n## ")[0]
    assert set(INTENDED) <= set(re.findall(r"^\| (.+?) \|", table, re.MULTILINE))
