"""NIXL's OBJ backend: beside NVIDIA's plugin, and under LMCache."""

import json

import nixl
import pytest
from scenes import CLIENTS, ROOT

# What NVIDIA's plugin gives, and what farcopy gives in its place. docs/objects.md lists them.
INTENDED = {
    "types": ("list('DRAM_SEG', 'OBJ_SEG')", "list('DRAM_SEG', 'OBJ_SEG', 'VRAM_SEG')"),
    "read across the end": ("tuple('DONE', 'f6a4e72400000000')", "raises nixlBackendError"),
    "write in two blocks": ("raises nixlBackendError", "'DONE'"),
}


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
