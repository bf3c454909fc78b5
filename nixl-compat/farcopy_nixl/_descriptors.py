"""Descriptor lists: rows of (address, length, device), kept as one array that C reads in place."""

import struct
from array import array
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
from farcopy.compat import as_bytes, as_str

from ._constants import nixl_mem_t
from ._errors import nixlInvalidParamError, nixlNotFoundError

Row = tuple[Any, ...]


def check_array(rows: np.ndarray, columns: int) -> None:
    if rows.ndim != 2 or rows.shape[1] != columns:
        raise ValueError(f"the array must have {columns} columns, and its shape is {rows.shape}")
    if rows.dtype != np.uint64 and rows.dtype != np.int64:
        raise ValueError(f"the array must be of int64 or uint64, not {rows.dtype}")
    if not rows.flags.c_contiguous:
        raise ValueError("the array must be contiguous, row after row")


def _pack(numbers: Iterable[int]) -> "array[int]":
    try:
        return array("Q", numbers)
    except (TypeError, OverflowError) as error:
        raise RuntimeError(f"a descriptor holds unsigned 64-bit integers: {error}") from None


class _DList:
    """Has no __len__, so an empty list is true."""

    __slots__ = ("_numbers", "_texts", "_type")
    _width: ClassVar[int]

    def __init__(
        self,
        type: nixl_mem_t,  # noqa: A002
        descs: list[Row] | np.ndarray | int = 0,
        *,
        init_size: int = 0,
    ) -> None:
        if not isinstance(type, nixl_mem_t):
            raise TypeError(f"the type must be a constant such as DRAM_SEG, not {type!r}")
        self._type = type
        self._texts: list[bytes] = []  # stays empty where rows have no text
        if isinstance(descs, list):
            self._numbers, self._texts = self._split(descs)
            return
        self._numbers = array("Q")
        if isinstance(descs, np.ndarray) and not isinstance(self, nixlRemoteDList):
            check_array(descs, 3)
            self._numbers.frombytes(descs.reshape(-1).view(np.uint8).data)
        elif isinstance(descs, int):
            self._numbers.frombytes(bytes(24 * (descs or init_size)))
        else:
            raise TypeError(f"descriptors cannot be made from a {descs.__class__.__name__}")
        if self._width == 4:
            self._texts = [b""] * self.descCount()

    def _split(self, rows: list[Row]) -> tuple["array[int]", list[bytes]]:
        fields: list[Any] = []
        for row in rows:
            if len(row) != self._width:
                raise ValueError(f"each descriptor must be a tuple of {self._width}")
            fields += row
        if self._width == 3:
            return _pack(fields), []
        try:
            texts = list(map(as_bytes, fields[3::4]))
        except TypeError as error:
            raise RuntimeError(f"a descriptor's text: {error}") from None
        del fields[3::4]
        return _pack(fields), texts

    def _rows(self) -> np.ndarray:
        """A view. The list cannot grow while it lives."""
        return np.ndarray((len(self._numbers) // 3, 3), np.uint64, self._numbers)

    def _place(self, index: int) -> slice:
        if index < 0:
            raise TypeError("a descriptor's index cannot be negative")
        if index >= self.descCount():
            raise IndexError(f"there are {self.descCount()} descriptors, so none is {index}")
        return slice(3 * index, 3 * index + 3)

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._numbers) // 3

    def isEmpty(self) -> bool:
        return not self._numbers

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        ours = (self._type, self._numbers, self._texts)
        return ours == (other._type, other._numbers, other._texts)

    def __getitem__(self, index: int) -> Row:
        return (*self._numbers[self._place(index)], *self._texts[index : index + 1])

    def __setitem__(self, index: int, row: Row) -> None:
        place = self._place(index)
        self._numbers[place], self._texts[index : index + 1] = self._split([row])

    def append(self, row: Row, /) -> None:
        numbers, texts = self._split([row])
        self._numbers += numbers
        self._texts += texts

    addDesc = append

    def remDesc(self, index: int, /) -> None:
        del self._numbers[self._place(index)]
        del self._texts[index : index + 1]

    def clear(self) -> None:
        self._numbers = array("Q")
        self._texts = []

    def print(self) -> None:
        print(self, *(self[index] for index in range(self.descCount())), sep="\n    ")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} in {self._type.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return deserialize, (serialize(self),)


class _SearchableDList(_DList):
    __slots__ = ()

    def index(self, row: Row, /) -> int:
        numbers, texts = self._split([row])
        for index in np.flatnonzero((self._rows() == np.asarray(numbers)).all(axis=1)).tolist():
            if self._texts[index : index + 1] == texts:
                return int(index)
        raise nixlNotFoundError(f"the list has no descriptor {row}")


class nixlXferDList(_SearchableDList):
    """Blocks to move: (address, length, device), or for files (offset, length, descriptor)."""

    __slots__ = ()
    _width = 3


class nixlRegDList(_SearchableDList):
    """Ranges to register. The fourth field is a text, which for a file may be its mode and path."""

    __slots__ = ()
    _width = 4

    def trim(self) -> nixlXferDList:
        """The same ranges without their texts."""
        trimmed = nixlXferDList.__new__(nixlXferDList)
        trimmed._type, trimmed._numbers, trimmed._texts = self._type, self._numbers[:], []
        return trimmed


class nixlRemoteDList(_DList):
    """Blocks whose fourth field names their agent."""

    __slots__ = ()
    _width = 4

    def __getitem__(self, index: int) -> Row:
        *numbers, name = super().__getitem__(index)
        return (*numbers, as_str(name))


# The serialized form, all little-endian: this header, the rows, each text's length, and the texts.
_HEADER = struct.Struct("<8sBBQ")
_MAGIC = b"fardesc1"
_CLASSES = (nixlXferDList, nixlRegDList, nixlRemoteDList)
_NUMBER = np.dtype("<u8")


def serialize(descs: _DList) -> bytes:
    if not isinstance(descs, _CLASSES):
        raise TypeError(f"only descriptor lists are serialized, not a {type(descs).__name__}")
    form = next(index for index, kind in enumerate(_CLASSES) if isinstance(descs, kind))
    header = _HEADER.pack(_MAGIC, form, descs._type, descs.descCount())
    numbers = descs._numbers + array("Q", map(len, descs._texts))
    return b"".join([header, np.asarray(numbers, _NUMBER).tobytes(), *descs._texts])


def deserialize(data: bytes) -> _DList:
    """Trusts nothing: the bytes come from the network."""
    data = bytes(memoryview(data))
    if data.startswith(b"\x80"):
        raise nixlInvalidParamError(
            "these descriptors are a pickle, as NVIDIA's NIXL makes them: "
            "both ends of a transfer must run farcopy"
        )
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise nixlInvalidParamError("these bytes are not serialized descriptors")
    _, form, kind, count = _HEADER.unpack_from(data)
    if form >= len(_CLASSES) or kind >= len(nixl_mem_t):
        raise nixlInvalidParamError("the serialized descriptors are of an unknown kind")

    descs = _CLASSES[form](nixl_mem_t(kind))
    texts_start = _HEADER.size + 8 * descs._width * count
    if texts_start > len(data):
        raise nixlInvalidParamError("the serialized descriptors are cut short")
    numbers = np.frombuffer(data, _NUMBER, descs._width * count, _HEADER.size)
    bounds = list(accumulate(numbers[3 * count :].tolist(), initial=texts_start))
    if bounds[-1] != len(data):
        raise nixlInvalidParamError("the serialized descriptors have the wrong length")
    descs._numbers.frombytes(numbers[: 3 * count].astype(np.uint64, copy=False).tobytes())
    descs._texts = [data[start:end] for start, end in pairwise(bounds)]
    return descs
