"""Planning columns of 1,300 tensors from the rows of 64 ranks. The time does not depend on the
tensors' sizes, so they are small."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import numpy as np
from farcopy.weights import Publisher, Shard, Subscriber
from workers import Row

COLUMNS = 256


def time_checkpoint_planner(names: list[str], ranks: int) -> float:
    import torch
    from torch.distributed.checkpoint import metadata, planner_helpers

    def chunk(offset: tuple[int, int], shape: tuple[int, int]) -> metadata.ChunkStorageMetadata:
        return metadata.ChunkStorageMetadata(torch.Size(offset), torch.Size(shape))

    held = [chunk((2 * rank, 0), (2, COLUMNS)) for rank in range(ranks)]
    shape = torch.Size((2 * ranks, COLUMNS))
    tensor = metadata.TensorStorageMetadata(metadata.TensorProperties(), shape, held)
    wanted = [chunk((0, 0), (2 * ranks, COLUMNS // 2))]
    began = time.perf_counter()
    for name in names:
        planner_helpers.create_read_items_for_chunk_list(name, tensor, wanted)
    return time.perf_counter() - began


def measure(quick: bool) -> Iterator[Row]:
    count, ranks = (20, 4) if quick else (1300, 64)
    names = [f"model.layers.{i // 13}.mlp.experts.{i % 13}.down_proj.weight" for i in range(count)]
    weights = np.random.default_rng().integers(
        1 << 30, size=(count, 2 * ranks, COLUMNS), dtype="i4"
    )
    shape, address = weights.shape[1:], "127.0.0.1:0"
    ours, theirs, verified = [], [], True
    with contextlib.ExitStack() as stack:
        for rank in range(ranks):
            rows = weights[:, 2 * rank : 2 * rank + 2]
            shards = {name: Shard(each, shape, (2 * rank, 0)) for name, each in zip(names, rows)}
            publisher = stack.enter_context(Publisher(address, shards, rank, ranks, threads=1))
            publisher.publish(1)
            address = publisher.address
        for _ in range(1 if quick else 5):
            columns = np.zeros_like(weights[..., : COLUMNS // 2], order="C")
            shards = {name: Shard(each, shape, (0, 0)) for name, each in zip(names, columns)}
            with Subscriber(address, shards) as subscriber:
                subscriber.pull(timeout=120)
                ours.append(subscriber.describe().plan_time)
            verified &= bool((columns == weights[..., : COLUMNS // 2]).all())
            theirs.append(time_checkpoint_planner(names, ranks))
    yield Row(
        f"planning {count} tensors from {ranks} ranks",
        1e3 * statistics.median(ours),
        "ms",
        "the distributed checkpoint's planner",
        1e3 * statistics.median(theirs),
        verified,
    )
