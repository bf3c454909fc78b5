"""Turns a program's tensors into the rows that the extension takes: name, array and box."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Optional

from ._errors import InvalidError, MismatchError, StaleError
from ._foreign import _is_instance

Row = tuple[str, Any, Optional[tuple[int, ...]], Optional[tuple[int, ...]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """An array or any strided view of one, and where it lies in the whole tensor."""

    array: Any
    global_shape: Sequence[int]
    offset: Sequence[int]
    """The indices in the whole tensor of the array's first item."""


def _is_dtensor(value: Any) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def _local_tensor(dtensor: Any) -> Any:
    # DTensor.to_local goes through autograd, which takes a hundred times as long.
    return dtensor._local_tensor


def _chunk(ranges: list[range], count: int, index: int) -> list[range]:
    """The part that torch.chunk gives of the indices that these ranges list together."""
    size = -(-sum(map(len, ranges)) // count)
    start, taken = index * size, []
    for each in ranges:
        taken.append(each[max(start, 0) : max(start + size, 0)])
        start -= len(each)
    return [each for each in taken if each]


def _held_indices(name: str, dtensor: Any, coordinate: Sequence[int]) -> list[list[range]]:
    """For each dimension, the ranges of the whole tensor that the local tensor strings together."""
    held = [[range(extent)] for extent in dtensor.shape]
    for placement, count, index in zip(dtensor.placements, dtensor.device_mesh.shape, coordinate):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise InvalidError(
                f"{name!r} has the placement {placement!r}, so no rank holds its values: "
                "redistribute it to Shard or Replicate"
            )
        # A strided shard, as of FSDP over tensor parallelism, takes its chunk of each of `splits`.
        splits, ranges = getattr(placement, "split_factor", 1), held[placement.dim]
        held[placement.dim] = [
            each
            for split in range(splits)
            for each in _chunk(_chunk(ranges, splits, split), count, index)
        ]
    return held


def _placed(ranges: list[range]) -> Iterator[tuple[slice, int]]:
    """Gives where each range lies in the local tensor, and where it starts in the whole one."""
    start = 0
    for each in ranges or [range(0)]:
        yield slice(start, start + len(each)), each.start
        start += len(each)


def _dtensor_rows(name: str, dtensor: Any) -> Iterator[Row]:
    coordinate = dtensor.device_mesh.get_coordinate()
    if coordinate is None:  # this process is not in its mesh
        return
    local = _local_tensor(dtensor).detach()
    held = _held_indices(name, dtensor, coordinate)
    shape = tuple(sum(map(len, ranges)) for ranges in held)
    if 0 in shape and not local.numel():
        local = local.reshape(shape)
    if shape != tuple(local.shape):
        raise MismatchError(
            f"{name!r} has a local tensor of shape {tuple(local.shape)}, and its placements give "
            f"{shape}: describe it as a Shard"
        )
    for box in itertools.product(*map(_placed, held)):
        view = local[tuple(where for where, _ in box)]
        yield name, view, tuple(dtensor.shape), tuple(start for _, start in box)


def _address_of(tensor: Any) -> int:
    return (_local_tensor(tensor) if _is_dtensor(tensor) else tensor).data_ptr()


class Tensors:
    """The rows of a mapping of names to arrays, DTensors, Shards or lists of Shards."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"the tensors must be a mapping from names, not {type(tensors)!r}")
        self.rows: list[Row] = []
        self._addresses: list[tuple[str, Any, int]] = []
        for name, value in tensors.items():
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name must be a str, not {name!r}")
            several = isinstance(value, (list, tuple)) and all(isinstance(x, Shard) for x in value)
            for each in value if several else [value]:
                self._add(name, each)

    def _add(self, name: str, value: Any) -> None:
        array = value.array if isinstance(value, Shard) else value
        if _is_dtensor(value):
            self.rows += _dtensor_rows(name, value)
        elif _is_dtensor(array):
            raise TypeError(
                f"{name!r} is a Shard of a DTensor: give either that or its local tensor"
            )
        elif isinstance(value, Shard):
            shape, offset = (
                tuple(map(operator.index, numbers))
                for numbers in (value.global_shape, value.offset)
            )
            self.rows.append((name, array, shape, offset))
        else:
            self.rows.append((name, array, None, None))
        if _is_instance(array, "torch", "Tensor"):
            # A view keeps the old memory when the tensor that it is of has moved.
            for each in (array, array._base):
                if each is not None:
                    self._addresses.append((name, each, _address_of(each)))

    def check_in_place(self) -> None:
        """Module.to, and assigning to `data`, give a tensor new memory and leave the old to us."""
        for name, tensor, address in self._addresses:
            if _address_of(tensor) != address:
                raise StaleError(
                    f"{name!r} has moved to other memory: change tensors in place, as copy_ does, "
                    "or make a new Publisher or Subscriber"
                )
