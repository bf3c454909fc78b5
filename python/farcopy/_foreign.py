"""What the extension asks of other libraries' tensors and streams. It imports none of them."""

import enum
import functools
import sys
from typing import Any

_ON_GPU = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged

# The libraries whose current streams count, as in streams.h.
_TORCH, _CUPY, _ANY_LIBRARY = 1, 2, 4


class _NoStream(enum.Enum):
    NO_STREAM = enum.auto()


NO_STREAM = _NoStream.NO_STREAM
"""As `stream=`: follow no CUDA stream, since the caller knows that the memory is not in use."""


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@functools.cache
def _resizable_offset() -> int:
    """Where a StorageImpl has the flag that lets it be resized, or 0 if that is not found.

    PyTorch's one call that clears the flag, Tensor.numpy, does so for good and only on the host. So
    the flag is found by trial, on a storage that nobody else has.
    """
    import ctypes

    trial = sys.modules["torch"].UntypedStorage(8, device="cpu")
    for offset in range(16, 72):  # past the virtual table and the reference counts
        byte = ctypes.c_uint8.from_address(trial._cdata + offset)
        if byte.value == 1 and trial.resizable():
            byte.value = 0
            found = not trial.resizable()
            byte.value = 1
            if found:
                return offset
    return 0


def _export_torch(tensor: Any) -> tuple[Any, int, bool, Any]:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise BufferError("a sparse, conjugate or negated tensor's memory does not hold its values")
    if tensor.requires_grad:
        tensor = tensor.detach()
    # Unlike Tensor.__dlpack__, this takes a tensor of a GPU that is not the thread's current one.
    capsule = torch.to_dlpack(tensor)
    storage = tensor.untyped_storage()
    offset = _resizable_offset()
    return capsule, _TORCH, False, (storage, storage.data_ptr(), offset and storage._cdata + offset)


def export(tensor: Any) -> tuple[Any, int, bool, Any]:
    """Exports a tensor's own memory, and makes no CUDA stream wait for another.

    Gives the DLPack capsule, the libraries whose streams may use the memory, whether it must never
    be written, and None or what storage.h needs of a PyTorch tensor.
    """
    if _is_instance(tensor, "torch", "Tensor"):
        return _export_torch(tensor)
    if _is_instance(tensor, "jax", "Array"):
        # Once it is ready it never changes, though its capsule has no way to say so.
        return tensor.block_until_ready().__dlpack__(), 0, True, None
    device = getattr(tensor, "__dlpack_device__", None)
    stream = {"stream": -1} if device and device()[0] in _ON_GPU else {}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = tensor.__dlpack__(**stream)
    return capsule, _CUPY if _is_instance(tensor, "cupy", "ndarray") else _ANY_LIBRARY, False, None


def current_streams(gpus: int, libraries: int) -> list[tuple[int, int]]:
    """The handle and the GPU of this thread's current streams, on each GPU that has a bit."""
    unknown = libraries & _ANY_LIBRARY
    torch = sys.modules.get("torch") if unknown or libraries & _TORCH else None
    cupy = sys.modules.get("cupy") if unknown or libraries & _CUPY else None
    found = set()
    for gpu in range(gpus.bit_length()):
        if not gpus >> gpu & 1:
            continue
        if unknown:
            found.add((0, gpu))
        if torch and torch.cuda.is_initialized():
            # torch.cuda.current_stream makes an object, which takes as long as a small copy.
            found.add((torch._C._cuda_getCurrentRawStream(gpu), gpu))
        if cupy:
            found.add((cupy.cuda.get_current_stream(gpu).ptr, gpu))
    return list(found)


def _stream_handle(stream: Any) -> Any:
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return (described() if callable(described) else described)[1]
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return getattr(stream, name)
    if not isinstance(stream, bool) and (hasattr(stream, "getPtr") or hasattr(stream, "__index__")):
        return int(stream)
    raise TypeError(
        f"stream must be a CUDA stream, its handle or farcopy.NO_STREAM, not {type(stream)!r}"
    )


def named_stream(stream: Any) -> tuple[Any, int] | None:
    """The handle of a stream of cuda.core, PyTorch, CuPy or cuda.bindings, and its GPU or -1."""
    if stream is NO_STREAM:
        return None
    return _stream_handle(stream), getattr(stream, "device_index", getattr(stream, "device_id", -1))
