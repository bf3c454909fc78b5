"""DLPack's CUDA tensors and streams, on the stand-in driver of tests/gpu."""

import os
from pathlib import Path

import pytest
from others import ROOT, Other, free_port

DRIVER = Path(os.environ.get("FARCOPY_BUILD", ROOT / "build"), "standin")
pytestmark = pytest.mark.skipif(
    not (DRIVER / "libcuda.so.1").exists(), reason="the stand-in CUDA driver was not built"
)

TENSOR = '''
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
context = ctypes.c_void_p()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
unwrap = ctypes.pythonapi.PyCapsule_GetPointer
unwrap.restype, unwrap.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

class Tensor:
    """Points a capsule of numpy's at GPU memory: a DLTensor begins with address and device."""

    def __init__(self, length, device=2):
        self.like, self.device, self.address = np.empty(length, np.uint8), device, ctypes.c_uint64()
        assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(length))

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, stream=None):
        self.stream = stream
        capsule = self.like.__dlpack__()
        tensor = unwrap(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.address.value
        ctypes.c_int32.from_address(tensor + 8).value = self.device
        return capsule

class Stream:
    def __cuda_stream__(self):
        return 0, 0
'''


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
