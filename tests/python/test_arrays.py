"""The forms that memory, blocks and indices may take."""

import array
import ctypes
import gc
import mmap
import sys
import weakref

import farcopy
import numpy as np
import pytest
from farcopy import READ
from others import pattern


class OnlyDLPack:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **keywords):
        return self.data.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


class EarlyDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()


MEMORIES = {
    "bytearray": lambda: bytearray(256),
    "memoryview": lambda: memoryview(bytearray(300))[44:],
    "array": lambda: array.array("d", [0] * 32),
    "mmap": lambda: mmap.mmap(-1, 256),
    "ctypes": lambda: (ctypes.c_int32 * 8 * 8)(),
    "numpy": lambda: np.zeros((4, 4, 4), np.float32),
    "records": lambda: np.zeros(16, [("One", "i8"), ("two", "f8")]),
    "dates": lambda: np.zeros(32, "datetime64[s]"),
    "allocate": lambda: farcopy.allocate(256),
    "dlpack": lambda: OnlyDLPack(np.zeros((8, 16), np.float16)),
    "early dlpack": lambda: EarlyDLPack(np.zeros(32, np.int64)),
}


@pytest.mark.parametrize("kind", MEMORIES)
def test_any_buffer_or_tensor_is_memory(agent, kind):
    memory = MEMORIES[kind]()
    region = agent.register(memory)
    assert (region.address, region.length) == farcopy.block_of(memory)
    assert region.describe().mapped == (kind == "allocate")
    agent.read([memory], None, agent.register(pattern(256)))
    assert ctypes.string_at(region.address, 256) == bytes(pattern(256))


@pytest.mark.parametrize("wrap", [bytes, memoryview, OnlyDLPack])
def test_what_python_calls_read_only_is_never_written(agent, wrap):
    frozen = pattern(64)
    frozen.flags.writeable = False
    source = agent.register(wrap(frozen))
    memory = bytearray(64)
    target = agent.register(memory)
    with pytest.raises(farcopy.PermissionDeniedError):
        agent.read(source, None, target)
    agent.read(target, None, source)
    assert memory == bytes(pattern(64))


def misaligned(values):
    """The same numbers at an odd address."""
    values = np.asarray(values, np.int64)
    view = np.frombuffer(bytearray(values.nbytes + 1), np.int64, offset=1).reshape(values.shape)
    view[...] = values
    return view


INDICES = {
    "list": list,
    "tuple": tuple,
    "iterator": iter,
    "numpy scalars": lambda picks: list(np.array(picks)),
    "array": lambda picks: array.array("I", picks),
    "strided": lambda picks: np.repeat(picks, 3)[::3],
    "backwards": lambda picks: np.array(picks[::-1])[::-1],
    "misaligned": misaligned,
    "dlpack": lambda picks: OnlyDLPack(np.array(picks, np.int32)),
    "strided dlpack": lambda picks: OnlyDLPack(np.repeat(picks, 2)[::2]),
} | {
    name: lambda picks, name=name: np.array(picks, name)
    for name in ["i1", "u2", "i4", "u4", "i8", "u8"]
}


@pytest.fixture
def rows(agent):
    """A source and a target of 100 rows of 16 bytes, with their lists."""
    source = pattern(1600).reshape(100, 16)
    target = np.zeros_like(source)
    lists = [
        agent.create_list([(agent.register(x).address, 16, 0, 16, 100)]) for x in (target, source)
    ]
    return source, target, *lists


@pytest.mark.parametrize("form", INDICES)
@pytest.mark.parametrize("other_type", [np.int32, np.int64, None])
def test_indices_take_any_form(agent, rows, form, other_type):
    source, target, local, remote = rows
    picks = [99, 0, 41, 7]
    places = np.array([3, 50, 1, 98], other_type) if other_type else None
    agent.make_transfer(READ, local, places, remote, INDICES[form](picks)).post().wait()
    expected = np.zeros_like(source)
    expected[places if other_type else slice(4)] = source[picks]
    assert np.array_equal(target, expected)


def test_no_indices_are_all_blocks_and_empty_ones_are_none(agent, rows):
    source, target, local, remote = rows
    for empty in ([], np.array([]), np.array([], np.int64)):
        assert agent.make_transfer(READ, local, empty, remote, None).post().wait()
    assert not target.any()
    assert agent.make_transfer(READ, local, None, remote, None).post().wait()
    assert np.array_equal(target, source)


def test_indices_are_copied(agent, rows):
    source, target, local, remote = rows
    picks = np.array([5], np.int32)
    transfer = agent.make_transfer(READ, local, None, remote, picks)
    picks[0] = 1 << 30
    assert transfer.post().wait()
    assert np.array_equal(target[0], source[5])


def with_files(pairs):
    return [(address, length, 0) for address, length in pairs]


BLOCKS = {
    "pairs": list,
    "iterator": iter,
    "lists with a device": lambda pairs: [[*pair, -1] for pair in pairs],
    "n x 2": lambda pairs: np.array(pairs, np.int64),
    "n x 3": lambda pairs: np.array(with_files(pairs), np.uint64),
    "by column": lambda pairs: np.asfortranarray(with_files(pairs)),
    "misaligned": lambda pairs: misaligned(with_files(pairs)),
    "dlpack": lambda pairs: OnlyDLPack(np.array(with_files(pairs))),
}


@pytest.mark.parametrize("form", BLOCKS)
def test_blocks_take_any_form(agent, rows, form):
    source, target, *_ = rows
    picks = [90, 2, 33, 34, 8, 61]
    remote = BLOCKS[form]([(source.ctypes.data + 16 * i, 16) for i in picks])
    agent.read(list(target[:6]), None, remote)
    assert np.array_equal(target[:6], source[picks])
    assert not target[6:].any()


def test_no_python_code_runs_for_each_block(agent):
    count = 50_000
    source, target = pattern(count), np.zeros(count, np.uint8)
    picks = np.random.default_rng(0).permutation(count)
    tables = []
    for memory in (target, source):
        addresses = agent.register(memory).address + np.arange(count)
        tables.append(np.stack([addresses, np.ones(count, int)], axis=1))
    as_list = picks.tolist()
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        local, remote = agent.create_list(tables[0]), agent.create_list(tables[1])
        agent.make_transfer(READ, local, picks, remote, as_list).post().wait()
    finally:
        sys.setprofile(None)
    assert "call" not in calls
    assert np.array_equal(source, target)


@pytest.mark.slow
def test_pytorch_tensors(agent):
    torch = pytest.importorskip("torch")
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool):
        source = torch.rand(6, 64).round().to(dtype)
        target = torch.zeros_like(source)
        row = source[0].nbytes
        lists = [
            agent.create_list([(agent.register(x).address, row, 0, row, 6)])
            for x in (target, source)
        ]
        order = torch.tensor([5, 3, 1, 0, 2, 4])
        agent.make_transfer(READ, lists[0], None, lists[1], order).post().wait()
        assert torch.equal(target.view(torch.uint8), source.view(torch.uint8)[order])

    weights = torch.nn.Parameter(torch.zeros(4, 4))
    assert agent.register(weights).address == weights.data_ptr()
    assert farcopy.block_of(weights[1:3]) == (weights.data_ptr() + 16, 32)
    with pytest.raises(farcopy.InvalidError, match="contiguous"):
        agent.register(weights.T)

    memory = np.zeros(1024, np.uint8)
    alive = weakref.ref(memory)
    region = agent.register(torch.from_numpy(memory))
    del memory
    gc.collect()
    assert alive() is not None
    region.deregister()
    assert alive() is None

    mapped = torch.frombuffer(farcopy.allocate(4096), dtype=torch.float16)
    assert agent.register(mapped).describe().mapped
