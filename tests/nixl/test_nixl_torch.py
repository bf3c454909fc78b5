"""PyTorch's tensors between two processes, moved as vLLM moves a KV cache."""

import numpy as np
import pytest
from scenarios.tools import collect, finish

pytestmark = pytest.mark.slow

LAYERS, BLOCKS, BLOCK = 4, 512, 16 << 10


def cache(device, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    shape = (BLOCKS, BLOCK // 2)
    layers = [torch.randn(shape, generator=generator).bfloat16().to(device) for _ in range(LAYERS)]
    if device == "cuda":
        torch.cuda.synchronize()
    return layers


def offer(side, device):
    side.cache = cache(device, 1)
    return side.agent.register_memory(side.cache).trim(), side.agent.get_agent_metadata()


def as_bytes(layers, indices):
    import torch

    return torch.cat(layers)[indices.tolist()].view(torch.uint8).cpu().numpy().tobytes()


def content(side, indices):
    return collect(side.agent, 2), as_bytes(side.cache, indices)


def prepare(agent, name, descs, device):
    runs = [(descs[i][0], BLOCK, 0, BLOCK, BLOCKS) for i in range(LAYERS)]
    return agent.prep_xfer_dlist(name, np.array(runs, np.uint64), device)


@pytest.mark.parametrize("path", ["", "tcp"], ids=["default", "tcp"], indirect=True)
@pytest.mark.parametrize("devices", ["cpu-cpu", "cuda-cuda", "cuda-cpu", "cpu-cuda"])
def test_scattered_blocks_are_read_and_written(apart, path, devices):
    torch = pytest.importorskip("torch")
    if "cuda" in devices and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    ours, theirs = devices.split("-")
    near, far = apart()
    agent = near.agent
    far.begin(offer, theirs)
    layers = cache(ours, 2)
    descs, blob = far.result()
    agent.add_remote_agent(blob)
    registered = agent.register_memory(layers)
    local = prepare(agent, "NIXL_INIT_AGENT", registered, ours)
    remote = prepare(agent, "far", descs, theirs)

    here, there = (
        np.random.default_rng(s).permutation(LAYERS * BLOCKS).reshape(2, -1) for s in (1, 2)
    )
    for half, operation in enumerate(("READ", "WRITE")):
        handle = agent.make_prepped_xfer(
            operation, local, here[half], remote, there[half], operation
        )
        assert finish(agent, handle) == "DONE"
        assert agent.get_xfer_telemetry(handle).totalBytes == here[half].size * BLOCK
    wanted = as_bytes(cache("cpu", 1), there[0]) + as_bytes(cache("cpu", 2), here[1])
    assert as_bytes(layers, here.ravel()) == wanted
    assert far.call(content, there.ravel()) == ({"near": [b"READ", b"WRITE"]}, wanted)
    agent.deregister_memory(registered)
