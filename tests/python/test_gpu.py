"""Tensors on a real GPU. `scripts/gpu-run build python` runs these."""

import asyncio
import gc
import os
import sys

import farcopy
import numpy as np
import pytest
from farcopy import READ, WRITE, Kind
from others import ROOT, Other, guide_programs, pair_with, run_program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no NVIDIA GPU"),
]

ROWS, ROW = 8192, 8192  # 64 MiB, so that an expandable segment is a chain of several allocations
NUMBERED = f"torch.arange({ROWS * ROW // 4}, dtype=torch.int32, device='cuda').view({ROWS}, -1)"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def rows_of(agent, region, peer=None):
    return agent.create_list([(region.address, ROW, 0, ROW, ROWS)], peer)


@pytest.mark.parametrize("expandable", [False, True])
def test_pages_move_between_processes(agent, torch, expandable):
    with Other({"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}) as other:
        other(f"import torch; pool = {NUMBERED}; torch.cuda.synchronize()")
        remote = other("agent.register(pool).describe()")
        assert (remote.kind, remote.device) == (Kind.GPU, 0)
        theirs = rows_of(agent, remote, agent.add_peer(other("agent.metadata()")))

        expected = eval(NUMBERED).cpu()
        for place in ({"device": "cuda"}, {"pin_memory": True}, {}):
            pool = torch.zeros(expected.shape, dtype=torch.int32, **place)
            torch.cuda.synchronize()
            ours = rows_of(agent, agent.register(pool))
            order = torch.randperm(ROWS)
            transfer = agent.make_transfer(READ, ours, None, theirs, order)
            assert transfer.post().wait()
            assert transfer.describe().path == "cuda" or not pool.is_cuda
            expected = expected[order]
            assert torch.equal(pool.cpu(), expected)
            assert agent.make_transfer(WRITE, ours, None, theirs, None).post().wait()
            assert np.array_equal(other("pool.cpu().numpy()"), expected.numpy())


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_transfer_waits_for_a_stream(agent, torch, own_stream):
    source = torch.zeros(1 << 20, dtype=torch.bfloat16, device="cuda")
    target = torch.zeros_like(source)
    agent.register_blocks([source, target])
    source.fill_(1)  # loads the kernel, which would otherwise wait for the GPU below
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)
        source.fill_(3)
    transfer = agent.create_transfer(READ, [target], None, [source], stream=stream).post()
    asyncio.run(asyncio.wait_for(transfer, 30))
    assert bool((target == 3).all())


def test_a_region_keeps_its_tensor(agent, torch):
    gc.collect()
    before = torch.cuda.memory_allocated()
    region = agent.register(torch.nn.Parameter(torch.ones(1 << 20, device="cuda")))
    assert torch.cuda.memory_allocated() == before + (4 << 20)
    region.deregister()
    assert torch.cuda.memory_allocated() == before


def test_indices_on_the_gpu_are_refused(agent, torch):
    blocks = agent.create_list(agent.register(torch.zeros(8, device="cuda")))
    indices = torch.zeros(1, dtype=torch.int32, device="cuda")
    with pytest.raises(farcopy.InvalidError, match="host memory"):
        agent.make_transfer(READ, blocks, indices, blocks, None)


def test_cupy_arrays_and_streams(agent):
    cupy = pytest.importorskip("cupy")
    source, target = cupy.empty(4096, cupy.int32), cupy.empty(4096, cupy.int32)
    assert agent.register_blocks([source, target])[0].address == source.data.ptr
    with cupy.cuda.Stream() as stream:
        source.set(np.arange(4096, dtype=np.int32))
        agent.read([target], None, [source], stream=stream)
    assert np.array_equal(target.get(), np.arange(4096))


def test_put_and_get_on_a_window_over_a_tensor(torch, other):
    other("import torch; pool = torch.zeros(1 << 20, dtype=torch.int32, device='cuda')")
    other("torch.cuda.synchronize()")
    with farcopy.Agent() as agent:
        group = pair_with(other, agent)
        other.begin("window = group.create_window(pool)")
        window = group.create_window()
        other.finish()
        assert window.describe(1).kind is Kind.GPU
        for count in (2, 1 << 19):
            for device in ("cuda", "cpu"):
                origin = torch.randint(1, 1 << 30, (count,), dtype=torch.int32, device=device)
                back = torch.zeros_like(origin)
                torch.cuda.synchronize()
                window.put(origin, 1, 12)
                window.flush(1)
                assert np.array_equal(other(f"pool[3:3 + {count}].cpu().numpy()"), origin.cpu())
                assert window.get(back, 1, 12, request=True).wait()
                assert torch.equal(back, origin)
        with pytest.raises(farcopy.UnsupportedError, match="host memory"):
            window.fetch_and_op(1, 1)


def test_guide(torch):
    for source in guide_programs(gpu=True):
        run_program(sys.executable, "-c", source)


def test_a_model_decodes_from_a_cache_on_the_gpu(torch, tmp_path):
    """A GPU machine may have no network, so the model has random weights."""
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 4, "n_embd": 128, "vocab_size": 256}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    example = ROOT / "examples/prefill_decode.py"
    output = run_program(sys.executable, example, "--model", tmp_path, "--device", "cuda")
    assert "over cuda" in output
    assert "tokens equal those of a single process" in output
