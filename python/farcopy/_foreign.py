"""What the extension asks of other libraries' tensors and streams. It imports none of them."""

from typing import Any

_ON_GPU = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


def dlpack_capsule(tensor: Any) -> Any:
    """Exports a tensor's own memory, without touching any CUDA stream."""
    if getattr(tensor, "requires_grad", False):  # PyTorch will not export a model's parameters
        tensor = tensor.detach()
    device = getattr(tensor, "__dlpack_device__", None)
    stream = {"stream": -1} if device and device()[0] in _ON_GPU else {}
    try:
        return tensor.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # a producer from before DLPack 1.0
        return tensor.__dlpack__(**stream)


def stream_handle(stream: Any) -> Any:
    """The CUstream of an object from cuda.core, PyTorch, CuPy or cuda.bindings."""
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return (described() if callable(described) else described)[1]
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return getattr(stream, name)
    if hasattr(stream, "getPtr") or hasattr(stream, "__index__"):
        return int(stream)
    raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream)!r}")
