"""Descriptor lists from what clients pass: tuples, arrays and tensors."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ._constants import DRAM_SEG, VRAM_SEG, nixl_mem_t
from ._descriptors import _DList, nixlRemoteDList
from .logging import get_logger

DList = TypeVar("DList", bound=_DList)

_log = get_logger("farcopy")


class _Unusable(Exception):
    pass


def _is_tensor(thing: object) -> bool:
    """A program that has not imported torch has no tensors."""
    return isinstance(thing, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_tensors(kind: type[DList], tensors: Any) -> DList:
    device = tensors[0].device
    number = max(tensors[0].get_device(), 0)
    text = ("",) * (kind._width - 3)
    rows = []
    for tensor in tensors:
        if not _is_tensor(tensor) or tensor.device != device:
            raise _Unusable("a list of tensors must be all on one device")
        if not tensor.is_contiguous():
            raise _Unusable("a tensor must be contiguous")
        rows.append((tensor.data_ptr(), tensor.numel() * tensor.element_size(), number, *text))
    return kind(DRAM_SEG if device.type == "cpu" else VRAM_SEG, rows)


def _convert(
    kind: type[DList], given: Any, mem_type: str | None, types: Mapping[str, nixl_mem_t]
) -> DList:
    if isinstance(given, _DList):
        raise _Unusable(f"it is a {type(given).__name__}")
    if isinstance(given, np.ndarray):
        if given.ndim != 2 or given.shape[1] != 3 or kind is nixlRemoteDList:
            raise _Unusable(f"it is an array of shape {given.shape}")
    elif _is_tensor(given):
        return _from_tensors(kind, [given])
    elif len(given) and _is_tensor(given[0]):
        return _from_tensors(kind, given)
    elif len(given) and not (isinstance(given[0], tuple) and len(given[0]) == kind._width):
        raise _Unusable(f"it needs tuples of {kind._width}, an N x 3 array or tensors")
    if mem_type is None:
        raise _Unusable("it needs a mem_type")
    return kind(types[mem_type], given)


def descriptors(
    kind: type[DList], given: Any, mem_type: str | None, types: Mapping[str, nixl_mem_t]
) -> Any:
    """A list of that kind. As in NIXL, input of the wrong form is logged and gives None."""
    if isinstance(given, kind):
        return given
    try:
        return _convert(kind, given, mem_type, types)
    except _Unusable as reason:
        _log.error("cannot make a %s of this: %s", kind.__name__, reason)
        return None
