"""Weights and strided views in GPU memory."""

from pathlib import Path

import pytest
from others import PATIENCE

SET_UP = '''
import ctypes, sys
sys.path.append(folder)
import views
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
unwrap = ctypes.pythonapi.PyCapsule_GetPointer
unwrap.restype, unwrap.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

class OnGpu:
    """Has a copy of `base` on the GPU, and stands for the view of it there."""

    def __init__(self, view, base):
        self.view, self.base, self.address = view, base, ctypes.c_uint64()
        assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(base.nbytes + 1))
        self.copy(self.address.value, base.ctypes.data)

    def copy(self, to, source):
        numbers = map(ctypes.c_uint64, (to, source, self.base.nbytes, 0))
        assert not cuda.cuMemcpyAsync(*numbers) and not cuda.cuStreamSynchronize(None)

    def download(self):
        self.copy(self.base.ctypes.data, self.address.value)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        capsule = self.view.__dlpack__()  # a DLTensor begins with its address and its device
        tensor = unwrap(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value += self.address.value - self.base.ctypes.data
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule

rng = np.random.default_rng(3)
tensors = {f"t{i}": views.random_tensor(rng, 1 << 17) for i in range(40)}
tensors["wide"] = pattern(2048 * 512).reshape(2048, 512)

def make_shards(boxes_of, filled):
    """Two in three are on the GPU."""
    shards, checks = {name: [] for name in tensors}, []
    for name, tensor in tensors.items():
        for box in boxes_of(tensor.shape):
            view, base = views.random_view(rng, tensor[box].shape, tensor.dtype)
            view[...] = tensor[box] if filled else 0
            array = OnGpu(view, base) if rng.integers(3) else view
            shards[name].append(Shard(array, tensor.shape, views.offset_of(box)))
            checks.append((array, view, base, tensor[box]))
    return shards, checks

def pull(**options):
    global rng
    rng = np.random.default_rng(4)
    shards, checks = make_shards(lambda shape: [views.random_box(rng, shape)], False)
    subscriber = Subscriber(address, shards, **options)
    subscribers.append(subscriber)
    subscriber.pull(timeout=patience)
    for array, *check in checks:
        if isinstance(array, OnGpu):
            array.download()
        assert views.holds_exactly(*check)
    return subscriber.describe().bytes_from_relays > 0

subscribers = []
'''


@pytest.mark.parametrize("paths", [None, "tcp,cuda"])
def test_any_slicing_of_gpu_and_host_memory(job, cuda_driver, paths):
    trainer, replica = (job.process(**cuda_driver.variables) for _ in range(2))
    for each in (trainer, replica):
        each(SET_UP, folder=str(Path(__file__).parent), patience=PATIENCE, paths=paths)
    trainer(
        """
        shards, _ = make_shards(lambda shape: views.random_partition(rng, views.whole(shape)), True)
        publisher = Publisher(address, shards)
        publisher.publish(1)
        """
    )
    # GPU memory has no checksums, so only a promise keeps it served after the pull.
    relayed = replica(
        "[pull(paths=paths, relay=relay) for relay in (None, True, None)]",
        address=trainer("publisher.address"),
    )
    assert relayed == [False, False, True]


def test_strided_views_of_gpu_memory_are_blocks(job, cuda_driver):
    other = job.process(**cuda_driver.variables)
    other(SET_UP, folder=str(Path(__file__).parent))
    other(
        """
        _, sources = make_shards(lambda shape: [views.whole(shape)], True)
        _, targets = make_shards(lambda shape: [views.whole(shape)], False)
        for (source, _, base, _), (target, *check) in zip(sources, targets):
            if base.size and isinstance(source, OnGpu):
                agent.register(source.address.value, base.nbytes)
            elif base.size:
                agent.register(base)
            agent.read([target], None, [source])
            if isinstance(target, OnGpu):
                target.download()
            assert views.holds_exactly(*check)
        """
    )


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="it needs a GPU")
@pytest.mark.parametrize("expandable", [False, True])
def test_pytorch_tensors_follow_a_stream_that_lags(job, expandable):
    allocator = f"expandable_segments:{expandable}"
    trainer, replica = (job.process(PYTORCH_CUDA_ALLOC_CONF=allocator) for _ in range(2))
    for each in (trainer, replica):
        each(
            """
            import torch
            shape, lag = (4096, 3000), 200_000_000
            values = torch.arange(4096 * 3000, dtype=torch.int32, device="cuda").view(shape)
            """
        )
    trainer("weight = torch.empty_like(values); publisher = Publisher(address, {'w': weight})")
    replica(
        """
        columns = torch.empty(4096, 1000, dtype=torch.int32, device="cuda")
        turned = torch.empty(64, 4096, dtype=torch.int32, device="cuda")
        shards = [Shard(columns, shape, (0, 2000)), Shard(turned.T, shape, (0, 7))]
        subscriber = Subscriber(address, {"w": shards})
        """,
        address=trainer("publisher.address"),
    )
    for step in range(1, 4):
        trainer(
            """
            publisher.retract()
            torch.cuda._sleep(lag)
            torch.add(values, step, out=weight)
            publisher.publish(step)
            """,
            step=step,
        )
        replica(
            """
            torch.cuda._sleep(lag)
            columns.zero_()
            assert subscriber.pull(newer_than=step - 1) == step
            assert torch.equal(columns, values[:, 2000:] + step)
            assert torch.equal(turned.T, values[:, 7:71] + step)
            """,
            step=step,
        )
