"""PyTorch and JAX on the host. test_gpu.py has the same on a GPU."""

import sys

import farcopy
import numpy as np
import pytest
from farcopy import READ
from others import run_program, run_script

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("holder", ["region", "transfer", "window"])
def test_a_storage_cannot_be_resized_while_it_is_in_use(agent, torch, holder):
    tensor = torch.ones(1024)
    address, source = tensor.data_ptr(), agent.register(bytes(2048))
    hold = {
        "region": agent.register,
        "transfer": lambda part: agent.create_transfer(READ, [part], None, source),
        "window": lambda part: agent.create_group(0, 1, lambda own: [own]).create_window(part),
    }[holder]
    with hold(tensor[:512]):
        with hold(tensor[512:]):
            pass
        for resize in (tensor.view(-1).resize_, tensor.untyped_storage().resize_):
            with pytest.raises(RuntimeError, match="not resizable"):
                resize(1 << 20)
        assert tensor.data_ptr() == address
    assert tensor.resize_(1 << 20)[:1024].sum() == 1024


def test_a_storage_that_pytorch_has_fixed_stays_so(agent, torch):
    exported, shared = torch.ones(8), torch.ones(8)
    exported.numpy()
    regions = agent.register_blocks([exported, shared])
    shared.share_memory_()
    agent.deregister(regions)
    assert not exported.untyped_storage().resizable()
    assert not shared.untyped_storage().resizable()


@pytest.mark.parametrize("replace", ["set_", "data"])
def test_a_region_keeps_memory_that_its_tensor_has_given_up(agent, torch, replace):
    tensor = torch.ones(16 << 20)  # so large that freeing it would unmap it
    region = agent.register(tensor)
    if replace == "set_":
        tensor.set_(torch.zeros(1))
    else:
        tensor.data = torch.zeros(1)
    copy = np.zeros(16 << 20, np.float32)
    agent.read([copy], None, region)
    assert copy.all()


def test_tensors_of_other_types_and_masks_are_refused(agent, torch):
    source = torch.ones(8, dtype=torch.bfloat16)
    blocks = agent.create_list([agent.register(source)] * 2)
    with pytest.raises(farcopy.MismatchError, match=r"float16 of shape \(8,\).* bfloat16"):
        agent.read([np.zeros(8, np.float16)], None, [source])
    target = torch.zeros(8, dtype=torch.float16)
    agent.read([target.view(torch.uint8)], None, [source])
    assert torch.equal(target.view(torch.bfloat16), source)

    mask = torch.tensor([True, False])
    for indices in (mask, list(mask)):
        with pytest.raises(TypeError, match="bool"):
            agent.make_transfer(READ, blocks, indices, blocks, None)
    agent.make_transfer(READ, blocks, list(torch.tensor([1, 0])), blocks, None)
    with pytest.raises(TypeError, match="table"):
        agent.register_blocks(list(torch.tensor([[0, 16, 3]])))
    with pytest.raises(BufferError, match="conjugate"):
        agent.register(torch.ones(8, dtype=torch.complex64).conj())


JAX = """
import sys
sys.path.insert(0, {folder!r})
import farcopy, jax.numpy as jnp, numpy as np, pytest

with farcopy.Agent() as agent:
    alone = agent.create_group(0, 1, lambda own: [own])
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn):
        array, ones = jnp.zeros(64, dtype), np.ones(64, dtype)
        window = alone.create_window(ones)
        for write in (
            lambda: agent.read([array], None, agent.register(ones)),
            lambda: agent.read(agent.register(array), None, [ones]),
            lambda: agent.write([ones], None, [array]),
            lambda: window.get(array, 0),
            lambda: alone.create_window(array),
        ):
            with pytest.raises(farcopy.PermissionDeniedError, match="read-only"):
                write()
        assert not array.any()

        agent.write([array + 2], None, [ones])
        assert (ones == 2).all()
    with pytest.raises(farcopy.MismatchError, match="float16.*bfloat16"):
        agent.read([np.zeros(64, np.float16)], None, agent.register(np.ones(64, jnp.bfloat16)))
"""


def test_a_jax_array_is_a_source_and_never_a_destination(tmp_path, monkeypatch):
    install = [sys.executable, "-m", "pip", "install", "--target", tmp_path, "--no-compile", "jax"]
    run_program(*install, timeout=600)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_script(JAX.format(folder=str(tmp_path)))
