"""The enumerations of the C API, under the same names and numbers."""

from enum import IntEnum


class Status(IntEnum):
    """How a call or a transfer went. Each but the first two has an exception."""

    OK = 0
    PENDING = 1
    INVALID = 2
    RANGE = 3
    MISMATCH = 4
    NOT_FOUND = 5
    PERMISSION = 6
    STALE = 7
    BUSY = 8
    TIMEOUT = 9
    CANCELLED = 10
    UNKNOWN_OUTCOME = 11
    PEER_LOST = 12
    REVOKED = 13
    NO_PATH = 14
    UNSUPPORTED = 15
    NO_MEMORY = 16
    LIMIT = 17
    METADATA = 18
    VERSION = 19
    AUTH = 20
    PROTOCOL = 21
    IO = 22
    DEVICE = 23
    SYSTEM = 24
    CLOSED = 25
    FORKED = 26


class Kind(IntEnum):
    """Where bytes lie. As an argument, MEMORY is host or GPU memory, whichever the address is.

    KEYED is such memory where each row's third number is 0 or the key of its region.
    """

    MEMORY = 0
    HOST = 1
    GPU = 2
    FILE = 3
    KEYED = 4
    OBJECT = 5


class Operation(IntEnum):
    """READ copies remote blocks to local ones, and WRITE local blocks to remote ones."""

    READ = 1
    WRITE = 2


class State(IntEnum):
    """Where a transfer stands. A DRAINING one is stopping and has not yet ended."""

    MADE = 0
    RUNNING = 1
    DRAINING = 2
    ENDED = 3


class Type(IntEnum):
    """What an atomic acts on. Those that name two types are pairs, for MINLOC and MAXLOC."""

    INT32 = 1
    UINT32 = 2
    INT64 = 3
    UINT64 = 4
    FLOAT = 5
    DOUBLE = 6
    INT8 = 7
    UINT8 = 8
    INT16 = 9
    UINT16 = 10
    INT128 = 11
    BOOL = 12
    LONG_DOUBLE = 13
    FLOAT128 = 14
    FLOAT_COMPLEX = 15
    DOUBLE_COMPLEX = 16
    LONG_DOUBLE_COMPLEX = 17
    FLOAT128_COMPLEX = 18
    INT16_INT32 = 19
    INT32_INT32 = 20
    INT64_INT32 = 21
    FLOAT_INT32 = 22
    DOUBLE_INT32 = 23
    LONG_DOUBLE_INT32 = 24
    FLOAT_FLOAT = 25
    DOUBLE_DOUBLE = 26


class Reduction(IntEnum):
    """What an atomic does. Integers wrap around, and KEEP changes nothing: an atomic read."""

    SUM = 1
    PRODUCT = 2
    MINIMUM = 3
    MAXIMUM = 4
    AND = 5
    OR = 6
    XOR = 7
    REPLACE = 8
    KEEP = 9
    LOGICAL_AND = 10
    LOGICAL_OR = 11
    LOGICAL_XOR = 12
    MINLOC = 13
    MAXLOC = 14
