"""The values that programs pass to an engine."""

import enum
from array import array
from collections.abc import Iterable
from typing import SupportsIndex

from farcopy.compat import Text, as_bytes, as_str

Numbers = Iterable[SupportsIndex]

_LENGTH_BYTES = 4


class TransferOpcode(enum.Enum):
    Read = 0
    Write = 1

    def __index__(self) -> int:
        return self.value


class TransferNotify:
    """A message that arrives after a transfer's last byte."""

    def __init__(self, name: Text = "", msg: Text = "") -> None:
        self.name = as_str(name)
        self.msg = as_str(msg)


def pack(notify: TransferNotify | None) -> bytes | None:
    if notify is None:
        return None
    if not isinstance(notify, TransferNotify):
        raise TypeError(f"notify must be a TransferNotify, not {type(notify).__name__}")
    name = as_bytes(notify.name)
    return len(name).to_bytes(_LENGTH_BYTES, "little") + name + as_bytes(notify.msg)


def unpack(message: bytes) -> TransferNotify:
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
    return TransferNotify(message[_LENGTH_BYTES:end], message[end:])


def column(numbers: Numbers = ()) -> "array[int]":
    """Copies addresses or lengths. The type "L" has 64 bits too, and fills twice as fast as "Q"."""
    try:
        return array("L", numbers if type(numbers) is list else _checked(numbers))  # type: ignore[arg-type]
    except OverflowError:
        raise TypeError("an address or a length is negative, or has more than 64 bits") from None


def _checked(numbers: Numbers) -> Numbers:
    """Gives an array of 64-bit words as its bytes, which are copied as a whole."""
    if isinstance(numbers, (str, bytes, bytearray)):
        raise TypeError(f"expected a sequence of integers, not {type(numbers).__name__}")
    try:
        view = memoryview(numbers)  # type: ignore[arg-type]
    except TypeError:
        return numbers
    return view.tobytes() if view.ndim == 1 and view.format in ("L", "Q") else numbers
