"""SGLang's HiCache storage on NIXL, with its own host pool.

The argument is a folder for the POSIX plugin, or OBJ for the bucket that AWS's variables name.
"""

import sys
import tempfile
from pathlib import Path

import torch
from scenarios.tools import library
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.nixl.hicache_nixl import HiCacheNixl
from sglang.srt.runtime_context import get_context

PAGE, PAGES, LAYERS = 16, 64, 4


def host_pool(layout):
    device_pool = MHATokenToKVPool(
        PAGE * PAGES, PAGE, torch.bfloat16, 4, 64, LAYERS, "cpu", enable_memory_saver=False
    )
    pool = MHATokenToKVPoolHost(
        device_pool.get_device_pool_infos()[0].buffer_info,
        host_to_device_ratio=2,
        host_size=0,
        page_size=PAGE,
        layout=layout,
        pin_memory=False,
        device_capacity_tokens=PAGE * PAGES,
        start_layer=0,
        end_layer=LAYERS,
    )
    pool.kv_buffer.normal_()
    return pool


def open_storage(folder, pool, direct):
    config = HiCacheStorageConfig(
        tp_rank=0,
        tp_size=1,
        pp_rank=0,
        pp_size=1,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=False,
        enable_storage_metrics=False,
        is_page_first_layout=pool.layout == "page_first",
        model_name=pool.layout,
        extra_config={
            "plugin": {"posix" if folder else "obj": {"active": True}},
            "use_direct_io": direct,
            "l3_cleaner_enabled": False,
        },
    )
    storage = HiCacheNixl(config, folder) if folder else HiCacheNixl(config)
    storage.register_mem_pool_host(pool)
    return storage


def tokens_of(pages):
    return (PAGE * pages[:, None] + torch.arange(PAGE)).flatten()


def round_trip(folder, layout, direct):
    """One instance stores scattered pages, and another loads them into other slots of its pool."""
    source, target = host_pool(layout), host_pool(layout)
    stored, loaded = (tokens_of(torch.randperm(2 * PAGES)[:PAGES]) for _ in range(2))
    keys = [f"{number:064x}" for number in range(PAGES)]
    axis = 1 if layout == "page_first" else 2
    expected = target.kv_buffer.index_copy(
        axis, loaded, source.kv_buffer.index_select(axis, stored)
    )

    writer = open_storage(folder, source, direct)
    assert writer.batch_exists(keys) == 0
    assert writer.batch_set_v1(keys, stored) == [True] * PAGES
    writer.close()
    if folder:
        on_disk = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        assert on_disk == PAGES * PAGE * source.size_per_token

    reader = open_storage(folder, target, direct)
    assert reader.batch_exists([*keys, "f" * 64]) == PAGES
    assert reader.batch_get_v1(keys, loaded) == [True] * PAGES
    assert reader.batch_get_v1(["f" * 64], loaded[:PAGE]) == [False]
    assert torch.equal(target.kv_buffer, expected)
    reader.close()


def main():
    get_context().override_server_args(device="cpu").install()
    # `page_first` transfers straight from the pool, and `layer_first` through a buffer.
    for layout in ("page_first", "layer_first"):
        if sys.argv[1] == "OBJ":
            round_trip(None, layout, False)
            continue
        for direct in (False, True):
            with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
                round_trip(folder, layout, direct)
    print("verified on", library())


main()
