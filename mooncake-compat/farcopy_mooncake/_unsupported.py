"""The parts of `mooncake.engine` that are no transfer engine. They import, and refuse to run."""

from typing import Any, NoReturn

CURE = "FARCOPY_MOONCAKE=original gives this process Mooncake's own engine"


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"farcopy-mooncake does not provide {what}: {CURE}")


class _Unsupported:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        refuse(type(self).__name__)


class InnerTransferEngine(_Unsupported):
    pass


class ReceivedData(_Unsupported):
    pass


class ReceivedTensor(_Unsupported):
    pass


class RpcInterface(_Unsupported):
    pass


CoroRPCInterface = RpcInterface


class SharedSegment(_Unsupported):
    @staticmethod
    def supported(*arguments: Any, **keywords: Any) -> bool:
        return False

    @staticmethod
    def create(*arguments: Any, **keywords: Any) -> NoReturn:
        refuse("SharedSegment")


def create_rpc_client(*arguments: Any, **keywords: Any) -> NoReturn:
    refuse("create_rpc_client")


def create_rpc_server(*arguments: Any, **keywords: Any) -> NoReturn:
    refuse("create_rpc_server")
