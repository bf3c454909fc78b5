"""Objects to and from GPU memory."""

import ctypes

import farcopy
from proxy import RESET
from scenarios.tools import noise
from scenes import KIB, MIB, zeros


class Device:
    def __init__(self, driver, scene, data):
        self.cuda = cuda = ctypes.CDLL(driver.library)
        self.scene, self.length = scene, ctypes.c_size_t(len(data))
        self.address, context = ctypes.c_uint64(), ctypes.c_void_p()
        assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        assert not cuda.cuCtxSetCurrent(context)
        assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), self.length)
        assert not cuda.cuMemcpyHtoD_v2(self.address, data.ctypes, self.length)
        assert not cuda.cuCtxSynchronize()
        scene.agent.register(self.address.value, len(data), kind=farcopy.Kind.GPU)

    def content(self):
        data = zeros(self.length.value)
        assert not self.cuda.cuMemcpyDtoH_v2(data.ctypes, self.address, self.length)
        return data

    def move(self, call, blocks):
        """Each block is an offset here, one in the object, and a length."""
        stored = self.scene.agent.register_object(self.scene.bucket, "key")
        local = [(self.address.value + here, length) for here, _, length in blocks]
        remote = [(there, length, stored.file) for _, there, length in blocks]
        call(local, None, remote, remote_kind=farcopy.Kind.OBJECT)


def test_parts_are_gathered_through_little_staging_memory(store, proxy, scene, cuda_driver):
    resets = [RESET]
    proxy.rule = lambda r: resets.pop() if r.step == "part" and resets else r.forward()
    one, data = scene(staging_memory="2m", s3_part_size="5m"), noise(12 * MIB, 1)
    pages = range(0, len(data), 96 * KIB)
    blocks = [(here, there, 96 * KIB) for here, there in zip(reversed(pages), pages)]
    Device(cuda_driver, one, data).move(one.agent.write, blocks)
    assert store.get("key") == data.reshape(-1, 96 * KIB)[::-1].tobytes()


def test_a_body_may_end_between_two_blocks(store, proxy, scene, cuda_driver):
    data = noise(MIB, 2)
    store.put("key", data)
    proxy.rule = lambda request: request.forward().cut(50 * KIB)
    one = scene()
    device = Device(cuda_driver, one, zeros(20))
    device.move(one.agent.read, [(0, 5, 10), (10, 200 * KIB, 10)])
    assert device.content().tobytes() == data[5:15].tobytes() + data[200 * KIB :][:10].tobytes()
