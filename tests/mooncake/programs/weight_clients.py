"""checkpoint-engine's and verl's own files for Mooncake, unchanged, on host memory.

What those files import of their frameworks needs GPUs or a Ray cluster, and has stand-ins here.
"""

import asyncio
import importlib
import importlib.util
import multiprocessing
import os
import sys
from types import ModuleType, SimpleNamespace

import torch
from engine_tools import library

FORK = multiprocessing.get_context("fork")
PATIENCE = 120
RANKS = 3
VERSIONS = (1, 2)
DEVICE = SimpleNamespace(
    device_count=lambda: 1, set_device=lambda _: None, synchronize=bool, empty_cache=bool
)


def provide(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


def enter(package):
    """Opens a package's folder to imports, and does not run its __init__.py."""
    provide(package, __path__=importlib.util.find_spec(package).submodule_search_locations)


def weights(version):
    random = torch.Generator().manual_seed(version)
    shapes = [(3,), (300, 500), (1000, 1000), (17, 19), (700, 700)] * 3
    return {
        f"weight.{i}": torch.randn(shape, generator=random).bfloat16()
        for i, shape in enumerate(shapes)
    }


class Group:
    """The calls that verl makes of vLLM's StatelessProcessGroup, on a queue for each pair."""

    def __init__(self, queues, rank):
        self.queues, self.rank = queues, rank

    def send_obj(self, value, to):
        self.queues[self.rank][to].put(value)

    def recv_obj(self, source):
        return self.queues[source][self.rank].get()

    def all_gather_obj(self, value):
        for rank in range(RANKS):
            self.send_obj(value, rank)
        return [self.recv_obj(rank) for rank in range(RANKS)]


def checkpoint_engine(group):
    """Rank 0 holds each version in the same pools, and the others read them into a new bucket."""
    enter("checkpoint_engine")
    p2p = importlib.import_module("checkpoint_engine.p2p_store")
    p2p.get_ip = lambda: "127.0.0.1"  # or it looks for a route to the internet
    manager = SimpleNamespace(
        device_module=DEVICE, rdma_device=lambda _: "mlx5_0", transfer_engine_protocol="rdma"
    )
    store = p2p.P2PStore(manager)
    pools = weights(0)
    for version in VERSIONS:
        wanted = weights(version)
        if group.rank == 0:
            held = {name: pools[name].copy_(tensor) for name, tensor in wanted.items()}
        else:
            bucket = torch.zeros(sum(each.nbytes for each in wanted.values()), dtype=torch.uint8)
            held = {"__ipc_buffer__": bucket}
        store.register_named_tensors(held)
        owner, sources = group.all_gather_obj((store.addr, [t.data_ptr() for t in held.values()]))[
            0
        ]
        if group.rank:
            lengths = [each.nbytes for each in wanted.values()]
            targets = [part.data_ptr() for part in bucket.split(lengths)]
            store.batch_transfer_sync_read(owner, targets, sources, lengths)
            whole = torch.cat([each.flatten() for each in wanted.values()])
            assert torch.equal(bucket, whole.view(torch.uint8))
        group.all_gather_obj(None)
        assert store.unregister_named_tensors(list(held)) == len(held)


def verl(group):
    """The weights pass down a chain of ranks, and each writes a word back for a bucket it has."""
    for package in ("verl", "verl.utils", "verl.checkpoint_engine"):
        enter(package)
    provide("ray", util=SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1"))
    groups = SimpleNamespace(create=lambda **_: group)
    provide("vllm.distributed.utils", StatelessProcessGroup=groups)
    provide("verl.utils.device", get_torch_device=lambda: DEVICE)
    provide(
        "verl.checkpoint_engine.base",
        CheckpointEngine=object,
        CheckpointEngineRegistry=SimpleNamespace(register=lambda _: lambda kind: kind),
        TensorMeta=dict,
    )
    module = importlib.import_module("verl.checkpoint_engine.mooncake_checkpoint_engine")
    engine = module.MooncakeCheckpointEngine(3 << 20, device="cpu")
    engine.init_process_group(group.rank, RANKS, engine.prepare())

    async def receive():
        return {name: tensor.clone() async for name, tensor in engine.receive_weights()}

    for version in VERSIONS:
        wanted = weights(version)
        if group.rank == 0:
            asyncio.run(engine.send_weights(iter(wanted.items())))
        else:
            torch.testing.assert_close(asyncio.run(receive()), wanted, rtol=0, atol=0)
    group.all_gather_obj(None)


def run_rank(client, group, variables):
    os.environ.update(variables, RANK=str(group.rank))
    client(group)


def run(client, variables):
    queues = [[FORK.SimpleQueue() for _ in range(RANKS)] for _ in range(RANKS)]
    ranks = [
        FORK.Process(target=run_rank, args=(client, Group(queues, rank), variables), daemon=True)
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    for rank in reversed(ranks):
        rank.join(PATIENCE)
        assert rank.exitcode == 0


torch.set_num_threads(1)
for client in (checkpoint_engine, verl):
    for variables in ({}, {"MC_FORCE_TCP": "1"}):
        run(client, variables)
    print(client.__name__, "verified on", library())
