"""Mooncake's transfer engine on farcopy. Both ends of a transfer must run farcopy."""

import functools as _functools

import farcopy as _farcopy

from ._engine import TransferEngine
from ._unsupported import (
    CoroRPCInterface,
    InnerTransferEngine,
    ReceivedData,
    ReceivedTensor,
    RpcInterface,
    SharedSegment,
    create_rpc_client,
    create_rpc_server,
)
from ._values import TransferNotify, TransferOpcode

Read = TransferOpcode.Read
Write = TransferOpcode.Write

# These say which of Mooncake's transports a program may ask for. farcopy picks its path itself.
SUPPORT_EFA = SUPPORT_HIP = SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = SUPPORT_MUSA = False
SUPPORT_CUDA: bool

# SUPPORT_CUDA is left out, or `import *` would start the CUDA driver, which survives no fork.
__all__ = [
    "SUPPORT_EFA",
    "SUPPORT_HIP",
    "SUPPORT_INTRA_NVLINK",
    "SUPPORT_MNNVL",
    "SUPPORT_MUSA",
    "CoroRPCInterface",
    "InnerTransferEngine",
    "Read",
    "ReceivedData",
    "ReceivedTensor",
    "RpcInterface",
    "SharedSegment",
    "TransferEngine",
    "TransferNotify",
    "TransferOpcode",
    "Write",
    "create_rpc_client",
    "create_rpc_server",
]


@_functools.cache
def _has_cuda() -> bool:
    with _farcopy.Agent(paths="mapped,cuda") as agent:
        return any(path.name == "cuda" and path.available for path in agent.paths())


def __getattr__(name: str) -> bool:
    """Looking for a GPU starts the CUDA driver, so that waits until a program asks."""
    if name == "SUPPORT_CUDA":
        return _has_cuda()
    raise AttributeError(f"module 'mooncake.engine' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), "SUPPORT_CUDA"]
