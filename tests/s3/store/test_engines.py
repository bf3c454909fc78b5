"""NIXL's OBJ backend under the storage tiers of SGLang and vLLM, as PyPI has them."""

from scenes import CLIENTS, ROOT


def test_sglangs_hicache_stores_and_loads_pages(store, run):
    script = ROOT / "tests/engines/sglang_clients/hicache_storage.py"
    assert "verified on farcopy" in run(["sglang", "engines"], script, "OBJ")
    assert len(store.keys()) == 3 * 64


def test_vllms_object_tier_stores_and_loads_blocks(store, run):
    assert "verified on farcopy" in run(["vllm", "engines"], CLIENTS / "vllm_tier.py")
    assert len(store.keys()) == 16
