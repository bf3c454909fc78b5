"""NIXL's OBJ backend: beside NVIDIA's plugin, and under its real clients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nixl
import pytest

ROOT = Path(__file__).parents[3]
CLIENTS = ROOT / "tests/s3/clients"

# What NVIDIA's plugin gives, and what farcopy gives in its place. docs/objects.md lists them.
INTENDED = {
    "types": ("list('DRAM_SEG', 'OBJ_SEG')", "list('DRAM_SEG', 'OBJ_SEG', 'VRAM_SEG')"),
    "read across the end": ("tuple('DONE', 'f6a4e72400000000')", "raises nixlBackendError"),
    "write in two blocks": ("raises nixlBackendError", "'DONE'"),
}


@pytest.fixture
def run(store):
    def run_client(packages, *arguments):
        folders = [ROOT / "build/packages" / name for name in packages]
        folders += [ROOT / "tests/nixl", os.environ["PYTHONPATH"]]
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "PYTHONDONTWRITEBYTECODE": "",
            "FARCOPY_NIXL": "nvidia" if "nvidia-obj" in packages else "farcopy",
            "AWS_DEFAULT_BUCKET": store.name,
            "AWS_ENDPOINT_OVERRIDE": os.environ["S3_FAULTY_ENDPOINT"],
            "HF_HUB_OFFLINE": "1",
            "LMCACHE_TRACK_USAGE": "false",
        }
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=380)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
        return done.stdout

    return run_client


def test_only_the_intended_differences(store, run):
    wheel = json.loads(run(["nvidia-obj"], CLIENTS / "contract.py").splitlines()[-1])
    keys = store.keys()
    store.empty()
    ours = json.loads(run([], CLIENTS / "contract.py"))
    assert (wheel.pop("library"), ours.pop("library")) == ("nvidia", "farcopy")
    assert {
        name: (wheel[name], ours[name]) for name in wheel if wheel[name] != ours[name]
    } == INTENDED
    assert store.keys() == keys


def test_a_failure_names_the_key_and_keeps_farcopys_error(store):
    agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=[]))
    agent.create_backend(
        "OBJ", {"bucket": store.name, "access_key": "a", "secret_key": "hush-hush"}
    )
    with pytest.raises(nixl.nixlBackendError, match=r"/key: .*403.*\(auth\)"):
        agent.query_memory([(0, 0, 0, "key")], "OBJ", "OBJ")


def test_registering_is_all_or_nothing():
    agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["OBJ"]))
    with pytest.raises(nixl.nixlBackendError, match="1024 bytes"):
        agent.register_memory([(0, 8, 1, "good"), (0, 8, 2, "x" * 2000)], "OBJ")
    with pytest.raises(nixl.nixlNotFoundError):
        agent.prep_xfer_dlist("a", [(0, 8, 1)], "OBJ")


def test_lmcache_stores_and_loads_chunks(store, run):
    pytest.importorskip("torch")
    assert "verified on farcopy" in run(
        ["lmcache"], ROOT / "tests/nixl/clients/lmcache_storage.py", "OBJ"
    )
    assert len(store.keys()) == 16


def test_sglangs_hicache_stores_and_loads_pages(store, run):
    pytest.importorskip("torch")
    script = ROOT / "tests/engines/sglang_clients/hicache_storage.py"
    assert "verified on farcopy" in run(["sglang", "engines"], script, "OBJ")
    assert len(store.keys()) == 3 * 64


def test_vllms_object_tier_stores_and_loads_blocks(store, run):
    pytest.importorskip("torch")
    assert "verified on farcopy" in run(["vllm", "engines"], CLIENTS / "vllm_tier.py")
    assert len(store.keys()) == 16
