"""Stores KV chunks through LMCache's NIXL backend, and loads them again.

The argument is a folder for the POSIX plugin, or OBJ for the bucket that AWS's variables name.
"""

import asyncio
import sys
import tempfile
import threading

import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.storage_backend.nixl_storage_backend import NixlStorageBackend
from lmcache.utils import CacheEngineKey
from scenarios.tools import library, until

KV_SHAPE = (4, 2, 256, 8, 64)
CHUNK_SHAPE = torch.Size([2, 4, 256, 8 * 64])


def round_trip(loop, folder, pool_size, direct):
    """A pool of files or objects is registered once. With a size of 0, each chunk gets its own."""
    config = LMCacheEngineConfig.from_defaults(
        chunk_size=256,
        max_local_cpu_size=0.125,
        save_unfull_chunk=False,
        nixl_buffer_device="cpu",
        extra_config={
            "enable_nixl_storage": True,
            "nixl_backend": "POSIX" if folder else "OBJ",
            "nixl_pool_size": pool_size,
            "nixl_path": folder,
            "use_direct_io": direct,
        },
    )
    metadata = LMCacheMetadata(
        model_name="model",
        world_size=1,
        local_world_size=1,
        worker_id=0,
        local_worker_id=0,
        kv_dtype=torch.bfloat16,
        kv_shape=KV_SHAPE,
    )
    memory = LocalCPUBackend(config, metadata, dst_device="cpu")
    storage = NixlStorageBackend.CreateNixlStorageBackend(config, loop, metadata, memory)
    keys = [CacheEngineKey("model", 1, 0, 1000 + i, torch.bfloat16) for i in range(8)]
    assert not any(storage.contains(key) for key in keys)

    contents = [torch.randn(CHUNK_SHAPE).bfloat16() for _ in keys]
    chunks = [storage.allocate(CHUNK_SHAPE, torch.bfloat16) for _ in keys]
    for chunk, content in zip(chunks, contents):
        chunk.tensor.copy_(content)
    storage.batched_submit_put_task(keys, chunks)
    assert until(
        lambda: all(storage.contains(k) and not storage.exists_in_put_tasks(k) for k in keys)
    )
    for chunk in chunks:
        chunk.tensor.zero_()

    loaded = storage.batched_get_blocking(keys)
    assert len(loaded) == len(keys)
    for chunk, content in zip(loaded, contents):
        assert torch.equal(chunk.tensor, content)
    for chunk in chunks + loaded:
        chunk.ref_count_down()
    storage.close()


def main():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    for pool_size in (16, 0):
        if sys.argv[1] == "OBJ":
            round_trip(loop, None, pool_size, False)
            continue
        for direct in (False, True):
            with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
                round_trip(loop, folder, pool_size, direct)
    print("verified on", library())


main()
