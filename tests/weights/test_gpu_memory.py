"""Weights and strided views in GPU memory, on the stand-in driver of tests/gpu."""

import os
from pathlib import Path

import pytest
from others import PATIENCE, ROOT

DRIVER = Path(os.environ.get("FARCOPY_BUILD", ROOT / "build"), "standin")
pytestmark = pytest.mark.skipif(
    not (DRIVER / "libcuda.so.1").exists(), reason="the stand-in CUDA driver was not built"
)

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
def test_any_slicing_of_gpu_and_host_memory(job, paths):
    trainer, replica = (job.process(LD_LIBRARY_PATH=str(DRIVER)) for _ in range(2))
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


def test_strided_views_of_gpu_memory_are_blocks(job):
    other = job.process(LD_LIBRARY_PATH=str(DRIVER))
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
