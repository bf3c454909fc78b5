"""vLLM's object tier, without a model: it stores blocks, looks them up and loads them again."""

import os
import threading
from types import SimpleNamespace as Fields

import numpy as np
from scenarios.tools import library, noise, until
from vllm.v1.kv_offload.base import LookupResult, ReqContext, make_offload_key
from vllm.v1.kv_offload.tiering.obj.manager import ObjectStoreSecondaryTierManager

BLOCKS, BYTES = 16, 1 << 16

# As much of an engine's settings as the tier reads.
PARALLEL = Fields(
    tp_size=1, pp_size=1, pcp_size=1, dcp_size=1, rank=0, is_parallelism_agnostic=True
)
CONFIG = Fields(
    groups=[Fields(tokens_per_block=16, layer_names=["layer"])],
    parallel=PARALLEL,
    canonical_layout=False,
    replicated_layout=False,
    model=Fields(name="some/model", dtype="bfloat16"),
    cache=Fields(tokens_per_hash=16),
)
SPEC = Fields(config=CONFIG, blocks_per_chunk=1, async_init=False)
STORE = {
    "bucket": os.environ["AWS_DEFAULT_BUCKET"],
    "endpoint_override": os.environ["AWS_ENDPOINT_OVERRIDE"],
}


def run(tier, submit, keys, slots):
    """Gives whether the job succeeded."""
    chunks = np.array(slots, np.int32)
    submit(
        Fields(
            job_id=1,
            req_context=ReqContext("job"),
            keys=keys,
            chunk_ids=chunks,
            materialize=lambda: True,
        )
    )
    (result,) = until(lambda: list(tier.get_finished_jobs()))
    return result.success


def look_up(tier, key):
    def answer():
        result = tier.lookup(key, ReqContext("lookup"))
        tier.on_schedule_end(None)
        return result is not LookupResult.RETRY and [result]

    return until(answer)[0]


def open_tier(pool):
    parent = Fields(kv_view=memoryview(pool), lock=threading.Lock())
    return ObjectStoreSecondaryTierManager(SPEC, parent, "obj", STORE, prefix="kv")


def main():
    source = noise(BLOCKS * BYTES, 1).reshape(BLOCKS, BYTES)
    target = np.zeros_like(source)
    *keys, missing = (make_offload_key(bytes([i]) * 32, 0) for i in range(BLOCKS + 1))
    writer, reader = open_tier(source), open_tier(target)
    assert run(writer, writer.submit_store, keys, range(BLOCKS))
    assert (look_up(reader, keys[3]), look_up(reader, missing)) == (
        LookupResult.HIT,
        LookupResult.MISS,
    )
    assert run(reader, reader.submit_load, keys, range(BLOCKS)[::-1])
    assert (target[::-1] == source).all()
    assert not run(reader, reader.submit_load, [missing], [0])
    writer.shutdown()
    reader.shutdown()
    print("verified on", library())


main()
