"""A real model goes from FSDP in two processes to tensor parallelism in two others, over TCP."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))

from others import Other, wait_until

pytestmark = pytest.mark.slow

IMPORTS = """
import hashlib, torch
from concurrent.futures import ThreadPoolExecutor
from farcopy.weights import Publisher, Shard, Subscriber

def digest(tensor):
    return hashlib.sha1(tensor.detach().contiguous().view(torch.uint8).numpy()).digest()

def split_of(name):
    return None if "_proj" not in name else int("o_proj" in name or "down_proj" in name)

def part_of(name, whole, rank):
    return whole if split_of(name) is None else whole.chunk(2, split_of(name))[rank]
"""

MODEL = """
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh
from transformers import LlamaForCausalLM

dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
"""

TRAINER = """
from torch.distributed.fsdp import fully_shard

for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
weights = dict(model.named_parameters())

def train():
    tokens = torch.arange(8)[None] + 100 * rank
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

def expected():
    whole = {name: each.full_tensor() for name, each in weights.items()}
    return {name: digest(part_of(name, each, rank)) for name, each in whole.items()}
"""

REPLICA = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

styles = {
    name: (ColwiseParallel, RowwiseParallel)[split_of(name)]()
    for name, _ in model.named_modules() if name.endswith("_proj")
}
weights = dict(parallelize_module(model, mesh, styles, src_data_rank=None).named_parameters())
local = {name: getattr(each, "to_local", each.detach)().detach() for name, each in weights.items()}
for each in local.values():
    each.zero_()
"""

# It wants what the first rank of the replica does, and knows nothing of DTensors.
PLAIN_REPLICA = """
whole = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes}
local = {name: torch.zeros(part_of(name, x, 0).shape, dtype=x.dtype) for name, x in whole.items()}
weights = {name: Shard(local[name], x.shape, [0] * x.ndim) for name, x in whole.items()}
"""

SUBSCRIBE = "subscriber = Subscriber(address, weights, paths='tcp')"
BEGIN_PULL = "pulled = ThreadPoolExecutor(1).submit(subscriber.pull, subscriber.version, 300)"
DIGESTS = "{name: digest(each) for name, each in local.items()}"


def together(processes, source, **names):
    for rank, process in enumerate(processes):
        process.begin(source, rank=rank % 2, **names)
    return [process.finish() for process in processes]


def test_fsdp_to_tensor_parallelism_with_a_killed_relay_and_a_latecomer(
    environment_with, tmp_path, monkeypatch
):
    monkeypatch.setattr("others.PATIENCE", 300)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with contextlib.ExitStack() as stack:
        everybody = [stack.enter_context(Other(variables)) for _ in range(6)]
        trainers, replica, (relay, latecomer) = everybody[:2], everybody[2:4], everybody[4:]
        together(everybody, IMPORTS, folder=os.environ["ENGINES_MODEL"])
        for number, process in enumerate(trainers + replica):
            process("", store=tmp_path / f"store{number // 2}")
        together(trainers + replica, MODEL)
        together(trainers, TRAINER)
        together(replica, REPLICA)
        shapes = trainers[0]("[(name, tuple(each.shape)) for name, each in weights.items()]")
        together([relay, latecomer], PLAIN_REPLICA, shapes=shapes)

        address = "127.0.0.1:0"
        for trainer in trainers:
            trainer("publisher = Publisher(address, weights, rank, 2)", address=address)
            address = trainer("publisher.publish(1) or publisher.address")
        together([*replica, relay, latecomer], SUBSCRIBE, address=address)
        first = together(trainers, "expected()")
        relay("Subscriber(address, {}).pull()")

        # The stopped trainer holds up the relay halfway through the first tensor.
        trainers[1].stop()
        relay(BEGIN_PULL)
        wait_until(lambda: relay("subscriber.describe().bytes_from_origin"))
        together(replica, BEGIN_PULL)
        wait_until(lambda: replica[0]("subscriber.describe().bytes_from_relays"))
        relay.kill()
        trainers[1].resume()
        assert together(replica, "pulled.result()") == [1, 1]
        assert together(replica, DIGESTS) == first

        assert latecomer("subscriber.pull()") == 1 and latecomer(DIGESTS) == first[0]
        assert latecomer("subscriber.describe().bytes_from_relays") > 0

        together([*replica, latecomer], BEGIN_PULL)
        together(trainers, "publisher.retract(); train(); publisher.publish(2)")
        second = together(trainers, "expected()")
        assert sum(first[0][name] != second[0][name] for name in first[0]) > len(shapes) / 2
        assert together([*replica, latecomer], "pulled.result()") == [2, 2, 2]
        assert together([*replica, latecomer], DIGESTS) == [*second, second[0]]
        together(trainers + replica, "dist.destroy_process_group()")
