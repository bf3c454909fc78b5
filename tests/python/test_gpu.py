"""Tensors on a real GPU. `scripts/gpu-run build python` runs these."""

import asyncio
import gc
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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


LAG = 200_000_000  # cycles, so that the GPU is about 100 ms behind the host
ITEMS = 1 << 20


def filled(torch, value):
    return torch.full((ITEMS,), value, dtype=torch.int32, device="cuda")


@pytest.fixture(params=["default stream", "own stream"])
def pair(request, agent, torch):
    """A registered source and target, under a current stream.

    Each kernel and each size of block that the tests use has been used once, since loading the one
    or allocating the other can wait for the GPU and so hide a missing order.
    """
    own = request.param == "own stream"
    with torch.cuda.stream(torch.cuda.Stream() if own else torch.cuda.default_stream()):
        source, target = filled(torch, 1), filled(torch, 0)
        spares = [torch.zeros_like(source) for _ in range(3)]
        torch.cuda._sleep(1)
        assert not (spares[0].copy_(source) != 1).any()
        del spares
        torch.cuda.synchronize()
        agent.register_blocks([source, target])
        agent.read([target], None, [source])
        yield source, target
    torch.cuda.synchronize()


def test_a_source_is_read_after_its_kernel_at_each_post(agent, torch, pair):
    source, target = pair
    ours, theirs = (agent.create_list([(x.data_ptr(), 4096, 0, 4096, 1024)]) for x in pair[::-1])
    transfer = agent.make_transfer(READ, ours, None, theirs, None)
    for value, copy in enumerate(
        [lambda: agent.read([target], None, [source]), *[lambda: transfer.post().wait()] * 2], 2
    ):
        torch.cuda._sleep(LAG)
        source.fill_(value)
        copy()
        assert not (target != value).any()


def test_a_new_tensor_is_written_after_the_work_on_its_memory(agent, torch, pair):
    source, target = pair
    torch.cuda._sleep(LAG)
    zeros = torch.zeros_like(source)
    agent.read([zeros], None, [source])
    assert not (zeros != 1).any()

    temporary = filled(torch, 3)
    torch.cuda._sleep(LAG)
    target.copy_(temporary)
    del temporary
    agent.read([torch.empty_like(source)], None, [source])
    assert not (target != 3).any()


def test_registering_waits_and_opting_out_does_not(agent, torch, pair):
    source, target = pair
    stream = torch.cuda.current_stream()
    torch.cuda._sleep(10 * LAG)
    agent.register(source, stream=farcopy.NO_STREAM)
    agent.read([target], None, [source], stream=farcopy.NO_STREAM)
    assert not stream.query()
    agent.register(source.data_ptr(), 4096)
    assert stream.query()
    torch.cuda._sleep(LAG)
    agent.register(source)
    assert stream.query()


def test_a_window_follows_the_current_stream(agent, torch, pair):
    source, target = pair
    window = agent.create_group(0, 1, lambda own: [own]).create_window(target)
    torch.cuda._sleep(LAG)
    source.fill_(5)
    assert window.put(source, 0, request=True).wait()
    assert not (target != 5).any()
    torch.cuda._sleep(LAG)
    window.fence()
    assert torch.cuda.current_stream().query()


def test_a_tensor_is_taken_whichever_gpu_is_current(agent, torch):
    source, target = filled(torch, 4), filled(torch, 0)
    with mock.patch("torch.cuda.current_device", return_value=1), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: agent.read([target], None, agent.register(source))).result()
    assert not (target != 4).any()


def test_a_registered_storage_cannot_be_resized(agent, torch):
    tensor = filled(torch, 1)
    with agent.register(tensor), pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_cupy_s_current_stream_is_followed(agent, torch):
    cupy = pytest.importorskip("cupy")
    source, target = cupy.zeros(ITEMS, cupy.int32), cupy.zeros(ITEMS, cupy.int32)
    cupy.cuda.Device().synchronize()
    agent.register_blocks([source, target])
    agent.read([target], None, [source])
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(LAG)
    with stream:
        source.data.memset_async(1, source.nbytes, stream)
        agent.read([target], None, [source])
    assert (target.get() == 0x01010101).all()


JAX = """
import farcopy, jax, jax.numpy as jnp, numpy as np, pytest

slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: y @ y / 2048, x))
ones = jnp.ones((2048, 2048))
slow(ones).block_until_ready()
with farcopy.Agent() as agent:
    copy = np.zeros((2048, 2048), np.float32)
    agent.write([slow(ones)], None, agent.register(copy))
    assert (copy == 1).all()
    assert agent.register(ones).describe().kind == farcopy.Kind.GPU
    with pytest.raises(farcopy.PermissionDeniedError):
        agent.read([ones], None, [copy])
    with pytest.raises(farcopy.PermissionDeniedError):
        agent.write([copy], None, [ones])
"""


def test_a_jax_array_is_read_once_it_is_ready_and_never_written(monkeypatch):
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    run_program(sys.executable, "-c", JAX)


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
