"""PyTorch's CUDA tensors between two processes, from each of its allocators, and managed memory."""

import multiprocessing
import os

import farcopy
import pytest

pytestmark = pytest.mark.slow

BLOCK = 4096
BLOCKS = 16384  # 64 MiB, which is several allocations of an expandable segment
PATIENCE = 60
ALLOCATORS = {
    "cudaMalloc": "expandable_segments:False",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "managed": "backend:native",
}


def pattern(torch, seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    shape = (BLOCKS, BLOCK)
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda", generator=generator)


def allocate_managed(torch):
    import cupy

    array = cupy.ndarray((BLOCKS, BLOCK), "uint8", cupy.cuda.malloc_managed(BLOCKS * BLOCK))
    return torch.as_tensor(array, device="cuda")


def own(pipe, allocator):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[allocator]
    import torch

    ahead = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")  # moves it off a boundary
    cache = pattern(torch, 1)
    if allocator == "managed":
        cache = allocate_managed(torch).copy_(cache)
    if allocator == "expandable":
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    torch.cuda.synchronize()
    with farcopy.Agent("owner") as agent:
        region = agent.register(cache)
        pipe.send((agent.metadata(), region.address))
        while (seed := pipe.recv()) is not None:
            pipe.send(torch.equal(cache, pattern(torch, seed)))
            cache.copy_(pattern(torch, 1))
            torch.cuda.synchronize()
            pipe.send(None)
    del ahead


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return module


class Owner:
    def __init__(self, pipe, allocator):
        self.pipe = pipe
        self.metadata, self.address = self.receive()
        self.exports = allocator in ("cudaMalloc", "expandable")

    def receive(self):
        assert self.pipe.poll(PATIENCE)
        return self.pipe.recv()

    def holds(self, seed):
        """Compares its tensor with a pattern, and then restores it."""
        self.pipe.send(seed)
        equal = self.receive()
        self.receive()
        return equal


@pytest.fixture(scope="module", params=ALLOCATORS)
def owner(torch, request):
    if request.param == "managed":
        pytest.importorskip("cupy")
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=own, args=(theirs, request.param), daemon=True)
    process.start()
    theirs.close()
    yield Owner(pipe, request.param)
    pipe.send(None)
    process.join(PATIENCE)
    assert process.exitcode == 0


def make(agent, operation, tensor, local_indices, owner, remote_indices, **options):
    peer = agent.add_peer(owner.metadata)
    local = agent.create_list([(agent.register(tensor).address, BLOCK, 0, BLOCK, BLOCKS)])
    remote = agent.create_list([(owner.address, BLOCK, 0, BLOCK, BLOCKS)], peer)
    return agent.make_transfer(operation, local, local_indices, remote, remote_indices, **options)


@pytest.mark.parametrize("place", ["cuda", "pinned", "pageable"])
def test_blocks_are_read_and_written(torch, owner, place):
    order = torch.randperm(BLOCKS)
    tensor = torch.zeros(BLOCKS, BLOCK, dtype=torch.uint8, pin_memory=place == "pinned")
    tensor = tensor.cuda() if place == "cuda" else tensor
    torch.cuda.synchronize()
    with farcopy.Agent() as agent:
        read = make(agent, farcopy.READ, tensor, None, owner, order)
        assert read.post().wait(PATIENCE)
        assert (read.describe().path, read.describe().fallback) == ("cuda", not owner.exports)
        assert torch.equal(tensor.cuda(), pattern(torch, 1)[order])

        tensor.copy_(pattern(torch, 2)[order])
        torch.cuda.synchronize()
        assert make(agent, farcopy.WRITE, tensor, None, owner, order).post().wait(PATIENCE)
        assert owner.holds(2)


def test_a_write_waits_for_the_stream_that_produces_it(torch, owner):
    tensor = torch.zeros(BLOCKS, BLOCK, dtype=torch.uint8, device="cuda")
    produced = pattern(torch, 3)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with farcopy.Agent() as agent:
        write = make(agent, farcopy.WRITE, tensor, None, owner, None, stream=stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            tensor.copy_(produced)
        assert write.post().wait(PATIENCE)
    assert owner.holds(3)


def test_a_transfer_inside_a_graph_capture_leaves_it_valid(torch, owner):
    tensor = torch.zeros(BLOCKS, BLOCK, dtype=torch.uint8, device="cuda")
    counter = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with farcopy.Agent() as agent, torch.cuda.graph(graph):
        counter += 1
        assert make(agent, farcopy.READ, tensor, None, owner, None).post().wait(PATIENCE)
        counter += 1
    graph.replay()
    assert counter.item() == 2
    assert torch.equal(tensor, pattern(torch, 1))
