"""Ray places a sharded trainer and tensor-parallel replicas, and farcopy keeps their weights fresh.

The trainer's ranks hold rows of each matrix, and a replica's workers hold columns. No weight goes
through Ray, and the last replica joins halfway.

    pip install . numpy ray
    python examples/ray_rollouts.py

That starts Ray on this host. With RAY_ADDRESS set it joins a cluster, where each group of actors
stays on one node if it can; each node needs the same packages.
"""

import secrets
import time
from typing import Any

import numpy as np
import ray
from farcopy.weights import Publisher, Shard, Subscriber
from ray.util import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

NAMES = [f"layer{i}.weight" for i in range(8)]
SIDE = 1024
RANKS = 2  # of the trainer, and of each replica
PART = SIDE // RANKS
RESOURCES = {"CPU": 0.1}  # for a real model, {"GPU": 1}


class Trainer:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.random = np.random.default_rng(rank)
        self.rows = {name: np.zeros((PART, SIDE), np.float32) for name in NAMES}

    def connect(self, address: str | None, token: str) -> str:
        """Rank 0 takes a free port on its node, and the others are told where that is."""
        address = address or f"{ray.util.get_node_ip_address()}:0"
        offset = (self.rank * PART, 0)
        shards = {name: Shard(rows, (SIDE, SIDE), offset) for name, rows in self.rows.items()}
        self.publisher = Publisher(address, shards, self.rank, RANKS, token=token)
        return self.publisher.address

    def step(self, version: int) -> np.ndarray:
        """Gives its share of the sums of the columns, to compare the replicas with."""
        self.publisher.retract()
        for rows in self.rows.values():
            rows += self.random.integers(-8, 8, rows.shape)
        self.publisher.publish(version)
        return np.sum([rows.sum(0) for rows in self.rows.values()], 0)


class Worker:
    def __init__(self, rank: int, address: str, token: str) -> None:
        self.columns = {name: np.zeros((SIDE, PART), np.float32) for name in NAMES}
        offset = (0, rank * PART)
        shards = {name: Shard(each, (SIDE, SIDE), offset) for name, each in self.columns.items()}
        self.subscriber = Subscriber(address, shards, token=token)

    def roll_out(self, version: int) -> np.ndarray:
        self.subscriber.pull(newer_than=version - 1, timeout=120)
        return np.sum([columns.sum(0) for columns in self.columns.values()], 0)


def place(kind: type, *arguments: Any) -> list[Any]:
    """Starts an actor for each rank, on as few nodes as will do."""
    group = placement_group([RESOURCES] * RANKS, strategy="PACK")
    strategy = PlacementGroupSchedulingStrategy(group)
    actor = ray.remote(num_cpus=RESOURCES["CPU"], scheduling_strategy=strategy)(kind)
    return [actor.remote(rank, *arguments) for rank in range(RANKS)]


def main() -> None:
    ray.init()
    token = secrets.token_hex(32)
    trainer = place(Trainer)
    address = ray.get(trainer[0].connect.remote(None, token))
    ray.get([rank.connect.remote(address, token) for rank in trainer[1:]])

    replicas = []
    for version in range(1, 5):
        if version in (1, 3):
            replicas.append(place(Worker, address, token))
        expected = np.sum(ray.get([rank.step.remote(version) for rank in trainer]), 0)
        began = time.monotonic()
        rollouts = [[worker.roll_out.remote(version) for worker in each] for each in replicas]
        for parts in rollouts:
            np.testing.assert_array_equal(np.concatenate(ray.get(parts)), expected)
        elapsed = time.monotonic() - began
        print(f"version {version} is on {len(replicas)} replicas after {elapsed * 1e3:.0f} ms")
    ray.shutdown()


if __name__ == "__main__":
    main()
