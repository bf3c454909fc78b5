"""Finds the boxes that an engine's own loader reads, by running it on tensors without data.

Engines slice, fuse and transpose weights in code, so only running that code tells which part of a
tensor a worker needs. A first, dry run records the reads. Each box is then pulled into a *holder*:
the parameter itself where the loader only copies it there, and otherwise a buffer in host memory.
After each pull the loader runs again on the holders, so casting stays with the engine.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._errors import UnsupportedError
from .weights import Shard, TensorInfo

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

# The calls that may give a view or a property without reading an item. `__get__` is any attribute.
_READS_NO_ITEM = frozenset(
    [
        "__get__",
        "__getitem__",
        "__hash__",
        "__len__",
        "chunk",
        "contiguous",
        "detach",
        "dim",
        "element_size",
        "flatten",
        "is_contiguous",
        "is_floating_point",
        "movedim",
        "narrow",
        "ndimension",
        "nelement",
        "numel",
        "permute",
        "reshape",
        "select",
        "size",
        "split",
        "squeeze",
        "stride",
        "swapaxes",
        "t",
        "to",
        "transpose",
        "unbind",
        "unflatten",
        "unsqueeze",
        "view",
    ]
)
_ASSIGNS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class _Box(NamedTuple):
    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class _Place(NamedTuple):
    """Where a view lies in its tensor."""

    box: _Box
    steps: list[tuple[int, int]] | None
    """For each of the view's dimensions, the tensor's that it runs along, and the step. None if the
    view has merged dimensions, in which case the box is whole rows."""


def _locate(name: str, whole: tuple[int, ...], view: torch.Tensor) -> _Place:
    strides = [math.prod(whole[i + 1 :]) for i in range(len(whole))]
    start = view.storage_offset()
    offset = [start // stride % extent for stride, extent in zip(strides, whole)]
    shape, steps, aligned = [1] * len(whole), [], True
    for count, stride in zip(view.shape, view.stride()):
        along = (i for i, each in enumerate(strides) if each <= stride and whole[i] > 1)
        axis = next(along, 0)
        step = stride // strides[axis] if count > 1 else 0
        if step:
            aligned &= stride % strides[axis] == 0
            shape[axis] += (count - 1) * step
        steps.append((axis, step))
    if aligned and all(first + count <= end for first, count, end in zip(offset, shape, whole)):
        return _Place(_Box(name, tuple(offset), tuple(shape)), steps)
    last = start + sum((count - 1) * stride for count, stride in zip(view.shape, view.stride()))
    rows = last // strides[0] - offset[0] + 1
    return _Place(_Box(name, (offset[0], *[0] * len(whole[1:])), (rows, *whole[1:])), None)


def _view_of_holder(holder: torch.Tensor, place: _Place, view: torch.Tensor) -> torch.Tensor:
    if place.steps is None:
        skipped = place.box.offset[0] * math.prod(place.box.shape[1:])
        return holder.as_strided(view.shape, view.stride(), view.storage_offset() - skipped)
    return holder.as_strided(
        view.shape, [step and step * holder.stride(i) for i, step in place.steps]
    )


def _holder_within(target: torch.Tensor, place: _Place, view: torch.Tensor) -> torch.Tensor | None:
    """The target of a copy in the shape of the box, if the copy is no more than a permutation."""
    if place.steps is None or (target.shape, target.dtype) != (view.shape, view.dtype):
        return None
    used = [
        (axis, step, stride) for (axis, step), stride in zip(place.steps, target.stride()) if step
    ]
    strides = {axis: stride for axis, step, stride in used if step == 1}
    if len(strides) < len(used) or math.prod(place.box.shape) != view.numel():
        return None
    shape = place.box.shape
    return target.detach().as_strided(shape, [strides.get(i, 1) for i in range(len(shape))])


def _addresses(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = [stride for count, stride in zip(tensor.shape, tensor.stride()) if count > 1]
    return tensor.data_ptr(), tensor.dtype, tensor.shape, strides


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Probe(torch.Tensor):
    """Stands for a view of a published tensor, and reports each use of its items to `owner`."""

    view_of: str | None  # the tensor's name, or None for what a dry run has computed from one
    meta: torch.Tensor
    owner: "Recording"

    @staticmethod
    def make(owner: "Recording", name: str | None, meta: torch.Tensor) -> "_Probe":
        probe = meta.as_subclass(_Probe)
        probe.owner, probe.view_of, probe.meta = owner, name, meta
        return probe

    @classmethod
    def __torch_function__(cls, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first, *others = (x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        if call.__name__ in _READS_NO_ITEM and not others:
            result = first.try_as_view(call, args, kwargs)
            if result is not NotImplemented:
                return result
        owner = next(x.owner for x in (first, *others) if isinstance(x, _Probe))
        return owner.use_items(call, args, kwargs)

    def try_as_view(self, call: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(_Probe, lambda probe: probe.meta, (args, kwargs))
        try:
            result = call(*args, **kwargs)
        except NotImplementedError:  # it needs the items after all, as a move to a device does
            return NotImplemented
        storage = self.meta.untyped_storage()._cdata
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and (
                each.untyped_storage()._cdata != storage or each.dtype != self.meta.dtype
            ):
                return NotImplemented
        if not any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):
            return result
        return tree_map_only(torch.Tensor, lambda x: self.make(self.owner, self.view_of, x), result)


class _DryRun(torch.overrides.TorchFunctionMode):
    """Keeps a loader from writing to parameters, and notes what it would have written."""

    def __init__(self, recording: "Recording", parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.recording = recording
        self.room = {
            _storage_of(x): x.untyped_storage().nbytes() for x in parameters if not x.is_meta
        }
        self.copies: list[tuple[_Box, torch.Tensor]] = []  # whose targets could be holders
        self.otherwise_written: set[int] = set()

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = call.__name__, kwargs or {}
        writes = name in _ASSIGNS or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", args[0] if writes and args else None)
        if not isinstance(target, torch.Tensor) or isinstance(target, _Probe):
            return call(*args, **kwargs)
        probes = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _Probe)]
        is_parameter = not target.is_meta and _storage_of(target) in self.room
        if not (probes or is_parameter or target.is_meta):
            return call(*args, **kwargs)
        for probe in probes:
            place = self.recording.note_read(probe)
            if name == "copy_" and is_parameter and place:
                holder = _holder_within(target, place, probe.meta)
                if holder is not None:
                    self.copies.append((place.box, holder))
                    return target
        if is_parameter:
            self.otherwise_written.add(_storage_of(target))
        return target

    def holders(self, reads: Mapping[_Box, int]) -> dict[_Box, torch.Tensor]:
        """A pull comes before all of the loader's writes, so it may only take the place of a copy
        that nothing else overwrites, and whose box nothing else reads."""
        starts = collections.Counter(holder.data_ptr() for _, holder in self.copies)
        for box, holder in self.copies:
            storage = _storage_of(holder)
            self.room[storage] -= holder.nbytes
            if reads[box] > 1 or starts[holder.data_ptr()] > 1 or self.room[storage] < 0:
                self.otherwise_written.add(storage)
        return {
            box: holder
            for box, holder in self.copies
            if _storage_of(holder) not in self.otherwise_written
        }


class Recording:
    """What `load` reads of these tensors, as shards to pull. Making it writes to no parameter."""

    def __init__(
        self, load: Loader, tensors: Mapping[str, TensorInfo], parameters: Iterable[torch.Tensor]
    ) -> None:
        self.tensors = tensors
        self._reads: collections.Counter[_Box] = collections.Counter()
        self._holders: dict[_Box, torch.Tensor] | None = None
        probes = [(name, self._probe(name)) for name in tensors]
        dry_run = _DryRun(self, parameters)
        with torch.no_grad(), dry_run:
            load(iter(probes))

        self._in_place = dry_run.holders(self._reads)
        self._holders = dict(self._in_place)
        self.shards: dict[str, list[Shard]] = {}
        for box in self._reads:
            if box not in self._holders:
                self._holders[box] = torch.empty(
                    box.shape, dtype=self._type(box.name), device="cpu"
                )
            shard = Shard(self._holders[box], tensors[box.name].shape, box.offset)
            self.shards.setdefault(box.name, []).append(shard)

    @property
    def bytes_in_place(self) -> int:
        return sum(holder.nbytes for holder in self._in_place.values())

    def pulled(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gives the loader's argument, once the shards are filled."""
        assert self._holders is not None
        for name, info in self.tensors.items():
            whole = _Box(name, (0,) * len(info.shape), info.shape)
            is_plain = whole in self._holders and whole not in self._in_place
            yield name, self._holders[whole] if is_plain else self._probe(name)

    def _type(self, name: str) -> torch.dtype:
        kind = getattr(torch, self.tensors[name].type, None)
        if not isinstance(kind, torch.dtype):
            raise UnsupportedError(f"PyTorch has no type {self.tensors[name].type} for {name!r}")
        return kind

    def _probe(self, name: str) -> _Probe:
        meta = torch.empty(self.tensors[name].shape, dtype=self._type(name), device="meta")
        return _Probe.make(self, name, meta)

    def _place(self, probe: _Probe) -> _Place | None:
        if probe.view_of is None or not probe.meta.numel():
            return None
        return _locate(probe.view_of, self.tensors[probe.view_of].shape, probe.meta)

    def note_read(self, probe: _Probe) -> _Place | None:
        if place := self._place(probe):
            self._reads[place.box] += 1
        return place

    def _items_of(self, probe: _Probe) -> torch.Tensor:
        assert self._holders is not None
        place = self._place(probe)
        if not probe.meta.numel():
            return torch.empty_like(probe.meta, device="cpu")
        if not place or place.box not in self._holders:
            raise UnsupportedError(
                f"the loader reads a part of {probe.view_of!r} that it did not read in its dry run"
            )
        return _view_of_holder(self._holders[place.box], place, probe.meta)

    def _use_without_items(self, call: Any, args: Any, kwargs: Any) -> Any:
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, _Probe):
                self.note_read(each)

        def on_device(device: str) -> Any:
            def convert(tensor: torch.Tensor) -> torch.Tensor:
                tensor = tensor.meta if isinstance(tensor, _Probe) else tensor
                return torch.ones_like(tensor, device=device)

            converted = tree_map_only(torch.Tensor, convert, (args, kwargs))
            return call(*converted[0], **converted[1])

        try:
            result = on_device("meta")
        except (NotImplementedError, RuntimeError):  # it needs values, as `item` does
            result = on_device("cpu")
        return tree_map_only(torch.Tensor, lambda x: _Probe.make(self, None, x.to("meta")), result)

    def use_items(self, call: Any, args: Any, kwargs: Any) -> Any:
        if self._holders is None:
            return self._use_without_items(call, args, kwargs)
        args, kwargs = tree_map_only(_Probe, self._items_of, (args, kwargs))
        if call.__name__ == "copy_" and _addresses(args[0]) == _addresses(args[1]):
            return args[0]
        return call(*args, **kwargs)
