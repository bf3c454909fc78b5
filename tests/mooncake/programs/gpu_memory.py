"""GPU memory at either end, on the driver that the process finds."""

import contextlib
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import mooncake.engine
from engine_tools import SIZE, Apart, Side, patched
from scenarios.tools import PATIENCE, noise

HALF = SIZE // 2
driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)


def call(function, *arguments):
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    assert getattr(driver, function)(*wide) == 0, function


class GpuSide(Side):
    """`base` and `bytes` are of a GPU's memory, and `host` is the address of the array."""

    def __init__(self, seed):
        super().__init__(seed)
        context, address = ctypes.c_void_p(), ctypes.c_uint64()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        call("cuCtxSetCurrent", context)
        call("cuMemAlloc_v2", ctypes.byref(address), SIZE)
        self.host, self.base = self.base, address.value
        self.fill(seed + 100)
        assert self.register(0, SIZE) == 0

    def fill(self, seed):
        call("cuMemcpyHtoD_v2", self.base, noise(SIZE, seed).tobytes(), SIZE)
        call("cuCtxSynchronize")

    def bytes(self):
        copy = ctypes.create_string_buffer(SIZE)
        call("cuMemcpyDtoH_v2", copy, self.base, SIZE)
        return copy.raw

    def both(self):
        return self.host, self.data.tobytes(), self.bytes()


@contextlib.contextmanager
def stalled(stream):
    semaphore = (ctypes.c_uint64 * 8)()
    libc.sem_init(semaphore, 0, 0)
    call("cuLaunchHostFunc", stream, libc.sem_wait, semaphore)
    try:
        yield
    finally:
        libc.sem_post(semaphore)
        call("cuStreamSynchronize", stream)


def between_gpus(near, far):
    ours, theirs = near.bytes(), far.bytes()
    blocks = [(at, 1000) for at in range(0, SIZE, 1024)]
    assert near.write(far, *blocks[::2]) == near.read(far, *blocks[1::2]) == 0
    assert far.bytes() == patched(theirs, ours, *blocks[::2])
    assert near.bytes() == patched(ours, theirs, *blocks[1::2])


def all_four_kinds_in_one_batch(near, far):
    (host, *sources), (far_host, *_) = near.both(), far.both()
    local = [host, near.base, host + HALF, near.base + HALF]
    remote = [far_host, far_host + HALF, far.base, far.base + HALF]
    assert near.engine.batch_transfer_sync_write(far.session, local, remote, [HALF] * 4) == 0
    _, on_host, on_gpu = far.both()
    assert on_host == sources[0][:HALF] + sources[1][:HALF]
    assert on_gpu == sources[0][HALF:] + sources[1][HALF:]


def registered_again_or_not_at_all(near, far):
    assert far.unregister(0) == far.register(0, SIZE) == near.unregister(0) == 0
    for seed, move in enumerate((near.write, near.read)):
        near.fill(seed)
        assert move(far, (0, SIZE)) == 0
        assert near.bytes() == far.bytes()
    assert near.register(0, SIZE) == 0


def streams(near, far):
    own = ctypes.c_void_p()
    call("cuStreamCreate", ctypes.byref(own), 1)
    for seed, stream in enumerate((own.value, 0)):
        near.fill(10 + seed)
        whole = (far.session, near.base, far.base, SIZE)
        with ThreadPoolExecutor(1) as pool:
            with stalled(stream):
                assert pool.submit(near.write, far, (0, 9)).result(PATIENCE) == 0
                ordered = pool.submit(near.engine.transfer_write_on_cuda, *whole, stream)
                assert not wait([ordered], 0.1).done
            ordered.result()
        assert far.bytes() == near.bytes()
    try:
        near.engine.transfer_read_on_cuda(far.session, near.base, 4096, 1)
    except RuntimeError as error:
        assert "has not registered" in str(error)
    else:
        sys.exit("a read from nowhere raised nothing")


if __name__ == "__main__":
    pair = GpuSide(1), Apart(2, kind=GpuSide)
    assert mooncake.engine.SUPPORT_CUDA
    for case in (
        between_gpus,
        all_four_kinds_in_one_batch,
        registered_again_or_not_at_all,
        streams,
    ):
        case(*pair)
    print("verified")
