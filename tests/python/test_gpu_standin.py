"""DLPack's CUDA tensors and streams, on the stand-in driver of tests/gpu."""

import os
from pathlib import Path

import farcopy
import pytest
from others import ROOT, Other, free_port

DRIVER = Path(os.environ.get("FARCOPY_BUILD", ROOT / "build"), "standin")
pytestmark = pytest.mark.skipif(
    not (DRIVER / "libcuda.so.1").exists(), reason="the stand-in CUDA driver was not built"
)

TENSOR = '''
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
def make_current(gpu):
    context = ctypes.c_void_p()
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuInit(0)
make_current(0)
unwrap = ctypes.pythonapi.PyCapsule_GetPointer
unwrap.restype, unwrap.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

class Tensor:
    """Points a capsule of numpy's at GPU memory: a DLTensor begins with address and device."""

    def __init__(self, length, device=2, gpu=0):
        self.like, self.device, self.address = np.empty(length, np.uint8), device, ctypes.c_uint64()
        self.gpu = gpu
        make_current(gpu)
        assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(length))
        make_current(0)

    def __dlpack_device__(self):
        return self.device, self.gpu

    def __dlpack__(self, stream=None):
        self.stream = stream
        capsule = self.like.__dlpack__()
        tensor = unwrap(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.address.value
        ctypes.c_int32.from_address(tensor + 8).value = self.device
        ctypes.c_int32.from_address(tensor + 12).value = self.gpu
        return capsule

class Stream:
    def __cuda_stream__(self):
        return 0, 0
'''

STREAMS = '''
import contextlib, sys, threading, types
from concurrent.futures import ThreadPoolExecutor
libc = ctypes.CDLL(None)

def new_stream(gpu):
    stream = ctypes.c_void_p()
    make_current(gpu)
    assert not cuda.cuStreamCreate(ctypes.byref(stream), 1)
    make_current(0)
    return stream.value

@contextlib.contextmanager
def stalled(gpu, stream=0):
    """The stream stands still within the block, and is idle after it."""
    semaphore, stream = (ctypes.c_uint64 * 8)(), ctypes.c_void_p(stream)
    assert not libc.sem_init(semaphore, 0, 0)
    make_current(gpu)
    assert not cuda.cuLaunchHostFunc(stream, libc.sem_wait, semaphore)
    make_current(0)
    try:
        yield
    finally:
        libc.sem_post(semaphore)
        make_current(gpu)
        assert not cuda.cuStreamSynchronize(stream)
        make_current(0)

def waits_for(call, gpu, stream=0):
    """Makes the call on a thread that has no current GPU."""
    with ThreadPoolExecutor(1) as pool:
        with stalled(gpu, stream):
            result = pool.submit(call)
            with contextlib.suppress(TimeoutError):
                result.result(0.2)
            waited = not result.done()
        result.result()
    return waited

def ends_despite(call, gpu, stream=0):
    with stalled(gpu, stream):
        call()
    return True

def load_library(name, current):
    """The calls by which PyTorch or CuPy tell a GPU's current stream."""
    space = types.SimpleNamespace
    sys.modules[name] = space(
        cuda=space(is_initialized=lambda: True, get_current_stream=lambda i: space(ptr=current[i])),
        _C=space(_cuda_getCurrentRawStream=current.get),
    )

tensor, host = Tensor(4096, gpu=1), pattern(4096)
region, remote = agent.register(tensor), agent.register(host)
rows = [(region.address, 4096)]
lists = agent.create_list(rows), None, agent.create_list(remote), None
made = agent.make_transfer(farcopy.READ, *lists)
alone = agent.create_group(0, 1, lambda own: [own])
over_host, over_gpu = alone.allocate_window(4096), alone.create_window(Tensor(4096, gpu=1))
dynamic, loose, spare = alone.create_dynamic_window(), Tensor(4096, gpu=1), Tensor(64, gpu=1)
made.post().wait()
'''


@pytest.fixture
def gpus():
    with Other({"LD_LIBRARY_PATH": str(DRIVER)}) as other:
        other(TENSOR)
        other(STREAMS)
        yield other


CALLS = [
    "agent.read([loose], None, remote, **options)",
    "agent.write(region, None, remote, **options)",
    "agent.read(remote, None, rows, **options)",
    "agent.create_transfer(farcopy.READ, rows, None, remote, **options).post().wait()",
    "agent.make_transfer(farcopy.READ, *lists, **options).post().wait()",
    "agent.register(spare, **options)",
    "agent.register_blocks([host, spare], **options)",
    "agent.register(spare.address.value, 64, **options)",
    "over_host.put(loose, 0, request=True, **options).wait()",
    "over_host.get(loose, 0, request=True, **options).wait()",
    "over_gpu.put(host, 0, request=True, **options).wait()",
    "over_gpu.fence(**options)",
    "over_gpu.lock(0) or over_gpu.unlock(0, **options)",
    "agent.notify(None, b'ready', **options)",
    "agent.post_notification(None, b'ready', **options)",
    "agent.metadata(**options)",
    "alone.barrier(**options)",
    "alone.allgather(b'ready', **options)",
    "alone.create_window(spare, **options)",
    "dynamic.detach(dynamic.attach(spare, **options))",
]


@pytest.mark.parametrize("call", CALLS)
def test_work_follows_the_stream_of_its_gpu_unless_it_opts_out(gpus, call):
    gpus(f"call = lambda **options: lambda: {call}")
    assert gpus("waits_for(call(), 1)")
    assert gpus("ends_despite(call(), 0)")
    assert gpus("ends_despite(call(stream=farcopy.NO_STREAM), 1)")
    gpus("agent.follows_streams = False")
    assert gpus("ends_despite(call(), 1)")
    assert gpus("waits_for(call(stream=0), 1)")


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_each_post_follows_the_stream_that_is_current_then(gpus, library):
    gpus("current = {}; load_library(name, current)", name=library)
    gpus("run = lambda: made.post().wait(); first, second = new_stream(1), new_stream(1)")
    for stream, other in (("first", "second"), ("second", "first")):
        gpus(f"current[1] = {stream}")
        assert gpus(f"waits_for(run, 1, {stream})")
        assert gpus(f"ends_despite(run, 1, {other})")


def test_a_named_stream_is_followed_alone_and_on_its_own_gpu(gpus):
    gpus("default = types.SimpleNamespace(cuda_stream=0, device_index=1)")
    for call in ("agent.read([host.copy()], None, remote, ", "agent.notify(None, b'ready', "):
        gpus(f"run = lambda: {call}stream=default)")
        assert gpus("waits_for(run, 1)") and gpus("ends_despite(run, 0)")
    assert gpus("ends_despite(lambda: agent.read(rows, None, remote, stream=new_stream(0)), 1)")
    assert gpus("ends_despite(lambda: agent.read([host.copy()], None, remote), 1)")
    with pytest.raises(TypeError, match="NO_STREAM"):
        gpus("agent.read(rows, None, remote, stream=False)")


def test_a_current_stream_that_is_captured_is_passed_over(gpus):
    gpus("stream = ctypes.c_void_p(new_stream(1)); load_library('torch', {1: stream.value})")
    gpus("assert not cuda.cuStreamBeginCapture_v2(stream, 0)")
    assert gpus("agent.register(spare) and made.post().wait()")
    with pytest.raises(farcopy.InvalidError, match="captured"):
        gpus("agent.read(rows, None, remote, stream=stream.value)")
    assert gpus("cuda.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))") == 0


def test_a_stream_that_never_ends_leaves_nothing_registered(gpus):
    gpus("hasty = farcopy.Agent(timeout=0.05)")
    for call in ("hasty.register(spare)", "hasty.register_blocks([host, spare])"):
        with pytest.raises(farcopy.TimedOutError):
            gpus(f"ends_despite(lambda: {call}, 1)")
        assert gpus("hasty.describe().regions") == 0


def test_nixl_follows_no_stream(gpus):
    pytest.importorskip("farcopy_nixl")
    gpus(
        """
        from farcopy_nixl import nixl_agent
        nixl = nixl_agent("nixl")
        address = loose.address.value
        def run():
            nixl.register_memory([(address, 4096, 1, "")], "VRAM")
            halves = [nixl.get_xfer_descs([(address + at, 2048, 1)], "VRAM") for at in (0, 2048)]
            handle = nixl.initialize_xfer("READ", *halves, "nixl")
            nixl.transfer(handle)
            while nixl.check_xfer_state(handle) == "PROC":
                pass
            assert nixl.check_xfer_state(handle) == "DONE"
        """
    )
    assert gpus("ends_despite(run, 1)")


def test_a_cuda_tensor_is_registered_and_copied():
    with Other({"LD_LIBRARY_PATH": str(DRIVER)}) as other:
        other(TENSOR)
        other("tensor = Tensor(1 << 16); info = agent.register(tensor).describe()")
        assert other("info.address == tensor.address.value")
        assert other("info.kind.name, info.length, tensor.stream") == ("GPU", 1 << 16, -1)
        other(
            """
            source, target = pattern(1 << 16), np.zeros(1 << 16, np.uint8)
            agent.register_blocks([source, target])
            agent.write([source], None, [tensor], stream=Stream())
            agent.read([target], None, [tensor], stream=0)
            """
        )
        assert other("np.array_equal(source, target)")
        with pytest.raises(ValueError, match="host memory"):
            other("agent.create_list(tensor)")
        with pytest.raises(Exception, match="device type 10"):
            other("agent.register(Tensor(64, device=10))")


def test_a_window_over_a_cuda_tensor():
    place = f"127.0.0.1:{free_port()}"
    shared = {"LD_LIBRARY_PATH": str(DRIVER), "FARCOPY_SIZE": "2", "FARCOPY_RENDEZVOUS": place}
    with Other(shared | {"FARCOPY_RANK": "0"}) as one, Other(shared | {"FARCOPY_RANK": "1"}) as two:
        for rank in (one, two):
            rank(TENSOR)
            rank.begin("window = agent.join_group(token='pair').create_window(Tensor(1 << 17))")
        one.finish(), two.finish()
        assert one("window.describe(1).kind.name") == "GPU"
        for length in (8, 1 << 16):
            one(
                """
                origin, back = Tensor(length), np.zeros(length, np.uint8)
                window.put(pattern(length), 1)
                window.flush()
                window.get(origin, 1, request=True).wait()
                window.put(origin, 1, 1 << 16, request=True).wait()
                window.get(back, 1, 1 << 16)
                window.flush_local()
                """,
                length=length,
            )
            assert one("np.array_equal(back, pattern(length))")
