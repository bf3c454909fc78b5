"""DTensors give their own boxes, and PyTorch's types and checkpoints are understood."""

import contextlib
import math

import farcopy
import pytest
from farcopy.weights import Shard, Subscriber

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def mesh_as_rank(rank, shape):
    """PyTorch's fake process group lets one process be each rank in turn."""
    import torch.distributed as dist
    from torch.distributed.tensor import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def test_dtensors_of_any_placement(job):
    import torch
    from torch.distributed.tensor import Replicate, distribute_tensor
    from torch.distributed.tensor import Shard as Split
    from torch.distributed.tensor.placement_types import _StridedShard

    placements = [
        [Replicate(), Replicate()],
        [Replicate(), Split(0)],
        [Split(0), Split(1)],
        [Split(1), Split(1)],
        [_StridedShard(0, split_factor=3), Split(0)],  # FSDP over tensor parallelism
        [Replicate(), _StridedShard(1, split_factor=2)],
    ]
    shapes = [(12, 12), (13, 7), (2, 1), (0, 4)]
    cases = [(shape, i) for shape in shapes for i in range(len(placements))]
    tensors = {str(case): torch.randn(case[0]).bfloat16() for case in cases}

    def distribute(mesh, shift, prepare=torch.clone):
        return {
            name: distribute_tensor(
                prepare(tensor), mesh, placements[(i + shift) % len(placements)], src_data_rank=None
            )
            for (name, tensor), (_, i) in zip(tensors.items(), cases)
        }

    for rank in range(6):
        with mesh_as_rank(rank, (2, 3)) as mesh:
            job.publisher(distribute(mesh, 0), rank, 6).publish(1)
    for rank in range(6):
        with mesh_as_rank(rank, (2, 3)) as mesh:
            expected = distribute(mesh, rank)
            wanted = distribute(mesh, rank, torch.zeros_like)
            job.subscriber(wanted).pull()
            for name, each in expected.items():
                assert wanted[name].to_local().equal(each.to_local()), name


def test_a_partial_dtensor_is_refused(job):
    import torch
    from torch.distributed.tensor import DTensor, Partial

    with mesh_as_rank(0, (2,)) as mesh, pytest.raises(farcopy.InvalidError, match=r"'w'.*Partial"):
        job.publisher({"w": DTensor.from_local(torch.ones(4), mesh, [Partial()])})


@pytest.mark.parametrize("view", [lambda x: x, lambda x: Shard(x[:], (4,), (0,))])
def test_a_parameter_that_has_moved_is_noticed(job, view):
    import torch

    ours, theirs = (torch.nn.Parameter(torch.full((4,), value)) for value in (1.0, 0.0))
    (publisher,) = job.publish({"w": view(ours)})
    subscriber = job.subscriber({"w": view(theirs)})
    assert subscriber.pull() == 1 and theirs.equal(ours)
    ours.data, theirs.data = ours.data + 1, theirs.data + 1
    with pytest.raises(farcopy.StaleError, match="'w' has moved"):
        publisher.publish(2)
    with pytest.raises(farcopy.StaleError, match="'w' has moved") as raised:
        subscriber.pull()
    assert raised.value.changed is False


def test_every_type_that_safetensors_writes(tmp_path):
    import torch
    from safetensors.torch import save_file

    names = [
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
    ]
    raw = torch.randint(2, (6, 32), dtype=torch.uint8)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names}
    save_file(tensors, tmp_path / "model.safetensors")
    wanted = {name: Shard(torch.zeros_like(x[2:]), x.shape, (2, 0)) for name, x in tensors.items()}
    Subscriber(tmp_path, wanted).pull()
    assert all(shard.array.view(torch.uint8).equal(raw[2:]) for shard in wanted.values())
