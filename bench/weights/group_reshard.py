"""Layers of Llama 3.2 1B go from FSDP in two processes to tensor parallelism in two more."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farcopy.weights import Publisher, Subscriber
from workers import Row, call, start

TRAINERS, RECEIVERS = [0, 1], [2, 3]
BASELINES = {
    "gloo": "gather and broadcast with gloo",
    "checkpoint": "distributed checkpoint through /dev/shm",
}


def layers(count: int, hidden: int) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
    """Each tensor's name and shape, and the dimension that tensor parallelism splits."""
    for layer in range(count):
        for name, quarters in {"q": 4, "k": 1, "v": 1, "gate": 16, "up": 16}.items():
            yield f"{layer}.{name}", (hidden * quarters // 4, hidden), 0
        yield f"{layer}.o", (hidden, hidden), 1
        yield f"{layer}.down", (hidden, 4 * hidden), 1
        yield f"{layer}.norm", (hidden,), None


class Rank:
    def __init__(self, rank: int) -> None:
        self.rank, self.trains, self.version = rank, rank in TRAINERS, 0
        self.members: dict[str | None, Any] = {}

    def set_up(self, folder: str, count: int, hidden: int) -> int:
        """Gives the bytes that this rank receives."""
        import os

        import torch
        import torch.distributed as dist
        from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=self.rank, world_size=4)
        groups = [dist.new_group(ranks) for ranks in (TRAINERS, RECEIVERS, [0, *RECEIVERS])]
        self.folder, self.group, self.audience = folder, groups[not self.trains], groups[2]
        mesh = DeviceMesh.from_group(self.group, "cpu")
        torch.manual_seed(0)
        self.tensors, self.splits = {}, {}
        for name, shape, split in layers(count, hidden):
            whole = torch.randint(1, 1 << 14, shape, dtype=torch.int16).view(torch.bfloat16)
            placement = Shard(0) if self.trains else Replicate() if split is None else Shard(split)
            self.tensors[name] = distribute_tensor(whole, mesh, [placement], src_data_rank=None)
            self.splits[name] = split
        self.expected = {name: each.to_local().clone() for name, each in self.tensors.items()}
        self.buffer = torch.empty(4 * hidden * hidden, dtype=torch.bfloat16)
        return 0 if self.trains else sum(each.nbytes for each in self.expected.values())

    def connect(self, address: str, paths: str | None) -> str:
        if not self.trains:
            self.members[paths] = Subscriber(address, self.tensors, paths=paths)
            return address
        self.members[paths] = Publisher(address, self.tensors, self.rank, len(TRAINERS))
        return self.members[paths].address

    def farcopy(self, paths: str | None = None) -> None:
        import torch.distributed as dist

        self.version += 1
        member = self.members[paths]
        member.publish(self.version) if self.trains else member.pull(self.version - 1)
        dist.barrier()
        if self.trains:
            member.retract()

    def gloo(self) -> None:
        import torch.distributed as dist

        for name, tensor in self.tensors.items():
            whole, local = self.buffer[: tensor.numel()].view(tensor.shape), tensor.to_local()
            if self.trains:
                dist.all_gather_into_tensor(whole, local, self.group)
            if self.rank != TRAINERS[1]:
                dist.broadcast(whole, 0, self.audience)
            if not self.trains:
                split = self.splits[name]
                local.copy_(whole if split is None else whole.chunk(2, split)[self.rank - 2])

    def checkpoint(self) -> None:
        import torch.distributed as dist
        from torch.distributed import checkpoint

        path = f"{self.folder}/checkpoint"
        if self.trains:
            checkpoint.save(self.tensors, checkpoint_id=path, process_group=self.group)
        dist.barrier()
        if not self.trains:
            checkpoint.load(self.tensors, checkpoint_id=path, process_group=self.group)

    def check_and_clear(self) -> bool:
        local = {} if self.trains else {name: x.to_local() for name, x in self.tensors.items()}
        right = all(each.equal(self.expected[name]) for name, each in local.items())
        for each in local.values():
            each.zero_()
        return right


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def measure(quick: bool) -> Iterator[Row]:
    methods = [("farcopy", None), ("gloo",), ("farcopy", "tcp"), ("checkpoint",)]
    times: dict[Any, list[float]] = {method: [] for method in methods}
    sent: dict[Any, list[float]] = {method: [] for method in methods}
    verified = True
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, start(Rank, 4) as ranks:
        needed = sum(call(ranks, "set_up", folder, *((1, 256) if quick else (4, 2048))))
        for paths in (None, "tcp"):
            (address,) = call(ranks[:1], "connect", "127.0.0.1:0", paths)
            call(ranks[1:], "connect", address, paths)
        call(ranks, "check_and_clear")
        for method in methods * (2 if quick else 6):
            before, began = loopback_bytes(), time.perf_counter()
            call(ranks, *method)
            times[method].append(time.perf_counter() - began)
            sent[method].append(loopback_bytes() - before)
            verified &= all(call(ranks, "check_and_clear"))
            shutil.rmtree(f"{folder}/checkpoint", ignore_errors=True)

    # The first round warms up.
    speed = {method: needed / statistics.median(each[1:]) / 1e9 for method, each in times.items()}
    for paths in (None, "tcp"):
        for name, baseline in BASELINES.items():
            case = f"FSDP to tensor parallelism, {'over tcp' if paths else 'on one host'}"
            yield Row(case, speed["farcopy", paths], "GB/s", baseline, speed[name,], verified)
    wire = max(sent["farcopy", "tcp"])
    yield Row("bytes on the wire", wire, "bytes", "what the receivers need", needed, verified)
